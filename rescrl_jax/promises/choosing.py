"""Choosing, on half of a log, a policy whose bounds are likely to hold on the other half.

Nothing here affects the validity of the bounds, only how often they meet the thresholds.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rescrl_jax.analysis.values import most_of, precisely
from rescrl_jax.core.solution import Solution, Status, tables_of
from rescrl_jax.model.endless import EndlessError
from rescrl_jax.model.problem import Problem
from rescrl_jax.promises.posterior import Judge
from rescrl_jax.solving import solve

MARGINS = 2  # thresholds are tightened by this many margins
_ENOUGH_ROOM = 1.75  # slack, in margins
_AMPLE_ROOM = 3  # more than this gives up reward for nothing
_ROUNDS = 2  # of tightening
_HALVINGS = 3  # bisection steps, when a tightening goes too far
_PRUNINGS = 3
_ABOUT_AS_THIN = 4  # pairs with up to this many times the smallest count are pruned together
_BEYOND_A_MARGIN = 8  # posterior samples in the tail, past the quantile that gives a margin


class _JudgedPolicy(NamedTuple):
    problem: Problem
    solution: Solution
    margins: np.ndarray  # (constraint,) the distance from each estimate to its pessimistic bound
    room: float  # the smallest slack of any constraint, in margins


def chosen_policy(
    problem: Problem, judge: Judge, half: np.ndarray, counts: np.ndarray
) -> tuple[Problem, Solution]:
    """The problem with tightened thresholds, and its solution. `counts` are from `half` the log.

    A rarely logged state–action pair may look safe, so that no tightening steers the policy away
    from it, and yet widen the bound. So while the slack is too small, the rarest pairs are masked.
    """
    asked = problem.constraints.bounds
    candidates = []

    def judged(problem: Problem, solution: Solution) -> _JudgedPolicy:
        totals = problem.constraints.signs * solution.constraint_values
        bounds = judge.bounds(tables_of(solution), half, _BEYOND_A_MARGIN)
        margins = (totals - bounds).clip(1e-9 * abs(asked) + 1e-300, 1e300)
        room = (totals - asked + 2e-9 * abs(asked) + 2e-300) / margins
        return _JudgedPolicy(problem, solution, margins, float(room.min()))

    solution = precisely(solve, problem)
    if solution.status == Status.INFEASIBLE:
        return problem, solution
    for _ in range(1 + _PRUNINGS):
        tried = [judged(problem, solution)]
        for _ in range(_ROUNDS):  # tighter thresholds give a new policy, with new margins
            last = max(tried, key=_merit)
            if last.room >= _ENOUGH_ROOM:
                break
            tried += _tightenings(last, asked, judged)
            if max(tried, key=_merit) is last:
                break
        last = max(tried, key=_merit)
        candidates.append(last)
        if last.room >= _ENOUGH_ROOM or not (pruned := _pruned(problem, last.solution, counts)):
            break
        problem, solution = pruned
    best = max(candidates, key=_merit)
    return best.problem, best.solution


def _merit(candidate: _JudgedPolicy) -> tuple[float, float]:
    """Rank by slack until there is enough, and then by reward."""
    return min(candidate.room, _ENOUGH_ROOM), float(candidate.solution.reward_value)


def _tightenings(
    last: _JudgedPolicy, asked: np.ndarray, judged: Callable[[Problem, Solution], _JudgedPolicy]
) -> Iterator[_JudgedPolicy]:
    """Tighten the thresholds by their margins. Bisect if that is infeasible or too conservative."""
    problem = last.problem
    limits = problem.constraints
    wanted = np.minimum(asked + MARGINS * last.margins, limits.signs * most_of(problem))
    change = (wanted - limits.bounds).clip(0)
    if (change <= last.margins / 100).all():
        return
    share = 1.0
    for halving in range(1, _HALVINGS + 2):
        tighter = problem.replace(thresholds=as_given(problem, limits.bounds + share * change))
        solution = precisely(solve, tighter)
        is_too_far = not solution.is_optimal
        if not is_too_far:
            candidate = judged(tighter, solution)
            yield candidate
            is_too_far = candidate.room > _AMPLE_ROOM
            if not is_too_far and (share == 1 or candidate.room >= _ENOUGH_ROOM):
                return
        share += 0.5**halving * (-1 if is_too_far else 1)


def _pruned(
    problem: Problem, last: Solution, counts: np.ndarray
) -> tuple[Problem, Solution] | None:
    """Mask the rarest pair that the policy uses, and any about as rare, if that stays solvable.

    Each state keeps the actions that are logged nearly as often as its most frequent one.
    """
    is_taken = np.any([table.reshape(-1, *counts.shape).any(0) for _, table in tables_of(last)], 0)
    is_thin = (counts > 0) & (2 * counts <= counts.max(axis=1, keepdims=True))
    if not (is_taken & is_thin).any():
        return None
    cutoff = _ABOUT_AS_THIN * counts[is_taken & is_thin].min()
    available = True if problem.action_mask is None else problem.action_mask
    pruned = problem.with_mask(available & ~(is_thin & (counts <= cutoff)))
    try:
        solution = precisely(solve, pruned)
    except EndlessError:
        return None
    return (pruned, solution) if solution.is_optimal else None


def as_given(problem: Problem, bounds: np.ndarray) -> np.ndarray:
    """Convert totals signed so that more is better to the user's signs and per-step units."""
    limits = problem.constraints
    totals = limits.signs * bounds + 0.0
    return np.where(limits.per_step, problem.evaluator.rate(totals), totals)
