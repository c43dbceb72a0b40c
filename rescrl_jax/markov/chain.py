"""One policy's undiscounted Markov chain: totals until absorption, and long-run averages."""

from functools import cached_property

import numpy as np
import scipy.sparse

from rescrl_jax.markov.elimination import Elimination
from rescrl_jax.markov.graphs import closed_classes, largest_by, scaled
from rescrl_jax.markov.pairs import Pairs
from rescrl_jax.markov.systems import EPSILON, PolicySystem, Systems

FULL_PRECISION = -1  # as the `error` of `Chain.solve`, which then always refines
_FEW_MOVES = 1e3  # expected transitions, up to which factors need no refinement
_MOST_MOVES = 1e10  # past which refinement cannot work
_MOST_CORRECTIONS = 8
_LEAK = 256 * EPSILON  # a termination probability that keeps every pivot positive


class Chain:
    """A `PolicySystem` for a chain that is sure to end. `steps` has one pair for each state.

    Factors lose about as many digits as the expected number of transitions has. So their solutions
    are refined (Wilkinson 1963), and where that cannot work, `Elimination` takes their place.
    """

    def __init__(self, steps: Pairs, systems: Systems) -> None:
        # Self-transitions are left out of the factors, so that they cost no digits.
        self.steps = steps
        self._leaving = steps.leaving[:, None]
        jumps = scaled(steps.moves, 1 / steps.leaving)
        ones = np.ones((steps.states, 1))
        try:
            self._system: PolicySystem = systems(jumps)
            moves = self._system.solve(ones)
            self.iterates = self._system.iterates
            self.work = self._system.work
            self.solve_work = self._system.solve_work
        except RuntimeError:  # SuperLU has met a pivot of 0
            moves = 0 * ones
            self.iterates = False
            self.work, self.solve_work = 1e6, 1e5
        # This proves that no state is more than twice this many expected transitions from the end.
        is_proved = (moves > 0).all() and (moves - jumps @ moves > 0.5).all()
        self.moves = float(moves.max()) if is_proved else np.inf
        self.is_slow = not self.moves < _MOST_MOVES

    @cached_property
    def _elimination(self) -> Elimination:
        return Elimination(self.steps)

    def roughly(self, rhs: np.ndarray, transpose: bool = False) -> np.ndarray:
        if transpose:
            return self._system.solve(rhs, transpose=True) / self._leaving
        return self._system.solve(rhs / self._leaving)

    def solve(
        self,
        rhs: np.ndarray,
        guess: np.ndarray | None = None,
        transpose: bool = False,
        error: float = 0,
    ) -> np.ndarray:
        """To about 12 digits, or with `error=FULL_PRECISION` to all of them."""
        if self.is_slow:
            return self._elimination.solve(rhs, transpose)
        point = self.roughly(rhs, transpose)
        last = np.inf
        if error >= 0 and self.moves < _FEW_MOVES and not self.iterates:
            return point
        for _ in range(_MOST_CORRECTIONS):
            if transpose:
                drift = np.column_stack([self.steps.net_inflow(mass) for mass in point.T])
            else:
                drift = self.steps.drift(point)
            change = self.roughly(rhs + drift, transpose)
            largest = abs(point).max(axis=0)
            point = point + change
            # The error falls by about the same factor each time, which predicts the next change.
            share = float((abs(change) / (abs(point) + EPSILON * largest + 1e-300)).max(initial=0))
            if not 1e-8 < share < last / 2:
                break
            last = share
        has_failed = self.iterates and (abs(change) > 1e-7 * largest).any()
        return self._elimination.solve(rhs, transpose) if has_failed else point


class Recurrence:
    """A chain that never ends. Arrays are (state, k).

    A mean is a total between two visits to one state, over the time between them. So each closed
    class has a state at which it *regenerates*, and `cycle` is the chain that ends at those.

    Args:
        steps: one pair for each state.
        systems: for chains of these states.
        basins: (state,) the closed class in which it is sure to end, if that is known.
        guess: (state,) a guess at the stationary distributions.
    """

    def __init__(
        self,
        steps: Pairs,
        systems: Systems,
        basins: np.ndarray | None = None,
        guess: np.ndarray | None = None,
    ) -> None:
        self.steps = steps
        self._systems = systems
        self._guess = guess
        classes = closed_classes(steps.moves)
        self.is_closed = classes >= 0
        self._basins = np.zeros(steps.states, int) if classes.max() == 0 else basins
        # The number of each state's closed class, or −1 if it is transient.
        self.classes = classes if basins is None else np.where(self.is_closed, basins, -1)

    @cached_property
    def passing(self) -> Chain:
        """The chain that ends one step after it enters a closed class."""
        return Chain(self.steps.ended(self.is_closed), self._systems)

    @cached_property
    def leaky(self) -> Chain:
        """It ends after about 1e13 transitions, so its rough solutions show metastable sets."""
        ending = np.where(self.steps.leaving > 0, _LEAK * self.steps.leaving, _LEAK)
        return Chain(Pairs(self.steps.moves, self.steps.owner, ending), self._systems)

    @cached_property
    def _members(self) -> scipy.sparse.csr_array:
        states = np.flatnonzero(self.is_closed)
        parts = np.ones(len(states)), (self.classes[states], states)
        return scipy.sparse.csr_array(parts, (self.classes.max() + 1, self.steps.states))

    def by_class(self, values: np.ndarray) -> np.ndarray:
        """The sums over each closed class."""
        return self._members @ values

    def _cut_at_busiest(self, mass: np.ndarray) -> tuple[np.ndarray, Chain]:
        jumps = np.nan_to_num(mass.ravel() * self.steps.leaving)
        anchors = best_by(
            np.where(self.is_closed, self.classes, 0), jumps - ~self.is_closed * 1e308
        )
        is_anchor = np.bincount(anchors, minlength=self.steps.states) > 0
        return anchors, Chain(self.steps.ended(is_anchor), self._systems)

    def _visits_in_a_cycle(self, anchors: np.ndarray, cycle: Chain) -> np.ndarray:
        inflow = self.steps.moves[anchors].sum(axis=0)[:, None]
        visits = (
            cycle.solve(inflow, transpose=True, error=FULL_PRECISION).clip(0)
            * self.is_closed[:, None]
        )
        visits[anchors] = 1
        return visits

    @cached_property
    def _regeneration(self) -> tuple[np.ndarray, Chain, np.ndarray | None]:
        """The states at which it regenerates, the chain that ends there, and its visits if known.

        A rare state would make the cycles long. So a poor guess at a busy one is corrected.
        """
        mass = 1e-9 + (1 if self._guess is None else self._guess) * np.ones(self.steps.states)
        for _ in range(4):
            mass = mass * (1 - self.steps.leaving) + mass @ self.steps.moves
        anchors, cycle = self._cut_at_busiest(mass)
        if cycle.is_slow:
            visits = self.leaky.roughly(np.ones((len(mass), 1)), transpose=True)
            return *self._cut_at_busiest(visits), None
        visits = self._visits_in_a_cycle(anchors, cycle)
        leaving = self.steps.leaving
        if (visits[:, 0] * leaving <= 100 * leaving[anchors][self.classes]).all():
            return anchors, cycle, visits
        return *self._cut_at_busiest(visits), None

    @property
    def cycle(self) -> Chain:
        return self._regeneration[1]

    @cached_property
    def stationary(self) -> np.ndarray:
        """(state, 1) each closed class's own stationary distribution."""
        anchors, cycle, visits = self._regeneration
        visits = self._visits_in_a_cycle(anchors, cycle) if visits is None else visits
        return visits / self.by_class(visits)[self.classes]

    def limit(self, values: np.ndarray, transpose: bool = False) -> np.ndarray:
        """P*·values, where P* is the mean of the powers of P."""
        if transpose:
            return self.stationary * self.absorbed(values)[self.classes]
        means = self.by_class(self.stationary * values)
        if self._basins is not None:
            return means[self._basins]
        return self.passing.solve(self.is_closed[:, None] * means[self.classes])

    def absorbed(self, mass: np.ndarray) -> np.ndarray:
        """How much of it ends in each closed class."""
        if self._basins is not None:
            return np.column_stack([np.bincount(self._basins, column) for column in mass.T])
        return self.by_class(
            mass if self.is_closed.all() else self.passing.solve(mass, transpose=True)
        )

    def in_a_cycle(self, values: np.ndarray, transpose: bool = False) -> np.ndarray:
        """Their totals until the chain regenerates."""
        anchors, cycle, _ = self._regeneration
        values = values.copy()
        values[anchors] = 0
        found = cycle.solve(values, transpose=transpose)
        found[anchors] = 0
        return found

    def deviation(self, values: np.ndarray, transpose: bool = False) -> np.ndarray:
        """The sum over all steps of what `values` gives beyond its long-run mean."""
        found = self.in_a_cycle(values - self.limit(values, transpose), transpose)
        return found - self.limit(found, transpose)


def best_by(groups: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each group, a member with its highest score."""
    is_best = ~(scores < largest_by(groups, scores, groups.max() + 1)[groups])
    best = np.zeros(groups.max() + 1, int)
    best[groups[is_best]] = np.flatnonzero(is_best)
    return best


def chain_of(pairs: Pairs, chances: np.ndarray, systems: Systems | None = None) -> Recurrence:
    steps = Pairs(pairs.graph(chances), np.arange(pairs.states))
    return Recurrence(steps, systems or Systems(steps.graph))
