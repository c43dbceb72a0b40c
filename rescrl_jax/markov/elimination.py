"""An elimination that never subtracts (Grassmann, Taksar and Heyman 1985).

A pivot is the sum of a state's exit probabilities, never 1 − p. So a chain that takes 1e100 steps
to end keeps all its digits. Each round removes many non-adjacent states, by a few sparse products.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from rescrl_jax.markov.graphs import rows_of, scaled
from rescrl_jax.markov.pairs import Pairs

_MOST_WORK = 2e9  # entries over all the rounds, which is about a minute's worth


class _Round(NamedTuple):
    gone: np.ndarray  # the states that it removes
    kept: np.ndarray
    leaving: np.ndarray  # (gone, 1) their pivots
    entering: csr_array  # (kept, gone)
    onward: csr_array  # (gone, kept) over the pivots


class Elimination:
    """For a chain that is sure to end. If it would fill in too far, its solutions are NaN."""

    def __init__(self, steps: Pairs) -> None:
        self._rounds: list[_Round] = []
        random = np.random.default_rng(0)
        work = 0
        while steps.states and (work := work + 10 * steps.moves.nnz) < _MOST_WORK:
            source, target = rows_of(steps.moves), steps.moves.indices
            # Of two neighbours, the one with more links stays.
            links = np.bincount(np.append(source, target), minlength=steps.states)
            rank = links + random.random(steps.states)
            stays = np.zeros(steps.states, bool)
            stays[np.where(rank[source] > rank[target], source, target)] = True
            gone, kept = np.flatnonzero(~stays), np.flatnonzero(stays)
            leaving = steps.leaving[gone]
            rest = steps.moves[kept]
            entering = rest[:, gone]
            onward = scaled(steps.moves[gone][:, kept], 1 / leaving)
            self._rounds.append(_Round(gone, kept, leaving[:, None], entering, onward))
            ending = steps.ending[kept] + entering @ (steps.ending[gone] / leaving)
            steps = Pairs.of(rest[:, kept] + entering @ onward, np.arange(len(kept)), ending)
        self._is_finished = not steps.states

    def solve(self, rhs: np.ndarray, transpose: bool) -> np.ndarray:
        removed = []  # each round's rows of the right-hand side
        for gone, kept, leaving, entering, onward in self._rounds:
            gone_rhs = rhs[gone]
            removed.append(gone_rhs)
            rhs = rhs[kept] + (
                onward.T @ gone_rhs if transpose else entering @ (gone_rhs / leaving)
            )
        # Back substitution.
        found = rhs if self._is_finished else np.nan * rhs
        for gone, kept, leaving, entering, onward in reversed(self._rounds):
            gone_rhs = removed.pop()
            later = found
            found = np.empty((len(gone) + len(kept), rhs.shape[1]))
            found[kept] = later
            if transpose:
                found[gone] = (gone_rhs + entering.T @ later) / leaving
            else:
                found[gone] = gone_rhs / leaving + onward @ later
        return found
