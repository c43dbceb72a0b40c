"""NPG-PD, of Ding, Zhang, Başar and Jovanović (2020)."""

from dataclasses import dataclass

import jax
from jax import Array

import rescrl_jax as rc
from rescrl_jax.baselines.shared import Lagrangian, PointLike, State, logits_of, softmax


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class NPGPD(Lagrangian):
    """The natural policy gradient primal-dual method. All three updates use the old (π, ξ, λ):

        π ∝ π·exp(ηQ)
        ξ ← prox_ηh(ξ − ηλ)
        λ ← (λ + ηe)₊

    Q is π's action value for r + λ·u, e = ξ − Vg is the violation of the relaxed constraints, and
    h is the cost of the relaxation ξ. `step_size` is η, and absorbs the factor 1/(1−γ) that their
    paper puts on the policy step.
    """

    name = "NPG-PD"

    def _memory(self, problem: rc.CMDP, point: PointLike) -> Array:
        return logits_of(point.policy)

    def _update(self, problem: rc.CMDP, cost: rc.ScaledCost, state: State) -> State:
        values = rc.evaluate_policy(problem, state.policy)
        q = values.lagrangian_action_values(state.multiplier)
        policy, logits = softmax(problem, state.memory + self.step_size * q)
        multiplier = self._dual_step(state.multiplier, state.relaxation - values.slack)
        relaxation = self._relaxation_step(cost, state.relaxation, state.multiplier)
        return State(policy, relaxation, multiplier, logits)
