"""Passing each record of a sweep to the user's `callback`, with the coordinates of its run."""

import dataclasses
import operator
import threading

import jax
import numpy as np

from rescrl_jax.core.protocol import name_of
from rescrl_jax.core.recording import CUMULATIVE, Recording
from rescrl_jax.core.records import Callback, Record, flat_records
from rescrl_jax.core.solution import History
from rescrl_jax.sweeps.grid import FIRST_OVER_AXIS, Grid
from rescrl_jax.sweeps.jobs import Job


class Announcer:
    """Worker threads call it, and it calls the callback for one record at a time."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._lock = threading.Lock()

    def __call__(
        self, job: Job, recording: Recording, runs: np.ndarray, history: History, first: int
    ) -> None:
        """`history` is by (run, record), from the record of the number `first` on."""
        earlier = job.grid.earlier
        steps = recording.recorded_steps[first:] + (earlier.end if earlier else 0)
        for lane, run in enumerate(runs):
            of_run = _counted_on(job, run, jax.tree.map(operator.itemgetter(lane), history))
            records = flat_records(of_run, job.problem.constraint_names)
            for step, record in zip(steps.tolist(), records, strict=False):
                if recording.stop_early and np.isnan(record["gap"]):  # type: ignore[call-overload]
                    break
                with self._lock:
                    self._callback(_coordinates(job.grid, run) | {"step": step} | record)


def _counted_on(job: Job, run: int, history: History) -> History:
    """Cumulative metrics include those of the run that it started from."""
    if (earlier := job.grid.earlier) is None:
        return history
    metrics = dict(history.metrics or {})
    for name in metrics.keys() & CUMULATIVE:
        if f"history_{name}" in earlier.results:
            before = earlier.last_record(f"history_{name}", np.array([run]))[0]
            kept = job.grid.constraint_indices(job.problem)
            metrics[name] = metrics[name] + (before[:, kept] if before.ndim > 1 else before)
    return dataclasses.replace(history, metrics=metrics)


def _coordinates(grid: Grid, run: int) -> Record:
    where = np.unravel_index(run, grid.shape)
    listed = zip(("instance", "cost", "algorithm"), where, strict=False)
    found: Record = {name: grid.labels[name][at] for name, at in listed if name in grid.labels}
    found["method"] = name_of(grid.algorithms[where[2]])
    for (name, axis), at in zip(grid.axes.items(), where[FIRST_OVER_AXIS:], strict=True):
        for key, values in ({name: axis.labels} | axis.columns).items():
            found[key] = np.asarray(values[at]).item()
    return found
