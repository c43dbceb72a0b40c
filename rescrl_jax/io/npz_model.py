"""A model, or a whole problem, as NumPy arrays. Nothing is ever unpickled."""

import itertools
import json
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from numpy.lib import format as npy

from rescrl_jax.files import atomically, require_known_format
from rescrl_jax.io.building import ModelFile, Reading, label_texts
from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.constraints import Constraint
from rescrl_jax.model.interface import (
    constraints_of,
    final_values,
    goals_of,
    matrices_of,
    outcomes_of,
    signal_of,
)
from rescrl_jax.model.labels import as_texts
from rescrl_jax.model.memory import require_memory
from rescrl_jax.model.outcomes import Listed, Outcomes
from rescrl_jax.model.steps import ByStep

# Version 2 adds the criteria other than the discounted one, and version 3 signals by transition
# and the states that an episode must reach. A problem is written in the lowest that holds it.
FORMAT_VERSION = 3
_OUTCOMES = ("starts", "successors", "values", "shares", "elsewhere", "which")
_SPARSE = ("transitions_data", "transitions_indices", "transitions_indptr", "transitions_shape")
_OPTIONAL = ("discount", "initial", "action_mask", "state_names", "action_names")
_KINDS = {"at_least": 1, "at_most": -1}
_DEFAULTS: dict[str, Any] = {"hard": False, "scale": 1.0, "per_step": False}


def write_npz_problem(problem: CMDP, path: Path) -> None:
    matrices, which = matrices_of(problem)
    matrix = scipy.sparse.vstack(matrices, "csr") if len(matrices) > 1 else matrices[0]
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
    parts, outcomes = (
        (matrix.data, matrix.indices, matrix.indptr, matrix.shape),
        outcomes_of(problem),
    )
    arrays: dict[str, Any] = {
        "format_version": 3 if outcomes else 1 if problem.criterion == "discounted" else 2,
        **dict(zip(_SPARSE, parts, strict=True)),
        "constraints": json.dumps(constraints),
        **{name: value for name in _OPTIONAL if (value := getattr(problem, name)) is not None},
    }
    arrays |= {
        name: as_texts(arrays[name]) for name in arrays.keys() & {"state_names", "action_names"}
    }
    signals = [signal_of(problem, k) for k in range(1 + len(constraints))]
    changing = {_utility(k): own for k, own in enumerate(signals[1:]) if own.ndim == 3}
    constant = [0 * own[0] if own.ndim == 3 else own for own in signals[1:]]
    arrays |= {"reward": signals[0], **changing}
    arrays["utilities"] = np.reshape(constant, (-1, problem.num_states, problem.num_actions))
    if goals_of(problem) is not None:
        arrays |= {"format_version": 3, "must_reach": goals_of(problem)}
    if problem.long_run:
        arrays["long_run"] = True
    if problem.horizon:
        timed = [name for name in ("reward", "action_mask") if np.ndim(arrays.get(name, 0)) == 3]
        final = final_values(problem).T
        arrays |= {"horizon": problem.horizon, "by_step": np.array([*timed, *changing], str)}
        arrays |= {"final_reward": final[0], "final_utilities": final[1:]}
        arrays |= {"transitions_of_step": which} if len(matrices) > 1 else {}
    for (k, own), part in itertools.product(outcomes.items(), _OUTCOMES):
        if getattr(own, part) is not None:
            arrays[f"outcomes_{k}_{part}"] = getattr(own, part)
    with atomically(path) as scratch:
        np.savez_compressed(scratch, **arrays)


def _with_outcomes(signal: Any, index: int, arrays: dict[str, Any]) -> Any:
    """The reward (0) or a constraint's signal, with what version 3 adds to it."""
    parts = [arrays.pop(f"outcomes_{index}_{part}", None) for part in _OUTCOMES]
    if parts[0] is None:
        return signal
    own, shape = Outcomes(*parts), np.shape(getattr(signal, "values", signal))[-2:]
    layout = own.values, own.successors, own.starts
    scipy.sparse.csr_array(layout, (own.elsewhere.size, 2**31)).check_format(full_check=True)
    if own.elsewhere.shape[1:] != shape or own.shares.shape != own.values.shape:
        raise ValueError("a signal's outcomes do not fit it")
    return Listed(signal, own)


def _utility(index: int) -> str:
    return f"utility_{index}"


def _criterion(arrays: dict[str, Any]) -> dict[str, Any]:
    """Take out what version 2 adds, and mark the arrays that have an axis of steps."""
    try:
        for name in arrays.pop("by_step", np.array([])).ravel().tolist():
            arrays[name] = ByStep(arrays[name])
        given = {
            name: arrays.pop(name).item() for name in ("horizon", "long_run") if name in arrays
        }
        if "transitions_of_step" in arrays:
            which, stacked = arrays.pop("transitions_of_step"), arrays["transitions"]
            pairs = stacked.shape[0] // (which.max() + 1)
            each = {i: stacked[i * pairs : (i + 1) * pairs] for i in set(which)}
            arrays["transitions"] = ByStep([each[i] for i in which])
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ValueError(f"its horizon, long_run or steps are malformed: {error}") from None
    return given | {"final_reward": arrays.pop("final_reward", None)}


def read_npz_model(path: Path, reading: Reading) -> ModelFile:
    if label_texts(reading.terminal):
        raise ValueError("terminal states are for CSV files: in an .npz, give them a self-loop")
    if reading.decimal:
        warnings.warn("a decimal mark has no effect: an .npz holds no text numbers", stacklevel=3)
    arrays = _load(path)
    version = arrays.pop("format_version", np.array(1)).item()
    require_known_format(version, FORMAT_VERSION)
    if "transitions" not in arrays and set(_SPARSE) <= set(arrays):
        *parts, shape = (arrays.pop(name) for name in _SPARSE)
        arrays["transitions"] = scipy.sparse.csr_array(tuple(parts), shape=tuple(shape))
        arrays["transitions"].check_format(full_check=True)
    if "transitions" not in arrays:
        raise ValueError(f"it has no array 'transitions', only {sorted(arrays)}")
    # In version 1 these names are free for signals.
    arguments = _criterion(arrays) if version > 1 else {}
    arguments |= {"must_reach": arrays.pop("must_reach", None)} if version > 2 else {}
    arguments |= {name: arrays.pop(name) for name in ("transitions", *_OPTIONAL) if name in arrays}

    constraints, is_saved = {}, "constraints" in arrays
    if is_saved:
        try:
            stored = json.loads(str(arrays.pop("constraints")))
            if version > 2:
                arrays["reward"] = _with_outcomes(arrays["reward"], 0, arrays)
            finals = arrays.pop("final_utilities", None) if version > 1 else None
            for i, (entry, signal) in enumerate(zip(stored, arrays.pop("utilities"), strict=True)):
                signal = arrays.pop(_utility(i), signal) if version > 1 else signal
                signal = _with_outcomes(signal, 1 + i, arrays) if version > 2 else signal
                entry["final"] = None if finals is None else finals[i]
                name, sign = entry.pop("name"), _KINDS[entry.pop("kind")]
                constraints[name] = Constraint(signal, sign=sign, **_DEFAULTS | entry)
                arrays.setdefault(name, signal)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"its 'constraints' are not as save_problem writes them: {error}"
            ) from None

    def signal_named(name: str) -> np.ndarray:
        if name not in arrays:
            raise checks.unknown("array", name, arrays)
        return arrays[name]

    return ModelFile(arguments, list(arrays), signal_named, constraints, (), not is_saved)


def _load(path: Path) -> dict[str, Any]:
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
