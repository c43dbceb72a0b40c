"""What one point of a sweep's settings does to a run."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from rescrl_jax.aliases import Scalar
from rescrl_jax.core.methods import method_of
from rescrl_jax.core.protocol import Algorithm
from rescrl_jax.core.schedule import Schedule
from rescrl_jax.core.settings import numeric_fields, setting_of, with_settings
from rescrl_jax.model.constrained import C, Constrained
from rescrl_jax.model.cost_choice import for_each_option, options_of
from rescrl_jax.model.costs import Cost, NoRelaxation

OF_THE_PROBLEM = "alpha", "discount", "threshold", "scale"  # the settings that move the optimum
SHAREABLE = "alpha", "threshold", "scale"  # in which runs that share a network may differ
COST_INDEX = "cost"  # of a run's own among those of a `CostChoice`


def affects(name: str, cost: Cost, algorithm: Algorithm) -> bool:
    kind = name.partition(".")[0]
    if kind == "seed":
        return method_of(algorithm).uses_key
    if kind == "alpha":
        return not all(isinstance(one, NoRelaxation) for one in options_of(cost))
    fields = numeric_fields(algorithm)
    return kind in OF_THE_PROBLEM or name in fields or kind in fields


def apply_point(
    point: Mapping[str, Any], problem: C, cost: Any, algorithm: Any
) -> tuple[C, Cost, Algorithm]:
    """Give each setting its traced value. Only what is swept differs between runs."""
    # A value for one constraint comes last, as it overrides that for all.
    for name, value in sorted(point.items(), key=lambda item: ("." in item[0], item[0])):
        kind, _, member = name.partition(".")
        if kind == "alpha":
            cost = for_each_option(functools.partial(_with_alpha, problem, member, value), cost)
        elif kind == COST_INDEX:
            cost = dataclasses.replace(cost, index=jnp.asarray(value, jnp.int32))
        elif kind == "discount":
            problem = problem.with_discount(value)
        elif kind == "threshold":
            problem = problem.with_threshold(member, value)
        elif kind == "scale":
            problem = problem.with_scale(member, value)
        elif kind != "seed":
            algorithm = with_value(algorithm, problem, name, value)
    return problem, cost, algorithm


def _with_alpha(problem: Constrained, constraint: str, value: Scalar, cost: Cost) -> Cost:
    """For one constraint, or for all if it is ""."""
    if isinstance(cost, NoRelaxation):
        return cost
    alpha = problem.constraints.with_named(cost.alpha, constraint, value) if constraint else value
    return dataclasses.replace(cost, alpha=alpha)


def with_value(algorithm: Algorithm, problem: Constrained, name: str, value: Scalar) -> Algorithm:
    """`name` is a field, or "field.member" for one constraint or one number of a schedule."""
    field, _, member = name.partition(".")
    if not member:
        return with_settings(algorithm, {field: value})
    current = setting_of(algorithm, field)
    if isinstance(current, Schedule):
        return with_settings(algorithm, {field: current._with(member, value)})
    others = setting_of(algorithm, "step_size") if current is None else current
    return with_settings(algorithm, {field: problem.constraints.with_named(others, member, value)})


def key_of(point: Mapping[str, Any]) -> jax.Array | None:
    return jax.random.PRNGKey(point["seed"]) if "seed" in point else None
