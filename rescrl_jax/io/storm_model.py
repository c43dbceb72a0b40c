"""A PRISM, JANI or DRN file, which Storm parses and builds."""

import contextlib
import re
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from rescrl_jax.io.building import ModelFile, Reading
from rescrl_jax.io.queries import Choices, model_for
from rescrl_jax.io.storm_formulas import parse_query, read_objectives
from rescrl_jax.io.text import read_text
from rescrl_jax.model import checks

_STRAY = "out_of_bounds"


def read_storm_model(path: Path, reading: Reading) -> ModelFile:
    with _storm() as storm, tempfile.TemporaryDirectory() as folder:
        # Storm's parsers refuse a byte order mark.
        (copy := Path(folder, "model")).write_text(read_text(path), "utf-8")
        build, query, has_always = _parse(storm, copy, path.suffix.lower(), reading)
        model = build(False)
        if model.model_type.name not in ("MDP", "DTMC"):
            raise ValueError(f"it is a {model.model_type.name}, but only MDPs and DTMCs are read")
        if len(starts := list(model.initial_states)) != 1:
            raise ValueError(f"it has {len(starts):,} initial states, but must have one")
        if model.labeling.contains_label(_STRAY) and not model.labeling.get_states(_STRAY).empty():
            raise ValueError("an update takes a variable out of its range")
        moves, owner = _moves(storm, model, Path(folder, "arrays"))
        choices = Choices(
            moves, owner, starts[0], lambda: _variables(build), *_actions(model, owner)
        )
        objectives = read_objectives(storm, model, query, has_always, choices.owner)
    return model_for(choices, objectives, reading.soft)


@contextlib.contextmanager
def _storm() -> Iterator[Any]:
    """Its errors become ValueError. It would also print them, to standard output."""
    try:
        import stormpy
    except ImportError:
        raise ValueError("reading it needs Storm: pip install 'rescrl-jax[storm]'") from None
    level = stormpy.developer.get_log_level()
    stormpy.developer.set_log_level(stormpy.developer.LogLevel.OFF)
    try:
        yield stormpy
    except (RuntimeError, stormpy.exceptions.StormError) as error:
        raise ValueError(" ".join(re.sub(r"^\w+Exception: ", "", str(error)).split())) from None
    finally:
        stormpy.developer.set_log_level(level)


def _parse(storm: Any, path: Path, suffix: str, reading: Reading) -> tuple[Any, Any, bool]:
    """A function `(with_variables)` that builds the model, and what `parse_query` gives."""
    program, stored = None, []
    if suffix == ".jani":
        program, stored = storm.parse_jani_model(path)
    elif suffix != ".drn":
        program = storm.parse_prism_program(path, prism_compatibility=True)
    named = {own.get_name(): own for own in stored}
    if not isinstance(reading.query, str):
        own = f" The file's own are: {', '.join(named)}." * bool(named)
        raise ValueError(f"give a query, such as --query 'Pmax=? [F \"goal\"]' (or query=).{own}")
    if named and reading.query.isidentifier() and reading.query not in named:
        raise checks.unknown("property", reading.query, named)
    query, has_always = named.get(reading.query), False
    if query is None:
        query, has_always = parse_query(storm, reading.query, program)
    if program is None:
        if reading.constants:
            raise ValueError("a DRN file has no constants")
        options = storm.io.DirectEncodingParserOptions()
        options.build_choice_labeling = True
        model = storm.build_model_from_drn(path, options=options)
        return lambda _: model, query, has_always
    program, (query,) = storm.instantiate_constants(program, reading.constants or "", query)
    if missing := [own.name for own in program.constants if not own.defined]:
        raise ValueError(f"give the constants {', '.join(missing)}, with --constants or constants=")

    def build(with_variables: bool) -> Any:
        # Storm stops where a lone formula is decided, which it would misread for a bounded G.
        options = storm.BuilderOptions(
            [query] * (1 + has_always), storm.io.SymbolicModelDescription(program)
        )
        options.set_build_state_valuations(with_variables)
        options.set_build_choice_labels()
        options.set_add_out_of_bounds_state(not with_variables)  # which works only once
        return storm.build_model(program, options=options)

    return build, query, has_always


def _variables(build: Any) -> dict[str, Any]:
    """They can double the time of building, so it is done again if they are wanted."""
    with _storm():
        model = build(True)
    values = model.has_state_valuations() and model.state_valuations
    each = values.get_all_variables() if values else ()
    each = sorted(each, key=lambda own: (own.has_boolean_type(), own.offset))
    return {own.name: values.get_values_states(own) for own in each} or {
        "number": range(model.nr_states)
    }


def _moves(storm: Any, model: Any, scratch: Path) -> tuple[Any, np.ndarray]:
    """Through Storm's binary format, as reading a matrix entry by entry is far slower."""
    options = storm.io.UmbExportOptions()
    options.compression = storm.io.CompressionMode.NO_COMPRESSION
    storm.io.export_to_umb(model, scratch, options=options)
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


def _actions(model: Any, owner: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Each choice's action. A state's second choice with a label is "LABEL 2"."""
    labels = sorted(model.choice_labeling.get_labels()) if model.has_choice_labeling() else []
    label = np.zeros(len(owner), int)
    for number, name in enumerate(labels, 1):
        label[np.fromiter(model.choice_labeling.get_choices(name), int)] = number
    order = np.argsort(key := owner * (1 + len(labels)) + label, kind="stable")
    repeat = np.zeros(len(owner), int)
    repeat[order] = np.arange(len(owner)) - np.searchsorted(key[order], key[order])
    kinds, action = np.unique(label * (width := repeat.max() + 1) + repeat, return_inverse=True)
    names = [["[]", *labels][k // width] + f" {k % width + 1}" * bool(k % width) for k in kinds]
    return action, names
