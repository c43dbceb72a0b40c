"""Sparse factorisations in SciPy: whether one would fill in, and an order that keeps it sparse."""

import numpy as np
import scipy.sparse  # SciPy imports its slow submodules when they are first used
from scipy.sparse import csr_array

from rescrl_jax.markov.graphs import strong_components

_SMALL_COMPONENT = 64  # states, which fill in little in any order
# A factorisation holds a dense block about as wide as the graph's widest cut, in states.
_WIDEST_CUT = 1200


def component_order(chain: csr_array, search: bool = True) -> np.ndarray | None:
    """For a chain with few cycles: its strong components in turn, which is block triangular.

    The order within large ones takes a `search`.
    """
    labels = strong_components(chain)
    large = np.flatnonzero(np.bincount(labels)[labels] > _SMALL_COMPONENT)
    order = np.arange(len(labels))
    if len(large):
        if not search or 2 * len(large) > len(labels):
            return None
        if (order_within := sparse_order(chain[large][:, large])) is None:
            return None
        order[large] = large[order_within]
    return order[np.argsort(-labels[order], kind="stable")]


def sparse_order(matrix: csr_array) -> np.ndarray | None:
    """A minimum-degree order for matrices with these non-zeros, or None if all would fill in.

    States that very many others touch, such as a common end, go last. They cost a row each there,
    and would otherwise make the search for an order slow and the graph look wide.
    """
    pattern = csr_array((np.ones(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape)
    links = (pattern + pattern.T).tocsr()
    degrees = np.diff(links.indptr)
    is_hub = degrees > 8 * np.median(degrees) + 8
    kept = np.flatnonzero(~is_hub)
    if is_hub.any():
        links = links[kept][:, kept]
    if len(kept) > _WIDEST_CUT and _widest_cut(links) > _WIDEST_CUT:
        return None
    # SciPy gives its minimum-degree order only with a factorisation. An incomplete one is quickest.
    dominant = scipy.sparse.diags_array(2 * links.sum(axis=1) + 1, format="csr") - links
    options = {"SymmetricMode": True}
    trial = scipy.sparse.linalg.spilu(
        dominant.T,
        drop_tol=0.5,
        fill_factor=1,
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        options=options,
    )
    return np.concatenate([kept[np.argsort(trial.perm_c)], np.flatnonzero(is_hub)])


def _widest_cut(links: csr_array) -> int:
    """About the most states at one distance from a start, in the largest connected part."""
    part = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
    start = int((part == np.bincount(part).argmax()).argmax())
    order, parents = scipy.sparse.csgraph.breadth_first_order(links, start)
    position = np.empty(links.shape[0], int)
    position[order] = np.arange(len(order))
    return int(np.max(position[order[1:]] - position[parents[order[1:]]], initial=0))


class OrderedFactors:
    """LU of a matrix whose diagonal needs no pivoting. No rows are swapped, so zeros stay exact."""

    def __init__(self, matrix: csr_array, order: np.ndarray) -> None:
        self._order = order
        self._position = np.empty(len(order), matrix.indices.dtype)
        self._position[order] = np.arange(len(order))
        rows = matrix[order]
        parts = rows.data, self._position[rows.indices], rows.indptr
        transposed = scipy.sparse.csc_array(parts, shape=matrix.shape)
        self._factors = scipy.sparse.linalg.splu(
            transposed,
            permc_spec="NATURAL",
            diag_pivot_thresh=0.0,
            relax=1,
            panel_size=1,
            options={"SymmetricMode": True},
        )
        self.nnz = self._factors.nnz

    def solve(self, rhs: np.ndarray, transpose: bool = False) -> np.ndarray:
        solution = self._factors.solve(rhs.T.take(self._order, -1).T, "N" if transpose else "T")
        return solution.T.take(self._position, -1).T
