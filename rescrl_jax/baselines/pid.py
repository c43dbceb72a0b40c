"""PID-Lagrangian, of Stooke, Achiam and Abbeel (2020)."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

import rescrl_jax as rc
from rescrl_jax.baselines.shared import STATIC, Lagrangian, State


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class PIDLagrangian(Lagrangian):
    """λ is set by a controller, and π takes a projected step at that price.

        I ← (I + ηe)₊        λ = (K_p·e + I + K_d·(e − e_old)₊)₊

    `proportional` is K_p and `derivative` is K_d. The first step has no derivative term. With
    `published`, the policy's step is divided by 1 + Σλ, as in their paper.
    """

    proportional: Any = 0.3
    derivative: Any = 0.1
    published: bool = field(default=False, metadata=STATIC)

    name = "PID-Lagrangian"

    def _memory(self, problem: rc.CMDP, point: Any) -> Any:
        return point.multiplier, jnp.full_like(point.multiplier, jnp.inf)

    def _update(self, problem: rc.CMDP, cost: Any, state: State) -> State:
        values, (integral, old_miss) = rc.evaluate_policy(problem, state.policy), state.memory
        miss = state.relaxation - values.slack
        integral, growth = self._raised(integral, miss), jnp.maximum(miss - old_miss, 0)
        multiplier = self._held(self.proportional * miss + integral + self.derivative * growth)
        q = values.lagrangian_action_values(multiplier)
        q = q / (1 + jnp.sum(multiplier)) if self.published else q
        policy = rc.project_simplex(state.policy + self.step_size * q, problem.action_mask)
        relaxation = self._relaxed(cost, state.relaxation, multiplier)
        return State(policy, relaxation, multiplier, (integral, miss))
