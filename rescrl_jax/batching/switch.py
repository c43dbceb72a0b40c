"""`RESCRL_KERNELS=reference`, which switches off every tuned kernel and every hint to XLA."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
_VARIABLE = "RESCRL_KERNELS"


@functools.cache
def is_tuned() -> bool:
    """The variable is read once, because compiled programs outlive any change of it."""
    setting = os.environ.get(_VARIABLE) or "tuned"
    if setting not in ("tuned", "reference"):
        raise ValueError(f"{_VARIABLE} is {setting!r}, but must be 'tuned' or 'reference'")
    return setting == "tuned"


def instead_of(reference: Callable[..., Any]) -> Callable[[F], F]:
    """Mark a tuned function with the plain one that gives the same result."""

    def decorate(tuned: F) -> F:
        @functools.wraps(tuned)
        def either(*args: Any) -> Any:
            return tuned(*args) if is_tuned() else reference(*args)

        return cast(F, either)

    return decorate
