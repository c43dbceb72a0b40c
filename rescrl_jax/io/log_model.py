"""A log of steps, and the model that counting it gives."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from rescrl_jax.io.building import ModelFile, Reading
from rescrl_jax.io.csv_model import COLUMNS, numbered_successors
from rescrl_jax.io.rows import Rows
from rescrl_jax.io.sheet import Sheet, sheet_of

_COLUMNS = {name: COLUMNS[name] for name in ("state", "action", "next_state")}


@dataclass(frozen=True)
class Log:
    sheet: Sheet
    rows: Rows  # one for each step, with its share of its pair's steps as its chance
    episode: np.ndarray | None  # (row,)
    is_first: np.ndarray  # (row,) whether it begins an episode. With no episodes, each does

    @classmethod
    def read(cls, source: Path | pd.DataFrame, reading: Reading) -> "Log":
        sheet = sheet_of(source, _COLUMNS, reading.decimal)
        if sheet.has("probability"):
            raise ValueError("it has a column of probabilities, so it is a model and not a log")
        (state, states), (action, actions) = sheet.numbered("state"), sheet.numbered("action")
        terminal = sheet.texts_of(reading.terminal)
        successor, states = numbered_successors(sheet, pd.Index(states), state, terminal)
        if (is_unseen := successor < 0).any():
            first = int(is_unseen.argmax())
            warnings.warn(
                f"{is_unseen.sum():,} steps lead to states from which none is logged, such as "
                f"{sheet.labels('next_state')[first]!r} ({sheet.unit} {sheet.line(first)}). They "
                "count as staying where they were. If nothing follows such a state, declare it "
                "with --terminal or terminal=.",
                stacklevel=4,
            )
        pair, successor = state * len(actions) + action, np.where(is_unseen, state, successor)
        labels = sheet.values(states, "state", "next_state"), sheet.values(actions, "action")
        group = pd.factorize(pair)[0]
        rows = Rows(pair, successor, 1 / np.bincount(group)[group], *labels)
        if not sheet.has("episode"):
            return cls(sheet, rows, None, np.ones(len(pair), bool))
        episode = pd.factorize(sheet.labels("episode"))[0]
        order = np.lexsort((sheet.numbers("step") if sheet.has("step") else 0 * episode, episode))
        firsts = order[np.diff(episode[order], prepend=-1) > 0]
        return cls(sheet, rows, episode, np.isin(np.arange(len(pair)), firsts))

    def starts(self, chosen: np.ndarray | bool = True) -> np.ndarray:
        """By state, how many of these rows begin there."""
        states, actions = self.rows.shape
        return np.bincount(self.rows.pair[self.is_first & chosen] // actions, minlength=states)

    def counts(self, chosen: np.ndarray | slice = slice(None)) -> np.ndarray:
        """By (state, action), how many of these rows it has."""
        shape = self.rows.shape
        return np.bincount(self.rows.pair[chosen], minlength=shape[0] * shape[1]).reshape(shape)

    def model(self) -> ModelFile:
        sheet, rows = self.sheet, self.rows.compacted()
        names = sheet.other_headers(*_COLUMNS, *_COLUMNS.values(), "episode", "step")
        arguments = rows.arguments(self.starts())
        return ModelFile(
            arguments,
            names,
            lambda name: rows.signal(sheet.numbers(name)),
            logged=replace(self, rows=rows).counts(),
        )
