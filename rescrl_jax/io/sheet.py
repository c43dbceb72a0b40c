"""A CSV as people save it, as columns of text that remember their lines."""

import csv
import functools
import io
import itertools
import math
import re
import unicodedata
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from rescrl_jax.io.numbers import decimal_mark, parse_number
from rescrl_jax.io.text import read_text
from rescrl_jax.model import checks

_DELIMITERS = ",;\t|"
_TITLE_LINES = 50


def column_key(name: str) -> str:
    """Headers match whatever their case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name)).casefold()


def clean_label(label: object) -> str:
    return unicodedata.normalize("NFC", str(label)).strip()


class Sheet:
    def __init__(self, path: Path, required: Mapping[str, str], decimal: str | None) -> None:
        """`required` maps each column that the header must have to another name for it."""
        if decimal not in (None, ".", ","):
            raise ValueError(f"decimal is {decimal!r}, but must be '.' or ','")
        aliases = {column_key(alias): column_key(name) for name, alias in required.items()}
        lines = read_text(path).split("\n", _TITLE_LINES)
        above, self._delimiter, self.headers = _find_header(lines[:_TITLE_LINES], required, aliases)
        self._keys = [aliases.get(key, key) for key in map(column_key, self.headers)]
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
        self._first_line, self._raw = above + 1, cells
        columns = [_factorize(cells[number]) for number in cells]
        filled = [(labels != "")[codes] for codes, labels in columns]
        self._rows = np.flatnonzero(np.any(filled, axis=0))
        self._columns = [(codes[self._rows], labels) for codes, labels in columns]
        if not len(self._rows):
            raise ValueError("there are no rows below the header")
        if (spilled := filled[-1][self._rows]).any():
            line = self.line(spilled.argmax())
            raise ValueError(f"line {line} has more cells than the header. Check its delimiters.")

    def line(self, row: int) -> int:
        before = self._raw.iloc[: self._rows[row]]
        breaks = sum("".join(before[number]).count("\n") for number in before)
        return int(self._first_line + self._rows[row] + breaks)

    def error(self, row: int, name: str, problem: str) -> ValueError:
        header = self.headers[self._position(name)]
        return ValueError(f"line {self.line(row)}, column {header!r}: {problem}")

    def labels(self, name: str) -> np.ndarray:
        codes, labels = self._columns[self._position(name)]
        if (empty := (labels == "")[codes]).any():
            raise self.error(int(empty.argmax()), name, "the cell is empty")
        return labels[codes]

    def warn_of_look_alikes(self, name: str) -> None:
        """A slip in typing a label makes a new one, which takes that row from the one meant."""
        codes, labels = self._columns[self._position(name)]
        seen: dict[str, int] = {}
        for code, label in enumerate(labels):
            key = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            if key and labels[first := seen.setdefault(key, code)] != label:
                lines = [self.line(int((codes == own).argmax())) for own in (first, code)]
                warnings.warn(
                    f"{labels[first]!r} (line {lines[0]}) and {label!r} (line {lines[1]}) are read "
                    f"as two {name}s. If they are one, spell them alike.",
                    stacklevel=2,
                )
                return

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
                f"{unclear!r} could have thousands or decimals, and no other number shows which. "
                "Give the decimal mark, with --decimal or decimal=.",
            )
        values = np.array([parse_number(text, mark or ".") if text else empty for text in texts])[
            codes
        ]
        if not np.isfinite(values).all():
            row = int(np.isfinite(values).argmin())
            text = texts[codes[row]]
            hint = f" (the file's decimal mark is {mark!r})" * bool(re.search(r"\d[.,]\d", text))
            if name != "probability" and re.fullmatch(r"[-+−]?(inf|infinity|∞)", text.lower()):
                hint = ". To rule an action out in a state, leave out its rows."
            problem = (
                f"{text!r} is not a finite number{hint}" if text else "empty. Write 0 for none."
            )
            raise self.error(row, name, problem)
        return values

    def _position(self, name: str) -> int:
        key = column_key(name)
        if key not in self._keys or not key:
            raise checks.unknown("column", name, filter(None, self.headers))
        if self._keys.count(key) > 1:
            raise ValueError(f"line {self._first_line} has the column {name!r} more than once")
        return self._keys.index(key)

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


def _factorize(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Each distinct text once, so that cleaning and parsing cost little."""
    codes, texts = pd.factorize(column.fillna(""))
    return codes, np.array([clean_label(text) for text in texts], object)


def _find_header(
    lines: list[str], required: Mapping[str, str], aliases: Mapping[str, str]
) -> tuple[int, str, list[str]]:
    def attempt(number: int, delimiter: str) -> tuple[list[str], int, str, list[str]]:
        line = lines[number][: csv.field_size_limit()].replace("\0", "")
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        keys = {aliases.get(key, key) for key in map(column_key, cells)}
        missing = [name for name in required if column_key(name) not in keys]
        return missing, number, delimiter, [clean_label(cell) for cell in cells]

    attempts = itertools.starmap(attempt, itertools.product(range(len(lines)), _DELIMITERS))
    missing, number, delimiter, headers = min(attempts, key=lambda found: len(found[0]))
    if len(missing) == len(required):
        raise ValueError(
            f"no header with the columns {', '.join(required)} is in the first {_TITLE_LINES} lines"
        )
    if missing:
        raise ValueError(f"line {number + 1}: the header has no column {missing[0]!r}: {headers}")
    return number, delimiter, headers
