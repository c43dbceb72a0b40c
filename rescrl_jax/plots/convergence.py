"""Histories against the step."""

import numpy as np
import xarray
from matplotlib.axes import Axes

from rescrl_jax.plots import style

_FLOOR = 1e-16  # what a gap of exactly 0 is drawn as, on a log axis


def plot_convergence(
    results: xarray.Dataset,
    ax: Axes | None = None,
    *,
    variable: str = "gap",
    log: bool | None = None,
    band: str = "range",
) -> Axes:
    """Draw a variable's history, which needs a sweep with `record_every`.

    Seeds and instances give their median, in a band from the least to the most.

    Args:
        results: from `sweep`.
        ax: where to draw. The default is a new figure.
        variable: "gap", "relaxation", "reward_value" or another field of the history.
        log: draw its size on a logarithmic axis. That is the default for the gap and violation.
        band: "confidence" draws the mean and its 95% interval instead, geometric if `log`.
    """
    variable = variable.removeprefix("history_")
    if not results.sizes.get("step"):
        raise ValueError(
            "the results have no history: sweep an iterative algorithm, with a record_every that "
            "is at most its steps. Exact takes no steps."
        )
    log = (
        variable in ("gap", "violation", "average_gap", "average_violation") if log is None else log
    )
    history = style.variable_of(results, f"history_{variable}")
    return draw_history(
        history, style.axes_or_new(ax), style.title_of(variable, results), log, band
    )


def draw_history(
    history: xarray.DataArray, ax: Axes, title: str, log: bool, band: str = "range"
) -> Axes:
    if log:
        history = abs(history).clip(min=_FLOOR)
        ax.set_yscale("log")
    for number, (where, label, method) in enumerate(style.split(history, "step")):
        low, middle, high = style.spread(history.isel(where), "step", band, log)
        if np.isnan(middle).all():
            continue
        label = label or style.literal(method)
        colour, dash = style.colour(number), style.DASHES[number % 4]
        ax.plot(history["step"], middle, color=colour, linestyle=dash, linewidth=1.3, label=label)
        if np.any(high > low):
            ax.fill_between(history["step"], low, high, color=colour, alpha=0.18, linewidth=0)
    return style.finish(ax, "step", title)
