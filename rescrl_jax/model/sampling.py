"""Rollouts of a policy, and the estimates of its values that they give."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.linalg.transitions import quantile
from rescrl_jax.model.criteria.criterion import Compiled, Criterion


def uniforms(key: Array, shape: tuple[int, ...]) -> Array:
    """The draw has a fixed dtype, so that a seed means the same in both precisions."""
    return jax.random.uniform(key, shape, jnp.float32).astype(float)


def walk(
    model: Criterion, policy: Array, states: Array, draws: Array, actions: Array | None = None
) -> tuple[Array, Array]:
    """The states and actions by (step, rollout), from `draws` of shape (step, 2, rollout).

    The first `actions` may be given.
    """

    def choose(states: Array, draws: Array) -> Array:
        return jax.vmap(quantile)(policy[states], draws)

    def move(now: tuple[Array, Array], draws: Array) -> Any:
        following = jax.vmap(model.transitions.sample)(*now, draws[0])
        return (following, choose(following, draws[1])), now

    first = states, choose(states, draws[0, 0]) if actions is None else actions
    later = jnp.stack([draws[:, 1], jnp.roll(draws[:, 0], -1, axis=0)], axis=1)
    return lax.scan(move, first, later)[1]


def from_the_start(
    model: Criterion, policy: Array, key: Array, trajectories: int, horizon: int
) -> tuple[Array, Array]:
    draws, sums = uniforms(key, (1 + 2 * horizon, trajectories)), jnp.cumsum(model.initial)
    first = jnp.searchsorted(sums[:-1], draws[0] * sums[-1], side="right").astype(jnp.int32)
    return walk(model, policy, first, draws[1:].reshape(horizon, 2, trajectories))


class Tally:
    """Counts what a trace samples, so that each call has a key of its own."""

    def __init__(self) -> None:
        self.calls = self.steps = 0


@pytree
@dataclass(frozen=True)
class Sampler:
    """A problem that holds one gives estimates wherever a policy is evaluated."""

    key: Array
    trajectories: int = field(metadata={"static": True})
    horizon: int = field(metadata={"static": True})
    tally: Tally = field(metadata={"static": True})

    def _next(self, model: Compiled, rollouts: int) -> tuple[Array, int]:
        length = model.trajectory_length(self.horizon)
        self.tally.calls += 1
        self.tally.steps += rollouts * length
        return jax.random.fold_in(self.key, self.tally.calls), length

    def _weighed_start(self, model: Compiled, policy: Array) -> tuple[Any, Array]:
        key, length = self._next(model, self.trajectories)
        visited = from_the_start(model, policy, key, self.trajectories, length)
        return visited, model.step_weights(length) / self.trajectories

    def totals(self, model: Compiled, policy: Array) -> Array:
        """(signal,)"""
        visited, weights = self._weighed_start(model, policy)
        return jnp.sum(weights[:, None, None] * model.signals[visited], axis=(0, 1))

    def occupancy(self, model: Compiled, policy: Array) -> Array:
        visited, weights = self._weighed_start(model, policy)
        return jnp.zeros_like(policy).at[visited].add(weights[:, None])

    def action_values(self, model: Compiled, policy: Array) -> Array:
        """(state, action, signal), from rollouts that begin with each action in some states.

        A state's actions share their random numbers, so most of the noise cancels between them.
        States are taken in a random order, over and over. With fewer rollouts than states the
        differences from the overall mean are scaled up, so that every advantage is unbiased.
        """
        (states, actions), count = policy.shape, self.trajectories
        key, length = self._next(model, count * actions)
        for_order, for_moves = jax.random.split(key)
        order = jnp.argsort(uniforms(for_order, (states,))).astype(jnp.int32)
        chosen = jnp.resize(order, (count,))
        draws = jnp.repeat(uniforms(for_moves, (length, 2, count)), actions, axis=-1)
        first = jnp.tile(jnp.arange(actions, dtype=jnp.int32), count)
        visited = walk(model, policy, jnp.repeat(chosen, actions), draws, first)
        weights = model.step_weights(length)[:, None] * model.still_counting(visited[0])
        returns = jnp.sum(weights[..., None] * model.signals[visited], axis=0)
        returns = returns.reshape(count, actions, -1)
        mean = jnp.sum(policy[chosen][..., None] * returns, axis=(0, 1), keepdims=True) / count
        sums = jnp.zeros_like(model.signals).at[chosen].add(returns - mean)
        times = (
            jnp.full(states, count / states)
            if count < states
            else jnp.bincount(chosen, length=states)
        )
        return mean + sums / times.astype(float)[:, None, None]
