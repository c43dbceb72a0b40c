"""PID-Lagrangian, of Stooke, Achiam and Abbeel (2020)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import rescrl_jax as rc
from rescrl_jax.baselines.shared import Lagrangian, State


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class PIDLagrangian(Lagrangian):
    """λ is set by a controller, and π takes a projected step at that price.

        I ← (I + ηe)₊        λ = (K_p·e + I + K_d·(e − e_old)₊)₊

    `proportional` is K_p and `derivative` is K_d. The first step has no derivative term.
    """

    proportional: Any = 0.3
    derivative: Any = 0.1

    name = "PID-Lagrangian"

    def start_from(self, problem: rc.CMDP, cost: Any, key: Array | None, point: Any) -> State:
        memory = point.multiplier, jnp.full_like(point.multiplier, jnp.inf)
        return State(point.policy, point.relaxation, point.multiplier, memory)

    def step(self, problem: rc.CMDP, cost: Any, state: State) -> State:
        values, (integral, old_miss) = rc.evaluate_policy(problem, state.policy), state.memory
        miss = state.relaxation - values.slack
        integral, growth = self._raised(integral, miss), jnp.maximum(miss - old_miss, 0)
        multiplier = jnp.maximum(self.proportional * miss + integral + self.derivative * growth, 0)
        q = values.lagrangian_action_values(multiplier)
        policy = rc.project_simplex(state.policy + self.step_size * q, problem.action_mask)
        relaxation = self._relaxed(cost, state.relaxation, multiplier)
        return State(policy, relaxation, multiplier, (integral, miss))
