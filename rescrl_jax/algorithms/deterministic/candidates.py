"""Evaluating deterministic policies exactly, and keeping the best."""

from typing import Any, NamedTuple

import numpy as np

from rescrl_jax.aliases import Scalar
from rescrl_jax.host.model import Followed
from rescrl_jax.markov.records import RESOLUTION
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.on_host import host_model
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost


class Candidate(NamedTuple):
    actions: np.ndarray  # by state, or by (step, state)
    followed: Followed
    relaxation: np.ndarray
    objective: float
    violation: float
    shortfall: float  # the sum of relative violations of hard constraints; ∞ if it never ends


class Candidates:
    def __init__(self, problem: Problem, cost: Cost, tolerance: float) -> None:
        self.model = host_model(problem)
        self.cost = ScaledCost.of(problem, cost)
        self.bounds = problem.constraints.bounds
        self.tolerance = tolerance
        self.hard = np.array(self.cost.hard, bool)
        self.evaluations = 0
        self.best: Any = None

    def table(self, actions: np.ndarray) -> np.ndarray:
        return 1.0 * (actions[..., None] == np.arange(self.model.shape[-1]))

    def judge(self, actions: np.ndarray) -> Candidate:
        """Evaluate the policy, and keep it if it is the best so far."""
        followed = self.model.follow(self.table(actions))
        self.evaluations += 1
        totals = followed.totals
        slack = totals.values[1:] - self.bounds
        sizes = np.maximum(totals.sizes[1:], abs(self.bounds))
        relaxation = np.asarray(self.cost.best_relaxation(slack)) + 0.0
        objective = totals.values[0] - float(self.cost.value(relaxation))
        # A loose tolerance applies to the gap only, not to feasibility.
        allowed = (min(self.tolerance, 1e-9) + RESOLUTION) * sizes + 2 * totals.rounding[1:]
        missed = totals.unsolved[1:] - slack
        shortfall = (missed / sizes)[self.hard & (missed > allowed)].sum()
        if not np.isfinite(objective + totals.unsolved.sum()):
            shortfall = np.inf
        violation = np.max(-slack[self.hard], initial=0) + 0.0
        candidate = Candidate(actions, followed, relaxation, objective, violation, shortfall)
        best = self.best
        if best is None or (shortfall, -objective) < (best.shortfall, -best.objective):
            self.best = candidate
        return candidate

    def is_matched(self, value: Scalar) -> bool:
        """Whether the incumbent is feasible and attains `value`, within the tolerance."""
        best = self.best
        totals = best.followed.totals
        size = totals.sizes[0] + abs(totals.values[0] - best.objective)
        allowed = (self.tolerance + RESOLUTION) * size + totals.rounding[0] - totals.unsolved[0]
        return not best.shortfall and value - best.objective <= allowed
