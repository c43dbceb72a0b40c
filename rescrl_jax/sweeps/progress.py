"""Progress, counted in runs. A run that is half way counts as a half."""

import contextlib
import threading
from collections.abc import Callable, Iterator

Listener = Callable[[float, int], None]


@contextlib.contextmanager
def track(listener: Listener | bool, done: int, total: int) -> Iterator[Callable[[float], None]]:
    """Yield a function, safe in any thread, that takes the work done since its last call."""
    if listener is False:
        yield lambda _: None
        return
    with _bar(done, total) if listener is True else contextlib.nullcontext(listener) as show:
        lock, sum_ = threading.Lock(), float(done)

        def report(runs: float) -> None:
            nonlocal sum_
            with lock:
                sum_ += runs
                show(min(sum_, total), total)

        report(0)
        yield report
        show(total, total)


@contextlib.contextmanager
def _bar(done: int, total: int) -> Iterator[Listener]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.completed:,.0f} of {task.total:,} runs"),
        progress.BarColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    # A log file cannot be redrawn, so rich gives it one line, at the end.
    with progress.Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda runs, _: bar.update(task, completed=runs)
