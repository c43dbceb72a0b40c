"""Every method's gap against the step, each at its best setting."""

import xarray
from matplotlib.figure import Figure

from rescrl_jax.io.config_schema import Plot
from rescrl_jax.plots import style
from rescrl_jax.plots.convergence import plot_convergence

_MOST_PANELS = 4


def comparison_figure(best: xarray.Dataset, options: Plot) -> Figure:
    """A panel for each of the first few problems."""
    count = min(best.sizes.get("instance", 1), _MOST_PANELS)
    figure, axes = style.new_figure(count, sharey=True)
    for number, ax in enumerate(axes):
        own = best.isel(instance=number, missing_dims="ignore")
        plot_convergence(own, ax, band=options.band)
        ax.axhline(options.bound, color="#555555", linewidth=0.6)
        ax.set_title(style.literal(own["instance"].item()) if "instance" in own.coords else "")
        if legend := ax.get_legend():
            legend.remove()
        ax.label_outer()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(style.literal(options.title))
    return figure
