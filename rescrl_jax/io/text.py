"""Reading, normalising and safely writing users' text."""

import contextlib
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rescrl_jax.files import atomically

if TYPE_CHECKING:
    import pandas as pd

_FORMULA = re.compile(r"\s*(?![+-]?\d+(\.\d*)?$)[=+\-@]|[\t\r]")
# Control characters but for tabs and line ends, and the marks that reorder the text after them.
_STEERING = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")


@contextlib.contextmanager
def naming(source: object) -> Iterator[None]:
    """Prefix any ValueError with the file's name."""
    try:
        yield
    except ValueError as error:
        if not isinstance(source, str | os.PathLike):
            raise
        raise ValueError(f"{os.fspath(source)}: {error}") from None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line} is not UTF-8 text. Save the file as UTF-8.") from None


def clean_label(label: object) -> str:
    return unicodedata.normalize("NFC", str(label)).strip()


def printable(text: object) -> str:
    """The text with control characters escaped, so that it cannot control a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def write_table(table: "pd.DataFrame", path: Path) -> None:
    """Write a CSV that neither a spreadsheet nor a terminal acts on.

    Text that looks like a formula gets a leading quote, and control characters are escaped.
    """

    def inert(cell: object) -> object:
        if isinstance(cell, str) and _FORMULA.match(cell):
            cell = f"'{cell}"
        text, count = _STEERING.subn(lambda found: printable(found[0]), str(cell))
        return text if count else cell

    texts = table.select_dtypes(exclude="number").columns
    table = table.assign(**{name: table[name].map(inert) for name in texts}).rename(columns=inert)
    with atomically(path) as scratch:
        table.to_csv(scratch, index=False)
