"""Finished chunks on disk.

Each is an .npz with `format_version`, the sweep's `fingerprint`, the numbers of its `runs`, the
`kernels` that ran, and a row for each run in every kept variable.
As chunks name their runs, other hardware can resume.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rescrl_jax.files import atomically, require_known_format
from rescrl_jax.sweeps.folders import LOCK_PREFIX, claimed
from rescrl_jax.sweeps.snapshots import UNREADABLE, Snapshot

FORMAT_VERSION = 1


class ForeignCheckpointError(ValueError):
    """The folder belongs to another sweep."""


class Checkpoint:
    def __init__(self, folder: Path, fingerprint: str) -> None:
        self._folder, self._fingerprint = folder, fingerprint

    def load(self) -> Iterator[dict[str, np.ndarray]]:
        """The sound chunks. A damaged one is passed over, so its runs are computed again."""
        for path in sorted(self._folder.glob("chunk-*.npz")):
            try:
                with path.open("rb") as stream, np.load(stream, allow_pickle=False) as file:
                    chunk = dict(file)
                version, fingerprint = int(chunk["format_version"]), str(chunk["fingerprint"])
                whole = set(chunk["variables"]) <= set(chunk)
            except UNREADABLE:
                continue
            require_known_format(version, FORMAT_VERSION, path)
            if fingerprint not in (self._fingerprint, self._fingerprint.partition("+")[0]):
                raise ForeignCheckpointError(
                    f"{self._folder} holds the checkpoint of another sweep: its problems, costs, "
                    "algorithms, axes or options differ. Use another folder, or delete that one."
                )
            if whole:
                yield chunk

    def snapshot(self, first: int, versions: str) -> Snapshot:
        return Snapshot(self._folder / f"state-{first:012d}.npz", f"{self._fingerprint} {versions}")

    def save(self, runs: np.ndarray, values: Mapping[str, Any], kernels: Iterable[str]) -> None:
        header: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "fingerprint": self._fingerprint,
            "variables": [*values, "runs"],
            "kernels": np.array(sorted(kernels), str),
        }
        with atomically(self._folder / f"chunk-{runs[0]:012d}-{len(runs)}.npz") as scratch:
            np.savez(scratch, runs=runs, **header, **values)


@contextlib.contextmanager
def open_checkpoint(folder: Path, fingerprint: str) -> Iterator[Checkpoint]:
    """Keep other sweeps out of the folder, and clear what a killed one left half written."""
    with claimed(folder):
        _remove(folder, ".chunk-*")
        _remove(folder, ".state-*")
        yield Checkpoint(folder, fingerprint)


def delete_checkpoint(folder: Path) -> None:
    """Remove the chunks, whole or half written, and the folder unless it holds something else."""
    for pattern in ("chunk-*.npz", ".chunk-*", "state-*.npz", ".state-*", f"{LOCK_PREFIX}*"):
        _remove(folder, pattern)
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()


def _remove(folder: Path, pattern: str) -> None:
    for path in folder.glob(pattern):
        path.unlink(missing_ok=True)
