"""An elimination that never subtracts (Grassmann, Taksar and Heyman 1985).

A pivot is the sum of what leaves a state, and never 1 − p. So a chain that takes 1e100 moves to end
keeps all its digits. Each round removes many states that do not touch, by a few sparse products.
"""

from typing import Any

import numpy as np

from rescrl_jax.host.graphs import rows_of, scaled
from rescrl_jax.host.pairs import Pairs

_MOST_WORK = 2e9  # entries over all the rounds, which is about a minute's worth


class Elimination:
    """For a chain that is sure to end. If it would fill in too far, its solutions are NaN."""

    def __init__(self, steps: Pairs) -> None:
        self._rounds: list[tuple[Any, ...]] = []
        random, work = np.random.default_rng(0), 0
        while steps.states and (work := work + 10 * steps.moves.nnz) < _MOST_WORK:
            source, target = rows_of(steps.moves), steps.moves.indices
            # Of two neighbours, the one with more links stays.
            links = np.bincount(np.append(source, target), minlength=steps.states)
            rank, stays = links + random.random(steps.states), np.zeros(steps.states, bool)
            stays[np.where(rank[source] > rank[target], source, target)] = True
            gone, kept = np.flatnonzero(~stays), np.flatnonzero(stays)
            leaving, rest = steps.leaving[gone], steps.moves[kept]
            entering, onward = rest[:, gone], scaled(steps.moves[gone][:, kept], 1 / leaving)
            self._rounds.append((gone, kept, leaving[:, None], entering, onward))
            ending = steps.ending[kept] + entering @ (steps.ending[gone] / leaving)
            steps = Pairs.of(rest[:, kept] + entering @ onward, np.arange(len(kept)), ending)
        self._is_finished = not steps.states

    def solve(self, rhs: np.ndarray, transpose: bool) -> np.ndarray:
        owns = []
        for gone, kept, leaving, entering, onward in self._rounds:
            owns.append(own := rhs[gone])
            rhs = rhs[kept] + (onward.T @ own if transpose else entering @ (own / leaving))
        found = rhs if self._is_finished else np.nan * rhs
        for gone, kept, leaving, entering, onward in reversed(self._rounds):
            own, later, found = owns.pop(), found, np.empty((len(gone) + len(kept), rhs.shape[1]))
            found[kept] = later
            found[gone] = (
                (own + entering.T @ later) / leaving
                if transpose
                else own / leaving + onward @ later
            )
        return found
