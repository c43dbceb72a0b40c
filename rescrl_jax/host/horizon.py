"""Totals over a finite horizon, by backward induction (Bellman 1957).

The program's states are (step, state), and its pairs (step, action, state). Neither is ever listed:
each step shares its matrix, and a signal is stored only for the steps in which it changes.
"""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
from scipy.linalg.blas import daxpy

from rescrl_jax.host.graphs import one_in_each_row
from rescrl_jax.host.model import Followed, Model, available_places
from rescrl_jax.host.passes import Passes
from rescrl_jax.host.program import Improvement, Policy, Program
from rescrl_jax.host.records import BestResponse, Totals
from rescrl_jax.host.systems import EPSILON, SparseFactors

_DENSE_STATES = 64


class _Plan(Policy):
    """Its totals need only a pass forwards. The rest is for the simplex method."""

    floor = None

    def __init__(self, program: "Horizon", choice: np.ndarray) -> None:
        self._program, self.choice, self.initial = program, choice, program.initial
        self.guess, self.error = None, 0.0
        pairs = choice.reshape(program.shape[:2]) % program.width
        self.visits = program.passes.forward(pairs).ravel()
        self.totals, self.sizes = program.totals_of(choice, self.visits)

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

    def diverted(self, inflows: Any, states: np.ndarray) -> np.ndarray:
        """A small model's steps are dense products, which are several times as quick."""
        program, (steps, size, _) = self._program, self._program.shape
        if size > _DENSE_STATES:
            return super().diverted(inflows, states)
        matrices, entering = [own.toarray() for own in program.passes.matrices], inflows.T.tocsr()
        pairs, edges = self.choice.reshape(steps, size) % program.width, size * np.arange(1, steps)
        has_inflow, found = np.diff(entering.indptr[::size]) > 0, []
        here = np.zeros((size, inflows.shape[0]))
        for step, own in enumerate(np.split(states % size, states.searchsorted(edges))):
            if has_inflow[step]:
                here += entering[step * size : (step + 1) * size].toarray()
            found.append(here[own])
            here = matrices[program.passes.which[step]][pairs[step]].T @ here
        return np.vstack(found)


class Horizon(Model, Program):
    """Args:
    moves: the distinct (S·A, S) matrices times the discount, and which of them each step has.
    signals: (state, action, signal) the part that is the same at every step.
    timed: for each signal, the rest by (step, state, action) or None; and (state, signal) finals.
    initial: (state,)
    mask: (state, action), (step, state, action) or None.
    """

    improves_to_best = True

    def __init__(self, moves: Any, signals: Any, timed: Any, initial: Any, mask: Any) -> None:
        (matrices, which), places = moves, available_places(signals.shape, None)
        self.shape, self.width = (len(which), *signals.shape[:2]), len(places)
        steps, self.states = len(which), len(which) * len(initial)
        self.passes = Passes([matrix[places] for matrix in matrices], which, initial)
        self.signals = signals.reshape(self.width, -1)[places]
        # Each span is a signal, its first step, and what it adds by (step, pair) from there on.
        self._spans = [(k, *_span(own)) for k, own in enumerate(timed[0]) if own is not None]
        last = (self.passes.ahead[-1] @ timed[1]).T
        self._spans += [(k, steps - 1, own[None]) for k, own in enumerate(last) if own.any()]
        barred = np.where(True if mask is None else mask.swapaxes(-1, -2), 0, -np.inf)
        self._barred = barred.reshape(-1, self.width if barred.ndim else 1)
        # No total's rounding passes this share of its size. So that much is added to every reward.
        self._margin = 2 * (steps + 1) * EPSILON
        self._raised = [own + self._margin * abs(own) for _, _, own in self._spans]
        self._inducted: Any = None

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
        for (k, first, _), own in zip(self._spans, self._raised, strict=True):
            daxpy(own.ravel(), signal[first : first + len(own)].ravel(), a=weights[k])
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

    def first_choice(self) -> np.ndarray:
        return self._induct(np.eye(self.signals.shape[1])[0])[0]

    def evaluate(self, choice: np.ndarray, guess: Any = None, error: float = 0) -> Policy:
        return _Plan(self, choice)

    def totals_of(self, pairs: np.ndarray, flows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the signals and of their sizes. The pairs are in the order of their steps."""
        summed = np.bincount(pairs % self.width, flows, self.width)
        totals, sizes = summed @ self.signals, summed @ abs(self.signals)
        for k, first, own in self._spans:
            ends = np.array([first, first + len(own)]) * self.width
            within = slice(*np.searchsorted(pairs, ends.astype(pairs.dtype)))
            earned = flows[within] * own.ravel()[pairs[within] - first * self.width]
            totals[k], sizes[k] = totals[k] + earned.sum(), sizes[k] + abs(earned).sum()
        return totals, sizes

    def improve(self, weights: np.ndarray, policy: Policy, floor: Any = None) -> Improvement:
        best, most = self._induct(weights)
        shortfall = most - (policy.totals + 2 * self._margin * policy.sizes) @ weights
        if not shortfall > 0 or np.array_equal(best, policy.choice):
            return Improvement(policy.choice, 0)
        return Improvement(best, shortfall)

    def best_response(self, weights: np.ndarray, near: Policy, enough: float) -> BestResponse:
        best, most = self._induct(weights)
        near = near if np.array_equal(best, near.choice) else self.evaluate(best)
        return BestResponse(most, self._margin * near.sizes @ weights, best)

    def follow(self, table: np.ndarray, near: Any = None, patient: bool = True) -> Followed:
        if near is not None and (table.ravel()[self.places_of(near.choice)] == 1).all():
            visits, totals, sizes = near.visits.reshape(self.shape[:2]), near.totals, near.sizes
        else:
            flows = self.passes.spread(table)
            pairs, visits = np.flatnonzero(flows), flows.sum(axis=1)
            totals, sizes = self.totals_of(pairs, flows.ravel()[pairs])
        # Each step adds its rounding to the chances of all that follow.
        return Followed(Totals.of(totals, sizes, self.shape[0] * sizes, 0 * sizes), visits)

    def places_of(self, choice: np.ndarray) -> np.ndarray:
        actions = choice % self.width // self.shape[1]
        return np.arange(0, self.states * self.shape[2], self.shape[2]) + actions

    def steps_of(self, pairs: np.ndarray, flows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.owner_of(pairs) * self.shape[2] + pairs % self.width // self.shape[1], flows

    def available(self) -> tuple[np.ndarray, Any]:
        allowed = np.broadcast_to(self._barred == 0, (self.shape[0], self.width))
        return np.flatnonzero(allowed), slice(None)

    def owner_of(self, pairs: np.ndarray) -> np.ndarray:
        return pairs.astype(int) // self.width * self.shape[1] + pairs % self.shape[1]

    def best(self, scores: np.ndarray, most: np.ndarray | None = None) -> np.ndarray:
        return self._pairs_of(scores.reshape(self.shape[0], self.shape[2], -1).argmax(axis=1))

    def signals_of(self, pairs: np.ndarray) -> np.ndarray:
        signals = self.signals.take(pairs % self.width, axis=0)
        for k, first, own in self._spans:
            at = pairs - first * self.width
            within = np.flatnonzero((at >= 0) & (at < own.size))
            signals[within, k] += own.ravel()[at[within]]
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
        values, gains = values.reshape(self.shape[:2]), np.array(self._mixed(weights))
        for number, matrix in enumerate(self.passes.matrices):
            steps = np.flatnonzero(self.passes.which[:-1] == number)
            gains[steps] += (matrix @ values[steps + 1].T).T
        return (gains.reshape(len(values), -1, self.shape[1]) - values[:, None]).ravel()


def _span(signal: np.ndarray) -> tuple[int, np.ndarray]:
    steps = np.flatnonzero(signal.reshape(len(signal), -1).any(axis=1))
    first, end = (int(steps[0]), int(steps[-1]) + 1) if len(steps) else (0, 1)
    return first, signal[first:end].swapaxes(1, 2).reshape(end - first, -1)
