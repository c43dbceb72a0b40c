"""The one picture that `rescrl run` draws of any sweep."""

import math

import xarray
from matplotlib.figure import Figure

from rescrl_jax.configs.schema import Plot
from rescrl_jax.io.results import run_axes
from rescrl_jax.plots import style
from rescrl_jax.plots.convergence import plot_convergence
from rescrl_jax.plots.sweeps import along, default_axis, plot_sweep

_MOST_SERIES = 12


def shown_part(results: xarray.Dataset, options: Plot) -> tuple[xarray.Dataset, str, str | None]:
    """As much as one plot can show, its x axis, and its variable if any can be drawn."""
    if not run_axes(results):
        results = results.expand_dims(algorithm=[results["method"].item()])
    x = options.x or default_axis(results) or run_axes(results)[0]
    drawable = [
        str(name)
        for name, data in results.data_vars.items()
        if data.size
        and data.dtype.kind in "fi"
        and not ({"state", "step", "draw", "parameter"} - {x}) & set(data.dims)
    ]
    ranked = sorted(drawable, key=lambda name: (name != "relaxation", name != "reward_value"))
    results = along(results, x)[0]
    return _thinned(results, x), x, ranked[0] if ranked else None


def _thinned(results: xarray.Dataset, x: str) -> xarray.Dataset:
    """Fix the longest other axes at their middle values, until the series are few enough."""
    splitting = {*run_axes(results), "constraint"} - {x, *style.BAND_AXES}
    sizes = {name: size for name, size in results.sizes.items() if name in splitting}
    while math.prod(sizes.values()) > _MOST_SERIES:
        longest = max(
            sizes, key=lambda name: (name not in ("constraint", "algorithm"), sizes[name])
        )
        results = results.isel({longest: sizes.pop(longest) // 2})
    return results


def overview(results: xarray.Dataset, exact: xarray.Dataset | None, options: Plot) -> Figure:
    shown, x, variable = shown_part(results, options)
    is_judged = results.attrs.get("criterion") != "environment"
    recorded = options.variable if is_judged else "objective"
    with_history = f"history_{recorded}" in results and results.sizes["step"] > 0
    figure, axes = style.new_figure(2 if variable and with_history else 1)
    if variable:
        if exact is not None:
            fixed = [
                name
                for name in ("constraint", "cost")
                if name in exact.dims and name not in shown.dims
            ]
            exact = exact.sel({name: shown[name].item() for name in fixed})
        plot_sweep(
            shown, axes[0], variable=variable, x=x, log=options.log, exact=exact, band=options.band
        )
        axes[0].set_title(_fixed_values(results, shown), fontsize="small")
    if with_history:
        ends = sorted({0, shown.sizes[x] // 2, shown.sizes[x] - 1})
        some = _thinned(shown.isel({x: ends}), "step")
        plot_convergence(some, axes[-1], variable=recorded, band=options.band, x=options.against)
        axes[-1].set_title(_fixed_values(results, some), fontsize="small")
    elif not variable:
        axes[0].text(0.5, 0.5, "No variable that can be drawn was kept.", ha="center")
    figure.suptitle(style.literal(options.title))
    return figure


def _fixed_values(whole: xarray.Dataset, part: xarray.Dataset) -> str:
    fixed = [name for name in whole.dims if name not in part.dims and not part[name].ndim]
    return style.literal(", ".join(f"{name} = {part[name].item()}" for name in fixed))
