"""Totals over a finite horizon, in NumPy and SciPy: one pass over the steps for each policy."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rescrl_jax.host.model import BestResponse, Followed, Totals, Tried
from rescrl_jax.host.product import Product
from rescrl_jax.host.systems import EPSILON


class HorizonOnHost:
    """Actions are (step, state). A *pair* is numbered state·A + action."""

    def __init__(
        self, layered: Any, signals: Any, timed: Any, initial: Any, mask: Any, discount: float
    ) -> None:
        matrices, which = layered.matrices()
        for matrix in matrices:
            matrix.data *= discount
        ahead, onward = [Product(m) for m in matrices], [m.T for m in matrices]
        self._ahead, self._onward = ([each[i] for i in which] for each in (ahead, onward))
        self.shape: tuple[int, ...] = (len(which), *signals.shape[:2])
        steps, states, actions = self.shape
        self._signals, self._final = signals.reshape(states * actions, -1), np.asarray(timed.final)
        self._changing = {
            k: np.asarray(own).reshape(steps, -1)
            for k, own in enumerate(timed.signals)
            if own is not None
        }
        self._initial, self._first_pairs = initial, np.arange(states) * actions
        self._barred = (
            None if mask is None else np.where(mask, 0, -np.inf).reshape(*mask.shape[:-2], -1)
        )

    def _mixed(self, weights: np.ndarray, size: Any = np.positive) -> Iterator[np.ndarray]:
        """A mix by pair, from the last step to the first. `size` is applied to each signal."""
        barred = self._barred if size is np.positive else None
        constant = size(self._signals) @ weights
        if barred is not None and barred.ndim == 1:
            constant, barred = constant + barred, None
        for step in reversed(range(self.shape[0])):
            signal = constant if barred is None else constant + barred[step]
            for k, own in self._changing.items():
                signal = signal + weights[k] * size(own[step])
            yield signal

    def _induct(self, weights: np.ndarray) -> tuple[np.ndarray, float]:
        """The best actions for a mix, by backward induction, and what they earn."""
        values = self._final @ weights
        actions = np.empty(self.shape[:2], np.min_scalar_type(self.shape[2]))
        for step, signal in zip(reversed(range(len(actions))), self._mixed(weights), strict=True):
            q = self._ahead[step](values, signal)
            actions[step] = best = q.reshape(self.shape[1:]).argmax(axis=1)
            values = q[self._first_pairs + best]
        return actions, self._initial @ values

    def first_actions(self) -> np.ndarray:
        return self._induct(np.eye(self._signals.shape[1])[0])[0]

    def evaluate(self, actions: np.ndarray, guess: Any = None, error: float = 0) -> Tried:
        pairs, visits = self._first_pairs + actions, np.empty(actions.shape)
        here, count = self._initial, len(self._signals)
        for step, onward in enumerate(self._onward):
            flows = np.zeros(count)
            flows[pairs[step]] = visits[step] = here
            here = onward @ flows
        summed = np.bincount(pairs.ravel(), visits.ravel(), count)
        totals = summed @ self._signals + here @ self._final
        sizes = summed @ abs(self._signals) + here @ abs(self._final)
        for k, own in self._changing.items():
            earned = visits * np.take_along_axis(own, pairs, axis=1)
            totals[k], sizes[k] = totals[k] + earned.sum(), sizes[k] + abs(earned).sum()
        return Tried(totals, sizes, None)

    def improve(
        self, weights: np.ndarray, policy: Tried, actions: np.ndarray, floor: Any = None
    ) -> tuple[np.ndarray, float]:
        best, most = self._induct(weights)
        shortfall = most - policy.totals @ weights
        if shortfall <= 4 * EPSILON * policy.sizes @ weights or np.array_equal(best, actions):
            return actions, 0.0
        return best, shortfall

    def best_response(self, weights: np.ndarray, near: Tried, enough: float) -> BestResponse:
        """Each backup is raised by its own rounding, so the bound holds for certain."""
        values, lifts = self._final @ weights, 2 * EPSILON * abs(self._final) @ weights
        values, actions = values + lifts, np.empty(self.shape[:2], int)
        steps = reversed(range(len(actions))), self._mixed(weights), self._mixed(weights, np.abs)
        for step, signal, sizes in zip(*steps, strict=True):
            ahead = self._ahead[step]
            margins = 2 * EPSILON * ahead(abs(values), sizes)
            q = ahead(values, signal) + margins
            actions[step] = q.reshape(self.shape[1:]).argmax(axis=1)
            pairs = self._first_pairs + actions[step]
            values, lifts = q[pairs], ahead(lifts, margins)[pairs]
        return BestResponse(self._initial @ values, self._initial @ lifts, actions)

    def actions_of(self, actions: np.ndarray) -> np.ndarray:
        return actions.astype(np.int32)

    def follow(self, table: np.ndarray) -> Followed:
        steps, here, flows = len(table), self._initial, np.empty(self.shape)
        for step, onward in enumerate(self._onward):
            here = onward @ np.multiply(here[:, None], table[step], out=flows[step]).ravel()
        by_pair = flows.reshape(steps, -1)
        earned = np.vstack([by_pair @ self._signals, here @ self._final])
        sizes = np.vstack([by_pair @ abs(self._signals), here @ abs(self._final)])
        for k, own in self._changing.items():
            earned[:-1, k] += (by_pair * own).sum(axis=1)
            sizes[:-1, k] += (by_pair * abs(own)).sum(axis=1)
        # Each step adds its rounding to the chances of all that follow.
        held = np.arange(1, steps + 2) @ sizes
        totals = Totals.of(earned.sum(axis=0), sizes.sum(axis=0), held, 0 * held)
        return Followed(totals, flows, np.zeros(()))

    def visits_of(self, table: np.ndarray) -> np.ndarray:
        return self.follow(table).passing.sum(axis=-1)

    def flows_to_try(self, mixed: Followed) -> Iterator[np.ndarray]:
        yield mixed.passing

    def restricted(self, mixed: Followed) -> None:
        """With a policy for each step, a table can match any mixture."""
