"""Means per step in the long run, in NumPy and SciPy.

Every policy ends up in some end component. So it makes two choices: how to stay in each
(`staying.py`), and which to end in (`stopping.py`), where stopping earns the mean of staying.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from rescrl_jax.host.endless import Endless
from rescrl_jax.host.episodes import EpisodicOnHost
from rescrl_jax.host.model import BestResponse, Followed, Restriction, Totals, Tried, table_of
from rescrl_jax.host.staying import Staying, class_means, too_slow
from rescrl_jax.host.stopping import Stopping
from rescrl_jax.host.systems import EPSILON
from rescrl_jax.host.undiscounted import UndiscountedOnHost


class LongRunOnHost(UndiscountedOnHost):
    """The search's actions are a choice of `Staying`, and then one of `Stopping`."""

    @cached_property
    def _components(self) -> tuple[np.ndarray, np.ndarray]:
        return self.pairs.end_components(np.ones(len(self.signals), bool))

    @cached_property
    def _staying(self) -> Staying:
        return Staying(self.pairs, *self._components)

    @cached_property
    def _stopping(self) -> Stopping:
        every = np.ones(len(self.signals), bool)
        return Stopping(self.pairs, *self._components, every, self.initial)

    @cached_property
    def _signals(self) -> np.ndarray:
        return self.signals[self._staying.pairs]

    def _split(self, actions: np.ndarray) -> list[np.ndarray]:
        return np.split(actions, [len(self._staying.states)])

    def first_actions(self) -> np.ndarray:
        stays = self._staying.first_choice(self._signals[:, 0])
        return np.append(stays, self._stopping.first_choice())

    def evaluate(self, actions: np.ndarray, guess: Any = None, error: float = 0) -> Tried:
        (stays, moves), stopping = self._split(actions), self._stopping
        stay = self._staying.evaluate(stays, self._signals)
        at_stops = stopping.on_stopping(np.hstack([stay.gains, stay.sizes]))
        route = stopping.evaluate(moves, at_stops)
        totals, sizes = np.split(stopping.initial @ route.values, 2)
        is_solved = stay.is_solved[stopping.is_reached[: stopping.stops]].all()
        is_sound = stopping.is_sound(route) and bool(is_solved)
        route = route._replace(values=route.values[:, : len(totals)])
        return Tried(totals, sizes, (stay, route), None, is_sound)

    def improve(
        self, weights: np.ndarray, policy: Tried, actions: np.ndarray, floor: Any = None
    ) -> tuple[np.ndarray, float]:
        (stay, route), stopping = policy.detail, self._stopping
        stays, inside = self._staying.improve(self._signals @ weights, weights, stay)
        moves, outside = stopping.improve(
            stopping.on_stopping(stay.gains @ weights), weights, route
        )
        if stays is stay.choice and moves is route.choice:
            return actions, 0.0
        inside = inside[stopping.is_reached[: stopping.stops]]
        return np.append(stays, moves), inside.max() + outside

    def best_response(self, weights: np.ndarray, near: Tried, enough: float) -> BestResponse:
        (stay, route), stopping = near.detail, self._stopping
        signal, sizes = self._signals @ weights, abs(self._signals) @ weights
        inside = self._staying.best_response(signal, sizes, stay, enough)
        means = stopping.on_stopping(inside.gains + inside.shortfalls)
        best = stopping.best_response(means, stopping.on_stopping(inside.rounding / EPSILON), route)
        return best._replace(actions=np.append(inside.stay.choice, best.actions))

    def actions_of(self, actions: np.ndarray) -> np.ndarray:
        (stays, moves), staying = self._split(actions), self.pairs.starts[:-1].copy()
        staying[self._staying.states] = self._staying.pairs[stays]
        return self._actions(self._stopping.pairs_of(moves, staying))

    def follow(self, table: np.ndarray) -> Followed:
        chain, earned, earned_sizes = self.chain_of(table)
        visits, shares = self._arrivals(chain)
        # Only the closed classes earn, and what leads to them may be too slow to solve.
        biases = chain.deviation(earned)
        gains, _, errors = class_means(chain, earned, biases)
        lost, shares = abs(1 - shares.sum()), shares / shares.sum()
        chances = chain.by_class(shares)
        values, sizes, residual = chances @ gains, shares @ earned_sizes, chances @ errors
        # A class that mixes too slowly to be solved could have any mean that its states have.
        widest = np.ptp(earned[shares > 0], axis=0)
        residual = np.where(
            too_slow(residual, sizes, earned[shares > 0]), np.maximum(widest, residual), residual
        )
        # The chance of each class is itself found to the rounding of the moves that lead there.
        moves, apart = 1 + visits @ chain.steps.leaving, abs(gains - values)
        held = (shares * chain.steps.leaving) @ abs(biases) + moves * (chances @ apart)
        residual += (lost > 1e-9) * lost * apart[chances > 0].max(axis=0)
        totals = Totals.of(values, sizes, held, residual)
        return Followed(totals, visits[:, None] * table, shares[:, None] * table)

    def visits_of(self, table: np.ndarray) -> np.ndarray:
        return self.follow(table).staying.sum(axis=-1)

    def flows_to_try(self, mixed: Followed) -> Iterator[np.ndarray]:
        yield mixed.staying
        yield np.where(mixed.staying.any(axis=1, keepdims=True), mixed.staying, mixed.passing)

    def restricted(self, mixed: Followed) -> Restriction | None:
        """Keep the mixture's closed classes, and choose anew the chance of entering each.

        That is an episode, which earns a class's means as it enters it, and then ends.
        """
        (states, actions), closed = self.shape, mixed.staying.any(axis=1)
        fixed = table_of(mixed.staying, np.zeros(self.shape))
        chain, earned, _ = self.chain_of(table_of(mixed.staying, table_of(self._mask, self._mask)))
        if chain.classes[closed].max() == chain.classes[closed].min():
            return None
        signals = np.zeros((states + 1, actions, earned.shape[1]))
        signals[:-1][closed] = chain.limit(earned)[closed, None]
        ends = np.repeat(np.append(closed, True), actions)
        moves = scipy.sparse.vstack([self._matrix, scipy.sparse.csr_array((actions, states))])
        moves = scipy.sparse.diags_array(1.0 * ~ends) @ moves
        matrix = scipy.sparse.hstack([moves, scipy.sparse.csr_array(1.0 * ends[:, None])], "csr")
        mask = np.vstack([self._mask, np.ones(actions, bool)])
        idle = np.pad(np.zeros(self.shape, bool), ((0, 1), (0, 0)), constant_values=True)
        try:
            model = EpisodicOnHost(matrix, signals, np.append(self.initial, 0), mask, idle)
        except Endless:
            return None
        return Restriction(model, fixed)
