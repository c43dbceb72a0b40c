"""When runs settle."""

import warnings
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import xarray


class Settling(NamedTuple):
    step: "xarray.DataArray"  # for each run; infinite if it never settles
    never: int  # how many runs never do


def distance_of(results: "xarray.Dataset") -> "xarray.DataArray":
    """The larger of |gap| and the violation. A policy that misses a limit can have any gap."""
    if not results.sizes.get("step") or "history_gap" not in results:
        raise ValueError("the results have no history_gap: sweep with record_every=")
    gap = abs(results["history_gap"])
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
    gap, steps = distance_of(results), results["step"]
    last_above = steps.where(gap > bound, 0).max("step")
    settled = steps.where((gap <= bound) & (steps > last_above), float("inf")).min("step")
    settled = settled.where(gap.notnull().any("step"))
    if "status" in results:
        settled = settled.where(results["status"] != "NONFINITE", float("inf"))
    return Settling(settled.rename("settling_step"), int((settled == float("inf")).sum()))
