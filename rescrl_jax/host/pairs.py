"""An MDP's moves as a list of (state, action) pairs, and where they can and cannot lead."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import dijkstra

from rescrl_jax.host.graphs import reaching, renumbered, rows_of, strong_components


class Choices:
    """Each pair belongs to a state, which may have any number of them.

    A pair's chance of staying where it is, is not stored: it is whatever the others leave. So each
    row sums to exactly 1, and a chance of 1e-12 of leaving keeps all its digits.

    Args:
        moves: (pair, state) the chances of moving to other states.
        owner: (pair,) each one's state, in ascending order.
        ending: (pair,) the chance of leaving the model altogether.
    """

    def __init__(self, moves: scipy.sparse.csr_array, owner: np.ndarray, ending: np.ndarray):
        self.moves, self.owner, self.ending = moves, owner, ending
        self.states: int = moves.shape[1]

    @classmethod
    def of(cls, matrix: Any, owner: np.ndarray, ending: Any = 0.0) -> "Choices":
        """From rows that may hold a chance of staying."""
        moves = scipy.sparse.csr_array(matrix, copy=True)
        moves.data[moves.indices == owner[rows_of(moves)]] = 0
        moves.eliminate_zeros()
        return cls(moves, owner, np.broadcast_to(ending, owner.shape))

    def take(self, pairs: np.ndarray) -> "Choices":
        return Choices(self.moves[pairs], self.owner[pairs], self.ending[pairs])

    def only_from(self, pairs: np.ndarray) -> "Choices":
        """With the moves of the pairs at which this is true. The others stay where they are."""
        moves = self.moves.copy()
        moves.data *= np.repeat(pairs, np.diff(moves.indptr))
        moves.eliminate_zeros()
        return Choices(moves, self.owner, self.ending * pairs)

    @cached_property
    def leaving(self) -> np.ndarray:
        """(pair,) the chance of not staying."""
        return self.moves @ np.ones(self.states) + self.ending

    @cached_property
    def starts(self) -> np.ndarray:
        """(state + 1,) where each state's pairs begin."""
        return np.searchsorted(self.owner, np.arange(self.states + 1))

    @cached_property
    def _entries(self) -> tuple[np.ndarray, scipy.sparse.csr_array]:
        """Each stored entry's state, and the matrix that weighs and sums them by pair."""
        moves = self.moves
        parts = moves.data, np.arange(moves.nnz, dtype=moves.indptr.dtype), moves.indptr
        summing = scipy.sparse.csr_array(parts, (moves.shape[0], moves.nnz))
        return np.repeat(self.owner, np.diff(moves.indptr)), summing

    def _differences(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moved = values.take(self.moves.indices, axis=0) - values.take(self._entries[0], axis=0)
        return moved, (self.ending * values.take(self.owner, axis=0).T).T

    def drift(self, values: np.ndarray) -> np.ndarray:
        """By pair, the expected change in `values` over one step.

        It is summed from differences, so what neighbours have in common adds no rounding.
        """
        moved, lost = self._differences(values)
        return self._entries[1] @ moved - lost

    def spread(self, values: np.ndarray) -> np.ndarray:
        """The size of the terms that `drift` sums."""
        moved, lost = self._differences(values)
        return self._entries[1] @ abs(moved) + abs(lost)

    def net_inflow(self, mass: np.ndarray) -> np.ndarray:
        """By state, what enters less what leaves, when each pair is taken so many times.

        The two nearly cancel. So each flow is cut into a high part, whose sums are exact, and a
        small rest (Rump, Ogita and Oishi 2008).
        """
        flows = self.moves.data * np.repeat(mass, np.diff(self.moves.indptr))
        terms = np.concatenate([flows, -flows, -self.ending * mass])
        states = np.concatenate([self.moves.indices, self._entries[0], self.owner])
        grid = np.ldexp(2.0, np.frexp(np.bincount(states, abs(terms), self.states))[1])[states]
        high = (terms + grid) - grid
        exact, rest = (np.bincount(states, own, self.states) for own in (high, terms - high))
        return exact + rest

    def most(self, scores: np.ndarray) -> np.ndarray:
        """Each state's largest score. Every state must have a pair."""
        return np.maximum.reduceat(scores, self.starts[:-1])

    def best(self, scores: np.ndarray, most: np.ndarray | None = None) -> np.ndarray:
        """Each state's first pair with that score."""
        most = self.most(scores) if most is None else most
        pairs, best = np.flatnonzero(scores == most[self.owner])[::-1], self.starts[:-1].copy()
        best[self.owner[pairs]] = pairs
        return best

    def graph(self, kept: np.ndarray | None = None) -> scipy.sparse.csr_array:
        """(state, state): the sum of each state's pairs, or of those that are kept."""
        pairs = np.arange(len(self.owner)) if kept is None else np.flatnonzero(kept)
        starts = np.searchsorted(self.owner[pairs], np.arange(self.states + 1))
        shape = self.states, len(self.owner)
        return scipy.sparse.csr_array((np.ones(len(pairs)), pairs, starts), shape) @ self.moves

    def end_components(self, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The largest sets of states that a policy can roam for ever, using only kept pairs.

        Gives each state's component, or −1, and whether each pair stays inside one.
        """
        waits = kept & (self.leaving == 0)
        moving, nowhere = kept & ~waits & (self.ending == 0), np.zeros(self.states, bool)
        labels, rows = np.arange(self.states), rows_of(self.moves)
        while (moving := self._without_dead_ends(moving, nowhere)).any():
            labels = strong_components(self.graph(moving))
            leaks = rows[labels[self._entries[0]] != labels[self.moves.indices]]
            if not moving[leaks].any():
                break
            moving[leaks], labels = False, np.arange(self.states)
        inner = moving | waits
        return renumbered(labels, self.having(inner)), inner

    def having(self, pairs: np.ndarray) -> np.ndarray:
        """Whether each state has one of these pairs."""
        return np.bincount(self.owner[pairs], minlength=self.states) > 0

    def surely_reaching(self, kept: np.ndarray, goals: np.ndarray) -> np.ndarray:
        """The kept pairs after which some policy still reaches a goal for certain."""
        kept = kept & (self.leaving > 0)
        while True:
            kept = self._without_dead_ends(kept, goals)
            hopeful = reaching(self.graph(kept), goals)[self.owner]
            if hopeful[kept].all():
                return kept
            kept &= hopeful

    @cached_property
    def _entering(self) -> scipy.sparse.csc_array:
        return self.moves.tocsc()

    def _without_dead_ends(self, kept: np.ndarray, safe: np.ndarray) -> np.ndarray:
        """Drop each pair that may move to a state with none left, unless that state is safe."""
        kept, left = kept.copy(), np.bincount(self.owner[kept], minlength=self.states) + safe
        dead = np.flatnonzero(left == 0)
        while len(dead) and kept.any():
            starts = self._entering.indptr[dead]
            counts = self._entering.indptr[dead + 1] - starts
            entries = np.arange(counts.sum()) + np.repeat(starts - counts.cumsum() + counts, counts)
            pairs = self._entering.indices[entries]
            pairs = _distinct(pairs[kept[pairs]])
            kept[pairs], states = False, self.owner[pairs]
            np.subtract.at(left, states, 1)
            dead = _distinct(states[left[states] == 0])
        return kept

    def routes(self, targets: np.ndarray, kept: np.ndarray | None = None) -> np.ndarray:
        """For each other state, a pair on a likely path to a target, or −1 if there is none."""
        usable = ~targets[self.owner] if kept is None else kept & ~targets[self.owner]
        pairs, routes = np.flatnonzero(usable), np.full(self.states, -1)
        if not len(pairs):
            return routes
        # Search backwards, from a state to the pairs that enter it and on to their own states.
        entering, count = self.moves[pairs].tocsc(), self.states + len(pairs)
        parts = (
            np.append(1 / np.maximum(entering.data, 1e-100), np.ones(len(pairs))),
            np.append(entering.indices + self.states, self.owner[pairs]).astype(np.int32),
            np.append(entering.indptr, entering.nnz + 1 + np.arange(len(pairs))).astype(np.int32),
        )
        graph = scipy.sparse.csr_array(parts, (count, count))
        options = {"return_predecessors": True, "min_only": True}
        via = dijkstra(graph, indices=np.flatnonzero(targets), **options)[1][: self.states]
        routes[via >= 0] = pairs[via[via >= 0] - self.states]
        return routes


def _distinct(numbers: np.ndarray) -> np.ndarray:
    """`np.unique`, which is several times slower on a few numbers."""
    numbers = np.sort(numbers)
    return numbers[numbers != np.append(-1, numbers[:-1])]
