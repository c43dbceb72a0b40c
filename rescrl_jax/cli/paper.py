"""`rescrl paper`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from rescrl_jax.cli import options
from rescrl_jax.cli.outputs import require_writable
from rescrl_jax.cli.terminal import say
from rescrl_jax.model import checks
from rescrl_jax.sweeps.folders import claimed


def paper(
    out: Annotated[Path, Option(help="The folder for the PNG files.")],
    figure: Annotated[
        list[int] | None, Option(metavar="N", help="Draw only this figure. Repeatable.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Draw the 25 figures of Ding, Huan and Ribeiro (2024)."""
    from rescrl_jax.paper.figures import FIGURES, draw_figures
    from rescrl_jax.plots.style import save

    numbers = figure or range(1, len(FIGURES) + 1)
    paths = {checks.whole(n, "--figure", 1, len(FIGURES)): out / f"figure{n}.png" for n in numbers}
    with claimed(out):
        require_writable(paths.values(), overwrite)
        for path, drawn in zip(paths.values(), draw_figures(paths), strict=True):
            save(drawn, path)
            say(path)
