"""The variables of a sweep's Dataset: their names, dimensions and place in a Solution."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rescrl_jax.core.recording import SPENT
from rescrl_jax.core.solution import (
    CONSTRAINT_FIELDS,
    OF_ESTIMATES,
    OPTIMAL,
    Average,
    History,
    Solution,
)
from rescrl_jax.model import checks

if TYPE_CHECKING:
    import xarray

MIXTURE = ("mixture_weights", "mixture_actions")


def _names(kind: type, prefix: str = "") -> list[str]:
    skipped = (
        "history",
        "average",
        "step",
        "metrics",
        "parameters",
        "labels",
        "mixture",
        *OF_ESTIMATES,
    )
    return [prefix + field.name for field in dataclasses.fields(kind) if field.name not in skipped]


_RECORDED = _names(History, "history_")
_AVERAGED = _names(Average, "average_")
RECORDED_AVERAGES = [f"history_{name}" for name in _AVERAGED if name != "average_policy"]
_OF_AVERAGES = [*_AVERAGED, *RECORDED_AVERAGES]
_STANDARD = {*_names(Solution), *_RECORDED, *_AVERAGED, *RECORDED_AVERAGES, *OF_ESTIMATES}
_STANDARD.add(f"history_{SPENT}")


def choose_variables(
    keep: Iterable[str] | None,
    history: bool,
    average: bool,
    others: Sequence[str] = (),
    has_table: bool = True,
) -> list[str]:
    available = _names(Solution) + _RECORDED * history + _AVERAGED * average + list(others)
    if not has_table:
        available = [name for name in available if name not in ("policy", "history_policy")]
    if keep is None:
        return [name for name in available if name != "history_policy"]
    keep = [keep] if isinstance(keep, str) else list(keep)
    keep = ["status" if name == "is_optimal" else name for name in keep]  # which it follows from
    if not keep:
        raise ValueError("keep is empty, so nothing would be stored")
    for name in keep:
        if name not in available and name in {*_RECORDED * (not history), *_OF_AVERAGES}:
            needs = "average=True" if name in _AVERAGED else "record_average=True"
            needs = "record_every" if name in _RECORDED else needs
            raise ValueError(f"keep has {name!r}, which needs {needs}")
        if name not in available:
            raise checks.unknown("variable to keep:", name, available)
    return [name for name in available if name in keep]


def dimensions_of(name: str, has_horizon: bool) -> tuple[str, ...]:
    """Those that follow the sweep's own axes."""
    if name in MIXTURE:
        return ("draw", "state")[: 1 + MIXTURE.index(name)]
    if name == "parameters":
        return ("parameter",)
    steps = ("step",) * name.startswith("history_")
    field = name.removeprefix("history_").removeprefix("average_") if name in _STANDARD else ""
    if field == "policy":
        return *steps, *("time",) * has_horizon, "state", "action"
    return *steps, *("constraint",) * field.startswith(CONSTRAINT_FIELDS)


def value_of(source: Solution | History, name: str) -> np.ndarray | None:
    """None if this run has no such variable."""
    holder: Any = source
    if name.startswith("history_"):
        history = source.history if isinstance(source, Solution) else source
        return None if history is None else value_of(history, name.removeprefix("history_"))
    if name in MIXTURE and isinstance(source, Solution):
        holder, name = source.held_mixture, name.removeprefix("mixture_")
    elif name.startswith("average_"):
        holder, name = source.average, name.removeprefix("average_")
    value = (getattr(holder, "metrics", None) or {}).get(name, getattr(holder, name, None))
    return None if value is None else np.asarray(value)


def needs_judge(name: str, method_metrics: Collection[str]) -> bool:
    """Whether it is a field of a record that a tabular method's iterate does not have itself."""
    field = name.removeprefix("history_")
    is_plain = field.startswith(("relaxation", "multiplier", "policy")) and name in _STANDARD
    return field != name and not (is_plain or field in ("regret", *method_metrics))


def with_is_optimal(results: "xarray.Dataset") -> "xarray.Dataset":
    """It follows from the status, so a checkpoint and an older file need not hold it."""
    if "status" not in results or "is_optimal" in results:
        return results
    return results.assign(is_optimal=results["status"].isin([status.name for status in OPTIMAL]))
