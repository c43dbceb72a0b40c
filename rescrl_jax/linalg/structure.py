"""Choosing a kernel from where the transitions are non-zero. This runs once, on the host."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
from jax import Array

from rescrl_jax.batching.lanes import UNROLL_LIMIT
from rescrl_jax.linalg.banded import Band, Banded
from rescrl_jax.linalg.dense import Dense, neighbours_of
from rescrl_jax.linalg.neighbours import Layout, Untranslatable
from rescrl_jax.linalg.sparse import Sparse
from rescrl_jax.linalg.transitions import Transitions

_ALWAYS_DENSE = 12  # states
_WIDEST_BAND = 40  # past this, bandwidth² operations for each state cost more than iterating
_LARGEST_BAND = 2**24  # states × bandwidth
_DENSE_SHARE = 0.2  # non-zero, from which a dense array takes about as little memory
_TAIL_COST = 4  # how many slots of `Sparse`'s table take as long as one entry of its tail


def pack(matrices: Sequence[scipy.sparse.csr_array], banded: bool = True) -> list[Transitions]:
    """Store (S·A, S) matrices of one shape in one common structure, for the fastest kernel."""
    pairs, states = matrices[0].shape
    if banded and states > _ALWAYS_DENSE and (bands := _bands(matrices)):
        return [Banded(rows, band) for rows, band in zip(_rows(matrices), bands, strict=True)]
    filled = max(matrix.nnz for matrix in matrices) / (pairs * states)
    if states <= UNROLL_LIMIT or filled >= _DENSE_SHARE:
        arrays: list[Any] = [matrix.toarray().reshape(states, -1, states) for matrix in matrices]
        return [Dense(array) for array in arrays]
    return list(_rows(matrices))


def for_one_kernel(transitions: object) -> tuple[Any, Layout, Array | None]:
    """The transitions as a generated kernel holds them, its layout, and its order of states."""
    if not isinstance(transitions, Dense | Banded | Sparse):
        raise Untranslatable("a finite horizon")
    if transitions.iterates:
        raise Untranslatable(f"{transitions.shape[0]:,} {transitions.kind} states, which iterate")
    if transitions.kind == "tiny":
        return transitions, Layout(), None
    stored: Any = transitions
    moves = (
        stored.band.neighbours() if stored.kind == "banded" else neighbours_of(stored.probabilities)
    )
    return dataclasses.replace(moves, source=stored), moves.layout, moves.order


def _rows(matrices: Sequence[scipy.sparse.csr_array]) -> list[Sparse]:
    lengths = [np.diff(matrix.indptr) for matrix in matrices]
    # A further slot pays if more than one row in `_TAIL_COST` would use it.
    slots = max(1, *(int(np.quantile(n, 1 - 1 / _TAIL_COST, method="higher")) for n in lengths))
    longest = max(int(n.max()) for n in lengths)
    slots = longest if longest <= 2 * slots else slots
    tail = max(int(np.maximum(n - slots, 0).sum()) for n in lengths)
    return [Sparse.from_scipy(matrix, slots, tail) for matrix in matrices]


def _bands(matrices: Sequence[scipy.sparse.csr_array]) -> list[Band] | None:
    pairs, states = matrices[0].shape
    widest = min(_WIDEST_BAND, states // 3, _LARGEST_BAND // states)
    orders = []
    width = 0
    neighbours = 1
    for matrix in matrices:
        # A state's rows are adjacent, so every A-th row pointer merges them.
        pattern = (np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr[:: pairs // states])
        graph = scipy.sparse.csr_array(pattern, shape=(states, states), copy=True)
        if _spreads_too_fast(graph, widest):
            return None
        graph.sum_duplicates()
        if np.bincount(graph.indices).max() > 2 * widest + 1:  # as where many states can end
            return None
        order, bandwidth = _narrowest_order(graph)
        if bandwidth > widest:
            return None
        orders.append(order)
        width = max(width, bandwidth)
        neighbours = max(neighbours, np.diff(graph.indptr).max())
    return [
        Band.from_scipy(matrix, order, width, int(neighbours))
        for matrix, order in zip(matrices, orders, strict=True)
    ]


def _spreads_too_fast(graph: scipy.sparse.csr_array, width: int) -> bool:
    """A quick proof that no order has this bandwidth: a few steps reach too many states."""
    reached = np.array([0])
    for moves in range(1, 9):
        reached = np.union1d(reached, graph[reached].indices)
        if len(reached) > 2 * width * moves + 1:
            return True
    return False


def _narrowest_order(graph: scipy.sparse.csr_array) -> tuple[np.ndarray, int]:
    from scipy.sparse.csgraph import reverse_cuthill_mckee  # which imports all of scipy.linalg

    source, target = graph.nonzero()
    # Self-loops distort the degrees from which reverse Cuthill–McKee picks its first state.
    moves = source != target
    links = scipy.sparse.csr_array((moves[moves], (source[moves], target[moves])), graph.shape)

    def width(order: np.ndarray) -> int:
        position = np.argsort(order)
        return int(np.abs(position[source] - position[target]).max(initial=0))

    order = min(np.arange(graph.shape[0]), reverse_cuthill_mckee(links), key=width)
    return order, width(order)
