"""Branch and bound (Land and Doig 1960), best bound first.

A node excludes some actions. Its bound is `Exact`'s certificate for the remaining policies,
stochastic ones included. It branches on a state in which that optimum randomises: the most
probable action there is either forced or excluded.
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
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.endless import EndlessError
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import OutsideDomainError


class Tree:
    def __init__(
        self, problem: Problem, cost: Cost, found: Candidates, watch: Callable[[float], None]
    ) -> None:
        self._problem = problem
        self._cost = cost
        self._found = found
        self._watch = watch
        # A heap of (−bound, −order, mask, relaxed optimum), so the newest node wins a tie.
        self._open: list[tuple[float, int, np.ndarray, Solution]] = []
        self._pruned_bound = -np.inf  # the highest bound of any node that was pruned
        self._order = itertools.count()
        self._nodes = 0
        self.evaluations = 0
        mask = True if problem.action_mask is None else problem.action_mask
        mask = np.broadcast_to(mask, found.model.shape)
        self.root = self._relaxed(mask)
        self._add(mask, self.root, parent_bound=np.inf)

    @property
    def is_open(self) -> bool:
        """Whether any node is left, after pruning those that cannot beat the best policy."""
        while self._open:
            negated_bound, _, _, relaxed = self._open[0]
            if not self._is_beaten(negated_bound, relaxed):
                break
            self._pruned_bound = max(self._pruned_bound, -heapq.heappop(self._open)[0])
        return bool(self._open)

    @property
    def gap(self) -> float:
        best = self._found.best
        bound = max(self._pruned_bound, -self._open[0][0] if self._open else -np.inf)
        gap = bound - best.objective + best.followed.totals.unsolved[0]
        if best.shortfall:
            return gap if self._open else np.inf
        return max(gap, 0)

    @property
    def status(self) -> Status:
        if self.root.status == Status.NONFINITE:
            return Status.NONFINITE
        if self._found.best.shortfall:
            is_proved = not self.is_open and self._pruned_bound == -np.inf
            return Status.INFEASIBLE if is_proved else Status.NOT_CONVERGED
        is_closed = not self.is_open and self._pruned_bound < np.inf
        return Status.CONVERGED if is_closed else Status.FEASIBLE

    def grow(self, nodes: int) -> None:
        """Branch until this many nodes have been solved in total."""
        while self._nodes < nodes and self.is_open:
            negated_bound, _, mask, relaxed = heapq.heappop(self._open)
            pair = self._branching_pair(mask, relaxed)
            if pair is None:
                # One policy is left. It has been evaluated, unless the linear solve failed.
                leaf = self._found.judge(mask.argmax(axis=-1))
                if np.isnan(leaf.followed.totals.unsolved).any():
                    self._pruned_bound = np.inf
                continue
            taken = mask.copy()
            taken[pair[:-1]] = np.arange(mask.shape[-1]) == pair[-1]
            barred = mask.copy()
            barred[pair] = False
            for child in (taken, barred):
                self._nodes += 1
                try:
                    self._add(child, self._relaxed(child), parent_bound=-negated_bound)
                except (EndlessError, OutsideDomainError):  # no policy left ends at a finite cost
                    continue
            self._watch(self.gap)

    def _relaxed(self, mask: np.ndarray) -> Solution:
        problem = self._problem.with_mask(mask)
        relaxed = HostSolver()(
            problem, self._cost, Exact(), np.dtype(float), watch=lambda _: self._watch(np.inf)
        )
        self.evaluations += int(relaxed.steps_taken)
        return relaxed

    def _add(self, mask: np.ndarray, relaxed: Solution, parent_bound: float) -> None:
        self._found.judge(
            np.where(mask, np.nan_to_num(np.asarray(relaxed.policy)), -1).argmax(axis=-1)
        )
        if relaxed.status != Status.INFEASIBLE:
            bound = np.fmin(parent_bound, float(relaxed.objective + relaxed.gap))
            heapq.heappush(self._open, (-bound, -next(self._order), mask, relaxed))

    def _is_beaten(self, negated_bound: float, relaxed: Solution) -> bool:
        return self._found.is_matched(
            relaxed.objective if relaxed.status in OPTIMAL else -negated_bound
        )

    def _branching_pair(self, mask: np.ndarray, relaxed: Solution) -> tuple[Any, ...] | None:
        """The index of the likeliest action, in the state whose other actions have most flow."""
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
