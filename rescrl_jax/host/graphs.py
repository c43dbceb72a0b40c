"""Searches of a directed graph, given as a square CSR matrix whose stored entries are its edges."""

from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import breadth_first_order, connected_components


def rows_of(matrix: Any) -> np.ndarray:
    """The row of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def reached(graph: Any, sources: np.ndarray) -> np.ndarray:
    """Whether a path leads to each node from one at which `sources` is true."""
    count = graph.shape[0]
    # One more node, with an edge to every source, makes it a single search.
    targets = np.append(graph.indices, np.flatnonzero(sources)).astype(np.int32)
    starts = np.append(graph.indptr, len(targets)).astype(np.int32)
    joined = scipy.sparse.csr_array((np.ones(len(targets)), targets, starts), (count + 1,) * 2)
    found = np.zeros(count + 1, bool)
    found[breadth_first_order(joined, count, return_predecessors=False)] = True
    return found[:count]


def reaching(graph: Any, targets: Any) -> np.ndarray:
    """Whether a path leads from each node to one at which `targets` is true."""
    return reached(graph.T.tocsr(), targets)


def strong_components(graph: Any) -> np.ndarray:
    """A label for each node, shared by those that can all reach one another."""
    return connected_components(graph, connection="strong")[1]


def closed_classes(graph: Any) -> np.ndarray:
    """The number of each node's closed class, or −1 if it can leave its component for good."""
    labels = strong_components(graph)
    own = labels[rows_of(graph)]
    is_open = np.bincount(own[own != labels[graph.indices]], minlength=len(labels)) > 0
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
