"""Searches of a directed graph, given as a square CSR matrix whose stored entries are its edges."""

import numpy as np
import scipy.sparse  # SciPy imports its slow submodules when they are first used
from scipy.sparse import csc_array, csr_array


def rows_of(matrix: csr_array) -> np.ndarray:
    """The row of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def entries_in(matrix: csr_array | csc_array, rows: np.ndarray) -> np.ndarray:
    """The columns of these rows' entries. It is far quicker than indexing the matrix."""
    starts = matrix.indptr[rows]
    counts = matrix.indptr[rows + 1] - starts
    ends = counts.cumsum()
    return matrix.indices[np.arange(counts.sum()) + np.repeat(starts - ends + counts, counts)]


def distinct(numbers: np.ndarray) -> np.ndarray:
    """`np.unique`, which is several times slower on a few numbers."""
    numbers = np.sort(numbers)
    return numbers[numbers != np.append([-1], numbers[:-1])]


def scaled(matrix: csr_array, by_row: np.ndarray) -> csr_array:
    data = matrix.data * np.repeat(by_row, np.diff(matrix.indptr))
    return csr_array((data, matrix.indices, matrix.indptr), matrix.shape)


def one_in_each_row(columns: np.ndarray, width: int, values: float | np.ndarray = 1.0) -> csr_array:
    parts = values * np.ones(len(columns)), columns, np.arange(len(columns) + 1)
    return csr_array(parts, (len(columns), width))


def with_columns(matrix: csr_array, numbers: np.ndarray, width: int) -> csr_array:
    """With each column given a new number."""
    parts = matrix.data, numbers.astype(matrix.indices.dtype)[matrix.indices], matrix.indptr
    return csr_array(parts, (matrix.shape[0], width))


def reached(graph: csr_array, sources: np.ndarray) -> np.ndarray:
    """Whether a path leads to each node from one at which `sources` is true."""
    count = graph.shape[0]
    # One more node, with an edge to every source, makes it a single search.
    targets = np.append(graph.indices, np.flatnonzero(sources)).astype(np.int32)
    starts = np.append(graph.indptr, [len(targets)]).astype(np.int32)
    joined = csr_array((np.ones(len(targets)), targets, starts), (count + 1,) * 2)
    found = np.zeros(count + 1, bool)
    found[scipy.sparse.csgraph.breadth_first_order(joined, count, return_predecessors=False)] = True
    return found[:count]


def reaching(graph: csr_array, targets: np.ndarray) -> np.ndarray:
    """Whether a path leads from each node to one at which `targets` is true."""
    return reached(graph.T.tocsr(), targets)


def strong_components(graph: csr_array) -> np.ndarray:
    """A label for each node, shared by those that can all reach one another.

    SciPy numbers them from the last that is reached to the first (Pearce 2016).
    """
    return scipy.sparse.csgraph.connected_components(graph, connection="strong")[1]


def closed_classes(graph: csr_array) -> np.ndarray:
    """The number of each node's closed class, or −1 if it can leave its component for good."""
    labels = strong_components(graph)
    source_labels = labels[rows_of(graph)]
    is_open = (
        np.bincount(source_labels[source_labels != labels[graph.indices]], minlength=len(labels))
        > 0
    )
    return renumbered(labels, ~is_open[labels])


def renumbered(labels: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The kept labels as 0, 1, 2 and so on, and −1 for the rest."""
    used = np.bincount(labels[kept], minlength=labels.max(initial=0) + 1) > 0
    return np.where(kept, np.cumsum(used)[labels] - 1, -1)


def largest_by(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """The largest value in each of `count` groups, or −∞ for an empty one."""
    largest = np.full(count, -np.inf)
    np.maximum.at(largest, groups, values)
    return largest
