"""A PRISM, JANI or DRN file, which Storm parses and builds."""

import contextlib
import functools
import re
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse

from rescrl_jax.io.building import ModelFile, Reading
from rescrl_jax.io.queries import CheckerModel, model_for
from rescrl_jax.io.storm_formulas import read_objectives
from rescrl_jax.io.storm_parsing import BOUNDED_ALWAYS, Parsed, constant_texts, parse, read_drn
from rescrl_jax.io.storm_trial import require_parsable
from rescrl_jax.io.text import read_text

if TYPE_CHECKING:
    from stormpy.models import SparseModel

_STRAY = "out_of_bounds"


def read_storm_model(path: Path, reading: Reading) -> ModelFile:
    with _storm(), tempfile.TemporaryDirectory() as folder:
        # Storm reads a copy, since its parsers refuse a byte order mark.
        text = read_text(path)
        scratch = Path(folder, f"model{path.suffix.lower()}")
        require_parsable(text, scratch, reading.query, constant_texts(reading.constants))
        parsed = parse(text, scratch, reading.query, reading.constants)
        is_explicit = scratch.suffix == ".drn"
        model = read_drn(text, scratch) if is_explicit else _build(parsed)
        if model.model_type.name not in ("MDP", "DTMC"):
            raise ValueError(f"it is a {model.model_type.name}, but only MDPs and DTMCs are read")
        starts = list(model.initial_states)
        if len(starts) != 1:
            raise ValueError(f"it has {len(starts):,} initial states, but must have one")
        if model.labeling.contains_label(_STRAY) and not model.labeling.get_states(_STRAY).empty():
            raise ValueError("an update takes a variable out of its range")
        moves, owner = _moves(model, Path(folder, "arrays"))
        variables = functools.partial(_variables, None if is_explicit else parsed, model.nr_states)
        choices = CheckerModel(moves, owner, starts[0], variables, *_actions(model, owner))
        objectives = read_objectives(model, parsed, owner)
    return model_for(choices, objectives, reading.soft)


@contextlib.contextmanager
def _storm() -> Iterator[None]:
    """Its errors become ValueError. It would also print them, to standard output."""
    try:
        import stormpy
    except ImportError:
        raise ValueError("reading it needs Storm: pip install 'rescrl-jax[storm]'") from None
    level = stormpy.developer.get_log_level()
    stormpy.developer.set_log_level(stormpy.developer.LogLevel.OFF)
    try:
        yield
    except (RuntimeError, stormpy.exceptions.StormError) as error:
        raise ValueError(" ".join(re.sub(r"^\w+Exception: ", "", str(error)).split())) from None
    finally:
        stormpy.developer.set_log_level(level)


def _build(parsed: Parsed, with_variables: bool = False) -> "SparseModel":
    import stormpy

    formulas = [parsed.query.get_raw_formula()]
    if parsed.has_bounded_always:
        # Storm explores no further where a single formula is decided, and would take G for U.
        formulas = 2 * [formulas[0].substitute_labels_by_labels({BOUNDED_ALWAYS: "init"})]
    options = stormpy.BuilderOptions(formulas, stormpy.io.SymbolicModelDescription(parsed.program))
    if parsed.has_default_reward:
        options.set_build_all_reward_models()
    options.set_build_state_valuations(with_variables)
    options.set_build_choice_labels()
    options.set_add_out_of_bounds_state(not with_variables)  # which works only once
    return stormpy.build_model(parsed.program, options=options)


def _variables(parsed: Parsed | None, num_states: int) -> dict[str, Sequence[object]]:
    """Their values by state. These can double the time of building, so it is redone on demand."""
    numbered: dict[str, Sequence[object]] = {"number": range(num_states)}
    if parsed is None:
        return numbered
    with _storm():
        values = _build(parsed, with_variables=True).state_valuations
    variables = sorted(
        values.get_all_variables(),
        key=lambda variable: (variable.has_boolean_type(), variable.offset),
    )
    return {variable.name: values.get_values_states(variable) for variable in variables} or numbered


def _moves(model: "SparseModel", scratch: Path) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """Through Storm's binary format, as reading a matrix entry by entry is far slower."""
    import stormpy

    options = stormpy.io.UmbExportOptions()
    options.compression = stormpy.io.CompressionMode.NO_COMPRESSION
    stormpy.io.export_to_umb(model, scratch, options=options)
    with tarfile.open(scratch) as archive:

        def read(name: str, kind: str) -> np.ndarray:
            return np.frombuffer(archive.extractfile(f"{name}.bin").read(), kind)  # type: ignore[union-attr]

        parts = read("branch-to-probability", "<f8"), read("branch-to-target", "<i8")
        shape = model.nr_choices, model.nr_states
        moves = scipy.sparse.csr_array((*parts, read("choice-to-branches", "<i8")), shape)
        owner = np.arange(model.nr_states)
        if model.nr_choices > model.nr_states:
            owner = np.repeat(owner, np.diff(read("state-to-choices", "<i8")))
    return moves, owner


def _actions(model: "SparseModel", owner: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Each choice's action. A state's second choice with a label is "LABEL 2"."""
    labels = sorted(model.choice_labeling.get_labels()) if model.has_choice_labeling() else []
    label = np.zeros(len(owner), int)
    for number, name in enumerate(labels, 1):
        label[np.fromiter(model.choice_labeling.get_choices(name), int)] = number
    key = owner * (1 + len(labels)) + label
    order = np.argsort(key, kind="stable")
    repeat = np.zeros(len(owner), int)  # how many earlier choices of its state have its label
    repeat[order] = np.arange(len(owner)) - np.searchsorted(key[order], key[order])
    width = repeat.max() + 1
    kinds, action = np.unique(label * width + repeat, return_inverse=True)
    texts = ["[]", *labels]
    names = []
    for kind in kinds:
        index, earlier = divmod(kind, width)
        names.append(f"{texts[index]} {earlier + 1}" if earlier else texts[index])
    return action, names
