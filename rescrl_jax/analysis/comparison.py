"""Comparing methods, each at its best setting."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rescrl_jax.algorithms import registry
from rescrl_jax.analysis.settling import distance_of, settling_of
from rescrl_jax.model import checks

if TYPE_CHECKING:
    import pandas
    import xarray


@dataclass(frozen=True)
class Comparison:
    best: "xarray.Dataset"  # the reported runs at the best settings, which are coordinates
    table: "pandas.DataFrame"  # a row for each method and problem
    bound: float
    variable: str


def compare(
    results: "xarray.Dataset",
    axis: str,
    bound: float = 1e-6,
    *,
    variable: str = "gap",
    tuning_seeds: Iterable[int] | None = None,
) -> Comparison:
    """Find each method's best setting on each problem, and how it does there.

    The best setting has the lowest median settling step over seeds (see `settling_step`). If none
    settles under `bound`, it is the one with the lowest error over the last fifth of the records.

    Args:
        results: from a sweep with `record_every`.
        axis: a swept setting, or a list of settings.
        bound: as in `settling_step`.
        variable: "gap", or "loss" from `record_loss`. The violation counts too, so a run that
            violates a hard constraint has not settled.
        tuning_seeds: choose on these seeds, and report on the others. Choosing and reporting on
            the same ones is biased in favour of a noisy method.
    """
    bound = float(checks.single(checks.non_negative(bound, "bound"), "bound"))
    axes = set(distance_of(results, variable).dims) - {"step", "seed"}
    if axis not in axes:
        raise checks.unknown("axis", axis, axes)
    known = results[f"history_{variable}"].notnull()
    if not known.any():
        why = "Exact is not iterative, and the loss is undefined if hard constraints are infeasible"
        raise ValueError(f"no run has a {variable} to compare: {why}")
    if "algorithm" in results.dims:  # a direct method has no history
        results = results.isel(algorithm=known.any(set(known.dims) - {"algorithm"}).values)
    results = results if "seed" in results.dims else results.expand_dims("seed")
    tuning, reported = _split(results, tuning_seeds)
    scores = _scores(tuning, bound, variable)
    steps, _, late = scores.data_vars.values()
    # The fewest steps win, and the late distance breaks ties. The clip keeps ∞ for the others.
    chosen: Any = late.clip(max=1e300).where(steps == steps.min(axis), np.inf).argmin(axis)
    scores = scores if reported is tuning else _scores(reported, bound, variable)
    found = scores.isel({axis: chosen})
    order = sorted(found.dims, key=lambda name: name != "instance")
    if order:
        table = found.to_dataframe(order).reset_index()
    else:
        table = found.expand_dims("row").to_dataframe()
    settings = [str(name) for name, coord in results.coords.items() if coord.dims == (axis,)]
    if "method" in table:
        for name in settings:
            table[name] = table[name].mask([_lacks(method, name) for method in table["method"]])
    table = table[[*order, *settings, *found.data_vars]]
    return Comparison(reported.isel({axis: chosen}), table, bound, variable)


def _split(
    results: "xarray.Dataset", seeds: Iterable[int] | None
) -> tuple["xarray.Dataset", "xarray.Dataset"]:
    if seeds is None:
        return results, results
    seeds = list(seeds)
    swept = results["seed"].values
    if not seeds or not set(seeds) < set(swept):
        raise ValueError(
            f"tuning_seeds is {seeds}, but must be some, and not all, of the sweep's seeds"
        )
    return results.isel(seed=np.isin(swept, seeds)), results.isel(seed=~np.isin(swept, seeds))


def _scores(results: "xarray.Dataset", bound: float, variable: str) -> "xarray.Dataset":
    gaps = distance_of(results, variable)
    steps = settling_of(gaps, results, bound).step.fillna(np.inf)
    # A run that stopped early, or that is shorter than others, has no later records.
    record_number = gaps.notnull().cumsum("step")
    late = gaps.where(record_number > 0.8 * record_number.max("step")).fillna(-1).max("step")
    late = late.where(late >= 0, np.inf)
    if "status" in results:
        late = late.where(results["status"] != "NONFINITE", np.inf)

    def median(by_seed: "xarray.DataArray") -> "xarray.DataArray":
        return by_seed.quantile(0.5, "seed", method="higher").drop_vars("quantile")

    others = {
        "seeds that settle": (steps < np.inf).sum("seed"),
        f"median late {variable}": median(late),
    }
    return median(steps).to_dataset(name="median steps").assign(others)


def _lacks(method: str, setting: str) -> bool:
    """Whether this is a built-in method, and the setting one that only other methods have."""

    def has_it(entry: registry.Entry) -> bool:
        return setting.partition(".")[0] in {
            field.name for field in dataclasses.fields(entry.load())
        }

    entry = registry.find(method)
    return entry is not None and not has_it(entry) and any(map(has_it, registry.ALGORITHMS))
