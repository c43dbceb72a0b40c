"""Runs handled one at a time in NumPy: by an algorithm's host solver, or to certify them."""

import operator
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from rescrl_jax.core.judging import Judged
from rescrl_jax.core.kinds.kind import Subject
from rescrl_jax.core.on_host import run_on_host
from rescrl_jax.core.protocol import Algorithm
from rescrl_jax.core.recording import Recording
from rescrl_jax.core.solution import Point, Solution
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.precision import in_float64
from rescrl_jax.model.problem import Problem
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
        solver = self.new_solver()
        for index, inputs in _inputs_by_model(self.job, runs):
            self._watch(np.inf)
            solution = run_on_host(solver, inputs, self.recording, self.dtype, self._watch)
            yield runs[index : index + 1], jax.tree.map(lambda leaf: leaf[None], solution)
            self.report(1)

    def _watch(self, gap: float) -> None:
        if self.cancelled.is_set():
            raise CancelledError
        if gap < np.inf:
            self.report(0, gap)


def certified_on_host(job: Job, runs: np.ndarray, subjects: Subject, count: int) -> Judged:
    """The answers of a batch that a compiled program has stepped, by (run, slot)."""
    from rescrl_jax.core.host_certificate import Certifier  # no other run needs the host's model

    certify = Certifier()
    subjects, solutions = jax.device_get(subjects), {}
    for index, (problem, cost, _) in _inputs_by_model(job, runs):
        subject = jax.tree.map(operator.itemgetter((index, 0)), subjects)
        point = Point(subject.policy, subject.relaxation, subject.multiplier)
        solutions[index] = certify(problem, cost, point, subject.tolerance)
    in_order = map(solutions.get, range(len(runs)))
    return Judged(jax.tree.map(lambda *leaves: np.stack(leaves)[:, None], *in_order), metrics={})


def _inputs_by_model(
    job: Job, runs: np.ndarray
) -> Iterator[tuple[int, tuple[Problem, Cost, Algorithm]]]:
    """Each run's index in `runs`, with its problem, cost and algorithm in float64.

    Runs on one model come together, so that each can use what the last one found.
    """
    instances = job.instances(runs)
    points = job.points(runs, np.float64)
    problems = {instance: job.problems[instance] for instance in set(instances)}
    problems, *method = in_float64((problems, job.cost, job.algorithm))
    for index in np.lexsort((points.get("discount", instances), instances)):
        point = {name: values[index] for name, values in points.items()}
        problem, cost, algorithm = apply_point(point, problems[instances[index]], *method)
        names = job.grid.problems[instances[index]].state_names  # for messages
        yield index, (problem.with_notes(state_names=names), cost, algorithm)
