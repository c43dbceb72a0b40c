"""The thresholds and scales of a Dataset's runs, as far as its variables and attributes tell."""

import json

import numpy as np
import xarray


def _by_constraint(results: xarray.Dataset, key: str) -> xarray.DataArray:
    """One entry of the attribute `constraint_units`. It is NaN where that is not known."""
    units = json.loads(results.attrs.get("constraint_units", "{}"))
    names = results["constraint"]
    values = [units.get(name, {}).get(key) for name in names.values.ravel().tolist()]
    return names.copy(data=np.array(values, float).reshape(names.shape))


def thresholds_of(results: xarray.Dataset) -> xarray.DataArray | None:
    """As totals, before any relaxation."""
    if not {"relaxed_thresholds", "relaxation", "constraint"} <= set(results.variables):
        return None
    relaxed = results["relaxed_thresholds"] * _by_constraint(results, "steps")
    return relaxed - _by_constraint(results, "sign") * results["relaxation"]


def distinct_thresholds(results: xarray.Dataset) -> list[float]:
    """Of one constraint. They are recovered from rounded numbers, so few digits count."""
    if (thresholds := thresholds_of(results)) is None:
        return []
    values = thresholds.values[np.isfinite(thresholds.values)]
    noise = 1e-5 * np.nan_to_num(abs(results["relaxation"].values)).max(initial=0)
    return sorted({float(f"{value:.4g}") * (abs(value) > noise) for value in values})


def in_scales(results: xarray.Dataset) -> tuple[xarray.Dataset, str]:
    """With ξ in the units in which the cost measures it, and words that say which those are."""
    if "constraint" not in results.variables:
        return results, ""
    scales, is_relative = (_by_constraint(results, key) for key in ("scale", "relative"))
    if (thresholds := thresholds_of(results)) is not None:
        scales = scales.where(is_relative != 1, abs(thresholds))
    if scales.isnull().any() or (scales == 1).all():
        return results, ""
    names = {"relaxation", "relaxation_min", "relaxation_max"} & set(map(str, results))
    scaled = results.assign({name: results[name] / scales.where(scales > 0, 1) for name in names})
    return scaled, " / |threshold|" if (is_relative == 1).all() else " / scale"
