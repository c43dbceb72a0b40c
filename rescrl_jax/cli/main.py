"""The entry point: the commands, the compilation cache, and errors without tracebacks."""

import functools
import io
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import jax
import platformdirs
import typer

from rescrl_jax import __version__
from rescrl_jax.cli import inspect, paper, run, solve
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
    """Resilient constrained RL: find a policy, and how far to loosen its constraints."""


def _with_plain_errors(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def guarded(**options: Any) -> None:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain("warning", message)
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


for _command in (solve.solve, inspect.inspect, run.run, paper.paper):
    app.command()(_with_plain_errors(_command))


def main() -> None:
    # The command owns its process, so it may change JAX's settings.
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("rescrl-jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="rescrl")
