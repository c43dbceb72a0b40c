"""What `rescrl solve` writes for other programs: JSON, and the policy as a table."""

import json
from typing import Any

import numpy as np
import pandas as pd

from rescrl_jax.cli.report import Report
from rescrl_jax.core.solution import Solution, Status
from rescrl_jax.model.interface import criterion_of
from rescrl_jax.sweeps.results import choose_variables

JSON_FORMAT_VERSION = 1


def as_json(report: Report) -> str:
    """One Solution, or a list of them. Infinity and NaN, which JSON lacks, are null."""

    def strict(values: Any) -> Any:
        values = np.asarray(values)
        if values.dtype.kind == "f":
            values = np.where(np.isfinite(values), values.astype(object), np.array(None))
        return values.tolist()

    def solution(run: Solution, place: float) -> dict[str, Any]:
        states, actions = map(strict, report.labels)
        labels = {
            "constraints": report.problem.constraint_names,
            "states": states,
            "actions": actions,
        }
        fields = {name: strict(getattr(run, name)) for name in choose_variables(None, False, False)}
        fields["status"] = Status(int(run.status)).name
        if report.axis:
            labels[report.axis] = place
        if report.horizon:
            reward, *others = strict(report.plain_totals(run, 1))
            totals = {"reward_value": reward, "constraint_values": others}
            fields["horizon"] = {"steps": report.horizon, **totals}
        return {"format_version": JSON_FORMAT_VERSION, **labels, **fields}

    solutions = list(map(solution, report.runs, report.places))
    return json.dumps(solutions if report.axis else solutions[0], allow_nan=False)


def policy_table(report: Report, terminal: list[str]) -> pd.DataFrame:
    """A row for each action that is taken. `occupancy` is the state's discounted visits."""
    tables, (states, actions) = [], report.labels
    for run, place in zip(report.runs, report.places, strict=True):
        if run.status == Status.NONFINITE:
            continue
        policy, problem = np.asarray(run.policy), report.problem
        visits = criterion_of(problem).on_host().evaluate_table(policy)[0].visits
        state, action = np.nonzero(policy)
        columns = {
            "state": states[state],
            "action": np.where(np.isin(states[state], terminal), "", actions[action].astype(str)),
            "probability": policy[state, action],
            "occupancy": visits[state],
        }
        tables.append(pd.DataFrame(({report.axis: place} if report.axis else {}) | columns))
    if not tables:
        raise ValueError(f"there is no policy to write. {Status.NONFINITE.advice}")
    return pd.concat(tables)
