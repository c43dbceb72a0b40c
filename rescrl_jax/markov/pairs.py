"""An MDP as a list of its available (state, action) *pairs*, and where they can and cannot lead."""

from functools import cached_property

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from rescrl_jax.markov import graphs
from rescrl_jax.markov.graphs import reaching, renumbered, rows_of, strong_components


class PairsByState:
    """Each pair belongs to a state, its `owner`, which may have any number of them."""

    owner: np.ndarray
    states: int

    @cached_property
    def _rounds(self) -> int:
        """How often the list begins by going through all the states, which is quick to search."""
        rounds = self.owner[: len(self.owner) // self.states * self.states].reshape(-1, self.states)
        return int(np.append((rounds == np.arange(self.states)).all(axis=1), False).argmin())

    def most(self, scores: np.ndarray) -> np.ndarray:
        """Each state's largest score."""
        end = self._rounds * self.states
        most = scores[:end].reshape(self._rounds, self.states).max(axis=0, initial=-np.inf)
        np.maximum.at(most, self.owner[end:], scores[end:])
        return most

    def best(self, scores: np.ndarray, most: np.ndarray | None = None) -> np.ndarray:
        """Each state's first pair with that score."""
        most = self.most(scores) if most is None else most
        pairs = np.flatnonzero(~(scores < most[self.owner]))[::-1]  # so the first is written last
        best = np.zeros(len(most), int)
        best[self.owner[pairs]] = pairs
        return best

    def having(self, pairs: np.ndarray) -> np.ndarray:
        """Whether each state has one of these pairs."""
        return np.bincount(self.owner[pairs], minlength=self.states) > 0

    def among(self, *pairs: ArrayLike) -> np.ndarray:
        """Whether each pair is one of these."""
        return np.bincount(np.concatenate(pairs).astype(int), minlength=len(self.owner)) > 0

    def summing(self, weights: float | np.ndarray = 1.0) -> scipy.sparse.csr_array:
        """(state, pair): it sums each state's pairs, with these weights."""
        matrix = graphs.one_in_each_row(self.owner, self.states, weights).T.tocsr()
        matrix.eliminate_zeros()
        return matrix


class Pairs(PairsByState):
    """A pair's self-transition probability is not stored: it is 1 minus the others.

    So each row sums to exactly 1, and an exit probability of 1e-12 keeps all its digits.

    Args:
        moves: (pair, state) the probabilities of transitions to other states.
        owner: (pair,)
        ending: (pair,) the termination probability.
    """

    def __init__(
        self, moves: scipy.sparse.csr_array, owner: np.ndarray, ending: float | np.ndarray = 0.0
    ):
        self.moves = moves
        self.owner = owner
        self.states = moves.shape[1]
        self.ending = ending + np.zeros(len(owner))

    @classmethod
    def of(
        cls, moves: scipy.sparse.csr_array, owner: np.ndarray, ending: float | np.ndarray = 0.0
    ) -> "Pairs":
        """From rows that may hold self-transitions, which are removed in place."""
        moves.data[moves.indices == np.repeat(owner, np.diff(moves.indptr))] = 0
        moves.eliminate_zeros()
        return cls(moves, owner, ending)

    def take(self, pairs: np.ndarray) -> "Pairs":
        return Pairs(self.moves[pairs], self.owner[pairs], self.ending[pairs])

    def within(self, states: np.ndarray, pairs: np.ndarray) -> "Pairs":
        """These pairs, which never leave the states at which `states` is true, numbered anew."""
        number = np.cumsum(states) - 1
        moves = graphs.with_columns(self.moves[pairs], number, number[-1] + 1)
        return Pairs(moves, number[self.owner[pairs]], self.ending[pairs])

    def ended(self, pairs: np.ndarray) -> "Pairs":
        """The pairs at which this is true leave the model at once."""
        moves = graphs.scaled(self.moves, ~pairs).copy()
        moves.eliminate_zeros()
        return Pairs(moves, self.owner, np.where(pairs, 1, self.ending))

    @cached_property
    def leaving(self) -> np.ndarray:
        """(pair,) the probability of leaving its state."""
        return self.moves @ np.ones(self.states) + self.ending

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

    def reshaped(
        self, signal: np.ndarray, sizes: np.ndarray, values: np.ndarray, choice: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each pair's advantage, as a signal with the same best policy, and its rounding.

        Its own values are tiny, so policy iteration on it finds gains that the rounding of large
        values would hide, such as a rare exit from a long loop. A gain within its pair's rounding
        counts as 0.
        """
        moved, lost = self._differences(values)
        noise = np.finfo(float).eps * (sizes + self._entries[1] @ abs(moved) + abs(lost))
        margins = 4 * noise
        margins[choice] = 0
        return signal + (self._entries[1] @ moved - lost) - margins, noise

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
        exact = np.bincount(states, high, self.states)
        rest = np.bincount(states, terms - high, self.states)
        return exact + rest

    def graph(self, kept: float | np.ndarray = 1.0) -> scipy.sparse.csr_array:
        """(state, state): the sum of each state's pairs, or of those that are kept."""
        return self.summing(kept) @ self.moves

    def end_components(self, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The largest sets of states that a policy can roam for ever, using only kept pairs.

        Gives each state's component or −1, and whether each pair stays inside (de Alfaro 1997).
        """
        waits = kept & (self.leaving == 0)
        moving = kept & ~waits & (self.ending == 0)
        nowhere = np.zeros(self.states, bool)
        labels = np.arange(self.states)
        rows = rows_of(self.moves)
        while (moving := self._without_dead_ends(moving, safe=nowhere)).any():
            labels = strong_components(self.graph(moving))
            leaks = rows[labels[self._entries[0]] != labels[self.moves.indices]]
            if not moving[leaks].any():
                break
            moving[leaks] = False
            labels = np.arange(self.states)
        inner = moving | waits
        return renumbered(labels, self.having(inner)), inner

    def surely_reaching(self, kept: np.ndarray, goals: np.ndarray) -> np.ndarray:
        """The kept pairs after which some policy still reaches a goal almost surely."""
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
        kept = kept.copy()
        left = np.bincount(self.owner[kept], minlength=self.states) + safe
        dead = np.flatnonzero(left == 0)
        while len(dead) and kept.any():
            pairs = graphs.entries_in(self._entering, dead)
            pairs = graphs.distinct(pairs[kept[pairs]])
            kept[pairs] = False
            states = self.owner[pairs]
            np.subtract.at(left, states, 1)
            dead = graphs.distinct(states[left[states] == 0])
        return kept

    def routes(
        self,
        targets: np.ndarray,
        kept: bool | np.ndarray = True,
        preferred: bool | np.ndarray = True,
    ) -> np.ndarray:
        """For each other state, a kept pair on a likely path to a target, or else −1."""
        usable = kept & ~targets[self.owner]
        pairs = np.flatnonzero(usable)
        routes = np.full(self.states, -1)
        if not len(pairs):
            return routes
        # Search backwards, from a state to the pairs that enter it and on to their own states.
        # The graph's nodes are the states and then the pairs.
        entering = self.moves[pairs].tocsc()
        count = self.states + len(pairs)
        pair_lengths = np.where(preferred & usable, 1, 1e12)[pairs]
        lengths = np.append(1 / np.maximum(entering.data, 1e-100), pair_lengths)
        indices = np.append(entering.indices + self.states, self.owner[pairs]).astype(np.int32)
        indptr = np.append(entering.indptr, entering.nnz + 1 + np.arange(len(pairs)))
        graph = scipy.sparse.csr_array((lengths, indices, indptr.astype(np.int32)), (count, count))
        _, predecessors, _ = scipy.sparse.csgraph.dijkstra(
            graph, indices=np.flatnonzero(targets), return_predecessors=True, min_only=True
        )
        via = predecessors[: self.states]
        routes[via >= 0] = pairs[via[via >= 0] - self.states]
        return routes
