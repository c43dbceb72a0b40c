"""From a problem to a certified `Solution`, on the host."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from rescrl_jax.algorithms.exact.columns import shortfall_units
from rescrl_jax.aliases import Scalar
from rescrl_jax.core.host_certificate import measure
from rescrl_jax.core.solution import Deferred, Solution, Status, padded_mixture
from rescrl_jax.core.verdict import Evidence, Verdict, judge, solution_of
from rescrl_jax.host.answers import Answer
from rescrl_jax.host.master import Goal
from rescrl_jax.host.model import table_of
from rescrl_jax.host.search import Search
from rescrl_jax.host.threads import one_blas_thread
from rescrl_jax.host.vertex import Vertex
from rescrl_jax.markov.records import Mixture
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.endless import explaining_endless
from rescrl_jax.model.on_host import host_model
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost

_TOLERANCE = 1e-9
_THREADED_STATES = 1000  # from which a dense factorisation gains from every core


class _HasTolerance(Protocol):
    @property
    def tolerance(self) -> Scalar | None: ...


class HostSolver:
    """Consecutive runs on the same model reuse the policies found so far."""

    def __init__(self) -> None:
        self._problem: Problem | None = None

    def __call__(
        self,
        problem: Problem,
        cost: Cost,
        exact: _HasTolerance,
        dtype: np.dtype,
        watch: Callable[[float], None],
    ) -> Solution:
        is_dense = problem.footprint.kind == "dense" and problem.num_states >= _THREADED_STATES
        threads = contextlib.nullcontext() if is_dense else one_blas_thread()
        # An overflow, or a step that fails, ends in a status that says so.
        with np.errstate(all="ignore"), threads, explaining_endless(problem):
            if self._problem is None or not problem.shares_model(self._problem):
                self._search = Search(host_model(problem))
                self._problem = problem
            bounds = problem.constraints.bounds
            signals = problem.evaluator.signals
            goal = Goal(
                ScaledCost.of(problem, cost),
                bounds,
                shortfall_units(signals, bounds) if 0 in bounds else abs(bounds),
                _TOLERANCE if exact.tolerance is None else float(exact.tolerance),
            )
            model = self._search.model
            evaluations_before = self._search.pool.evaluations
            answer, evidence, verdict = self._best_answer(goal, watch)
            if dtype != np.float64:
                verdict = self._after_rounding(goal, answer, evidence, verdict, dtype)
            mixture = answer.mixture() if model.may_need_mixture else None
            if answer.needs_mixture:
                verdict = verdict._replace(status=np.int32(Status.NEEDS_MIXTURE))
            table = np.full_like(answer.table, np.nan) if answer.needs_mixture else answer.table
            point = table, goal.cost.project(answer.relaxation) + 0.0, answer.multiplier
            solution = solution_of(problem, point, evidence.totals.values, verdict)
        evaluations = np.int32(self._search.pool.evaluations - evaluations_before)
        if mixture:
            held: object = padded_mixture(mixture, len(problem.constraints))
        else:
            held = Deferred(functools.partial(mixture_of, problem, answer.table))
        return solution.replace(steps_taken=evaluations, mixture=held)

    def _best_answer(
        self, goal: Goal, watch: Callable[[float], None]
    ) -> tuple[Answer, Evidence, Verdict]:
        judged = []
        for answer in self._candidates(goal, watch):
            relaxation = goal.cost.project(answer.relaxation)
            evidence = measure(
                self._search.program,
                goal.cost,
                goal.bounds,
                relaxation=relaxation,
                multiplier=answer.multiplier,
                totals=answer.followed.totals,
                near=answer.policy,
                tolerance=goal.tolerance,
                hurries_if_infeasible=True,
            )
            verdict = judge(evidence, goal.cost, relaxation, goal.tolerance)
            # A mixture replaces a single policy only if it is optimal.
            if verdict.status == Status.CONVERGED or not answer.needs_mixture:
                judged.append((answer, evidence, verdict))
                if verdict.status in (Status.CONVERGED, Status.INFEASIBLE):
                    return judged[-1]
        return min(judged, key=lambda entry: _badness(goal, evidence=entry[1], verdict=entry[2]))

    def _candidates(self, goal: Goal, watch: Callable[[float], None]) -> Iterator[Answer]:
        may_aim_inside = goal.cost.has_kink and not goal.hard.all()
        for answer in self._search.answers(goal, watch):
            yield answer
            # A hard threshold of 0 is met at any larger λ too. Raising λ breaks a tie with actions
            # that violate it, whose rounding error would swamp an objective near 0.
            unused = goal.hard & (goal.bounds == 0) & (answer.followed.totals.sizes[1:] == 0)
            if unused.any():
                yield answer._replace(multiplier=answer.multiplier * (1 + 1e-6 * unused))
            if may_aim_inside:
                # A steep linear cost magnifies a rounding-level violation, so leave a margin.
                may_aim_inside = False
                totals = answer.followed.totals
                margins = 1.5 * (totals.rounding + totals.unsolved)[1:] * ~goal.hard
                margins += np.clip(goal.bounds - totals.values[1:], 0, margins)
                inside = dataclasses.replace(goal, bounds=goal.bounds + margins)
                other = next(self._search.answers(inside, watch))
                yield other._replace(relaxation=np.minimum(other.relaxation + margins, 0))

    def _after_rounding(
        self, goal: Goal, answer: Answer, evidence: Evidence, verdict: Verdict, dtype: np.dtype
    ) -> Verdict:
        """Widen the gap to cover rounding the policy and the objective to a lower precision."""
        rounded = answer.table.astype(dtype).astype(float)
        unrounded = evidence.totals
        shift = np.finfo(dtype).eps * unrounded.sizes * answer.needs_mixture
        if not answer.needs_mixture and (rounded != answer.table).any():
            moved = self._search.model.follow(table_of(rounded, rounded), answer.policy).totals
            shift = 1.01 * abs(moved.values - unrounded.values) + moved.unsolved
        totals = evidence.totals._replace(unsolved=evidence.totals.unsolved + shift)
        relaxation = goal.cost.project(answer.relaxation)
        gap = judge(evidence._replace(totals=totals), goal.cost, relaxation, goal.tolerance).gap
        return verdict._replace(
            gap=gap + np.finfo(dtype).eps * abs(totals.values[0] - goal.cost.value(relaxation))
        )


def _badness(goal: Goal, evidence: Evidence, verdict: Verdict) -> tuple[bool, float]:
    """Among uncertified answers, one that satisfies the hard constraints ranks first."""
    missed = goal.bounds - evidence.totals.values[1:] > goal.tolerance * evidence.totals.sizes[1:]
    return bool((goal.hard & missed).any()), float(np.nan_to_num(abs(verdict.gap), nan=np.inf))


def mixture_of(problem: Problem, table: np.ndarray) -> Mixture:
    """A policy as a mixture of deterministic ones, for criteria where that is always possible."""
    model = host_model(problem)
    program = model.program
    pairs = program.available()[0]
    flat_indices = program.steps_of(pairs, np.ones(len(pairs)))[0]
    probabilities = table.ravel()[flat_indices]
    visits = model.visits_of(table).ravel()
    likeliest = Vertex.of(program, np.zeros(program.states, int), pairs, probabilities)
    used = np.flatnonzero((probabilities > 0) & (probabilities < 1))
    flows = probabilities[used] * visits[flat_indices[used] // table.shape[-1]]
    members = Vertex(program, likeliest.choice, pairs[used], flows).peeled() or []
    weights, choices = zip(*sorted(members, key=lambda member: -member[0]), strict=True)
    actions = np.tile(table.argmax(axis=-1).ravel().astype(np.int32), (len(weights), 1))
    for policy, choice in zip(actions, choices, strict=True):
        state, action = np.divmod(program.steps_of(choice, choice)[0], table.shape[-1])
        policy[state] = action
    return Mixture(np.array(weights), actions.reshape(-1, *table.shape[:-1]))
