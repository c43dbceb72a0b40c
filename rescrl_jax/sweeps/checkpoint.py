"""Finished chunks on disk.

Each is an .npz with `format_version`, the sweep's `fingerprint`, the numbers of its `runs`, the
`kernels` that ran, the libraries' `versions`, and a row for each run in every kept variable.
As chunks name their runs, other hardware can resume. Their `sources` and `keys` (see `Identity`)
let a larger sweep use them. A chunk that lacks those gains them when its own sweep resumes.
"""

import contextlib
import functools
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rescrl_jax.files import atomically, require_known_format
from rescrl_jax.sweeps.fingerprint import Identity
from rescrl_jax.sweeps.folders import LOCK_PREFIX, claimed
from rescrl_jax.sweeps.results import versions
from rescrl_jax.sweeps.snapshots import UNREADABLE, Snapshot
from rescrl_jax.sweeps.upgrade import Matcher, Rows, Witness

# Version 1 judged an environment's hard constraints by a weaker rule. Until version 3, ResPPO
# trained by other rules.
FORMAT_VERSION = 3
# The folder may also hold the user's own files.
_OWN_FILES = [f"{kind}-{'[0-9]' * 12}*" for kind in ("chunk", "state")]


class ForeignCheckpointError(ValueError):
    """The folder belongs to another sweep."""


class Checkpoint:
    def __init__(self, folder: Path, identity: Identity) -> None:
        self._folder = folder
        self._identity = identity

    def load(self, witness: Witness) -> Iterator[tuple[Rows, bool]]:
        """The sound chunks, in this sweep's numbering, and whether each is from another sweep.

        A damaged one is passed over, so its runs are computed again.
        """
        current = self._identity.fingerprint
        matcher = Matcher(self._identity, witness)
        repeated = 0
        for path in sorted(self._folder.glob("chunk-*.npz")):
            try:
                with path.open("rb") as stream, np.load(stream, allow_pickle=False) as file:
                    chunk = dict(file)
                version = int(chunk["format_version"])
                fingerprint = str(chunk["fingerprint"])
                is_complete = set(chunk["variables"]) <= set(chunk)
            except UNREADABLE:
                continue
            require_known_format(version, FORMAT_VERSION, path)
            is_this_sweep = fingerprint in (current, current.partition("+")[0])
            if not is_complete:
                continue
            runs = chunk["runs"] if is_this_sweep else self._runs_of_another(chunk, matcher)
            if "keys" not in chunk:
                self._write(path, chunk | {"fingerprint": current})
            is_used = (runs >= 0) & ~self._identity.is_unverifiable[runs]
            repeated += np.sum((runs >= 0) & ~is_used)
            rows = {name: chunk[name][is_used] for name in chunk["variables"]}
            yield chunk | rows | {"runs": runs[is_used]}, not is_this_sweep
        if repeated:
            warnings.warn(
                f"the runs in {self._folder} that call a Python callback, a host solver, a "
                "custom_vmap rule or a primitive of your own are made again, as that code may "
                "have changed.",
                stacklevel=1,
            )

    def _runs_of_another(self, chunk: Rows, matcher: Matcher) -> np.ndarray:
        """This sweep's number for each of its runs, or −1."""
        if set(chunk.get("sources", [None])) <= self._sources:
            return np.array([self._run_of.get(key, -1) for key in chunk["keys"]])
        may_be_ours = self._identity.varies_by_version and str(chunk.get("versions")) != versions()
        if may_be_ours and (runs := matcher.runs_of(chunk)) is not None:
            return runs
        message = (
            f"{self._folder} holds the checkpoint of another sweep: its problems, costs, "
            "algorithms, axes or options differ. Use another folder, or delete that one."
        )
        if "sources" not in chunk:
            message += " One from an older release can grow once its own sweep has resumed it."
        raise ForeignCheckpointError(message)

    @functools.cached_property
    def _sources(self) -> set[bytes]:
        return set(np.unique(self._identity.sources))

    @functools.cached_property
    def _run_of(self) -> dict[bytes, int]:
        return {key: run for run, key in enumerate(self._identity.keys)}

    def snapshot(self, first: int) -> Snapshot:
        identity = f"{self._identity.fingerprint} {versions()}"
        if self._identity.is_unverifiable[first]:
            identity += uuid.uuid4().hex  # so that no later sweep resumes from it
        return Snapshot(self._folder / f"state-{first:012d}.npz", identity)

    def save(self, runs: np.ndarray, values: Mapping[str, Any], kernels: Iterable[str]) -> None:
        header: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "fingerprint": self._identity.fingerprint,
            "versions": versions(),
            "variables": [*values, "runs"],
            "kernels": np.array(sorted(kernels), str),
        }
        name = f"chunk-{runs[0]:012d}-{len(runs)}-{self._identity.fingerprint[:8]}.npz"
        self._write(self._folder / name, {"runs": runs, **header, **values})

    def _write(self, path: Path, chunk: dict[str, Any]) -> None:
        sources, keys = self._identity.sources, self._identity.keys
        with atomically(path) as scratch:
            np.savez(
                scratch,
                sources=np.unique(sources[chunk["runs"]]),
                keys=keys[chunk["runs"]],
                **chunk,
            )


@contextlib.contextmanager
def open_checkpoint(folder: Path, identity: Identity) -> Iterator[Checkpoint]:
    """Keep other sweeps out of the folder, and clear what a killed one left half written."""
    with claimed(folder):
        for pattern in _OWN_FILES:
            _remove(folder, f".{pattern}")
        yield Checkpoint(folder, identity)


def delete_checkpoint(folder: Path) -> None:
    """Remove the chunks, whole or half written, and the folder unless it holds something else."""
    for pattern in _OWN_FILES:
        _remove(folder, f"{pattern}.npz")
        _remove(folder, f".{pattern}")
    _remove(folder, f"{LOCK_PREFIX}*")
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()


def _remove(folder: Path, pattern: str) -> None:
    for path in folder.glob(pattern):
        path.unlink(missing_ok=True)
