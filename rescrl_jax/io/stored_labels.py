"""Labels as JSON that preserves their structure. Reading it runs no code from the file."""

import collections
import dataclasses
import datetime
import decimal
import fractions
import functools
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from rescrl_jax.model.labels import Values, as_texts

Json = Any

# The kinds that are stored as their text, and how each is read. A subclass precedes its base.
_PARSED: dict[str, tuple[type, Callable[[str], Hashable]]] = {
    "timestamp": (pd.Timestamp, pd.Timestamp),
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
    "duration": (pd.Timedelta, pd.Timedelta),
    "fraction": (fractions.Fraction, fractions.Fraction),
    "decimal": (decimal.Decimal, decimal.Decimal),
}


class Printed(str):
    """Stands for a value of the user's own class, such as an enum, and prints as that did."""

    representation: str

    def __repr__(self) -> str:
        return self.representation


def encode_labels(labels: Sequence[Hashable]) -> list[Json]:
    encoded = list(map(_encode, labels))
    # Values of different classes may print alike.
    return encoded if len(set(decode_labels(encoded))) == len(labels) else as_texts(labels)


def decode_labels(encoded: list[Json]) -> Values:
    return Values(map(_decode, encoded))


def _encode(label: object) -> Json:
    """JSON's own values stand for themselves. Any other is a list that begins with its kind."""
    if label is None or isinstance(label, bool | np.bool_):
        return None if label is None else bool(label)
    if isinstance(label, str):
        return str.__str__(label)
    if isinstance(label, datetime.timedelta) and not isinstance(label, pd.Timedelta):
        return ["timedelta", label.days, label.seconds, label.microseconds]
    if isinstance(label, numbers.Integral) and not isinstance(label, np.timedelta64):
        return int(label)
    if isinstance(label, float | np.floating):
        return float(label)
    if isinstance(label, tuple) and hasattr(label, "_fields"):
        return ["namedtuple", type(label).__name__, label._fields, *map(_encode, label)]
    if isinstance(label, tuple | frozenset):
        return ["tuple" if isinstance(label, tuple) else "frozenset", *map(_encode, label)]
    if dataclasses.is_dataclass(label):
        fields = [field.name for field in dataclasses.fields(label)]
        parts = (_encode(getattr(label, name)) for name in fields)
        is_ordered = type(label).__lt__ is not object.__lt__  # type: ignore[operator]
        return ["dataclass", type(label).__qualname__, fields, is_ordered, *parts]
    for name, (kind, _) in _PARSED.items():
        if isinstance(label, kind):
            return [name, str(label)]
    return ["printed", str(label), repr(label)]


def _decode(encoded: Json) -> Hashable:
    match encoded:
        case None | bool() | int() | float() | str():
            return encoded
        case ["tuple", *parts]:
            return tuple(map(_decode, parts))
        case ["frozenset", *parts]:
            return frozenset(map(_decode, parts))
        case ["namedtuple", name, fields, *parts]:
            return _named_tuple(name, tuple(fields))(*map(_decode, parts))
        case ["dataclass", name, fields, is_ordered, *parts]:
            return _dataclass(name, tuple(fields), is_ordered)(*map(_decode, parts))
        case ["timedelta", *parts]:
            return datetime.timedelta(*parts)
        case ["printed", text, str(representation)]:
            label = Printed(text)
            label.representation = representation
            return label
        case [str(kind), str(text)] if kind in _PARSED:
            return _PARSED[kind][1](text)
    raise ValueError(f"{encoded!r:.60} is not a valid label")


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> type:
    return collections.namedtuple(name, fields, rename=True)


@functools.cache
def _dataclass(name: str, fields: tuple[str, ...], is_ordered: bool) -> type:
    def equals(label: object, other: object) -> bool:
        """It also equals an instance of the user's own class, which hashes alike."""
        missing = object()
        return type(other).__qualname__ == name and all(
            getattr(label, field) == getattr(other, field, missing) for field in fields
        )

    kind = dataclasses.make_dataclass("Label", map(str, fields), frozen=True, order=is_ordered)
    kind.__eq__ = equals  # type: ignore[assignment, method-assign]
    kind.__qualname__ = name
    return kind
