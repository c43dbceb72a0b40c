"""How many runs go into a batch, and how many batches into a chunk.

A batch is what a device steps together. A chunk is what one worker finishes and saves.
"""

import math

import jax
import numpy as np

from rescrl_jax.batching.pytrees import size_of
from rescrl_jax.batching.widths import WIDEST_BATCH, gpu_width
from rescrl_jax.core.recording import Recording
from rescrl_jax.core.settings import setting_of
from rescrl_jax.sweeps.jobs import Job

_CPU_BATCH_BYTES = 2**28
BUSY_GPU = 2**14  # runs from which more would gain little
_LARGEST_PADDED_RUN = 2**20  # bytes
_MOST_BATCHES = 16  # in a GPU's chunk
_CHUNK_BYTES = 2**26
_LARGEST_HOST_CHUNK = 128
_PAIRS_FOR_THREADS = 20_000  # of a state and an action
_SLOT_NUMBERS = 2**14  # for each run
_MOST_SLOTS = 128
_MOST_GPU_SLOTS = 4  # whose batches are far wider
_LARGEST_CHUNK = 4096  # runs, unless one batch has more


def bytes_per_run(job: Job, recording: Recording, dtype: np.dtype) -> int:
    """A generous estimate of one run's working memory."""
    problem = job.problem
    pairs = math.prod(problem.policy_shape or [0])
    count = len(problem.constraints)
    numbers = job.footprint.workspace + pairs * (10 + 2 * count) + 60 * (1 + count) ** 2
    numbers += (
        3 * recording.slots * _numbers_in_an_iterate(job, recording) + 6 * recording.ranges * count
    )
    held = job.kind.numbers_held(job.method)
    # Runs that share a network hold its rollout once, but each has a copy of the episodes' states.
    numbers += held // job.size + held // 32 if job.method.shares else held
    numbers += 8 * size_of(job.learnt)
    if len(job.problems) > 1:
        numbers += 2 * sum(map(np.size, jax.tree.leaves(problem)))
    return int(numbers * dtype.itemsize)


def _numbers_in_an_iterate(job: Job, recording: Recording) -> int:
    pairs = math.prod(job.problem.policy_shape or [0])
    return (
        pairs * (1 + recording.average)
        + size_of(job.learnt)
        + 16 * (1 + len(job.problem.constraints))
    )


def slots(job: Job, recording: Recording, platform: str) -> int:
    """How many iterates a run returns at a time, so that memory does not grow with its steps."""
    if not (recording.block and job.method.steps):
        return 1
    fitting = max(1, _SLOT_NUMBERS // _numbers_in_an_iterate(job, recording))
    return min(
        1 << (fitting.bit_length() - 1), _MOST_SLOTS if platform == "cpu" else _MOST_GPU_SLOTS
    )


def _fitting(width: int, run_bytes: int, room: float) -> int:
    while width > 1 and width * run_bytes > room:
        width //= 2
    return width


def cpu_width(job: Job, run_bytes: int, cores: int) -> int:
    """Runs on one device at a time. Rollouts gain little from a batch, so theirs is not padded."""
    wanted = job.footprint.cpu_width(job.size, cores, job.method.steps > 0)
    if setting_of(job.algorithm, "trajectories"):
        wanted = min(wanted, 1 << (math.ceil(job.size / cores) - 1).bit_length())
    return _fitting(wanted, run_bytes, _CPU_BATCH_BYTES)


def _is_cheap_to_pad(job: Job, run_bytes: int) -> bool:
    """Whether a GPU steps a few extra runs at almost no cost.

    That holds for a small tabular MDP with direct solves. A network, rollouts, an iterative solve
    or a large model can load the GPU with one run, so each extra run may cost as much again.
    """
    footprint = job.footprint
    is_small = footprint.is_small and run_bytes <= _LARGEST_PADDED_RUN
    return is_small and not footprint.iterates and not setting_of(job.algorithm, "trajectories")


def gpu_batches(
    job: Job,
    run_bytes: int,
    devices: tuple[jax.Device, ...],
    processes: int,
    batch_size: int | None,
    stop_early: bool,
) -> tuple[int, list[int]]:
    """The width of a batch over one process's devices, and the runs at which the chunks are cut.

    Chunks are as wide as memory allows, and every process gets equally many. Each is one batch,
    unless runs stop early. Then it is several that each fill the GPU, and fewer as runs end.
    """
    runs = job.size
    room = (devices[0].memory_stats() or {}).get("bytes_limit", 2**32) // 4
    # Regrouping holds the runs twice more.
    widest = _fitting(WIDEST_BATCH, run_bytes * (3 if stop_early else 1), room)
    if batch_size:
        batches = max(1, min(_MOST_BATCHES, widest // batch_size)) if stop_early else 1
        widest = batch_size * batches
    chunks = min(runs, processes * math.ceil(runs / (widest * len(devices) * processes)))
    needed = math.ceil(math.ceil(runs / chunks) / len(devices))
    if stop_early:
        batches = min(_MOST_BATCHES, max(1, needed // job.footprint.gpu_capacity))
        needed = math.ceil(needed / batches)
    # Padding lets sweeps of similar sizes share a program, but would leave later devices idle.
    is_padded = len(devices) == 1 and _is_cheap_to_pad(job, run_bytes)
    width = batch_size or (min(widest, gpu_width(needed)) if is_padded else needed)
    return width * len(devices), [runs * i // chunks for i in range(chunks + 1)]


def host_chunk_size(job: Job, workers: int) -> int:
    """Runs of one chunk share what they find, so chunks are as long as the cores allow.

    A small model's time goes to Python, which threads cannot share, so it is not cut for them.
    """
    is_large = math.prod((job.problem.policy_shape or (0,))[-2:]) >= _PAIRS_FOR_THREADS
    return min(-(-job.size // (workers if is_large else 1)), _LARGEST_HOST_CHUNK)


def chunk_size(runs: int, width: int, run_bytes: int, stop_early: bool, workers: int) -> int:
    """Many chunks share the work evenly, but early stopping needs large ones to regroup in."""
    wanted = runs // (workers * (4 if stop_early else 16))
    room = _CHUNK_BYTES // run_bytes if stop_early else _LARGEST_CHUNK
    return width * max(1, min(wanted, room, _LARGEST_CHUNK) // width)
