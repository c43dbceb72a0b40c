"""`RESCRL_KERNELS`, whose setting "reference" switches off every tuned kernel and hint to XLA."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
_VARIABLE = "RESCRL_KERNELS"
_SETTINGS = ("tuned", "reference", "xla", "warp")


@functools.cache
def kernel_setting() -> str:
    """The variable is read once, because compiled programs outlive any change of it."""
    setting = os.environ.get(_VARIABLE) or "tuned"
    if setting not in _SETTINGS:
        raise ValueError(f"{_VARIABLE} is {setting!r}, but must be one of {_SETTINGS}")
    return setting


def is_tuned() -> bool:
    return kernel_setting() != "reference"


def instead_of(reference: Callable[..., Any]) -> Callable[[F], F]:
    """Mark a tuned function with the plain one that gives the same result."""

    def decorate(tuned: F) -> F:
        @functools.wraps(tuned)
        def either(*args: Any) -> Any:
            return tuned(*args) if is_tuned() else reference(*args)

        return cast(F, either)

    return decorate
