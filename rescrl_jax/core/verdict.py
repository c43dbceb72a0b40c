"""The rule that turns measurements of a point (π, ξ, λ) into a gap and a status.

Any λ ≥ 0 bounds the optimum from above by max_π [Vr + λ·Vg] + max_ξ [−h(ξ) − λ·ξ]. Any π that
meets the hard constraints bounds it from below by Vr − h(min(ξ, Vg)). The gap is the difference.

Tolerances are relative to the magnitude of the policy's values, never to the largest reward or
utility entry. The rule takes NumPy or JAX arrays, so all evaluation methods share it. In NumPy the
arrays may have a last axis of runs, so every reduction here names its axis.
"""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from rescrl_jax.aliases import AnyArray, Scalar
from rescrl_jax.batching.lanes import like_lanes
from rescrl_jax.core.solution import Solution, Status
from rescrl_jax.markov.records import RESOLUTION, Totals
from rescrl_jax.model import checks
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost

# Rounding error grows with the length of an episode. It is tolerated up to this relative size.
_MOST_ROUNDING = {4: 3e-4, 8: 1e-6}  # by the bytes in a number
# Estimates of rounding are rough. float64 can afford a margin on them, and float32 cannot.
_MARGIN = {4: 1, 8: 2}


class Evidence(NamedTuple):
    """The results of an evaluation. Constraints are signed so that larger is better."""

    totals: Totals  # of the policy: the reward, then each constraint
    bounds: Any  # (constraint,) b
    bound_errors: Any  # (constraint,) how far rounding may have moved b
    multiplier: Any  # (constraint,) the λ of the fields below, from `ScaledCost.dual`
    upper: Any  # at least max_π [Vr + λ·Vu] + max_ξ [−h(ξ) − λ·ξ]
    upper_rounding: Any  # the part of that which allows for rounding
    hard_upper: Any  # at least max_π λ·Vu, over the hard constraints alone


class Verdict(NamedTuple):
    gap: Any
    violation: Any
    objective: Any
    status: Any


def solution_of(
    problem: Problem,
    point: tuple[Any, Any, Any],
    totals: AnyArray,
    verdict: Verdict,
    bounds: AnyArray | None = None,
) -> Solution:
    """A judged point, with the fields that describe a run as they are before any step.

    `bounds` are by (constraint, run), if they are not the problem's own.
    """
    policy, relaxation, multiplier = point
    bounds = problem.constraints.bounds if bounds is None else bounds
    signs = like_lanes(problem.constraints.signs, bounds)

    def in_user_signs(totals: AnyArray) -> Any:
        """Undo the negation of `at_most` constraints, without making a −0."""
        return checks.array_module(totals).where(totals == 0, 0, signs * totals)

    return Solution(
        policy=policy,
        relaxation=relaxation,
        multiplier=multiplier,
        reward_value=totals[0],
        constraint_values=in_user_signs(totals[1:]),
        relaxed_thresholds=in_user_signs(bounds + relaxation),
        relaxation_min=relaxation,
        relaxation_max=relaxation,
        steps_taken=checks.array_module(totals).zeros(totals.shape[1:], np.int32),
        **verdict._asdict(),
    )


def judge(evidence: Evidence, cost: ScaledCost, relaxation: AnyArray, tolerance: Scalar) -> Verdict:
    xp = checks.array_module(evidence, relaxation)
    totals = evidence.totals
    multiplier = evidence.multiplier
    hard = like_lanes(np.array(cost.hard, bool), relaxation)

    def cost_with(slack: AnyArray) -> AnyArray:
        """h, with ξ lowered to the slack wherever the relaxed constraint is violated."""
        return cost.value(xp.where(hard, 0, xp.minimum(relaxation, slack)))

    def extra_cost(shift: AnyArray) -> AnyArray:
        """The change in h if every constraint were relaxed by this much more."""
        return abs(cost_with(relaxation - shift) - reported_cost)

    # Each constraint's violation, with the error of evaluating it, against its own size.
    reported_cost = cost.value(relaxation)
    slack = totals.values[1:] - evidence.bounds
    rounding = totals.rounding[1:] + evidence.bound_errors
    least_slack = slack - rounding - totals.unsolved[1:]
    worst_violation = xp.maximum(relaxation - least_slack, 0)
    sizes = xp.maximum(totals.sizes[1:], abs(evidence.bounds))
    allowed_violation = (tolerance + RESOLUTION) * sizes + _excused(xp, 2 * rounding, sizes)
    is_feasible = xp.all(worst_violation <= allowed_violation, axis=0)

    # The gap, with the same errors, against the size of the objective's terms.
    upper = evidence.upper - _priced_bounds(evidence).sum(axis=0)
    least_reward = totals.values[0] - totals.rounding[0] - totals.unsolved[0]
    gap = upper - least_reward + cost_with(least_slack)
    size = totals.sizes[0] + abs(reported_cost)
    margin = _MARGIN[size.dtype.itemsize]
    upper_rounding = evidence.upper_rounding + (multiplier * rounding).sum(axis=0)
    gap_rounding = margin * (upper_rounding + totals.rounding[0]) + extra_cost(margin * rounding)
    # If the objective and its upper bound are both 0, rounding has no scale to be relative to.
    objective_is_zero = (totals.sizes[0] == 0) & (abs(upper) <= 2 * upper_rounding)
    rounding_allowance = xp.where(
        objective_is_zero, 2 * gap_rounding, _excused(xp, gap_rounding, size)
    )
    allowed = tolerance * size + rounding_allowance
    allowed += RESOLUTION * (size + (multiplier * sizes).sum(axis=0)) + extra_cost(
        RESOLUTION * sizes
    )
    # A violation gains reward, which can hide a gap or make it negative, so it is bounded too.
    overstated = (multiplier * worst_violation).sum(axis=0) + totals.unsolved[0]
    gap_is_closed = (abs(gap) <= allowed) & (overstated <= allowed) & xp.isfinite(allowed)

    is_infeasible = _is_infeasible(xp, evidence, hard)
    status = xp.where(is_infeasible, Status.INFEASIBLE.value, Status.NOT_CONVERGED.value)
    status = xp.where(is_feasible & gap_is_closed, Status.CONVERGED.value, status)
    numbers = xp.concatenate([totals.values, relaxation, multiplier])
    finite = xp.isfinite(numbers.sum(axis=0) + reported_cost)
    status = xp.where(finite, status, Status.NONFINITE.value).astype(np.int32)

    objective = totals.values[0] - reported_cost
    violations = xp.maximum(relaxation - slack, 0)
    gap = xp.where(xp.any(hard & (violations > 0), axis=0), gap, xp.maximum(gap, 0))
    return Verdict(
        gap=xp.where(finite & xp.isnan(gap), xp.inf, gap),
        violation=xp.max(violations, axis=0, initial=0),
        objective=xp.where(status == Status.INFEASIBLE.value, -xp.inf, objective),
        status=status,
    )


def _priced_bounds(evidence: Evidence) -> AnyArray:
    return evidence.multiplier * (evidence.bounds - evidence.bound_errors)


def _is_infeasible(xp: ModuleType, evidence: Evidence, hard: np.ndarray) -> AnyArray:
    """If no policy makes λ·Vg non-negative on the hard constraints, none can meet them."""
    return evidence.hard_upper < xp.where(hard, _priced_bounds(evidence), 0).sum(axis=0)


def _excused(xp: ModuleType, rounding: AnyArray, size: AnyArray) -> AnyArray:
    """The part of a rounding error that is added to the tolerance."""
    return xp.minimum(rounding, _MOST_ROUNDING[size.dtype.itemsize] * size)
