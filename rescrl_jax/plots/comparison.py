"""Every method's history, each at its best setting."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes

from rescrl_jax.analysis.comparison import Comparison
from rescrl_jax.plots import style
from rescrl_jax.plots.convergence import plot_convergence

_MOST_PANELS = 4


def plot_comparison(
    found: Comparison,
    ax: Axes | Sequence[Axes] | None = None,
    *,
    x: str | None = None,
    band: str = "range",
) -> style.FigureAxes:
    """Draw what `compare` found, with a band over the seeds and a line at its bound.

    Each problem has a panel, as far as there are Axes, and the first is returned.

    Args:
        found: from `compare`.
        ax: where to draw: one Axes, or one for each problem. The default is a new figure, with
            up to four.
        x: as in `plot_convergence`.
        band: likewise.
    """
    if not isinstance(found, Comparison):
        raise ValueError("plot_comparison draws what rc.compare(results, axis) returns")
    axes: Any = ax
    if ax is None:
        from matplotlib import pyplot

        axes = style.new_figure(panels_for(found), pyplot.figure, sharey=True)[1]
    axes = [axes] if isinstance(axes, Axes) else list(axes)
    for number, panel in enumerate(axes[: found.best.sizes.get("instance", 1)]):
        best = found.best.isel(instance=number, missing_dims="ignore")
        plot_convergence(best, panel, variable=found.variable, band=band, x=x)
        panel.axhline(found.bound, color="#555555", linewidth=0.6)
        panel.set_title(style.literal(best["instance"].item()) if "instance" in best.coords else "")
        if len(axes) > 1 and (legend := panel.get_legend()):
            legend.remove()
            panel.label_outer()
    if len(axes) > 1:
        figure = axes[0].figure
        outside = figure.get_constrained_layout()
        figure.legend(
            *axes[0].get_legend_handles_labels(), loc="outside right center" if outside else "right"
        )
    return axes[0]


def panels_for(found: Comparison) -> int:
    return min(found.best.sizes.get("instance", 1), _MOST_PANELS)
