"""Compiling an algorithm without its `steps` and `window`, so that changing them compiles nothing.

Usually only the loop reads them, and it takes them as arguments. But an algorithm may use them
itself, as in a step size of 1/√steps. So it is first traced with stand-ins that raise on any use.
If that fails, it is traced with the real counts, and each new count then compiles again.
"""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

import jax

from rescrl_jax.batching.user_code import code_of
from rescrl_jax.core.settings import numeric_fields, with_settings

T = TypeVar("T")
_READS_ITS_COUNTS: set[Hashable] = set()
_ON_TRIAL = ContextVar("on_trial", default=False)  # whether a trace with stand-ins is under way


class _Hidden:
    """A stand-in for a count. It is no number, so arithmetic and ordering raise already."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("a hidden count was read")

    __bool__ = __hash__ = __format__ = __str__ = _refuse

    def __eq__(self, other: object) -> bool:
        """JAX's caches keep a stand-in after the trial, and compare it with real counts."""
        if other is not self and _ON_TRIAL.get():
            self._refuse()
        return other is self


_HIDDEN = _Hidden()


def compile_sparingly(build: Callable[[Any], T], algorithm: Any) -> T:
    """`build(algorithm)`, with its counts hidden unless it turns out to read them."""
    counts = [name for name in ("steps", "window") if numeric_fields(algorithm).get(name)]
    key = code_of(algorithm), jax.tree.structure(algorithm)
    if counts and key not in _READS_ITS_COUNTS:
        trial = _ON_TRIAL.set(True)
        try:
            return build(with_settings(algorithm, dict.fromkeys(counts, _HIDDEN)))
        except Exception:  # if the cause was another, the real attempt raises it again
            _READS_ITS_COUNTS.add(key)
        finally:
            _ON_TRIAL.reset(trial)
    return build(algorithm)
