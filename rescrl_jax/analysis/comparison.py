"""Comparing methods, each at its best value of one setting."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rescrl_jax.analysis.settling import distance_of, settling_step

if TYPE_CHECKING:
    import pandas
    import xarray


class Comparison(NamedTuple):
    best: "xarray.Dataset"  # the runs at the best values, which are a coordinate
    table: "pandas.DataFrame"  # a row for each method and problem


def compare(results: "xarray.Dataset", axis: str, bound: float) -> Comparison:
    """The best value settles under `bound` soonest, as a median over seeds.

    Where none does, it is the one whose gap, or violation if that is larger, is least
    over the last fifth of the records.
    """
    import xarray

    if "algorithm" in results.dims and "history_gap" in results:  # a direct method has no history
        others = set(results["history_gap"].dims) - {"algorithm"}
        results = results.isel(algorithm=results["history_gap"].notnull().any(others).values)
    if "seed" not in results.dims:
        results = results.expand_dims("seed")
    steps, gaps = settling_step(results, bound).step, distance_of(results)
    # A run that stopped early, or that is shorter than others, has no later records.
    place = gaps.notnull().cumsum("step")
    late = gaps.where(place > 0.8 * place.max("step")).fillna(-1).max("step")
    late = late.where(late >= 0, np.inf)
    if "status" in results:
        late = late.where(results["status"] != "NONFINITE", np.inf)
    steps = steps.fillna(np.inf)
    medians = xarray.Dataset({"steps": steps, "gap": late}).quantile(0.5, "seed", method="higher")
    soonest = medians["steps"] == medians["steps"].min(axis)
    chosen = medians["gap"].clip(max=1e300).where(soonest, np.inf).argmin(axis)
    chosen = chosen.drop_vars("quantile")  # type: ignore[union-attr]
    columns = {
        "median steps": medians["steps"],
        "seeds that settle": (steps < np.inf).sum("seed"),
        "median late gap": medians["gap"],
    }
    found = xarray.Dataset(columns).drop_vars("quantile").isel({axis: chosen})
    order = sorted(found.dims, key=lambda name: name != "instance")
    table = (
        found.to_dataframe(order).reset_index()
        if order
        else found.expand_dims("row").to_dataframe()
    )
    settings = [name for name, own in results.coords.items() if own.dims == (axis,)]
    return Comparison(results.isel({axis: chosen}), table[[*order, *settings, *columns]])
