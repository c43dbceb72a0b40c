"""ResOPG-PD, Algorithm 2 of Ding, Huan and Ribeiro (2024).

Optimistic gradient ascent in the policy π and the relaxation ξ, and descent in the multiplier λ, on

    L(π, ξ; λ) = Vr(π) + λ·Vg(π) − h(ξ) − λ·ξ

With z = (π, ξ, λ), and Q the action value of r + λ·u under π:

    G(z)       = (Q,  −∇h(ξ) − λ,  Vg − ξ)
    move(z, G) = (proj_simplex(π + η·G₁) in each state,  proj_Ξ(ξ + η·G₂),  proj_Λ(λ − η·G₃))

Each step makes two updates from the reported iterate ẑ: along the previous gradient to predict z,
and then along the gradient at z. So it evaluates only one policy.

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
    policy: Array  # ẑ, which is reported
    relaxation: Array
    multiplier: Array
    played: Point  # z, which is evaluated and averaged
    gradient: Point  # G(z)
    warm_start: Array | None  # z's state values, if the linear solver iterates from a guess
    steps: Array | None  # taken so far, if a schedule needs them


@pytree
@dataclass(frozen=True)
class ResOPGPD(PrimalDual):
    """The resilient optimistic policy gradient primal-dual method (Algorithm 2 of the paper).

    With z = (π, ξ, λ) the policy, the relaxation and the Lagrange multiplier, each step is

        z ← move(ẑ, G_old);   G_old ← G(z);   ẑ ← move(ẑ, G_old)

        G(z)       = (Q,  −∇h(ξ) − λ,  Vg − ξ)
        move(z, G) = (proj_simplex(π + η·G₁) in each state,  proj_Ξ(ξ + η·G₂),  proj_Λ(λ − η·G₃))

    Q is π's action value for r + λ·u, where u are the constraint utilities. Vg is the constraint
    slack, h the relaxation cost, Ξ a box around 0, and Λ = [0, max_multiplier]. For a small enough
    η, the last iterate ẑ converges (Theorem 4).

    Args:
        step_size: η.
        steps: the number of iterations T.
        policy_step_size: overrides η for π. `relaxation_step_size` and `multiplier_step_size` do
            so for ξ and λ, and may have a value for each constraint, in order or by name.
        schedule: a `Schedule` or an optax schedule. Its value at step t multiplies every step size.
        max_multiplier: an upper bound on λ.
        tolerance: of the convergence test. The default is 1e-6 in float64 and 1e-4 in float32.
        window: the minimum and maximum of ξ are recorded over this many final steps.
        proximal: update ξ by a proximal step, which is stable for any cost weight α. By default
            the paper's gradient step is used wherever η·α is small enough for it to be stable.
            With `LinearCost` the step is always proximal.
    """

    name = "ResOPG-PD"
    _unstable_from = 1 / 3

    def init(self, problem: Problem, cost: Cost | ScaledCost, key: Array | None) -> _State:
        problem, cost = fitted(problem, cost)
        return self.start_from(problem, cost, key, self._first_point(problem, key))

    def start_from(
        self, problem: Problem, cost: ScaledCost, key: Array | None, point: Point
    ) -> _State:
        played = Point(point.policy, point.relaxation, point.multiplier)
        gradient, warm_start = self._gradient(problem, cost, played, warm_start=None)
        return _State(*played, played, gradient, warm_start, self._first_step_count())

    def step(self, problem: Problem, cost: Cost | ScaledCost, state: _State) -> _State:
        problem, cost = fitted(problem, cost)
        reported = Point(state.policy, state.relaxation, state.multiplier)
        steps = state.steps

        # z ← move(ẑ, G_old)
        played = self._move(problem, cost, reported, state.gradient, at=state.played, steps=steps)
        # G_old ← G(z)
        gradient, warm_start = self._gradient(problem, cost, played, state.warm_start)
        # ẑ ← move(ẑ, G_old)
        reported = self._move(problem, cost, reported, gradient, at=played, steps=steps)
        return _State(*reported, played, gradient, warm_start, incremented(steps))

    def _gradient(
        self, problem: Problem, cost: ScaledCost, point: Point, warm_start: Array | None
    ) -> tuple[Point, Array | None]:
        """G(z), and the warm start for the next evaluation."""
        values = evaluate_rows(problem, point.policy, warm_start)
        cost_gradient = self._explicit_cost_gradient(cost, point.relaxation)
        gradient = Point(
            policy=values.lagrangian_action_values(point.multiplier),
            relaxation=-cost_gradient - point.multiplier,
            multiplier=values.slack - point.relaxation,
        )
        return gradient, next_warm_start(problem, values)

    def _move(
        self,
        problem: Problem,
        cost: ScaledCost,
        point: Point,
        gradient: Point,
        *,
        at: Point,
        steps: Array | None,
    ) -> Point:
        """A projected step from `point` along G(`at`): up in π and ξ, and down in λ."""
        eta = self._step_sizes(problem, steps)
        stepped = point.relaxation + eta.relaxation * gradient.relaxation
        stepped = self._stabilised(cost, stepped, at=at.relaxation, step_size=eta.relaxation)
        policy = ascend(point.policy, eta.policy, gradient.policy, problem.action_mask)
        relaxation = cost.project(stepped)
        multiplier = point.multiplier - eta.multiplier * gradient.multiplier
        multiplier = jnp.clip(multiplier, 0, self.max_multiplier)
        return Point(policy, relaxation, multiplier)
