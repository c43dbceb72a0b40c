"""Policy gradients of the Lagrangian, exact or from sampled trajectories.

Both give weights W by (state, action), such that the gradient is Σ W·∇log π, and the slack Vg.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.linalg.transitions import quantile
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.interface import constraints_of, criterion_of
from rescrl_jax.model.policies import with_reward


def exact_gradient(problem: CMDP, policy: Array, multiplier: Array) -> tuple[Array, Array]:
    criterion = criterion_of(problem)
    by_state = criterion.state_values(policy)
    q = criterion.action_values(by_state, with_reward(multiplier))
    advantage = q - jnp.sum(policy * q, axis=1, keepdims=True)
    slack = criterion.start_values(by_state)[1:] - constraints_of(problem).bounds
    return criterion.occupancy(policy) * advantage, slack


def sampled_gradient(
    problem: CMDP, policy: Array, multiplier: Array, key: Array, trajectories: int, horizon: int
) -> tuple[Array, Array]:
    """REINFORCE. Both estimates are unbiased for the sums cut off after `horizon` steps.

    That cuts at most γ^horizon·max|signal|/(1−γ) from a value. Each trajectory's baseline is the
    mean of the others', which is independent of it.
    """
    criterion, bounds = criterion_of(problem), constraints_of(problem).bounds
    horizon = criterion.trajectory_length(horizon)
    # The draw has a fixed dtype, so that a seed means the same in both precisions.
    uniforms = jax.random.uniform(key, (1 + 2 * horizon, trajectories), jnp.float32).astype(float)
    starts = jnp.cumsum(problem.initial)
    first = jnp.searchsorted(starts[:-1], uniforms[0] * starts[-1], side="right").astype(jnp.int32)

    def move(state: Array, draws: Array) -> tuple[Array, tuple[Array, Array]]:
        action = quantile(policy[state], draws[0])
        return criterion.transitions.sample(state, action, draws[1]), (state, action)

    moves = uniforms[1:].reshape(horizon, 2, trajectories)
    _, visited = lax.scan(jax.vmap(move, (0, 1)), first, moves)
    discounts = criterion.step_weights(horizon)
    earned = discounts[:, None, None] * criterion.signals[visited]
    mixed = jnp.sum(earned * with_reward(multiplier)[None, None], axis=-1)
    _, to_go = lax.scan(lambda rest, now: (rest + now,) * 2, 0 * mixed[0], mixed, reverse=True)
    if trajectories > 1:
        to_go -= (jnp.sum(to_go, axis=1, keepdims=True) - to_go) / (trajectories - 1)
    weights = jnp.zeros_like(policy).at[visited].add(to_go / trajectories)
    return weights, jnp.sum(earned[..., 1:], axis=(0, 1)) / trajectories - bounds
