"""Recognising plain Python code, which JAX cannot trace, from one process to the next.

The user's own functions, classes and modules are described by their code, and by every value that
it names. Those of an installed package are described by name and version.
"""

import argparse
import enum
import functools
import hashlib
import inspect
import os
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping

import numpy as np

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLAIN = type(None), bool, int, float, complex, str, bytes, range, enum.Enum, os.PathLike
_RECORDS = types.SimpleNamespace, argparse.Namespace
_BOOKKEEPING = ("__doc__", "__module__", "__firstlineno__", "__slotnames__", "__annotate_func__")


def description_of(*values: object) -> str:
    return repr(_Describer().described(values))


def _is_installed(module_name: str) -> bool:
    path = getattr(sys.modules.get(module_name), "__file__", None)
    return path.startswith(_INSTALLED) if path else module_name in sys.builtin_module_names


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


class _Describer:
    def __init__(self) -> None:
        self._seen: dict[int, object] = {}  # each is kept alive, so that its id is not used again

    def described(self, value: object) -> object:
        if isinstance(value, _PLAIN):
            return repr(value)
        if hasattr(type(value), "__array__"):  # as a DataFrame or a tensor has
            value = np.asarray(value.tolist() if hasattr(value, "detach") else value)
        if isinstance(value, np.ndarray) and value.dtype != object:
            return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, tuple):
            return [self.described(item) for item in value]
        if id(value) in self._seen:
            return "seen"
        self._seen[id(value)] = value
        if isinstance(value, list | np.ndarray):
            return [self.described(item) for item in getattr(value, "flat", value)]
        if isinstance(value, set | frozenset):
            return sorted(repr(_Describer().described(item)) for item in value)
        if isinstance(value, Mapping):
            return self.described(tuple(value.items()))
        return self._code_or_object(value)

    def _code_or_object(self, value: object) -> object:
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_names, self.described(value.co_consts)
        if isinstance(value, functools.partial):
            return self.described((value.func, value.args, value.keywords))
        if isinstance(value, types.MethodType):
            return self.described((value.__func__, value.__self__))
        if isinstance(value, property):
            return self.described(value.fget)
        if isinstance(value, staticmethod | classmethod):
            return self.described(value.__func__)
        if isinstance(value, types.ModuleType):
            return value.__name__
        if not (inspect.isclass(value) or inspect.isfunction(value)):
            is_data = isinstance(value, _RECORDS) or dataclasses.is_dataclass(value)
            is_users = is_data or not _is_installed(type(value).__module__)
            return self.described((type(value), getattr(value, "__dict__", {}) if is_users else {}))
        if _is_installed(value.__module__):
            package = sys.modules[value.__module__.partition(".")[0]]
            return value.__module__, value.__qualname__, getattr(package, "__version__", None)
        if inspect.isfunction(value):
            return self._function(value)
        members = {name: v for name, v in vars(value).items() if name not in _BOOKKEEPING}
        return value.__name__, self.described((value.__bases__, members))

    def _function(self, function: types.FunctionType) -> object:
        names = sorted(set(_names_in(function.__code__)))
        used = {name: function.__globals__[name] for name in names if name in function.__globals__}
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        # It may read any of those names from a module of the user's own.
        modules = (value for value in (*used.values(), *cells) if inspect.ismodule(value))
        members = [vars(module) for module in modules if not _is_installed(module.__name__)]
        reached = [{name: of[name] for name in names if name in of} for of in members]
        defaults = function.__defaults__, function.__kwdefaults__
        return self.described((function.__code__, defaults, cells, used, reached))
