"""Locking a folder, so that only one sweep uses it at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from rescrl_jax.files import locked, require_writable_folder
from rescrl_jax.sweeps.waiting import wait_for_all

LOCK_PREFIX = ".rescrl-lock-"


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make the folder, and refuse it at once if it is read-only or another sweep has it.

    Each process of a distributed sweep has its own lock, as they may or may not share the folder.
    Every sweep has a process 0, so any two sweeps meet there.
    """
    with contextlib.ExitStack() as stack:
        try:
            require_writable_folder(folder)
            stack.enter_context(_made(folder))
            stack.enter_context(locked(folder / f"{LOCK_PREFIX}{jax.process_index()}", wait=False))
        except (OSError, ValueError) as error:
            _any_process(refused=True)
            if isinstance(error, TimeoutError):
                raise ValueError(
                    f"{folder} is in use by another run. Wait for it, or use another folder."
                ) from None
            raise
        if _any_process(refused=False):
            raise ValueError(f"another process of this sweep could not use {folder}")
        yield


@contextlib.contextmanager
def _made(folder: Path) -> Iterator[None]:
    """Bad input leaves no empty folder behind."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except ValueError:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def _any_process(refused: bool) -> bool:
    """All must stop together, or the rest would wait for the one that did."""
    if jax.process_count() == 1:
        return refused
    wait_for_all()
    return bool(multihost_utils.process_allgather(np.array(refused)).any())
