"""Progress, counted in runs. A run that is half way counts as a half."""

import contextlib
import threading
from collections.abc import Callable, Iterator

Listener = Callable[[float, int], None]


@contextlib.contextmanager
def track(listener: Listener | bool, done: int, total: int) -> Iterator[Callable[..., None]]:
    """Yield a function, safe in any thread, that takes the work done since its last call.

    It also takes the gap of a run that is still being solved, which only the bar shows.
    """
    if listener is False:
        yield lambda *_: None
        return
    with _bar(done, total) if listener is True else _calling(listener) as show:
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
