"""Running statistics of training episodes. They set every scale, so that no setting has units."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rescrl_jax.algorithms.learned.rollouts import Rollout, SimulatedMDP, World

_SMOOTHING = 0.05  # the weight of the newest rollout in a running mean
_LENGTH_SMOOTHING = 0.2  # and in the length of an episode
_RECENT_EPISODES = 64  # at least so many give the spread of an episode's totals


def running_mean(old: Array, new: Array, updates: Array) -> Array:
    return old + jnp.maximum(_SMOOTHING, 1 / (1 + updates)) * (new - old)


def or_one(size: Array) -> Array:
    return jnp.where(size > 0, size, 1)


class Statistics(NamedTuple):
    """Arrays are by signal: the reward, and then each constraint's, where more is better."""

    totals: Array  # the latest rollout's estimate of an episode's mean totals
    noise: Array  # the standard error of such an estimate
    sizes: Array  # the mean total of the signal's absolute value
    recent_lengths: Array  # (2,) the recent episodes' steps and their number, both smoothed
    ended: Array  # () whole episodes that ended in the latest rollout
    ended_totals: Array  # their sum
    episodes: Array  # () whole ones so far
    episode_mean: Array  # of the recent whole episodes' totals
    episode_spread: Array  # their standard deviation
    worst: Array  # of any whole episode so far
    best: Array

    @classmethod
    def first(cls, signals: int) -> "Statistics":
        zeros = jnp.zeros(signals)
        return cls(
            totals=zeros,
            noise=zeros,
            sizes=zeros,
            recent_lengths=jnp.zeros(2),
            ended=jnp.zeros(()),
            ended_totals=zeros,
            episodes=jnp.zeros(()),
            episode_mean=zeros,
            episode_spread=zeros,
            worst=zeros + jnp.inf,
            best=zeros - jnp.inf,
        )

    def length(self, world: World) -> Array:
        """An episode's mean length. It is taken to be the horizon until an episode ends."""
        if isinstance(world, SimulatedMDP):
            return world.constraints.steps
        steps, episodes = self.recent_lengths
        return jnp.where(episodes > 0, steps / or_one(episodes), world.horizon)

    def after(self, rollout: Rollout, world: World, updates: Array) -> "Statistics":
        """A mean total is estimated as the mean signal of a step times the mean length."""
        updated = self._with_whole_episodes(rollout, world)
        length = updated.length(world)
        totals = length * rollout.signals.mean(axis=0)  # (episode, signal)
        sizes = running_mean(self.sizes, length * abs(rollout.signals).mean(axis=(0, 1)), updates)
        units = or_one(sizes)  # in which squares cannot overflow
        variance = (totals / units[None]).var(axis=0) / len(totals)
        return updated._replace(
            totals=totals.mean(axis=0),
            noise=units * jnp.sqrt(running_mean((self.noise / units) ** 2, variance, updates)),
            sizes=sizes,
        )

    def _with_whole_episodes(self, rollout: Rollout, world: World) -> "Statistics":
        is_whole = rollout.is_whole.reshape(-1, 1)
        totals = rollout.totals.reshape(len(is_whole), -1)
        if isinstance(world, SimulatedMDP):
            rates = rollout.signals.mean(axis=(0, 1))
            totals = world.steadied(totals, rollout.whole_lengths.ravel(), rates)
        count = jnp.sum(is_whole, dtype=float)
        ended = jnp.stack([rollout.whole_lengths.sum(dtype=float), count])
        lengths = (1 - _LENGTH_SMOOTHING) * self.recent_lengths + ended

        earlier = jnp.minimum(self.episodes, jnp.maximum(_RECENT_EPISODES, count / _SMOOTHING))
        share = count / or_one(count + earlier)
        mean = jnp.sum(totals, axis=0, where=is_whole) / or_one(count)
        shift = jnp.where(count > 0, mean - self.episode_mean, 0)
        units = or_one(abs(mean) + abs(self.episode_mean) + self.episode_spread)
        deviations = (totals - mean[None]) / units[None]
        variance = (1 - share) * ((self.episode_spread / units) ** 2 + share * (shift / units) ** 2)
        variance += share * jnp.sum(deviations**2, axis=0, where=is_whole) / or_one(count)
        return self._replace(
            recent_lengths=jnp.where(count > 0, lengths, self.recent_lengths),
            ended=count,
            ended_totals=count * mean,
            episodes=self.episodes + count,
            episode_mean=self.episode_mean + share * shift,
            episode_spread=units * jnp.sqrt(variance),
            worst=jnp.minimum(self.worst, totals.min(axis=0, where=is_whole, initial=jnp.inf)),
            best=jnp.maximum(self.best, totals.max(axis=0, where=is_whole, initial=-jnp.inf)),
        )
