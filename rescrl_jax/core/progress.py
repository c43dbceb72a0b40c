"""Showing how a long task goes, on one line. A quick one shows nothing."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN = {True: 0.25, False: 10.0}  # by whether the line can be redrawn


@contextlib.contextmanager
def ticking() -> Iterator[Callable[[Callable[[], str]], None]]:
    """Yield a function to call often, with a function that describes the state of the work."""
    redraws = sys.stderr.isatty() or "ipykernel" in sys.modules
    began = time.monotonic()
    due = _QUIET_SECONDS

    def tick(describe: Callable[[], str]) -> None:
        nonlocal due
        if (seconds := time.monotonic() - began) >= due:
            due = seconds + _SECONDS_BETWEEN[redraws]
            line = f"{seconds:.0f} s: {describe()}"
            if redraws:
                print(f"\r{line:<40}", end="", file=sys.stderr, flush=True)
            else:
                print(line, file=sys.stderr, flush=True)

    try:
        yield tick
    finally:
        if redraws and due > _QUIET_SECONDS:
            print(file=sys.stderr)


@contextlib.contextmanager
def watching(listener: Callable[[float], None] | bool) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes each new bound on the gap."""
    if listener is not True:
        yield listener or (lambda gap: None)
        return
    least = math.inf

    def show(gap: float) -> None:
        nonlocal least
        least = min(least, gap)
        tick(lambda: f"gap {least:.2g}" if least < math.inf else "seeking a feasible policy")

    with ticking() as tick:
        yield show


@contextlib.contextmanager
def counting(listener: Callable[[float], None] | bool) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the fraction of the steps that have been taken."""
    if listener is not True:
        yield listener or (lambda fraction: None)
        return
    with ticking() as tick:
        yield lambda fraction: tick(lambda: f"{fraction:.0%} of the steps")
