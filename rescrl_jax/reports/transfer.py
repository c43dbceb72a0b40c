"""Whether a run was solved for the problem at hand, and what its policy earns there if not."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd

from rescrl_jax.algorithms.deterministic.method import Deterministic
from rescrl_jax.analysis.values import precisely
from rescrl_jax.core.estimate import estimate
from rescrl_jax.core.solution import OPTIMAL, Solution, Status, tables_of
from rescrl_jax.markov.records import Totals
from rescrl_jax.model.constrained import Constrained
from rescrl_jax.model.costs import NoRelaxation
from rescrl_jax.model.endless import explaining_endless
from rescrl_jax.model.environment import Environment
from rescrl_jax.model.evaluation import checked_table
from rescrl_jax.model.on_host import host_model
from rescrl_jax.model.playing import Act
from rescrl_jax.model.precision import on_device
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost
from rescrl_jax.reports.tables import number
from rescrl_jax.reports.text import Table
from rescrl_jax.reports.wording import goal_words
from rescrl_jax.solving import solve

_UNDISCOUNTED_STEPS = 100  # by which rounding is taken to be magnified, with no set number of steps


def has_same_thresholds(problem: Constrained, run: Solution) -> bool:
    """The run's relaxed thresholds are totals."""
    constraints = problem.constraints
    asked = run.relaxed_thresholds - constraints.signs * run.relaxation
    sizes = abs(constraints.totals) + abs(run.relaxation)
    is_same = abs(asked - constraints.totals) <= _relative_rounding(problem, run) * sizes
    return bool((is_same & ~(constraints.hard & (run.relaxation != 0))).all())


def _relative_rounding(problem: Constrained, run: Solution) -> float:
    has_steps = problem.criterion in ("discounted", "horizon", "environment")
    steps = float(problem.constraints.steps) if has_steps else _UNDISCOUNTED_STEPS
    return 1e-7 + 16 * max(steps, 1) * float(np.finfo(run.reward_value.dtype).eps)


class TabularCheck:
    """Evaluates a run's policy on a problem."""

    def __init__(self, problem: Problem, run: Solution) -> None:
        self._problem = problem
        self._run = run
        model = host_model(problem)
        with np.errstate(all="ignore"), explaining_endless(problem):
            found: list[tuple[float, Totals]] = [
                (weight, model.follow(checked_table(problem, table)).totals)
                for weight, table in tables_of(run)
            ]
        signs = np.append(1, problem.constraints.signs)
        self._values = signs * sum(weight * totals.values for weight, totals in found) + 0.0
        sizes = sum(weight * totals.sizes for weight, totals in found)
        unsolved = sum(weight * (totals.unsolved + totals.rounding) for weight, totals in found)
        self._allowed: Any = _relative_rounding(problem, run) * sizes + 2 * unsolved

    def has_same_values(self) -> bool:
        stored = np.append(self._run.reward_value, self._run.constraint_values)
        with np.errstate(invalid="ignore"):
            is_close = np.isfinite(self._values) & (abs(stored - self._values) <= self._allowed)
        return bool((is_close | (stored == self._values)).all())

    def is_beaten(self) -> bool:
        """Whether its gap is untrue here: a policy that meets its thresholds earns more."""
        run = self._run
        if run.status not in (*OPTIMAL, Status.FEASIBLE):
            return False
        signs = self._problem.constraints.signs
        met = signs * np.minimum(signs * run.relaxed_thresholds, signs * self._values[1:])
        matched = self._problem.with_totals(met)
        most = self._values[0] + abs(run.gap) + self._allowed[0]
        most += np.nan_to_num(run.multiplier) @ (self._allowed[1:] + run.violation)
        best = precisely(solve, matched)
        if best.objective > most and np.isin(np.asarray(run.policy), (0, 1)).all():
            best = precisely(solve, matched, None, Deterministic())
        return bool(best.status in (*OPTIMAL, Status.FEASIBLE) and best.objective > most)

    def evaluated(self) -> Solution:
        fields = {"reward_value": self._values[0], "constraint_values": self._values[1:]}
        # Only this status says that the mixture is the policy.
        is_mixed = self._run.status == Status.NEEDS_MIXTURE
        status = Status.NEEDS_MIXTURE if is_mixed else Status.NOT_CONVERGED
        return _uncertified(self._problem, self._run, status=status, **fields)


def evaluated_on(environment: Environment, run: Solution, act: Act) -> Solution:
    """The status is that of the thresholds as they were asked, with no relaxation."""

    @jax.jit
    def judged(environment: Environment) -> Solution:
        cost = ScaledCost.of(environment, NoRelaxation())
        return estimate(environment, cost, act, key=jax.random.PRNGKey(0), is_answer=True)

    found = jax.device_get(on_device(environment).computed(judged))
    names = "reward_value constraint_values reward_error constraint_errors constraint_bounds"
    fields = {name: getattr(found, name) for name in (*names.split(), "episodes", "status")}
    return _uncertified(environment, run, **fields)


def _uncertified(problem: Constrained, run: Solution, **fields: Any) -> Solution:
    constraints = problem.constraints
    relaxation = np.where(constraints.hard, 0, np.nan_to_num(run.relaxation))
    thresholds = constraints.totals + constraints.signs * relaxation
    misses = constraints.signs * (thresholds - fields["constraint_values"])
    fields |= {
        "relaxation": relaxation,
        "relaxed_thresholds": thresholds,
        "multiplier": np.full(len(constraints), np.nan),
        "violation": misses.max(initial=0),
        "objective": np.float64(np.nan),
        "gap": np.float64(np.nan),
    }
    return run.replace(**fields)


def transfer_lines(
    problem: Problem, run: Solution, limits: pd.DataFrame, rounding: float
) -> Iterator[str | Table]:
    yield "This policy was not solved for this model. It was evaluated on it, with no certificate."
    rows, misses = [], []
    for name, row in limits.iterrows():
        label = f"{name} (per step)" if row.per_step else name
        rows.append([f"{label} {row.limit}", row.asked, row.relaxed_to, row.achieved])
        miss = (row.relaxed_to - row.achieved) * (1 if row.limit == ">=" else -1)
        if miss > rounding * max(abs(row.relaxed_to), abs(row.asked)):
            threshold = "threshold" if row.relaxed_to == row.asked else "relaxed threshold"
            misses.append(f"It violates the {threshold} of {label} by {number(miss)}.")
    if rows:
        yield from ("", Table(["constraint", "asked", "relaxed to", "achieved"], rows), "")
        yield from misses or ["It meets every threshold, as relaxed."]
    notes = problem.notes
    yield f"{goal_words(problem)}: {number(notes.sign * float(run.reward_value))}"
