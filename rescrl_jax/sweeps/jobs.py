"""Splitting a grid into jobs: sets of runs that one compiled program can take in any order."""

import dataclasses
import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from rescrl_jax.algorithms.recognition import key_of_run, learnt_shapes, may_sample
from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.pytrees import size_of
from rescrl_jax.batching.widths import Footprint
from rescrl_jax.core.kinds.kind import Kind
from rescrl_jax.core.kinds.registry import kind_of
from rescrl_jax.core.methods import Method, checked_algorithm, method_of
from rescrl_jax.core.parameters import unshared_size
from rescrl_jax.core.protocol import Algorithm
from rescrl_jax.core.settings import numeric_fields, with_constraints_kept, with_settings
from rescrl_jax.core.solution import LearnedPoint, Point, Start
from rescrl_jax.core.starts import start_for
from rescrl_jax.model.cost_choice import CostChoice
from rescrl_jax.model.costs import Cost, checked_cost
from rescrl_jax.model.labels import Labels
from rescrl_jax.model.precision import cast
from rescrl_jax.model.problem import Problem
from rescrl_jax.sweeps.axes import Axis
from rescrl_jax.sweeps.earlier import Earlier
from rescrl_jax.sweeps.grid import FIRST_OVER_AXIS, Grid
from rescrl_jax.sweeps.points import COST_INDEX, SHAREABLE, affects, apply_point

# What differs between a batch's runs: "point", "problem", "optimum", "start", "earlier_steps"
# and "session", any of which may be None or empty, and the dummy "lanes".
RunInputs = dict[str, Any]


@dataclass(frozen=True)
class Job:
    grid: Grid
    problems: dict[int, Any]  # by instance, all of one structure
    cost: Any  # a `Cost`, or a `CostChoice` if its runs share a network
    algorithm: Any
    indices: tuple[np.ndarray, ...]  # the positions that it covers on each axis of the grid
    traced: tuple[str, ...]  # the settings whose values differ between its runs
    repeated: tuple[int, ...]  # the axes that do not affect it; it covers position 0 of them
    learnt: PyTree = None  # the shapes of its runs' parameters, if they have any

    @property
    def size(self) -> int:
        return math.prod(map(len, self.indices))

    @property
    def problem(self) -> Any:
        return self.problems[self.indices[0][0]]

    @functools.cached_property
    def method(self) -> Method:
        return method_of(self.algorithm)

    @property
    def kind(self) -> Kind:
        return kind_of(self.problem)

    @property
    def footprint(self) -> Footprint:
        return self.kind.footprint(self.method)

    def program_key(
        self, metrics: Iterable[tuple[str, Callable[..., Any]]], dtype: np.dtype
    ) -> Hashable:
        """Its cost, algorithm and metrics, as `key_of_run` knows them."""
        first = jax.tree.map(
            operator.itemgetter(0), cast(self.inputs(self.runs(0, 1), dtype), dtype)
        )
        inputs = apply_point(first["point"], self.problem, self.cost, self.algorithm)
        has_key = "seed" in first["point"] or first["start"] is not None
        key: Any = jax.eval_shape(jax.random.PRNGKey, 0) if has_key else None
        calls_host = self.kind.host_solver(self.method, runs=None) is not None
        return key_of_run(inputs, metrics, key, first["start"], calls_host)

    def runs(self, begin: int, end: int) -> np.ndarray:
        """The grid's numbers of a range of this job's runs."""
        in_job = np.unravel_index(np.arange(begin, end), [len(index) for index in self.indices])
        where = [index[at] for index, at in zip(self.indices, in_job, strict=True)]
        return np.asarray(np.ravel_multi_index(where, self.grid.shape))

    def instances(self, runs: np.ndarray) -> np.ndarray:
        return np.unravel_index(runs, self.grid.shape)[0]

    def points(self, runs: np.ndarray, dtype: DTypeLike) -> dict[str, np.ndarray]:
        """These runs' values of the settings in which the job's runs differ."""
        grid = self.grid
        where = np.unravel_index(runs, grid.shape)
        swept = (name for name in self.traced if name != COST_INDEX)
        values = {name: grid.over[name][where[grid.dimension_of[name]]] for name in swept}
        if COST_INDEX in self.traced:
            values[COST_INDEX] = where[1]
        return {
            name: column.astype(np.uint32 if name == "seed" else dtype)
            for name, column in values.items()
        }

    def inputs(self, runs: np.ndarray, dtype: DTypeLike) -> RunInputs:
        """What differs between these runs, with a leading axis over them."""
        point = self.points(runs, dtype)
        problems = None
        if len(self.problems) > 1:
            instances, inverse = np.unique(self.instances(runs), return_inverse=True)
            chosen = [self.problems[instance] for instance in instances]
            problems = jax.tree.map(lambda *leaves: np.stack(leaves)[inverse], *chosen)
        # The lanes give `vmap` an axis even when nothing is swept.
        lanes = np.zeros(len(runs), np.int32)
        optima = None if self.grid.optima is None else self.grid.optima.flat[runs]
        inputs = {"point": point, "problem": problems, "optimum": optima, "lanes": lanes}
        inputs["session"] = lanes if self.problem.needs_session else None  # its runner sets it
        if (earlier := self.grid.earlier) is None or not self.method.iterates:
            return inputs | {"start": None, "earlier_steps": None}
        steps = earlier.steps.flat[runs].astype(np.uint32)
        return inputs | {"start": self.starts(earlier, runs), "earlier_steps": steps}

    def starts(self, earlier: Earlier, runs: np.ndarray) -> Start:
        """With a leading axis over these runs. It raises ValueError if they do not fit."""
        instances = self.instances(runs)

        def on_instance(instance: int) -> Start:
            chosen, problem = runs[instances == instance], self.grid.problems[instance]
            learnt = earlier.learnt(chosen) if self._starts_with_parameters else None
            point = earlier.point(chosen, problem)
            # Of the sweep's constraints, the problem takes those that it has.
            kept = self.grid.constraint_indices(problem)
            point = Point(point.policy, point.relaxation[:, kept], point.multiplier[:, kept])
            return start_for(problem, self.method, Labels(), point, learnt, self.learnt)

        by_instance = list(map(on_instance, np.unique(instances)))
        order = np.argsort(np.argsort(instances, kind="stable"))
        starts = jax.tree.map(lambda *parts: np.concatenate(parts)[order], *by_instance)
        if self.method.shares and isinstance(starts, LearnedPoint):
            networks = starts.parameters[:, : size_of(self.learnt) - unshared_size(self.learnt)]
            if not all(np.array_equal(row, networks[0], equal_nan=True) for row in networks):
                raise ValueError(
                    "runs that share a network must start from one network, but the start has "
                    "several for them. Choose one, as in start=results.isel(alpha=0, drop=True)."
                )
        return starts

    @functools.cached_property
    def _starts_with_parameters(self) -> bool:
        """Only if every run can, as one program takes them all."""
        if (earlier := self.grid.earlier) is None or self.learnt is None:
            return False
        runs = self.runs(0, self.size)
        learnt = {i: earlier.learnt(runs[self.instances(runs) == i]) for i in self.problems}
        return all(
            found and found.fit(self.grid.problems[i], self.learnt) for i, found in learnt.items()
        )


Chunk = tuple[Job, int, int]  # a range of a job's runs


def make_jobs(grid: Grid) -> list[Job]:
    """Runs share a job only if they share a structure, cost, algorithm and static settings."""
    by_structure = defaultdict(list)
    for instance, problem in enumerate(grid.problems):
        if problem.is_stack:
            raise ValueError("sweep takes a list of problems, not a stack of them")
        by_structure[problem.structure].append(instance)
    jobs: list[Job] = []
    samples = "trajectories" in grid.over or any(map(may_sample, grid.algorithms))
    for instances in by_structure.values():
        alike = [grid.problems[i] for i in instances]
        unified = kind_of(alike[0]).unified(alike, samples)
        problems = dict(zip(instances, unified, strict=True))
        for cost, algorithm in np.ndindex(len(grid.costs), len(grid.algorithms)):
            if not method_of(grid.algorithms[algorithm]).shares:
                jobs += _jobs_of(grid, problems, [cost], algorithm)
            elif cost == 0:
                jobs += _jobs_of(grid, problems, list(range(len(grid.costs))), algorithm)
    return jobs


def _jobs_of(
    grid: Grid, problems: dict[int, Problem], cost_indices: list[int], algorithm_index: int
) -> Iterator[Job]:
    first = next(iter(problems.values()))
    kept = grid.constraint_indices(first)
    algorithm = with_constraints_kept(grid.algorithms[algorithm_index], kept)
    method = method_of(algorithm)
    costs = tuple(_fitted(grid.costs[index], first, kept) for index in cost_indices)
    for one in costs:
        method.require_cost(one)
    cost: Any = costs[0] if len(costs) == 1 else CostChoice(costs)
    used = [name for name in grid.over if affects(name, cost, algorithm)]
    static = [name for name in used if numeric_fields(algorithm).get(name)]
    traced = tuple(name for name in used if name not in static) + (COST_INDEX,) * (len(costs) > 1)
    unused = [not axis.columns.keys() & used for axis in grid.axes.values()]
    if grid.earlier and method.iterates:
        unused = [
            flag and not grid.earlier.varies_along(i)
            for i, flag in enumerate(unused, FIRST_OVER_AXIS)
        ]
    repeated = tuple(i for i, is_unused in enumerate(unused, FIRST_OVER_AXIS) if is_unused)
    unshareable = [name for name in used if name.partition(".")[0] not in SHAREABLE]
    groups_by_axis: list[Any] = [
        [(np.zeros(1, int), {})]
        if is_unused
        else _by_values(axis, unshareable if method.shares else static)
        for axis, is_unused in zip(grid.axes.values(), unused, strict=True)
    ]

    @functools.cache
    def variant_for(*static_values: object) -> tuple[Algorithm, PyTree]:
        variant = with_settings(algorithm, dict(zip(static, static_values, strict=True)))
        return variant, learnt_shapes(first, cost, checked_algorithm(variant))

    for choice in itertools.product(*groups_by_axis):
        along = [rows for rows, _ in choice]
        values = {name: value for _, by_name in choice for name, value in by_name.items()}
        variant, learnt = variant_for(*(values[name] for name in static))
        for group in _by_problem(problems, method_of(variant), math.prod(map(len, along))):
            indices = tuple(map(np.asarray, (list(group), cost_indices, [algorithm_index], *along)))
            yield Job(grid, group, cost, variant, indices, traced, repeated, learnt)


def _by_problem(
    problems: dict[int, Problem], method: Method, runs_of_each: int
) -> Iterable[dict[int, Problem]]:
    """The problems that one job takes together."""
    if not method.shares:
        # Runs that share their problem are faster, unless too few do to fill half a batch.
        footprint = kind_of(next(iter(problems.values()))).footprint(method)
        is_split = footprint.fills_a_batch(runs_of_each)
        return [{i: problem} for i, problem in problems.items()] if is_split else [problems]
    groups: dict[Hashable, dict[int, Problem]] = defaultdict(dict)
    for instance, problem in problems.items():
        model = problem.leaves_of_model()
        groups[tuple(np.asarray(leaf).tobytes() for leaf in model)][instance] = problem
    return groups.values()


def _fitted(cost: Any, problem: Problem, kept: list[int]) -> Cost:
    """With its weights for this problem's own constraints."""
    if np.ndim(getattr(cost, "alpha", 0)):
        cost = dataclasses.replace(cost, alpha=cost.alpha[kept])
    return checked_cost(cost, problem.constraint_names)


def _by_values(axis: Axis, settings: list[str]) -> list[tuple[np.ndarray, dict[str, Any]]]:
    """The axis's positions, in groups that have the same values of these settings."""
    names = [name for name in axis.columns if name in settings]
    if not names:
        return [(np.arange(len(axis.labels)), {})]
    groups = defaultdict(list)
    for row, values in enumerate(zip(*(axis.columns[n].tolist() for n in names), strict=True)):
        groups[values].append(row)
    return [
        (np.array(rows), dict(zip(names, values, strict=True))) for values, rows in groups.items()
    ]
