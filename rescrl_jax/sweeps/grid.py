"""Every run of a sweep."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rescrl_jax.algorithms.registry import default_algorithm
from rescrl_jax.core.kinds.registry import kind_of
from rescrl_jax.core.methods import checked_algorithm, method_of
from rescrl_jax.core.protocol import name_of
from rescrl_jax.core.settings import for_constraints
from rescrl_jax.model import checks
from rescrl_jax.model.constrained import Constrained
from rescrl_jax.model.costs import Cost, NoRelaxation, with_checked_alpha
from rescrl_jax.model.problem import Problem, require_table
from rescrl_jax.model.stacking import require_problems
from rescrl_jax.sweeps.axes import Axis, AxisReader
from rescrl_jax.sweeps.earlier import Earlier
from rescrl_jax.sweeps.labels import listed

FIRST_OVER_AXIS = 3  # after instance, cost and algorithm


@dataclass(frozen=True)
class Grid:
    """Runs are numbered in C order over instance, cost, algorithm and the axes of `over`."""

    problems: list[Any]  # each a `Constrained`
    costs: list[Cost]
    algorithms: list[Any]
    labels: dict[str, list[Any]]  # for those of the first three axes that the user made
    axes: dict[str, Axis]
    constraints: tuple[str, ...]  # of any problem. Numbers by constraint are in this order
    optima: np.ndarray | None = None  # of each run, if the loss is recorded
    earlier: Earlier | None = None  # the sweep that this one is warm-started from

    @classmethod
    def of(
        cls, problems: Any, costs: Any, algorithms: Any, over: Mapping[str, Any] | None
    ) -> "Grid":
        labels: dict[str, list[Any]] = {}
        problems = listed(problems, "instance", labels, label=None)
        require_problems(problems)
        names = tuple(dict.fromkeys(name for p in problems for name in p.constraint_names))
        costs = NoRelaxation() if costs is None else costs
        costs = listed(costs, "cost", labels, lambda cost: type(cost).__name__)
        algorithms = default_algorithm() if algorithms is None else algorithms
        algorithms = listed(algorithms, "algorithm", labels, name_of)
        costs = [with_checked_alpha(cost, names) for cost in costs]
        algorithms = [
            for_constraints(checked_algorithm(algorithm), names) for algorithm in algorithms
        ]
        axes = AxisReader(problems, names, algorithms).read(over)
        grid = cls(problems, costs, algorithms, labels, axes, names)
        if "discount" in grid.over:
            problems = [
                _with_swept_discount(problem, grid.over["discount"]) for problem in problems
            ]
            grid = dataclasses.replace(grid, problems=problems)
        for problem in {problem.criterion: problem for problem in problems}.values():
            for algorithm in algorithms:
                kind_of(problem).require_served(method_of(algorithm))
        return grid

    @functools.cached_property
    def over(self) -> dict[str, np.ndarray]:
        """The values of each swept setting, along its axis."""
        return {
            name: column for axis in self.axes.values() for name, column in axis.columns.items()
        }

    @functools.cached_property
    def dimension_of(self) -> dict[str, int]:
        """The index in `shape` of each swept setting's axis."""
        numbered = enumerate(self.axes.values(), FIRST_OVER_AXIS)
        return {name: i for i, axis in numbered for name in axis.columns}

    @property
    def shape(self) -> tuple[int, ...]:
        over = (len(axis.labels) for axis in self.axes.values())
        return len(self.problems), len(self.costs), len(self.algorithms), *over

    def going_on_from(self, results: object) -> "Grid":
        listed_axes = {name: self.labels.get(name) for name in ("instance", "cost", "algorithm")}
        axes = listed_axes | {name: axis.labels for name, axis in self.axes.items()}
        earlier = Earlier.of(results, axes, self.over, self.constraints)
        return dataclasses.replace(self, earlier=earlier)

    @property
    def tables(self) -> list[Problem]:
        """The tabular problems."""
        return [problem for problem in self.problems if problem.policy_shape]

    def constraint_indices(self, problem: Constrained) -> list[int]:
        """The indices of its constraints among those of the sweep."""
        return [self.constraints.index(name) for name in problem.constraint_names]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def _with_swept_discount(problem: Problem, discounts: np.ndarray) -> Problem:
    """The swept discounts replace an episodic problem's discount of 1."""
    require_table(problem, "over['discount']")
    if problem.horizon:
        problem.replace(discount=discounts.min())  # a chance constraint raises an error here
        return problem
    if problem.long_run:
        raise ValueError(
            "over['discount']: a problem with long_run=True has no discount. To compare criteria, "
            "pass a dict of problems from problem.replace"
        )
    rule = "in [0, 1). To compare criteria, pass a dict of problems from problem.replace"
    checks.require(discounts < 1, discounts, "over['discount']", rule)
    return problem if problem.criterion == "discounted" else problem.replace(discount=discounts[0])
