"""Stopping on SIGTERM as on Ctrl-C, so that the runs under way are saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import NoReturn

from rescrl_jax.sweeps.waiting import let_all_stop


class Terminated(KeyboardInterrupt):
    """SIGTERM, as a scheduler sends it."""


@contextlib.contextmanager
def raising_on_sigterm() -> Iterator[None]:
    """This also takes the signal from the handler that `jax.distributed.initialize` installs."""

    def stop(*_: object) -> NoReturn:
        raise Terminated

    before = signal.getsignal(signal.SIGTERM)
    if before == signal.SIG_IGN or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)


@contextlib.contextmanager
def delaying_sigterm() -> Iterator[None]:
    """Unwind the block first. The signal then does whatever it would have done."""
    try:
        with raising_on_sigterm():
            yield
    except Terminated:
        let_all_stop()
        signal.raise_signal(signal.SIGTERM)
        raise
