"""One network for many runs of `ResPPO`: the actor and the critic take λ as an input.

The best response to λ depends on no cost and no threshold, so every run can use it. Episode number
i belongs to run i mod n. Each run updates its own λ from its own episodes, and the networks are
updated on all of them. At the end the networks are frozen, and each λ is calibrated by new
episodes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.algorithms.learned import multipliers, networks
from rescrl_jax.algorithms.learned.ppo import PPO, Duals, Learner, State
from rescrl_jax.algorithms.learned.rollouts import Rollout, SimulatedMDP, World, world_of
from rescrl_jax.algorithms.learned.statistics import or_one
from rescrl_jax.algorithms.learned.training import Weighting
from rescrl_jax.aliases import PyTree, Scalar
from rescrl_jax.batching.sharing import in_common, of_all_runs, own_index, sharing_runs
from rescrl_jax.model.cost_choice import CostChoice, for_chosen, options_of
from rescrl_jax.model.environment import Environment
from rescrl_jax.model.playing import EpisodeTotals, play
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost

_FIRST_JITTER, _LAST_JITTER = 1.5, 0.2  # the standard deviation of the noise on log λ
_JITTERS = 251  # a prime, so that every run meets all of them
_FULL_STEP_EPISODES = 4  # with fewer in a rollout, a run's dual step is shorter in proportion
_ROUNDS = 24  # of calibration
_ROUND_EPISODES = 4  # for each run
_TABULAR_ROUND_EPISODES = 64
_WIDEST_ROUND = 256  # episodes side by side, unless one run needs more


class _Calibration(NamedTuple):
    duals: Duals
    last_move: Array  # of λ, times the signals' sizes
    reversals: Array  # how often a move has gone against the one before
    variance: Array  # (constraint,) of an episode's total, over the signal's size squared
    steps: Array  # of the environment, for all runs


@dataclass(frozen=True)
class SharedStep:
    """One step of one of the runs."""

    method: PPO  # the same in every run, as are the next two
    multiplier_step: Scalar
    world: World
    cost: ScaledCost | CostChoice[ScaledCost]
    bounds: Array

    @classmethod
    def of(
        cls,
        method: PPO,
        multiplier_step: Scalar,
        problem: Problem | Environment,
        cost: ScaledCost | CostChoice[ScaledCost],
    ) -> "SharedStep":
        method, multiplier_step = in_common((method, multiplier_step))
        return cls(
            method, multiplier_step, world_of(in_common(problem)), cost, problem.constraints.bounds
        )

    def __call__(self, state: State) -> State:
        learner, duals = in_common(state.learner), state.duals
        if self.method._updates:
            learner, duals = self._trained(learner, duals)
        is_last = learner.updates >= self.method._updates
        learner, duals = lax.cond(is_last, self._calibrated, lambda *same: same, learner, duals)
        weights = multipliers.signal_weights(duals.multiplier, learner.parameters["scales"])
        policy = self.method._probabilities(self.world, learner.parameters | {"weights": weights})
        return State(learner, duals, policy, weights)

    def _trained(self, learner: Learner, duals: Duals) -> tuple[Learner, Duals]:
        every_multiplier, scales = of_all_runs(duals.multiplier), learner.parameters["scales"]
        shape = _JITTERS, len(duals.multiplier)
        left = jnp.where(learner.is_warm, 0, 1 - self.method._progress(learner))
        spread = _LAST_JITTER + (_FIRST_JITTER - _LAST_JITTER) * left**2
        jitters = jnp.exp(spread * jnp.asarray(np.random.default_rng(0).normal(size=shape), float))

        def weights(number: Array) -> Array:
            """λ is perturbed in each episode, so that the network learns its neighbours too."""
            multiplier = every_multiplier[number % sharing_runs()] * jitters[number % _JITTERS]
            return multipliers.signal_weights(multiplier, scales)

        learner, rollout = self.method._collect(self.world, learner, weights)
        largest_bounds = abs(of_all_runs(self.bounds)).max(axis=0)
        sizes = multipliers.signal_sizes(learner.statistics, largest_bounds)
        sizes = jnp.where(learner.is_warm, scales, sizes)  # which keeps the inputs' meaning
        learner = self.method._improve(self.world, learner, rollout, Weighting(weights, sizes))
        learner = learner._replace(parameters=learner.parameters | {"scales": sizes})

        count, slack = self._own_slack(rollout)
        rate = self.multiplier_step * jnp.minimum(count / _FULL_STEP_EPISODES, 1)
        return learner, self._dual_step(duals, slack, rate, sizes, margin=0 * slack)

    def _own_slack(self, rollout: Rollout) -> tuple[Array, Array]:
        """How many of this run's episodes ended, and their mean slack."""
        runs = jnp.where(rollout.is_whole, rollout.numbers % sharing_runs(), -1).ravel()

        def own_sum(values: Array) -> Array:
            rows = values.reshape(len(runs), *values.shape[2:]).astype(float)
            return jax.ops.segment_sum(rows, runs, sharing_runs())[own_index()]

        count = own_sum(rollout.is_whole)
        totals, length = own_sum(rollout.totals), own_sum(rollout.whole_lengths)
        return count, self._slack(EpisodeTotals(totals / or_one(count), length / or_one(count)))

    def _slack(self, outcomes: EpisodeTotals) -> Array:
        """On a tabular MDP the mean length is known, so the noise of the lengths is taken out."""
        if not isinstance(self.world, SimulatedMDP):
            return outcomes.totals[1:] - self.bounds
        totals = self.world.steadied(
            outcomes.totals[1:], outcomes.lengths, self.bounds / self.world.constraints.steps
        )
        return totals - self.bounds

    def _dual_step(
        self, duals: Duals, slack: Array, rate: Array, sizes: Array, margin: Array
    ) -> Duals:
        step_size = rate * multipliers.unit_step(duals.multiplier, sizes)

        def step(cost: ScaledCost) -> tuple[Array, Array]:
            aimed = slack - jnp.where(np.array(cost.hard, bool), margin, 0)
            return multipliers.dual_step(cost, duals.multiplier, aimed, step_size)

        multiplier, relaxation = for_chosen(step, self.cost)
        return Duals(multiplier, jnp.where(rate > 0, relaxation, duals.relaxation), multiplier)

    def _calibrated(self, learner: Learner, duals: Duals) -> tuple[Learner, Duals]:
        """Kesten's rule: the dual step shrinks only when λ turns back."""
        sizes, episodes = learner.parameters["scales"], self._episodes_in_a_round()

        def one_round(number: Array, now: _Calibration) -> _Calibration:
            weights = multipliers.signal_weights(now.duals.multiplier, sizes)
            key = jax.random.fold_in(learner.key, number.astype(jnp.int32))
            played = self._played(learner, of_all_runs(weights), key, episodes)
            slack = jax.vmap(self._slack)(jax.tree.map(lambda rows: rows[own_index()], played))
            newest = (slack / sizes[None, 1:]).var(axis=0, ddof=1)
            variance = now.variance + (newest - now.variance) / jnp.minimum(number + 1.0, 8)
            margin = multipliers.safety_margin(
                sizes[1:] * jnp.sqrt(variance), _ROUNDS * episodes / 2, self.bounds
            )
            rate = jnp.where(self.multiplier_step > 0, 1 / (1 + now.reversals), 0)
            duals = self._dual_step(now.duals, slack.mean(axis=0), rate, sizes, margin)
            move = (duals.multiplier - now.duals.multiplier) * sizes[1:] / sizes[0]
            reversals = now.reversals + (move @ now.last_move < 0).astype(float)
            return _Calibration(duals, move, reversals, variance, now.steps + played.lengths.sum())

        zeros = jnp.zeros_like(duals.multiplier)
        reversals = jnp.asarray(3 if self.method._updates else 0, float)
        first = _Calibration(duals, zeros, reversals, zeros, learner.environment_steps)
        last = lax.fori_loop(0, _ROUNDS, lambda n, now: one_round(n.astype(float), now), first)
        return learner._replace(environment_steps=last.steps), last.duals

    def _episodes_in_a_round(self) -> int:
        """A hard constraint needs about as many as its evaluation will play."""
        if isinstance(self.world, SimulatedMDP):
            return _TABULAR_ROUND_EPISODES
        is_hard = any(any(cost.hard) for cost in options_of(self.cost))
        return max(_ROUND_EPISODES, is_hard * self.world.evaluation_episodes // 12)

    def _played(self, learner: Learner, weights: Array, key: Array, episodes: int) -> EpisodeTotals:
        """By (run, episode). The runs are taken in groups, to bound the episodes side by side."""
        runs, model = len(weights), self.method._model(self.world)
        groups = -(-runs // max(1, _WIDEST_ROUND // episodes))
        size = -(-runs // groups)

        def act(key: Array, observation: PyTree, step: Array, weights: Array) -> Array:
            vector = networks.as_vector(networks.encoded(observation, self.world.categories))
            return model.choose(learner.parameters, key, vector, step, weights)[1]

        def of_group(weights: Array) -> EpisodeTotals:
            by_episode = jnp.repeat(weights, episodes, axis=0)

            def act_all(keys: Array, observations: PyTree, steps: Array) -> Array:
                return jax.vmap(act)(keys, observations, steps, by_episode)

            width = size * episodes
            return play(self.world, act_all, key, width, refills=False, kept=width).outcomes

        padded = weights[np.minimum(np.arange(groups * size), runs - 1)]
        outcomes = lax.map(of_group, padded.reshape(groups, size, -1))
        return jax.tree.map(
            lambda rows: rows.reshape(groups * size, episodes, *rows.shape[2:])[:runs], outcomes
        )
