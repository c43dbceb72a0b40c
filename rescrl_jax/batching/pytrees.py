"""Pytrees that a compiled program cannot mistake for one another.

`jax.jit` finds a compiled program by the tree structure of its arguments. Two classes registered by
`jax.tree_util.register_dataclass` with the same fields have equal structures, so one is sometimes
handed the other's program.
"""

import dataclasses
from typing import Any, TypeVar

import jax

T = TypeVar("T")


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
