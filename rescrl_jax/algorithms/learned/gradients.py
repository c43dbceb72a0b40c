"""Policy gradients of the Lagrangian, exact or from sampled trajectories.

Both give weights W by (state, action), such that the gradient is Σ W·∇log π, and the slack Vg.
"""

import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.model.policies import with_reward
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.sampling import earned_on, from_the_start
from rescrl_jax.model.values import evaluate_rows, visits_of


def exact_gradient(problem: Problem, policy: Array, multiplier: Array) -> tuple[Array, Array]:
    values = evaluate_rows(problem, policy)
    q = values.lagrangian_action_values(multiplier)
    advantage = q - jnp.sum(policy * q, axis=1, keepdims=True)
    return visits_of(problem, policy) * advantage, values.slack


def sampled_gradient(
    problem: Problem, policy: Array, multiplier: Array, key: Array, trajectories: int, horizon: int
) -> tuple[Array, Array]:
    """REINFORCE. Both estimates are unbiased for the returns truncated after `horizon` steps.

    The truncation bias is at most γ^horizon·max|signal|/(1−γ). Each trajectory's baseline is the
    mean of the other trajectories' returns (leave-one-out), which is independent of it.
    """
    criterion = problem.evaluator
    bounds = problem.constraints.bounds
    horizon = criterion.trajectory_length(horizon)
    path = from_the_start(criterion, policy, key, trajectories, horizon)
    discounts = criterion.step_weights(horizon)
    earned = discounts[:, None, None] * earned_on(criterion, path, key)
    lagrangian_rewards = jnp.sum(earned * with_reward(multiplier)[None, None], axis=-1)

    def accumulate(later: Array, reward: Array) -> tuple[Array, Array]:
        total = later + reward
        return total, total

    _, returns = lax.scan(accumulate, 0 * lagrangian_rewards[0], lagrangian_rewards, reverse=True)
    if trajectories > 1:
        returns -= (jnp.sum(returns, axis=1, keepdims=True) - returns) / (trajectories - 1)
    weights = jnp.zeros_like(policy).at[path.pairs].add(returns / trajectories)
    return weights, jnp.sum(earned[..., 1:], axis=(0, 1)) / trajectories - bounds
