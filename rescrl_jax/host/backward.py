"""Bellman backups in the order of the graph, from its ends backwards (Dai and Goldsmith 2007).

Where there is no cycle, one such pass gives the best values. Where there are few, it comes near.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from rescrl_jax.markov.graphs import distinct, entries_in, one_in_each_row
from rescrl_jax.markov.pairs import Pairs, PairsByState

_SHARE = 0.1  # of the states: the most levels, and the most that are taken out of turn


def levels_of(choices: PairsByState, transitions: csr_array) -> list[np.ndarray] | None:
    """Sets of states, each after all that it leads to (Kahn 1962). None if cycles are many."""
    graph = Pairs.of(choices.summing() @ transitions, np.arange(choices.states)).moves
    entering = graph.tocsc()
    successors = np.diff(graph.indptr)
    left = successors.copy()  # successors that have no level yet, or −1 once the state has one
    levels = [np.flatnonzero(successors == 0)]
    early = 0  # states taken out of turn
    while len(levels[-1]) and max(len(levels), early) < _SHARE * choices.states:
        left[levels[-1]] = -1
        before = entries_in(entering, levels[-1])
        np.subtract.at(left, before, left.dtype.type(1))
        ready = distinct(before[left[before] == 0])
        if not len(ready):
            # Cycles are broken at their exits.
            ready = np.flatnonzero((left > 0) & (left < successors))
            early += len(ready)
        levels.append(ready)
    return levels[:-1] if (left < 0).all() else None


class _Level(NamedTuple):
    """Its states' rows of the transitions, laid out for `reduceat`."""

    states: np.ndarray
    pairs: slice
    first_pairs: np.ndarray  # (state,)
    chances: np.ndarray  # (entry,)
    successors: np.ndarray  # (entry,)
    first_entries: np.ndarray  # (pair,)


class BackwardPass:
    def __init__(
        self, choices: PairsByState, transitions: csr_array, levels: list[np.ndarray]
    ) -> None:
        summing = choices.summing()[np.concatenate(levels)]
        self._pairs = summing.indices
        rows = transitions[summing.indices]
        # NumPy cannot sum an empty row, so each gets an entry that is next to nothing.
        is_empty = ~np.diff(rows.indptr).astype(bool)
        rows += one_in_each_row(0 * self._pairs, transitions.shape[1], values=1e-300 * is_empty)
        self._levels: list[_Level] = []
        edges = np.cumsum([0, *map(len, levels)])
        for states, (first, end) in zip(levels, itertools.pairwise(edges), strict=True):
            pairs = summing.indptr[first : end + 1].astype(np.intp)
            entries = rows.indptr[pairs[0] : pairs[-1] + 1].astype(np.intp)
            span = slice(entries[0], entries[-1])
            level = _Level(
                states=states,
                pairs=slice(pairs[0], pairs[-1]),
                first_pairs=pairs[:-1] - pairs[0],
                chances=rows.data[span],
                successors=rows.indices[span].astype(np.intp),
                first_entries=entries[:-1] - entries[0],
            )
            self._levels.append(level)
        self.work = 8e3 * len(levels) + 10 * rows.nnz + 10 * len(self._pairs)

    def __call__(self, values: np.ndarray, signal: np.ndarray) -> np.ndarray:
        values = values.copy()
        signal = signal[self._pairs]
        for states, pairs, first_pairs, chances, successors, first_entries in self._levels:
            q = signal[pairs] + np.add.reduceat(chances * values[successors], first_entries)
            values[states] = np.maximum.reduceat(q, first_pairs)
        return values
