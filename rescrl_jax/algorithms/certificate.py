"""Measuring a point (π, ξ, λ) in JAX, for `verdict.judge`. No outside solver is needed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.algorithms.solution import Solution
from rescrl_jax.algorithms.verdict import Evidence, judge
from rescrl_jax.model import values
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.price import Price

# The upper bound is tight to this share of the objective's size, or a small part of the tolerance.
_TIGHTNESS = 3e-11


def _in_user_signs(problem: CMDP, totals: Array) -> Array:
    """Undo the negation of `at_most` constraints, without making a −0."""
    return jnp.where(totals == 0, 0, problem._signs * totals)


@jax.jit
def certify(
    problem: CMDP,
    price: Price,
    point: tuple[Array, Array, Array],
    tolerance: Any,
    guess: Array | None = None,
) -> Solution:
    """Evaluate and judge a point. The fields that describe the run are those of zero steps."""
    policy, relaxation, multiplier = point
    evidence = _measure(problem, price, point, tolerance, guess)
    return Solution(
        policy=policy,
        relaxation=relaxation,
        multiplier=multiplier,
        reward_value=evidence.totals.values[0],
        constraint_values=_in_user_signs(problem, evidence.totals.values[1:]),
        relaxed_thresholds=_in_user_signs(problem, problem._bounds + relaxation),
        relaxation_min=relaxation,
        relaxation_max=relaxation,
        steps_taken=jnp.int32(0),
        **judge(evidence, price, relaxation, tolerance)._asdict(),
    )


def _measure(
    problem: CMDP,
    price: Price,
    point: tuple[Array, Array, Array],
    tolerance: Any,
    guess: Array | None,
) -> Evidence:
    policy, relaxation, multiplier = point
    by_state = values.state_values(problem, policy, guess)
    totals = values.checked_totals(problem, policy, by_state)
    multiplier, conjugate = price.dual(jnp.maximum(multiplier, 0), relaxation)
    size = totals.sizes[0] + jnp.abs(price.value(relaxation))

    def most_earned(weights: Array) -> tuple[Array, Array]:
        own = jnp.sum(by_state * weights[None], axis=1)
        enough = weights[0] * size * jnp.minimum(tolerance / 32, _TIGHTNESS)
        most, lift, _ = values.best_value(problem, weights, own, enough)
        return jnp.where(problem.discount < values.nearest_to_one(), most, jnp.inf), lift

    weights = values.with_reward(multiplier)
    if any(price.hard):
        hard = values.with_reward(jnp.where(np.array(price.hard), multiplier, 0), 0)
        (most, hard_upper), (lift, _) = lax.map(most_earned, jnp.stack([weights, hard]))
    else:
        (most, lift), hard_upper = most_earned(weights), jnp.zeros(())
    upper = most + conjugate + 4 * values.epsilon() * jnp.abs(conjugate)
    return Evidence(
        totals, problem._bounds, _bound_errors(problem), multiplier, upper, lift, hard_upper
    )


def _bound_errors(problem: CMDP) -> Array:
    """float32 rounds the thresholds, and the discount that turns a rate into a total."""
    if jnp.result_type(float) == jnp.float64:
        return values.epsilon() * jnp.abs(problem._bounds)
    per_step = np.array([rule.per_step for rule in problem._rules], np.float32)
    return values.epsilon() * jnp.abs(problem._bounds) * (1 + per_step / 4 / (1 - problem.discount))
