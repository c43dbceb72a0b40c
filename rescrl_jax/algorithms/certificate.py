"""How far a point (π, ξ, λ) is from the optimum, with no outside solver.

Any λ ≥ 0 bounds the optimum from above by max_π [Vr + λ·Vg] + max_ξ [−h(ξ) − λ·ξ]. Any π that
meets the hard constraints bounds it from below by Vr − h(min(ξ, Vg)). The gap is the difference.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.algorithms.solution import Solution, Status
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.price import Price
from rescrl_jax.model.values import (
    best_value,
    largest_total,
    mixed_signal,
    start_values,
    state_values,
    with_reward,
)

# The share of a constraint's range that float64 evaluation cannot resolve.
_RESOLUTION = 1e-12


def rounding_error(problem: CMDP, sizes: Array) -> Array:
    """What float64 cannot resolve in a sum of values of these sizes, whatever the precision."""
    return 16 * float(np.finfo(np.float64).eps) / (1 - problem.discount) * jnp.sum(sizes)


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
    values = state_values(problem, policy, guess)
    totals = start_values(problem, values)
    slack = totals[1:] - problem._bounds
    ranges = largest_total(problem, problem._signals[..., 1:])
    prices = jnp.maximum(multiplier, 0)

    def most_earned(weights: Array) -> Array:
        own = jnp.sum(values * weights[None], axis=1)
        most, _ = best_value(problem, mixed_signal(problem, weights), own, tolerance)
        return most - jnp.sum(weights[1:] * problem._bounds)

    weights = with_reward(prices)
    if any(price.hard):
        # If no policy makes λ·Vg non-negative on the hard constraints, none can meet them.
        proof = jnp.where(np.array(price.hard), prices, 0)
        most, best_slack = lax.map(most_earned, jnp.stack([weights, with_reward(proof, 0)]))
        rounding = 16 * jnp.finfo(totals.dtype).eps / (1 - problem.discount)
        infeasible = best_slack < -rounding * jnp.sum(proof * ranges)
    else:
        most, infeasible = most_earned(weights), jnp.bool_(False)

    upper = most + price.conjugate(prices, relaxation)
    gap = upper - totals[0] + price.value(price.project(jnp.minimum(relaxation, slack)))
    missed = jnp.maximum(relaxation - slack, 0)
    # Unless a hard constraint is missed, only rounding can put the gap below 0.
    gap = jnp.where(jnp.any(np.array(price.hard, bool) & (missed > 0)), gap, jnp.maximum(gap, 0))
    allowed = tolerance * largest_total(problem, mixed_signal(problem, weights))
    # That is 0 if all rewards are, or if opposed constraints cancel, so rounding error is added.
    allowed += rounding_error(problem, prices * ranges)
    allowed += jnp.abs(price.value(price.project(-_RESOLUTION * ranges)))
    converged = (gap <= allowed) & jnp.all(missed <= tolerance * ranges)
    finite = jnp.isfinite(gap + jnp.sum(relaxation) + jnp.sum(totals))

    status = jnp.where(infeasible, Status.INFEASIBLE.value, Status.NOT_CONVERGED.value)
    status = jnp.where(converged, Status.CONVERGED.value, status)
    status = jnp.where(finite, status, Status.NONFINITE.value).astype(jnp.int32)
    objective = totals[0] - price.value(relaxation)
    return Solution(
        policy=policy,
        relaxation=relaxation,
        multiplier=multiplier,
        reward_value=totals[0],
        objective=jnp.where(status == Status.INFEASIBLE.value, -jnp.inf, objective),
        constraint_values=_in_user_signs(problem, totals[1:]),
        relaxed_thresholds=_in_user_signs(problem, problem._bounds + relaxation),
        gap=gap,
        violation=jnp.max(missed, initial=0),
        status=status,
        relaxation_min=relaxation,
        relaxation_max=relaxation,
        steps_taken=jnp.int32(0),
    )
