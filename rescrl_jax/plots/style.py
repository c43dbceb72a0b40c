"""Colours, labels and the splitting of a Dataset into series."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import scipy.special
import xarray
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from rescrl_jax.files import atomically
from rescrl_jax.io.text import printable
from rescrl_jax.model import checks

# Okabe and Ito's palette, which suits colour-blind readers, less its pale yellow; then three more.
COLOURS: tuple[str, ...] = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#000000",
    "#7B2FBE",
    "#8C564B",
    "#999999",
)
MARKERS = "osD^v"
DASHES = ("-", "--", ":", "-.")
BAND_AXES = ("seed", "instance")
MOST_SERIES = 28
LOGARITHMIC = "gap", "violation", "loss"  # the variables that are drawn on a log axis
FLOOR = 1e-16  # what 0 is drawn as there
_MOST_INSIDE = 6  # entries of a legend within the Axes
_TITLES = {
    "alpha": "cost weight α",
    "relaxation": "relaxation ξ",
    "multiplier": "multiplier λ",
    "reward_value": "reward",
    "constraint_values": "constraint value",
    "gap": "duality gap",
    "loss": "true loss",
    "kl": "KL divergence of an update",
    "constraint_spent": "total over all training steps",
    "step_size": "step size η",
}
_TOTALS = {
    "discounted": "discounted {}",
    "horizon": "{}, total over the horizon",
    "episodic": "{}, total over an episode",
    "environment": "{}, total over an episode",
    "long_run": "{} per step in the long run",
}


if TYPE_CHECKING:

    class FigureAxes(Axes):
        """To a type checker an Axes may be in a SubFigure, which has no `savefig`."""

        figure: Figure

else:
    FigureAxes = Axes


def literal(text: object) -> str:
    """Users' text, which matplotlib must not read as mathematics, or hide for its underscore."""
    text = printable(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def total_of(text: str, results: xarray.Dataset | None) -> str:
    """What a signal's value is called under the results' criterion."""
    criterion = "discounted" if results is None else results.attrs.get("criterion", "discounted")
    return _TOTALS.get(criterion, "{}").format(text)


def title_of(name: str, results: xarray.Dataset | None = None) -> str:
    kind, _, constraint = name.partition(".")
    title = _TITLES.get(kind, literal(kind.replace("_", " ")))
    if kind in ("reward_value", "constraint_values"):
        title = total_of(title, results)
    if kind == "schedule":
        return f"schedule's {literal(constraint)}"
    return f"{title} of {literal(constraint)}" if constraint else title


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def new_figure(
    panels: int = 1, make: Callable[..., Figure] = Figure, *, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    figure = make(figsize=(1.6 + 4.8 * panels, 4.3), layout="constrained")
    return figure, list(figure.subplots(1, panels, squeeze=False, sharey=sharey)[0])


def save(figure: Figure, path: Path) -> None:
    with atomically(path) as scratch:
        figure.savefig(scratch, dpi=140)


def finish(ax: Axes, x: str, y: str) -> FigureAxes:
    """A long legend goes beside the Axes, where it covers nothing."""
    ax.set(xlabel=x, ylabel=y)
    ax.grid(alpha=0.25)
    count = len(ax.get_legend_handles_labels()[0])
    if count > _MOST_INSIDE:
        ax.legend(fontsize="small", ncols=1 + count // 20, loc="upper left", bbox_to_anchor=(1, 1))
    elif count:
        ax.legend(fontsize="small")
    return cast(FigureAxes, ax)


def require_dataset(results: object) -> None:
    if not isinstance(results, xarray.Dataset):
        raise ValueError(
            f"the results must be a Dataset from sweep, not a {type(results).__name__}"
        )


def variable_of(results: xarray.Dataset, name: str) -> xarray.DataArray:
    if name not in results.data_vars:
        raise checks.unknown("variable", name, results.data_vars)
    return results[name]


class Series(NamedTuple):
    where: dict[str, int]
    parts: dict[str, str]  # of its label, by dimension
    method: str

    @property
    def label(self) -> str:
        return ", ".join(self.parts.values())


def split(data: xarray.DataArray, x: str) -> Iterator[Series]:
    """A series for each combination of the dimensions that are neither `x` nor a band."""
    names = [str(name) for name in data.dims if name not in (x, *BAND_AXES)]
    if (count := math.prod(data.sizes[name] for name in names)) > MOST_SERIES:
        raise ValueError(f"{names} would give {count} series: choose some with .sel() first")

    def describe(name: str, position: int) -> str:
        value = data[name].values[position]
        along = [str(key) for key, coord in data.coords.items() if coord.dims == (name,)]
        columns = [column for column in along if column not in (name, "method", "hard", "per_step")]
        settings = ", ".join(describe(column, position) for column in columns if len(columns) <= 3)
        if name in ("algorithm", "cost", "constraint") or isinstance(value, str):
            return literal(value) + f" ({settings})" * bool(settings)
        if settings:
            return settings
        return f"{'α' if name == 'alpha' else literal(name)} = {value:.3g}"

    for positions in itertools.product(*(range(data.sizes[name]) for name in names)):
        where = dict(zip(names, positions, strict=True))
        parts = {name: describe(name, i) for name, i in where.items() if data.sizes[name] > 1}
        method = data.isel(where).coords.get("method")
        yield Series(where, parts, "" if method is None else str(method.item()))


def line_styles(series: Sequence[Series], ax: Axes) -> list[dict[str, Any]]:
    """Keywords for `ax.plot`, for each series.

    Many series that differ along several dimensions get a colour for the first, and a shade for the
    rest. The legend then explains the colours and the shades, and not every combination.
    """
    if len(series) <= _MOST_INSIDE or len(series[0].parts) < 2:
        return [
            {
                "color": colour(i),
                "linestyle": DASHES[i % 4],
                "label": it.label or literal(it.method),
            }
            for i, it in enumerate(series)
        ]
    lead = min(series[0].parts, key=lambda name: (name != "algorithm", name != "constraint"))
    hues = [it.parts[lead] for it in series]
    shades = [", ".join(text for name, text in it.parts.items() if name != lead) for it in series]
    colours = {label: colour(i) for i, label in enumerate(dict.fromkeys(hues))}
    positions = {label: i for i, label in enumerate(dict.fromkeys(shades))}

    def shaded(base: str, shade: str) -> dict[str, Any]:
        lightness = 0.65 * (1 - positions[shade] / max(1, len(positions) - 1))
        mixed = lightness + (1 - lightness) * np.array(to_rgb(base))
        return {
            "color": tuple(mixed),
            "linestyle": DASHES[(len(positions) - 1 - positions[shade]) % 4],
        }

    for label, base in colours.items():
        ax.plot([], [], color=base, label=label)
    for shade in positions:
        ax.plot([], [], label=shade, **shaded("black", shade))
    return [shaded(colours[hue], shade) for hue, shade in zip(hues, shades, strict=True)]


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def spread(
    data: xarray.DataArray, x: str, band: str = "range", log: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A band's low end, middle and high end, from the finite values over seeds and instances.

    It is the range with the median, or the mean with its 95% interval. With `log` it is geometric.
    """
    if band not in ("range", "confidence"):
        raise checks.unknown("band", band, ("range", "confidence"))
    table = data.transpose(x, ...).values.reshape(data.sizes[x], -1).astype(float)
    masked = np.ma.masked_invalid(table)
    if band == "range":
        curves = [masked.min(axis=1), np.ma.median(masked, axis=1), masked.max(axis=1)]
    else:
        count = np.maximum(masked.count(axis=1), 2)
        if log:
            masked = np.ma.log(masked)
        mean = masked.mean(axis=1)
        standard_error = masked.std(axis=1).filled(0) / np.sqrt(count - 1)
        half_width = scipy.special.stdtrit(count - 1, 0.975) * standard_error
        curves = [mean - half_width, mean, mean + half_width]
        if log:
            curves = [np.ma.exp(curve) for curve in curves]
    low, middle, high = (curve.filled(np.nan) for curve in curves)
    return low, middle, high
