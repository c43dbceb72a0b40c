"""When runs settle."""

import warnings
from typing import TYPE_CHECKING, NamedTuple

from rescrl_jax.model import checks

if TYPE_CHECKING:
    import xarray


class Settling(NamedTuple):
    step: "xarray.DataArray"  # for each run; infinite if it never settles
    never: int  # how many runs never do


def distance_of(results: "xarray.Dataset", variable: str = "gap") -> "xarray.DataArray":
    """The larger of |gap| and the violation. A policy that misses a limit can have any gap.

    The loss stands alone, as it has paid for the soft limits that the policy misses.
    """
    if variable not in ("gap", "loss"):
        raise checks.unknown("variable", variable, ("gap", "loss"))
    if not results.sizes.get("step") or f"history_{variable}" not in results:
        needs = "record_every=" + " and record_loss=True" * (variable == "loss")
        raise ValueError(f"the results have no history_{variable}: sweep with {needs}")
    gap = abs(results[f"history_{variable}"])
    if variable == "loss":
        return gap
    if "history_violation" in results:
        return gap.where(~(results["history_violation"] > gap), results["history_violation"])
    warnings.warn(
        "history_violation was not kept, so a run that misses a limit may seem to settle",
        stacklevel=3,
    )
    return gap


def settling_step(results: "xarray.Dataset", bound: float) -> Settling:
    """The first recorded step from which |gap| and the violation both stay at or under `bound`.

    The first crossing would flatter a method that oscillates. Only recorded steps are seen, so
    record often, and at an odd interval: an unstable run can look right at every even step.
    Runs with no history, such as those of `Exact`, get NaN and are not counted.
    """
    return settling_of(distance_of(results), results, bound)


def settling_of(gap: "xarray.DataArray", results: "xarray.Dataset", bound: float) -> Settling:
    steps = results["step"]
    last_above = steps.where(gap > bound, 0).max("step")
    settled = steps.where((gap <= bound) & (steps > last_above), float("inf")).min("step")
    settled = settled.where(gap.notnull().any("step"))
    if "status" in results:
        settled = settled.where(results["status"] != "NONFINITE", float("inf"))
    return Settling(settled.rename("settling_step"), int((settled == float("inf")).sum()))
