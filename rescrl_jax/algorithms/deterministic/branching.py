"""Branch and bound (Land and Doig 1960), best bound first.

A node rules out some actions. Its bound is `Exact`'s certificate for the policies that remain,
randomised ones included. It splits on a state in which that optimum randomises: the likeliest
action there is either taken or ruled out.
"""

import heapq
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from rescrl_jax.algorithms.deterministic.candidates import Candidates
from rescrl_jax.algorithms.exact.method import Exact
from rescrl_jax.algorithms.exact.on_host import HostSolver
from rescrl_jax.core.solution import OPTIMAL, Solution, Status, tables_of
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.endless import EndlessError
from rescrl_jax.model.interface import with_mask


class Tree:
    def __init__(
        self, problem: CMDP, cost: Any, found: Candidates, watch: Callable[[float], None]
    ) -> None:
        self._problem, self._cost, self._found, self._watch = problem, cost, found, watch
        self._open: list[tuple[float, int, np.ndarray, Solution]] = []  # by minus the bound
        self._closed, self._order, self._nodes, self.evaluations = -np.inf, itertools.count(), 0, 0
        mask = True if problem.action_mask is None else problem.action_mask
        mask = np.broadcast_to(mask, found.model.shape)
        self.root = self._relaxed(mask)
        self._add(mask, self.root, np.inf)

    @property
    def is_open(self) -> bool:
        while self._open and self._is_beaten(*self._open[0][::3]):
            self._closed = max(self._closed, -heapq.heappop(self._open)[0])
        return bool(self._open)

    @property
    def gap(self) -> float:
        best = self._found.best
        bound = max(self._closed, -self._open[0][0] if self._open else -np.inf)
        gap = bound - best.objective + best.followed.totals.unsolved[0]
        return (gap if self._open else np.inf) if best.shortfall else max(gap, 0)

    @property
    def status(self) -> Status:
        if self.root.status == Status.NONFINITE:
            return Status.NONFINITE
        if self._found.best.shortfall:
            is_proved = not self.is_open and self._closed == -np.inf
            return Status.INFEASIBLE if is_proved else Status.NOT_CONVERGED
        is_closed = not self.is_open and self._closed < np.inf
        return Status.CONVERGED if is_closed else Status.FEASIBLE

    def grow(self, nodes: int) -> None:
        """Until so many nodes have been solved in all."""
        while self._nodes < nodes and self.is_open:
            negated, _, mask, relaxed = heapq.heappop(self._open)
            if (place := self._split(mask, relaxed)) is None:
                # One policy is left, and it has been judged, unless its values were lost.
                is_lost = np.isnan(self._found.judge(mask.argmax(axis=-1)).followed.totals.unsolved)
                self._closed = np.inf if is_lost.any() else self._closed
                continue
            taken, barred = mask.copy(), mask.copy()
            taken[place[:-1]], barred[place] = np.arange(mask.shape[-1]) == place[-1], False
            for own in (taken, barred):
                self._nodes += 1
                try:
                    self._add(own, self._relaxed(own), -negated)
                except EndlessError:  # no policy that is left is sure to end
                    continue
            self._watch(self.gap)

    def _relaxed(self, mask: np.ndarray) -> Solution:
        problem, quiet = with_mask(self._problem, mask), lambda _: self._watch(np.inf)
        relaxed = HostSolver()(problem, self._cost, Exact(), np.dtype(float), quiet)
        self.evaluations += int(relaxed.steps_taken)
        return relaxed

    def _add(self, mask: np.ndarray, relaxed: Solution, above: float) -> None:
        self._found.judge(np.where(mask, np.nan_to_num(relaxed.policy), -1).argmax(axis=-1))
        if relaxed.status != Status.INFEASIBLE:
            bound = np.fmin(above, float(relaxed.objective + relaxed.gap))
            heapq.heappush(self._open, (-bound, -next(self._order), mask, relaxed))

    def _is_beaten(self, negated: float, relaxed: Solution) -> bool:
        return self._found.is_matched(relaxed.objective if relaxed.status in OPTIMAL else -negated)

    def _split(self, mask: np.ndarray, relaxed: Solution) -> tuple[Any, ...] | None:
        """The place of an action, in the state whose other actions have the most flow."""
        flows = np.zeros(mask.shape)
        for weight, table in tables_of(relaxed) if relaxed.status != Status.NONFINITE else ():
            followed = self._found.model.follow(table)
            visits = followed.passing / (1 + followed.passing.sum()) + followed.staying
            flows += np.nan_to_num(weight * visits[..., None] * table)
        scores = np.where(mask.sum(axis=-1) > 1, flows.sum(axis=-1) - flows.max(axis=-1), -1)
        if scores.max() < 0:
            return None
        if not scores.max():
            scores = np.where(scores < 0, -1, flows.sum(axis=-1))
        state = np.unravel_index(scores.argmax(), scores.shape)
        return *state, np.where(mask[state], flows[state], -1).argmax()
