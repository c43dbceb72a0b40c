"""The state of a chunk's unfinished runs, so that an interrupted long run loses only minutes.

A snapshot holds an algorithm's own arrays, so it is valid only for the same sweep, with the same
chunks and library versions. Any other snapshot is ignored, and its runs restart.
"""

import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rescrl_jax.aliases import AnyArray, PyTree
from rescrl_jax.files import atomically

FORMAT_VERSION = 1
Saved = list[tuple[np.ndarray, list[np.ndarray]]]  # each batch's runs, and the leaves of its state


def _is_key(leaf: AnyArray) -> bool:
    return bool(jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _storable_leaves(state: PyTree) -> list[AnyArray]:
    """Its leaves, with each random key as plain integers."""
    return [jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in jax.tree.leaves(state)]


def restored(template: PyTree, leaves: list[np.ndarray]) -> PyTree:
    """The leaves as a state like `template`, or None if they do not fit it."""
    expected = [(leaf.shape, leaf.dtype) for leaf in _storable_leaves(template)]
    if [(leaf.shape, leaf.dtype) for leaf in leaves] != expected:
        return None

    def like(old: jax.Array, new: Any) -> AnyArray:
        return jax.random.wrap_key_data(new, impl=jax.random.key_impl(old)) if _is_key(old) else new

    template_leaves, structure = jax.tree.flatten(template)
    return jax.tree.unflatten(structure, map(like, template_leaves, leaves))


class Snapshot:
    def __init__(self, path: Path, identity: str) -> None:
        self._path = path
        self._identity = identity

    def save(self, steps: int, batches: list[tuple[np.ndarray, Any]]) -> None:
        arrays: dict[str, Any] = {"format_version": FORMAT_VERSION, "identity": self._identity}
        arrays |= {"steps": steps, "counts": [len(batches), len(_storable_leaves(batches[0][1]))]}
        for i, (runs, state) in enumerate(batches):
            arrays[f"runs_{i}"] = runs
            arrays |= {f"leaf_{i}_{j}": leaf for j, leaf in enumerate(_storable_leaves(state))}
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
