"""One policy's system (I − P)x = c: factorised where that is cheap, and iterated where not.

P is its chain, times any discount.
"""

import functools
from collections.abc import Callable
from typing import Protocol

import numpy as np
import scipy.sparse  # SciPy imports its slow submodules when they are first used
from scipy.sparse import csr_array

from rescrl_jax.markov.graphs import scaled
from rescrl_jax.markov.ordering import OrderedFactors, component_order, sparse_order
from rescrl_jax.markov.product import ThreadedProduct

EPSILON = float(np.finfo(float).eps)
_ALWAYS_DENSE = 128  # states
_DENSE_SHARE = 0.15  # of non-zero entries, from which LAPACK beats SuperLU
_TRIAL_BACKUPS = 16
_TRIAL_GAIN = 1e-2  # the fraction of a vector's range that they may leave, if a chain mixes quickly
_KRYLOV_PASSES = 8
_ERROR = 1e-12  # relative to each state's own values


class PolicySystem(Protocol):
    iterates: bool  # whether a solve is cheaper for a larger error
    work: float  # about how many nanoseconds it takes to make and to solve once
    solve_work: float  # likewise for each further right-hand side

    def solve(
        self,
        rhs: np.ndarray,
        guess: np.ndarray | None = None,
        transpose: bool = False,
        error: float = 0,
    ) -> np.ndarray:
        """For `rhs` of shape (state, k).

        Only iteration uses the guess, or may stop at an `error`, relative to each state's value.
        """


_Factorise = Callable[[csr_array], PolicySystem | None]  # None if the factors would fill in


class Systems:
    """Chooses how to solve the chains of one model. `graph()` sums all its transitions."""

    def __init__(self, graph: Callable[[], csr_array], discount: float = 1) -> None:
        self._graph = functools.cache(graph)
        self._discount = discount
        self._iterates: bool | None = None

    def __call__(self, chain: csr_array) -> PolicySystem:
        if chain.shape[0] <= _ALWAYS_DENSE * (4 if _is_full(chain) else 1):
            return DenseFactors(chain)
        if self._iterates is None:
            # An undiscounted chain is cut at some states, so it does not show how the model mixes.
            trial = chain if self._discount < 1 else self._graph()
            # Its self-transitions are left out too, and must not be mistaken for termination.
            sums = trial.sum(axis=1).clip(1 if self._discount < 1 else 1e-300)
            self._iterates = _mixes_quickly(scaled(trial, 1 / sums))
            self._iterates &= self._discount < 1 or component_order(trial) is None
        if not self._iterates and (factors := self._factors(chain)):
            return factors
        if self._discount < 1:
            return _Backups(chain, self._discount, self._factors_in_fresh_order)
        return _Krylov(chain, self._factors_in_fresh_order)

    @functools.cached_property
    def _order(self) -> np.ndarray | None:
        return sparse_order(self._graph())

    def _factors(self, chain: csr_array) -> PolicySystem | None:
        if _is_full(chain):
            return DenseFactors(chain)
        # With a discount, one order for all policies is quicker than a search for each.
        order = component_order(chain, search=self._discount == 1)
        if order is None:
            order = self._order
        if order is None and self._discount < 1:
            order = component_order(chain)
        return None if order is None else SparseFactors(order, chain)

    def _factors_in_fresh_order(self, chain: csr_array) -> PolicySystem | None:
        """One policy's may stay sparse, even if those of all its actions together would not."""
        if _is_full(chain):
            return DenseFactors(chain)
        return None if (order := sparse_order(chain)) is None else SparseFactors(order, chain)


def _is_full(chain: csr_array) -> bool:
    return bool(chain.nnz > _DENSE_SHARE * chain.shape[0] ** 2)


def _mixes_quickly(chain: csr_array) -> bool:
    """Whether a few transitions flatten an arbitrary vector."""
    values = np.random.default_rng(0).standard_normal(chain.shape[0])
    ranges = []
    for _ in range(2):
        for _ in range(_TRIAL_BACKUPS):
            values = chain @ values
        ranges.append(np.ptp(values))
    return bool(ranges[1] <= _TRIAL_GAIN * ranges[0])


class DenseFactors:
    """The transpose is factorised, in which the diagonal is always the largest pivot."""

    iterates = False

    def __init__(self, chain: csr_array) -> None:
        states = chain.shape[0]
        matrix = -chain.toarray()
        matrix.flat[:: states + 1] += 1
        self._factors = scipy.linalg.lapack.dgetrf(matrix.T, overwrite_a=True)[:2]
        self.work = 1e5 + 4 * states**2 + states**3 / 50
        self.solve_work = states**2 / 10

    def solve(
        self,
        rhs: np.ndarray,
        guess: np.ndarray | None = None,
        transpose: bool = False,
        error: float = 0,
    ) -> np.ndarray:
        return scipy.linalg.lapack.dgetrs(*self._factors, rhs, trans=int(not transpose))[0]


class SparseFactors:
    iterates = False

    def __init__(self, order: np.ndarray, chain: csr_array) -> None:
        self._factors = OrderedFactors(_identity(chain.shape[0]) - chain, order)
        self.solve_work = self._factors.nnz / 2 + 6 * chain.shape[0]
        self.work = 3e5 + 40 * self.solve_work

    def solve(
        self,
        rhs: np.ndarray,
        guess: np.ndarray | None = None,
        transpose: bool = False,
        error: float = 0,
    ) -> np.ndarray:
        return self._factors.solve(rhs, transpose)


@functools.lru_cache(maxsize=2)
def _identity(states: int) -> csr_array:
    return scipy.sparse.eye_array(states, format="csr")


class _Krylov:
    """BiCGStab (van der Vorst 1992), to eight digits. Where it is slow, factors are tried."""

    iterates = True

    def __init__(self, chain: csr_array, factorise: _Factorise) -> None:
        self._chain = chain
        self._factorise = functools.cache(lambda: factorise(chain))
        self._factors: PolicySystem | None = None
        self.solve_work = self.work = 60.0 * chain.nnz

    def solve(
        self,
        rhs: np.ndarray,
        guess: np.ndarray | None = None,
        transpose: bool = False,
        error: float = 0,
    ) -> np.ndarray:
        operator = _operator(self._chain, transpose)
        solution = np.zeros(rhs.shape)
        for k, size in enumerate(abs(rhs).max(axis=0)):
            if not self._factors and 0 < size < np.inf:
                column, failed = scipy.sparse.linalg.bicgstab(
                    operator, rhs[:, k] / size, rtol=1e-8, maxiter=150
                )
                self._factors = self._factorise() if failed else None
                if failed and not self._factors:
                    column = scipy.sparse.linalg.gcrotmk(
                        operator, rhs[:, k] / size, rtol=1e-8, maxiter=100
                    )[0]
                solution[:, k] = size * column
        return self._factors.solve(rhs, transpose=transpose) if self._factors else solution


def _operator(chain: csr_array, transpose: bool) -> "scipy.sparse.linalg.LinearOperator":
    chain = chain.T if transpose else chain
    return scipy.sparse.linalg.LinearOperator(chain.shape, lambda x: x - chain @ x, dtype=float)


class _Backups(_Krylov):
    """Bellman backups under a discount, to a residual that is small beside each state's values."""

    def __init__(self, chain: csr_array, discount: float, factorise: _Factorise) -> None:
        super().__init__(chain, factorise)
        # No solution is more than this many times the size of its right-hand side.
        self._growth = 1 / (1 - discount)
        self.solve_work = 30 * chain.nnz
        self.work = self.solve_work / 2  # as most policies are evaluated only roughly

    def solve(
        self,
        rhs: np.ndarray,
        guess: np.ndarray | None = None,
        transpose: bool = False,
        error: float = 0,
    ) -> np.ndarray:
        error = max(error, _ERROR)
        if self._factors is None:
            chain = self._chain.T if transpose else self._chain
            point = rhs if guess is None else guess
            if transpose:
                point = rhs * self._growth
            point, settled = self._backups(chain, rhs, point, centre=not transpose, error=error)
            if settled:
                return point
            if (factors := self._factorise()) is None:
                columns = zip(rhs.T, point.T, strict=True)
                return np.column_stack([self._krylov(chain, *column, error) for column in columns])
            self._factors = factors
        return self._factors.solve(rhs, transpose=transpose)

    def _unsettled(
        self, rhs: np.ndarray, point: np.ndarray, residual: np.ndarray, error: float
    ) -> np.ndarray:
        """The residual, with 0 wherever it is small enough."""
        allowed = (error / self._growth + 4 * EPSILON) * abs(point) + error * abs(rhs)
        return np.where(abs(residual) > allowed, residual, 0)

    def _backups(
        self, chain: csr_array, rhs: np.ndarray, point: np.ndarray, centre: bool, error: float
    ) -> tuple[np.ndarray, bool]:
        """Iterate for as long as the residual keeps falling fast."""
        sizes = [np.inf] * 4  # of the residual, after each five backups
        backup = ThreadedProduct(chain)
        while True:
            for _ in range(5):
                before, point = point, backup(point, rhs)
            # NumPy is slow along a short axis, so each column is laid out in a row here.
            columns = np.ascontiguousarray(point.T)
            change = columns - before.T
            magnitudes = abs(columns)
            low, high = change.min(axis=1), change.max(axis=1)
            level = np.zeros(len(columns))
            least, most = magnitudes.min(axis=1), magnitudes.max(axis=1)
            even = least > 1e-3 * most
            if centre:
                # P keeps a constant, so the mean change continues as a geometric series: add its
                # sum. That would swamp a state whose value is far smaller than the others'.
                level = ((low > 0) | (high < 0) | even) * change.mean(axis=1)
                columns += (self._growth - 1) * level[:, None]
                point = np.ascontiguousarray(columns.T)
            spreads = np.maximum(level - low, high - level)
            sizes.append(spreads.max())
            if even.all() and (spreads <= (error / self._growth + 4 * EPSILON) * 4 * least).all():
                return point, True
            if sizes[-1] <= 4 * error * most.max():
                left = self._unsettled(rhs, point, change.T - level, error)
                if not left.any():
                    return point, True
                sizes[-1] = abs(left).max()
            if not sizes[-1] < sizes[-5] / 10:
                return point, False

    def _krylov(
        self, chain: csr_array, rhs: np.ndarray, point: np.ndarray, error: float
    ) -> np.ndarray:
        """The best that a bounded number of steps finds. The certificate counts what is left."""
        operator = _operator(chain, transpose=False)
        residual = self._unsettled(rhs, point, rhs - operator @ point, error)
        for _ in range(_KRYLOV_PASSES):
            if not (size := abs(residual).max()) > 0:
                break
            wanted = np.clip(error * abs(rhs).max() / size / 10, 1e-9, 1e-2)
            step, _ = scipy.sparse.linalg.bicgstab(
                operator, residual / size, rtol=wanted, maxiter=1000
            )
            tried = point + size * step
            left = self._unsettled(rhs, tried, rhs - operator @ tried, error)
            if not abs(left).max() < size:
                break
            point, residual = tried, left
        return point
