"""What the built-in algorithms share: checking their settings, and their first policy."""

import dataclasses
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from rescrl_jax.aliases import PyTree
from rescrl_jax.core.methods import unserved
from rescrl_jax.core.solution import LearnedPoint, Start
from rescrl_jax.model import checks
from rescrl_jax.model.constrained import C
from rescrl_jax.model.cost_choice import CostChoice
from rescrl_jax.model.costs import Cost, checked_cost
from rescrl_jax.model.precision import on_device
from rescrl_jax.model.problem import Problem, require_table
from rescrl_jax.model.scaled_cost import ScaledCost

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_Settings = TypeVar("_Settings", bound="DataclassInstance")


def with_checked_numbers(algorithm: _Settings, *names: str) -> _Settings:
    """A copy with each of these fields as one float, 0 or more. All but the first may be None."""
    given = {name: getattr(algorithm, name) for name in names}
    checked = {
        name: checks.single(checks.non_negative(value, name), name)
        for name, value in given.items()
        if value is not None or name == names[0]
    }
    return dataclasses.replace(algorithm, **checked)


def fitted(problem: C, cost: Cost | ScaledCost) -> tuple[C, ScaledCost]:
    """Turn a user's problem and cost into what the loop passes, for a call made by hand."""
    if isinstance(cost, ScaledCost | CostChoice):
        return problem, cost
    if isinstance(problem, Problem) and not problem.is_compiled:
        raise unserved("A loop over `init` and `step`", problem)
    problem, cost = on_device((problem, checked_cost(cost, problem.constraint_names)))
    problem = problem.by_rows()
    return problem, ScaledCost.of(problem, cost)


def optax_promotion() -> AbstractContextManager[Any]:
    """optax mixes its integer counts with floats, which JAX's strict dtype promotion refuses."""
    return jax.numpy_dtype_promotion("standard")


def first_policy(problem: Problem, key: Array | None = None) -> Array:
    """Uniform over the available actions, or with a key drawn uniformly from their simplex."""
    shape = require_table(problem, "first_policy").policy_shape
    weights = jnp.ones(shape)
    if key is not None:
        # The draw has a fixed dtype, so that a seed means the same start in both precisions.
        weights = -jnp.log(jax.random.uniform(key, shape, jnp.float32, 1e-12).astype(float))
    if problem.action_mask is not None:
        weights = jnp.where(jnp.broadcast_to(problem.action_mask, shape), weights, 0)
    return weights / jnp.sum(weights, axis=-1, keepdims=True)


def learnt_at(point: Start, learner: str) -> PyTree:
    """A start has parameters only if they have the names and shapes of the learner's own."""
    if not isinstance(point, LearnedPoint):
        raise ValueError(
            f"{learner} can start only from the parameters of a network like its own, trained on "
            "the same states and actions in the same order. The start has none such."
        )
    return point.parameters
