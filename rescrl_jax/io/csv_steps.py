"""A CSV's `step` column: which rows apply at each step of a finite horizon."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.sparse

from rescrl_jax.io.sheet import Sheet
from rescrl_jax.model.steps import ByStep

EVERY_STEP = -1


def is_staged(sheet: Sheet, state: np.ndarray, successor: np.ndarray) -> bool:
    """Whether each state has one step, and leads to those of the next, as in a decision tree."""
    try:
        steps = sheet.numbers("step")
    except ValueError:  # there is no such column, or it holds something else
        return False
    if (steps != np.round(steps)).any():
        return False
    stage = np.full(max(state.max(), successor.max()) + 1, -1.0)
    stage[state] = steps
    follows = (stage[successor] == steps + 1) | (stage[successor] < 0) | (steps == steps.max())
    return bool(steps.min() == 0 < steps.max() and (follows & (stage[state] == steps)).all())


def read_steps(sheet: Sheet, horizon: int | None, is_one_model: bool) -> np.ndarray | None:
    """Each row's step, or None if the file is the same at all.

    A file that is a whole model without the column has it as a signal, unless it `is_staged`.
    """
    if horizon is None or not sheet.has("step"):
        return None
    texts = sheet.texts("step")
    if is_one_model and (texts != "").all():
        if len(set(texts)) > 1:
            warnings.warn(
                "each state and action sums to 1 over the whole file, so the column 'step' is read "
                "as a signal, and every row applies at every step",
                stacklevel=2,
            )
        return None
    steps = sheet.numbers("step", empty=EVERY_STEP)
    wrong = (texts != "") & ((steps != np.round(steps)) | (steps < 0) | (steps >= horizon))
    if wrong.any():
        row = int(wrong.argmax())
        raise sheet.error(
            row,
            "step",
            f"{texts[row]!r} is no step of a horizon of {horizon}. Steps count from 0 to "
            f"{horizon - 1}, and an empty cell means every step.",
        )
    return steps.astype(int)


class Layers:
    """The rows that apply at each step. A pair's rows for one step replace its rows for all."""

    def __init__(self, steps: np.ndarray | None, pair: np.ndarray, horizon: int | None) -> None:
        self._distinct, self._which = [np.arange(len(pair))], np.zeros(1, int)
        if steps is None:
            return
        order, common = np.argsort(steps, kind="stable"), np.flatnonzero(steps == EVERY_STEP)
        starts = np.searchsorted(steps[order], np.arange((horizon or 0) + 1))
        named = np.diff(starts) > 0
        own = (order[starts[step] : starts[step + 1]] for step in np.flatnonzero(named))
        self._distinct = [np.append(x, common[~np.isin(pair[common], pair[x])]) for x in own]
        self._which = np.where(named, np.cumsum(named) - 1, len(self._distinct))
        self._distinct += [common] * (not named.all())

    def __len__(self) -> int:
        return len(self._which)

    def rows(self, step: int) -> np.ndarray:
        return self._distinct[self._which[step]]

    def table(self, make: Callable[[np.ndarray], Any]) -> Any:
        """`make(rows)` for each step, or once if all are equal. Equal ones are one object."""
        seen: dict[bytes, Any] = {}
        tables = [make(rows) for rows in self._distinct]
        if len(tables) > 1:
            tables = [seen.setdefault(_contents(table), table) for table in tables]
        return ByStep([tables[i] for i in self._which]) if len(seen) > 1 else tables[0]


def _contents(table: Any) -> bytes:
    is_sparse = scipy.sparse.issparse(table)
    parts = [table.data, table.indices, table.indptr] if is_sparse else jax.tree.leaves(table)
    return b"".join(part.tobytes() for part in parts)
