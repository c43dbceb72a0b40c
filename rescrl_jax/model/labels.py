"""What a problem calls its states and its actions. No solver reads any of it."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rescrl_jax.batching.cache import digest
from rescrl_jax.model import checks

Names = Sequence[Any] | None


class Values(tuple):
    """Distinct labels that stay the hashable values that they are. Any others become text."""


class LazyValues(Sequence):
    """The same, made when they are first read. That can take longer than solving."""

    def __init__(self, count: int, make: Callable[[], Iterable[Any]]) -> None:
        self._count = count
        self._made = functools.cache(lambda: tuple(make()))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int | slice) -> Any:
        return self._made()[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._made())

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Values, (self._made(),)


class Slots(Sequence):
    """The actions of a model in which each state has a few of very many names.

    A column of the problem's tables is then a slot, whose action depends on the state. As a
    sequence these are the slots' numbers, and `action_labels` gives the names.
    """

    def __init__(self, names: Sequence[Any], table: np.ndarray) -> None:
        self.names = names
        self.table = table  # (state, slot) an index of `names`, or −1 for an empty slot

    def __len__(self) -> int:
        return self.table.shape[1]

    def __getitem__(self, index: int | slice) -> Any:
        return range(len(self))[index]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Slots):
            return False
        return tuple(self.names) == tuple(other.names) and np.array_equal(self.table, other.table)

    def __hash__(self) -> int:
        return hash(self.table.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """What a run's arrays are indexed by. None stands for positions."""

    states: Names = None
    actions: Names = None
    constraints: Names = None
    # See `Training`. JAX does not compare it, so that solutions can be stacked.
    trained_on: str | None = dataclasses.field(default=None, repr=False)
    # On an environment, what a plot needs to draw the thresholds. JAX does not compare it either.
    units: str | None = dataclasses.field(default=None, repr=False)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Labels):
            return NotImplemented
        axes = "states", "actions", "constraints"
        return all(are_same(getattr(self, axis), getattr(other, axis)) for axis in axes)

    def __hash__(self) -> int:
        return hash(tuple(self.constraints or ()))


def are_values(names: object) -> bool:
    return isinstance(names, Values | LazyValues | Slots)


def action_labels(names: Names, states: ArrayLike, actions: ArrayLike) -> np.ndarray:
    """The labels of the actions of these (state, action) pairs, in one row.

    `names` is a problem's `action_names`. An empty slot has the label None.
    """
    states, actions = np.broadcast_arrays(states, actions)
    if isinstance(names, Slots):
        return labels_at([*names.names, None], names.table[states, actions])
    return labels_at(names, actions)


def labels_at(names: Names, numbers: ArrayLike) -> np.ndarray:
    """The labels of these states or actions, in one row. With no labels they keep their numbers."""
    numbers = np.ravel(numbers)
    return numbers if names is None else np.fromiter(names, object, len(names))[numbers]


def as_texts(labels: Collection[object]) -> list[str]:
    """For a file. They stay distinct."""
    texts = list(map(str, labels))
    return texts if len(set(texts)) == len(texts) else list(map(repr, labels))


def numbering_of(states: Names, actions: Names) -> str:
    """A digest of the labels in their order. Labels that are only the numbers count as none."""

    def texts(names: Names) -> list[str] | None:
        if names is None or isinstance(names, Slots) or list(names) == list(range(len(names))):
            return None
        return as_texts(names)

    return digest(texts(states), texts(actions))


def several(given: object) -> list[Any]:
    """One label, or a collection of them. A tuple is one label."""
    if given is None:
        return []
    return list(given) if isinstance(given, list | set | range | np.ndarray) else [given]


def are_same(first: Names, second: Names) -> bool:
    if first is second or first is None or second is None:
        return first is second
    if isinstance(first, Slots) or isinstance(second, Slots):
        return first == second
    return len(first) == len(second) and tuple(first) == tuple(second)


def positions_of(names: Sequence[Any], labels: Sequence[Any]) -> np.ndarray:
    """Where these labels are among the names, or −1. Either may also be the other's text."""
    numbers = {name: number for number, name in enumerate(names)} if len(labels) else {}
    positions = np.array([numbers.get(label, -1) for label in labels], int)
    # A file keeps a value of the user's own class as something else, which prints alike.
    if len(missing := np.flatnonzero(positions < 0)):
        by_text = {str(name): number for name, number in numbers.items()}
        positions[missing] = [by_text.get(str(labels[i]), -1) for i in missing.tolist()]
    return positions


def numbers_of(names: Any, labels: list[Any], what: str) -> list[int]:
    positions = positions_of(names, labels)
    if (positions < 0).any():
        raise checks.unknown(what, labels[positions.argmin()], names)
    return positions.tolist()


def parts_of(label: object, name: str) -> dict[str, Any]:
    """The parts of a named tuple or a dataclass by their names, and of a tuple as NAME_0, …"""
    if dataclasses.is_dataclass(label):
        named = {field.name: getattr(label, field.name) for field in dataclasses.fields(label)}
    elif isinstance(label, tuple):
        numbered = (f"{name}_{i}" for i in range(len(label)))
        named = dict(zip(getattr(label, "_fields", numbered), label, strict=True))
    else:
        return {}
    parts = dict(named)
    for key, value in named.items():
        for inner_key, inner_value in parts_of(value, key).items():
            is_free = inner_key == key or inner_key not in parts
            parts[inner_key if is_free else f"{key}_{inner_key}"] = inner_value
    return parts
