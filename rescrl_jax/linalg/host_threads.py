"""Keeping BLAS to one thread. On small matrices its idle threads spin, and slow everything down."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import threadpoolctl

_lock = threading.Lock()
_users: list[Any] = []  # the first holds the setting to go back to


@functools.cache
def _controller() -> Any:
    return threadpoolctl.ThreadpoolController()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """The setting is the whole process's, so it is put back when its last user has finished."""
    with _lock:
        _users.append(None if _users else _controller().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _lock:
            if limit := _users.pop():
                limit.restore_original_limits()
