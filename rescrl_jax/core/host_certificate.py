"""Measuring a point (π, ξ, λ) in NumPy, for `verdict.judge`. It compiles nothing."""

import typing

import jax
import numpy as np

from rescrl_jax.core.solution import Point, Solution
from rescrl_jax.core.verdict import Evidence, judge, solution_of
from rescrl_jax.host.criteria.discounted import DiscountedModel
from rescrl_jax.host.program import Policy, Program
from rescrl_jax.markov.records import Totals
from rescrl_jax.markov.systems import EPSILON
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.on_host import host_model
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost

_TIGHTNESS = 1e-10  # of the upper bound, relative to the objective's magnitude


class Certifier:
    """Certifies points of discounted problems. Consecutive problems may share a model."""

    def __init__(self) -> None:
        self._problem: Problem | None = None

    def __call__(self, problem: Problem, cost: Cost, point: Point, tolerance: float) -> Solution:
        if self._problem is None or not problem.shares_model(self._problem):
            self._model = typing.cast(DiscountedModel, host_model(problem))
            self._problem = problem
        # A run that has diverged gets a status that says so.
        with np.errstate(all="ignore"), jax.enable_x64(True):
            scaled = ScaledCost.of(problem, cost)
            followed = self._model.follow(np.asarray(point.policy))
            assert followed.policy is not None
            evidence = measure(
                self._model.program,
                scaled,
                problem.constraints.bounds,
                relaxation=np.asarray(point.relaxation),
                multiplier=np.asarray(point.multiplier),
                totals=followed.totals,
                near=followed.policy,
                tolerance=tolerance,
            )
            verdict = judge(evidence, scaled, point.relaxation, tolerance)
            return solution_of(problem, point, evidence.totals.values, verdict)


def measure(
    program: Program,
    cost: ScaledCost,
    bounds: np.ndarray,
    *,
    relaxation: np.ndarray,
    multiplier: np.ndarray,
    totals: Totals,
    near: Policy,
    tolerance: float,
    hurries_if_infeasible: bool = False,
) -> Evidence:
    """`totals` are the policy's values, and best responses start from `near`."""
    hard = np.array(cost.hard, bool)
    dual = cost.dual(np.maximum(multiplier, 0), relaxation)
    multiplier, conjugate = map(np.asarray, dual)

    # A proof of infeasibility is sought only if the policy clearly violates a hard constraint.
    farkas_weights = np.append(0, multiplier * hard)
    hard_upper = np.inf
    shortfall = farkas_weights[1:] @ (bounds - totals.values[1:])
    if shortfall > tolerance / 16 * (farkas_weights @ totals.sizes):
        hard_upper = program.best_response(farkas_weights, near, shortfall / 2).bound

    is_infeasible = hard_upper < (multiplier * bounds)[hard].sum()
    size = totals.sizes[0] + abs(float(cost.value(relaxation)))
    accuracy = size * min(tolerance / 8, _TIGHTNESS)
    if is_infeasible and hurries_if_infeasible:  # a tight gap is not worth a large model's work
        accuracy = np.inf
    best = program.best_response(np.append(1, multiplier), near, accuracy)
    upper = best.bound + conjugate + 4 * EPSILON * abs(conjugate)
    bound_errors = EPSILON * abs(bounds)
    return Evidence(totals, bounds, bound_errors, multiplier, upper, best.rounding, hard_upper)
