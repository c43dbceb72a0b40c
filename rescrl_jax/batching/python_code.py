"""Recognising plain Python code, which JAX cannot trace, from one process to the next.

The user's own functions, classes and modules are described by their code, and by every value that
it names. Those of an installed package are described by name and version.
"""

import argparse
import dataclasses
import enum
import functools
import hashlib
import inspect
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping

import numpy as np

_LIBRARY = sysconfig.get_path("stdlib")
_PLAIN = type(None), bool, int, float, complex, str, bytes, range, enum.Enum, os.PathLike
_RECORDS = types.SimpleNamespace, argparse.Namespace
_BOOKKEEPING = ("__doc__", "__module__", "__firstlineno__", "__slotnames__", "__annotate_func__")
Variable = tuple[str, str, object]  # its owner as "module:class", its name and its value


def description_of(*values: object) -> str:
    return repr(_CodeDescriber().described(values))


def variables_read_by(*values: object) -> list[Variable]:
    """The plain data in the user's modules and classes that this code names.

    Another process that imports those modules would not see what has been assigned since.
    """
    describer = _CodeDescriber()
    describer.described(values)
    return describer.variables


def _is_installed(module_name: str) -> bool:
    if not (path := getattr(sys.modules.get(module_name), "__file__", None)):
        return module_name in sys.builtin_module_names
    is_in_library = path.startswith(_LIBRARY) or re.search(r"[/\\](site|dist)-packages[/\\]", path)
    return bool(is_in_library) and module_name != "__main__"


def _is_data(value: object) -> bool:
    if isinstance(value, _RECORDS) or dataclasses.is_dataclass(type(value)):
        return _is_data(getattr(value, "__dict__", {}))
    if isinstance(value, dict):
        return all(map(_is_data, value.items()))
    if isinstance(value, list | tuple | set):
        return all(map(_is_data, value))
    return isinstance(value, (*_PLAIN, np.ndarray, np.generic))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


class _CodeDescriber:
    def __init__(self) -> None:
        self._seen: dict[int, object] = {}  # each is kept alive, so that its id is not used again
        self.variables: list[Variable] = []

    def _note(self, module: str, qualified_name: str, members: Mapping[str, object]) -> None:
        """Those of an owner that can be imported. Any other is pickled with its variables."""
        if module in sys.modules and module != "__main__" and "<" not in qualified_name:
            public = (item for item in members.items() if not item[0].startswith("__"))
            owner = f"{module}:{qualified_name}"
            self.variables += [(owner, name, it) for name, it in public if _is_data(it)]

    def described(self, value: object) -> object:
        if isinstance(value, _PLAIN):
            return repr(value)
        if hasattr(value, "detach") and hasattr(type(value), "__array__"):  # a PyTorch tensor
            value = value.detach().cpu()
        if hasattr(type(value), "__array__"):
            value = np.asarray(value)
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
            return sorted(repr(_CodeDescriber().described(item)) for item in value)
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
        if not issubclass(value, enum.Enum):
            self._note(value.__module__, value.__qualname__, members)
        return value.__name__, self.described((value.__bases__, members))

    def _function(self, function: types.FunctionType) -> object:
        names = sorted(set(_names_in(function.__code__)))
        used = {name: function.__globals__[name] for name in names if name in function.__globals__}
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        # It may read any of those names from a module of the user's own.
        modules = (value for value in (*used.values(), *cells) if inspect.ismodule(value))
        reached = {
            module.__name__: {name: vars(module)[name] for name in names if name in vars(module)}
            for module in modules
            if not _is_installed(module.__name__)
        }
        for module_name, members in (
            *reached.items(),
            (function.__globals__.get("__name__"), used),
        ):
            self._note(str(module_name), "", members)
        defaults = function.__defaults__, function.__kwdefaults__
        return self.described((function.__code__, defaults, cells, used, reached))
