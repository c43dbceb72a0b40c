"""Pytrees that a compiled program cannot mistake for one another.

`jax.jit` finds a compiled program by the tree structure of its arguments. Two classes registered by
`jax.tree_util.register_dataclass` with the same fields have equal structures, so one is sometimes
handed the other's program. Nor does a structure change when a function that it holds is edited.
"""

import dataclasses
import inspect
import numbers
from collections.abc import Hashable, Iterator
from types import CodeType
from typing import Any, TypeVar

import jax

T = TypeVar("T")
_PACKAGE = __name__.partition(".")[0]


def pytree(kind: type[T]) -> type[T]:
    """Like `register_dataclass`, but the class itself is part of the tree structure."""
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    static = [field.name for field in fields if field.metadata.get("static")]
    traced = [field.name for field in fields if field.name not in static]

    keys = [jax.tree_util.GetAttrKey(name) for name in traced]

    def flatten(node: T) -> tuple[list[Any], Any]:
        held = [getattr(node, name) for name in static]
        return [getattr(node, name) for name in traced], (kind, *held)

    def with_keys(node: T) -> tuple[list[Any], Any]:
        children, held = flatten(node)
        return list(zip(keys, children, strict=True)), held

    def unflatten(held: Any, children: Any) -> T:
        return kind(**dict(zip([*static, *traced], [*held[1:], *children], strict=True)))

    jax.tree_util.register_pytree_with_keys(kind, with_keys, unflatten, flatten)
    return kind


def code_of(tree: Any) -> Hashable:
    """A key that changes when the user's code in a pytree does.

    It holds the classes of the tree's nodes and the functions in its static fields. It follows
    them to the helpers and constants that they name in their own module, as in a notebook.
    """
    return tuple(_in_structure(jax.tree.structure(tree), set()))


def _in_structure(structure: Any, seen: set[int]) -> Iterator[Any]:
    """The parts of the key that come from each node's class and static data."""
    for part in structure.node_data() or ():
        yield from _in_value(part, None, seen)
    for child in structure.children():
        yield from _in_structure(child, seen)


def _in_value(value: Any, home: str | None, seen: set[int]) -> Iterator[Any]:
    """`home` is the module of the code that named the value. Other modules are not followed."""
    value = getattr(value, "fget", None) or getattr(value, "__func__", value)
    if isinstance(value, numbers.Number | str | None):
        yield type(value), repr(value)
    elif isinstance(value, tuple):
        for item in value:
            yield from _in_value(item, home, seen)
    elif (inspect.isclass(value) or inspect.isfunction(value)) and id(value) not in seen:
        seen.add(id(value))
        yield value
        module = value.__module__ or ""
        if home in (None, module) and module.partition(".")[0] not in (_PACKAGE, "builtins"):
            yield getattr(value, "__code__", None)
            for part in _parts(value):
                yield from _in_value(part, module, seen)


def _parts(owner: Any) -> list[Any]:
    """A class's bases and attributes, or the values that a function reads from outside itself."""
    if inspect.isclass(owner):
        own = [value for name, value in vars(owner).items() if not name.startswith("__")]
        return [*owner.__bases__, *own]
    named = [owner.__globals__.get(name) for name in _names(owner.__code__)]
    return [*named, *(cell.cell_contents for cell in owner.__closure__ or ())]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
