"""Users' text on its way in and out."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from rescrl_jax.files import atomically

_FORMULA = re.compile(r"\s*(?![+-]?\d+(\.\d*)?$)[=+\-@]|[\t\r]")


@contextlib.contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Put the file's name before any complaint."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line} is not UTF-8 text. Save the file as UTF-8.") from None


def printable(text: object) -> str:
    """The text with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write a CSV in which a spreadsheet finds no formula: such text gets a leading quote."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    texts = table.select_dtypes(exclude="number").columns
    table = table.assign(**{name: table[name].map(inert) for name in texts}).rename(columns=inert)
    with atomically(path) as scratch:
        table.to_csv(scratch, index=False)
