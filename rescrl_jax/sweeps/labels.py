"""The labels of an axis of problems, costs, algorithms or rows of settings."""

import datetime
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def listed(
    given: Any, axis: str, labels: dict[str, list[Any]], label: Callable[[Any], str] | None
) -> list[Any]:
    """The items of a list, a dict or a single one. A list or a dict adds its `labels`."""
    if not isinstance(given, Mapping | list | tuple) or hasattr(given, "_fields"):
        return [given]
    if not given:
        raise ValueError(f"the {axis} axis is empty")
    if isinstance(given, Mapping):
        labels[axis] = storable(list(given), axis)
        return list(given.values())
    labels[axis] = list(range(len(given))) if label is None else [label(item) for item in given]
    if len(set(labels[axis])) < len(given):
        raise ValueError(
            f"the {axis} axis would have the labels {labels[axis]}, which repeat. Pass a dict, to "
            "give each a label of your own."
        )
    return list(given)


def storable(keys: list[Any], axis: str) -> list[Any]:
    """Labels of one kind, as netCDF needs: all numbers, all times, or else all text."""
    is_numeric = all(isinstance(key, numbers.Real | np.bool_) for key in keys)
    if is_numeric and np.asarray(keys).dtype.kind in "biuf":
        return keys
    if all(isinstance(key, datetime.datetime | np.datetime64) for key in keys):
        return keys
    texts = [_as_text(key) for key in keys]
    if len(set(texts)) < len(texts):
        raise ValueError(
            f"the {axis} axis has the labels {keys}, which are stored as text and then repeat"
        )
    return texts


def _as_text(key: object) -> str:
    if isinstance(key, tuple):
        return f"({', '.join(map(_as_text, key))})"
    # An enum of strings equals its value, so that is the text by which it can be selected.
    return str.__str__(key) if isinstance(key, str) else str(key)
