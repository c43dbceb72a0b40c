"""A model, or a whole problem, as NumPy arrays. Nothing is ever unpickled."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from numpy.lib import format as npy

from rescrl_jax.files import atomically, require_known_format
from rescrl_jax.io.model_file import ModelFile
from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.constraints import at_least, at_most
from rescrl_jax.model.interface import constraints_of
from rescrl_jax.model.memory import require_memory

FORMAT_VERSION = 1
_SPARSE = ("transitions_data", "transitions_indices", "transitions_indptr", "transitions_shape")
_OPTIONAL = ("discount", "initial", "action_mask", "state_names", "action_names")
_KINDS = {"at_least": at_least, "at_most": at_most}


def write_npz_problem(problem: CMDP, path: Path) -> None:
    matrix = problem.transition_matrix()
    constraints = [
        {
            "name": rule.name,
            "kind": "at_least" if rule.sign > 0 else "at_most",
            "threshold": float(threshold),
            "hard": rule.hard,
            "scale": "threshold" if rule.relative else float(scale),
            "per_step": rule.per_step,
        }
        for rule, threshold, scale in zip(
            constraints_of(problem).rules,
            problem.thresholds,
            constraints_of(problem).units,
            strict=True,
        )
    ]
    parts = matrix.data, matrix.indices, matrix.indptr, matrix.shape
    arrays: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        **dict(zip(_SPARSE, parts, strict=True)),
        "reward": problem.reward,
        "utilities": problem.utilities,
        "constraints": json.dumps(constraints),
        **{name: value for name in _OPTIONAL if (value := getattr(problem, name)) is not None},
    }
    with atomically(path) as scratch:
        np.savez(scratch, **arrays)


def read_npz_model(path: Path) -> ModelFile:
    arrays = _load(path)
    require_known_format(arrays.pop("format_version", np.array(1)).item(), FORMAT_VERSION)
    if "transitions" in arrays:
        transitions = arrays.pop("transitions")
    elif set(_SPARSE) <= set(arrays):
        *parts, shape = (arrays.pop(name) for name in _SPARSE)
        transitions = scipy.sparse.csr_array(tuple(parts), shape=tuple(shape))
        transitions.check_format(full_check=True)
    else:
        raise ValueError(f"it has no array 'transitions', only {sorted(arrays)}")
    arguments = {name: arrays.pop(name) for name in _OPTIONAL if name in arrays}

    constraints = {}
    if "constraints" in arrays:
        try:
            stored = json.loads(str(arrays.pop("constraints")))
            for entry, signal in zip(stored, arrays.pop("utilities"), strict=True):
                name, make = entry.pop("name"), _KINDS[entry.pop("kind")]
                constraints[name] = make(signal, **entry)
                arrays.setdefault(name, signal)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"its 'constraints' are not as save_problem writes them: {error}"
            ) from None

    def signal_named(name: str) -> np.ndarray:
        if name not in arrays:
            raise checks.unknown("array", name, arrays)
        return arrays[name]

    return ModelFile(
        {"transitions": transitions, **arguments}, list(arrays), signal_named, constraints
    )


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(entry.file_size for entry in archive.infolist())
            if any(_holds_objects(archive, name) for name in archive.namelist()):
                raise ValueError(
                    "it holds Python objects, which are unsafe to load. Save arrays of numbers "
                    "or text."
                )
        require_memory(4 * unpacked, "its arrays", "Use a smaller model")
        with np.load(path, allow_pickle=False) as file:
            return {name: np.asarray(file[name]) for name in file.files}
    except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError) as error:
        raise ValueError(f"it is not a sound .npz file: {error}") from None


def _holds_objects(archive: zipfile.ZipFile, name: str) -> bool:
    if not name.endswith(".npy"):
        return False
    with archive.open(name) as member:
        is_first = npy.read_magic(member) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        return read_header(member)[2].hasobject
