"""Compiling an algorithm without its `steps` and `window`, so that changing them compiles nothing.

Usually only the loop reads them, and it takes them as arguments. But an algorithm may use them
itself, as in a step size of 1/√steps. So it is first compiled with stand-ins that raise on any use.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NoReturn, TypeVar

import jax

from rescrl_jax.batching.pytrees import code_of

T = TypeVar("T")
_READS_ITS_COUNTS: set[Hashable] = set()


class _Hidden:
    """Arithmetic and ordering raise by themselves, as it is no number."""

    def __bool__(self) -> NoReturn:
        raise TypeError("a hidden count was read")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hidden) or bool(self)

    def __hash__(self) -> int:
        return 0


_HIDDEN = _Hidden()


def compile_sparingly(build: Callable[[Any], T], algorithm: Any) -> T:
    """`build(algorithm)`, with its counts hidden unless it turns out to read them."""
    fields = dataclasses.fields(algorithm) if dataclasses.is_dataclass(algorithm) else ()
    counts = [f.name for f in fields if f.name in ("steps", "window") and f.metadata.get("static")]
    key = code_of(algorithm), jax.tree.structure(algorithm)
    if counts and key not in _READS_ITS_COUNTS:
        try:
            return build(dataclasses.replace(algorithm, **dict.fromkeys(counts, _HIDDEN)))
        except Exception:  # if the cause was another, the real attempt raises it again
            _READS_ITS_COUNTS.add(key)
    return build(algorithm)
