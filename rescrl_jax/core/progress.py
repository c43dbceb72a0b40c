"""Showing the gap of a long solve as it closes."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN = {True: 0.25, False: 10.0}  # by whether the line can be redrawn


@contextlib.contextmanager
def watching(listener: Callable[[float], None] | bool) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes each new bound on the gap. A quick solve shows nothing."""
    if listener is not True:
        yield listener or (lambda gap: None)
        return
    redraws, began = sys.stderr.isatty(), time.monotonic()
    least, due = math.inf, _QUIET_SECONDS

    def show(gap: float) -> None:
        nonlocal least, due
        least, seconds = min(least, gap), time.monotonic() - began
        if seconds >= due:
            due = seconds + _SECONDS_BETWEEN[redraws]
            state = f"gap {least:.2g}" if least < math.inf else "meeting the hard limits"
            line = f"{seconds:.0f} s: {state}"
            print(
                f"\r{line:<40}" if redraws else line,
                end="\n" * (not redraws),
                file=sys.stderr,
                flush=True,
            )

    try:
        yield show
    finally:
        if redraws and due > _QUIET_SECONDS:
            print(file=sys.stderr)
