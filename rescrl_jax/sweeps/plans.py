"""Choosing each job's engine, devices, batches and chunks, before anything is traced."""

import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rescrl_jax.batching.machine import cores
from rescrl_jax.batching.placement import devices_of
from rescrl_jax.core.devices import gpu_threshold
from rescrl_jax.core.methods import SolveOnHost
from rescrl_jax.core.recording import CHECK_EVERY, Recording, RunOptions
from rescrl_jax.core.settings import setting_of
from rescrl_jax.model.memory import memory_limit, require_memory
from rescrl_jax.sweeps import sizing
from rescrl_jax.sweeps.jobs import Chunk, Job

_CORES_OF_A_PROCESS = 8  # every process must cut the same chunks, whatever its own number of cores
# A certificate's 65 or so launches take as long as some hundreds of a tiny problem's steps.
_TINY_GPU_CHECKS = 1000
GPU_WORKERS = 2  # one prepares a batch while the other's runs


class Hardware(NamedTuple):
    devices: tuple[jax.Device, ...]  # of each process
    cpus: tuple[jax.Device, ...]  # for runs that are too few for those devices, if they are GPUs
    is_named: bool  # by the user, so that every run takes `devices`
    processes: int

    @classmethod
    def of(cls, devices: Sequence[jax.Device] | None) -> "Hardware":
        """With the devices that a user has named, if any."""
        return cls(
            devices=tuple(devices or jax.local_devices()),
            cpus=devices_of("cpu"),
            is_named=bool(devices),
            processes=jax.process_count(),
        )

    @property
    def cores(self) -> int:
        return cores() if self.processes == 1 else _CORES_OF_A_PROCESS * self.processes


class Work(NamedTuple):
    """A job, with where it runs and how it is cut up."""

    job: Job
    recording: Recording
    dtype: np.dtype
    devices: tuple[jax.Device, ...]
    new_solver: Callable[[], SolveOnHost] | None  # if it runs on the host
    width: int  # of a batch, over all devices
    run_bytes: int
    chunks: list[Chunk]

    @property
    def on_gpu(self) -> bool:
        return not self.new_solver and self.devices[0].platform != "cpu"


def program_of(job: Job) -> Hashable:
    """Equal for jobs with one structure of problem, one cost and one algorithm."""
    return job.problem.structure, job.indices[1][0], job.indices[2][0]


def plan_work(
    jobs: Sequence[Job],
    options: RunOptions,
    dtype: np.dtype,
    hardware: Hardware,
    batch_size: int | None,
) -> list[Work]:
    # Compiling pays off over all the jobs that would share the program.
    sharing: Counter[Hashable] = Counter()
    for job in jobs:
        sharing[program_of(job)] += job.size

    def solver_of(job: Job) -> Callable[[], SolveOnHost] | None:
        runs = None if hardware.is_named else sharing[program_of(job)]
        make: Any = functools.partial(job.kind.host_solver, job.method, runs)
        return make if make() else None

    turns = itertools.count()  # of the jobs that take one device each

    def plan(job: Job, devices: tuple[jax.Device, ...]) -> Work:
        is_tiny = job.footprint.kind == "tiny"
        is_tiny_on_gpu = is_tiny and devices[0].platform != "cpu"
        check_every = _TINY_GPU_CHECKS if is_tiny_on_gpu else CHECK_EVERY
        recording = options.recording(job.method, check_every)
        recording = dataclasses.replace(
            recording, slots=sizing.slots(job, recording, devices[0].platform)
        )
        new_solver = solver_of(job)
        run_bytes = sizing.bytes_per_run(job, recording, dtype)
        if new_solver:
            width = 1
            workers = -(-hardware.cores // len(jobs))
            boundaries = _boundaries(sizing.host_chunk_size(job, workers), job)
        elif job.method.shares or job.problem.needs_session:
            width = job.size if job.method.shares else 1
            boundaries = _boundaries(width, job)
            devices = (devices[next(turns) % len(devices)],)
        elif devices[0].platform == "cpu":
            width = len(devices) * (batch_size or sizing.cpu_width(job, run_bytes, hardware.cores))
            size = sizing.chunk_size(
                job.size, width, run_bytes, recording.stop_early, hardware.cores
            )
            boundaries = _boundaries(size, job)
        else:
            width, boundaries = sizing.gpu_batches(
                job, run_bytes, devices, hardware.processes, batch_size, recording.stop_early
            )
        chunks = [(job, *span) for span in itertools.pairwise(boundaries)]
        return Work(job, recording, dtype, devices, new_solver, width, run_bytes, chunks)

    if hardware.devices[0].platform == "cpu":
        return [plan(job, hardware.devices) for job in jobs]
    work = []
    for group in _differing_in_problem(jobs):
        if not solver_of(group[0]) and _suits_a_gpu(group, hardware):
            work += [plan(job, hardware.devices) for job in _merged(group, hardware)]
        else:
            work += [plan(job, hardware.cpus or hardware.devices) for job in group]
    return work


def _boundaries(chunk_size: int, job: Job) -> list[int]:
    return [*range(0, job.size, chunk_size), job.size]


def _differing_in_problem(jobs: Sequence[Job]) -> list[list[Job]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[program_of(job), *(index.tobytes() for index in job.indices[3:])].append(job)
    return list(groups.values())


def _suits_a_gpu(group: list[Job], hardware: Hardware) -> bool:
    """Those who start a process for each GPU of a cluster have chosen them."""
    if hardware.is_named or not hardware.cpus or hardware.processes > 1:
        return True
    first = group[0]
    has_plain_steps = first.method.steps > 0 and not setting_of(first.algorithm, "trajectories")
    needed = gpu_threshold(first.problem, first.method, hardware.cores, has_plain_steps)
    return sum(job.size for job in group) >= needed


def _merged(group: list[Job], hardware: Hardware) -> list[Job]:
    """One job for all the problems, unless each keeps every device busy by itself."""
    first = group[0]
    if (
        len(group) == 1
        or first.method.shares
        or first.size >= sizing.BUSY_GPU * len(hardware.devices) * hardware.processes
    ):
        return group
    problems = {i: problem for job in group for i, problem in job.problems.items()}
    indices = (np.array(list(problems)), *first.indices[1:])
    return [dataclasses.replace(first, problems=problems, indices=indices)]


def count_workers(work: Sequence[Work], result_bytes: int) -> int:
    """One for each core that the devices leave free, as far as memory allows."""
    if not (on_cpu := [planned for planned in work if not planned.on_gpu]):
        return GPU_WORKERS
    devices = max(1 if planned.new_solver else len(planned.devices) for planned in on_cpu)
    batch_bytes = max(planned.width * planned.run_bytes for planned in on_cpu)
    require_memory(
        result_bytes + batch_bytes, "the results and one batch", "Lower batch_size, store less"
    )
    return max(1, min(cores() // devices, int((memory_limit() - result_bytes) // batch_bytes)))
