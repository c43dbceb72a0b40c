"""ReLOAD, of Moskovitz and others (2023), in its tabular form."""

from dataclasses import dataclass

import jax
from jax import Array

import rescrl_jax as rc
from rescrl_jax.baselines.shared import Lagrangian, PointLike, State, logits_of, softmax


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class ReLOAD(Lagrangian):
    """Optimistic mirror ascent–descent. All three updates use the old (π, ξ, λ):

        π ∝ π·exp(η(2Q − Q_old))
        ξ ← prox_ηh(ξ − ηλ)
        λ ← (λ + η(2e − e_old))₊

    Q is π's action value for r + λ·u, e = ξ − Vg is the violation of the relaxed constraints, and
    h is the cost of the relaxation ξ. Q_old and e_old are from the last step. `step_size` is η.
    """

    name = "ReLOAD"

    def _memory(self, problem: rc.CMDP, point: PointLike) -> tuple[Array, Array, Array]:
        values = rc.evaluate_policy(problem, point.policy)
        q = values.lagrangian_action_values(point.multiplier)
        miss = point.relaxation - values.slack
        return logits_of(point.policy), q, miss

    def _update(self, problem: rc.CMDP, cost: rc.ScaledCost, state: State) -> State:
        logits, old_q, old_miss = state.memory
        values = rc.evaluate_policy(problem, state.policy)
        q = values.lagrangian_action_values(state.multiplier)
        miss = state.relaxation - values.slack
        policy, logits = softmax(problem, logits + self.step_size * (2 * q - old_q))
        multiplier = self._dual_step(state.multiplier, 2 * miss - old_miss)
        relaxation = self._relaxation_step(cost, state.relaxation, state.multiplier)
        return State(policy, relaxation, multiplier, (logits, q, miss))
