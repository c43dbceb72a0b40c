"""Rollouts of a policy, and the estimates of its values that they give."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.linalg.transitions import quantile
from rescrl_jax.model.criteria.criterion import Compiled, Criterion

_SCOPE = "rollouts"  # marks the scans that `moves_in` counts
_Pairs = tuple[Array, Array]  # a state and an action for each rollout


class Walk(NamedTuple):
    states: Array  # (step, rollout)
    actions: Array  # (step, rollout)
    last: Array  # (rollout,) the state that the last step leads to

    @property
    def pairs(self) -> tuple[Array, Array]:
        return self.states, self.actions


def uniforms(key: Array, shape: tuple[int, ...]) -> Array:
    """The draw has a fixed dtype, so that a seed means the same in both precisions."""
    return jax.random.uniform(key, shape, jnp.float32).astype(float)


def walk(
    model: Criterion, policy: Array, states: Array, draws: Array, actions: Array | None = None
) -> Walk:
    """From `draws` of shape (step, 2, rollout). The first `actions` may be given."""

    def choose(states: Array, draws: Array) -> Array:
        return jax.vmap(quantile)(policy[states], draws)

    def move(pair: _Pairs, draws: Array) -> tuple[_Pairs, _Pairs]:
        successors = jax.vmap(model.transitions.sample)(*pair, draws[0])
        return (successors, choose(successors, draws[1])), pair

    first = states, (choose(states, draws[0, 0]) if actions is None else actions)
    # Each iteration samples one transition, and then chooses the next step's action.
    later = jnp.stack([draws[:, 1], jnp.roll(draws[:, 0], -1, axis=0)], axis=1)
    with jax.named_scope(_SCOPE):
        last, visited = lax.scan(move, first, later)
    return Walk(*visited, last[0])


def earned_on(model: Criterion, path: Walk, key: Array) -> Array:
    """(step, rollout, signal). Per-transition signals use the transition that was sampled."""
    earned = model.signals[path.pairs]
    if not model.outcomes:
        return earned
    states, actions = next(filter(None, model.outcomes)).elsewhere.shape[1:]
    step, state = jnp.divmod(path.states, states)
    successor = jnp.concatenate([path.states[1:], path.last[None]]) % states
    # All signals share one draw, so that values from the same row of a file stay together.
    draws = uniforms(jax.random.fold_in(key, 1), successor.shape)
    for k, outcomes in enumerate(model.outcomes):
        if outcomes:
            value = outcomes.earned(step, state * actions + path.actions, successor, draws)
            if outcomes.final is not None:
                value += jnp.where(
                    step == model.transitions.steps - 1, outcomes.final[successor], 0
                )
            earned = earned.at[..., k].set(value)
    return earned


def moves_in(program: Any) -> float:
    """How many transitions a jaxpr samples, including loops and batches. NaN if not fixed."""
    moves = 0.0
    for equation in program.eqns:
        name = equation.primitive.name
        params = jax.tree.leaves(equation.params)
        inner = [moves_in(param) for param in params if hasattr(param, "eqns")]
        if name == "scan" and _SCOPE in str(equation.source_info.name_stack):
            moves += equation.outvars[-1].aval.size
        elif any(inner):
            repeats = math.nan if name == "while" else equation.params.get("length", 1)
            moves += max(inner) * repeats
    return moves


def from_the_start(
    model: Criterion, policy: Array, key: Array, trajectories: int, horizon: int
) -> Walk:
    draws = uniforms(key, (1 + 2 * horizon, trajectories))
    sums = jnp.cumsum(model.initial)
    first = jnp.searchsorted(sums[:-1], draws[0] * sums[-1], side="right").astype(jnp.int32)
    return walk(model, policy, first, draws[1:].reshape(horizon, 2, trajectories))


class Counter:
    """Counts a trace's estimates, so that each has a key of its own."""

    def __init__(self) -> None:
        self.calls = 0


@pytree
@dataclass(frozen=True)
class Sampler:
    """When a problem has one, every policy evaluation is a Monte Carlo estimate."""

    key: Array
    trajectories: int = field(metadata={"static": True})
    horizon: int = field(metadata={"static": True})
    tally: Counter = field(metadata={"static": True})

    def _next(self, model: Compiled) -> tuple[Array, int]:
        length = model.trajectory_length(self.horizon)
        self.tally.calls += 1
        return jax.random.fold_in(self.key, self.tally.calls), length

    def _weighed_start(self, model: Compiled, policy: Array) -> tuple[Walk, Array, Array]:
        key, length = self._next(model)
        path = from_the_start(model, policy, key, self.trajectories, length)
        return path, model.step_weights(length) / self.trajectories, key

    def totals(self, model: Compiled, policy: Array) -> Array:
        """(signal,)"""
        path, weights, key = self._weighed_start(model, policy)
        return jnp.sum(weights[:, None, None] * earned_on(model, path, key), axis=(0, 1))

    def occupancy(self, model: Compiled, policy: Array) -> Array:
        path, weights, _ = self._weighed_start(model, policy)
        return jnp.zeros_like(policy).at[path.pairs].add(weights[:, None])

    def action_values(self, model: Compiled, policy: Array) -> Array:
        """(state, action, signal), from rollouts that begin with each action in some states.

        A state's actions use common random numbers, so most of the noise cancels between them.
        States are taken cyclically, in a random order. With fewer rollouts than states the
        differences from the overall mean are scaled up, so that every advantage is unbiased.
        """
        states, actions = policy.shape
        count = self.trajectories
        key, length = self._next(model)
        for_order, for_moves = jax.random.split(key)
        order = jnp.argsort(uniforms(for_order, (states,))).astype(jnp.int32)
        chosen = jnp.resize(order, (count,))
        draws = jnp.repeat(uniforms(for_moves, (length, 2, count)), actions, axis=-1)
        first = jnp.tile(jnp.arange(actions, dtype=jnp.int32), count)
        path = walk(model, policy, jnp.repeat(chosen, actions), draws, first)
        weights = model.step_weights(length)[:, None] * model.still_counting(path.states)
        returns = jnp.sum(weights[..., None] * earned_on(model, path, for_moves), axis=0)
        returns = returns.reshape(count, actions, -1)
        mean = jnp.sum(policy[chosen][..., None] * returns, axis=(0, 1), keepdims=True) / count
        sums = jnp.zeros_like(model.signals).at[chosen].add(returns - mean)
        if count < states:
            times = jnp.full(states, count / states)
        else:
            times = jnp.bincount(chosen, length=states)
        return mean + sums / times.astype(float)[:, None, None]
