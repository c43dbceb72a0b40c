"""An algorithm's numeric settings: those of its fields, its schedule and any algorithm inside it.

A field's metadata may say that it is "static", that it is "by_constraint", or that it "wraps"
another algorithm.
"""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rescrl_jax.core.protocol import Algorithm
from rescrl_jax.core.schedule import Schedule
from rescrl_jax.model import checks

BY_CONSTRAINT = {"by_constraint": True}
NOT_NUMBERS = {"schedule", "policy", "algorithm", "network"}  # whose None stands for no number


def _fields(algorithm: object) -> tuple[dataclasses.Field, ...]:
    return dataclasses.fields(algorithm) if dataclasses.is_dataclass(algorithm) else ()


def layers(algorithm: Algorithm) -> list[Any]:
    """The algorithm, and then those that it wraps."""
    inner = [getattr(algorithm, f.name) for f in _fields(algorithm) if f.metadata.get("wraps")]
    return [algorithm, *(layer for wrapped in inner for layer in layers(wrapped))]


def numeric_fields(algorithm: Algorithm, constraints: Sequence[str] = ()) -> dict[str, bool]:
    """The settings that can be swept, and whether each is static."""
    found: dict[str, bool] = {}
    for layer in reversed(layers(algorithm)):
        for field in _fields(layer):
            name = field.name
            value = getattr(layer, name)
            scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
            if field.metadata.get("by_constraint"):
                found[name] = False
                found |= {f"{name}.{constraint}": False for constraint in constraints}
            elif isinstance(value, Schedule):
                found |= {f"{name}.{number}": False for number in value.numbers}
            elif (scalar and not isinstance(value, bool)) or (
                value is None and name not in NOT_NUMBERS
            ):
                found[name] = bool(field.metadata.get("static"))
    return found


def setting_of(algorithm: Algorithm, name: str) -> Any:
    """None if it has no such setting."""
    values = (getattr(layer, name) for layer in layers(algorithm) if hasattr(layer, name))
    return next(values, None)


def with_settings(algorithm: Any, values: Mapping[str, Any]) -> Any:
    """Each value goes to the outermost layer that has that field."""
    fields = _fields(algorithm)
    changes = {f.name: values[f.name] for f in fields if f.name in values}
    if rest := {name: value for name, value in values.items() if name not in changes}:
        (inner,) = (f.name for f in fields if f.metadata.get("wraps"))
        changes[inner] = with_settings(getattr(algorithm, inner), rest)
    return dataclasses.replace(algorithm, **changes) if changes else algorithm


def by_constraint(algorithm: Algorithm) -> dict[str, Any]:
    """The settings that may differ between constraints, where they are set."""
    given = {
        field.name: getattr(layer, field.name)
        for layer in layers(algorithm)
        for field in _fields(layer)
        if field.metadata.get("by_constraint")
    }
    return {name: value for name, value in given.items() if value is not None}


def for_constraints(algorithm: Algorithm, names: Sequence[str]) -> Any:
    """With each of those as a checked array: one number, or one for each constraint in order."""
    given = by_constraint(algorithm).items()
    checked = {setting: checks.for_each(value, names, setting) for setting, value in given}
    return with_settings(algorithm, checked)


def with_constraints_kept(algorithm: Algorithm, kept: Sequence[int]) -> Any:
    given = by_constraint(algorithm).items()
    selected = {setting: value[list(kept)] for setting, value in given if np.ndim(value)}
    return with_settings(algorithm, selected)
