"""Numbers and tables as text. Users' text is never read as markup."""

import io
from collections.abc import Iterable, Sequence

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rescrl_jax.io.text import printable


def number(value: float) -> str:
    return f"{value:,.0f}" if 1e5 <= abs(value) < 1e12 else f"{value + 0.0:.5g}"


def table_html(table: pd.DataFrame, max_rows: int | None = None) -> str:
    table = table.rename(columns=printable)
    formatters = dict.fromkeys(table.select_dtypes(exclude="number").columns, printable)
    return table.to_html(index=False, max_rows=max_rows, formatters=formatters)


def table_text(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> Text:
        return Text(number(value) if isinstance(value, float) else printable(value))

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for position, name in enumerate(header):
        table.add_column(cell(name), justify="right" if position else "left")
    for row in rows:
        table.add_row(*map(cell, row))
    # A narrow terminal may wrap a line, but a number is never truncated.
    text = io.StringIO()
    console = Console(width=10_000, file=text, force_jupyter=False, color_system=None)
    console.print(table)
    return text.getvalue().removesuffix("\n")
