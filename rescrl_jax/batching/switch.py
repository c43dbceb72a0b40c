"""`RESCRL_KERNELS`, whose setting "reference" switches off every tuned kernel and hint to XLA."""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import jax

F = TypeVar("F", bound=Callable[..., Any])
_VARIABLE = "RESCRL_KERNELS"
_SETTINGS = ("tuned", "reference", "xla", "warp", "generated")
_OVERRIDE = jax.make_user_context(None)  # which JAX's caches tell apart


@functools.cache
def _from_environment() -> str:
    """The variable is read once, because compiled programs outlive any change of it."""
    setting = os.environ.get(_VARIABLE) or "tuned"
    if setting not in _SETTINGS:
        raise ValueError(f"{_VARIABLE} is {setting!r}, but must be one of {_SETTINGS}")
    return setting


def kernel_setting() -> str:
    return _OVERRIDE.value or _from_environment()


def kernels_as(setting: str) -> AbstractContextManager[Any]:
    """Trace and lower as under another setting, or as "traced" for a generated kernel."""
    return _OVERRIDE(setting)


def is_tuned() -> bool:
    return kernel_setting() != "reference"


def instead_of(reference: Callable[..., Any]) -> Callable[[F], F]:
    """Mark a tuned function with the plain one that gives the same result."""

    def decorate(tuned: F) -> F:
        @functools.wraps(tuned)
        def either(*args: object) -> Any:
            return tuned(*args) if is_tuned() else reference(*args)

        return cast(F, either)

    return decorate
