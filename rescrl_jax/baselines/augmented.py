"""The augmented Lagrangian method (Bertsekas 1982), with one step of π for each of λ."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import rescrl_jax as rc
from rescrl_jax.baselines.shared import Lagrangian, State


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class AugmentedLagrangian(Lagrangian):
    """π and ξ step at the price (λ + ρe)₊, and λ ← (λ + ηe)₊. `penalty` is ρ."""

    penalty: Any = 0.3

    name = "Augmented Lagrangian"

    def _update(self, problem: rc.CMDP, cost: Any, state: State) -> State:
        values = rc.evaluate_policy(problem, state.policy)
        miss = state.relaxation - values.slack
        price = jnp.maximum(state.multiplier + self.penalty * miss, 0)
        q = values.lagrangian_action_values(price)
        policy = rc.project_simplex(state.policy + self.step_size * q, problem.action_mask)
        relaxation = self._relaxed(cost, state.relaxation, price)
        return State(policy, relaxation, self._raised(state.multiplier, miss), None)
