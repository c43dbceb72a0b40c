"""Resilient PPO: PPO on the Lagrangian Vr + λ·Vg − h(ξ) − λ·ξ."""

import dataclasses
from dataclasses import KW_ONLY, dataclass, field
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.algorithms.learned.multipliers import (
    dual_step,
    safety_margin,
    signal_sizes,
    unit_step,
)
from rescrl_jax.algorithms.learned.policy import Parameters
from rescrl_jax.algorithms.learned.ppo import PPO, Duals, Learner, State
from rescrl_jax.algorithms.learned.rollouts import World, world_of
from rescrl_jax.algorithms.learned.selection import Selection, Stages
from rescrl_jax.algorithms.learned.shared_network import SharedStep
from rescrl_jax.algorithms.learned.statistics import Statistics, or_one
from rescrl_jax.algorithms.settings import fitted
from rescrl_jax.aliases import Scalar
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.batching.sharing import in_common, sharing_runs
from rescrl_jax.core.protocol import STATIC
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.environment import Environment
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost

_MOST_NOISE = 0.25  # the fraction of λ's scale by which noise may move the proportional term
# Over this fraction of the budget, the constraints' weight in the Lagrangian is capped. The cap
# grows geometrically between these multiples of the reward's weight.
_WARM_UP, _FIRST_CAP, _LAST_CAP = 0.1, 0.05, 10
_SETTLING = 0.15  # the last fraction of the budget, whose episodes set where the policy ends up


@pytree
@dataclass(frozen=True)
class ResPPO(PPO):
    """PPO (Schulman et al., 2017) on the resilient Lagrangian.

    It runs on an `Environment`, or on a `CMDP` with a discount or a horizon. One step is one update
    on `environments` × `rollout` new transitions. The critic has a head for each signal, and the
    policy maximises the clipped objective for the advantage A_r + λ·A_u. With ξ eliminated, λ takes
    a proximal step on the dual, which is stable at any α. For the quadratic cost that is

        λ ← (λ − η·Vg)₊ / (1 + η/(2α))

    The step size η is measured in the signals' own scales, so no setting has units. It aims inside
    a hard threshold, and falls back on its best earlier policy if training ends badly.
    docs/environments.md has every equation.

    Args:
        environment_steps: the training budget, which is rounded up to whole updates.
        environments: episodes played in parallel.
        rollout: steps of each between updates. An episode may be far longer, or shorter.
        epochs: passes over each rollout.
        minibatches: in a pass. Each is a block of the environments, so this must divide them.
        learning_rate: Adam's, which decays linearly to 0. The default is 0.01, times √(150/N) if
            there are N > 150 updates.
        target_kl: the actor's learning rate is lowered while an update's KL divergence exceeds it.
            It decays linearly to 0.
        clip: PPO's ε.
        gae_lambda: the λ of generalised advantage estimation (GAE).
        gae_discount: the discount in GAE, which lowers its variance. Values are not discounted.
        entropy: the weight of the entropy bonus, which decays linearly to 0. The default is 0.04
            for discrete actions and 0.003 for continuous ones.
        width: of the default network's two hidden layers.
        network: your own, as `outputs -> module`, for the actor and the critic. The module has
            `init(key, inputs)` and `apply(parameters, inputs)`, as Flax's do. Its input is one
            vector of features, or else the observation in its own shape, as a CNN needs.
        multiplier_step: the dual step size, relative to the scales of the reward and the cost.
            With 0, λ stays as it is and the last policy is returned.
        proportional: the policy is updated for the λ of a step so many times longer, which damps
            oscillation. The gain is lowered for a noisy signal.
        share_network: in a sweep, runs that differ only in the cost, thresholds or scales share
            one budget and one network, which takes λ as an input.
    """

    _: KW_ONLY
    multiplier_step: Scalar = 0.1
    proportional: Scalar = 50.0
    share_network: bool = field(default=False, metadata=STATIC)

    name = "ResPPO"
    hooks = dataclasses.replace(
        PPO.hooks, reconciles_multiplier=lambda method: method.multiplier_step > 0
    )

    @property
    def steps(self) -> int:
        """Calibration is a part of the last step, so a shared network takes one with no budget."""
        return max(self._updates, int(self.share_network))

    def step(self, problem: Problem | Environment, cost: Cost | ScaledCost, state: State) -> State:
        problem, cost = fitted(problem, cost)
        if self.share_network:
            return SharedStep.of(self, self.multiplier_step, problem, cost)(state)
        world = world_of(problem)
        state = self._updated(problem, cost, state)
        state = Selection(self, world, cost, self.multiplier_step > 0).after_update(state)
        return state._replace(policy=self._probabilities(world, state.parameters))

    def _first_state(
        self,
        problem: Problem | Environment,
        key: Array | None,
        parameters: Parameters | None,
        duals: Duals,
    ) -> State:
        if not self.share_network:
            state = super()._first_state(problem, key, parameters, duals)
            return state._replace(stages=Stages.first(state))
        world = world_of(in_common(problem))
        learner = self._first_learner(world, in_common(key), in_common(parameters), sharing_runs())
        parameters = parameters or learner.parameters
        return State(learner, duals, self._probabilities(world, parameters), parameters["weights"])

    def _next_duals(
        self, problem: Problem | Environment, cost: ScaledCost, duals: Duals, learner: Learner
    ) -> Duals:
        statistics, bounds = learner.statistics, problem.constraints.bounds
        margin = jnp.where(
            np.array(cost.hard, bool), self._margin(world_of(problem), statistics), 0
        )
        slack = statistics.totals[1:] - bounds - margin
        sizes = signal_sizes(statistics, bounds)
        step_size = unit_step(duals.multiplier, sizes, learner.optimisation.spreads)
        step_size *= self.multiplier_step
        multiplier, relaxation = dual_step(cost, duals.multiplier, slack, step_size * self._slowing)

        noise = self.proportional * self.multiplier_step * statistics.noise[1:] / sizes[1:]
        gain = self.proportional / jnp.maximum(1, noise / _MOST_NOISE)
        ahead, _ = dual_step(cost, duals.multiplier, slack, gain * step_size)
        return Duals(
            multiplier=self._warming_up(multiplier, sizes, learner),
            relaxation=relaxation,
            applied=self._warming_up(ahead, sizes, learner),
        )

    def _margin(self, world: World, statistics: Statistics) -> Array:
        """It covers the sampling error of training, or of a round of evaluation if that is more."""
        steps = _SETTLING * int(self.environment_steps)
        if isinstance(world, Environment):
            steps = min(steps, world.evaluation_episodes * world.horizon)
        bounds = world.constraints.bounds
        episodes = steps / statistics.length(world)
        margin = safety_margin(statistics.episode_spread[1:], episodes, bounds)
        # A threshold may be near the best total that there is, as one of 0 is for a cost.
        room = statistics.best[1:] - bounds
        return jnp.where(room >= 0, jnp.minimum(margin, room / 2), margin)

    def _warming_up(self, multiplier: Array, sizes: Array, learner: Learner) -> Array:
        """If λ rose before the policy had learnt the task, it would learn only to do nothing."""
        fraction = self._progress(learner) / _WARM_UP
        cap = sizes[0] * _FIRST_CAP * (_LAST_CAP / _FIRST_CAP) ** jnp.minimum(fraction, 1)
        capped = multiplier * jnp.minimum(1, cap / or_one(multiplier @ sizes[1:]))
        return jnp.where(learner.is_warm | (fraction >= 1), multiplier, capped)

    def _checked(self) -> Self:
        if not isinstance(self.share_network, bool):
            raise ValueError(f"share_network is {self.share_network!r}, but must be True or False")
        return super()._checked()
