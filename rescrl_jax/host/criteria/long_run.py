"""The long-run average reward criterion (Hordijk and Kallenberg 1979).

Every policy ends up in some end component. So it makes two choices: how to stay in each
(`staying.py`), and which to end in (`stopping.py`), where stopping earns the mean of staying.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from rescrl_jax.host.criteria.episodes import EpisodesModel
from rescrl_jax.host.criteria.staying import Staying
from rescrl_jax.host.criteria.stopping import Stopping
from rescrl_jax.host.criteria.undiscounted import UndiscountedModel
from rescrl_jax.host.model import Flows, Model, table_of
from rescrl_jax.host.program import ImprovedChoice, Policy, Program
from rescrl_jax.markov.chain import chain_of
from rescrl_jax.markov.graphs import one_in_each_row, reached
from rescrl_jax.markov.records import BestResponse
from rescrl_jax.markov.systems import EPSILON

if TYPE_CHECKING:
    from rescrl_jax.host.vertex import Optimum


class _TwoPolicies(Policy):
    """How to `stay` in each end component, and the `route` to the one in which to end."""

    floor = None

    def __init__(self, program: "_TwoFlows", choice: np.ndarray) -> None:
        self._program = program
        stays, self._moves = program.split(choice)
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
        stopping = self._program.stopping
        means = np.hstack([self.stay.gains, self.stay.sizes])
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
            [flows + chain.deviation(inside, transpose=True) if inside.any() else flows, outside]
        )


class _TwoFlows(Program):
    """Its pairs and states are those of `Staying` and then of `Stopping`.

    Each component has one more equation: what stays in it is what has stopped there.
    """

    def __init__(self, model: "LongRunModel", signals: np.ndarray, initial: np.ndarray) -> None:
        pairs = model.pairs
        self.live = reached(pairs.graph(), initial > 0)
        kept = self.live[pairs.owner]
        component, inner = pairs.end_components(kept)
        self.staying = staying = Staying(pairs, component, inner)
        self.stopping = stopping = Stopping(
            pairs,
            signals[:, :0],
            model.flat_indices,
            component,
            inner,
            usable=kept,
            initial=initial,
        )
        self.states = staying.states + stopping.states
        self.owner = np.append(staying.owner, staying.states + stopping.owner)
        self.signals = np.pad(signals[staying.pairs], ((0, len(stopping.owner)), (0, 0)))
        self.flat_indices = np.append(model.flat_indices[staying.pairs], stopping.flat_indices)
        self.initial = np.pad(stopping.initial, (staying.states, staying.count))
        self._rows = len(staying.owner)  # the pairs of `Staying`, which come first
        self._first = pairs.best(np.zeros(len(signals)))

    @cached_property
    def transitions(self) -> scipy.sparse.csr_array:  # type: ignore[override]
        staying, stopping = self.staying, self.stopping
        claims = one_in_each_row(staying.row_component, staying.count, -1.0)
        stops = scipy.sparse.eye_array(len(stopping.owner), staying.count)
        blocks = [[staying.transitions, None, claims], [None, stopping.transitions, stops]]
        return scipy.sparse.block_array(blocks, format="csr")

    def split(self, choice: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return choice[: self.staying.states], choice[self.staying.states :].astype(int) - self._rows

    def _joined(self, stays: np.ndarray, moves: np.ndarray) -> np.ndarray:
        return np.append(stays, self._rows + moves)

    def available(self) -> tuple[np.ndarray, np.ndarray]:
        implied = np.unique(self.staying.component, return_index=True)[1]
        return np.arange(len(self.owner)), np.delete(np.arange(len(self.initial)), implied)

    def first_choice(self) -> np.ndarray:
        stays = self.staying.first_choice(self.signals[: self._rows, 0])
        return self._joined(stays, self.stopping.first_choice())

    def repaired(
        self, choice: np.ndarray, spare: ArrayLike = (), mass: float | np.ndarray = 0.0
    ) -> np.ndarray:
        stays, moves = self.split(choice)
        spare = np.array(spare, int)
        mass = np.broadcast_to(mass, len(choice))[: len(stays)]
        moves = self.stopping.repaired(moves, spare[spare >= self._rows] - self._rows)
        return self._joined(self.staying.repaired(stays, spare[spare < self._rows], mass), moves)

    def is_slow(self, choice: np.ndarray) -> bool:
        stays, moves = self.split(choice)
        return self.staying.chain(stays).cycle.is_slow or self.stopping.is_slow(moves)

    def evaluate(
        self, choice: np.ndarray, guess: np.ndarray | None = None, error: float = 0
    ) -> Policy:
        return _TwoPolicies(self, choice)

    def improve(
        self, weights: np.ndarray, policy: _TwoPolicies, floor: np.ndarray | None = None
    ) -> ImprovedChoice:
        signal = self.signals[: self._rows].dot(weights)
        means = policy.stay.gains @ weights
        stays, inside = self.staying.improve(signal, weights, policy.stay)
        at_stops = self.stopping.on_stopping(means)
        route_weights = np.append(weights, 0 * weights)  # its signals' sizes count for nothing
        moves, outside, _ = self.stopping.step(at_stops, route_weights, policy.route)[0]
        return ImprovedChoice(self._joined(stays, moves), inside.max() + outside)

    def best_response(self, weights: np.ndarray, near: Policy, enough: float) -> BestResponse:
        stays, moves = self.split(near.choice)
        signals = self.signals[: self._rows]
        inside = self.staying.best_response(
            signals @ weights, abs(signals) @ weights, stays, enough
        )
        at_stops = self.stopping.on_stopping(inside.bounds)
        sizes = self.stopping.on_stopping(inside.rounding / EPSILON)
        best = self.stopping.bound(at_stops, sizes, moves)
        return best._replace(actions=self._joined(inside.choice, best.actions))

    def steps_of(self, pairs: np.ndarray, flows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outside = self.stopping.steps_of((pairs - self._rows).clip(0), flows)[1]
        return self.flat_indices[pairs], np.where(pairs < self._rows, flows, outside)

    def flat_indices_of(self, choice: np.ndarray) -> np.ndarray:
        stays, moves = self.split(choice)
        staying = self._first.copy()
        staying[self.staying.is_inside] = self.staying.pairs[stays]
        return self.stopping.flat_indices_of(moves, staying)


class LongRunModel(UndiscountedModel):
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

    def flows_to_try(
        self, members: list[Flows], mixed: Flows, optimum: "Optimum"
    ) -> Iterator[np.ndarray]:
        yield mixed.staying
        for staying in (mixed.staying, self._linked(members, mixed, optimum)):
            yield np.where(staying.any(axis=1, keepdims=True), staying, mixed.passing)

    def _linked(self, members: list[Flows], mixed: Flows, optimum: "Optimum") -> np.ndarray:
        """The mixture's flows, with some moved to a walk over all the optimal actions.

        That joins its closed classes where it can, and keeps the totals whose λ is positive.
        """
        program, pairs, prices = self.program, self.pairs, optimum.prices
        gains = program.gains(prices, optimum.policy.values @ prices)[: len(program.staying.pairs)]
        staying = mixed.staying.ravel()[self.flat_indices]
        is_optimal = staying > 0
        is_optimal[program.staying.pairs[gains >= -1e-11 * (mixed.totals.sizes @ prices)]] = True
        component, inner = pairs.end_components(is_optimal)
        chances = inner / np.maximum(np.bincount(pairs.owner, inner), 1)[pairs.owner]
        mass = np.bincount(pairs.owner, staying)[:, None] * (component >= 0)[:, None]
        walk = chain_of(pairs, chances).limit(mass, transpose=True)[pairs.owner, 0] * chances
        by_member = np.array([member.staying.ravel()[self.flat_indices] for member in members])
        # The members give up shares of themselves that earn what the walk does.
        priced = np.append(np.flatnonzero(prices), np.flatnonzero(optimum.is_tight) + 1)
        earned = np.vstack([by_member, walk]) @ np.column_stack(
            [self.signals[:, priced], 1 + 0 * walk]
        )
        earned = np.nan_to_num(earned / abs(earned).max(axis=0))
        shares = np.linalg.lstsq(earned[:-1].T, earned[-1])[0]
        moved = 0.5 / max(shares.max(), 0.5)
        linked = np.zeros(self.shape)
        linked.flat[self.flat_indices] = (1 - moved * shares) @ by_member + moved * walk
        return linked

    def restricted(self, mixed: Flows) -> tuple[Model, np.ndarray] | None:
        """Keep the mixture's closed classes, and choose again the probability of entering each.

        That is an episode, which earns a class's means as it enters it, and then ends.
        """
        states, actions = self.shape
        matrix, _, mask = self._given
        fixed = table_of(mixed.staying, np.zeros(self.shape))
        closed = mixed.staying.any(axis=1)
        chances = fixed.ravel()[self.flat_indices]
        chain = chain_of(self.pairs, chances)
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
        return EpisodesModel(matrix, signals, np.append(self.initial, 0), mask, idle), fixed
