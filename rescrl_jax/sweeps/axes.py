"""Parsing `over`. An axis is the values of one setting, or a list of joint settings."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rescrl_jax.algorithms import registry
from rescrl_jax.core.methods import checked_algorithm
from rescrl_jax.core.protocol import Algorithm
from rescrl_jax.core.settings import NOT_NUMBERS, for_constraints, numeric_fields
from rescrl_jax.model import checks
from rescrl_jax.model.memory import require_memory
from rescrl_jax.model.problem import Problem
from rescrl_jax.sweeps.labels import storable
from rescrl_jax.sweeps.points import with_value


class Axis(NamedTuple):
    labels: Any
    columns: dict[str, np.ndarray]  # the value of each of its settings at each label


class AxisReader(NamedTuple):
    problems: Sequence[Problem]
    constraints: Sequence[str]  # of any of them
    algorithms: Sequence[Algorithm]

    def read(self, over: object) -> dict[str, Axis]:
        if not isinstance(over, Mapping | None):
            raise ValueError("over must map each axis to its values, as in {'alpha': [0.1, 1]}")
        axes = {name: self._axis(name, given) for name, given in (over or {}).items()}
        names = [used for name, axis in axes.items() for used in {name, *axis.columns}]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"over has {repeated[0]!r} more than once")
        return axes

    def _axis(self, name: str, given: Any) -> Axis:
        what = f"over[{name!r}]"
        if (table := _as_table(given, what)) is None:
            values = self._column(name, given, what)
            unique, counts = np.unique(values, return_counts=True)
            if len(unique) < len(values):
                raise ValueError(f"{what} has the value {unique[counts.argmax()]:g} more than once")
            return Axis(values, {name: values})
        if not isinstance(name, str) or name in table or name in self._settings():
            raise ValueError(
                f"{what} is a list of settings, so it needs a name of its own, such as 'setting'"
            )
        columns = {
            setting: self._column(setting, table[setting], f"{what}[{setting!r}]")
            for setting in table
        }
        if len(lengths := {len(values) for values in columns.values()}) != 1:
            found = ", ".join(
                f"{setting!r} has {len(values)}" for setting, values in columns.items()
            )
            raise ValueError(f"{what} needs columns of one length, but {found or 'it has none'}")
        labels = list(given.index) if hasattr(given, "columns") else range(lengths.pop())
        if len(set(labels)) < len(labels):
            raise ValueError(f"the index of {what} repeats: use reset_index(drop=True)")
        return Axis(storable(labels, name) if isinstance(labels, list) else labels, columns)

    def _settings(self) -> dict[str, bool]:
        """Each setting that can be swept, and whether it is static."""
        kinds = ("alpha", "threshold", "scale")
        by_constraint = (f"{kind}.{name}" for kind in kinds for name in self.constraints)
        known = dict.fromkeys(["alpha", "seed", "discount", *by_constraint], False)
        for algorithm in self.algorithms:
            known |= numeric_fields(algorithm, self.constraints)
        return known

    def _column(self, name: str, given: object, what: str) -> np.ndarray:
        """One setting's values, checked."""
        if name not in (known := self._settings()):
            # A built-in's field is an axis of every sweep, so that one `over` serves them all.
            built_in = _built_in_fields().items()
            known |= {field: is_static for field, is_static in built_in if field not in known}
        if name not in known and str(name).startswith("schedule."):
            raise ValueError(
                f"{what}: no algorithm has a schedule=rc.Schedule(...) with that parameter"
            )
        if name not in known:
            raise checks.unknown("axis", name, known)
        if isinstance(given, range):
            require_memory(24 * len(given), what, "Sweep fewer values")
        values = np.atleast_1d(checks.finite(given, what))
        if values.ndim != 1 or not len(values):
            raise ValueError(f"{what} must be a list of numbers, but has shape {values.shape}")
        kind, _, constraint = name.partition(".")
        if kind == "seed":
            valid = (values == np.round(values)) & (values >= 0) & (values < 2**32)
            checks.require(valid, values, what, f"a whole number from 0 to {2**32 - 1}")
            return values.astype(np.int64)
        if kind == "scale":
            return checks.positive(values, what)
        if kind == "discount":
            checks.require((values >= 0) & (values <= 1), values, what, "in [0, 1]")
        elif kind == "threshold":
            problem = next(p for p in self.problems if constraint in p.constraint_names)
            # Only for its checks, which the value nearest to 0 is the likeliest to fail.
            problem.with_thresholds({constraint: values[np.abs(values).argmin()]})
        elif kind == "alpha" or (constraint and kind != "schedule"):
            checks.non_negative(values, what)
        else:
            is_static = known[name]
            if is_static and (values == np.round(values)).all():
                values = values.astype(np.int64)
            samples = np.unique(values) if is_static else [values.min(), values.max()]
            self._check_with_algorithms(name, samples)
        return values

    def _check_with_algorithms(self, name: str, values: Iterable[np.generic]) -> None:
        for algorithm in self.algorithms:
            if name not in numeric_fields(algorithm):
                continue
            for value in values:
                changed = with_value(algorithm, self.problems[0], name, value.item())
                for_constraints(checked_algorithm(changed), self.constraints)


def _as_table(given: Any, what: str) -> dict[str, Any] | None:
    """The columns of a dict, a DataFrame or a list of dicts."""
    if isinstance(given, Mapping) or hasattr(given, "columns"):
        return {name: given[name] for name in given}
    if not (isinstance(given, list | tuple) and given and isinstance(given[0], Mapping)):
        return None
    for number, row in enumerate(given):
        if not isinstance(row, Mapping) or row.keys() != given[0].keys():
            raise ValueError(f"row {number} of {what} must have the settings {list(given[0])}")
    return {name: [row[name] for row in given] for name in given[0]}


def _built_in_fields() -> dict[str, bool]:
    fields = (f for entry in registry.ALGORITHMS for f in dataclasses.fields(entry.load()))
    return {
        field.name: bool(field.metadata.get("static"))
        for field in fields
        if field.name not in NOT_NUMBERS
        and (field.default in (None, dataclasses.MISSING) or type(field.default) in (int, float))
    }
