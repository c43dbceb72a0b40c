"""`rc.report`."""

import functools
import html
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd

from rescrl_jax.analysis.actors import actor
from rescrl_jax.analysis.values import precisely
from rescrl_jax.core.kinds.registry import kind_of
from rescrl_jax.core.protocol import Algorithm
from rescrl_jax.core.runs import fitted_run
from rescrl_jax.core.solution import Solution, Status, in_totals
from rescrl_jax.core.starts import trained_on, training_in
from rescrl_jax.io.text import printable
from rescrl_jax.model.constrained import Constrained
from rescrl_jax.model.costs import Cost, NoRelaxation, with_checked_alpha
from rescrl_jax.model.environment import Environment
from rescrl_jax.model.matching import has_constraints, labels_of
from rescrl_jax.model.precision import in_float64
from rescrl_jax.model.problem import Problem
from rescrl_jax.reports.estimates import estimate_lines
from rescrl_jax.reports.policies import visited_table
from rescrl_jax.reports.tables import number, table_html, table_text
from rescrl_jax.reports.text import Narrator, Table
from rescrl_jax.reports.transfer import (
    TabularCheck,
    evaluated_on,
    has_same_thresholds,
    transfer_lines,
)
from rescrl_jax.reports.wording import ONLY_COUNTED, support_words
from rescrl_jax.solving import solve
from rescrl_jax.sweeps.points import apply_point
from rescrl_jax.sweeps.results import settings_of

if TYPE_CHECKING:
    import xarray


def report(
    problem: Constrained,
    solution: "Solution | xarray.Dataset",
    cost: Cost | None = None,
    *,
    algorithm: Algorithm | None = None,
) -> "Report":
    """Summarise a solution. Print the report, or read its `limits` and `policy` DataFrames.

    Args:
        problem: the solution is matched to it by labels. If it was solved for another, its policy
            is evaluated on this one, and the report says so.
        solution: from `solve`, or one run of a sweep, as in `results.sel(alpha=0.1)`. A run's
            swept thresholds, scales, discount and α override those of the problem and the cost.
        cost: the relaxation cost that it was solved with. Without it, the loss from using a
            deterministic policy is computed with the thresholds fixed at their relaxed values.
        algorithm: as for `rc.actor`, if the policy must be evaluated on another environment.
    """
    if not isinstance(problem, Problem | Environment):
        raise ValueError(
            f"the problem is a {type(problem).__name__}, but must be a CMDP or an Environment"
        )
    run = fitted_run(problem, solution)
    if np.shape(run.relaxation) != (len(problem.constraint_names),):
        raise ValueError(f"the solution is not one run on {problem!r}")
    if run.status == Status.NEEDS_MIXTURE and not run.mixture:
        raise ValueError("this run's solution is a mixture of policies, which was not stored")
    if not isinstance(solution, Solution):
        problem, cost = _as_swept(problem, cost, settings_of(solution))
    problem = in_float64(problem)
    # Results of format 3 and earlier have totals, and no such coordinate.
    if isinstance(solution, Solution) or "per_step" in solution.coords:
        run = in_totals(problem, run)
    rounding = max(1e-9, 8 * float(np.finfo(run.reward_value.dtype).eps))
    kind = Report if isinstance(problem, Problem) else EnvironmentReport
    if run.status == Status.NONFINITE:
        return kind(problem, run, rounding, cost)
    names = problem.constraint_names
    is_own = has_constraints(names, labels_of(solution), np.asarray(solution.relaxation))
    is_own = is_own and has_same_thresholds(problem, run)
    if isinstance(problem, Problem):
        check = TabularCheck(problem, run)
        if is_own and check.has_same_values():
            return Report(problem, run, rounding, cost, _check=check)
        return Report(problem, check.evaluated(), rounding, _is_own=False)
    if is_own and _was_trained_on(problem, solution):
        return EnvironmentReport(problem, run, rounding, cost)
    try:
        act = actor(solution, algorithm)
    except ValueError as error:
        raise ValueError(
            "the run is not known to have been trained on this environment, so its policy must be "
            f"evaluated on it: {str(error).replace('rc.actor(run, ', 'rc.report(..., algorithm=')}"
        ) from None
    return EnvironmentReport(problem, evaluated_on(problem, run, act), rounding, _is_own=False)


def _was_trained_on(environment: Constrained, run: Any) -> bool:
    simulator = training_in(trained_on(run), labels_of(run)).simulator
    with jax.enable_x64(run.reward_value.dtype == np.float64):
        return simulator is not None and simulator == kind_of(environment).training().simulator


def _as_swept(
    problem: Any, cost: Cost | None, settings: dict[str, float]
) -> tuple[Constrained, Cost | None]:
    """The problem and the cost that a run with these settings solved."""
    if "discount" in settings:
        problem = problem.replace(discount=settings["discount"])
    if cost is None or isinstance(cost, NoRelaxation):
        settings = {
            name: value for name, value in settings.items() if name.partition(".")[0] != "alpha"
        }
    else:
        cost = with_checked_alpha(cost, problem.constraint_names)
    point = {name: np.asarray(value) for name, value in settings.items()}
    return apply_point(point, problem, cost, None)[:2]


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """A summary of a solution.

    Printing it solves extra problems, for each constraint's attainable value. Reading `limits` or
    `policy` solves none.
    """

    problem: Problem
    solution: Solution  # whose relaxed thresholds are totals
    _rounding: float = 1e-9
    _cost: Any = None
    _pricing: str = "A larger α gives less relaxation, and hard=True allows none."
    _remarks: tuple[str, ...] = ()
    _is_own: bool = True  # whether it was solved for this problem, as far as is known
    _check: TabularCheck | None = None  # which may yet show that it was not

    @functools.cached_property
    def limits(self) -> pd.DataFrame:
        """One row per constraint, with values per step if its threshold was given per step.

        `gain` is the improvement in the total reward from relaxing the threshold by 1%, estimated
        from the Lagrange multiplier. It is an upper bound on the true gain.
        """
        limits = self.problem.constraints
        run = self.solution
        totals = np.array([limits.totals, run.relaxed_thresholds, run.constraint_values], float)
        values = totals / limits.steps_in_threshold
        price = np.array(run.multiplier, float)
        sizes = abs(totals).max(axis=0, initial=0)
        worth = price * np.where(sizes > 0, sizes, 1)
        columns = {"limit": np.where(limits.signs > 0, ">=", "<=")}
        columns |= dict(zip(("asked", "relaxed_to", "achieved"), values, strict=True))
        columns["binds"] = worth > self._rounding * abs(run.reward_value)
        columns["gain"] = (
            price * abs(totals[0]) / 100 * (np.nan if run.status == Status.INFEASIBLE else 1)
        )
        columns |= {"hard": limits.hard, "per_step": limits.per_step}
        return pd.DataFrame(columns, pd.Index(self.problem.constraint_names, name="constraint"))

    @functools.cached_property
    def policy(self) -> pd.DataFrame:
        """One row per visited state–action pair, with its share of the total occupancy."""
        return visited_table(self.problem, self.solution)

    @functools.cached_property
    def _lines(self) -> list[str | Table]:
        if not self._is_own or (self._check and self._check.is_beaten()):
            return list(transfer_lines(self.problem, self.solution, self.limits, self._rounding))
        remarks = [*self._remarks, *self._cost_of_determinism()]
        if self.problem.notes.logged is not None:
            remarks += [support_words(self.policy), ONLY_COUNTED]
        narrator = Narrator(self.problem, self._rounding, self._pricing, tuple(remarks))
        return list(narrator.lines(self.solution))

    def _cost_of_determinism(self) -> list[str]:
        """If the policy is deterministic, how much better a stochastic policy would do."""
        problem = self.problem
        run = self.solution
        limits = problem.constraints
        is_met = run.status in (Status.CONVERGED, Status.FEASIBLE)
        if not is_met or not len(limits) or not np.isin(np.asarray(run.policy), (0, 1)).all():
            return []
        if self._cost is None:
            relaxed = problem.with_totals(limits.totals + limits.signs * run.relaxation)
            best = precisely(solve, relaxed)
        else:
            best = precisely(solve, problem, self._cost)
        achieved = float(run.reward_value if self._cost is None else run.objective)
        lost = float(best.objective) - achieved
        if lost <= 10 * self._rounding * abs(achieved):
            return ["Determinism costs nothing: no stochastic policy does better."]
        share = f" ({lost / abs(best.objective):.2%})" if best.objective else ""
        most = "at most " * bool(run.status == Status.FEASIBLE)
        return [f"Determinism costs {most}{number(lost)}{share}."]

    def __repr__(self) -> str:
        lines = (
            table_text(*line) if isinstance(line, Table) else printable(line)
            for line in self._lines
        )
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def shown(line: str | Table) -> str:
            if isinstance(line, str):
                return f"<p>{html.escape(printable(line))}</p>"
            cells = [
                [number(cell) if isinstance(cell, float) else cell for cell in row]
                for row in line.rows
            ]
            return table_html(pd.DataFrame(cells, columns=line.header))

        parts = [shown(line) for line in self._lines if line]
        if self.solution.policy is not None:
            parts.append(table_html(self.policy, max_rows=20))
        # The classes keep a notebook from reading users' dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


class EnvironmentReport(Report):
    """Its values are means over episodes, so `limits` also has each one's standard `error`.

    Its `bound` is the pessimistic confidence bound.
    """

    problem: Any  # an `Environment`

    @functools.cached_property
    def limits(self) -> pd.DataFrame:
        run, steps = self.solution, self.problem.constraints.steps_in_threshold
        errors, bounds = np.array([run.constraint_errors, run.constraint_bounds], float) / steps
        return super().limits.assign(error=errors, bound=bounds)

    @functools.cached_property
    def policy(self) -> pd.DataFrame:
        raise ValueError("an environment has no tabular policy. rc.actor returns it as a function")

    @functools.cached_property
    def _lines(self) -> list[str | Table]:
        return list(estimate_lines(self.problem, self.solution, self.limits, self._is_own))
