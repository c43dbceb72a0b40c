"""Telling versions of a user's code apart, so that an edited one is compiled again."""

import contextlib
import dataclasses
import dis
import functools
import inspect
import numbers
import zlib
from collections.abc import Hashable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import jax
import numpy as np

_LONGEST_LIST = 1000  # a longer one is more likely a log than a setting
_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_PACKAGE = __name__.partition(".")[0]


def code_of(tree: Any) -> Hashable:
    """A key that changes when the user's code in a pytree does.

    It holds the classes of the tree's nodes and the functions in its static fields. It follows
    them to the helpers, numbers and arrays that they name in their own module, as in a notebook.
    """
    return tuple(_in_structure(jax.tree.structure(tree), set()))


def code_in(functions: tuple[Any, ...]) -> Hashable:
    """Likewise for some functions."""
    return tuple(_in_value(functions, None, set()))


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
    elif isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
        yield _contents(value)
    elif isinstance(value, tuple):
        for item in value:
            yield from _in_value(item, home, seen)
    elif isinstance(value, list | dict) and len(value) <= _LONGEST_LIST and id(value) not in seen:
        seen.add(id(value))
        yield from _in_value(tuple(value.items() if isinstance(value, dict) else value), home, seen)
    elif dataclasses.is_dataclass(value) and not inspect.isclass(value) and id(value) not in seen:
        seen.add(id(value))
        fields = tuple(getattr(value, field.name, None) for field in dataclasses.fields(value))
        yield from _in_value(fields, home or _PACKAGE, seen)
    elif (inspect.isclass(value) or inspect.isfunction(value)) and id(value) not in seen:
        seen.add(id(value))
        yield value
        module = value.__module__ or ""
        if home in (None, module) and module.partition(".")[0] not in (_PACKAGE, "builtins"):
            yield getattr(value, "__code__", None)
            for part in _parts(value):
                yield from _in_value(part, module, seen)


def _contents(array: Any) -> Any:
    if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            array = jax.random.key_data(array)
    return array.shape, zlib.crc32(np.asarray(array).tobytes())


def _parts(owner: Any) -> list[Any]:
    """A class's bases and attributes, or the values that a function reads from outside itself.

    What the code itself changes, such as a count of its own calls, is no setting and is left out.
    """
    if inspect.isclass(owner):
        own = {name: value for name, value in vars(owner).items() if not name.startswith("__")}
        codes = [value.__code__ for value in own.values() if inspect.isfunction(value)]
        named: dict[Any, Any] = own | dict(enumerate(owner.__bases__))
    else:
        codes = [owner.__code__]
        named = {name: owner.__globals__.get(name) for name in _uses(owner.__code__).read}
        for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                named[name] = cell.cell_contents
    assigned = {name for code in codes for name in _uses(code).assigned}
    filled = list | dict | np.ndarray if any(_uses(code).fills for code in codes) else ()
    return [v for name, v in named.items() if name not in assigned and not isinstance(v, filled)]


class _Uses(NamedTuple):
    read: tuple[str, ...]
    assigned: frozenset[str]
    fills: bool  # whether it puts anything into a container


@functools.lru_cache(maxsize=1024)
def _uses(code: CodeType) -> _Uses:
    """Of the code and of the functions defined within it."""
    inner = [_uses(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    steps = list(dis.get_instructions(code))
    assigned = [step.argval for step in steps if step.opname in _ASSIGNMENTS]
    fills = any(step.opname == "STORE_SUBSCR" or step.argval == "append" for step in steps)
    return _Uses(
        sum((each.read for each in inner), code.co_names),
        frozenset(assigned).union(*(each.assigned for each in inner)),
        fills or any(each.fills for each in inner),
    )
