"""Collecting the runs' solutions, and labelling them as a Dataset."""

import functools
import importlib.metadata
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from rescrl_jax import __version__
from rescrl_jax.batching.pytrees import size_of
from rescrl_jax.core.kinds.registry import kind_of
from rescrl_jax.core.parameters import layout_of
from rescrl_jax.core.protocol import name_of
from rescrl_jax.core.recording import Recording
from rescrl_jax.core.solution import (
    STATUS_NAMES,
    History,
    Solution,
    Status,
    as_rates,
)
from rescrl_jax.model.constrained import Constrained
from rescrl_jax.sweeps.grid import Grid
from rescrl_jax.sweeps.inner_axes import InnerAxes
from rescrl_jax.sweeps.jobs import Job
from rescrl_jax.sweeps.plans import Work
from rescrl_jax.sweeps.points import OF_THE_PROBLEM
from rescrl_jax.sweeps.variables import MIXTURE, dimensions_of, value_of

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 5


def _dimensions(name: str, grid: Grid) -> tuple[str, ...]:
    return dimensions_of(name, any(problem.horizon for problem in grid.tables))


def _is_recorded(name: str) -> bool:
    return name.startswith("history_")


def _require_free_names(grid: Grid, names: Sequence[str]) -> None:
    """A swept field of a user's algorithm can have any name, but a Dataset has each only once."""
    inner = (dimension for name in names for dimension in _dimensions(name, grid))
    if taken := sorted(
        {*names, *inner, *grid.labels, "method", "hard", "per_step"} & {*grid.over, *grid.axes}
    ):
        raise ValueError(
            f"over has {taken[0]!r}, a name that the results use for something else. Rename that "
            "axis, or that field of the algorithm."
        )


class Results:
    """A row for each run of the grid. What a run lacks, such as states or records, stays NaN."""

    def __init__(
        self,
        jobs: Sequence[Job],
        names: Sequence[str],
        recordings: Sequence[Recording],
        dtype: np.dtype,
    ) -> None:
        grid = jobs[0].grid
        self._jobs = jobs
        _require_free_names(grid, names)
        self.grid = grid
        self.names = names
        self._recordings = recordings  # of each job
        # A range, as the steps may be too many for memory, which is checked after this.
        whole_blocks = max((it.records or 0) - bool(it.last_step) for it in recordings)
        block = recordings[0].block or 1
        self._whole_steps = range(block, block * whole_blocks + 1, block)
        self._last_steps = {recording.last_step for recording in recordings if recording.last_step}
        self._inner = InnerAxes(grid)
        sizes = {
            "step": len(self._whole_steps) + len(self._last_steps),
            "constraint": len(grid.constraints),
            "draw": 1 + len(grid.constraints),
            "time": max((problem.horizon or 0 for problem in grid.tables), default=0),
            "state": len(self._inner.state),
            "action": len(self._inner.action),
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
        found = {name: value_of(solution, name) for name in self.names if not _is_recorded(name)}
        self.write(runs, self._by_sweeps_constraints(found, len(runs), problem))

    def add_records(
        self, runs: np.ndarray, history: History, first: int, problem: Constrained
    ) -> None:
        """Write some of a batch's records, from the one of this number on."""
        names = filter(_is_recorded, self.names)
        found = {name: value_of(history, name) for name in names}
        self.write(runs, self._by_sweeps_constraints(found, len(runs), problem), first)

    def _by_sweeps_constraints(
        self, found: Mapping[str, np.ndarray | None], count: int, problem: Constrained
    ) -> dict[str, np.ndarray]:
        values = {name: batch[:count] for name, batch in found.items() if batch is not None}
        if problem.constraint_names != self.grid.constraints:
            for name, batch in values.items():
                if "constraint" in _dimensions(name, self.grid):
                    values[name] = np.full((*batch.shape[:-1], len(self.grid.constraints)), np.nan)
                    values[name][..., self.grid.constraint_indices(problem)] = batch
        return values

    def write(self, runs: np.ndarray, values: Mapping[str, np.ndarray], first: int = 0) -> None:
        """`first` is where the values begin on their second axis."""
        for name in self._rows.keys() & values.keys():
            rows = self._rows[name][:, first:] if first else self._rows[name]
            batch = values[name]
            if batch.ndim < rows.ndim:  # a stationary policy, beside others that have a horizon
                batch = np.repeat(np.expand_dims(batch, -3), rows.shape[-3], -3)
            where: Any = (runs, *map(slice, batch.shape[1:]))
            rows[where] = batch

    def read_records(self, runs: np.ndarray) -> dict[str, np.ndarray]:
        return {name: rows[runs] for name, rows in self._rows.items() if _is_recorded(name)}

    def withdraw_feasible(self, runs: np.ndarray) -> None:
        """For stored runs whose hard constraints were accepted on an environment without proof."""
        if (codes := self._rows.get("status")) is None:
            return
        instances, costs, *_ = np.unravel_index(runs, self.grid.shape)
        is_estimated = np.array([not kind_of(p).has_certificate for p in self.grid.problems])
        is_unproved = is_estimated[instances] & self._inner.hard[instances, costs].any(axis=-1)
        is_unproved &= codes[runs] == Status.FEASIBLE.value
        codes[runs[is_unproved]] = Status.INCONCLUSIVE.value

    def read(self, runs: np.ndarray) -> dict[str, np.ndarray]:
        return {name: rows[runs] for name, rows in self._rows.items()}

    def _by_job(self) -> Iterator[tuple[Job, Any]]:
        """Each job, and an index of all the runs that it answers for, in the grid's shape."""
        whole = [np.arange(size) for size in self.grid.shape]
        for job in self._jobs:
            covered = (whole[i] if i in job.repeated else at for i, at in enumerate(job.indices))
            yield job, np.ix_(*covered)

    def complete(self) -> None:
        """Turn the rows, which are as the loop gives them, into the Dataset's."""
        tables = {
            name: rows.reshape(self.grid.shape + rows.shape[1:])
            for name, rows in self._rows.items()
        }
        for (job, covered), recording in zip(self._by_job(), self._recordings, strict=True):
            self._spread_records(job, recording)
            for table in tables.values() if job.repeated else ():
                table[covered] = table[np.ix_(*job.indices)]
            if self.grid.earlier and "steps_taken" in tables and job.method.iterates:
                tables["steps_taken"][covered] += self.grid.earlier.steps[covered]
        for name, table in tables.items():
            if "state" in _dimensions(name, self.grid):
                self._inner.arrange(name, table)
            elif name == "relaxed_thresholds":
                self._convert_to_rates(table)

    @functools.cached_property
    def _steps(self) -> np.ndarray:
        return np.sort(np.append(self._whole_steps, list(self._last_steps)).astype(int))

    def _spread_records(self, job: Job, recording: Recording) -> None:
        """A run's records are written in a row, but other runs may end between two of them."""
        if not self._last_steps:
            return
        runs = job.runs(0, job.size)
        places = np.searchsorted(self._steps, recording.recorded_steps)
        for rows in (rows for name, rows in self._rows.items() if _is_recorded(name)):
            records = rows[runs, : len(places)]
            rows[runs] = np.nan
            rows[np.ix_(runs, places)] = records

    def _convert_to_rates(self, table: np.ndarray) -> None:
        for instance, problem in enumerate(self.grid.problems):
            if (constraints := problem.constraints).per_step.any():
                steps = self._inner.steps_in_thresholds(instance)
                signs = np.ones(len(self.grid.constraints))
                signs[self.grid.constraint_indices(problem)] = constraints.signs
                table[instance] = as_rates(table[instance], steps, signs)

    def _described_parameters(self) -> dict[str, np.ndarray]:
        """Texts for each run's parameters, or "" if it has none."""
        layouts, trainings = np.full((2, *self.grid.shape), "", object)
        learning = set()
        for job, covered in self._by_job():
            if job.learnt is not None:
                layouts[covered] = layout_of(job.learnt)
                learning |= set(job.problems)
        with jax.enable_x64(self._dtypes["parameters"] == np.float64):
            for instance in learning:
                trainings[instance] = kind_of(self.grid.problems[instance]).training().text
        # A checkpoint of an earlier release kept none.
        layouts.flat[np.isnan(self._rows["parameters"]).all(axis=1)] = ""
        return {"parameter_layout": layouts, "trained_on": np.where(layouts == "", "", trainings)}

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
            for name, texts in self._described_parameters().items():
                variables[name] = tuple(axes), texts.reshape(shape)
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
        sizes = dataset.sizes
        inner: dict[str, Any] = {
            "constraint": np.array(grid.constraints, str),
            "step": self._steps,
            "draw": np.arange(sizes.get("draw", 0)),
            "time": np.arange(sizes.get("time", 0)),
        }
        inner = {name: labels for name, labels in inner.items() if name in sizes}
        if "state" in sizes:
            inner["state"] = self._inner.state.labels
        if "action" in sizes:
            inner |= {"action": self._inner.action.labels, **self._inner.action_names()}
        if "constraint" in sizes:
            inner |= self._inner.constraint_kinds()
        return dataset.assign_coords(inner)


def _meaning(grid: Grid) -> dict[str, Any]:
    """Attributes that say what `reward_value` is, and which settings changed the problem."""
    attributes: dict[str, Any] = {}
    goals = {(problem.notes.goal, problem.notes.sign) for problem in grid.problems}
    if len(goals) == 1 and goals != {("reward", 1)}:
        attributes["goal"], attributes["goal_sign"] = goals.pop()
    swept = [
        name for name in grid.over if _moves_the_optimum(name) and not name.startswith("alpha")
    ]
    if swept:
        attributes["swept"] = json.dumps(swept)
    return attributes | {"constraint_units": json.dumps(_constraint_units(grid))}


def _constraint_units(grid: Grid) -> dict[str, dict[str, float]]:
    """By constraint, what the plots need of those facts that are the same in every run.

    They are its sign, its scale or that this is its threshold, and the steps in a threshold.
    """
    units: dict[str, dict[str, float]] = {}
    for problem in grid.problems:
        constraints = problem.constraints
        columns = constraints.rules, constraints.units, constraints.steps_in_threshold
        for rule, scale, steps in zip(*columns, strict=True):
            facts = {"sign": float(rule.sign)}
            if f"scale.{rule.name}" not in grid.over:
                facts |= {"relative": 1.0} if rule.relative else {"scale": float(scale)}
            if not (rule.per_step and "discount" in grid.over):
                facts["steps"] = float(steps)
            earlier = units.get(rule.name, facts)
            units[rule.name] = {key: it for key, it in facts.items() if earlier.get(key) == it}
    return units


def _moves_the_optimum(name: str) -> bool:
    return name.partition(".")[0] in OF_THE_PROBLEM


def settings_of(run: "xarray.Dataset") -> dict[str, float]:
    """One run's values of the swept settings of its problem and its cost."""
    for name in json.loads(run.attrs.get("swept", "[]")):
        if name not in run.coords:
            raise ValueError(f"the run has lost its value of {name!r}: select it without drop=True")
    names = filter(_moves_the_optimum, map(str, run.coords))
    return {name: float(run[name].item()) for name in names}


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
