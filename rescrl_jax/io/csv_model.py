"""A model as a CSV with a row for each transition."""

import difflib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

from rescrl_jax.io.model_file import ModelFile
from rescrl_jax.io.sheet import Sheet, column_key
from rescrl_jax.model import checks
from rescrl_jax.model.memory import require_memory, require_problem_fits

# Each required column, and CRAAM's name for it.
_COLUMNS = {
    "state": "idstatefrom",
    "action": "idaction",
    "next_state": "idstateto",
    "probability": "probability",
}
# Columns that say which of several models a row belongs to. The first is CRAAM's.
_MODEL_COLUMNS = ("idoutcome", "outcome", "idmodel", "model", "scenario")
_MEMORY_PER_BYTE = 25


def read_csv_model(path: Path, terminal: Sequence[str], decimal: str | None) -> ModelFile:
    """States and actions are numbered in the order of their first rows, terminal states last."""
    require_memory(_MEMORY_PER_BYTE * path.stat().st_size, "reading it", "Use an .npz")
    sheet = Sheet(path, _COLUMNS, decimal)
    state, states = pd.factorize(sheet.labels("state"))
    action, actions = pd.factorize(sheet.labels("action"))
    live = len(states)
    successor, states = _successors(sheet, pd.Index(states), state, list(dict.fromkeys(terminal)))
    require_problem_fits(len(states), len(actions), len(state), 0)
    shape, pair = (len(states), len(actions)), state * len(actions) + action

    chance = checks.without_negative_dust(sheet.numbers("probability"))
    if (chance < 0).any():
        row = int((chance < 0).argmax())
        raise sheet.error(row, "probability", f"{chance[row]:g} is negative")
    sums = np.bincount(pair, chance, shape[0] * shape[1])
    if (wrong := abs(sums[pair] - 1) > checks.ROUNDING).any():
        row = int(wrong.argmax())
        rows = np.flatnonzero(pair == pair[row])
        _refuse_several_models(sheet, rows, sums[pair[row]])
        lines = ", ".join(str(sheet.line(r)) for r in rows[:8]) + ", …" * (len(rows) > 8)
        raise sheet.error(
            row,
            "probability",
            f"state {states[state[row]]!r}, action {actions[action[row]]!r} sums to "
            f"{sums[pair[row]]:.9g} (lines {lines}), but must sum to 1 "
            f"(within {checks.ROUNDING:.0e})",
        )
    chance = chance / checks.renormaliser(sums)[pair]

    # A terminal state rests where it is, under the first action, and earns nothing.
    resting = np.arange(live, len(states))
    where = np.append(pair, resting * len(actions)), np.append(successor, resting)
    weights = np.append(chance, np.ones(len(resting)))
    mask = np.bincount(where[0], minlength=len(sums)).reshape(shape) > 0
    arguments = {
        "transitions": scipy.sparse.coo_array((weights, where), shape=(len(sums), len(states))),
        "initial": (np.arange(len(states)) < live) / live,
        "action_mask": mask,
        "state_names": list(states),
        "action_names": list(actions),
    }
    structural = {column_key(name) for names in _COLUMNS.items() for name in names}
    return ModelFile(
        arguments,
        [header for header in sheet.headers if header and column_key(header) not in structural],
        lambda name: np.bincount(pair, chance * sheet.numbers(name), len(sums)).reshape(shape),
    )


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


def _successors(
    sheet: Sheet, states: pd.Index, state: np.ndarray, terminal: list[str]
) -> tuple[np.ndarray, pd.Index]:
    targets = sheet.labels("next_state")
    for name in terminal:
        if name in states:
            row = int((state == states.get_loc(name)).argmax())
            raise sheet.error(row, "state", f"{name!r} is declared terminal, but has this row")
        if name not in targets:
            raise checks.unknown("terminal state", name, pd.Index(targets).difference(states))
    states = states.append(pd.Index(terminal, dtype=states.dtype))
    successor = states.get_indexer(targets)
    if (successor < 0).any():
        row = int(successor.argmin())
        close = difflib.get_close_matches(targets[row], states[:10_000], n=1)
        raise sheet.error(
            row,
            "next_state",
            f"the state {targets[row]!r} has no rows of its own. "
            + (f"Did you mean {close[0]!r}? " if close else "")
            + "If nothing happens after it, declare it with --terminal or terminal=.",
        )
    return successor, states
