"""What `rescrl solve` writes for other programs: JSON, and the policy as a table."""

import json
from typing import Any

import numpy as np
import pandas as pd

from rescrl_jax.cli.report import Report
from rescrl_jax.core.solution import MixedSolution, Solution, Status
from rescrl_jax.model.interface import meaning_of
from rescrl_jax.sweeps.variables import choose_variables

# Version 2 has the criteria other than the discounted one, which is still written as version 1.
JSON_FORMAT_VERSION = 2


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
        if report.problem.criterion == "discounted":
            return {"format_version": 1, **labels, **fields}
        if isinstance(run, MixedSolution) and run.mixture:
            fields["mixture"] = {name: strict(x) for name, x in run.mixture._asdict().items()}
        criterion = {"criterion": report.problem.criterion}
        return {"format_version": JSON_FORMAT_VERSION, **criterion, **labels, **fields}

    solutions = list(map(solution, report.runs, report.places))
    return json.dumps(solutions if report.axis else solutions[0], allow_nan=False)


def policy_table(report: Report, terminal: list[str]) -> pd.DataFrame:
    """A row for each action that is taken. `occupancy` is the state's visits."""
    tables, (states, actions) = [], report.labels
    runs = [
        own
        for own in zip(report.runs, report.places, strict=True)
        if own[0].status != Status.NONFINITE
    ]
    draws = any(run.status == Status.NEEDS_MIXTURE for run, _ in runs)
    model = meaning_of(report.problem).on_host()
    for run, place in runs:
        for draw, (weight, policy) in enumerate(_policies(run), 1):
            *step, state, action = taken = np.nonzero(policy)
            columns: dict[str, Any] = {report.axis: place} if report.axis else {}
            columns |= {"draw": draw, "weight": weight} if draws else {}
            columns |= {"step": step[0]} if step else {}
            columns |= {
                "state": states[state],
                "action": np.where(
                    np.isin(states[state], terminal), "", actions[action].astype(str)
                ),
                "probability": policy[taken],
                "occupancy": model.visits_of(policy)[taken[:-1]],
            }
            tables.append(pd.DataFrame(columns))
    if not tables:
        raise ValueError(f"there is no policy to write. {Status.NONFINITE.advice}")
    return pd.concat(tables)


def _policies(run: Solution) -> list[tuple[float, np.ndarray]]:
    if run.status != Status.NEEDS_MIXTURE or not run.mixture:
        return [(1.0, np.asarray(run.policy))]
    tables = np.eye(run.policy.shape[-1])[run.mixture.actions]
    return [each for each in zip(run.mixture.weights, tables, strict=True) if each[0] > 0]
