"""Splitting a grid into jobs: sets of runs that one compiled program can take in any order."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.interface import footprint_of, is_stack, structure_of
from rescrl_jax.model.stacking import unify
from rescrl_jax.sweeps.axes import Grid, affects, numeric_fields


@dataclass(frozen=True)
class Job:
    grid: Grid
    problems: dict[int, CMDP]  # by instance, all of one structure
    cost: Cost
    algorithm: Any
    indices: tuple[np.ndarray, ...]  # the positions that it covers on each axis of the grid
    traced: tuple[str, ...]  # the axes whose values differ between its runs
    repeated: tuple[int, ...]  # the axes that do not affect it; it covers position 0 of them

    @property
    def size(self) -> int:
        return math.prod(map(len, self.indices))

    @property
    def problem(self) -> CMDP:
        return self.problems[self.indices[0][0]]

    def runs(self, begin: int, end: int) -> np.ndarray:
        """The grid's numbers of a range of this job's runs."""
        own = np.unravel_index(np.arange(begin, end), [len(index) for index in self.indices])
        where = [index[at] for index, at in zip(self.indices, own, strict=True)]
        return np.asarray(np.ravel_multi_index(where, self.grid.shape))

    def instances(self, runs: np.ndarray) -> np.ndarray:
        return np.unravel_index(runs, self.grid.shape)[0]

    def points(self, runs: np.ndarray, dtype: Any) -> dict[str, np.ndarray]:
        """These runs' values on the axes along which the job's runs differ."""
        where = np.unravel_index(runs, self.grid.shape)[3:]
        return {
            name: values[at].astype(np.uint32 if name == "seed" else dtype)
            for (name, values), at in zip(self.grid.over.items(), where, strict=True)
            if name in self.traced
        }

    def inputs(self, runs: np.ndarray, dtype: Any) -> dict[str, Any]:
        """What differs between these runs, with a leading axis over them."""
        point = self.points(runs, dtype)
        problems = None
        if len(self.problems) > 1:
            chosen = [self.problems[instance] for instance in self.instances(runs)]
            problems = jax.tree.map(lambda *leaves: np.stack(leaves), *chosen)
        # The lanes give `vmap` an axis even when nothing is swept.
        return {"point": point, "problem": problems, "lanes": np.zeros(len(runs), np.int32)}


def make_jobs(grid: Grid) -> list[Job]:
    alike = defaultdict(list)
    for instance, problem in enumerate(grid.problems):
        if is_stack(problem):
            raise ValueError("sweep takes a list of problems, not a stack of them")
        alike[structure_of(problem)].append(instance)
    jobs: list[Job] = []
    for instances in alike.values():
        problems = dict(zip(instances, unify([grid.problems[i] for i in instances]), strict=True))
        for cost, algorithm in np.ndindex(grid.shape[1:3]):
            jobs += _jobs_of(grid, problems, cost, algorithm)
    return jobs


def _jobs_of(
    grid: Grid, problems: dict[int, CMDP], cost_index: int, algorithm_index: int
) -> Iterator[Job]:
    cost, algorithm = grid.costs[cost_index], grid.algorithms[algorithm_index]
    used = [name for name in grid.over if affects(name, cost, algorithm)]
    static = [name for name in used if numeric_fields(algorithm).get(name)]
    traced = tuple(name for name in used if name not in static)
    repeated = tuple(3 + i for i, name in enumerate(grid.over) if name not in used)

    # Runs that share their problem are faster, unless too few do to fill half a batch.
    footprint = footprint_of(next(iter(problems.values())))
    shared = footprint.fills_a_batch(math.prod(len(grid.over[name]) for name in traced))
    groups = [{i: problem} for i, problem in problems.items()] if shared else [problems]
    for choice in itertools.product(*(range(len(grid.over[name])) for name in static)):
        fixed = dict(zip(static, choice, strict=True))
        settings = {name: grid.over[name][at].item() for name, at in fixed.items()}
        variant = dataclasses.replace(algorithm, **settings) if settings else algorithm
        along = [
            np.arange(len(values)) if name in traced else [fixed.get(name, 0)]
            for name, values in grid.over.items()
        ]
        for group in groups:
            indices = tuple(map(np.asarray, (list(group), [cost_index], [algorithm_index], *along)))
            yield Job(grid, group, cost, variant, indices, traced, repeated)
