"""Choosing how each job runs, before anything is traced: its engine, batches and chunks."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rescrl_jax.batching.widths import cores
from rescrl_jax.core.protocol import hooks_of
from rescrl_jax.core.recording import Recording
from rescrl_jax.model.interface import structure_of
from rescrl_jax.model.memory import memory_limit, require_memory
from rescrl_jax.sweeps import hosts, sizing
from rescrl_jax.sweeps.jobs import Job


class Work(NamedTuple):
    job: Job
    recording: Recording
    dtype: np.dtype
    devices: tuple[Any, ...]
    new_solver: Callable[[], Any] | None  # if it runs on the host
    width: int  # of a batch, over all devices
    run_bytes: int
    chunks: list[hosts.Chunk]


def plan_work(
    jobs: Sequence[Job],
    options: tuple[Any, ...],
    dtype: np.dtype,
    devices: tuple[Any, ...],
    devices_named: bool,
    batch_size: int | None,
) -> list[Work]:
    """`options` are the arguments of `Recording.plan`."""

    def program_of(job: Job) -> Any:
        return structure_of(job.problem), job.indices[1][0], job.indices[2][0]

    # Compiling pays off over all the jobs that would share the program.
    sharing: Counter[Any] = Counter()
    for job in jobs:
        sharing[program_of(job)] += job.size
    # Every process must cut the same chunks, whatever its own number of cores.
    workers = cores() if jax.process_count() == 1 else 8 * jax.process_count()

    def plan(job: Job) -> Work:
        recording = Recording.plan(job.algorithm, *options)
        run_bytes = sizing.bytes_per_run(job, recording, dtype)
        runs = None if devices_named else sharing[program_of(job)]
        new_solver: Any = functools.partial(
            hooks_of(job.algorithm).host, job.algorithm, job.problem, runs
        )
        if new_solver():
            width, size = 1, sizing.host_chunk_size(job, -(-workers // len(jobs)))
        else:
            new_solver = None
            width = len(devices) * (batch_size or sizing.batch_width(job, run_bytes, devices))
            size = sizing.chunk_size(job.size, width, run_bytes, recording.stop_early, workers)
        chunks = [(job, begin, min(begin + size, job.size)) for begin in range(0, job.size, size)]
        return Work(job, recording, dtype, devices, new_solver, width, run_bytes, chunks)

    return [plan(job) for job in jobs]


def count_workers(work: Sequence[Work], stored: int) -> int:
    """One for each core that the devices leave free, as far as memory allows."""
    devices = work[0].devices[:1] if all(part.new_solver for part in work) else work[0].devices
    if devices[0].platform != "cpu" and not all(part.new_solver for part in work):
        return 2  # one prepares a batch while the other's runs
    batch = max(part.width * part.run_bytes for part in work)
    require_memory(stored + batch, "the results and one batch", "Lower batch_size, store less")
    return max(1, min(cores() // len(devices), int((memory_limit() - stored) // batch)))
