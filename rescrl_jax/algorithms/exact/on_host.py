"""From a problem to a certified `Solution`, on the host."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rescrl_jax.algorithms.exact.columns import shortfall_units
from rescrl_jax.algorithms.exact.mixture import mixture_of
from rescrl_jax.core.solution import MixedSolution, Solution, Status, with_mixture
from rescrl_jax.core.verdict import Evidence, Verdict, judge, solution_of
from rescrl_jax.host.master import Goal
from rescrl_jax.host.mixing import MixingEngine
from rescrl_jax.host.search import Engine
from rescrl_jax.host.systems import EPSILON
from rescrl_jax.host.threads import one_blas_thread
from rescrl_jax.host.vertex import Candidate
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.interface import (
    constraints_of,
    footprint_of,
    host_model_of,
    is_compiled,
    meaning_of,
    shares_model,
)
from rescrl_jax.model.scaled_cost import ScaledCost

_TOLERANCE = 1e-9
_THREADED_STATES = 1000  # from which a dense factorisation gains from every core


class HostSolver:
    """Runs that follow one another on the same model share what has been found."""

    def __init__(self) -> None:
        self._problem: CMDP | None = None

    def __call__(
        self, problem: CMDP, cost: Cost, exact: Any, dtype: np.dtype, watch: Callable[[float], None]
    ) -> Solution:
        if self._problem is None or not shares_model(problem, self._problem):
            model = host_model_of(problem)
            self._engine: Any = (Engine if problem.criterion == "discounted" else MixingEngine)(
                model
            )
            self._problem = problem
        bounds, pool = constraints_of(problem).bounds, self._engine.pool
        goal = Goal(
            ScaledCost.of(problem, cost),
            bounds,
            shortfall_units(meaning_of(problem).signals, bounds) if 0 in bounds else abs(bounds),
            _TOLERANCE if exact.tolerance is None else float(exact.tolerance),
        )
        before = pool.evaluations
        is_dense = footprint_of(problem).kind == "dense" and problem.num_states >= _THREADED_STATES
        # An overflow, or a step that fails, ends in a status that says so.
        with np.errstate(all="ignore"), contextlib.nullcontext() if is_dense else one_blas_thread():
            answer, evidence, verdict = self._best_answer(goal, watch)
            if dtype != np.float64:
                verdict = self._after_rounding(goal, answer, evidence, verdict, dtype)
        if answer.needs_mixture:
            verdict = verdict._replace(status=np.int32(Status.NEEDS_MIXTURE))
        point = answer.table, goal.cost.project(answer.relaxation) + 0.0, answer.multiplier
        solution = solution_of(problem, point, evidence.totals.values, verdict)
        evaluations: Any = np.int32(pool.evaluations - before)
        solution = dataclasses.replace(solution, steps_taken=evaluations)
        if answer.mixture is None:
            return with_mixture(solution, functools.partial(mixture_of, problem, answer.table))
        if is_compiled(problem):
            return with_mixture(solution, answer.mixture)
        return MixedSolution.of(solution, answer.mixture)

    def _best_answer(self, goal: Goal, watch: Any) -> tuple[Candidate, Evidence, Verdict]:
        judged = []
        for answer in self._candidates(goal, watch):
            evidence = self._measure(goal, answer)
            verdict = judge(
                evidence, goal.cost, goal.cost.project(answer.relaxation), goal.tolerance
            )
            # A mixture stands in for a table only if it is the optimum.
            if verdict.status == Status.CONVERGED or not answer.needs_mixture:
                judged.append((answer, evidence, verdict))
                if verdict.status in (Status.CONVERGED, Status.INFEASIBLE):
                    return judged[-1]
        return min(judged, key=lambda each: _badness(goal, each[1], each[2]))

    def _candidates(self, goal: Goal, watch: Any) -> Iterator[Candidate]:
        is_kinked = goal.cost.has_kink and not goal.hard.all()
        for answer in self._engine.candidates(goal, watch):
            yield answer
            # A hard limit of 0 is met at any higher price too. That breaks a tie with actions that
            # miss it, whose rounding would swamp an objective near 0.
            if (unused := goal.hard & (goal.bounds == 0) & (answer.totals.sizes[1:] == 0)).any():
                yield answer._replace(multiplier=answer.multiplier * (1 + 1e-6 * unused))
            if is_kinked:
                # A steep linear cost charges dearly for a miss that is rounding. So aim inside.
                is_kinked, totals = False, answer.totals
                margins = 1.5 * (totals.rounding + totals.unsolved)[1:] * ~goal.hard
                margins += np.clip(goal.bounds - totals.values[1:], 0, margins)
                inside = dataclasses.replace(goal, bounds=goal.bounds + margins)
                other = next(self._engine.candidates(inside, watch))
                yield other._replace(relaxation=np.minimum(other.relaxation + margins, 0))

    def _measure(self, goal: Goal, answer: Candidate) -> Evidence:
        model, relaxation = self._engine.pool.model, goal.cost.project(answer.relaxation)
        multiplier, conjugate = map(np.asarray, goal.cost.dual(answer.multiplier, relaxation))
        size = answer.totals.sizes[0] + abs(float(goal.cost.value(relaxation)))
        # A proof of infeasibility is sought only if the policy clearly misses the hard limits.
        proof, hard_upper = np.append(0, multiplier * goal.hard), np.inf
        short = proof[1:] @ (goal.bounds - answer.totals.values[1:])
        if short > goal.tolerance / 16 * (proof @ answer.totals.sizes):
            hard_upper = model.best_response(proof, answer.policy, short / 2).bound
        # Once the limits are proved impossible, a tight gap is not worth the work.
        is_impossible = hard_upper < (multiplier * goal.bounds)[goal.hard].sum()
        enough = np.inf if is_impossible else size * min(goal.tolerance / 8, 1e-10)
        most, lift, _ = model.best_response(np.append(1, multiplier), answer.policy, enough)
        upper = most + conjugate + 4 * EPSILON * abs(conjugate)
        errors = EPSILON * abs(goal.bounds)
        return Evidence(answer.totals, goal.bounds, errors, multiplier, upper, lift, hard_upper)

    def _after_rounding(
        self, goal: Goal, answer: Candidate, evidence: Evidence, verdict: Verdict, dtype: np.dtype
    ) -> Verdict:
        """Widen the gap to cover the policy and the objective as a shorter float holds them."""
        shift = 1.01 * self._engine.shift_when_rounded(answer, dtype)
        totals = evidence.totals._replace(unsolved=evidence.totals.unsolved + shift)
        relaxation = goal.cost.project(answer.relaxation)
        gap = judge(evidence._replace(totals=totals), goal.cost, relaxation, goal.tolerance).gap
        return verdict._replace(
            gap=gap + np.finfo(dtype).eps * abs(totals.values[0] - goal.cost.value(relaxation))
        )


def _badness(goal: Goal, evidence: Evidence, verdict: Verdict) -> tuple[bool, float]:
    """Of answers that are not certified, one that meets the hard limits comes first."""
    missed = goal.bounds - evidence.totals.values[1:] > goal.tolerance * evidence.totals.sizes[1:]
    return bool((goal.hard & missed).any()), float(np.nan_to_num(abs(verdict.gap), nan=np.inf))
