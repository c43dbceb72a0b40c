"""The entry point: the commands, and errors without tracebacks."""

import functools
import gc
import io
import sys
import warnings
from collections.abc import Callable
from typing import Annotated

import typer

from rescrl_jax import __version__
from rescrl_jax.cli import doctor, inspect, paper, promise, run, solve
from rescrl_jax.cli.terminal import complain

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"rescrl-jax {__version__}")
        raise typer.Exit


@app.callback()
def _rescrl(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Resilient constrained RL: find a policy, and how far to relax its constraints."""


def _show_warning(message: object, *_: object, **__: object) -> None:
    complain("warning", message)


def _with_plain_errors(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def guarded(**options: object) -> None:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            try:
                command(**options)
            except BrokenPipeError:
                raise
            except OSError as error:
                complain(
                    "error", f"{error.filename}: {error.strerror}" if error.filename else error
                )
                raise typer.Exit(1) from None
            except ValueError as error:
                complain("error", error)
                raise typer.Exit(1) from None

    return guarded


for _command in (
    solve.solve,
    inspect.inspect,
    promise.promise,
    run.run,
    paper.paper,
    doctor.doctor,
):
    app.command()(_with_plain_errors(_command))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Tracing makes many objects and little garbage, and the process's end frees it all anyway.
    gc.freeze()
    gc.set_threshold(200_000)
    try:
        app(prog_name="rescrl")
    finally:
        gc.freeze()
