"""CRPO, of Xu, Liang and Lan (2021)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import rescrl_jax as rc
from rescrl_jax.baselines.shared import Baseline, State, logits_of, softmax


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class CRPO(Baseline):
    """A natural gradient step on the most missed constraint, or on r if none misses by `margin`.

    It has no λ and no ξ. Its `multiplier` is that of `Exact`, which it never reads, so that its gap
    is its true distance from the optimum.
    """

    margin: Any = 0.01

    name = "CRPO"

    def start_from(self, problem: rc.CMDP, cost: Any, key: Array | None, point: Any) -> State:
        optimal = rc.Exact().init(problem, cost, None).multiplier
        return State(point.policy, 0 * point.relaxation, optimal, logits_of(point.policy))

    def step(self, problem: rc.CMDP, cost: Any, state: State) -> State:
        values = rc.evaluate_policy(problem, state.policy)
        # The reward stands first, as a constraint that is missed by the margin.
        chosen = jnp.argmax(jnp.append(self.margin, -values.slack))
        q = lax.select_n(chosen.astype(jnp.int32), *jnp.unstack(values.action_values, axis=-1))
        policy, logits = softmax(problem, state.memory + self.step_size * q)
        return state._replace(policy=policy, memory=logits)
