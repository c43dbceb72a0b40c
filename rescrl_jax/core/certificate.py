"""Measuring a point (π, ξ, λ) in JAX, for `verdict.judge`. No outside solver is needed."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.aliases import Scalar
from rescrl_jax.batching.derivatives import changes_as
from rescrl_jax.batching.lanes import like_lanes
from rescrl_jax.batching.shapes import assert_shape
from rescrl_jax.core.solution import Point, Solution
from rescrl_jax.core.verdict import Evidence, judge, solution_of
from rescrl_jax.linalg.transitions import as_table
from rescrl_jax.model.criteria.criterion import Compiled
from rescrl_jax.model.policies import with_reward
from rescrl_jax.model.precision import epsilon
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost
from rescrl_jax.model.values import evaluate_rows

# The upper bound's accuracy relative to the objective, unless the tolerance needs better.
_TIGHTNESS = 3e-11


@jax.jit
def certify(
    problem: Problem,
    cost: ScaledCost,
    point: tuple[Array, Array, Array],
    tolerance: Scalar,
    guess: Array | None = None,
) -> Solution:
    """Evaluate and judge a point. The fields that describe the run are those of zero steps."""
    policy, relaxation, multiplier = point
    assert_shape(policy, problem.reward.shape)
    assert_shape(relaxation, (len(problem.constraints),))
    assert_shape(multiplier, relaxation.shape)
    constraints = problem.constraints
    evidence = measure_point(
        problem.evaluator, cost, constraints.bounds, constraints.per_step, point, tolerance, guess
    )
    verdict = judge(evidence, cost, relaxation, tolerance)
    return solution_of(problem, point, evidence.totals.values, verdict)


def certify_differentiably(
    problem: Problem,
    cost: ScaledCost,
    point: tuple[Array, Array, Array],
    tolerance: Scalar,
    guess: Array | None = None,
) -> Solution:
    """`certify`, differentiably. The gap's derivative fixes the best response (Danskin)."""
    solution = certify(*lax.stop_gradient((problem, cost, point, tolerance, guess)))
    solution = lax.stop_gradient(solution)  # as a cost may close over what is differentiated
    policy, relaxation, multiplier = point
    limits = problem.constraints
    values = evaluate_rows(problem, policy)
    prices, conjugate = cost.dual(jnp.maximum(multiplier, 0), relaxation)
    actions = best_actions(lax.stop_gradient(problem).evaluator, lax.stop_gradient(prices))
    response = evaluate_rows(problem, as_table(actions, problem.num_actions))
    upper = response.reward_value + jnp.sum(prices * response.slack) + conjugate
    needed = jnp.where(np.array(cost.hard, bool), 0, jnp.minimum(relaxation, values.slack))
    smooth = {
        "reward_value": values.reward_value,
        "objective": values.reward_value - cost.value(relaxation),
        "constraint_values": values.constraint_values,
        "relaxed_thresholds": limits.signs * (limits.bounds + relaxation),
        "gap": upper - values.reward_value + cost.value(needed),
        "violation": jnp.max(relaxation - values.slack, initial=0),
    }
    fields = {name: changes_as(getattr(solution, name), smooth[name]) for name in smooth}
    return solution.replace(**fields, **Point(*point)._asdict())


def best_actions(criterion: Compiled, multiplier: Array) -> Array:
    """(state,) the best response to these multipliers."""
    xp = criterion.xp
    guess = xp.zeros((len(criterion.signals), *multiplier.shape[1:]))
    return criterion.best_response(with_reward(multiplier, xp=xp), guess, enough=0).actions


def measure_point(
    criterion: Compiled,
    cost: ScaledCost,
    bounds: Array,
    per_step: np.ndarray,
    point: tuple[Array, Array, Array],
    tolerance: Scalar,
    guess: Array | None = None,
) -> Evidence:
    """`per_step` says which bounds were computed from rates. It runs on lanes in NumPy too."""
    policy, relaxation, multiplier = point
    xp = criterion.xp
    by_state = criterion.state_values(policy, guess)
    totals = criterion.checked_totals(policy, by_state)
    multiplier, conjugate = cost.dual(xp.maximum(multiplier, 0), relaxation)
    size = totals.sizes[0] + abs(cost.value(relaxation))

    def best_response_bound(weights: Array) -> tuple[Array, Array]:
        """An upper bound on max_π of the weighted values, and its allowance for rounding."""
        policy_values = (by_state * weights[None]).sum(axis=1)
        accuracy = weights[0] * size * xp.minimum(tolerance / 32, _TIGHTNESS)
        return criterion.best_response(weights, policy_values, accuracy)[:2]

    weights = with_reward(multiplier, xp=xp)
    if any(cost.hard):
        is_hard = like_lanes(np.array(cost.hard), multiplier)
        hard = with_reward(xp.where(is_hard, multiplier, 0), 0, xp)
        (best_value, hard_upper), (rounding, _) = criterion.for_each(
            best_response_bound, xp.stack([weights, hard])
        )
    else:
        best_value, rounding = best_response_bound(weights)
        hard_upper = xp.zeros(())
    upper = best_value + conjugate + 4 * epsilon() * abs(conjugate)
    relative_error = epsilon() + xp.where(like_lanes(per_step, bounds), criterion.total_error(), 0)
    return Evidence(
        totals, bounds, relative_error * abs(bounds), multiplier, upper, rounding, hard_upper
    )
