"""Progress, counted in runs. A run that is half way counts as a half."""

import contextlib
import importlib
import threading
import time
from collections.abc import Callable, Iterator

_SECONDS_BETWEEN = 0.2  # updates in a notebook
Listener = Callable[[float, int], None]


@contextlib.contextmanager
def track(listener: Listener | bool, done: int, total: int) -> Iterator[Callable[..., None]]:
    """Yield a function, safe in any thread, that takes the work done since its last call.

    It also takes the gap of a run that is still being solved, which only the bar shows.
    """
    if listener is False:
        yield lambda *_: None
        return
    with _shown(done, total) if listener is True else _calling(listener) as show:
        lock = threading.Lock()
        completed = float(done)

        def report(runs: float, gap: float | None = None) -> None:
            nonlocal completed
            with lock:
                completed += runs
                show(min(completed, total), total, gap)

        report(0)
        yield report
        show(total, total, None)


@contextlib.contextmanager
def _calling(listener: Listener) -> Iterator[Callable[..., None]]:
    yield lambda runs, total, gap: listener(runs, total) if gap is None else None


def _shown(done: int, total: int) -> contextlib.AbstractContextManager[Callable[..., None]]:
    from rich.console import Console

    return _notebook_bar() if Console().is_jupyter else _bar(done, total)


@contextlib.contextmanager
def _notebook_bar() -> Iterator[Callable[..., None]]:
    """rich's own needs ipywidgets, and warns without it."""
    handle, due = importlib.import_module("IPython.display").DisplayHandle(), 0.0
    handle.display({"text/plain": ""}, raw=True)

    def show(runs: float, total: int, gap: float | None) -> None:
        nonlocal due
        if runs == total or time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_BETWEEN
            text = f"{runs:,.0f} of {total:,} runs" + ("" if gap is None else f", gap {gap:.1e}")
            html = f'<progress value="{runs}" max="{total}"></progress> {text}'
            handle.update({"text/plain": text, "text/html": html}, raw=True)

    yield show


@contextlib.contextmanager
def _bar(done: int, total: int) -> Iterator[Callable[..., None]]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.completed:,.0f} of {task.total:,} runs{task.description}"),
        progress.BarColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    # A log file cannot be redrawn, so rich gives it one line, at the end.
    with progress.Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=total, completed=done)

        def show(runs: float, _: int, gap: float | None) -> None:
            bar.update(task, completed=runs, description="" if gap is None else f", gap {gap:.1e}")

        yield show
