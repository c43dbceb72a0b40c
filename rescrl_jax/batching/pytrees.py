"""Pytrees that a compiled program cannot mistake for one another.

`jax.jit` finds a compiled program by the tree structure of its arguments. Two classes registered by
`jax.tree_util.register_dataclass` with the same fields have equal structures, so one is sometimes
handed the other's program.
"""

import dataclasses
from typing import Any, TypeVar

import jax

T = TypeVar("T")


class Traced:
    """A pytree that is passed as data even in a static field, which may also hold a function."""


def pytree(kind: type[T]) -> type[T]:
    """Like `register_dataclass`, but the class itself is part of the tree structure."""
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    names = [field.name for field in fields]
    marked = {field.name for field in fields if field.metadata.get("static")}

    def flatten(node: T) -> tuple[list[Any], Any]:
        values = {name: getattr(node, name) for name in names}
        traced = tuple(n for n in names if n not in marked or isinstance(values[n], Traced))
        children = [values.pop(name) for name in traced]
        return children, (kind, traced, *values.items())

    def with_keys(node: T) -> tuple[list[Any], Any]:
        children, held = flatten(node)
        return list(zip(map(jax.tree_util.GetAttrKey, held[1]), children, strict=True)), held

    def unflatten(held: Any, children: Any) -> T:
        return kind(**dict(held[2:]), **dict(zip(held[1], children, strict=True)))

    jax.tree_util.register_pytree_with_keys(kind, with_keys, unflatten, flatten)
    return kind
