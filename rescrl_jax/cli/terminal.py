"""Printing. Users' text is never read as markup, and cannot hold control characters."""

import sys
from collections.abc import Iterable, Sequence

from rescrl_jax.io.text import printable
from rescrl_jax.reports.tables import table_text


def say(text: object = "") -> None:
    print(printable(text), flush=True)


def complain(kind: str, message: object) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr, flush=True)


def show_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    show(table_text(header, rows))


def show(text: str) -> None:
    """Print text that is already escaped. On a non-UTF terminal, table rules become hyphens."""
    is_plain = not (sys.stdout.encoding or "utf").lower().startswith("utf")
    print(text.replace("─", "-") if is_plain else text, flush=True)
