"""Many training episodes side by side, each of which starts again when it ends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.algorithms.learned.networks import as_vector, encoded
from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.lanes import any_run
from rescrl_jax.linalg.transitions import quantile
from rescrl_jax.model.constrained import Constraints
from rescrl_jax.model.environment import Environment
from rescrl_jax.model.playing import Vectorised, like, replaced_where
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.simulators import Actions

# From one episode's key, observation, step and number, to a sample and the action it stands for.
Choose = Callable[[Array, Array, Array, Array], tuple[Array, Array]]


@dataclass(frozen=True)
class SimulatedMDP:
    """A tabular MDP as an environment whose mean totals are the MDP's values.

    States are observed one-hot, and a discount ends an episode with probability 1 − γ at each step.
    An unavailable action is replaced by an available one, at random.
    """

    problem: Problem
    categories = None

    @property
    def horizon(self) -> int | None:
        return self.problem.horizon

    @property
    def action_space(self) -> Actions:
        return Actions(count=self.problem.num_actions)

    @property
    def constraint_names(self) -> tuple[str, ...]:
        return self.problem.constraint_names

    @property
    def constraints(self) -> Constraints:
        return self.problem.constraints

    @property
    def states(self) -> int:
        """At each step, where a horizon has a row for each (step, state)."""
        return self.problem.num_states // (self.horizon or 1)

    @property
    def observation_shapes(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.states,), jnp.result_type(float))

    @property
    def batch(self) -> Vectorised:
        return Vectorised(self.reset, self.step)

    def observe(self, row: Array) -> Array:
        return jax.nn.one_hot(row % self.states, self.states, dtype=float)

    def reset(self, key: Array) -> tuple[Array, Array]:
        row = quantile(self.problem.initial, jax.random.uniform(key))
        return self.observe(row), row

    def step(self, key: Array, row: Array, action: Array) -> tuple[Array, Array, Array, Array]:
        model = self.problem.evaluator
        for_action, for_move, for_end = jax.random.uniform(key, (3,))
        if model.mask is not None:
            other = quantile(model.mask[row].astype(float), for_action)
            action = jnp.where(model.mask[row, action], action, other)
        next_row = model.transitions.sample(row, action, for_move).astype(row.dtype)
        ends = for_end >= self.problem.discount
        return self.observe(next_row), next_row, model.signals[row, action], ends

    def steadied(self, totals: Array, lengths: Array, rates: Array) -> Array:
        """Episodes' totals, less the noise of their random lengths, whose mean is known."""
        extra_steps = lengths.astype(float) - self.constraints.steps
        return totals - jnp.tensordot(extra_steps, rates, axes=0)

    def policy_of(self, probabilities: Array) -> Array:
        """The policy that is followed when actions are chosen with these probabilities."""
        if (mask := self.problem.action_mask) is None:
            return probabilities
        available = mask.astype(float)
        refused = jnp.sum(probabilities * (1 - available), axis=1, keepdims=True)
        return available * (probabilities + refused / available.sum(axis=1, keepdims=True))


World = Environment | SimulatedMDP


def world_of(problem: Problem | Environment) -> World:
    return SimulatedMDP(problem) if isinstance(problem, Problem) else problem


class Episodes(NamedTuple):
    """Those under way. Each field has a leading axis over them."""

    observations: PyTree
    states: PyTree
    steps: Array  # what the clock says
    lengths: Array  # the steps that have been played
    totals: Array  # (episode, signal) so far
    numbers: Array  # of the episodes, which are all different

    def vectors(self, world: World) -> Array:
        """The observations, each as one vector."""
        return jax.vmap(lambda one: as_vector(encoded(one, world.categories)))(self.observations)


class Rollout(NamedTuple):
    """Each field is by (step, episode)."""

    observations: Array  # each as one vector
    steps: Array
    numbers: Array
    draws: Array
    signals: Array  # the reward, then each constraint's, where more is better
    ends: Array
    whole_lengths: Array  # of an episode that ends here and was played from step 0, or else 0
    totals: Array  # of the episode so far, by signal

    @property
    def is_whole(self) -> Array:
        return self.whole_lengths > 0


def first_episodes(world: World, key: Array, count: int) -> Episodes:
    """Their clocks are spread over the horizon, so that every rollout sees every time."""
    observations, states = world.batch.reset(key, count, "training")
    offsets = jnp.linspace(0, world.horizon or 0, count, endpoint=False)
    return Episodes(
        observations,
        states,
        steps=offsets.astype(jnp.int32),
        lengths=jnp.zeros(count, jnp.int32),
        totals=jnp.zeros((count, 1 + len(world.constraint_names))),
        numbers=jnp.arange(count, dtype=jnp.int32),
    )


def roll_out(
    world: World, episodes: Episodes, choose: Choose, key: Array, length: int
) -> tuple[Episodes, Rollout]:
    count = len(episodes.steps)

    def restarted(episodes: Episodes, ends: Array, key: Array) -> Episodes:
        observations, states = world.batch.reset_where(
            key, ends, episodes.observations, episodes.states
        )
        counters = episodes.steps, episodes.lengths, episodes.totals
        steps, lengths, totals = replaced_where(
            ends, jax.tree.map(jnp.zeros_like, counters), counters
        )
        numbers = jnp.where(ends, episodes.numbers + count, episodes.numbers)
        return Episodes(observations, states, steps, lengths, totals, numbers)

    def advance(episodes: Episodes, keys: tuple[Array, Array, Array]) -> tuple[Episodes, Rollout]:
        action_keys, step_keys, reset_key = keys
        seen = episodes.vectors(world), episodes.steps, episodes.numbers
        draws, actions = jax.vmap(choose)(action_keys, *seen)
        observations, states, signals, ends = world.batch.step(
            step_keys, episodes.states, actions, jnp.ones(count, bool)
        )
        after = Episodes(
            like(observations, episodes.observations),
            states,
            episodes.steps + 1,
            episodes.lengths + 1,
            episodes.totals + signals,
            episodes.numbers,
        )
        if world.horizon:
            ends |= after.steps >= world.horizon
        whole_lengths = jnp.where(ends & (after.lengths == after.steps), after.lengths, 0)
        played = Rollout(*seen, draws, signals, ends, whole_lengths, after.totals)
        # A reset can cost as much as a step, and long episodes seldom need one.
        after = lax.cond(
            any_run(ends.any()), restarted, lambda same, *_: same, after, ends, reset_key
        )
        return after, played

    action_key, step_key, reset_key, resume_key = jax.random.split(key, 4)
    if (is_lost := world.batch.has_lost(episodes.states)) is not None:
        episodes = lax.cond(
            any_run(is_lost), lambda: first_episodes(world, resume_key, count), lambda: episodes
        )
    keys = (
        jax.random.split(action_key, (length, count)),
        jax.random.split(step_key, (length, count)),
        jax.random.split(reset_key, length),
    )
    return lax.scan(advance, episodes, keys)
