"""A CSV or a DataFrame as text columns that keep their line numbers, for error messages."""

import copy
import datetime
import functools
import io
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rescrl_jax.io.building import label_texts
from rescrl_jax.io.headers import Naming, find_header
from rescrl_jax.io.look_alikes import families_of
from rescrl_jax.io.text import clean_label, read_text
from rescrl_jax.model import checks
from rescrl_jax.model.labels import Values, several
from rescrl_jax.model.memory import require_memory
from rescrl_jax.parsing import column_key, decimal_mark, parse_number

_TITLE_LINES = 50
_MEMORY_PER_BYTE = 25
_FLAGS = {"true": 1.0, "false": 0.0}

# From rows with a `label` and its `family` of look-alikes, whether each label is meant as typed.
SpellingTest = Callable[[pd.DataFrame], pd.Series]


def _is_on_several_rows(rows: pd.DataFrame) -> pd.Series:
    return rows.groupby("label").size() > 1


def sheet_of(
    source: Path | pd.DataFrame,
    names: Mapping[str, Sequence[str]],
    decimal: str | None,
    *,
    required: Sequence[str] | None = None,
    advice: str = "",
) -> "Sheet":
    """See `Naming`. By default every one of those columns is required."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal is {decimal!r}, but must be '.' or ','")
    naming = Naming(names, list(names) if required is None else required, advice)
    return (_Frame if isinstance(source, pd.DataFrame) else Sheet)(source, naming, decimal)


class Sheet:
    unit = "line"

    def __init__(self, path: Path, naming: Naming, decimal: str | None) -> None:
        require_memory(_MEMORY_PER_BYTE * path.stat().st_size, "reading it", "Use an .npz")
        lines = read_text(path).split("\n", _TITLE_LINES)
        above, self._delimiter, self.headers = find_header(lines[:_TITLE_LINES], naming)
        self._keys = naming.keys_of(self.headers)
        self._decimal = decimal
        # One spare column takes a trailing delimiter. Blank lines stand in for the title's.
        lines[: above + 1] = [""] * above + [self._delimiter * len(self.headers)]
        try:
            cells = pd.read_csv(
                io.StringIO("\n".join(lines)),
                sep=self._delimiter,
                header=None,
                skiprows=above,
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        except pd.errors.ParserError as error:
            found = re.search(r"fields in line (\d+)", str(error))
            cause = f"line {found[1]} has more cells than the header" if found else str(error)
            raise ValueError(f"{cause.strip()}. Check its quotes and delimiters.") from None
        self._raw = cells
        self._first_line = above + 1
        self._header = f"line {above + 1}"
        columns = [_factorize(cells[number]) for number in cells]
        filled = [(labels != "")[codes] for codes, labels in columns]
        self._rows = np.flatnonzero(np.any(filled, axis=0))
        self._columns = [(codes[self._rows], labels) for codes, labels in columns]
        if not len(self._rows):
            raise ValueError("there are no rows below the header")
        if (spilled := filled[-1][self._rows]).any():
            line = self.line(spilled.argmax())
            raise ValueError(f"line {line} has more cells than the header. Check its delimiters.")

    def __len__(self) -> int:
        return len(self._rows)

    def only(self, is_kept: np.ndarray) -> "Sheet":
        """A subset of the rows, which keep their line numbers."""
        if is_kept.all():
            return self
        part = copy.copy(self)
        part._rows = self._rows[is_kept]
        part._columns = [(codes[is_kept], labels) for codes, labels in self._columns]
        return part

    def line(self, row: int) -> object:
        """Where the user finds this row. A quoted cell above it may span several lines."""
        before = self._raw.iloc[: self._rows[row]]
        breaks = sum("".join(before[number]).count("\n") for number in before)
        return int(self._first_line + self._rows[row] + breaks)

    def error(self, row: int, name: str, problem: str) -> ValueError:
        header = self.headers[self._position(name)]
        return ValueError(f"{self.unit} {self.line(row)}, column {header!r}: {problem}")

    def labels(self, name: str) -> np.ndarray:
        codes, labels = self._columns[self._position(name)]
        if (empty := (labels == "")[codes]).any():
            raise self.error(int(empty.argmax()), name, "the cell is empty")
        return labels[codes]

    def texts_of(self, given: object) -> list[str]:
        """The user's labels, as `labels` gives them."""
        return label_texts(given)

    def values(self, labels: Iterable[str], *names: str) -> Any:
        """What these labels of these columns stand for."""
        return list(labels)

    def has(self, name: str) -> bool:
        return column_key(name) in self._keys

    def other_headers(self, *names: str) -> list[str]:
        known = set(map(column_key, names))
        named = zip(self.headers, self._keys, strict=True)
        return [header for header, key in named if header and key not in known]

    def numbered(
        self, name: str, is_intended: SpellingTest = _is_on_several_rows
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's number, and the labels in the order of their first rows.

        A typo in a label creates a new one, which takes that row from the intended label. So a
        label that resembles another is rejected, unless it `is_intended`.
        """
        codes, labels = pd.factorize(self.labels(name))
        families = families_of(labels)
        has_look_alike = np.bincount(families)[families] > 1
        if not has_look_alike.any():
            return codes, labels
        rows = pd.DataFrame({"label": codes, "family": families[codes]})[has_look_alike[codes]]
        verdicts = is_intended(rows)
        if verdicts.all():
            return codes, labels
        slip = rows["label"].value_counts()[verdicts.index[~verdicts]].idxmin()
        others = rows[(rows["family"] == families[slip]) & (rows["label"] != slip)]
        row = int((codes == slip).argmax())
        other = int(others.index[0])
        raise self.error(
            row,
            name,
            f"{labels[slip]!r} looks like a typo for {labels[codes[other]]!r} ({self.unit} "
            f"{self.line(other)}). Spell them alike, or if they are two {name}s, rename one.",
        )

    def texts(self, name: str) -> np.ndarray:
        """Like `labels`, but a cell may be empty."""
        codes, texts = self._columns[self._position(name)]
        return texts[codes]

    def numbers(self, name: str, empty: float = np.nan) -> np.ndarray:
        """An empty cell is an error, unless it is given a value."""
        codes, texts = self._columns[self._position(name)]
        mark = self._mark
        if mark is None and (unclear := decimal_mark(texts)[1]):
            raise self.error(
                int((texts == unclear)[codes].argmax()),
                name,
                f"{unclear!r} may have a thousands or a decimal mark; no other number shows which. "
                "Give the decimal mark, with --decimal or decimal=.",
            )
        known = _FLAGS | {"": empty}
        parsed = [
            known[text.lower()] if text.lower() in known else parse_number(text, mark or ".")
            for text in texts
        ]
        values = np.array(parsed)[codes]
        if not np.isfinite(values).all():
            row = int(np.isfinite(values).argmin())
            text = texts[codes[row]]
            hint = ""
            if re.search(r"\d[.,]\d", text):
                hint = f" (the file's decimal mark is {mark!r})"
            if name != "probability" and re.fullmatch(r"[-+−]?(inf|infinity|∞)", text.lower()):
                hint = ". To forbid an action in a state, leave out its rows."
            problem = (
                f"{text!r} is not a finite number{hint}" if text else "empty. Write 0 for none."
            )
            raise self.error(row, name, problem)
        return values

    def _position(self, name: str) -> int:
        """By our name for the column, or else by its own header."""
        key = column_key(name)
        keys = self._keys if key in self._keys else list(map(column_key, self.headers))
        if key not in keys or not key:
            raise checks.unknown("column", name, filter(None, self.headers))
        if keys.count(key) > 1:
            raise ValueError(f"{self._header} has the column {name!r} more than once")
        return keys.index(key)

    @functools.cached_property
    def _mark(self) -> str | None:
        """The decimal mark, from the probabilities if they show it, or else the other numbers."""
        if self._decimal:
            return self._decimal
        labelled = ("state", "action", "nextstate")
        order = sorted(range(len(self._keys)), key=lambda i: self._keys[i] != "probability")
        texts = (self._columns[i][1] for i in order if self._keys[i] not in labelled)
        numeric = (
            text
            for text in itertools.chain.from_iterable(texts)
            if any(math.isfinite(parse_number(text, mark)) for mark in ".,")
        )
        mark, unclear = decimal_mark(numeric)
        # Only where semicolons separate the cells is 1.200 likely to mean twelve hundred.
        if mark is None and self._delimiter != ";" and "," not in (unclear or ","):
            return "."
        return mark


class _Frame(Sheet):
    """Its cells are checked as their text would be, but labels keep their values."""

    unit = "row"

    def __init__(self, frame: pd.DataFrame, naming: Naming, decimal: str | None) -> None:
        self._index = frame.index
        levels = [name for name in frame.index.names if name is not None]
        self._frame = frame.reset_index([name for name in levels if name not in frame.columns])
        self.headers = list(map(clean_label, self._frame.columns))
        self._keys = naming.keys_of(self.headers)
        self._decimal = decimal
        self._delimiter = ","
        self._header = "the frame"
        if missing := naming.missing(self.headers):
            raise ValueError(
                f"{checks.unknown('column', missing[0], self.headers)}.{naming.advice}"
            )
        if not len(frame):
            raise ValueError("the frame has no rows")
        self._columns = _Columns(self._frame)  # type: ignore[assignment]

    def __len__(self) -> int:
        return len(self._frame)

    def only(self, is_kept: np.ndarray) -> Sheet:
        if is_kept.all():
            return self
        part = copy.copy(self)
        part._frame, part._index = self._frame[is_kept], self._index[is_kept]
        part._columns = _Columns(part._frame)  # type: ignore[assignment]
        return part

    def line(self, row: int) -> object:
        return self._index[row]

    def texts_of(self, given: object) -> list[str]:
        return [_text(label) for label in several(given)]

    def values(self, labels: Iterable[str], *names: str) -> Any:
        columns = (self._frame.iloc[:, self._position(name)] for name in reversed(names))
        known = {
            _text(value): value for column in columns for value in column.drop_duplicates().tolist()
        }
        return Values(known[text] if not isinstance(known[text], str) else text for text in labels)

    def numbers(self, name: str, empty: float = np.nan) -> np.ndarray:
        column = self._frame.iloc[:, self._position(name)]
        if column.dtype.kind not in "biuf":
            return super().numbers(name, empty)
        values = column.to_numpy(float, na_value=empty)
        if not np.isfinite(values).all():
            row = int(np.isfinite(values).argmin())
            raise self.error(row, name, f"{values[row]} is not a finite number")
        return values


class _Columns(dict):
    """A frame's columns as `_factorize` gives them, each made when it is first wanted."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame = frame

    def __missing__(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        column = self._frame.iloc[:, position]
        # The values come from pandas, since NumPy would turn dates and durations into integers.
        values = column.dropna().drop_duplicates()
        codes = pd.factorize(column.to_numpy())[0]
        texts = list(map(_text, values.tolist()))
        if (codes < 0).any():  # a missing value has the code −1, which indexes the last text
            texts.append("")
        return self.setdefault(position, (codes, np.array(texts, object)))


def _text(value: object) -> str:
    """A column of whole numbers becomes floats as soon as it has a gap, so 3.0 is 3."""
    if isinstance(value, np.datetime64):
        return str(pd.Timestamp(value))
    if isinstance(value, np.timedelta64 | datetime.timedelta):
        return str(pd.Timedelta(value))
    if isinstance(value, tuple):
        return f"({', '.join(map(_text, value))})"
    return clean_label(int(value) if isinstance(value, float) and value.is_integer() else value)


def _factorize(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Each distinct text once, so that cleaning and parsing cost little."""
    codes, texts = pd.factorize(column.fillna(""))
    return codes, np.array([clean_label(text) for text in texts], object)
