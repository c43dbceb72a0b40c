"""Totals until a stop: a stochastic shortest path (Bertsekas and Tsitsiklis 1991).

Inside an end component a policy can get anywhere for nothing. So each is merged into one *node*,
where all that matters is by which pair it leaves, or that it stops. Only choices that are sure to
stop are evaluated. A switch that would not stop has found a loop, which may be a ray to follow.
"""

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from rescrl_jax.host.iteration import MOST_ITERATIONS
from rescrl_jax.host.program import Column, ImprovedChoice, Policy, Program
from rescrl_jax.markov import graphs
from rescrl_jax.markov.chain import Chain, Recurrence
from rescrl_jax.markov.pairs import Pairs
from rescrl_jax.markov.records import RESOLUTION, BestResponse
from rescrl_jax.markov.systems import EPSILON, Systems

_ROUNDS_OF_A_LOOP = 1e24  # in its column, which therefore has next to no weight in a mixture


class Stopping(Program):
    """Its states are the nodes. Its pairs, or *rows*, are the stops and then those that move.

    Args:
        pairs: of the user's states.
        signals: (pair, signal)
        flat_indices: (pair,) in the user's flattened policy array.
        component: (state,) its component, in which a policy may stop, or −1.
        inner: (pair,) whether it stays inside its component.
        usable: (pair,) whether it may be taken otherwise. A state with neither kind is dropped.
        initial: (state,)
    """

    def __init__(
        self,
        pairs: Pairs,
        signals: np.ndarray,
        flat_indices: np.ndarray,
        component: np.ndarray,
        inner: np.ndarray,
        usable: np.ndarray,
        initial: np.ndarray,
    ) -> None:
        self._model = pairs
        self._model_indices = flat_indices
        self._inner = inner
        # The dropped states are one more stop, which is never made.
        component = np.where(pairs.having(inner | usable), component, component.max() + 1)
        self.stops = stops = int(component.max()) + 1
        self.node = np.where(component < 0, stops + np.cumsum(component < 0) - 1, component)
        self.states = int(self.node.max()) + 1
        kept = np.flatnonzero(usable & ~inner)
        moves = graphs.with_columns(pairs.moves[kept], self.node, self.states)
        moves.sum_duplicates()
        moving = Pairs.of(moves, self.node[pairs.owner[kept]])
        # A row is repeated until it leaves its node, so it stands for this many steps.
        waits = moving.leaving == 0
        self._repeats = np.append(np.ones(stops), 1 / np.where(waits, 1, moving.leaving))
        moves = graphs.scaled(moving.moves, self._repeats[stops:])
        parts = moves.data, moves.indices, np.pad(moves.indptr, (stops, 0))
        self.owner = np.append(np.arange(stops), moving.owner)
        self._pair = np.pad(kept, (stops, 0))  # each row's, in the model
        self._is_stop = np.arange(len(self.owner)) < stops
        self.transitions = scipy.sparse.csr_array(parts, (len(self.owner), self.states))
        self.rows = Pairs(self.transitions, self.owner, ending=self._is_stop)
        if waits.any():
            self.transitions += graphs.one_in_each_row(
                self.owner, self.states, self.rows.leaving == 0
            )
        self.signals = signals[self._pair] * np.where(self._is_stop, 0, self._repeats)[:, None]
        self.flat_indices = np.where(self._is_stop, -1, self._model_indices[self._pair])
        self.initial = np.bincount(self.node, initial, self.states)
        self._resting = pairs.best(inner * (1.0 + (pairs.leaving == 0)))
        self._systems = Systems(self.rows.graph)
        self._last: tuple[np.ndarray, Chain] | None = None

    def on_stopping(self, by_component: np.ndarray) -> np.ndarray:
        """By row, what the stops earn. A pair earns nothing."""
        earned = np.zeros((len(self.owner), *by_component.shape[1:]))
        earned[: len(by_component)] = by_component
        return earned

    def _ends(self, choice: np.ndarray) -> np.ndarray:
        return graphs.reaching(self.rows.moves[choice], self._is_stop[choice])

    def first_choice(self) -> np.ndarray:
        if self.backward_pass:
            return super().first_choice()
        routes = self.rows.routes(np.arange(self.states) < self.stops)
        return np.where(routes >= 0, routes, np.arange(self.states))

    def repaired(
        self, choice: np.ndarray, spare: ArrayLike = (), mass: float | np.ndarray = 0.0
    ) -> np.ndarray:
        if (ends := self._ends(choice)).all():
            return choice
        stops = np.flatnonzero(~ends[: self.stops])
        ends[stops] = True
        choice = choice.copy()
        choice[stops] = stops
        routes = self.rows.routes(ends, preferred=self.among(choice, spare))
        return np.where(routes >= 0, routes, choice)

    def is_slow(self, choice: np.ndarray) -> bool:
        return self.evaluate(choice).is_slow

    def evaluate(
        self, choice: np.ndarray, guess: np.ndarray | None = None, error: float = 0
    ) -> Policy:
        return self.policy(choice, self.signals)

    def policy(self, choice: np.ndarray, signals: np.ndarray) -> Policy:
        """For other signals, by (row, signal)."""
        if self._last is None or not np.array_equal(choice, self._last[0]):
            self._last = choice, Chain(self.rows.take(choice), self._systems)
        policy = Policy(choice, self._last[1], signals[choice], self.initial)
        policy.is_slow = policy.system.is_slow
        return policy

    def improve(
        self, weights: np.ndarray, policy: Policy, floor: np.ndarray | None = None
    ) -> ImprovedChoice:
        signal = self.signals.dot(weights)
        found, looping = self.step(signal, weights, policy, floor)
        law = self._gaining(looping, signal, abs(self.signals).dot(weights))
        if looping is not None and law is not None:
            return ImprovedChoice(policy.choice, np.inf, self._column(policy, looping, law))
        return found

    def step(
        self,
        signal: np.ndarray,
        weights: np.ndarray,
        policy: Policy,
        floor: np.ndarray | None = None,
    ) -> tuple[ImprovedChoice, np.ndarray | None]:
        """A better choice that is sure to stop, and any that was better but is not."""
        values, sizes = policy.values.dot(weights), 2 * abs(policy.values).dot(weights)
        choice = policy.choice
        looping = None
        found = self.switches(signal, values, sizes, choice, policy.system.work, floor)
        for better in found.choices if found else ():
            ends = self._ends(better)
            looping = looping if ends.all() else better
            if found and (ends & (better != choice)).any():
                shortfall = found.leads.max() * policy.system.moves
                return ImprovedChoice(np.where(ends, better, choice), shortfall), looping
        return ImprovedChoice(choice, shortfall=0), looping

    def _gaining(
        self, choice: np.ndarray | None, signal: np.ndarray, sizes: np.ndarray
    ) -> np.ndarray | None:
        """The stationary distribution of a loop of this choice that gains, if it has one."""
        if choice is None:
            return None
        on_loop = (graphs.closed_classes(self.rows.moves[choice]) >= 0) & ~self._is_stop[choice]
        rows = choice[on_loop]
        steps = self.rows.within(on_loop, rows)
        loops = Recurrence(steps, Systems(steps.graph))
        law = np.zeros(self.states)
        gains = loops.by_class(loops.stationary[:, 0] * (signal - RESOLUTION * sizes)[rows])
        law[on_loop] = loops.stationary[:, 0] * (loops.classes == gains.argmax())
        return law if gains.max() > 0 else None

    def _column(self, policy: Policy, looping: np.ndarray, law: np.ndarray) -> Column:
        """Head for the loop, go round it, and then follow the policy."""
        routes = self.rows.routes(law > 0)
        flows = np.zeros(len(self.owner))
        there = np.where(routes >= 0, routes, policy.choice)
        heading = Chain(self.rows.take(there).ended(law > 0), self._systems)
        visits = heading.solve(self.initial[:, None], transpose=True)[:, 0].clip(0)
        flows[there] += visits * (law == 0)
        flows[policy.choice] += policy.flows((visits * (law > 0))[:, None])[:, 0].clip(0)
        flows[looping] += _ROUNDS_OF_A_LOOP * law
        return Column(policy.choice, flows @ self.signals, flows @ abs(self.signals), flows)

    def best_response(self, weights: np.ndarray, near: Policy, enough: float) -> BestResponse:
        return self.bound(self.signals.dot(weights), abs(self.signals).dot(weights), near.choice)

    def bound(self, signal: np.ndarray, sizes: np.ndarray, choice: np.ndarray) -> BestResponse:
        """For one signal by row, whose terms have these sizes."""
        both = np.column_stack([signal, sizes])
        signal_only = np.eye(2)[0]  # as weights
        for _ in range(MOST_ITERATIONS):
            policy = self.policy(choice, both)
            (choice, shortfall, _), looping = self.step(signal, signal_only, policy)
            if self._gaining(looping, signal, sizes) is not None:
                return BestResponse(np.inf, 0.0, policy.choice)
            if not shortfall:
                break
        values, choice = policy.values[:, 0], policy.choice
        if policy.is_slow and self.is_clearly_best(signal, values, policy.values[:, 1], choice):
            lift = 64 * EPSILON * policy.totals[1]
            return BestResponse(policy.totals[0] + lift, lift, choice)
        # Search again on the advantages, for gains that the values' rounding has hidden.
        shaped, noise = self.rows.reshaped(signal, sizes, values, choice)
        both = np.column_stack([shaped, noise])
        best = policy = self.policy(choice, both)
        lifts = policy.values[:, 1] + EPSILON * abs(values)
        quiet = 0
        for _ in range(MOST_ITERATIONS):
            (choice, shortfall, _), looping = self.step(shaped, signal_only, policy)
            # Ties can go on changing for long. Two rounds that gain only rounding end it.
            if quiet == 2 or not shortfall:
                lift = 2 * self.initial @ np.maximum(lifts, best.values[:, 1])
                most = self.initial @ (values + np.maximum(policy.values, best.values)[:, 0])
                return BestResponse(most + lift, lift, best.choice)
            if self._gaining(looping, signal, sizes) is not None:
                break
            last = policy
            policy = self.policy(choice, both)
            gains = (policy.values - last.values)[:, 0] - 16 * lifts
            if gains.max() > 1e-18 * abs(values).max():
                best = policy
                quiet = 0
            else:
                quiet += 1
        return BestResponse(np.inf, 0.0, best.choice)

    def steps_of(self, pairs: np.ndarray, flows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.flat_indices[pairs], flows * self._repeats[pairs]

    def flat_indices_of(self, choice: np.ndarray, staying: np.ndarray | None = None) -> np.ndarray:
        """Where the choice stops, the user's states take the pairs `staying`, or else rest."""
        model = self._model
        leaves = ~self._is_stop[choice]
        exits = self._pair[choice[leaves]]
        pairs = (self._resting if staying is None else staying).copy()
        pairs[model.owner[exits]] = exits
        routes = model.routes(model.having(exits), self._inner & leaves[self.node][model.owner])
        return self._model_indices[np.where(routes >= 0, routes, pairs)]
