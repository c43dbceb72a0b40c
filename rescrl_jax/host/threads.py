"""Keeping BLAS to one thread. On small matrices its idle threads spin, and slow everything down."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import threadpoolctl

_lock = threading.Lock()
_users: list[Any] = []  # the first holds the settings to go back to


@functools.cache
def _libraries() -> list[Any]:
    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


def _set_threads(counts: list[int]) -> list[int]:
    """Gives the counts from before."""
    before = [library.num_threads for library in _libraries()]
    for library, count in zip(_libraries(), counts, strict=True):
        library.set_num_threads(count)
        # From version 3.8, threadpoolctl would ignore every thread but this one from now on.
        getattr(library, "clear_controlling_thread", lambda: None)()
    return before


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """The setting is the whole process's, so it is put back when its last user has finished."""
    with _lock:
        _users.append(None if _users else _set_threads([1] * len(_libraries())))
    try:
        yield
    finally:
        with _lock:
            if before := _users.pop():
                _set_threads(before)
