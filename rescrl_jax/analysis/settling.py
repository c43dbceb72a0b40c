"""Settling times: the step from which a run's error stays under a bound."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rescrl_jax.core.changes import changes_of
from rescrl_jax.model import checks

if TYPE_CHECKING:
    import xarray


class Settling(NamedTuple):
    step: "xarray.DataArray"  # for each run; infinite if it never settles
    never: int  # how many runs never do


def distance_of(results: "xarray.Dataset", variable: str = "gap") -> "xarray.DataArray":
    """The larger of the violation and |gap| or the loss, which an infeasible policy can make small.

    If every constraint is soft the loss is used alone, as it includes the cost of any violation.
    """
    if not hasattr(results, "data_vars"):
        raise ValueError(
            f"the results must be a Dataset from sweep, not a {type(results).__name__}"
        )
    if variable not in ("gap", "loss"):
        raise checks.unknown("variable", variable, ("gap", "loss"))
    if not results.sizes.get("step") or f"history_{variable}" not in results:
        needs = "record_every=" + " and record_loss=True" * (variable == "loss")
        raise ValueError(f"the results have no history_{variable}: sweep with {needs}")
    if results.attrs.get("criterion") == "environment":
        raise ValueError("an environment has no certificate, so its runs have no gap to settle")
    distance = abs(results[f"history_{variable}"])
    can_miss = _may_have_hard_limits(results) if variable == "loss" else True
    if not np.any(can_miss) or results.sizes.get("constraint") == 0:
        return distance
    if "history_violation" not in results:
        raise ValueError(
            "the results have no history_violation, without which a run that violates a hard "
            "constraint would seem to settle. Add it to the sweep's keep."
        )
    violation = results["history_violation"]
    return distance.where(~((violation > distance) & can_miss), violation)


def _may_have_hard_limits(results: "xarray.Dataset") -> "xarray.DataArray | bool":
    """By problem and cost. Format 3 and earlier do not say, but a relaxed constraint is soft."""
    if "hard" in results.coords and "constraint" in results.dims:
        return results["hard"].any("constraint").reset_coords(drop=True)
    relaxation = results.get("relaxation", results.get("history_relaxation"))
    if relaxation is None or "constraint" not in relaxation.dims:
        return True
    runs = set(relaxation.dims) - {"instance", "cost", "constraint"}
    is_soft = (abs(relaxation) > 0).any(runs)
    is_present = relaxation.notnull().any(runs)
    return (is_present & ~is_soft).any("constraint")


def settling_step(
    results: "xarray.Dataset", bound: float, *, since_change: bool = False
) -> Settling:
    """The first recorded step from which |gap| and the violation both stay at or under `bound`.

    The first crossing would favour a method that oscillates. Only recorded steps are seen, so
    record often, and at an odd interval: an unstable run can look converged at every even step.
    Runs with no history, such as those of `Exact`, get NaN and are not counted.

    With `since_change`, steps are counted from the sweep's latest warm start, which gives the
    recovery time.
    """
    distance = distance_of(results)
    if not since_change:
        return settling_of(distance, results, bound)
    if not (changes := changes_of(results)):
        raise ValueError("the results have no change to count from: sweep with start=")
    is_later = results["step"] > changes[-1]
    if not is_later.any():
        raise ValueError("the results have no record since the change: lower record_every")
    settled = settling_of(distance.sel(step=is_later), results.sel(step=is_later), bound)
    return settled._replace(step=settled.step - changes[-1])


def settling_of(gap: "xarray.DataArray", results: "xarray.Dataset", bound: float) -> Settling:
    steps = results["step"]
    last_above = steps.where(gap > bound, 0).max("step")
    settled = steps.where((gap <= bound) & (steps > last_above), float("inf")).min("step")
    settled = settled.where(gap.notnull().any("step"))
    if "status" in results:
        settled = settled.where(results["status"] != "NONFINITE", float("inf"))
    return Settling(settled.rename("settling_step"), int((settled == float("inf")).sum()))
