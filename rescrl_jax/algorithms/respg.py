"""ResPG-PD, Algorithm 1 of Ding, Huan and Ribeiro (2024).

Projected gradient ascent in the policy π and the relaxation ξ, and descent in the multiplier λ, on

    L(π, ξ; λ) = Vr(π) + λ·Vg(π) − h(ξ) − λ·ξ

All three are updated from the old z = (π, ξ, λ). Q is the action value of r + λ·u under π.

    π ← proj_simplex(π + η·Q), in each state
    ξ ← proj_Ξ(ξ + η·(−∇h(ξ) − λ))
    λ ← proj_Λ(λ − η·(Vg − ξ))

Vg is each constraint's slack and u its utility. Ξ is a box around 0, and Λ is [0, max_multiplier].
Where η·α makes this step on ξ unstable, or h has a kink, a proximal step replaces it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rescrl_jax.algorithms.primal_dual import PrimalDual, incremented, next_warm_start
from rescrl_jax.algorithms.settings import fitted
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.core.solution import Point
from rescrl_jax.linalg.simplex import ascend
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost
from rescrl_jax.model.values import evaluate_rows


class _State(NamedTuple):
    policy: Array  # (state, action) π
    relaxation: Array  # (constraint,) ξ
    multiplier: Array  # (constraint,) λ
    warm_start: Array | None  # the last state values, if the linear solver iterates from a guess
    steps: Array | None  # taken so far, if a schedule needs them


@pytree
@dataclass(frozen=True)
class ResPGPD(PrimalDual):
    """The resilient policy gradient primal-dual method (Algorithm 1 of the paper).

    The policy π, the relaxation ξ and the Lagrange multiplier λ are updated simultaneously:

        π ← proj_simplex(π + η·Q) in each state
        ξ ← proj_Ξ(ξ − η·(∇h(ξ) + λ))
        λ ← proj_Λ(λ − η·(Vg − ξ))

    Q is π's action value for r + λ·u, where u are the constraint utilities. Vg is the constraint
    slack, h the relaxation cost, Ξ a box around 0, and Λ = [0, max_multiplier].

    With η = 1/√T the average iterate converges at the rate 1/√T (Theorem 3). The last iterate may
    oscillate around the optimum indefinitely. The arguments are those of `ResOPGPD`.
    """

    name = "ResPG-PD"
    _unstable_from = 1.0

    def init(self, problem: Problem, cost: Cost | ScaledCost, key: Array | None) -> _State:
        problem, cost = fitted(problem, cost)
        return self.start_from(problem, cost, key, self._first_point(problem, key))

    def start_from(
        self, problem: Problem, cost: ScaledCost, key: Array | None, point: Point
    ) -> _State:
        warm_start = None
        if problem.footprint.iterates:
            warm_start = jnp.zeros_like(problem.evaluator.signals[:, 0])
        steps = self._first_step_count()
        return _State(point.policy, point.relaxation, point.multiplier, warm_start, steps)

    def step(self, problem: Problem, cost: Cost | ScaledCost, state: _State) -> _State:
        problem, cost = fitted(problem, cost)

        # The gradient is (Q, −∇h(ξ) − λ, Vg − ξ)
        values = evaluate_rows(problem, state.policy, state.warm_start)
        cost_gradient = self._explicit_cost_gradient(cost, state.relaxation)
        gradient = Point(
            policy=values.lagrangian_action_values(state.multiplier),
            relaxation=-cost_gradient - state.multiplier,
            multiplier=values.slack - state.relaxation,
        )
        warm_start = next_warm_start(problem, values)

        # Step up in π and ξ, down in λ, and each projected back onto its set.
        eta = self._step_sizes(problem, state.steps)
        stepped = state.relaxation + eta.relaxation * gradient.relaxation
        stepped = self._stabilised(cost, stepped, at=state.relaxation, step_size=eta.relaxation)
        policy = ascend(state.policy, eta.policy, gradient.policy, problem.action_mask)
        relaxation = cost.project(stepped)
        multiplier = state.multiplier - eta.multiplier * gradient.multiplier
        multiplier = jnp.clip(multiplier, 0, self.max_multiplier)
        return _State(policy, relaxation, multiplier, warm_start, incremented(state.steps))
