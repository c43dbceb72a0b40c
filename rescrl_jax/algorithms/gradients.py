"""Policy gradients of the Lagrangian, exact or from sampled trajectories.

Both give weights W by (state, action), such that the gradient is Σ W·∇log π, and the slack Vg.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.kernels.transitions import quantile
from rescrl_jax.model import values
from rescrl_jax.model.cmdp import CMDP


def exact_gradient(problem: CMDP, policy: Array, multiplier: Array) -> tuple[Array, Array]:
    by_state = values.state_values(problem, policy)
    q = values.action_values(problem, by_state, values.with_reward(multiplier))
    advantage = q - jnp.sum(policy * q, axis=1, keepdims=True)
    slack = values.start_values(problem, by_state)[1:] - problem._bounds
    return values.occupancy(problem, policy) * advantage, slack


def sampled_gradient(
    problem: CMDP, policy: Array, multiplier: Array, key: Array, trajectories: int, horizon: int
) -> tuple[Array, Array]:
    """REINFORCE. Both estimates are unbiased for the sums cut off after `horizon` steps.

    That cuts at most γ^horizon·max|signal|/(1−γ) from a value. Each trajectory's baseline is the
    mean of the others', which is independent of it.
    """
    # The draw has a fixed dtype, so that a seed means the same in both precisions.
    uniforms = jax.random.uniform(key, (1 + 2 * horizon, trajectories), jnp.float32).astype(float)
    starts = jnp.cumsum(problem.initial)
    first = jnp.searchsorted(starts[:-1], uniforms[0] * starts[-1], side="right").astype(jnp.int32)

    def move(state: Array, draws: Array) -> tuple[Array, tuple[Array, Array]]:
        action = quantile(policy[state], draws[0])
        return problem._transitions.sample(state, action, draws[1]), (state, action)

    moves = uniforms[1:].reshape(horizon, 2, trajectories)
    _, visited = lax.scan(jax.vmap(move, (0, 1)), first, moves)
    discounts = problem.discount ** jnp.arange(horizon, dtype=float)
    earned = discounts[:, None, None] * problem._signals[visited]
    mixed = jnp.sum(earned * values.with_reward(multiplier)[None, None], axis=-1)
    _, to_go = lax.scan(lambda rest, now: (rest + now,) * 2, 0 * mixed[0], mixed, reverse=True)
    if trajectories > 1:
        to_go -= (jnp.sum(to_go, axis=1, keepdims=True) - to_go) / (trajectories - 1)
    weights = jnp.zeros_like(policy).at[visited].add(to_go / trajectories)
    return weights, jnp.sum(earned[..., 1:], axis=(0, 1)) / trajectories - problem._bounds
