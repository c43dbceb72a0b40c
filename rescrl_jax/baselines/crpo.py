"""CRPO, of Xu, Liang and Lan (2021)."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import rescrl_jax as rc
from rescrl_jax.baselines.shared import (
    STATIC,
    Baseline,
    PointLike,
    State,
    logits_of,
    softmax,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class CRPO(Baseline):
    """Constraint-rectified policy optimisation: a natural policy gradient step, π ∝ π·exp(ηQ).

    Q is π's action value for the utility of the most violated constraint, or for the reward if no
    violation exceeds `margin`. `step_size` is η.

    The method has no Lagrange multiplier λ and no relaxation ξ. The reported `multiplier` is that
    of `Exact`. The update never reads it, but it makes the gap the true distance from the optimum.

    With `published`, as in their paper, the result averages the iterates that met the constraints
    within `margin`: it has their mean occupancy measure. Until one has, it is the last iterate.
    """

    margin: float | Array = 0.01
    published: bool = field(default=False, metadata=STATIC)

    name = "CRPO"

    def start_from(
        self, problem: rc.CMDP, cost: rc.ScaledCost, key: Array | None, point: PointLike
    ) -> State:
        optimal = rc.Exact().init(problem, cost, key=None).multiplier
        point = State(point.policy, 0 * point.relaxation, optimal, memory=None)
        return super().start_from(problem, cost, key, point)

    def _memory(self, problem: rc.CMDP, point: PointLike) -> Any:
        logits = logits_of(point.policy)
        return (logits, point.policy, jnp.zeros_like(logits)) if self.published else logits

    def _update(self, problem: rc.CMDP, cost: rc.ScaledCost, state: State) -> State:
        if self.published:
            logits, last_iterate, visits = state.memory
        else:
            logits = state.memory
            last_iterate = state.policy
        values = rc.evaluate_policy(problem, last_iterate)
        # The reward is at index 0, as if it were a constraint violated by exactly the margin.
        chosen = jnp.argmax(jnp.append(self.margin, -values.slack))
        q = lax.select_n(chosen.astype(jnp.int32), *jnp.unstack(values.action_values, axis=-1))
        policy, logits = softmax(problem, logits + self.step_size * q)
        if not self.published:
            return state._replace(policy=policy, memory=logits)
        is_feasible = chosen == 0
        occupancy = jnp.maximum(rc.occupancy_measure(problem, last_iterate), 0)
        visits += jnp.where(is_feasible, occupancy, 0)
        total = jnp.sum(visits, axis=1, keepdims=True)
        mean = jnp.where(total > 0, visits / total, policy)
        return state._replace(policy=mean, memory=(logits, policy, visits))
