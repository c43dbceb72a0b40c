"""Every run of a sweep."""

import dataclasses
import functools
import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from rescrl_jax.algorithms.exact.method import Exact
from rescrl_jax.core.protocol import checked_algorithm, hooks_of, name_of, require_served
from rescrl_jax.core.settings import for_constraints, setting_of
from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.costs import Cost, NoRelaxation, with_checked_alpha
from rescrl_jax.model.interface import constraints_of
from rescrl_jax.model.stacking import require_problems
from rescrl_jax.sweeps.axes import Axis, AxisReader
from rescrl_jax.sweeps.labels import listed
from rescrl_jax.sweeps.points import affects


@dataclass(frozen=True)
class Grid:
    """Runs are numbered in C order over instance, cost, algorithm and the axes of `over`."""

    problems: list[CMDP]
    costs: list[Cost]
    algorithms: list[Any]
    labels: dict[str, list[Any]]  # for those of the first three axes that the user made
    axes: dict[str, Axis]
    constraints: tuple[str, ...]  # of any problem. Numbers by constraint are in this order

    @classmethod
    def of(cls, problems: Any, costs: Any, algorithms: Any, over: Any) -> "Grid":
        labels: dict[str, list[Any]] = {}
        problems = listed(problems, "instance", labels, None)
        require_problems(problems)
        names = tuple(dict.fromkeys(name for p in problems for name in p.constraint_names))
        costs = NoRelaxation() if costs is None else costs
        costs = listed(costs, "cost", labels, lambda cost: type(cost).__name__)
        algorithms = Exact() if algorithms is None else algorithms
        algorithms = listed(algorithms, "algorithm", labels, name_of)
        costs = [with_checked_alpha(cost, names) for cost in costs]
        algorithms = [for_constraints(checked_algorithm(each), names) for each in algorithms]
        axes = AxisReader(problems, names, algorithms).read(over)
        grid = cls(problems, costs, algorithms, labels, axes, names)
        if "discount" in grid.over:
            problems = [_with_swept_discount(each, grid.over["discount"]) for each in problems]
            grid = dataclasses.replace(grid, problems=problems)
        for problem in {problem.criterion: problem for problem in problems}.values():
            for algorithm in algorithms:
                require_served(algorithm, problem)
        for name in grid.over:
            if reason := grid._why_unused(name):
                message = f"over[{name!r}] changes nothing, so the runs along it are identical"
                warnings.warn(f"{message}: {reason}.", stacklevel=3)
        return grid

    @functools.cached_property
    def over(self) -> dict[str, np.ndarray]:
        """The values of each swept setting, along its axis."""
        return {name: own for axis in self.axes.values() for name, own in axis.columns.items()}

    @functools.cached_property
    def dimension_of(self) -> dict[str, int]:
        """The place in `shape` of each swept setting's axis."""
        return {name: i for i, axis in enumerate(self.axes.values(), 3) for name in axis.columns}

    @property
    def shape(self) -> tuple[int, ...]:
        over = (len(axis.labels) for axis in self.axes.values())
        return len(self.problems), len(self.costs), len(self.algorithms), *over

    def places_of(self, problem: CMDP) -> list[int]:
        """Of its constraints, among those of the sweep."""
        return [self.constraints.index(name) for name in problem.constraint_names]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _why_unused(self, axis: str) -> str | None:
        """Why no run depends on the axis, or None if one does."""
        kind, _, constraint = axis.partition(".")
        if kind in ("alpha", "scale"):
            return self._why_unpriced(constraint)
        if axis == "horizon" and all(problem.horizon for problem in self.problems):
            return "it is the length of a rollout. Pass a dict of problem.replace(horizon=...)"
        users = [each for each in self.algorithms if affects(axis, self.costs[0], each)]
        if not users:
            names = ", ".join(dict.fromkeys(map(name_of, self.algorithms)))
            lack = "uses a seed" if axis == "seed" else "has that field"
            return f"no algorithm of this sweep ({names}) {lack}"
        needed = [dict(hooks_of(each).needs).get(axis) for each in users]
        unset = [
            n and n not in self.over and setting_of(u, n) is None
            for u, n in zip(users, needed, strict=True)
        ]
        if all(unset):
            return f"{name_of(users[0])} has a {axis} only if `{needed[0]}` is set"
        return None

    def _why_unpriced(self, constraint: str) -> str | None:
        """Why relaxing this constraint, or any if it is "", has no price in any run."""
        if all(isinstance(cost, NoRelaxation) for cost in self.costs):
            return "under NoRelaxation nothing has a price. Pass a cost, such as QuadraticCost(1.0)"
        soft = {
            rule.name
            for problem in self.problems
            for rule in constraints_of(problem).rules
            if not rule.hard
        }
        if constraint and constraint not in soft:
            return f"the constraint {constraint!r} is hard"
        return None if soft else "there is no constraint that may be relaxed"


def _with_swept_discount(problem: CMDP, discounts: np.ndarray) -> CMDP:
    """Along an axis of `over` only numbers change, and never the criterion."""
    if problem.horizon:
        return problem
    rule = "in [0, 1). To compare criteria, pass a dict of problems from problem.replace"
    checks.require(discounts < 1, discounts, "over['discount']", rule)
    return problem if problem.criterion == "discounted" else problem.replace(discount=discounts[0])
