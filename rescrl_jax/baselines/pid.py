"""PID-Lagrangian, of Stooke, Achiam and Abbeel (2020)."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

import rescrl_jax as rc
from rescrl_jax.baselines.shared import STATIC, Lagrangian, PointLike, State


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class PIDLagrangian(Lagrangian):
    """A PID controller sets λ, and the policy takes a projected gradient step at the new λ.

        I ← (I + ηe)₊
        λ ← (K_p·e + I + K_d·(e − e_old)₊)₊
        π ← proj_simplex(π + ηQ) in each state
        ξ ← prox_ηh(ξ − ηλ)

    Q is π's action value for r + λ·u, e = ξ − Vg is the violation of the relaxed constraints, and
    h is the cost of the relaxation ξ. `step_size` is η, `proportional` is K_p and `derivative` is
    K_d. The first step has no derivative term. With `published`, Q is divided by 1 + Σλ, as in
    their paper.
    """

    proportional: float | Array = 0.3
    derivative: float | Array = 0.1
    published: bool = field(default=False, metadata=STATIC)

    name = "PID-Lagrangian"

    def _memory(self, problem: rc.CMDP, point: PointLike) -> tuple[Array, Array]:
        """I and e_old, which is infinite so that the first derivative term is 0."""
        return point.multiplier, jnp.full_like(point.multiplier, jnp.inf)

    def _update(self, problem: rc.CMDP, cost: rc.ScaledCost, state: State) -> State:
        integral, old_miss = state.memory
        values = rc.evaluate_policy(problem, state.policy)
        miss = state.relaxation - values.slack
        integral = self._dual_step(integral, miss)
        growth = jnp.maximum(miss - old_miss, 0)
        multiplier = self._project_multiplier(
            self.proportional * miss + integral + self.derivative * growth
        )
        q = values.lagrangian_action_values(multiplier)
        q = q / (1 + jnp.sum(multiplier)) if self.published else q
        policy = rc.project_simplex(state.policy + self.step_size * q, problem.action_mask)
        relaxation = self._relaxation_step(cost, state.relaxation, multiplier)
        return State(policy, relaxation, multiplier, (integral, miss))
