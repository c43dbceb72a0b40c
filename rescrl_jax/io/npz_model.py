"""A model, or a whole problem, as NumPy arrays. Nothing is ever unpickled."""

import json
import warnings
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from numpy.lib import format as npy

from rescrl_jax.files import atomically, require_known_format
from rescrl_jax.io.building import ModelFile, Reading, Saved, label_texts, negated
from rescrl_jax.io.stored_labels import decode_labels, encode_labels
from rescrl_jax.model import checks
from rescrl_jax.model.constraints import Constraint
from rescrl_jax.model.labels import Slots, are_values, as_texts
from rescrl_jax.model.memory import require_memory
from rescrl_jax.model.notes import Notes
from rescrl_jax.model.outcomes import Listed, Outcomes
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.steps import ByStep

# Version 2 adds the criteria other than the discounted one, version 3 signals by transition and
# the states that an episode must reach, and version 4 the problem's notes.
FORMAT_VERSION = 4
_OUTCOMES = ("starts", "successors", "values", "shares", "elsewhere", "which")
_SPARSE = ("transitions_data", "transitions_indices", "transitions_indptr", "transitions_shape")
_LABELS = ("state_names", "action_names")
_OPTIONAL = ("discount", "initial", "action_mask", *_LABELS)
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_KINDS = {"at_least": 1, "at_most": -1}
_DEFAULTS: dict[str, Any] = {"hard": False, "scale": 1.0, "per_step": False}


def write_npz_problem(problem: Problem, path: Path) -> None:
    matrices, matrix_of_step = problem.matrices()
    matrix = scipy.sparse.vstack(matrices, "csr") if len(matrices) > 1 else matrices[0]
    parts = matrix.data, matrix.indices, matrix.indptr, matrix.shape
    arrays: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        **dict(zip(_SPARSE, parts, strict=True)),
        "constraints": json.dumps(_limit_entries(problem)),
        **{name: value for name in _OPTIONAL if (value := getattr(problem, name)) is not None},
    }
    arrays |= {name: as_texts(arrays[name]) for name in _LABELS if name in arrays}
    reward, *signals = (problem.signal(k) for k in range(1 + len(problem.constraint_names)))
    changing = {_utility(k): signal for k, signal in enumerate(signals) if signal.ndim == 3}
    constant = [0 * signal[0] if signal.ndim == 3 else signal for signal in signals]
    arrays |= {"reward": reward, **changing, **_note_arrays(problem.notes)}
    arrays["utilities"] = np.reshape(constant, (-1, problem.num_states, problem.num_actions))
    if problem.goals is not None:
        arrays["must_reach"] = problem.goals
    if problem.long_run:
        arrays["long_run"] = True
    if problem.horizon:
        names = "reward", "action_mask", "counted"
        timed = [name for name in names if np.ndim(arrays.get(name, 0)) == 3]
        final = problem.final_values.T
        arrays["horizon"] = problem.horizon
        arrays["by_step"] = np.array([*timed, *changing], str)
        arrays["final_reward"] = final[0]
        arrays["final_utilities"] = final[1:]
        if len(matrices) > 1:
            arrays["transitions_of_step"] = matrix_of_step
    for index, outcomes in problem.outcomes().items():
        arrays |= _outcome_arrays(outcomes, index)
    with atomically(path) as scratch:
        np.savez_compressed(scratch, **arrays)


def _limit_entries(problem: Problem) -> list[dict[str, Any]]:
    limits = problem.constraints
    return [
        {
            "name": rule.name,
            "kind": "at_least" if rule.sign > 0 else "at_most",
            "threshold": float(threshold),
            "hard": rule.hard,
            "scale": "threshold" if rule.relative else float(unit),
            "per_step": rule.per_step,
        }
        for rule, threshold, unit in zip(
            limits.rules, problem.thresholds, limits.units, strict=True
        )
    ]


def _outcome_arrays(outcomes: Outcomes | None, index: int | str) -> dict[str, np.ndarray]:
    parts = {f"outcomes_{index}_{part}": getattr(outcomes, part, None) for part in _OUTCOMES}
    return {name: array for name, array in parts.items() if array is not None}


def _note_arrays(notes: Notes) -> dict[str, Any]:
    """What version 4 adds. `_read_notes` is its inverse."""
    arrays: dict[str, Any] = {"logged": notes.logged, "may_start": notes.may_start}
    entry: dict[str, Any] = {"goal": notes.goal, "sign": notes.sign}
    entry["accruing"] = None if notes.accruing is None else sorted(notes.accruing)
    entry["chances"] = sorted(notes.chances)
    for name in _LABELS:
        labels = getattr(notes, name)
        if isinstance(labels, Slots):
            arrays["slots"] = labels.table
            entry[name] = encode_labels(labels.names)
        elif are_values(labels):
            entry[name] = encode_labels(labels)
    for name, limit in notes.at_risk.items():  # there is at most one
        entry["counted"] = {"name": name, "sign": limit.sign, "threshold": float(limit.threshold)}
        expected, outcomes = limit.signal
        arrays["counted"] = expected.values if isinstance(expected, ByStep) else expected
        arrays |= {"counted_final": limit.final, **_outcome_arrays(outcomes, "counted")}
    arrays["notes"] = json.dumps(entry, separators=(",", ":")).encode()
    return {name: array for name, array in arrays.items() if array is not None}


def _read_notes(arrays: dict[str, Any], shape: tuple[int, ...]) -> Notes:
    """Pop the version 4 entries, for a problem of this (states, actions) shape."""
    entry = json.loads(arrays.pop("notes").item())
    labels: dict[str, Any] = {name: decode_labels(entry[name]) for name in _LABELS if name in entry}
    tables = {name: arrays.pop(name, None) for name in ("logged", "may_start", "slots")}
    for name, table in tables.items():
        wanted, kinds = (shape[:1], "b") if name == "may_start" else (shape, "iu")
        if table is not None and (table.shape != wanted or table.dtype.kind not in kinds):
            raise ValueError(f"{name!r} does not fit the problem")
    if any(len(set(names)) < len(names) for names in labels.values()):
        raise ValueError("a label repeats")
    if (slots := tables.pop("slots")) is not None:
        if slots.min() < -1 or slots.max() >= len(labels["action_names"]):
            raise ValueError("a slot holds an action that has no name")
        labels["action_names"] = Slots(labels["action_names"], slots)
    if any(len(labels.get(name, range(n))) != n for name, n in zip(_LABELS, shape, strict=True)):
        raise ValueError("the labels do not fit the problem")
    if entry["sign"] not in (1, -1) or not isinstance(entry["goal"], str):
        raise ValueError("the objective needs a name, and a sign of 1 or -1")
    at_risk = {}
    if counted := entry.get("counted"):
        signal = _with_outcomes(arrays.pop("counted"), "counted", arrays)
        at_risk[counted["name"]] = Constraint(
            signal if isinstance(signal, Listed) else Listed(signal, None),
            counted["threshold"],
            counted["sign"],
            final=arrays.pop("counted_final", None),
            **_DEFAULTS,
        )
    return Notes(
        goal=entry["goal"],
        sign=entry["sign"],
        accruing=None if entry["accruing"] is None else frozenset(entry["accruing"]),
        chances=frozenset(entry["chances"]),
        at_risk=at_risk,
        **labels | tables,
    )


def _with_outcomes(
    signal: np.ndarray | ByStep, index: int | str, arrays: dict[str, Any]
) -> np.ndarray | ByStep | Listed:
    """The reward (0) or a constraint's signal, with what version 3 adds to it."""
    parts = [arrays.pop(f"outcomes_{index}_{part}", None) for part in _OUTCOMES]
    if parts[0] is None:
        return signal
    outcomes = Outcomes(*parts)
    shape = np.shape(signal.values if isinstance(signal, ByStep) else signal)[-2:]
    # The outcomes are laid out as a CSR matrix, so SciPy can check their indices.
    layout = outcomes.values, outcomes.successors, outcomes.starts
    scipy.sparse.csr_array(layout, (outcomes.elsewhere.size, 2**31)).check_format(full_check=True)
    if outcomes.elsewhere.shape[1:] != shape or outcomes.shares.shape != outcomes.values.shape:
        raise ValueError("a signal's outcomes do not fit it")
    return Listed(signal, outcomes)


def _utility(index: int) -> str:
    return f"utility_{index}"


def _criterion(arrays: dict[str, Any]) -> dict[str, Any]:
    """Pop the version 2 entries, and mark the arrays that have an axis of steps."""
    try:
        for name in arrays.pop("by_step", np.array([])).ravel().tolist():
            arrays[name] = ByStep(arrays[name])
        given = {
            name: arrays.pop(name).item() for name in ("horizon", "long_run") if name in arrays
        }
        if "transitions_of_step" in arrays:
            matrix_of_step = arrays.pop("transitions_of_step")
            stacked = arrays["transitions"]
            pairs = stacked.shape[0] // (matrix_of_step.max() + 1)
            matrices = {i: stacked[i * pairs : (i + 1) * pairs] for i in set(matrix_of_step)}
            arrays["transitions"] = ByStep([matrices[i] for i in matrix_of_step])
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
    if version > 2:
        arguments["must_reach"] = arrays.pop("must_reach", None)
    arguments |= {name: arrays.pop(name) for name in ("transitions", *_OPTIONAL) if name in arrays}

    if "constraints" in arrays:
        return _saved_model(arguments, arrays, version)
    signal = _by_name(arrays)
    has_start = "initial" in arguments
    return ModelFile(arguments, list(arrays), signal, has_free_order=True, has_start=has_start)


def _saved_model(arguments: dict[str, Any], arrays: dict[str, Any], version: int) -> ModelFile:
    try:
        constraints = _read_constraints(arrays, version)
        reward = arrays.pop("reward")
        shape = np.shape(reward.values if isinstance(reward, ByStep) else reward)[-2:]
        reward = _with_outcomes(reward, 0, arrays) if version > 2 else reward
        notes = _read_notes(arrays, shape) if version > 3 else Notes()
    except _MALFORMED as error:
        raise ValueError(
            f"its 'constraints' or 'notes' are not as save_problem writes them: {error}"
        ) from None
    labels = {name: getattr(notes, name) for name in _LABELS if getattr(notes, name) is not None}
    # The objective keeps its own name and sign, unless a constraint has that name.
    signals = {notes.goal: reward if notes.sign > 0 else negated(reward, "reward")}
    signals |= {name: limit.signal for name, limit in constraints.items()}
    finals = {name: limit.final for name, limit in constraints.items() if limit.final is not None}
    if arguments.get("final_reward") is not None:
        finals.setdefault(notes.goal, notes.sign * arguments["final_reward"])
    accruing = notes.accruing
    if accruing and "reward" in accruing:
        accruing |= {notes.goal}
    return ModelFile(
        arguments | labels,
        list(signals | arrays),
        _by_name(signals | arrays),
        constraints,
        accruing=accruing,
        has_start=notes.may_start is None,
        saved=Saved(notes, reward, finals),
    )


def _read_constraints(arrays: dict[str, Any], version: int) -> dict[str, Constraint]:
    stored = json.loads(str(arrays.pop("constraints")))
    constraints = {}
    finals = arrays.pop("final_utilities", None) if version > 1 else None
    for i, (entry, signal) in enumerate(zip(stored, arrays.pop("utilities"), strict=True)):
        signal = arrays.pop(_utility(i), signal) if version > 1 else signal
        signal = _with_outcomes(signal, 1 + i, arrays) if version > 2 else signal
        entry["final"] = None if finals is None else finals[i]
        name = entry.pop("name")
        sign = _KINDS[entry.pop("kind")]
        constraints[name] = Constraint(signal, sign=sign, **_DEFAULTS | entry)
    return constraints


def _by_name(signals: dict[str, Any]) -> Callable[[str], Any]:
    def signal_named(name: str) -> Any:
        if name not in signals:
            raise checks.unknown("array", name, signals)
        return signals[name]

    return signal_named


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
        raise ValueError(f"it is not a valid .npz file: {error}") from None


def _holds_objects(archive: zipfile.ZipFile, name: str) -> bool:
    if not name.endswith(".npy"):
        return False
    with archive.open(name) as member:
        is_version_1 = npy.read_magic(member) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        return read_header(member)[2].hasobject
