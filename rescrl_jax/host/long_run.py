"""Means per step in the long run (Hordijk and Kallenberg 1979).

Every policy ends up in some end component. So it makes two choices: how to stay in each
(`staying.py`), and which to end in (`stopping.py`), where stopping earns the mean of staying.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from rescrl_jax.host.episodes import Episodes
from rescrl_jax.host.graphs import one_in_each_row, reached
from rescrl_jax.host.model import Flows, Model, table_of
from rescrl_jax.host.program import Improvement, Policy, Program
from rescrl_jax.host.records import BestResponse
from rescrl_jax.host.staying import Staying
from rescrl_jax.host.stopping import Stopping
from rescrl_jax.host.systems import EPSILON
from rescrl_jax.host.undiscounted import Undiscounted, chain_of


class _TwoPolicies(Policy):
    floor = None

    def __init__(self, program: "_TwoFlows", choice: np.ndarray) -> None:
        (stays, self._moves), self._program = program.split(choice), program
        self.stay = program.staying.evaluate(stays, program.signals)
        super().__init__(choice, self.stay.chain.cycle, program.signals[choice], program.initial)
        self.is_slow = self.system.is_slow or self.route.is_slow

    @property
    def capacity(self) -> int:
        """Each solve is refined, and so costs several."""
        return min(super().capacity, 4 * len(self.totals))

    @cached_property
    def route(self) -> Policy:
        """Its signals are the gains, and then their sizes."""
        stopping, means = self._program.stopping, np.hstack([self.stay.gains, self.stay.sizes])
        return stopping.policy(self._moves, stopping.on_stopping(means))

    @cached_property
    def values(self) -> np.ndarray:
        by_node = self.route.values[:, : self.earned.shape[1]]
        return np.vstack([self.stay.biases, by_node, self.stay.gains])

    @cached_property
    def totals(self) -> np.ndarray:
        return np.split(self.route.totals, 2)[0]

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.split(self.route.totals, 2)[1]

    def flows(self, inflow: np.ndarray, error: float = 0) -> np.ndarray:
        staying, chain = self._program.staying, self.stay.chain
        inside, outside, claimed = np.split(inflow, [staying.states, self._program.states])
        outside = self.route.flows(outside)
        stops = (self._moves == np.arange(len(self._moves)))[: staying.count, None]
        flows = chain.stationary * (stops * outside[: staying.count] + claimed)[staying.component]
        return np.vstack(
            [flows + chain.deviation(inside, True) if inside.any() else flows, outside]
        )


class _TwoFlows(Program):
    """Its pairs and states are those of `Staying` and then of `Stopping`.

    Each component has one more equation: what stays in it is what has stopped there.
    """

    def __init__(self, model: "LongRun", signals: np.ndarray, initial: np.ndarray) -> None:
        pairs, self.live = model.pairs, reached(model.pairs.graph(), initial > 0)
        kept = self.live[pairs.owner]
        component, inner = pairs.end_components(kept)
        self.staying = staying = Staying(pairs, component, inner)
        outside = pairs, signals[:, :0], model.places
        self.stopping = stopping = Stopping(outside, component, inner, kept, initial)
        self.states = staying.states + stopping.states
        self.owner = np.append(staying.owner, staying.states + stopping.owner)
        self.signals = np.pad(signals[staying.pairs], ((0, len(stopping.owner)), (0, 0)))
        self.origin = np.append(model.places[staying.pairs], stopping.origin)
        self.initial = np.pad(stopping.initial, (staying.states, staying.count))
        self._rows, self._first = len(staying.owner), pairs.best(np.zeros(len(signals)))

    @cached_property
    def ahead(self) -> Any:  # type: ignore[override]
        staying, stopping = self.staying, self.stopping
        claims = one_in_each_row(staying.row_component, staying.count, -1.0)
        stops = scipy.sparse.eye_array(len(stopping.owner), staying.count)
        blocks = [[staying.ahead, None, claims], [None, stopping.ahead, stops]]
        return scipy.sparse.block_array(blocks, format="csr")

    def split(self, choice: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return choice[: self.staying.states], choice[self.staying.states :].astype(int) - self._rows

    def _joined(self, stays: np.ndarray, moves: np.ndarray) -> np.ndarray:
        return np.append(stays, self._rows + moves)

    def available(self) -> tuple[np.ndarray, Any]:
        implied = np.unique(self.staying.component, return_index=True)[1]
        return np.arange(len(self.owner)), np.delete(np.arange(len(self.initial)), implied)

    def first_choice(self) -> np.ndarray:
        stays = self.staying.first_choice(self.signals[: self._rows, 0])
        return self._joined(stays, self.stopping.first_choice())

    def repaired(self, choice: np.ndarray, spare: Any = (), mass: Any = 0.0) -> np.ndarray:
        (stays, moves), spare = self.split(choice), np.array(spare, int)
        inside = spare[spare < self._rows], np.broadcast_to(mass, len(choice))[: len(stays)]
        moves = self.stopping.repaired(moves, spare[spare >= self._rows] - self._rows)
        return self._joined(self.staying.repaired(stays, *inside), moves)

    def is_slow(self, choice: np.ndarray) -> bool:
        stays, moves = self.split(choice)
        return self.staying.chain(stays).cycle.is_slow or self.stopping.is_slow(moves)

    def evaluate(self, choice: np.ndarray, guess: Any = None, error: float = 0) -> Policy:
        return _TwoPolicies(self, choice)

    def improve(self, weights: np.ndarray, policy: _TwoPolicies, floor: Any = None) -> Improvement:
        signal, means = self.signals[: self._rows].dot(weights), policy.stay.gains @ weights
        stays, inside = self.staying.improve(signal, weights, policy.stay)
        at_stops, both = self.stopping.on_stopping(means), np.append(weights, 0 * weights)
        moves, outside, _ = self.stopping.step(at_stops, both, policy.route)[0]
        return Improvement(self._joined(stays, moves), inside.max() + outside)

    def best_response(self, weights: np.ndarray, near: Policy, enough: float) -> BestResponse:
        (stays, moves), signals = self.split(near.choice), self.signals[: self._rows]
        inside = self.staying.best_response(
            signals @ weights, abs(signals) @ weights, stays, enough
        )
        at_stops = map(self.stopping.on_stopping, (inside.bounds, inside.rounding / EPSILON))
        best = self.stopping.bound(*at_stops, moves)  # type: ignore[call-arg]
        return best._replace(actions=self._joined(inside.choice, best.actions))

    def steps_of(self, pairs: np.ndarray, flows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outside = self.stopping.steps_of((pairs - self._rows).clip(0), flows)[1]
        return self.origin[pairs], np.where(pairs < self._rows, flows, outside)

    def places_of(self, choice: np.ndarray) -> np.ndarray:
        (stays, moves), staying = self.split(choice), self._first.copy()
        staying[self.staying.is_inside] = self.staying.pairs[stays]
        return self.stopping.places_of(moves, staying)


class LongRun(Undiscounted):
    @cached_property
    def program(self) -> _TwoFlows:  # type: ignore[override]
        return _TwoFlows(self, self.signals, self.initial)

    def elsewhere(self, weights: np.ndarray) -> tuple[np.ndarray, Program] | None:
        if not (dropped := ~self.program.live).any():
            return None
        return dropped, _TwoFlows(self, self.signals @ weights[:, None], 1.0 * dropped)

    def _earns(self, passing: np.ndarray, staying: np.ndarray) -> np.ndarray:
        return staying

    def visits_of(self, table: np.ndarray) -> np.ndarray:
        return self.follow(table).staying

    def flows_to_try(self, members: list[Flows], mixed: Flows, optimum: Any) -> Iterator[Any]:
        yield mixed.staying
        for staying in (mixed.staying, self._linked(members, mixed, optimum)):
            yield np.where(staying.any(axis=1, keepdims=True), staying, mixed.passing)

    def _linked(self, members: list[Flows], mixed: Flows, optimum: Any) -> np.ndarray:
        """The mixture's flows, with some moved to a walk over all the optimal actions.

        That joins its closed classes where it can, and keeps the totals that have a price.
        """
        program, pairs, prices = self.program, self.pairs, optimum.prices
        gains = program.gains(prices, optimum.policy.values @ prices)[: len(program.staying.pairs)]
        staying = mixed.staying.ravel()[self.places]
        is_optimal = staying > 0
        is_optimal[program.staying.pairs[gains >= -1e-11 * (mixed.totals.sizes @ prices)]] = True
        component, inner = pairs.end_components(is_optimal)
        chances = inner / np.maximum(np.bincount(pairs.owner, inner), 1)[pairs.owner]
        mass = np.bincount(pairs.owner, staying)[:, None] * (component >= 0)[:, None]
        walk = chain_of(pairs, chances).limit(mass, True)[pairs.owner, 0] * chances
        each = np.array([own.staying.ravel()[self.places] for own in members])
        # The members give up shares of themselves that earn what the walk does.
        priced = np.append(np.flatnonzero(prices), np.flatnonzero(optimum.is_tight) + 1)
        earned = np.vstack([each, walk]) @ np.column_stack([self.signals[:, priced], 1 + 0 * walk])
        earned = np.nan_to_num(earned / abs(earned).max(axis=0))
        shares = np.linalg.lstsq(earned[:-1].T, earned[-1])[0]
        moved = 0.5 / max(shares.max(), 0.5)
        linked = np.zeros(self.shape)
        linked.flat[self.places] = (1 - moved * shares) @ each + moved * walk
        return linked

    def restricted(self, mixed: Flows) -> tuple[Model, np.ndarray] | None:
        """Keep the mixture's closed classes, and choose anew the chance of entering each.

        That is an episode, which earns a class's means as it enters it, and then ends.
        """
        (states, actions), (matrix, _, mask) = self.shape, self._given
        fixed, closed = table_of(mixed.staying, np.zeros(self.shape)), mixed.staying.any(axis=1)
        chain = chain_of(self.pairs, chances := fixed.ravel()[self.places])
        if np.ptp(chain.classes[closed]) == 0 or chain.cycle.is_slow:
            return None
        signals = np.zeros((states + 1, actions, self.signals.shape[1]))
        signals[:-1][closed] = chain.limit(self.pairs.summing(chances) @ self.signals)[closed, None]
        ends = np.repeat(np.append(closed, True), actions)
        moves = scipy.sparse.vstack([matrix, scipy.sparse.csr_array((actions, states))])
        moves = scipy.sparse.diags_array(1.0 * ~ends) @ moves
        matrix = scipy.sparse.hstack([moves, scipy.sparse.csr_array(1.0 * ends[:, None])], "csr")
        mask = None if mask is None else np.vstack([mask, np.ones(actions, bool)])
        idle = np.pad(np.zeros(self.shape, bool), ((0, 1), (0, 0)), constant_values=True)
        return Episodes(matrix, signals, np.append(self.initial, 0), mask, idle), fixed
