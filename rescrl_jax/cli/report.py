"""What `rescrl solve` prints and writes about its solutions."""

import dataclasses
import json
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray

from rescrl_jax.analysis.conflicts import Reach, limit_text
from rescrl_jax.cli.terminal import number, say, show_table
from rescrl_jax.core.solution import Status
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.evaluation import evaluate_policy, occupancy_measure
from rescrl_jax.model.interface import constraints_of, criterion_of

JSON_FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Report:
    problem: CMDP
    runs: list[xarray.Dataset]
    axis: str | None  # along which the runs differ
    goal: str  # the column that is optimised
    sign: int  # −1 if it is minimised
    horizon: int | None

    def show(self) -> None:
        if self.axis:
            self._show_tradeoff(self.axis)
            return
        (run,), rate = self.runs, float(criterion_of(self.problem).rate(1))
        status, value = Status[run.status.item()], self.sign * run.reward_value.item()
        if constraints_of(self.problem).rules:
            self._show_constraints(run, status)
        say(f"Discounted {self.goal}: {number(value)} ({number(value * rate)} a step)")
        if self.horizon:
            names = (self.goal, *self.problem.constraint_names)
            totals = zip(names, self._plain_totals(run, self.sign), strict=True)
            listed = ", ".join(f"{name} {number(total)}" for name, total in totals)
            say(f"Plain totals over {self.horizon:,} steps: {listed}")
        if status != Status.INFEASIBLE:
            say(f"Gap: {run.gap.item():.2g}")
        say(f"Status: {status.name}. {status.advice}")

    def _show_constraints(self, run: xarray.Dataset, status: Status) -> None:
        problem, reach, rows = self.problem, Reach(self.problem), []
        rate = float(criterion_of(problem).rate(1))
        limits, values = run.relaxed_thresholds.values, run.constraint_values.values
        for i, rule in enumerate(constraints_of(problem).rules):
            totals = np.array(
                [constraints_of(problem).totals[i], reach.best[i], limits[i], values[i]]
            )
            price = "" if status == Status.INFEASIBLE else run.multiplier.values[i]
            rows.append([limit_text(problem, i), "discounted total", *totals, price])
            rows.append(["(hard)" * rule.hard, "per step", *totals * rate, ""])
        show_table(
            ["constraint", "", "asked", "attainable", "relaxed to", "achieved", "price"], rows
        )
        say()
        if status == Status.INFEASIBLE:
            conflict = reach.conflicting(run.multiplier.values)
            say(f"These hard constraints cannot be met: {conflict}. This policy comes closest.")
        elif status != Status.CONVERGED:
            self._explain_misses(run)
        else:
            self._explain_loosening(run, reach)
            verb = "gain" if self.sign > 0 else "save"
            say(f"A price is what one more unit of loosening would {verb} in {self.goal}.")
        say()

    def _beyond(self, limits: Any, totals: Any) -> np.ndarray:
        """By how much each total is on the wrong side of its limit, where that is not rounding."""
        excess = constraints_of(self.problem).signs * (limits - totals)
        return np.where(excess > 1e-9 * np.maximum(abs(limits), abs(totals)), excess, 0)

    def _explain_misses(self, run: xarray.Dataset) -> None:
        missed = self._beyond(run.relaxed_thresholds.values, run.constraint_values.values)
        for name, amount in zip(self.problem.constraint_names, missed, strict=True):
            if amount:
                say(f"This policy misses its limit on {name} by {number(amount)}.")
        say("The answer is not certified, so its limits and prices may be wrong.")

    def _explain_loosening(self, run: xarray.Dataset, reach: Reach) -> None:
        problem = self.problem
        amounts = self._beyond(constraints_of(problem).totals, run.relaxed_thresholds.values)
        loosened = np.flatnonzero(amounts)
        if not len(loosened):
            say("No limit was loosened.")
            return
        hard = np.array([rule.hard for rule in constraints_of(problem).rules])
        alone = [hard | (np.arange(len(hard)) == i) for i in loosened]
        together, *each = reach.holding([np.ones_like(hard), *alone]).value
        for i, value in zip(loosened, each, strict=True):
            if np.isfinite(together):
                why = "It could have been met, and was loosened by choice."
            elif np.isfinite(value):
                why = "It could have been met, but not together with all the others."
            else:
                why = "No policy meets it" + " and the hard constraints" * bool(hard.any()) + "."
            say(f"{problem.constraint_names[i]} was loosened by {number(amounts[i])}. {why}")
        if np.isfinite(together):
            gain = number(run.reward_value.item() - together)
            say(f"Loosening improves {self.goal} by {gain}. A larger --alpha loosens less.")

    def _show_tradeoff(self, axis: str) -> None:
        names, rate = self.problem.constraint_names, float(criterion_of(self.problem).rate(1))
        header = [axis, *(x for name in (self.goal, *names) for x in (name, "per step"))]
        if self.horizon:
            header += [f"{name} in {self.horizon} steps" for name in (self.goal, *names)]
        rows = []
        for run in self.runs:
            totals = [self.sign * run.reward_value.item(), *run.constraint_values.values]
            values = [x for total in totals for x in (total, total * rate)]
            values += self._plain_totals(run, self.sign) if self.horizon else []
            rows.append([run[axis].item(), *values, f"{run.gap.item():.1g}", run.status.item()])
        say("Discounted totals that each policy achieves, and their rates:")
        say()
        show_table([*header, "gap", "status"], rows)

    def _plain_totals(self, run: xarray.Dataset, sign: int) -> list[float]:
        if run.status.item() == Status.NONFINITE.name:
            return [np.nan] * (1 + len(constraints_of(self.problem)))
        with jax.enable_x64(True):
            earned = evaluate_policy(self.problem, run.policy.values, horizon=self.horizon)
        return [sign * float(earned.reward_value), *np.asarray(earned.constraint_values).tolist()]

    def as_json(self) -> str:
        """One Solution, or a list of them. Infinity and NaN, which JSON lacks, are null."""

        def strict(values: Any) -> Any:
            values = np.asarray(values)
            if values.dtype.kind == "f":
                values = np.where(np.isfinite(values), values.astype(object), np.array(None))
            return values.tolist()

        def solution(run: xarray.Dataset) -> dict[str, Any]:
            fields = {str(name): strict(value) for name, value in run.data_vars.items()}
            labels = {f"{name}s": strict(run[name]) for name in ("constraint", "state", "action")}
            if self.axis:
                labels[self.axis] = strict(run[self.axis])
            if self.horizon:
                reward, *others = strict(self._plain_totals(run, 1))
                totals = {"reward_value": reward, "constraint_values": others}
                fields["horizon"] = {"steps": self.horizon, **totals}
            return {"format_version": JSON_FORMAT_VERSION, **labels, **fields}

        solutions = [solution(run) for run in self.runs]
        return json.dumps(solutions if self.axis else solutions[0], allow_nan=False)

    def policy_table(self, terminal: list[str]) -> pd.DataFrame:
        """A row for each action that is taken. `occupancy` is the state's discounted visits."""
        tables = []
        for run in self.runs:
            if run.status.item() == Status.NONFINITE.name:
                continue
            policy = run.policy.values
            with jax.enable_x64(True):
                visits = np.asarray(occupancy_measure(self.problem, policy)).sum(axis=1)
            state, action = np.nonzero(policy)
            states = run["state"].values[state]
            columns = {
                "state": states,
                "action": np.where(
                    np.isin(states, terminal), "", run["action"].values[action].astype(str)
                ),
                "probability": policy[state, action],
                "occupancy": np.maximum(visits[state], 0),
            }
            tables.append(
                pd.DataFrame(({self.axis: run[self.axis].item()} if self.axis else {}) | columns)
            )
        if not tables:
            raise ValueError(f"there is no policy to write. {Status.NONFINITE.advice}")
        return pd.concat(tables)
