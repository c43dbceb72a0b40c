"""How many runs go into a batch, and how many batches into a chunk.

A batch is what a device steps together. A chunk is what one worker finishes and saves.
"""

import os
from typing import Any

import jax
import numpy as np

from rescrl_jax.algorithms.loop import Recording
from rescrl_jax.algorithms.protocol import workspace_of
from rescrl_jax.sweeps.jobs import Job

_WIDEST_BATCH = 2**16
_CPU_BATCH_BYTES = 2**28
_CHUNK_BYTES = 2**26
_LARGEST_CHUNK = 4096  # runs, unless one batch has more


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def bytes_per_run(job: Job, recording: Recording, dtype: np.dtype) -> int:
    """A generous estimate of one run's working memory."""
    problem = job.problem
    pairs, count = problem.reward.size, len(problem._rules)
    numbers = problem._transitions.workspace + pairs * (10 + 2 * count) + 60 * (1 + count) ** 2
    numbers += recording.numbers(problem)
    numbers += workspace_of(job.algorithm, count)
    if len(job.problems) > 1:
        numbers += 2 * sum(map(np.size, jax.tree.leaves(problem)))
    return int(numbers * dtype.itemsize)


def batch_width(job: Job, run_bytes: int, devices: tuple[Any, ...]) -> int:
    """Runs on one device at a time."""
    if devices[0].platform == "cpu":
        # Sweeps of any size share a program, unless a few runs would pay for many costly lanes.
        kernel = job.problem._transitions
        wanted = kernel.tile if job.algorithm.steps or kernel.iterates or kernel.tile == 1 else 32
        if kernel.iterates and 4 * job.size < wanted:
            wanted = 1
        room = _CPU_BATCH_BYTES
    else:
        # A step costs its kernel launches, so go wide. Powers of two keep the programs few.
        wanted = min(_WIDEST_BATCH, 1 << (-(-job.size // len(devices)) - 1).bit_length())
        room = (devices[0].memory_stats() or {}).get("bytes_limit", 2**32) // 4
    while wanted > 1 and wanted * run_bytes > room:
        wanted //= 2
    return wanted


def chunk_size(runs: int, width: int, run_bytes: int, stop_early: bool, workers: int) -> int:
    """Many chunks share the work evenly, but early stopping needs large ones to regroup in."""
    wanted = runs // (workers * (4 if stop_early else 16))
    room = _CHUNK_BYTES // run_bytes if stop_early else _LARGEST_CHUNK
    return width * max(1, min(wanted, room, _LARGEST_CHUNK) // width)
