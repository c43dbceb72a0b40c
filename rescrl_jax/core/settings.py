"""An algorithm's numeric settings: those of its fields, its schedule and any algorithm inside it.

A field's metadata may say that it is "static", that it is "by_constraint", or that it "wraps"
another algorithm.
"""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rescrl_jax.core.schedule import Schedule
from rescrl_jax.model import checks

BY_CONSTRAINT = {"by_constraint": True}
NOT_NUMBERS = {"schedule", "policy", "algorithm"}  # fields whose None does not stand for a number


def _fields(algorithm: Any) -> tuple[dataclasses.Field, ...]:
    return dataclasses.fields(algorithm) if dataclasses.is_dataclass(algorithm) else ()


def layers(algorithm: Any) -> list[Any]:
    """The algorithm, and then those that it wraps."""
    inner = [getattr(algorithm, f.name) for f in _fields(algorithm) if f.metadata.get("wraps")]
    return [algorithm, *(layer for own in inner for layer in layers(own))]


def numeric_fields(algorithm: Any, constraints: Sequence[str] = ()) -> dict[str, bool]:
    """The settings that can be swept, and whether each is static."""
    found: dict[str, bool] = {}
    for layer in reversed(layers(algorithm)):
        for field in _fields(layer):
            value, name = getattr(layer, field.name), field.name
            scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
            if field.metadata.get("by_constraint"):
                found |= dict.fromkeys([name, *(f"{name}.{own}" for own in constraints)], False)
            elif isinstance(value, Schedule):
                found |= {f"{name}.{own}": False for own in value.numbers}
            elif (scalar and not isinstance(value, bool)) or (
                value is None and name not in NOT_NUMBERS
            ):
                found[name] = bool(field.metadata.get("static"))
    return found


def setting_of(algorithm: Any, name: str) -> Any:
    """None if it has no such setting."""
    return next((getattr(own, name) for own in layers(algorithm) if hasattr(own, name)), None)


def with_settings(algorithm: Any, values: Mapping[str, Any]) -> Any:
    """Each value goes to the outermost layer that has that field."""
    fields = _fields(algorithm)
    changes = {f.name: values[f.name] for f in fields if f.name in values}
    if rest := {name: value for name, value in values.items() if name not in changes}:
        (inner,) = (f.name for f in fields if f.metadata.get("wraps"))
        changes[inner] = with_settings(getattr(algorithm, inner), rest)
    return dataclasses.replace(algorithm, **changes) if changes else algorithm


def by_constraint(algorithm: Any) -> dict[str, Any]:
    """The settings that may differ between constraints, where they are set."""
    fields = ((own, f) for own in layers(algorithm) for f in _fields(own))
    given = {f.name: getattr(own, f.name) for own, f in fields if f.metadata.get("by_constraint")}
    return {name: value for name, value in given.items() if value is not None}


def for_constraints(algorithm: Any, names: Sequence[str]) -> Any:
    """With each of those as a checked array: one number, or one for each constraint in order."""
    given = by_constraint(algorithm).items()
    return with_settings(algorithm, {n: checks.for_each(value, names, n) for n, value in given})


def with_constraints_kept(algorithm: Any, kept: Sequence[int]) -> Any:
    given = by_constraint(algorithm).items()
    return with_settings(algorithm, {n: value[list(kept)] for n, value in given if np.ndim(value)})
