"""RPG-PD, of Ding, Wei, Zhang and Ribeiro (2023)."""

from dataclasses import dataclass

import jax
from jax import Array

import rescrl_jax as rc
from rescrl_jax.baselines.shared import Lagrangian, PointLike, State, logits_of, softmax


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class RPGPD(Lagrangian):
    """The regularised policy gradient primal-dual method. All three updates use the old (π, ξ, λ):

        π ∝ π·exp(ηQ)
        ξ ← prox_ηh(ξ − ηλ)
        λ ← ((1 − ητ)λ + ηe)₊

    Q is π's action value for r + λ·u − τ·log π, e = ξ − Vg is the violation of the relaxed
    constraints, and h is the cost of the relaxation ξ. `step_size` is η and `regularisation` is τ.
    The last iterate converges, but the regularisation biases its limit away from the optimum.
    """

    regularisation: float | Array = 0.01

    name = "RPG-PD"

    def _memory(self, problem: rc.CMDP, point: PointLike) -> Array:
        return softmax(problem, logits_of(point.policy))[1]

    def _update(self, problem: rc.CMDP, cost: rc.ScaledCost, state: State) -> State:
        with_entropy = problem.replace(reward=problem.reward - self.regularisation * state.memory)
        values = rc.evaluate_policy(with_entropy, state.policy)
        q = values.lagrangian_action_values(state.multiplier)
        policy, logits = softmax(problem, state.memory + self.step_size * q)
        miss = state.relaxation - values.slack
        multiplier = self._dual_step(
            state.multiplier, miss - self.regularisation * state.multiplier
        )
        relaxation = self._relaxation_step(cost, state.relaxation, state.multiplier)
        return State(policy, relaxation, multiplier, logits)
