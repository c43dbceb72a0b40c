"""Results against one axis of a sweep."""

from typing import Any

import numpy as np
import xarray
from matplotlib.axes import Axes

from rescrl_jax.algorithms.registry import mark_of
from rescrl_jax.io.results import run_columns
from rescrl_jax.model import checks
from rescrl_jax.plots import style
from rescrl_jax.plots.thresholds import distinct_thresholds, in_scales


def default_axis(results: xarray.Dataset) -> str | None:
    """α if it is swept, or else the first numeric axis."""
    numeric = [name for name in run_columns(results) if results[name].dtype.kind in "fi"]
    tables = {results[name].dims[0] for name in numeric if name not in results.dims}
    ranked = sorted(
        numeric, key=lambda name: (name != "alpha", name in style.BAND_AXES, name in tables)
    )
    return ranked[0] if ranked else None


def along(results: xarray.Dataset, x: str | None) -> tuple[xarray.Dataset, str]:
    """The results with `x` as an axis, even if it was a column of a list of settings."""
    style.require_dataset(results)
    x = x or default_axis(results)
    if x not in run_columns(results):
        raise checks.unknown("axis to plot along:", x, run_columns(results))
    return results if x in results.dims else results.swap_dims({results[x].dims[0]: x}), str(x)


def plot_sweep(
    results: xarray.Dataset,
    ax: Axes | None = None,
    *,
    variable: str = "relaxation",
    x: str | None = None,
    log: bool | None = None,
    exact: xarray.Dataset | None = None,
    band: str = "range",
) -> style.FigureAxes:
    """Draw a variable against an axis, in the paper's style.

    ResPG-PD gets bars over the range of ξ in its window, ResOPG-PD crosses, and `Exact` a curve.
    Seeds and instances are drawn as their median, in a band from the minimum to the maximum. ξ is
    divided by the constraints' scales, and a gap, loss or violation has a logarithmic axis.

    Args:
        results: from `sweep`.
        ax: where to draw. The default is a new figure.
        variable: what to draw.
        x: the axis, or a column of a list of settings. The default is α.
        log: a logarithmic x axis. The default is one if the values span a factor of 30.
        exact: a second sweep, of `Exact`, to draw as the reference.
        band: "confidence" draws the mean and its 95% interval instead, as ResPG-PD's bars too.
    """
    results, x = along(results, x)
    ax = style.axes_or_new(ax)
    unit = ""
    if variable == "relaxation":
        scaled = [in_scales(dataset) for dataset in (results, exact) if dataset is not None]
        if len({words for _, words in scaled}) == 1:
            (results, unit), exact = scaled[0], None if exact is None else scaled[1][0]
    is_log_y = variable.removeprefix("average_") in style.LOGARITHMIC
    if is_log_y:
        ax.set_yscale("log")
    for dataset in (results, exact):
        if dataset is not None:
            shown = along(dataset, x)[0].sortby(x)
            if is_log_y:
                shown[variable] = abs(style.variable_of(shown, variable)).clip(min=style.FLOOR)
            _draw(shown, ax, variable, x, band, is_reference=dataset is exact)
    values = results[x].values
    if log is None:
        log = values.dtype.kind == "f" and 0 < 30 * values.min() <= values.max()
    if log:
        ax.set_xscale("log")
    return style.finish(ax, style.title_of(x), style.title_of(variable, results) + unit)


def _has_other_columns(results: xarray.Dataset, x: str) -> bool:
    """Whether other settings change along `x` too, so that its points make no curve."""
    return sum(coord.dims == (x,) for coord in results.coords.values()) > 2


def _draw(
    results: xarray.Dataset, ax: Axes, variable: str, x: str, band: str, *, is_reference: bool
) -> None:
    data = style.variable_of(results, variable)
    x_values = results[x].values
    if x_values.dtype.kind not in "fi":
        x_values = np.array([style.literal(value) for value in x_values])
    has_range = variable == "relaxation" and {"relaxation_min", "relaxation_max"} <= set(results)
    series = list(style.split(data, x))
    # One colour for each constraint if marks alone can tell the rest apart.
    constraints = data.sizes.get("constraint", 1)
    methods = dict.fromkeys(line.method for line in series)
    by_constraint = constraints > 1 and len(methods) * constraints == len(series)
    dotted = [method for method in methods if mark_of(method) != "cross"]
    dotted.sort(key=lambda method: mark_of(method) != "dot")
    for number, line in enumerate(series):
        where, label, method = line.where, line.label, line.method
        colour = style.colour(where["constraint"] if by_constraint else number)
        if is_reference and len(series) == 1:
            colour = "#555555"
        if data.sizes.get("algorithm", 1) == 1:
            label = ", ".join(filter(None, [style.literal(method), label]))
        low, middle, high = style.spread(data.isel(where), x, band, ax.get_yscale() == "log")
        if np.isnan(middle).all():
            continue
        look: dict[str, Any] = {"color": colour, "label": label}
        if mark_of(method) == "bar" and has_range and band == "confidence":
            ax.errorbar(x_values, middle, (high - low) / 2, fmt=".", capsize=4, **look)
            continue
        if mark_of(method) == "bar" and has_range:
            low = style.spread(results["relaxation_min"].isel(where), x)[0]
            high = style.spread(results["relaxation_max"].isel(where), x)[2]
            ax.errorbar(x_values, (low + high) / 2, (high - low) / 2, fmt="none", capsize=4, **look)
            continue
        if mark_of(method) == "curve" and not _has_other_columns(results, x):
            marker = "." if len(x_values) < 20 and not is_reference else ""
            ax.plot(x_values, middle, marker=marker, linewidth=1.1, zorder=1.5, **look)
        else:
            size = 6 if len(x_values) <= 50 else 2.5
            shape = (
                style.MARKERS[dotted.index(method) % len(style.MARKERS)]
                if method in dotted
                else "x"
            )
            ax.plot(x_values, middle, shape, markersize=size, **look)
        if _has_other_columns(results, x):
            ax.vlines(x_values, low, high, color=colour, alpha=0.4)
        elif np.any(high > low):
            ax.fill_between(x_values, low, high, color=colour, alpha=0.18, linewidth=0)


def plot_tradeoff(
    results: xarray.Dataset,
    ax: Axes | None = None,
    *,
    constraint: str | None = None,
    x: str | None = None,
    band: str = "range",
) -> style.FigureAxes:
    """Draw the reward against one constraint's value, as the axis `x` varies.

    The defaults are the first constraint, and α. Infeasible runs are left out. Bars show the spread
    over seeds and instances, as `band` does in `plot_sweep`. A dashed line marks the threshold.
    """
    results, x = along(results, x)
    ax = style.axes_or_new(ax)
    results = results.sortby(x)
    totals = style.variable_of(results, "constraint_values")
    names = totals["constraint"].values.tolist()
    constraint = names[0] if constraint is None and names else constraint
    if constraint not in names:
        raise checks.unknown("constraint", constraint, names)
    reward = style.variable_of(results, "reward_value")
    reward = reward.where(totals.sel(constraint=constraint, drop=True).notnull())
    if "status" in results:
        reward = reward.where(results["status"] != "INFEASIBLE")
    for number, line in enumerate(style.split(reward, x)):
        across = style.spread(totals.sel(constraint=constraint).isel(line.where), x, band)
        up = style.spread(reward.isel(line.where), x, band)
        colour = style.colour(number)
        ax.plot(across[1], up[1], "o-", color=colour, markersize=4, label=line.label)
        if np.any(up[2] > up[0]) or np.any(across[2] > across[0]):
            ax.hlines(up[1], across[0], across[2], color=colour, alpha=0.5, linewidth=1)
            ax.vlines(across[1], up[0], up[2], color=colour, alpha=0.5, linewidth=1)
        if number == 0:
            _name_points(ax, across[1], up[1], results[x].values, "α" if x == "alpha" else "")
    if len(values := distinct_thresholds(results.sel(constraint=constraint))) == 1:
        ax.axvline(values[0], color="black", linewidth=0.9, linestyle="--", label="threshold")
    ax.margins(0.15)
    ax.ticklabel_format(useOffset=False)
    x_label = style.total_of(style.literal(constraint), results)
    return style.finish(ax, x_label, style.total_of("reward", results))


def _name_points(
    ax: Axes, x_points: np.ndarray, y_points: np.ndarray, values: np.ndarray, symbol: str
) -> None:
    """Label the points with their axis values, skipping any too near another label."""
    points = np.ma.masked_invalid(np.stack([x_points, y_points], axis=1))
    spans = np.maximum(points.max(0) - points.min(0), 1e-6 * abs(points).max(0))
    named: list[np.ndarray] = []
    for point, value in zip(points, values, strict=True):
        if not np.ma.is_masked(point) and all((abs(point - at) > spans / 12).any() for at in named):
            if isinstance(value, str):
                text = style.literal(value)
            else:
                text = f"{symbol} = {value:.3g}" if symbol else f"{value:.4g}"
            ax.annotate(text, tuple(point), (6, -9), textcoords="offset points", fontsize="small")
            named.append(point)
