"""A policy over one or two parts of the state."""

from typing import cast

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from rescrl_jax.model import checks
from rescrl_jax.model.memory import require_memory
from rescrl_jax.plots import style
from rescrl_jax.reports.report import Report


def plot_policy(
    told: Report, x: str | None = None, y: str | None = None, ax: Axes | None = None
) -> style.FigureAxes:
    """Draw what a policy does in the states that it visits.

    Over one component of the state it stacks the actions' probabilities. Over two, a cell has the
    colour of its most probable action, and a dot if the policy is stochastic there. States that
    share a cell are weighted by their occupancy.

    Args:
        told: from `report`.
        x: a column of `told.policy`, such as a part of the state or "step". The default is the
            state's only two parts, its only one, or else the state itself.
        y: another.
        ax: where to draw. The default is a new figure.
    """
    if not isinstance(told, Report):
        raise ValueError("plot_policy draws what rc.report(problem, solution) returns")
    table = told.policy
    x, y = _choose_columns(table, x, y)
    ax = style.axes_or_new(ax)
    action, actions = _numbered(table["action"])
    column, xs = _numbered(table[x])
    row, ys = _numbered(table[y] if y else 0 * table["share"])
    cells = f"a picture of {len(xs) * len(ys):,} places and {len(actions):,} actions"
    require_memory(24 * len(xs) * len(ys) * len(actions), cells, "Plot part of report.policy")
    weights = np.zeros((len(ys), len(xs), len(actions)))
    drawn = (column >= 0) & (row >= 0)
    shares = table["share"] + 1e-200 * table["chance"]  # a state that is only passed has no share
    np.add.at(weights, (row[drawn], column[drawn], action[drawn]), shares[drawn])
    colours = to_rgba_array(style.COLOURS)[: len(actions)]
    is_scale = table["action"].dtype.kind in "if" and len(actions) > 3
    if len(actions) > len(colours) or is_scale:
        colours = colormaps["viridis"](np.linspace(0, 1, len(actions)))
    if y:
        image = colours[weights.argmax(axis=-1)] * weights.any(axis=-1, keepdims=True)
        ax.imshow(image, origin="lower", aspect="auto", interpolation="nearest")
        ax.plot(*np.nonzero((weights > 0).sum(axis=-1) > 1)[::-1], "o", color="w", mec="k", ms=4)
        _label(ax.yaxis, ys)
    else:
        tops = np.cumsum(weights[0] / weights[0].sum(axis=-1, keepdims=True), axis=-1)
        for top, colour in zip(tops.T[::-1], colours[::-1], strict=True):
            ax.stairs(top, np.arange(len(xs) + 1) - 0.5, fill=True, color=colour)
        ax.set(xlim=(-0.5, len(xs) - 0.5), ylim=(0, 1))
    _label(ax.xaxis, xs)
    shown = np.unique(np.linspace(0, len(actions) - 1, 16).round().astype(int))
    handles = [Patch(color=colours[i], label=style.literal(actions[i])) for i in shown]
    ax.legend(
        handles=handles, title="action", fontsize="small", loc="upper left", bbox_to_anchor=(1, 1)
    )
    ax.set(xlabel=style.literal(x), ylabel=style.literal(y or "probability"))
    return cast(style.FigureAxes, ax)


def _choose_columns(
    table: pd.DataFrame, x: str | None, y: str | None
) -> tuple[str | None, str | None]:
    """Check the columns that were named, or else find the defaults."""
    known = [
        name for name in table.loc[:, :"action"].columns[:-1] if name not in ("draw", "weight")
    ]
    if x is None and y is None:
        parts = [name for name in known if name not in ("state", "step")]
        if not parts or pd.api.types.is_numeric_dtype(table["state"]):
            parts.insert(0, "state")
        if "step" in known:
            parts.insert(0, "step")
        if len(parts) > 2:
            raise ValueError(f"name one or two of {', '.join(parts)} as x and y")
        x, y = (*parts, None)[:2]
    for name in (x, y) if y else (x,):
        if name not in known:
            raise checks.unknown("part of the state", name, known)
    return x, y


def _numbered(column: pd.Series) -> tuple[np.ndarray, np.ndarray | pd.Index]:
    """Numbers and tuples are sorted, and other labels keep the model's order."""
    if column.dtype.kind in "biuf":
        return pd.factorize(column, sort=True)
    numbers, labels = pd.factorize(column.to_numpy())
    if not all(isinstance(label, tuple) for label in labels):
        return numbers, labels
    order = np.argsort(list(map(repr, labels)))
    return np.argsort(order)[numbers], labels[order]


def _label(axis: Axis, labels: np.ndarray | pd.Index) -> None:
    def text(tick: float, _: int | None) -> str:
        label = labels[int(tick)] if 0 <= tick < len(labels) else ""
        return f"{label:g}" if isinstance(label, float) else style.literal(label)

    axis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    axis.set_major_formatter(FuncFormatter(text))
