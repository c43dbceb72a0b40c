"""Waiting for the other processes, for however long they take."""

import itertools
import time

import jax
from jax._src.distributed import global_state

_MEETINGS = itertools.count()


def wait_for_all() -> None:
    """Call it before a collective, which gives up on a slow process after half an hour.

    JAX has no public barrier without a time limit, so this polls its store of keys. A process that
    dies still ends the others, when its heartbeat stops.
    """
    if jax.process_count() == 1 or (store := global_state.client) is None:
        return
    folder, pause = f"rescrl/{next(_MEETINGS)}/", 0.002
    store.key_value_set(f"{folder}{jax.process_index()}", "here")
    while len(store.key_value_dir_get(folder)) < jax.process_count():
        time.sleep(pause := min(2 * pause, 0.5))
