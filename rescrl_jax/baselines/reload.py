"""ReLOAD, of Moskovitz and others (2023), in its tabular form."""

from dataclasses import dataclass
from typing import Any

import jax

import rescrl_jax as rc
from rescrl_jax.baselines.shared import Lagrangian, State, logits_of, softmax


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class ReLOAD(Lagrangian):
    """Optimistic steps: π ∝ π·exp(η(2Q − Q_old)), and λ ← (λ + η(2e − e_old))₊."""

    name = "ReLOAD"

    def _memory(self, problem: rc.CMDP, point: Any) -> Any:
        values = rc.evaluate_policy(problem, point.policy)
        old = values.lagrangian_action_values(point.multiplier), point.relaxation - values.slack
        return logits_of(point.policy), *old

    def _update(self, problem: rc.CMDP, cost: Any, state: State) -> State:
        values, (logits, old_q, old_miss) = rc.evaluate_policy(problem, state.policy), state.memory
        q, miss = values.lagrangian_action_values(state.multiplier), state.relaxation - values.slack
        policy, logits = softmax(problem, logits + self.step_size * (2 * q - old_q))
        multiplier = self._raised(state.multiplier, 2 * miss - old_miss)
        relaxation = self._relaxed(cost, state.relaxation, state.multiplier)
        return State(policy, relaxation, multiplier, (logits, q, miss))
