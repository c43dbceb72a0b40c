"""Bellman backups in the order of the graph, from its ends backwards (Dai and Goldsmith 2007).

Where there is no cycle, one such pass gives the best values. Where there are few, it comes near.
"""

import itertools
from typing import Any

import numpy as np

from rescrl_jax.host.graphs import distinct, entries_in, one_in_each_row
from rescrl_jax.host.pairs import Choices, Pairs

_SHARE = 0.1  # of the states: the most levels, and the most that are taken out of turn


def levels_of(choices: Choices, ahead: Any) -> list[np.ndarray] | None:
    """Sets of states, each after all that it leads to (Kahn 1962). None if cycles are many."""
    graph = Pairs.of(choices.summing() @ ahead, np.arange(choices.states)).moves
    entering, successors = graph.tocsc(), np.diff(graph.indptr)
    left, levels, early = successors.copy(), [np.flatnonzero(successors == 0)], 0
    while len(levels[-1]) and max(len(levels), early) < _SHARE * choices.states:
        left[levels[-1]] = -1
        before = entries_in(entering, levels[-1])
        np.subtract.at(left, before, left.dtype.type(1))
        if not len(ready := distinct(before[left[before] == 0])):
            # Cycles are broken at their exits.
            early += len(ready := np.flatnonzero((left > 0) & (left < successors)))
        levels.append(ready)
    return levels[:-1] if (left < 0).all() else None


class BackwardPass:
    def __init__(self, choices: Choices, ahead: Any, levels: list[np.ndarray]) -> None:
        summing = choices.summing()[np.concatenate(levels)]
        self._pairs, rows = summing.indices, ahead[summing.indices]
        # NumPy cannot sum an empty row, so each gets an entry that is next to nothing.
        rows += one_in_each_row(
            0 * self._pairs, ahead.shape[1], 1e-300 * ~np.diff(rows.indptr).astype(bool)
        )
        self._levels, edges = [], np.cumsum([0, *map(len, levels)])
        for states, (first, end) in zip(levels, itertools.pairwise(edges), strict=True):
            pairs = summing.indptr[first : end + 1].astype(np.intp)
            entries = rows.indptr[pairs[0] : pairs[-1] + 1].astype(np.intp)
            own, starts = slice(entries[0], entries[-1]), entries[:-1] - entries[0]
            moves = rows.data[own], rows.indices[own].astype(np.intp), starts
            self._levels.append((states, slice(pairs[0], pairs[-1]), pairs[:-1] - pairs[0], *moves))
        self.work = 8e3 * len(levels) + 10 * rows.nnz + 10 * len(self._pairs)

    def __call__(self, values: np.ndarray, signal: np.ndarray) -> np.ndarray:
        values, signal = values.copy(), signal[self._pairs]
        for states, pairs, firsts, chances, successors, starts in self._levels:
            q = signal[pairs] + np.add.reduceat(chances * values[successors], starts)
            values[states] = np.maximum.reduceat(q, firsts)
        return values
