"""Several processes, joined by `jax.distributed`. Each takes every n-th chunk."""

import hashlib
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from rescrl_jax.sweeps.jobs import Chunk
from rescrl_jax.sweeps.results import Results
from rescrl_jax.sweeps.waiting import wait_for_all


def require_agreement(fingerprint: str, chunks: Sequence[Chunk]) -> None:
    plan = repr((fingerprint, [chunk[1:] for chunk in chunks])).encode()
    wait_for_all()
    plans = multihost_utils.process_allgather(
        np.frombuffer(hashlib.sha256(plan).digest(), np.uint8)
    )
    if (plans != plans[0]).any():
        raise ValueError(
            "the processes disagree: each must run the same sweep, on as many devices of one kind"
        )


def exchange(results: Results, chunks: Sequence[Chunk]) -> None:
    """Give every process all the results, one round of chunks at a time to bound the memory."""
    wait_for_all()
    count = jax.process_count()
    rank = jax.process_index()
    for first in range(0, len(chunks), count):
        round_ = [job.runs(begin, end) for job, begin, end in chunks[first : first + count]]
        # A collective needs equal shapes, so each process pads its runs to the round's longest.
        local_runs = np.resize(round_[min(rank, len(round_) - 1)], max(map(len, round_)))
        values = results.read(local_runs)
        nonempty = {name: array for name, array in values.items() if array.size}
        shared = multihost_utils.process_allgather(nonempty)
        for process, runs in enumerate(round_):
            rows = values | {name: array[process] for name, array in shared.items()}
            results.write(runs, {name: array[: len(runs)] for name, array in rows.items()})
