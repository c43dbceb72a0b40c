"""The axes of a sweep, and what one point on them does to a run."""

import dataclasses
import datetime
import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from rescrl_jax.algorithms import registry
from rescrl_jax.algorithms.exact.method import Exact
from rescrl_jax.core.protocol import checked_algorithm, hooks_of, name_of, require_served
from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.costs import Cost, NoRelaxation, checked_cost
from rescrl_jax.model.interface import constraints_of, replace_named, with_scale
from rescrl_jax.model.memory import require_memory
from rescrl_jax.model.stacking import require_same_constraints

_NOT_NUMBERS = {"schedule", "policy"}  # fields whose None does not stand for a number


@dataclass(frozen=True)
class Grid:
    """Every run of a sweep. Runs are numbered in C order over instance, cost, algorithm, `over`."""

    problems: list[CMDP]
    costs: list[Cost]
    algorithms: list[Any]
    labels: dict[str, list[Any]]  # for those of the first three axes that the user made
    over: dict[str, np.ndarray]

    @classmethod
    def of(cls, problems: Any, costs: Any, algorithms: Any, over: Any) -> "Grid":
        labels: dict[str, list[Any]] = {}
        problems = _listed(problems, "instance", labels, None)
        require_same_constraints(problems)
        names = problems[0].constraint_names
        costs = NoRelaxation() if costs is None else costs
        costs = _listed(costs, "cost", labels, lambda cost: type(cost).__name__)
        algorithms = Exact() if algorithms is None else algorithms
        algorithms = _listed(algorithms, "algorithm", labels, name_of)
        if not isinstance(over, Mapping | None):
            raise ValueError("over must map each axis to its values, as in {'alpha': [0.1, 1]}")
        grid = cls(
            problems,
            [checked_cost(cost, names) for cost in costs],
            [checked_algorithm(algorithm) for algorithm in algorithms],
            labels,
            {},
        )
        axes = {name: grid._checked_axis(name, values) for name, values in (over or {}).items()}
        if "discount" in axes:
            problems = [_with_swept_discount(problem, axes["discount"]) for problem in problems]
        grid = dataclasses.replace(grid, problems=problems, over=axes)
        for problem in {problem.criterion: problem for problem in problems}.values():
            for algorithm in grid.algorithms:
                require_served(algorithm, problem)
        for name in axes:
            if reason := grid._why_unused(name):
                message = f"over[{name!r}] changes nothing, so the runs along it are identical"
                warnings.warn(f"{message}: {reason}.", stacklevel=3)
        return grid

    @property
    def shape(self) -> tuple[int, ...]:
        over = map(len, self.over.values())
        return len(self.problems), len(self.costs), len(self.algorithms), *over

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _why_unused(self, axis: str) -> str | None:
        """Why no run depends on the axis, or None if one does."""
        kind, _, constraint = axis.partition(".")
        if kind in ("alpha", "scale"):
            return self._why_unpriced(constraint)
        users = [each for each in self.algorithms if affects(axis, self.costs[0], each)]
        if not users:
            names = ", ".join(dict.fromkeys(map(name_of, self.algorithms)))
            lack = "uses a seed" if axis == "seed" else "has that field"
            return f"no algorithm of this sweep ({names}) {lack}"
        needed = [dict(hooks_of(each).needs).get(axis) for each in users]
        unset = [
            n and n not in self.over and getattr(u, n) is None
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

    def _checked_axis(self, name: str, given: Any) -> np.ndarray:
        constraints = self.problems[0].constraint_names
        fields: dict[str, bool] = {}
        for algorithm in self.algorithms:
            fields |= numeric_fields(algorithm)
        each = [f"{kind}.{c}" for kind in ("alpha", "threshold", "scale") for c in constraints]
        known = ["alpha", "seed", "discount", *each, *fields]
        if name not in known:
            # A built-in's field is an axis of every sweep, so that one `over` serves them all.
            fields = _built_in_fields() | fields
            known = [*known, *fields]
        if name not in known:
            raise checks.unknown("axis", name, known)
        what = f"over[{name!r}]"
        if isinstance(given, range):
            require_memory(24 * len(given), what, "Sweep fewer values")
        values = np.atleast_1d(checks.finite(given, what))
        if values.ndim != 1 or not len(values):
            raise ValueError(f"{what} must be a list of numbers, but has shape {values.shape}")
        unique, counts = np.unique(values, return_counts=True)
        if len(unique) < len(values):
            raise ValueError(f"{what} has the value {unique[counts.argmax()]:g} more than once")

        kind, _, constraint = name.partition(".")
        if kind == "seed":
            valid = (values == np.round(values)) & (values >= 0) & (values < 2**32)
            checks.require(valid, values, what, f"a whole number from 0 to {2**32 - 1}")
            return values.astype(np.int64)
        if kind == "alpha":
            checks.non_negative(values, what)
        elif kind == "scale":
            checks.positive(values, what)
        elif kind == "discount":
            checks.require((values >= 0) & (values <= 1), values, what, "in [0, 1]")
        elif kind == "threshold":
            nearest_zero = values[np.abs(values).argmin()]
            self.problems[0].replace(thresholds={constraint: nearest_zero})
        else:
            static = fields[name]
            if static and (values == np.round(values)).all():
                values = values.astype(np.int64)
            for algorithm in self.algorithms:
                if name in numeric_fields(algorithm):
                    for value in values if static else unique[[0, -1]]:
                        checked_algorithm(dataclasses.replace(algorithm, **{name: value.item()}))
        return values


def _with_swept_discount(problem: CMDP, discounts: np.ndarray) -> CMDP:
    """Along an axis of `over` only numbers change, and never the criterion."""
    if problem.horizon:
        return problem
    rule = "in [0, 1). To compare criteria, pass a dict of problems from problem.replace"
    checks.require(discounts < 1, discounts, "over['discount']", rule)
    return problem if problem.criterion == "discounted" else problem.replace(discount=discounts[0])


def _listed(
    given: Any, axis: str, labels: dict[str, list[Any]], label: Callable[[Any], str] | None
) -> list[Any]:
    """The items of a list, a dict or a single one. A list or a dict adds its `labels`."""
    if not isinstance(given, Mapping | list | tuple) or hasattr(given, "_fields"):
        return [given]
    if not given:
        raise ValueError(f"the {axis} axis is empty")
    if isinstance(given, Mapping):
        labels[axis] = _storable(list(given), axis)
        return list(given.values())
    labels[axis] = list(range(len(given))) if label is None else [label(item) for item in given]
    if len(set(labels[axis])) < len(given):
        raise ValueError(
            f"the {axis} axis would have the labels {labels[axis]}, which repeat. Pass a dict, to "
            "give each a label of your own."
        )
    return list(given)


def _storable(keys: list[Any], axis: str) -> list[Any]:
    """Labels of one kind, as netCDF needs: all numbers, all times, or else all text."""
    is_numeric = all(isinstance(key, numbers.Real | np.bool_) for key in keys)
    if is_numeric and np.asarray(keys).dtype.kind in "biuf":
        return keys
    if all(isinstance(key, datetime.datetime | np.datetime64) for key in keys):
        return keys
    texts = [_as_text(key) for key in keys]
    if len(set(texts)) < len(texts):
        raise ValueError(
            f"the {axis} axis has the labels {keys}, which are stored as text and then repeat"
        )
    return texts


def _as_text(key: Any) -> str:
    if isinstance(key, tuple):
        return f"({', '.join(map(_as_text, key))})"
    # An enum of strings equals its value, so that is the text by which it can be selected.
    return str.__str__(key) if isinstance(key, str) else str(key)


def numeric_fields(algorithm: Any) -> dict[str, bool]:
    """The fields that can be swept, and whether each is static."""
    if not dataclasses.is_dataclass(algorithm):
        return {}

    def is_number(name: str) -> bool:
        value = getattr(algorithm, name)
        if value is None:
            return name not in _NOT_NUMBERS
        scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
        return scalar and not isinstance(value, bool)

    fields = dataclasses.fields(algorithm)
    return {f.name: bool(f.metadata.get("static")) for f in fields if is_number(f.name)}


def _built_in_fields() -> dict[str, bool]:
    fields = (f for entry in registry.ALGORITHMS for f in dataclasses.fields(entry.load()))
    return {
        field.name: bool(field.metadata.get("static"))
        for field in fields
        if field.name not in _NOT_NUMBERS
        and (field.default in (None, dataclasses.MISSING) or type(field.default) in (int, float))
    }


def affects(axis: str, cost: Cost, algorithm: Any) -> bool:
    kind = axis.partition(".")[0]
    if kind == "seed":
        return hooks_of(algorithm).uses_key
    if kind == "alpha":
        return not isinstance(cost, NoRelaxation)
    return kind in ("discount", "threshold", "scale") or axis in numeric_fields(algorithm)


def apply_point(
    point: Mapping[str, Any], problem: CMDP, cost: Any, algorithm: Any
) -> tuple[CMDP, Cost, Any]:
    """Set each axis's field to its traced value. Only what is swept differs between runs."""
    # "alpha" sorts before "alpha.name", which overrides it.
    for axis, value in sorted(point.items()):
        kind, _, name = axis.partition(".")
        if kind == "alpha":
            alpha = replace_named(problem, cost.alpha, name, value) if name else value
            cost = dataclasses.replace(cost, alpha=alpha)
        elif kind == "discount":
            problem = dataclasses.replace(problem, discount=value)
        elif kind == "threshold":
            thresholds = replace_named(problem, problem.thresholds, name, value)
            problem = dataclasses.replace(problem, thresholds=thresholds)
        elif kind == "scale":
            problem = with_scale(problem, name, value)
        elif kind != "seed":
            algorithm = dataclasses.replace(algorithm, **{axis: value})
    return problem, cost, algorithm


def key_of(point: Mapping[str, Any]) -> jax.Array | None:
    return jax.random.PRNGKey(point["seed"]) if "seed" in point else None
