"""Waiting for the other processes, for however long they take."""

import functools
import itertools
import math
import time
from typing import Any

import jax

_BARRIER_NUMBERS = itertools.count()
_LONGEST_PAUSE = 0.5  # seconds between polls
_SECONDS_TO_STOP = 20


def wait_for_all() -> None:
    """Call it before a collective, which gives up on a slow process after half an hour.

    JAX has no public barrier without a time limit, so this polls its store of keys. A process that
    dies still ends the others, when its heartbeat stops.
    """
    _barrier(str(next(_BARRIER_NUMBERS)), math.inf)


@functools.cache  # a process stops once
def let_all_stop() -> None:
    """Give the others a while to save their work, since process 0's exit ends them at once."""
    _barrier("stopped", _SECONDS_TO_STOP)
    time.sleep(2 * _LONGEST_PAUSE * (jax.process_index() == 0))


def _barrier(name: str, seconds: float) -> None:
    if jax.process_count() == 1:
        return
    from jax._src.distributed import global_state

    store: Any = global_state.client
    folder = f"rescrl/{name}/"
    deadline = time.monotonic() + seconds
    pause = 0.002
    store.key_value_set(f"{folder}{jax.process_index()}", "here")
    while (
        len(store.key_value_dir_get(folder)) < jax.process_count() and time.monotonic() < deadline
    ):
        pause = min(2 * pause, _LONGEST_PAUSE)
        time.sleep(pause)
