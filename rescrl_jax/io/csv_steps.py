"""A CSV's `step` column: which rows apply at each step of a finite horizon."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.sparse

from rescrl_jax.io.sheet import Sheet
from rescrl_jax.model.outcomes import Listed
from rescrl_jax.model.steps import ByStep

EVERY_STEP = -1
STEP_IS_TIME = (
    "With a horizon, 'step' says when a row applies: if it means something else, rename it."
)


def is_signal(sheet: Sheet) -> bool:
    """For a file that is a complete model without `step`, whether that column cannot be time.

    Time is in whole numbers that begin at 0, or that rise evenly as years do.
    """
    texts = set(sheet.texts("step"))
    if "" in texts or len(texts) == 1:
        return "" not in texts
    values = np.unique(sheet.numbers("step"))
    if len(values) == 1 or values[0] < 0 or (values != np.round(values)).any():
        return True
    gaps = np.diff(values)
    rises_evenly = (gaps == gaps[0]).all() and (gaps[0] == 1 or len(gaps) > 1)
    return not (values[0] == 0 or rises_evenly)


def read_steps(sheet: Sheet, horizon: int) -> np.ndarray:
    """Each row's step."""
    texts = sheet.texts("step")
    steps = sheet.numbers("step", empty=EVERY_STEP)
    wrong = (texts != "") & ((steps != np.round(steps)) | (steps < 0) | (steps >= horizon))
    if wrong.any():
        row = int(wrong.argmax())
        raise sheet.error(
            row,
            "step",
            f"{texts[row]!r} is not a step in a horizon of {horizon}. Steps count from 0 to "
            f"{horizon - 1}, and an empty cell means every step. {STEP_IS_TIME}",
        )
    return steps.astype(int)


class Layers:
    """The rows that apply at each step. A pair's rows for one step replace its rows for all."""

    def __init__(self, steps: np.ndarray | None, pair: np.ndarray, horizon: int | None) -> None:
        self._distinct = [np.arange(len(pair))]  # the different sets of rows
        self._which = np.zeros(1, int)  # by step, an index of those
        if steps is None:
            return
        common = np.flatnonzero(steps == EVERY_STEP)
        order = np.argsort(steps, kind="stable")
        starts = np.searchsorted(steps[order], np.arange((horizon or 0) + 1))
        has_rows = np.diff(starts) > 0
        self._distinct = []
        for step in np.flatnonzero(has_rows):
            specific = order[starts[step] : starts[step + 1]]
            inherited = common[~np.isin(pair[common], pair[specific])]
            self._distinct.append(np.append(specific, inherited))
        self._which = np.where(has_rows, np.cumsum(has_rows) - 1, len(self._distinct))
        if not has_rows.all():
            self._distinct.append(common)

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


def _contents(table: scipy.sparse.csr_array | np.ndarray | Listed) -> bytes:
    if isinstance(table, scipy.sparse.csr_array):
        parts = [table.data, table.indices, table.indptr]
    else:
        parts = jax.tree.leaves(table)
    return b"".join(part.tobytes() for part in parts)
