"""Reading a model from a CSV or a DataFrame with a row for each transition."""

import difflib
import functools
import itertools
from pathlib import Path

import numpy as np
import pandas as pd

from rescrl_jax.io.building import ModelFile, Reading
from rescrl_jax.io.csv_steps import STEP_IS_TIME, Layers, is_signal, read_steps
from rescrl_jax.io.look_alikes import likeness, plainly_intended
from rescrl_jax.io.rows import Rows
from rescrl_jax.io.sheet import Sheet, sheet_of
from rescrl_jax.model import checks
from rescrl_jax.model.memory import require_horizon_fits
from rescrl_jax.parsing import column_key

# Each required column, and CRAAM's name for it.
COLUMNS = {
    "state": "idstatefrom",
    "action": "idaction",
    "next_state": "idstateto",
    "probability": "probability",
}
_NAMES = {name: (name, other) for name, other in COLUMNS.items()}
# Columns that say which of several models a row belongs to. The first is CRAAM's.
_MODEL_COLUMNS = ("idoutcome", "outcome", "idmodel", "model", "scenario")
_TERMINAL_WITH_A_ROW = (
    "is declared terminal, so it has no actions or rewards, but it has this row. Put its signals "
    "on the rows that lead to it and delete its own, or do not declare it terminal."
)


def read_csv_model(source: Path | pd.DataFrame, reading: Reading) -> ModelFile:
    """States and actions are numbered in the order of their first rows, terminal states last."""
    sheet = sheet_of(source, _NAMES, reading.decimal)
    horizon = reading.horizon
    terminal = _terminal(sheet, reading.terminal)
    state, states = sheet.numbered("state", functools.partial(_intended_states, sheet, horizon))
    action, actions = sheet.numbered("action", functools.partial(_intended_actions, sheet, horizon))
    num_live = len(states)  # those that have rows
    successor, states = _numbered_successors(sheet, pd.Index(states), state, terminal)
    _require_rows(sheet, states, state, successor)
    flat_pair = state * len(actions) + action

    chance = checks.without_negative_dust(sheet.numbers("probability"))
    if (chance < 0).any():
        row = int((chance < 0).argmax())
        raise sheet.error(row, "probability", f"{chance[row]:g} is negative")
    require_horizon_fits(horizon, len(states))
    pair, distinct = pd.factorize(flat_pair)
    sums = np.bincount(pair, chance)[pair]
    # If each pair sums to 1 over all its rows, `step` may be a signal and not the time.
    sums_to_one = bool((abs(sums - 1) <= checks.ROUNDING).all())
    has_steps = bool(horizon) and sheet.has("step") and not (sums_to_one and is_signal(sheet))
    steps = read_steps(sheet, horizon) if horizon and has_steps else None
    group = pair if steps is None else pd.factorize(steps * len(distinct) + pair)[0]
    sums = np.bincount(group, chance)[group]
    if (wrong := abs(sums - 1) > checks.ROUNDING).any():
        row = int(wrong.argmax())
        place = f"state {states[state[row]]!r}, action {actions[action[row]]!r}"
        raise _bad_sum(sheet, np.flatnonzero(group == group[row]), place, sums[row])
    chance = chance / checks.renormaliser(sums)
    layers = Layers(steps, pair, horizon)
    if steps is not None:
        entered = np.where(chance > 0, successor, num_live)
        _require_rows_at_next_step(sheet, layers, state, entered, states[:num_live])

    state_labels = sheet.values(states, "state", "next_state")
    action_labels = sheet.values(actions, "action")
    rows = Rows(flat_pair, successor, chance, state_labels, action_labels, layers.table).compacted()
    require_horizon_fits(horizon, rows.shape[0] * rows.shape[1])
    starts = np.bincount(state[layers.rows(0)], minlength=len(states)) > 0
    reserved = [*COLUMNS] if steps is None else [*COLUMNS, "step"]
    names = sheet.other_headers(*reserved)

    def signal(name: str) -> object:
        if sums_to_one and has_steps and column_key(name) == "step":
            raise ValueError(f"the column 'step' cannot be a signal. {STEP_IS_TIME}")
        return rows.signal(sheet.numbers(name))

    absent = states[:num_live][~starts[:num_live]].tolist()
    return ModelFile(rows.arguments(starts), names, signal, absent=absent)


def _terminal(sheet: Sheet, given: object) -> list[str]:
    """The terminal states, from labels, a predicate, or True for every state with no rows."""
    if not (isinstance(given, bool) or callable(given)):
        return sheet.texts_of(given)
    entered = pd.Index(pd.unique(sheet.labels("next_state")))
    if not callable(given):
        return list(entered.difference(sheet.labels("state"), sort=False)) if given else []
    return list(itertools.compress(entered, map(given, sheet.values(entered, "next_state"))))


def _intended_states(sheet: Sheet, horizon: int | None, rows: pd.DataFrame) -> pd.Series:
    """A state's spelling is confirmed by a row that leads to it, except a certain self-loop."""
    state, successor = sheet.labels("state"), sheet.labels("next_state")
    entered = successor[(successor != state) | (sheet.numbers("probability") < 1)]
    rows = _with_places(sheet, horizon, rows, "action")
    return plainly_intended(rows.assign(is_vouched_for=pd.Series(state).isin(entered)))


def _intended_actions(sheet: Sheet, horizon: int | None, rows: pd.DataFrame) -> pd.Series:
    """An action's spelling is confirmed if it is available in several states."""
    states = pd.Series(sheet.labels("state")).groupby(sheet.labels("action")).transform("nunique")
    rows = _with_places(sheet, horizon, rows, "state")
    return plainly_intended(rows.assign(is_vouched_for=states > 1))


def _with_places(sheet: Sheet, horizon: int | None, rows: pd.DataFrame, other: str) -> pd.DataFrame:
    """A label's place is the `other` half of its pair, at the row's step."""
    place = sheet.labels(other)
    if horizon and sheet.has("step"):
        place = place + "\n" + sheet.texts("step")
    return rows.assign(place=pd.Series(place), chance=pd.Series(sheet.numbers("probability")))


def _bad_sum(sheet: Sheet, rows: np.ndarray, place: str, total: float) -> ValueError:
    _refuse_several_models(sheet, rows, total)
    lines = ", ".join(str(sheet.line(row)) for row in rows[:8])
    if len(rows) > 8:
        lines += ", …"
    problem = (
        f"{place} sums to {total:.9g} ({sheet.unit}s {lines}), but must sum to 1 "
        f"(within {checks.ROUNDING:.0e})"
    )
    if sheet.has("step") and len(set(sheet.texts("step")[rows])) > 1:
        problem += (
            ". If 'step' is the time, give the number of steps with --finite-horizon or horizon="
        )
    return sheet.error(rows[0], "probability", problem)


def _require_rows_at_next_step(
    sheet: Sheet, layers: Layers, state: np.ndarray, successor: np.ndarray, live: pd.Index
) -> None:
    """A state that is entered needs rows for the next step, or it would act as terminal."""
    if not len(layers.rows(0)):
        raise ValueError(f"no row applies at step 0. Steps count from 0. {STEP_IS_TIME}")
    for step in range(1, len(layers)):
        before = layers.rows(step - 1)
        before = before[successor[before] < len(live)]
        lost = before[~np.isin(successor[before], state[layers.rows(step)])]
        if len(lost):
            problem = f"the state {live[successor[lost[0]]]!r} has no rows for step {step}"
            problem += f", but this row leads there. {STEP_IS_TIME}"
            raise sheet.error(lost[0], "next_state", problem)


def _refuse_several_models(sheet: Sheet, rows: np.ndarray, total: float) -> None:
    """Name the column, if the rows of one state and action sum to 1 for each of its values."""
    for header in sheet.headers:
        if column_key(header) not in _MODEL_COLUMNS:
            continue
        models = sheet.texts(header)[rows]
        count = len(set(models))
        if count > 1 and abs(total - count) < 0.5:
            raise sheet.error(
                rows[(models != models[0]).argmax()],
                header,
                f"the file holds several models: this state and action has {count}, one for each "
                f"value of {header!r}. Keep the rows of one, or weight the probabilities so that "
                "all of them together sum to 1.",
            )


def _numbered_successors(
    sheet: Sheet, states: pd.Index, state: np.ndarray, terminal: list[str]
) -> tuple[np.ndarray, pd.Index]:
    """A successor with no rows that is not terminal gets −1. Terminal states are appended."""
    targets = sheet.labels("next_state")
    terminal = list(dict.fromkeys(terminal))
    entered = set(pd.unique(targets))
    for name in terminal:
        if name in states:
            row = int((state == states.get_loc(name)).argmax())
            raise sheet.error(row, "state", f"{name!r} {_TERMINAL_WITH_A_ROW}")
        if name not in entered:
            raise checks.unknown("terminal state", name, pd.Index(targets).difference(states))
    states = states.append(pd.Index(terminal, dtype=states.dtype))
    return states.get_indexer(targets), states


def _require_rows(sheet: Sheet, states: pd.Index, state: np.ndarray, successor: np.ndarray) -> None:
    if (successor >= 0).all():
        return
    row = int(successor.argmin())
    target = sheet.labels("next_state")[row]
    problem = f"the state {target!r} has no rows of its own. "
    close = [label for label in states if likeness(label) == likeness(target)]
    if close := close or difflib.get_close_matches(target, states[:10_000], n=1):
        meant = states.get_loc(close[0])
        is_named = state == meant if meant in state else successor == meant
        problem += (
            f"Did you mean {close[0]!r} ({sheet.unit} {sheet.line(int(is_named.argmax()))})? "
        )
    problem += "If it is terminal, declare it with --terminal or terminal=."
    raise sheet.error(row, "next_state", problem)
