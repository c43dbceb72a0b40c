"""What `rescrl solve` makes of its runs, besides a report: a trade-off, JSON and a CSV."""

import dataclasses
import functools
import json
from typing import Any

import numpy as np
import pandas as pd

from rescrl_jax.cli.outcome import is_usable
from rescrl_jax.cli.terminal import say, show_table
from rescrl_jax.core.solution import MixedSolution, Solution, Status, tables_of
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.interface import meaning_of, notes_of
from rescrl_jax.model.labels import Slots, action_labels, as_texts
from rescrl_jax.reports.wording import ONLY_COUNTED, rates_of, total_words
from rescrl_jax.sweeps.variables import choose_variables

# Version 2 has the criteria other than the discounted one, which is still written as version 1.
JSON_FORMAT_VERSION = 2


@dataclasses.dataclass(frozen=True)
class Runs:
    problem: CMDP
    runs: list[Solution]  # of NumPy arrays
    axis: str | None  # along which they differ
    places: list[float]  # of the runs on that axis
    horizon: int | None  # over which plain totals are wanted too

    @property
    def labels(self) -> tuple[np.ndarray, ...]:
        """Of the states and of the actions."""
        names = self.problem.state_names, self.problem.action_names
        counts = self.problem.num_states, self.problem.num_actions
        each = zip(names, counts, strict=True)
        return tuple(np.array(as_texts(own), object) if own else np.arange(n) for own, n in each)

    @functools.cached_property
    def _action_texts(self) -> Any:
        names = self.problem.action_names
        return (
            Slots(as_texts(names.names), names.table)
            if isinstance(names, Slots)
            else self.labels[1]
        )

    def actions_at(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The texts of the actions of these (state, action) pairs."""
        return action_labels(self._action_texts, states, actions)

    def show_tradeoff(self, axis: str, pricing: str) -> None:
        sign = notes_of(self.problem).sign
        names = notes_of(self.problem).goal, *self.problem.constraint_names
        per_step = ["per step"] * len(rates_of(self.problem, 0))
        header = [axis, *(x for name in names for x in (name, *per_step))]
        if self.horizon:
            header += [f"{name} in {self.horizon} steps" for name in names]
        rows = []
        for place, run in zip(self.places, self.runs, strict=True):
            totals = [sign * float(run.reward_value), *run.constraint_values]
            values = [x for total in totals for x in (total, *rates_of(self.problem, total))]
            values += self.plain_totals(run, sign) if self.horizon else []
            rows.append([place, *values, f"{float(run.gap):.1g}", Status(int(run.status)).name])
        say(f"What each policy achieves ({total_words(self.problem)}):")
        say()
        show_table([*header, "gap", "status"], rows)
        if notes_of(self.problem).logged is not None:
            say(ONLY_COUNTED)
        if axis != "alpha" and pricing:
            say(f"A limit may have been loosened. {pricing}")

    def plain_totals(self, run: Solution, sign: int) -> list[float]:
        """Of the goal and each constraint, undiscounted, over `horizon` steps."""
        problem, policy = self.problem, np.asarray(run.policy)
        arriving, visits, here = (
            problem.transition_matrix().T,
            0 * policy,
            np.asarray(problem.initial),
        )
        for _ in range(self.horizon or 0):
            flows = here[:, None] * policy
            visits, here = visits + flows, arriving @ flows.ravel()
        return [
            float((visits * signal).sum()) for signal in (sign * problem.reward, *problem.utilities)
        ]


def as_json(found: Runs) -> str:
    """One Solution, or a list of them. Infinity and NaN, which JSON lacks, are null."""

    def strict(values: Any) -> Any:
        values = np.asarray(values)
        if values.dtype.kind == "f":
            values = np.where(np.isfinite(values), values.astype(object), np.array(None))
        return values.tolist()

    def solution(run: Solution, place: float) -> dict[str, Any]:
        states, actions = map(strict, found.labels)
        labels = {
            "constraints": found.problem.constraint_names,
            "states": states,
            "actions": actions,
        }
        fields = {name: strict(getattr(run, name)) for name in choose_variables(None, False, False)}
        fields["status"] = Status(int(run.status)).name
        fields["is_optimal"] = bool(run.is_optimal)
        if isinstance(found.problem.action_names, Slots):
            pairs = np.indices(run.policy.shape[-2:])
            labels["action_names"] = found.actions_at(*pairs).reshape(pairs[0].shape).tolist()
        if found.axis:
            labels[found.axis] = place
        if found.horizon:
            reward, *others = strict(found.plain_totals(run, 1))
            totals = {"reward_value": reward, "constraint_values": others}
            fields["horizon"] = {"steps": found.horizon, **totals}
        if found.problem.criterion == "discounted":
            return {"format_version": 1, **labels, **fields}
        if isinstance(run, MixedSolution) and run.mixture:
            fields["mixture"] = {name: strict(x) for name, x in run.mixture._asdict().items()}
        criterion = {"criterion": found.problem.criterion}
        return {"format_version": JSON_FORMAT_VERSION, **criterion, **labels, **fields}

    solutions = list(map(solution, found.runs, found.places))
    return json.dumps(solutions if found.axis else solutions[0], allow_nan=False)


def policy_table(found: Runs, terminal: list[str]) -> pd.DataFrame:
    """A row for each action that a usable run takes. `occupancy` is the state's visits."""
    tables, states = [], found.labels[0]
    runs = [pair for pair in zip(found.runs, found.places, strict=True) if is_usable(pair[0])]
    draws = any(run.status == Status.NEEDS_MIXTURE for run, _ in runs)
    model = meaning_of(found.problem).on_host()
    for run, place in runs:
        for draw, (weight, policy) in enumerate(tables_of(run), 1):
            *step, state, action = taken = np.nonzero(policy)
            columns: dict[str, Any] = {found.axis: place} if found.axis else {}
            columns |= {"draw": draw, "weight": weight} if draws else {}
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
