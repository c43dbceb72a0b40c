"""When runs settle."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import xarray


class Settling(NamedTuple):
    step: "xarray.DataArray"  # for each run; infinite if it never settles
    never: int  # how many runs never do


def settling_step(results: "xarray.Dataset", bound: float) -> Settling:
    """The first recorded step from which |gap| stays at or under `bound`.

    The first crossing would flatter a method that oscillates. Only recorded steps are seen, so
    record often, and at an odd interval: an unstable run can look right at every even step.
    Runs with no history, such as those of `Exact`, get NaN and are not counted.
    """
    if not results.sizes.get("step") or "history_gap" not in results:
        raise ValueError("the results have no history_gap: sweep with record_every=")
    gap, steps = abs(results["history_gap"]), results["step"]
    last_above = steps.where(gap > bound, 0).max("step")
    settled = steps.where((gap <= bound) & (steps > last_above), float("inf")).min("step")
    settled = settled.where(gap.notnull().any("step"))
    if "status" in results:
        settled = settled.where(results["status"] != "NONFINITE", float("inf"))
    return Settling(settled.rename("settling_step"), int((settled == float("inf")).sum()))
