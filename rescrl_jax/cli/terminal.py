"""Printing. Users' text is never read as markup, and cannot hold control characters."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rescrl_jax.io.text import printable


def say(text: object = "") -> None:
    print(printable(text), flush=True)


def complain(kind: str, message: object) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr, flush=True)


def number(value: float) -> str:
    return f"{value:,.0f}" if 1e5 <= abs(value) < 1e12 else f"{value + 0.0:.5g}"


def show_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    def cell(value: object) -> Text:
        return Text(number(value) if isinstance(value, float) else printable(value))

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for position, name in enumerate(header):
        table.add_column(cell(name), justify="right" if position else "left")
    for row in rows:
        table.add_row(*map(cell, row))
    # A narrow terminal may wrap a line, but a number is never cut short.
    Console(width=10_000).print(table)
