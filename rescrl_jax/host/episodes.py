"""Totals over a whole episode, in NumPy and SciPy.

An episode has ended once it stays among pairs that earn nothing of any signal. A policy must end
for certain, since any other loop would make one of its totals infinite.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rescrl_jax.host.endless import Endless, avoiding_gains, require_an_end
from rescrl_jax.host.graphs import renumbered
from rescrl_jax.host.model import BestResponse, Followed, Restriction, Totals, Tried
from rescrl_jax.host.stopping import Stopping
from rescrl_jax.host.undiscounted import UndiscountedOnHost


class EpisodicOnHost(UndiscountedOnHost):
    """`idle` is (state, action): the pairs in which an episode may rest. It raises `Endless`."""

    def __init__(self, matrix: Any, signals: Any, initial: Any, mask: Any, idle: Any) -> None:
        super().__init__(matrix, signals, initial, mask)
        pairs, self._idle = self.pairs, idle
        usable = avoiding_gains(pairs, self.signals, self.initial)
        component, inner = pairs.end_components(idle.ravel()[self._available] & usable)
        usable = pairs.surely_reaching(usable, component >= 0)
        ends = pairs.having(usable | inner)
        require_an_end(pairs, self.signals, self.initial, ends)
        # No usable pair leads to the other states, so each can stand as a stop that is never made.
        alone = pairs.states + np.arange(pairs.states)
        component = renumbered(np.where(ends, component, alone), (component >= 0) | ~ends)
        self._stopping = Stopping(pairs, component, inner, usable, self.initial)
        self._signals = self._stopping.while_moving(self.signals)
        self._resting = pairs.best(1.0 * inner * (1 + (pairs.leaving == 0)))

    def first_actions(self) -> np.ndarray:
        return self._stopping.first_choice()

    def evaluate(self, actions: np.ndarray, guess: Any = None, error: float = 0) -> Tried:
        route, start = self._stopping.evaluate(actions, self._signals), self._stopping.initial
        totals, sizes = start @ route.values, start @ abs(route.values)
        return Tried(totals, sizes, route, route.values, self._stopping.is_sound(route))

    def improve(
        self, weights: np.ndarray, policy: Tried, actions: np.ndarray, floor: Any = None
    ) -> tuple[np.ndarray, float]:
        route = policy.detail._replace(choice=actions)
        return self._stopping.improve(self._signals @ weights, weights, route, floor)

    def best_response(self, weights: np.ndarray, near: Tried, enough: float) -> BestResponse:
        signal, sizes = self._signals @ weights, abs(self._signals) @ weights
        return self._stopping.best_response(signal, sizes, near.detail)

    def actions_of(self, actions: np.ndarray) -> np.ndarray:
        return self._actions(self._stopping.pairs_of(actions, self._resting))

    def follow(self, table: np.ndarray) -> Followed:
        chain, earned, sizes = self.chain_of(table)
        (visits, shares), passes = self._arrivals(chain), chain.classes[:, None] < 0
        steps, values = chain.passing.steps, chain.passing.solve(passes * earned)
        # What the values' own rounding leaves is solved for too, or a long episode would add it up.
        residual = passes * earned + steps.drift(values)
        further = chain.passing.solve(residual)
        residual, held = abs(residual + steps.drift(further)), steps.spread(values) + abs(further)
        found = self.initial @ (values + further)
        totals = Totals.of(found, visits @ sizes, visits @ held, visits @ residual)
        staying = shares[:, None] * table
        if staying[~self._idle].any():
            totals = totals._replace(unsolved=np.full(len(totals.values), np.inf))
        return Followed(totals, visits[:, None] * table, staying)

    def visits_of(self, table: np.ndarray) -> np.ndarray:
        return self.follow(table).passing.sum(axis=-1)

    def flows_to_try(self, mixed: Followed) -> Iterator[np.ndarray]:
        rests = mixed.staying.any(axis=1, keepdims=True)
        yield np.where(rests, mixed.staying, mixed.passing)

    def restricted(self, mixed: Followed) -> Restriction | None:
        """Rest only where none of the mixture's policies passes through."""
        idle = self._idle & ~mixed.passing.any(axis=1, keepdims=True)
        try:
            model = EpisodicOnHost(self._matrix, self._tables, self.initial, self._mask, idle)
        except Endless:
            return None
        return Restriction(model, np.zeros(self.shape))
