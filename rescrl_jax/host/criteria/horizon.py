"""Totals over a finite horizon, by backward induction (Bellman 1957).

The program's states are (step, state), and its pairs (step, action, state). Neither is ever listed:
each step shares its matrix, and a signal is stored only for the steps in which it changes.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.linalg.blas import daxpy

from rescrl_jax.host.criteria.passes import Passes
from rescrl_jax.host.model import Followed, Model, available_flat_indices
from rescrl_jax.host.program import ImprovedChoice, Policy, Program
from rescrl_jax.markov.graphs import one_in_each_row
from rescrl_jax.markov.records import BestResponse, Totals
from rescrl_jax.markov.systems import EPSILON, SparseFactors

_DENSE_STATES = 64


class _HorizonPolicy(Policy):
    """Its totals need only a pass forwards. The rest is for the simplex method."""

    floor = None

    def __init__(self, program: "HorizonModel", choice: np.ndarray) -> None:
        self._program = program
        self.choice = choice
        self.guess = None
        self.error = 0.0
        self.visits = program.passes.forward(program.within_steps(choice)).ravel()
        visited = np.flatnonzero(self.visits)
        self.totals, self.sizes = program.totals_of(choice[visited], self.visits[visited])

    @property
    def initial(self) -> np.ndarray:  # type: ignore[override]
        return self._program.initial

    @cached_property
    def earned(self) -> np.ndarray:  # type: ignore[override]
        return self._program.signals_of(self.choice)

    @cached_property
    def system(self) -> SparseFactors:  # type: ignore[override]
        return SparseFactors(np.arange(len(self.choice)), self._program.moves_of(self.choice))

    @property
    def capacity(self) -> int:
        is_small = self._program.shape[1] <= _DENSE_STATES
        return 12 * len(self.totals) if is_small else min(super().capacity, 4 * len(self.totals))

    def diverted(self, inflows: scipy.sparse.csr_array, states: np.ndarray) -> np.ndarray:
        """A small model's steps are dense products, which are several times as quick."""
        program = self._program
        steps, size, _ = program.shape
        if size > _DENSE_STATES:
            return super().diverted(inflows, states)
        matrices = [matrix.toarray() for matrix in program.passes.matrices]
        entering = inflows.T.tocsr()
        has_inflow = np.diff(entering.indptr[::size]) > 0
        pairs = program.within_steps(self.choice)
        states_by_step = np.split(states % size, states.searchsorted(size * np.arange(1, steps)))
        found = []
        here = np.zeros((size, inflows.shape[0]))
        for step, wanted in enumerate(states_by_step):
            if has_inflow[step]:
                here += entering[step * size : (step + 1) * size].toarray()
            found.append(here[wanted])
            here = matrices[program.passes.which[step]][pairs[step]].T @ here
        return np.vstack(found)


class _Span(NamedTuple):
    """The part of one signal that changes from step to step."""

    signal: int
    first_step: int
    added: np.ndarray  # (step, pair) from there on


class HorizonModel(Model, Program):
    """Args:
    moves: the distinct (S·A, S) matrices times the discount, and which of them each step has.
    signals: (state, action, signal) the part that is the same at every step.
    timed: for each signal, the rest by (step, state, action) or None; and (state, signal) finals.
    initial: (state,)
    mask: (state, action), (step, state, action) or None.
    """

    improves_to_best = True

    def __init__(
        self,
        moves: tuple[Sequence[scipy.sparse.csr_array], np.ndarray],
        signals: np.ndarray,
        timed: tuple[Sequence[np.ndarray | None], np.ndarray],
        initial: np.ndarray,
        mask: np.ndarray | None,
    ) -> None:
        matrices, which = moves
        by_step, finals = timed
        steps = len(which)
        flat_indices = available_flat_indices(signals.shape, mask=None)
        self.shape = (steps, *signals.shape[:2])
        self.width = len(flat_indices)  # the pairs of one step
        self.states = steps * len(initial)
        self.passes = Passes([matrix[flat_indices] for matrix in matrices], which, initial)
        self.signals = signals.reshape(self.width, -1)[flat_indices]
        self._spans = [_span(k, added) for k, added in enumerate(by_step) if added is not None]
        last = (self.passes.transitions[-1] @ finals).T
        self._spans += [
            _Span(k, steps - 1, final[None]) for k, final in enumerate(last) if final.any()
        ]
        barred = np.where(True if mask is None else mask.swapaxes(-1, -2), 0, -np.inf)
        self._barred = barred.reshape(-1, self.width if barred.ndim else 1)
        # This bounds the relative rounding error of any total, so it is added to every reward.
        self._margin = 2 * (steps + 1) * EPSILON
        self._raised = [added + self._margin * abs(added) for _, _, added in self._spans]
        self._inducted: tuple[np.ndarray, np.ndarray, float] | None = None  # for the last weights

    @property
    def program(self) -> Program:  # type: ignore[override]
        return self

    @cached_property
    def initial(self) -> np.ndarray:  # type: ignore[override]
        return np.pad(self.passes.initial, (0, self.states - self.shape[1]))

    def _mixed(self, weights: np.ndarray) -> np.ndarray:
        """By (step, pair), with the margin."""
        signal = (self.signals + self._margin * abs(self.signals)) @ weights + self._barred
        signal = np.broadcast_to(signal, (self.shape[0], self.width))
        signal = signal.copy() if self._spans else signal
        for (k, first, _), added in zip(self._spans, self._raised, strict=True):
            daxpy(added.ravel(), signal[first : first + len(added)].ravel(), a=weights[k])
        return signal

    def _induct(self, weights: np.ndarray) -> tuple[np.ndarray, float]:
        if self._inducted is None or not np.array_equal(weights, self._inducted[0]):
            actions, most = self.passes.backward(self._mixed(weights))
            self._inducted = weights, self._pairs_of(actions), most
        return self._inducted[1:]

    def _pairs_of(self, actions: np.ndarray) -> np.ndarray:
        steps, states, _ = self.shape
        pairs = np.multiply(actions, states, dtype=np.min_scalar_type(-steps * self.width - 1))
        pairs += np.arange(states, dtype=pairs.dtype)
        pairs += np.arange(0, steps * self.width, self.width, dtype=pairs.dtype)[:, None]
        return pairs.ravel()

    def within_steps(self, choice: np.ndarray) -> np.ndarray:
        """By (step, state), the pair's number among those of its step."""
        firsts = np.arange(0, self.shape[0] * self.width, self.width, dtype=choice.dtype)
        return choice.reshape(self.shape[:2]) - firsts[:, None]

    def first_choice(self) -> np.ndarray:
        return self._induct(np.eye(self.signals.shape[1])[0])[0]

    def evaluate(
        self, choice: np.ndarray, guess: np.ndarray | None = None, error: float = 0
    ) -> Policy:
        return _HorizonPolicy(self, choice)

    def totals_of(self, pairs: np.ndarray, flows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the signals and of their sizes. The pairs are in the order of their steps."""
        summed = np.bincount(pairs % self.width, flows, self.width)
        totals, sizes = summed @ self.signals, summed @ abs(self.signals)
        for k, first, added in self._spans:
            ends = np.array([first, first + len(added)]) * self.width
            within = slice(*np.searchsorted(pairs, ends.astype(pairs.dtype)))
            earned = flows[within] * added.ravel()[pairs[within] - first * self.width]
            totals[k] += earned.sum()
            sizes[k] += abs(earned).sum()
        return totals, sizes

    def improve(
        self, weights: np.ndarray, policy: Policy, floor: np.ndarray | None = None
    ) -> ImprovedChoice:
        best, most = self._induct(weights)
        shortfall = most - (policy.totals + 2 * self._margin * policy.sizes) @ weights
        if not shortfall > 0 or np.array_equal(best, policy.choice):
            return ImprovedChoice(policy.choice, shortfall=0)
        return ImprovedChoice(best, shortfall)

    def best_response(self, weights: np.ndarray, near: Policy, enough: float) -> BestResponse:
        best, most = self._induct(weights)
        near = near if np.array_equal(best, near.choice) else self.evaluate(best)
        return BestResponse(most, self._margin * near.sizes @ weights, best)

    def follow(
        self, table: np.ndarray, near: Policy | None = None, patient: bool = True
    ) -> Followed:
        if near is not None and (table.ravel()[self.flat_indices_of(near.choice)] == 1).all():
            visits = near.visits.reshape(self.shape[:2])
            totals, sizes = near.totals, near.sizes
        else:
            flows = self.passes.spread(table)
            pairs = np.flatnonzero(flows)
            visits = flows.sum(axis=1)
            totals, sizes = self.totals_of(pairs, flows.ravel()[pairs])
        # Each step adds its rounding to the probabilities of all that follow.
        return Followed(
            Totals.of(totals, sizes, held=self.shape[0] * sizes, residual=0 * sizes), visits
        )

    def flat_indices_of(self, choice: np.ndarray) -> np.ndarray:
        # In place and in the choice's own dtype, as a long horizon's arrays are large.
        indices = self.within_steps(choice).ravel()
        indices //= self.shape[1]
        indices += np.arange(0, self.states * self.shape[2], self.shape[2], dtype=indices.dtype)
        return indices

    def steps_of(self, pairs: np.ndarray, flows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.owner_of(pairs) * self.shape[2] + pairs % self.width // self.shape[1], flows

    def available(self) -> tuple[np.ndarray, slice]:
        allowed = np.broadcast_to(self._barred == 0, (self.shape[0], self.width))
        return np.flatnonzero(allowed), slice(None)

    def owner_of(self, pairs: np.ndarray) -> np.ndarray:
        return pairs.astype(int) // self.width * self.shape[1] + pairs % self.shape[1]

    def best(self, scores: np.ndarray, most: np.ndarray | None = None) -> np.ndarray:
        return self._pairs_of(scores.reshape(self.shape[0], self.shape[2], -1).argmax(axis=1))

    def signals_of(self, pairs: np.ndarray) -> np.ndarray:
        signals = self.signals.take(pairs % self.width, axis=0)
        for k, first, added in self._spans:
            at = pairs - first * self.width
            within = np.flatnonzero((at >= 0) & (at < added.size))
            signals[within, k] += added.ravel()[at[within]]
        return signals

    def moves_of(self, pairs: np.ndarray) -> scipy.sparse.csr_array:
        """(pair, state). Nothing follows the last step."""
        step, pair = np.divmod(pairs.astype(int), self.width)
        rows = self.passes.stacked[self.passes.which[step] * self.width + pair]
        after = np.repeat(step + 1, np.diff(rows.indptr))
        rows.data *= after < self.shape[0]
        parts = rows.data, rows.indices + after % self.shape[0] * self.shape[1], rows.indptr
        moves = scipy.sparse.csr_array(parts, (len(pairs), self.states))
        moves.eliminate_zeros()
        return moves

    def inflows(self, pairs: np.ndarray) -> scipy.sparse.csr_array:
        return self.moves_of(pairs) - one_in_each_row(self.owner_of(pairs), self.states)

    def gains(self, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        values = values.reshape(self.shape[:2])
        gains = np.array(self._mixed(weights))
        for number, matrix in enumerate(self.passes.matrices):
            steps = np.flatnonzero(self.passes.which[:-1] == number)
            gains[steps] += (matrix @ values[steps + 1].T).T
        return (gains.reshape(len(values), -1, self.shape[1]) - values[:, None]).ravel()


def _span(signal: int, added: np.ndarray) -> _Span:
    """`added` is (step, state, action). The steps of 0 at either end are left out."""
    steps = np.flatnonzero(added.reshape(len(added), -1).any(axis=1))
    first, end = (int(steps[0]), int(steps[-1]) + 1) if len(steps) else (0, 1)
    return _Span(signal, first, added[first:end].swapaxes(1, 2).reshape(end - first, -1))
