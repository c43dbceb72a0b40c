"""What a problem calls its states, its actions and its goal. No solver reads any of it."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rescrl_jax.model import checks

Names = Sequence[Any] | None


class Values(tuple):
    """Distinct labels that stay the hashable values that they are. Any others become text."""


class LazyValues(Sequence):
    """The same, made when they are first read. That can take longer than solving."""

    def __init__(self, count: int, make: Callable[[], Iterable[Any]]) -> None:
        self._count, self._made = count, functools.cache(lambda: tuple(make()))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._made()[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._made())


def are_values(names: Any) -> bool:
    return isinstance(names, Values | LazyValues)


@dataclass(frozen=True)
class Notes:
    """What a report needs to know of where a problem came from."""

    goal: str = "reward"
    sign: int = 1  # −1 if the reward is minus the goal
    # In continuous time, the limits whose signals are earned by the unit of time, and "reward".
    accruing: frozenset[str] | None = None
    logged: Any = field(default=None, compare=False)  # (state, action) the rows of its log
    chances: frozenset[str] = frozenset()  # the limits that `chance_limit` made
    # By the name of the latest of those, the constraint whose place it took.
    at_risk: Mapping[str, Any] = field(default_factory=dict, compare=False)


def labels_at(names: Names, numbers: Any) -> np.ndarray:
    """The labels of these states or actions, in one row. With no labels they keep their numbers."""
    numbers = np.ravel(numbers)
    return numbers if names is None else np.fromiter(names, object, len(names))[numbers]


def as_texts(labels: Any) -> list[str]:
    """For a file. They stay distinct."""
    texts = list(map(str, labels))
    return texts if len(set(texts)) == len(texts) else list(map(repr, labels))


def several(given: Any) -> list[Any]:
    """One label, or a collection of them. A tuple is one label."""
    is_many = isinstance(given, list | set | range | np.ndarray)
    return [] if given is None else list(given) if is_many else [given]


def numbers_of(names: Any, labels: list[Any], what: str) -> list[int]:
    """Where these labels are among the names. Each may also be given as its text."""
    places = {name: number for number, name in enumerate(names)} if labels else {}
    if any(label not in places for label in labels):
        places = {str(name): number for name, number in places.items()} | places
    for label in labels:
        if label not in places:
            raise checks.unknown(what, label, names)
    return [places[label] for label in labels]


def parts_of(label: Any, name: str) -> dict[str, Any]:
    """The parts of a named tuple or a dataclass by their names, and of a tuple as NAME_0, …"""
    if dataclasses.is_dataclass(label):
        named = {own.name: getattr(label, own.name) for own in dataclasses.fields(label)}
    elif isinstance(label, tuple):
        numbered = (f"{name}_{i}" for i in range(len(label)))
        named = dict(zip(getattr(label, "_fields", numbered), label, strict=True))
    else:
        return {}
    parts = dict(named)
    for key, value in named.items():
        for inner, own in parts_of(value, key).items():
            parts[inner if inner == key or inner not in parts else f"{key}_{inner}"] = own
    return parts
