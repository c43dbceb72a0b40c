"""One policy's Markov chain with no discount: totals until it ends, and means in the long run.

I − P is singular where the chain has closed classes, and nearly so where it lingers. So what is
factorised has a leak just above rounding, which keeps every pivot positive. Each solution is then
corrected against the true equations.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, bicgstab, gcrotmk

from rescrl_jax.host import systems as host
from rescrl_jax.host.graphs import closed_classes, rows_of, strong_components
from rescrl_jax.host.ordering import sparse_order
from rescrl_jax.host.pairs import Choices
from rescrl_jax.host.systems import EPSILON, System

LONGEST = 1e12  # moves. A chain that lingers for longer is beyond float64
_LEAK = 64 * EPSILON
_MOST_CORRECTIONS = 8
_SMALL_CYCLES = 64  # states, up to which a chain is as good as triangular


class Systems:
    """Chooses how to solve the chains of one model, and keeps the order of elimination."""

    def __init__(self, choices: Choices) -> None:
        self._choices = choices

    def __call__(self, jumps: scipy.sparse.csr_array) -> System:
        if host.is_small(jumps):
            return host.DenseFactors(jumps, 1)
        # SciPy numbers the strong components from the last that is reached to the first.
        labels = strong_components(jumps)
        is_ordered = (labels[rows_of(jumps)] >= labels[jumps.indices]).all()
        if is_ordered and np.bincount(labels).max() <= _SMALL_CYCLES:
            return host.SparseFactors(np.argsort(-labels, kind="stable"), jumps, 1)
        if self._mixes_quickly or not self._factoriser:
            return _Krylov(jumps, lambda: self._factoriser)
        return self._factoriser(jumps, 1)

    @cached_property
    def _graph(self) -> scipy.sparse.csr_array:
        return self._choices.graph()

    @cached_property
    def _mixes_quickly(self) -> bool:
        exits = np.bincount(self._choices.owner, self._choices.leaving, self._choices.states)
        return host.mixes_quickly(_scaled(self._graph, 1 / np.where(exits > 0, exits, 1)))

    @cached_property
    def _factoriser(self) -> Callable[[Any, float], System] | None:
        if host.is_full(self._graph):
            return host.DenseFactors
        order = sparse_order(self._graph)
        return None if order is None else partial(host.SparseFactors, order)


def _scaled(matrix: Any, by_row: np.ndarray) -> scipy.sparse.csr_array:
    data = matrix.data * np.repeat(by_row, np.diff(matrix.indptr))
    return scipy.sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)


class _Krylov:
    """For a chain whose factors would fill in. Where it is slow, they are tried after all."""

    def __init__(self, jumps: Any, factoriser: Callable[[], Any]) -> None:
        self._jumps, self._factoriser = jumps, factoriser
        self._factors: System | None = None
        self.solve_work = self.work = 60.0 * jumps.nnz

    @property
    def iterates(self) -> bool:
        return self._factors is None

    def solve(
        self, rhs: np.ndarray, guess: Any = None, transpose: bool = False, error: float = 0
    ) -> np.ndarray:
        jumps, solution = self._jumps.T if transpose else self._jumps, np.zeros(rhs.shape)
        operator = LinearOperator(jumps.shape, lambda x: x - jumps @ x, dtype=float)
        for k, size in enumerate(abs(rhs).max(axis=0)):
            if self._factors:
                break
            if not 0 < size < np.inf:
                continue
            column, failed = bicgstab(operator, rhs[:, k] / size, rtol=1e-8, maxiter=150)
            if failed and (factorise := self._factoriser()):
                self._factors = factorise(self._jumps, 1)
            elif failed:
                column = gcrotmk(operator, rhs[:, k] / size, rtol=1e-8, maxiter=100)[0]
            solution[:, k] = size * column
        return self._factors.solve(rhs, None, transpose) if self._factors else solution


class Chain:
    """`steps` has one pair for each state. Arrays are (state, k).

    `basins`, if known, is the closed class in which each state is sure to end.
    """

    def __init__(self, steps: Choices, systems: Systems, basins: np.ndarray | None = None):
        self.steps, self._systems, self._known_basins = steps, systems, basins
        # Steps on the spot are left out of the factors, so that they cost no digits.
        self._leaving = np.where(steps.leaving > 0, steps.leaving, 1)[:, None]

    @cached_property
    def system(self) -> System:
        return self._systems(_scaled(self.steps.moves, (1 - _LEAK) / self._leaving[:, 0]))

    def _roughly(self, rhs: np.ndarray, transpose: bool) -> np.ndarray:
        if transpose:
            return self.system.solve(rhs, None, True) / self._leaving
        return self.system.solve(rhs / self._leaving)

    def _drift(self, point: np.ndarray, transpose: bool) -> np.ndarray:
        if not transpose:
            return self.steps.drift(point)
        return np.column_stack([self.steps.net_inflow(mass) for mass in point.T])

    def _corrected(self, rhs: np.ndarray, transpose: bool, less: Any = None) -> np.ndarray:
        """Solve (I − P)x = rhs, after taking the part `less(residual)` out of each residual."""
        point, residual, last = np.zeros(rhs.shape), rhs, np.inf
        for done in range(_MOST_CORRECTIONS):
            change = self._roughly(residual - less(residual) if less else residual, transpose)
            point += change
            # The error falls by about the same share each time, which foretells the next change.
            sizes = abs(point) + EPSILON * abs(point).max(axis=0) + 1e-300
            share = float((abs(change) / sizes).max(initial=0))
            if done and not 1e-7 < share < last / 2:
                break
            residual, last = rhs + self._drift(point, transpose), share
        return point

    def solve(self, rhs: np.ndarray, transpose: bool = False) -> np.ndarray:
        """(I − P)⁻¹·rhs, for a chain that is sure to end."""
        return self._corrected(rhs, transpose)

    def visits_in_time(self, states: np.ndarray) -> np.ndarray:
        """From each state, the visits to these within about as many moves as can be solved for."""
        marked = np.zeros((self.steps.states, 1))
        marked[states] = 1
        return self._roughly(marked, False)[:, 0]

    @cached_property
    def classes(self) -> np.ndarray:
        """(state,) the number of its closed class, or −1 if it is transient."""
        classes = closed_classes(self.steps.moves)
        return classes if self._known_basins is None else np.where(classes < 0, -1, self._basins)

    @cached_property
    def _basins(self) -> Any:
        if self._known_basins is not None:
            return self._known_basins
        return np.zeros(self.steps.states, int) if self.classes.max() == 0 else None

    @cached_property
    def passing(self) -> "Chain":
        """The chain that ends one step after it enters a closed class."""
        closed = self.classes >= 0
        moves = self.steps.only_from(~closed).moves
        return Chain(Choices(moves, self.steps.owner, 1.0 * closed), self._systems)

    @cached_property
    def _members(self) -> scipy.sparse.csr_array:
        """(class, state)"""
        states = np.flatnonzero(self.classes >= 0)
        parts = np.ones(len(states)), (self.classes[states], states)
        return scipy.sparse.csr_array(parts, (self.classes.max() + 1, self.steps.states))

    def by_class(self, values: np.ndarray) -> np.ndarray:
        """The sums over each closed class."""
        return self._members @ values

    def _on_classes(self, by_class: np.ndarray) -> np.ndarray:
        return np.where(self.classes[:, None] >= 0, by_class[self.classes], 0)

    @cached_property
    def stationary(self) -> np.ndarray:
        """(state, 1) each closed class's own stationary law."""

        def normalised(mass: np.ndarray) -> np.ndarray:
            mass = np.where(self.classes[:, None] >= 0, np.maximum(mass, 1e-290), 0)
            return mass / self.by_class(mass)[self.classes]

        law = normalised(1 / self._leaving)
        if not self.steps.leaving[self.classes >= 0].any():
            return law
        for _ in range(_MOST_CORRECTIONS):
            # Factors keep the digits of the smallest chances, as they only add and multiply.
            if self.system.iterates:
                moved = law + self._roughly(self._drift(law, True), True)
            else:
                moved = self._roughly(law * self._leaving, True)
            last, law = law, normalised(moved)
            if abs(law - last).max() <= 1e-13 * law.min(where=law > 1e-4, initial=1):
                break
        return law

    def limit(self, values: np.ndarray, transpose: bool = False) -> np.ndarray:
        """P*·values, where P* is the mean of the powers of P."""
        if transpose:
            return self.stationary * self._on_classes(self.absorbed(values))
        means = self.by_class(self.stationary * values)
        if self._basins is not None:
            return means[self._basins]
        # The last column is the chance of arriving, which only the leak keeps from 1.
        ends = self._on_classes(np.column_stack([means, np.ones(len(means))]))
        found = self.passing.solve(ends)
        return found[:, :-1] / found[:, -1:]

    def absorbed(self, mass: np.ndarray) -> np.ndarray:
        """How much of it ends in each closed class."""
        if self.classes.max() == 0:
            return mass.sum(axis=0, keepdims=True)
        return self.by_class(self.passing.solve(mass, True))

    def deviation(self, values: np.ndarray, transpose: bool = False) -> np.ndarray:
        """The sum over all steps of what `values` gives beyond its long-run mean."""
        limit = partial(self.limit, transpose=transpose)
        point = self._corrected(values - limit(values), transpose, limit)
        return point - limit(point)
