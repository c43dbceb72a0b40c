"""The outputs of `rescrl solve` other than the report: a trade-off table, JSON and a CSV."""

import dataclasses
import functools
import json
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from rescrl_jax.cli.outcome import is_usable
from rescrl_jax.cli.terminal import say, show_table
from rescrl_jax.core.solution import Solution, Status, tables_of
from rescrl_jax.model.labels import Names, Slots, action_labels, as_texts
from rescrl_jax.model.on_host import host_model
from rescrl_jax.model.problem import Problem
from rescrl_jax.reports.wording import ONLY_COUNTED, rates_of, total_words
from rescrl_jax.sweeps.variables import choose_variables

JSON_FORMAT_VERSION = 3  # in version 2 a relaxed threshold was always a total


@dataclasses.dataclass(frozen=True)
class SolvedRuns:
    """The solutions that one command found for one problem."""

    problem: Problem
    runs: list[Solution]  # of NumPy arrays
    axis: str | None  # along which they differ
    axis_values: list[float]  # of the runs on that axis
    horizon: int | None  # over which undiscounted totals are also reported

    @property
    def labels(self) -> tuple[np.ndarray, ...]:
        """The labels of the states and of the actions, or their numbers if they have none."""

        def texts(names: Names, count: int) -> np.ndarray:
            return np.array(as_texts(names), object) if names else np.arange(count)

        return (
            texts(self.problem.state_names, self.problem.num_states),
            texts(self.problem.action_names, self.problem.num_actions),
        )

    @functools.cached_property
    def _action_texts(self) -> Any:
        names = self.problem.action_names
        if isinstance(names, Slots):
            return Slots(as_texts(names.names), names.table)
        return self.labels[1]

    def actions_at(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The texts of the actions of these (state, action) pairs."""
        return action_labels(self._action_texts, states, actions)

    def show_tradeoff(self, axis: str, pricing: str) -> None:
        sign = self.problem.notes.sign
        names = self.problem.notes.goal, *self.problem.constraint_names
        per_step = ["per step"] * len(rates_of(self.problem, 0))
        header = [axis, *(title for name in names for title in (name, *per_step))]
        if self.horizon:
            header += [f"{name} in {self.horizon} steps" for name in names]
        rows = []
        for axis_value, run in zip(self.axis_values, self.runs, strict=True):
            totals = [sign * float(run.reward_value), *run.constraint_values]
            values = [cell for total in totals for cell in (total, *rates_of(self.problem, total))]
            values += self.plain_totals(run, sign) if self.horizon else []
            rows.append(
                [axis_value, *values, f"{float(run.gap):.1g}", Status(int(run.status)).name]
            )
        say(f"What each policy achieves ({total_words(self.problem)}):")
        say()
        show_table([*header, "gap", "status"], rows)
        if self.problem.notes.logged is not None:
            say(ONLY_COUNTED)
        if axis != "alpha" and pricing:
            say(f"Constraints may have been relaxed. {pricing}")

    def plain_totals(self, run: Solution, sign: int) -> list[float]:
        """The undiscounted totals of the objective and each constraint over `horizon` steps."""
        problem = self.problem
        policy = np.asarray(run.policy)
        transposed = problem.transition_matrix().T
        visits = 0 * policy
        distribution = np.asarray(problem.initial)
        for _ in range(self.horizon or 0):
            flows = distribution[:, None] * policy
            visits = visits + flows
            distribution = transposed @ flows.ravel()
        return [
            float((visits * signal).sum()) for signal in (sign * problem.reward, *problem.utilities)
        ]


def as_json(found: SolvedRuns) -> str:
    """One Solution, or a list of them. Infinity and NaN, which JSON lacks, are null."""

    def json_values(values: ArrayLike) -> Any:
        values = np.asarray(values)
        if values.dtype.kind == "f":
            values = np.where(np.isfinite(values), values.astype(object), np.array(None))
        return values.tolist()

    def solution(run: Solution, axis_value: float) -> dict[str, Any]:
        states, actions = map(json_values, found.labels)
        labels = {
            "constraints": found.problem.constraint_names,
            "states": states,
            "actions": actions,
        }
        variables = choose_variables(None, history=False, average=False)
        fields = {name: json_values(getattr(run, name)) for name in variables}
        fields["status"] = Status(int(run.status)).name
        fields["is_optimal"] = bool(run.is_optimal)
        if isinstance(found.problem.action_names, Slots):
            pairs = np.indices(found.problem.policy_shape[-2:])
            labels["action_names"] = found.actions_at(*pairs).reshape(pairs[0].shape).tolist()
        if found.axis:
            labels[found.axis] = axis_value
        if found.horizon:
            reward, *others = json_values(found.plain_totals(run, sign=1))
            totals = {"reward_value": reward, "constraint_values": others}
            fields["horizon"] = {"steps": found.horizon, **totals}
        if mixture := run.held_mixture:
            fields["mixture"] = {
                name: json_values(array) for name, array in mixture._asdict().items()
            }
        criterion = {"criterion": found.problem.criterion}
        return {"format_version": JSON_FORMAT_VERSION, **criterion, **labels, **fields}

    solutions = list(map(solution, found.runs, found.axis_values))
    return json.dumps(solutions if found.axis else solutions[0], allow_nan=False)


def policy_table(found: SolvedRuns, terminal: list[str]) -> pd.DataFrame:
    """A row for each action that a usable run takes. `occupancy` is the state's visits."""
    states = found.labels[0]
    runs = [
        (run, axis_value)
        for run, axis_value in zip(found.runs, found.axis_values, strict=True)
        if is_usable(run)
    ]
    has_mixture = any(run.status == Status.NEEDS_MIXTURE for run, _ in runs)
    model = host_model(found.problem)
    tables = []
    for run, axis_value in runs:
        for draw, (weight, policy) in enumerate(tables_of(run), 1):
            taken = np.nonzero(policy)
            *step, state, action = taken
            columns: dict[str, Any] = {found.axis: axis_value} if found.axis else {}
            columns |= {"draw": draw, "weight": weight} if has_mixture else {}
            columns |= {"step": step[0]} if step else {}
            columns |= {
                "state": states[state],
                "action": np.where(
                    np.isin(states[state], terminal),
                    "",
                    found.actions_at(state, action).astype(str),
                ),
                "probability": policy[taken],
                "occupancy": model.visits_of(policy)[taken[:-1]],
            }
            tables.append(pd.DataFrame(columns))
    return pd.concat(tables)
