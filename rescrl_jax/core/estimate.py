"""Judging a policy on an environment, by fresh episodes. There is no certificate."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.aliases import PyTree
from rescrl_jax.core.protocol import Algorithm, parameters_of
from rescrl_jax.core.solution import Solution, Status
from rescrl_jax.model.environment import Environment
from rescrl_jax.model.interface import constraints_of
from rescrl_jax.model.scaled_cost import ScaledCost

_STANDARD_ERRORS = 2  # by which a hard limit may seem to be missed


def estimate(
    environment: Environment,
    cost: ScaledCost,
    algorithm: Algorithm,
    state: PyTree,
    *,
    key: Array,
    episodes: int,
) -> Solution:
    """ξ is what these episodes need, so that the objective is earned."""
    parameters = parameters_of(algorithm, state)
    act = functools.partial(algorithm.act, parameters)  # type: ignore[attr-defined]
    found = environment.evaluate(act, key, episodes)
    limits = constraints_of(environment)
    relaxation = cost.best_relaxation(found.slack)
    misses = jnp.where(np.array(cost.hard, bool), jnp.maximum(-found.slack, 0), 0)
    rounding = 64 * jnp.finfo(misses.dtype).eps * abs(limits.bounds)
    is_feasible = jnp.all(misses <= _STANDARD_ERRORS * found.constraint_errors + rounding)
    is_finite = jnp.isfinite(found.reward_value + found.slack.sum() + state.multiplier.sum())
    for leaf in jax.tree.leaves(parameters):
        is_finite &= ~jnp.isnan(leaf).any()
    status = jnp.where(is_feasible, Status.FEASIBLE.value, Status.NOT_CONVERGED.value)
    return Solution(
        policy=None,  # type: ignore[arg-type]
        relaxation=relaxation,
        multiplier=state.multiplier,
        reward_value=found.reward_value,
        objective=found.reward_value - cost.value(relaxation),
        constraint_values=found.constraint_values,
        relaxed_thresholds=limits.signs * (limits.bounds + relaxation) + 0.0,
        gap=jnp.full((), jnp.nan, float),
        violation=jnp.max(misses, initial=0),
        status=jnp.where(is_finite, status, Status.NONFINITE.value).astype(jnp.int32),
        relaxation_min=relaxation,
        relaxation_max=relaxation,
        steps_taken=jnp.int32(0),
        reward_error=found.reward_error,
        constraint_errors=found.constraint_errors,
    )
