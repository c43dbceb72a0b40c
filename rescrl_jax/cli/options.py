"""The options that `solve` and `inspect` share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[
    Path,
    Argument(help="A CSV with a row for each transition, an .npz, or a PRISM, JANI or DRN file."),
]
Discount = Annotated[float | None, Option(help="Below 1, or 1 for the totals of a whole episode.")]
FiniteHorizon = Annotated[
    int | None, Option(metavar="N", help="Total N steps, with a policy for each.")
]
LongRun = Annotated[bool, Option("--long-run", help="Use means per step in the long run.")]
Constraints = Annotated[
    list[str] | None,
    Option("--constraint", metavar="LIMIT", help="Such as 'damage<=3' or 'cover>=7'. Repeats."),
]
Hard = Annotated[
    list[str] | None, Option(metavar="NAME", help="Never relax this constraint. Repeats.")
]
PerStep = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="This limit is a rate, not a total. Repeats."),
]
Start = Annotated[
    list[str] | None,
    Option(metavar="STATE", help="Start here, or evenly in several. The default is anywhere."),
]
Terminal = Annotated[
    list[str] | None, Option(metavar="STATE", help="Nothing follows this state. Repeats.")
]
MustReach = Annotated[
    list[str] | None, Option(metavar="STATE", help="An episode must end in one of these. Repeats.")
]
Minimize = Annotated[str | None, Option(metavar="COLUMN", help="A cost, in place of reward.")]
Maximize = Annotated[str | None, Option(metavar="COLUMN", help="A gain, in place of reward.")]
Decimal = Annotated[
    str | None, Option(metavar="MARK", help="The CSV's decimal mark, if it is unclear.")
]
ActionFirst = Annotated[
    bool, Option("--action-first", help="The .npz's transitions are (A, S, S).")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier output.")]
Query = Annotated[
    str | None, Option(help="For a model checker's file: a formula, or a JANI property's name.")
]
Constants = Annotated[
    str | None, Option(metavar="N=3,p=0.5", help="Those left open in it or the query.")
]
Soft = Annotated[bool, Option("--soft", help="Let the query's bounds give way at a price.")]
Log = Annotated[bool, Option("--log", help="The CSV has a row for each logged step.")]
Deterministic = Annotated[
    bool, Option("--deterministic", help="Take one action in each state, with no dice.")
]
PolicyFile = Annotated[Path | None, Option(help="Write the policy to this CSV.")]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="state=HEADER", help="A log's own name for a column. Repeats."),
]
DropUnlogged = Annotated[
    bool, Option("--drop-unlogged", help="Leave out a log's steps into states with no rows.")
]
TerminalUnlogged = Annotated[
    bool, Option("--terminal-unlogged", help="Nothing follows any state that has no rows.")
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
