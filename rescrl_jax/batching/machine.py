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
    """Linux's control groups have two versions, with other names for the same limits."""
    shares, sizes = [math.inf], [math.inf]
    for folder in _groups(root):
        quota = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        shares += [quota[0] / quota[1]] if len(quota) == 2 else []
        sizes += _numbers(folder, "memory.max", "memory.limit_in_bytes")
    return min(shares), min(sizes)


def _groups(root: Path) -> Iterator[Path]:
    """This process's groups, and those above them, whose limits bind it too."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """No limit is written as "max" or −1, and is left out."""
    files = (folder / name for name in names if os.access(folder / name, os.R_OK))
    return [int(word) for file in files for word in file.read_text().split() if word.isdigit()]
