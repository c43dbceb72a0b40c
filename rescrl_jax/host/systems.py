"""Solving (I − γPπ)x = c in SciPy, by factorising where that is cheap and iterating where not."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import scipy.sparse
from scipy.linalg.lapack import dgetrf, dgetrs
from scipy.sparse.linalg import LinearOperator, bicgstab

from rescrl_jax.host.ordering import OrderedFactors, sparse_order
from rescrl_jax.host.product import Product

EPSILON = float(np.finfo(float).eps)
_ALWAYS_DENSE = 128  # states
_DENSE_SHARE = 0.15  # of non-zero entries, from which LAPACK beats SuperLU
_TRIAL_BACKUPS, _TRIAL_GAIN = 16, 1e-2
_KRYLOV_PASSES = 8
_ERROR = 1e-12  # as a share of each state's own values


class System(Protocol):
    """I − γPπ for one policy."""

    @property
    def iterates(self) -> bool:
        """Whether a solve is cheaper for a larger error."""

    @property
    def work(self) -> float:
        """About how many nanoseconds it takes to make and to solve once."""

    @property
    def solve_work(self) -> float:
        """Likewise for each further right-hand side."""

    def solve(
        self, rhs: np.ndarray, guess: Any = None, transpose: bool = False, error: float = 0
    ) -> np.ndarray:
        """For `rhs` of shape (state, k).

        Only iteration uses the guess, or may stop at an `error`, as a share of each state's value.
        """


def choose_system(chain: Any, every_move: Callable[[], Any]) -> Callable[[Any, float], System]:
    """What makes the systems of a model, from γPπ and γ.

    `chain` is one policy's γPπ, and `every_move()` has the non-zeros of all of them.
    """
    if is_small(chain):
        return DenseFactors
    if mixes_quickly(chain):
        return _Iteration
    if is_full(chain):
        return DenseFactors
    order = sparse_order(every_move())
    return _Iteration if order is None else functools.partial(SparseFactors, order)


def is_full(chain: Any) -> bool:
    return bool(chain.nnz > _DENSE_SHARE * chain.shape[0] ** 2)


def is_small(chain: Any) -> bool:
    """Whether dense factors are the quickest, however the chain mixes."""
    return bool(chain.shape[0] <= _ALWAYS_DENSE * (4 if is_full(chain) else 1))


def mixes_quickly(chain: scipy.sparse.csr_array) -> bool:
    """Whether a few moves flatten an arbitrary vector."""
    values = np.random.default_rng(0).standard_normal(chain.shape[0])
    for _ in range(_TRIAL_BACKUPS):
        values = chain @ values
    before = np.ptp(values)
    for _ in range(_TRIAL_BACKUPS):
        values = chain @ values
    return bool(np.ptp(values) <= _TRIAL_GAIN * before)


class DenseFactors:
    """The transpose is factorised, in which the diagonal is always the largest pivot."""

    iterates = False

    def __init__(self, chain: scipy.sparse.csr_array, discount: float) -> None:
        matrix, states = -chain.toarray(), chain.shape[0]
        matrix.flat[:: states + 1] += 1
        self._factors = dgetrf(matrix.T, overwrite_a=True)[:2]
        self.work, self.solve_work = 1e5 + 4 * states**2 + states**3 / 50, states**2 / 10

    def solve(
        self, rhs: np.ndarray, guess: Any = None, transpose: bool = False, error: float = 0
    ) -> np.ndarray:
        return dgetrs(*self._factors, rhs, trans=int(not transpose))[0]


class SparseFactors:
    iterates = False

    def __init__(self, order: np.ndarray, chain: scipy.sparse.csr_array, discount: float) -> None:
        self._factors = OrderedFactors(_identity(chain.shape[0]) - chain, order)
        self.solve_work = self._factors.nnz / 2 + 6 * chain.shape[0]
        self.work = 3e5 + 40 * self.solve_work

    def solve(
        self, rhs: np.ndarray, guess: Any = None, transpose: bool = False, error: float = 0
    ) -> np.ndarray:
        return self._factors.solve(rhs, transpose)


@functools.lru_cache(maxsize=2)
def _identity(states: int) -> scipy.sparse.csr_array:
    return scipy.sparse.eye_array(states, format="csr")


class _Iteration:
    """Bellman backups, to a residual that is small beside each state's own values.

    Where they are slow, this policy is factorised if that stays sparse, or else BiCGStab is used.
    """

    iterates = True

    def __init__(self, chain: scipy.sparse.csr_array, discount: float) -> None:
        self._chain, self._discount = chain, discount
        # No solution is more than this many times the size of its right-hand side.
        self._growth = 1 / (1 - discount)
        self._factors: System | None = None
        self.solve_work = 30 * chain.nnz
        self.work = self.solve_work / 2  # as most policies are evaluated only roughly

    def solve(
        self, rhs: np.ndarray, guess: Any = None, transpose: bool = False, error: float = 0
    ) -> np.ndarray:
        error = max(error, _ERROR)
        if self._factors is None:
            chain = self._chain.T if transpose else self._chain
            point = rhs * self._growth if transpose else rhs if guess is None else guess
            point, settled = self._backups(chain, rhs, point, not transpose, error)
            if settled:
                return point
            if (order := self._own_order) is None:
                columns = zip(rhs.T, point.T, strict=True)
                return np.column_stack([self._krylov(chain, *column, error) for column in columns])
            self._factors = SparseFactors(order, self._chain, self._discount)
        return self._factors.solve(rhs, None, transpose)

    @functools.cached_property
    def _own_order(self) -> np.ndarray | None:
        return sparse_order(self._chain)

    def _unsettled(self, rhs: Any, point: Any, residual: Any, error: float) -> np.ndarray:
        allowed = (error / self._growth + 4 * EPSILON) * abs(point) + error * abs(rhs)
        return np.where(abs(residual) > allowed, residual, 0)

    def _backups(
        self, chain: Any, rhs: np.ndarray, point: np.ndarray, centre: bool, error: float
    ) -> tuple[np.ndarray, bool]:
        """Go on for as long as the residual keeps falling fast."""
        sizes, backup = [np.inf] * 4, Product(chain)
        while True:
            for _ in range(5):
                before, point = point, backup(point, rhs)
            # NumPy is slow along a short axis, so each column is laid out in a row here.
            columns = np.ascontiguousarray(point.T)
            change, magnitudes = columns - before.T, abs(columns)
            low, high, level = change.min(axis=1), change.max(axis=1), np.zeros(len(columns))
            least, most = magnitudes.min(axis=1), magnitudes.max(axis=1)
            even = least > 1e-3 * most
            if centre:
                # P keeps a constant, so the mean change would go on as a geometric series: add its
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

    def _krylov(self, chain: Any, rhs: np.ndarray, point: np.ndarray, error: float) -> np.ndarray:
        """The best that a bounded number of steps finds. The certificate counts what is left."""
        operator = LinearOperator(chain.shape, lambda x: x - chain @ x, dtype=float)
        residual = self._unsettled(rhs, point, rhs - operator @ point, error)
        for _ in range(_KRYLOV_PASSES):
            if not (size := abs(residual).max()) > 0:
                break
            wanted = np.clip(error * abs(rhs).max() / size / 10, 1e-9, 1e-2)
            tried = point + size * bicgstab(operator, residual / size, rtol=wanted, maxiter=1000)[0]
            left = self._unsettled(rhs, tried, rhs - operator @ tried, error)
            if not abs(left).max() < size:
                break
            point, residual = tried, left
        return point
