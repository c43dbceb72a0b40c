"""The state of a chunk's unfinished runs, so that a long one loses only minutes when it is stopped.

A snapshot holds an algorithm's own arrays, so it serves only the same sweep, cut in the same way,
under the same versions. Any other is passed over, and its runs start again.
"""

import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rescrl_jax.files import atomically

FORMAT_VERSION = 1
Saved = list[tuple[np.ndarray, list[np.ndarray]]]  # each batch's runs, and the leaves of its state


def _is_key(leaf: Any) -> bool:
    return bool(jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _plain(state: Any) -> list[Any]:
    return [jax.random.key_data(x) if _is_key(x) else x for x in jax.tree.leaves(state)]


def restored(template: Any, leaves: list[np.ndarray]) -> Any:
    """The leaves as a state like `template`, or None if they do not fit it."""
    if [(x.shape, x.dtype) for x in _plain(template)] != [(x.shape, x.dtype) for x in leaves]:
        return None

    def like(old: Any, new: Any) -> Any:
        return jax.random.wrap_key_data(new, impl=jax.random.key_impl(old)) if _is_key(old) else new

    old, structure = jax.tree.flatten(template)
    return jax.tree.unflatten(structure, map(like, old, leaves))


class Snapshot:
    def __init__(self, path: Path, identity: str) -> None:
        self._path, self._identity = path, identity

    def save(self, steps: int, batches: list[tuple[np.ndarray, Any]]) -> None:
        arrays: dict[str, Any] = {"format_version": FORMAT_VERSION, "identity": self._identity}
        arrays |= {"steps": steps, "counts": [len(batches), len(_plain(batches[0][1]))]}
        for i, (runs, state) in enumerate(batches):
            arrays |= {f"runs_{i}": runs} | {
                f"leaf_{i}_{j}": x for j, x in enumerate(_plain(state))
            }
        with atomically(self._path) as scratch:
            np.savez(scratch, **arrays)

    def load(self) -> tuple[int, Saved]:
        """How many steps the batches have taken, and the batches. There may be none."""
        try:
            with self._path.open("rb") as stream, np.load(stream, allow_pickle=False) as file:
                if (file["format_version"], file["identity"]) != (FORMAT_VERSION, self._identity):
                    return 0, []
                batches, leaves = map(range, file["counts"])
                saved = [
                    (file[f"runs_{i}"], [file[f"leaf_{i}_{j}"] for j in leaves]) for i in batches
                ]
                return int(file["steps"]), saved
        except UNREADABLE:
            return 0, []

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)


# Checksums catch changed bytes, and a broken header can raise any of these.
UNREADABLE = (zipfile.BadZipFile, EOFError, KeyError, OSError, RuntimeError, ValueError)
