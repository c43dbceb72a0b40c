"""PPO-Lagrangian and PPO with a PID controller. They differ from `ResPPO` in the update of λ.

Their λ and their gains are in the units of the reward and the costs, as published. The default
gains are OmniSafe's, converted from its updates of 20,000 steps to ours of 2,048. Neither aims
inside a threshold, and each returns its last policy.
"""

from dataclasses import KW_ONLY, dataclass

import jax.numpy as jnp
from jax import Array

from rescrl_jax.algorithms.learned.multipliers import dual_step
from rescrl_jax.algorithms.learned.ppo import PPO, Duals, Learner
from rescrl_jax.aliases import Scalar
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.model.environment import Environment
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost

_ADAM_DECAYS = 0.9, 0.999
_SMOOTHING = 0.1  # the weight of the newest rollout, so that a cost is a mean of about 20,000 steps


@pytree
@dataclass(frozen=True)
class PPOLagrangian(PPO):
    """Ray, Achiam and Amodei (2019): Adam ascends λ on the violation e = ξ − Vg.

        λ ← (λ + η·m̂/(√v̂ + ε))₊

    Here m̂ and v̂ are Adam's moments of e, and η is `multiplier_step`. The other settings are those
    of `ResPPO`. Under a cost of relaxation the step is proximal, and otherwise ξ is 0.
    """

    _: KW_ONLY
    multiplier_step: Scalar = 0.0035

    name = "PPO-Lagrangian"

    def _first_duals(self, multiplier: Array, relaxation: Array) -> Duals:
        zeros = jnp.zeros_like(multiplier)
        return Duals(multiplier, relaxation, multiplier, memory=(zeros, zeros))

    def _next_duals(
        self, problem: Problem | Environment, cost: ScaledCost, duals: Duals, learner: Learner
    ) -> Duals:
        slack = learner.statistics.totals[1:] - problem.constraints.bounds
        samples = slack, (duals.relaxation - slack) ** 2
        mean, square = (
            old + (1 - decay) / (1 - decay ** (learner.updates + 1)) * (new - old)
            for old, new, decay in zip(duals.memory, samples, _ADAM_DECAYS, strict=True)
        )
        step_size = self.multiplier_step / (jnp.sqrt(square) + 1e-8)
        multiplier, relaxation = dual_step(cost, duals.multiplier, mean, step_size)
        return Duals(multiplier, relaxation, multiplier, memory=(mean, square))


@pytree
@dataclass(frozen=True)
class PPOPID(PPO):
    """Stooke, Achiam and Abbeel (2020): a PID controller sets λ from the violation e = ξ − Vg.

        I ← (I + K_i·e)₊        λ = (K_p·ē + I + K_d·(ē − ē_old)₊)₊

    Here ē is a running mean of e, and `multiplier_step`, `proportional` and `derivative` are K_i,
    K_p and K_d. The other settings are those of `ResPPO`. Under a cost of relaxation the steps are
    proximal, and otherwise ξ is 0.
    """

    _: KW_ONLY
    multiplier_step: Scalar = 0.001
    proportional: Scalar = 0.1
    derivative: Scalar = 0.1

    name = "PPO-PID"

    def _first_duals(self, multiplier: Array, relaxation: Array) -> Duals:
        return Duals(multiplier, relaxation, multiplier, (multiplier, jnp.zeros_like(multiplier)))

    def _next_duals(
        self, problem: Problem | Environment, cost: ScaledCost, duals: Duals, learner: Learner
    ) -> Duals:
        integral, old_slack = duals.memory
        slack = learner.statistics.totals[1:] - problem.constraints.bounds
        old_slack = jnp.where(learner.updates > 0, old_slack, slack)
        smoothed = old_slack + _SMOOTHING * (slack - old_slack)
        ones = jnp.ones_like(slack)
        integral, relaxation = dual_step(cost, integral, slack, self.multiplier_step * ones)
        damped = integral + self.derivative * jnp.maximum(old_slack - smoothed, 0)
        multiplier, _ = dual_step(cost, damped, smoothed, self.proportional * ones)
        return Duals(multiplier, relaxation, multiplier, memory=(integral, smoothed))
