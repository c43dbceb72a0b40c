"""Histories against the step, or against the environment steps."""

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from rescrl_jax.core.changes import changes_of
from rescrl_jax.core.solution import Solution
from rescrl_jax.model import checks
from rescrl_jax.plots import style
from rescrl_jax.plots.thresholds import distinct_thresholds
from rescrl_jax.sweeps.variables import RECORDED_AVERAGES, choose_variables, dimensions_of, value_of

X_AXES = "step", "environment_steps"


def plot_convergence(
    results: xarray.Dataset | Solution,
    ax: Axes | None = None,
    *,
    variable: str | None = None,
    log: bool | None = None,
    band: str = "range",
    x: str | None = None,
) -> style.FigureAxes:
    """Draw a variable's history, which needs a sweep or a solve with `record_every`.

    Seeds and instances are drawn as their median, in a band from the minimum to the maximum. A
    dotted line marks a warm start. With "constraint_values" the thresholds are drawn too.

    Args:
        results: from `sweep`, or from `solve`.
        ax: where to draw. The default is a new figure.
        variable: "gap", "relaxation", "reward_value" or another field of the history. The default
            is the gap, or on an environment the objective.
        log: draw its size on a logarithmic axis, as is the default for a gap, loss or violation.
        band: "confidence" draws the mean and its 95% interval instead, geometric if `log`.
        x: "step", or "environment_steps" for the methods that sample. That is the default on an
            environment. On a tabular MDP its axis is logarithmic.
    """
    results = _history_of(results) if isinstance(results, Solution) else results
    style.require_dataset(results)
    if not results.sizes.get("step"):
        raise ValueError(
            "the results have no history: run an iterative algorithm, with a record_every that "
            "is at most its steps. Exact takes no steps."
        )
    is_environment = results.attrs.get("criterion") == "environment"
    if x is None:
        x = X_AXES[is_environment and "history_environment_steps" in results]
    if x not in X_AXES:
        raise checks.unknown("x", x, X_AXES)
    if x != "step" and f"history_{x}" not in results:
        raise ValueError(f"the results have no history_{x}: run a method that samples, and keep it")
    variable = (variable or ("objective" if is_environment else "gap")).removeprefix("history_")
    if log is None:
        log = variable.removeprefix("average_") in style.LOGARITHMIC
    history = style.variable_of(results, f"history_{variable}")
    title = style.title_of(variable, results)
    moves = results.get(f"history_{x}")
    ax = style.axes_or_new(ax)
    for change in changes_of(results):
        at = change if moves is None else moves.where(moves["step"] <= change).max()
        ax.axvline(float(at), color="#555555", linewidth=0.8, linestyle=":")
    if moves is not None and is_environment:
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    elif moves is not None:
        ax.set_xscale("log")
    draw_history(history, ax, title, log, band, moves)
    if variable == "constraint_values":
        _draw_thresholds(results, ax, log)
    return style.finish(ax, ax.get_xlabel(), title)


def _draw_thresholds(results: xarray.Dataset, ax: Axes, log: bool) -> None:
    names = np.ravel(results["constraint"].values)
    for number, name in enumerate(names):
        distinct = distinct_thresholds(results.isel(constraint=number, missing_dims="ignore"))
        label = "threshold" if len(names) == 1 else f"threshold of {style.literal(name)}"
        dashes = 0, (6, 2, *(1, 2) * number)
        for value in distinct:
            at = abs(value) if log else value
            ax.axhline(at, color="black", linewidth=0.9, linestyle=dashes, label=label)
            label = "_nolegend_"


def _history_of(solution: Solution) -> xarray.Dataset:
    """As a sweep labels it. A solution does not know its criterion."""
    if solution.history is None:
        return xarray.Dataset()
    if np.ndim(solution.status):
        raise ValueError("the solution is a batch of runs: draw one of them, or use sweep")
    metrics = [f"history_{name}" for name in solution.history.metrics or ()]
    names = choose_variables(None, history=True, average=False, others=RECORDED_AVERAGES + metrics)
    variables = {
        name: (dimensions_of(name, has_horizon=False), values)
        for name in names
        if name.startswith("history_") and (values := value_of(solution, name)) is not None
    }
    numbered = [f"constraint {number}" for number in range(len(solution.relaxation))]
    constraints = list((solution.labels and solution.labels.constraints) or numbered)
    coords = {"step": np.asarray(solution.history.step), "constraint": constraints}
    for name in ("relaxation", "relaxed_thresholds"):
        variables[name] = ("constraint",), np.asarray(getattr(solution, name))
    attributes = {
        "criterion": "environment" if solution.policy is None else "unknown",
        "constraint_units": (solution.labels and solution.labels.units) or "{}",
    }
    return xarray.Dataset(variables, coords, attributes)


def draw_history(
    history: xarray.DataArray,
    ax: Axes,
    title: str,
    log: bool,
    band: str = "range",
    moves: xarray.DataArray | None = None,
) -> style.FigureAxes:
    """Against the step, unless the environment steps at each record are given as `moves`."""
    if log:
        history = abs(history).clip(min=style.FLOOR)
        ax.set_yscale("log")
    if moves is not None:
        moves = moves.broadcast_like(history)
    curves = []
    for series in style.split(history, "step"):
        low, middle, high = style.spread(history.isel(series.where), "step", band, log)
        x = history["step"].values
        if moves is not None:
            x = style.spread(moves.isel(series.where), "step")[1]
        # Runs of other lengths have records at steps where this one has none.
        if (has := ~np.isnan(middle + x)).any():
            curves.append((series, x[has], low[has], middle[has], high[has]))
    looks = style.line_styles([series for series, *_ in curves], ax)
    for look, (_, x, low, middle, high) in zip(looks, curves, strict=True):
        ax.plot(x, middle, linewidth=1.3, marker="o" * (len(x) == 1), **look)
        if np.any(high > low):
            ax.fill_between(x, low, high, color=look["color"], alpha=0.18, linewidth=0)
    return style.finish(ax, "step" if moves is None else "environment steps", title)
