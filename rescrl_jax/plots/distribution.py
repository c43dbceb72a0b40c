"""The probability of each total, and its threshold."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from rescrl_jax.plots import style

_UNSEEN = 1e-5  # the probability in each tail that is left off the axis


def plot_distribution(chances: pd.Series, ax: Axes | None = None) -> style.FigureAxes:
    """Draw the result of `distribution`, with its mean, its threshold and the violations."""
    if not isinstance(chances, pd.Series):
        raise ValueError("plot_distribution draws what rc.distribution returns")
    ax = style.axes_or_new(ax)
    limit = chances.attrs.get("limit")
    totals, values = chances.index.to_numpy(float), chances.to_numpy()
    width = np.diff(totals).min() if len(totals) > 1 else 1
    mean = totals @ values
    cumulative = values.cumsum()
    shown = (cumulative > _UNSEEN) & (cumulative - values < cumulative[-1] - _UNSEEN)
    is_broken = np.zeros(len(totals), bool)
    if limit is not None:
        is_broken = (totals - limit) * (1 if chances.attrs["at_most"] else -1) > 1e-9 * width
        ax.axvline(limit, color="k", linestyle="--", linewidth=1, label=f"threshold: {limit:.5g}")
    broken = f"violation: {100 * values[is_broken].sum():.3g}%"
    for side, colour, label in (
        (~is_broken, style.colour(0), None),
        (is_broken, style.colour(1), broken),
    ):
        bars = side & shown
        if bars.any():
            # An edge keeps a bar in sight where it is narrower than a pixel.
            ax.bar(
                totals[bars],
                values[bars],
                0.8 * width,
                color=colour,
                ec=colour,
                lw=0.5,
                label=label,
            )
    ax.axvline(mean, color="#555555", linestyle=":", linewidth=1, label=f"mean: {mean:.5g}")
    return style.finish(ax, f"total of {style.literal(chances.index.name)}", "probability")
