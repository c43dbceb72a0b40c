"""The cores and the memory that this process may use, within a container's or a job's limits."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(allowed or 1, _limits(ROOT)[0]))


def memory() -> float:
    """In bytes."""
    return min(psutil.virtual_memory().total, _limits(ROOT)[1])


@functools.cache
def _limits(root: Path) -> tuple[float, float]:
    """Cores and bytes. Linux's cgroups v1 and v2 have different names for the same limits."""
    core_limits = [math.inf]
    memory_limits = [math.inf]
    for folder in _groups(root):
        quota = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            core_limits.append(quota[0] / quota[1])
        memory_limits += _numbers(folder, "memory.max", "memory.limit_in_bytes")
    return min(core_limits), min(memory_limits)


def _groups(root: Path) -> Iterator[Path]:
    """This process's groups, and those above them, whose limits bind it too."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        innermost = Path(path.lstrip("/"))
        for group in (innermost, *innermost.parents):
            yield root / "sys/fs/cgroup" / controllers / group


def _numbers(folder: Path, *names: str) -> list[int]:
    """No limit is written as "max" or −1, and is left out."""
    files = (folder / name for name in names if os.access(folder / name, os.R_OK))
    return [int(word) for file in files for word in file.read_text().split() if word.isdigit()]
