"""Empirical counts from rollouts, and the optimistic model estimated from them."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rescrl_jax.aliases import Scalar
from rescrl_jax.linalg.dense import Dense
from rescrl_jax.linalg.layered import Layered
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.sampling import earned_on, from_the_start

MOST_COUNTS = 2**24


def table_size(problem: Problem) -> int:
    """A learner does not know which transitions are possible, so it counts them all."""
    size = math.prod(problem.policy_shape) * problem.num_states
    if size > MOST_COUNTS:
        raise ValueError(
            f"counting the transitions of {problem!r} needs {size:,} counts, but the maximum is "
            f"{MOST_COUNTS:,}. Sampled and ParametricPD store no such counts."
        )
    return size


class Counts(NamedTuple):
    """Counts for a problem in `by_rows` form. With a horizon, a row is a (step, state)."""

    moves: Array  # (row, action, state)
    visits: Array  # (row, action)
    earned: Array  # (row, action, signal) the mean
    starts: Array  # (row,)

    @classmethod
    def empty(cls, problem: Problem) -> "Counts":
        rows, actions = shape = problem.policy_shape
        moves = jnp.zeros((rows, actions, rows // (problem.horizon or 1)), jnp.int32)
        visits = jnp.zeros(shape, jnp.int32)
        starts = jnp.zeros(rows, jnp.int32)
        return cls(moves, visits, jnp.zeros(problem._signals.shape), starts)

    def after(
        self, problem: Problem, policy: Array, key: Array, count: int, horizon: int
    ) -> "Counts":
        """With `count` more rollouts of the policy."""
        model = problem.evaluator
        path = from_the_start(model, policy, key, count, model.trajectory_length(horizon))
        successors = jnp.concatenate([path.states[1:], path.last[None]]) % self.moves.shape[-1]
        visits = self.visits.at[path.pairs].add(1)
        deviation = earned_on(model, path, key) - self.earned[path.pairs]
        return Counts(
            self.moves.at[*path.pairs, successors].add(1),
            visits,
            self.earned.at[path.pairs].add(deviation / visits[path.pairs][..., None].astype(float)),
            self.starts.at[path.states[0]].add(1),
        )

    def model_of(self, problem: Problem, bonus: Scalar) -> Problem:
        """The problem with its transitions, signals and start estimated from these counts."""
        states = self.moves.shape[-1]
        visits = self.visits.astype(float)[..., None]
        allowed = True if problem.action_mask is None else problem.action_mask[..., None]
        largest = jnp.where(allowed, problem._signals, -jnp.inf).max(axis=(0, 1), keepdims=True)
        sizes = jnp.where(allowed, abs(problem._signals), 0).max(axis=(0, 1), keepdims=True)
        signals = jnp.where(visits > 0, self.earned, largest) + bonus * sizes / jnp.sqrt(1 + visits)
        chances = jnp.where(visits > 0, self.moves.astype(float) * (1 / visits), 1 / states)
        moves: Dense | Layered = Dense(chances)
        if steps := problem.horizon:
            by_step = Dense(chances.reshape(steps, states, -1, states))
            moves = Layered(by_step, jnp.arange(steps, dtype=jnp.int32), steps)
        anywhere = (jnp.arange(len(self.starts)) < states).astype(float)
        starts = jnp.where(jnp.any(self.starts), self.starts.astype(float), anywhere)
        return dataclasses.replace(
            problem,
            kernel=moves,
            _signals=signals,
            initial=starts / jnp.sum(starts),
            _outcomes=None,
        )
