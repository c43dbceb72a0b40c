"""Taking one chunk of runs through an algorithm's host solver, one after another."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from rescrl_jax.core.on_host import run_on_host
from rescrl_jax.core.recording import Recording
from rescrl_jax.core.solution import Solution
from rescrl_jax.model.precision import in_float64
from rescrl_jax.sweeps.jobs import Job
from rescrl_jax.sweeps.points import apply_point
from rescrl_jax.sweeps.saving import Saver


@dataclass(frozen=True)
class HostRunner:
    job: Job
    new_solver: Callable[[], Any]
    recording: Recording
    dtype: np.dtype
    report: Callable[..., None]  # takes the work just done, in runs, and a gap
    cancelled: threading.Event

    kernel = "host"

    def solve(self, runs: np.ndarray, saver: Saver) -> Iterator[tuple[np.ndarray, Solution]]:
        """Each chunk has a solver of its own, so its answers do not depend on the other chunks."""
        job, solver = self.job, self.new_solver()
        instances, points = job.instances(runs), job.points(runs, np.float64)
        shared = in_float64(({i: job.problems[i] for i in set(instances)}, job.cost, job.algorithm))
        # Runs on one model go together, so that each can use what the last one found.
        for at in np.lexsort((points.get("discount", instances), instances)):
            point = {name: values[at] for name, values in points.items()}
            inputs = apply_point(point, shared[0][instances[at]], *shared[1:])
            names = job.grid.problems[instances[at]].state_names  # for messages
            inputs = replace(inputs[0], state_names=names), *inputs[1:]
            self._watch(np.inf)
            solution = run_on_host(solver, inputs, self.recording, self.dtype, self._watch)
            yield runs[at : at + 1], jax.tree.map(lambda leaf: leaf[None], solution)
            self.report(1)

    def _watch(self, gap: float) -> None:
        if self.cancelled.is_set():
            raise CancelledError
        if gap < np.inf:
            self.report(0, gap)
