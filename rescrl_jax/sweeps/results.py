"""Collecting the runs' solutions, and labelling them as a Dataset."""

import functools
import importlib.metadata
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rescrl_jax import __version__
from rescrl_jax.core.parameters import layout_of, size_of
from rescrl_jax.core.protocol import hooks_of, name_of
from rescrl_jax.core.solution import (
    STATUS_NAMES,
    Solution,
)
from rescrl_jax.model.constrained import Constrained
from rescrl_jax.model.interface import notes_of
from rescrl_jax.model.labels import Slots, as_texts, labels_at
from rescrl_jax.sweeps.grid import Grid
from rescrl_jax.sweeps.jobs import Job
from rescrl_jax.sweeps.plans import Work
from rescrl_jax.sweeps.points import OF_THE_PROBLEM
from rescrl_jax.sweeps.variables import MIXTURE, dimensions_of, value_of

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 3


def _dimensions(name: str, grid: Grid) -> tuple[str, ...]:
    return dimensions_of(name, any(problem.horizon for problem in grid.tables))


def _require_free_names(grid: Grid, names: Sequence[str]) -> None:
    """A swept field of a user's algorithm can have any name, but a Dataset has each only once."""
    inner = (dimension for name in names for dimension in _dimensions(name, grid))
    if taken := sorted({*names, *inner, *grid.labels, "method"} & {*grid.over, *grid.axes}):
        raise ValueError(
            f"over has {taken[0]!r}, a name that the results use for something else. Rename that "
            "table, or that field of the algorithm."
        )


class Results:
    """A row for each run of the grid. What a run lacks, such as states or records, stays NaN."""

    def __init__(
        self, jobs: Sequence[Job], names: Sequence[str], steps: range, dtype: np.dtype
    ) -> None:
        grid = jobs[0].grid
        self._jobs = jobs
        _require_free_names(grid, names)
        self.grid = grid
        self.names = names
        self._steps = steps
        sizes = {
            "step": len(steps),
            "constraint": len(grid.constraints),
            "draw": 1 + len(grid.constraints),
            "time": max((problem.horizon or 0 for problem in grid.tables), default=0),
            "state": max((problem.num_states for problem in grid.tables), default=0),
            "action": max((problem.num_actions for problem in grid.tables), default=0),
            "parameter": max(size_of(job.learnt) for job in jobs),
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

    def add(self, runs: np.ndarray, solution: Solution, problem: Constrained) -> None:
        """Write a batch's solutions, whose extra lanes are padding."""
        values = {}
        constraints = self.grid.constraint_indices(problem)
        is_reordered = problem.constraint_names != self.grid.constraints
        for name in self.names:
            if (padded := value_of(solution, name)) is None:
                continue
            batch = padded[: len(runs)]
            if is_reordered and "constraint" in _dimensions(name, self.grid):
                values[name] = np.full((*batch.shape[:-1], len(self.grid.constraints)), np.nan)
                values[name][..., constraints] = batch
            else:
                values[name] = batch
        self.write(runs, values)

    def write(self, runs: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        for name in self._rows.keys() & values.keys():
            rows = self._rows[name]
            batch = values[name]
            if batch.ndim < rows.ndim:  # a stationary policy, beside others that have a horizon
                batch = np.repeat(np.expand_dims(batch, -3), rows.shape[-3], -3)
            where: Any = (runs, *map(slice, batch.shape[1:]))
            rows[where] = batch

    def read(self, runs: np.ndarray) -> dict[str, np.ndarray]:
        return {name: rows[runs] for name, rows in self._rows.items()}

    def _by_job(self) -> Iterator[tuple[Job, Any]]:
        """Each job, and an index of all the runs that it answers for, in the grid's shape."""
        whole = [np.arange(size) for size in self.grid.shape]
        for job in self._jobs:
            covered = (whole[i] if i in job.repeated else at for i, at in enumerate(job.indices))
            yield job, np.ix_(*covered)

    def complete(self) -> None:
        """Copy each job's results along the axes that do not affect it, and count its steps on."""
        tables = {
            name: rows.reshape(self.grid.shape + rows.shape[1:])
            for name, rows in self._rows.items()
        }
        for job, covered in self._by_job():
            for table in tables.values() if job.repeated else ():
                table[covered] = table[np.ix_(*job.indices)]
            if self.grid.earlier and "steps_taken" in tables and not hooks_of(job.algorithm).direct:
                tables["steps_taken"][covered] += self.grid.earlier.steps[covered]

    def _layouts(self) -> np.ndarray:
        """Of each run's parameters, or "" if it has none."""
        layouts = np.full(self.grid.shape, "", object)
        for job, covered in self._by_job():
            if job.learnt is not None:
                layouts[covered] = layout_of(job.learnt)
        # A checkpoint of an earlier release kept none.
        layouts.flat[np.isnan(self._rows["parameters"]).all(axis=1)] = ""
        return layouts

    def to_dataset(self, attributes: Mapping[str, Any]) -> "xarray.Dataset":
        import xarray

        grid = self.grid
        axes: dict[str, Any] = grid.labels | {name: axis.labels for name, axis in grid.axes.items()}
        shape = tuple(map(len, axes.values()))
        variables = {
            name: (
                (*axes, *_dimensions(name, grid)),
                (STATUS_NAMES[rows] if name == "status" else rows).reshape(shape + rows.shape[1:]),
            )
            for name, rows in self._rows.items()
        }
        if "parameters" in variables:
            variables["parameter_layout"] = tuple(axes), self._layouts().reshape(shape)
        for name, axis in grid.axes.items():
            axes |= {
                setting: (name, column)
                for setting, column in axis.columns.items()
                if setting != name
            }
        methods = [name_of(algorithm) for algorithm in grid.algorithms]
        axes["method"] = ("algorithm", methods) if "algorithm" in axes else methods[0]
        criteria = ", ".join(dict.fromkeys(problem.criterion for problem in grid.problems))
        if criteria != "discounted":
            attributes = {**attributes, "criterion": criteria}
        attributes = {"format_version": FORMAT_VERSION, **attributes, **_meaning(grid)}
        dataset = self._with_inner_labels(xarray.Dataset(variables, axes, attributes))
        return grid.earlier.followed_by(dataset) if grid.earlier else dataset

    def _with_inner_labels(self, dataset: "xarray.Dataset") -> "xarray.Dataset":
        grid = self.grid
        inner = {
            "constraint": np.array(grid.constraints, str),
            "step": self._steps,
            "draw": None,
            "time": None,
            "state": _common({problem.state_names for problem in grid.tables}),
            "action": _common({problem.action_names for problem in grid.tables}),
        }
        if {"state", "action"} <= set(dataset.dims):
            dataset = dataset.assign_coords(_slot_names(grid))
        return dataset.assign_coords(
            {
                name: np.arange(dataset.sizes[name]) if labels is None else np.asarray(labels)
                for name, labels in inner.items()
                if name in dataset.dims
            }
        )


def _meaning(grid: Grid) -> dict[str, Any]:
    """Attributes that say what `reward_value` is, and which settings changed the problem."""
    attributes: dict[str, Any] = {}
    goals = {(notes.goal, notes.sign) for notes in map(notes_of, grid.problems)}
    if len(goals) == 1 and goals != {("reward", 1)}:
        attributes["goal"], attributes["goal_sign"] = goals.pop()
    swept = [
        name for name in grid.over if _moves_the_optimum(name) and not name.startswith("alpha")
    ]
    if swept:
        attributes["swept"] = json.dumps(swept)
    return attributes


def _moves_the_optimum(name: str) -> bool:
    return name.partition(".")[0] in OF_THE_PROBLEM


def settings_of(run: "xarray.Dataset") -> dict[str, float]:
    """One run's values of the swept settings of its problem and its cost."""
    for name in json.loads(run.attrs.get("swept", "[]")):
        if name not in run.coords:
            raise ValueError(f"the run has lost its value of {name!r}: select it without drop=True")
    names = filter(_moves_the_optimum, map(str, run.coords))
    return {name: float(run[name].item()) for name in names}


def _slot_names(grid: Grid) -> dict[str, Any]:
    """Where actions are held in slots, a coordinate with their names as text."""
    slots, *others = (problem.action_names for problem in grid.tables)
    if not isinstance(slots, Slots) or any(other != slots for other in others):
        return {}
    texts = np.array([*as_texts(slots.names), ""], object)
    return {"action_name": (("state", "action"), texts[slots.table])}


def _common(names: set[Any]) -> np.ndarray | None:
    """The labels, if every instance has the same ones."""
    labels = names.pop() if len(names) == 1 else None
    return None if labels is None else labels_at(labels, range(len(labels)))


@functools.cache
def versions() -> str:
    others = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "numpy"))
    return ", ".join([f"rescrl-jax {__version__}", *others])


def provenance(work: Sequence[Work], processes: int, kernels: set[str]) -> dict[str, str]:
    """The Dataset's attributes that say what computed it."""

    def device(planned: Work) -> str:
        if planned.new_solver:
            return f"{processes} x cpu"
        return f"{processes * len(planned.devices)} x {planned.devices[0].device_kind}"

    compiled = [planned for planned in work if not planned.new_solver]
    attributes = {
        "versions": versions(),
        "device": ", ".join(dict.fromkeys(map(device, compiled or work))),
        "dtype": work[0].dtype.name,
    }
    if kernels:
        attributes["kernel"] = ", ".join(sorted(kernels))
    return attributes
