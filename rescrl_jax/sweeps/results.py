"""Collecting the runs' solutions, and labelling them as a Dataset."""

import dataclasses
import functools
import importlib.metadata
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rescrl_jax.core.protocol import name_of
from rescrl_jax.core.solution import (
    BY_CONSTRAINT,
    Average,
    History,
    MixedSolution,
    Solution,
    Status,
)
from rescrl_jax.model import checks
from rescrl_jax.sweeps.axes import Grid
from rescrl_jax.sweeps.jobs import Job

if TYPE_CHECKING:
    import xarray

# Version 2 has the criteria other than the discounted one. Results without them are version 1.
FORMAT_VERSION = 2
MIXTURE = ("mixture_weights", "mixture_actions")
_STATUS_NAMES = np.array([status.name for status in Status], object)


def choose_variables(
    keep: Iterable[str] | None, history: bool, average: bool, mixture: bool = False
) -> list[str]:
    def names(kind: type, prefix: str = "") -> list[str]:
        skipped = ("history", "average", "step")
        return [prefix + f.name for f in dataclasses.fields(kind) if f.name not in skipped]

    recorded, averaged = names(History, "history_"), names(Average, "average_")
    available = names(Solution) + recorded * history + averaged * average + [*MIXTURE] * mixture
    if keep is None:
        return [name for name in available if name != "history_policy"]
    keep = [keep] if isinstance(keep, str) else list(keep)
    if not keep:
        raise ValueError("keep is empty, so nothing would be stored")
    for name in keep:
        if name not in available and name in recorded + averaged:
            needs = "record_every" if name in recorded else "average=True"
            raise ValueError(f"keep has {name!r}, which needs {needs}")
        if name not in available:
            raise checks.unknown("variable to keep:", name, available)
    return [name for name in available if name in keep]


def _split(name: str) -> tuple[str, str]:
    """A variable's part of the Solution (or "" for its top level), and its field."""
    part, _, field = name.partition("_")
    return (part, field) if part in ("history", "average", "mixture") else ("", name)


def _dimensions(name: str, grid: Grid) -> tuple[str, ...]:
    part, field = _split(name)
    if part == "mixture":
        return ("draw", "state") if field == "actions" else ("draw",)
    own = ("constraint",) if field.startswith(BY_CONSTRAINT) else ()
    table = ("time",) * any(problem.horizon for problem in grid.problems) + ("state", "action")
    return ("step",) * (part == "history") + (table if field == "policy" else own)


def pick(solution: Solution, names: Sequence[str], count: int) -> dict[str, np.ndarray]:
    """The named variables of a batch's first `count` runs."""

    def get(part: str, field: str) -> np.ndarray:
        return np.asarray(getattr(getattr(solution, part) if part else solution, field))[:count]

    has_mixture = isinstance(solution, MixedSolution)
    return {name: get(*_split(name)) for name in names if has_mixture or name not in MIXTURE}


def _require_free_names(grid: Grid, names: Sequence[str]) -> None:
    """A swept field of a user's algorithm can have any name, but a Dataset has each only once."""
    inner = (dimension for name in names for dimension in _dimensions(name, grid))
    if taken := sorted({*names, *inner, *grid.labels, "method"} & set(grid.over)):
        raise ValueError(
            f"over has {taken[0]!r}, a name that the results use for something else. Rename that "
            "field of the algorithm."
        )


class Results:
    """A row for each run of the grid. What a run lacks (states, actions or records) stays NaN."""

    def __init__(self, grid: Grid, names: Sequence[str], steps: range, dtype: np.dtype) -> None:
        _require_free_names(grid, names)
        self.grid, self.names, self._steps = grid, names, steps
        sizes = {
            "step": len(steps),
            "constraint": len(grid.problems[0].constraint_names),
            "draw": 1 + len(grid.problems[0].constraint_names),
            "time": max(problem.horizon or 0 for problem in grid.problems),
            "state": max(problem.num_states for problem in grid.problems),
            "action": max(problem.num_actions for problem in grid.problems),
        }
        self._shapes = {name: tuple(sizes[d] for d in _dimensions(name, grid)) for name in names}
        integers = ("status", "steps_taken", "mixture_actions")
        self._dtypes = {name: np.dtype(np.int32) if name in integers else dtype for name in names}
        self._rows: dict[str, np.ndarray] = {}

    def bytes_by_variable(self) -> dict[str, int]:
        return {
            name: self.grid.size * math.prod(shape) * self._dtypes[name].itemsize
            for name, shape in self._shapes.items()
        }

    def allocate(self) -> None:
        for name, dtype in self._dtypes.items():
            fill = np.nan if dtype.kind == "f" else -1 if name in MIXTURE else 0
            self._rows[name] = np.full((self.grid.size, *self._shapes[name]), fill, dtype)

    def write(self, runs: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        for name in self._rows.keys() & values.keys():
            rows, own = self._rows[name], values[name]
            if own.ndim < rows.ndim:  # a policy for all time, beside others that have a horizon
                own = np.repeat(np.expand_dims(own, -3), rows.shape[-3], -3)
            where: Any = (runs, *map(slice, own.shape[1:]))
            rows[where] = own

    def read(self, runs: np.ndarray) -> dict[str, np.ndarray]:
        return {name: rows[runs] for name, rows in self._rows.items()}

    def repeat(self, job: Job) -> None:
        """Copy a job's results along the axes that do not affect it."""
        if not job.repeated:
            return
        source = np.ix_(*job.indices)
        whole = [np.arange(n) for n in self.grid.shape]
        target = np.ix_(*(whole[i] if i in job.repeated else x for i, x in enumerate(job.indices)))
        for rows in self._rows.values():
            table = rows.reshape(self.grid.shape + rows.shape[1:])
            table[target] = table[source]

    def to_dataset(self, attributes: Mapping[str, Any]) -> "xarray.Dataset":
        import xarray

        grid = self.grid
        axes: dict[str, Any] = {**grid.labels, **grid.over}
        shape = tuple(map(len, axes.values()))
        variables = {
            name: (
                (*axes, *_dimensions(name, grid)),
                (_STATUS_NAMES[rows] if name == "status" else rows).reshape(shape + rows.shape[1:]),
            )
            for name, rows in self._rows.items()
        }
        methods = [name_of(algorithm) for algorithm in grid.algorithms]
        axes["method"] = ("algorithm", methods) if "algorithm" in axes else methods[0]
        criteria = ", ".join(dict.fromkeys(problem.criterion for problem in grid.problems))
        attributes = {**attributes} | ({} if criteria == "discounted" else {"criterion": criteria})
        attributes = {"format_version": version_of(attributes), **attributes}
        dataset = xarray.Dataset(variables, axes, attributes)
        inner = {
            "constraint": np.array(grid.problems[0].constraint_names, str),
            "step": self._steps,
            "draw": None,
            "time": None,
            "state": _common({problem.state_names for problem in grid.problems}),
            "action": _common({problem.action_names for problem in grid.problems}),
        }
        return dataset.assign_coords(
            {
                name: np.arange(dataset.sizes[name]) if labels is None else np.asarray(labels)
                for name, labels in inner.items()
                if name in dataset.dims
            }
        )


def version_of(attributes: Mapping[Any, Any]) -> int:
    return FORMAT_VERSION if "criterion" in attributes else 1


def _common(names: set[Any]) -> np.ndarray | None:
    """The labels, if every instance has the same ones."""
    return np.array(names.pop(), object) if len(names) == 1 and None not in names else None


@functools.cache
def _versions() -> str:
    packages = ("rescrl-jax", "jax", "jaxlib", "numpy")
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)


def provenance(
    devices: Sequence[Any], hosts: int, dtype: np.dtype, on_host: bool
) -> dict[str, str]:
    return {
        "versions": _versions(),
        "device": f"{hosts} x cpu"
        if on_host
        else f"{hosts * len(devices)} x {devices[0].device_kind}",
        "dtype": dtype.name,
    }
