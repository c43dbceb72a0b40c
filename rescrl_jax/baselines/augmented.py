"""The augmented Lagrangian method (Bertsekas 1982), with one policy step per multiplier step."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

import rescrl_jax as rc
from rescrl_jax.baselines.shared import Lagrangian, State


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class AugmentedLagrangian(Lagrangian):
    """The augmented Lagrangian method, with one projected policy gradient step per update of λ.

        μ = (λ + ρe)₊
        π ← proj_simplex(π + ηQ) in each state
        ξ ← prox_ηh(ξ − ημ)
        λ ← (λ + ηe)₊

    Q is π's action value for r + μ·u, e = ξ − Vg is the violation of the relaxed constraints, and
    h is the cost of the relaxation ξ. `step_size` is η and `penalty` is ρ.
    """

    penalty: float | Array = 0.3

    name = "Augmented Lagrangian"

    def _update(self, problem: rc.CMDP, cost: rc.ScaledCost, state: State) -> State:
        values = rc.evaluate_policy(problem, state.policy)
        miss = state.relaxation - values.slack
        augmented = jnp.maximum(state.multiplier + self.penalty * miss, 0)
        q = values.lagrangian_action_values(augmented)
        policy = rc.project_simplex(state.policy + self.step_size * q, problem.action_mask)
        relaxation = self._relaxation_step(cost, state.relaxation, augmented)
        multiplier = self._dual_step(state.multiplier, miss)
        return State(policy, relaxation, multiplier, memory=None)
