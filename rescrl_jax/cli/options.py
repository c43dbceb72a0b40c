"""The options that `solve` and `inspect` share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[
    Path,
    Argument(help="A CSV with a row for each transition, an .npz, or a PRISM, JANI or DRN file."),
]
Discount = Annotated[float | None, Option(help="Below 1, or 1 for undiscounted episode totals.")]
FiniteHorizon = Annotated[
    int | None, Option(metavar="N", help="Optimise over N steps, with a policy for each step.")
]
LongRun = Annotated[bool, Option("--long-run", help="Use the long-run average criterion.")]
Constraints = Annotated[
    list[str] | None,
    Option("--constraint", metavar="EXPR", help="Such as 'damage<=3' or 'cover>=7'. Repeatable."),
]
Hard = Annotated[
    list[str] | None, Option(metavar="NAME", help="Never relax this constraint. Repeatable.")
]
PerStep = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="This threshold is per step, not a total. Repeatable."),
]
Start = Annotated[
    list[str] | None,
    Option(metavar="STATE", help="An initial state; uniform over several. Default: all states."),
]
Terminal = Annotated[
    list[str] | None, Option(metavar="STATE", help="A terminal state. Repeatable.")
]
MustReach = Annotated[
    list[str] | None, Option(metavar="STATE", help="Episodes must end in one of these. Repeatable.")
]
Minimize = Annotated[
    str | None, Option(metavar="COLUMN", help="A column to minimise, instead of reward.")
]
Maximize = Annotated[
    str | None, Option(metavar="COLUMN", help="A column to maximise, instead of reward.")
]
Decimal = Annotated[
    str | None, Option(metavar="MARK", help="The CSV's decimal mark, if it is ambiguous.")
]
ActionFirst = Annotated[
    bool, Option("--action-first", help="The .npz's transitions are (A, S, S).")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier output.")]
Query = Annotated[
    str | None, Option(help="For a model checker's file: a formula, or a JANI property's name.")
]
Constants = Annotated[
    str | None,
    Option(metavar="N=3,p=0.5", help="Values for undefined constants in the model or query."),
]
Soft = Annotated[bool, Option("--soft", help="Allow the query's bounds to be relaxed.")]
Log = Annotated[bool, Option("--log", help="The CSV has a row for each logged transition.")]
Deterministic = Annotated[bool, Option("--deterministic", help="Find a deterministic policy.")]
PolicyFile = Annotated[Path | None, Option(help="Write the policy to this CSV.")]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="state=HEADER", help="The log's name for a column. Repeatable."),
]
DropUnlogged = Annotated[
    bool, Option("--drop-unlogged", help="Drop logged transitions into states with no rows.")
]
TerminalUnlogged = Annotated[
    bool, Option("--terminal-unlogged", help="Treat states with no rows as terminal.")
]


def named_columns(texts: list[str] | None) -> dict[str, str]:
    for text in texts or ():
        if not all(text.partition("=")):
            raise ValueError(f"--column {text!r} must look like state=miles")
    return {name.strip(): header for name, header in (text.split("=", 1) for text in texts or ())}


def terminal_states(named: list[str] | None, all_unlogged: bool) -> list[str] | bool | None:
    if named and all_unlogged:
        raise ValueError("give --terminal or --terminal-unlogged, not both")
    return all_unlogged or named
