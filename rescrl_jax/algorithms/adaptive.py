"""AdaptivePD: a primal-dual method that chooses its own step sizes. It has no convergence proof.

Each step evaluates π once: the advantages Aᵣ and Aᵤ of the reward and the constraints, the state
occupancy d, and the slack Vg. It then takes a proximal-point step on the Lagrangian, linearised
in the policy, with ξ eliminated:

    π(λ') = proj_simplex(π + η·(Aᵣ + λ'·Aᵤ))   in each state
    g(λ') = Vg + Σ d·π(λ')·Aᵤ                  the predicted slack
    λ'    = prox(λ, g(λ'), 1/D)                `ScaledCost.multiplier_step`

λ' is found by semismooth Newton steps. The Jacobian of g is η·K, where K = Σ d·AᵤAᵤᵀ over the
actions in use, centred in each state. The new point is π(λ'), λ' and the optimal ξ for g(λ').

The step sizes come from two running maxima, so no constant has units:

    s = Σ d·maxₐ(|Aᵣ| + λ·|Aᵤ|) / Σ d       η   = 4·t / s
    k = Σ d·Σₐ Aᵤ² + Vg² / Σ d              1/D = 12.5·t·s / k    for each constraint

The factor t acts as a trust region. The next evaluation shows which λ' the true slack would have
given. t grows while that error is small relative to the step, as in the relative error criterion
of Solodov and Svaiter (1999), and shrinks otherwise.
"""

import functools
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.algorithms.primal_dual import next_warm_start
from rescrl_jax.algorithms.settings import first_policy, fitted, with_checked_numbers
from rescrl_jax.aliases import Scalar
from rescrl_jax.batching.hints import computed_once
from rescrl_jax.batching.lanes import total
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.core.protocol import DEFAULT_WINDOW, STATIC, Algorithm, Hooks
from rescrl_jax.core.solution import Point
from rescrl_jax.linalg.simplex import ascend
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.policies import with_reward
from rescrl_jax.model.precision import epsilon
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost
from rescrl_jax.model.values import evaluate_rows, visits_of

_POLICY_STEP, _MULTIPLIER_STEP = 4.0, 12.5
_MEMORY = 0.9  # decay of the running maxima per step
_NEWTON_STEPS = 2
_FEW_CONSTRAINTS = 4  # up to this many, sums compute K faster than a matrix product
_RELATIVE_ERROR = 0.3  # the error at which t is unchanged
_TRUST_CHANGE = 0.25, 2.0  # the range of the factor on t in one step
_TRUST = 0.25, 1e3  # the range of t


class _State(NamedTuple):
    policy: Array
    relaxation: Array
    multiplier: Array
    spread: Array  # s
    sensitivity: Array  # (constraint,) k
    trust: Array  # t
    # Of the last step:
    last_multiplier: Array
    damping: Array  # (constraint,) D
    squared_length: Array  # in the norm of D and d/η, or 0 before the first
    warm_start: Array | None  # the state values, if the linear solver iterates from a guess


class _Linearised(NamedTuple):
    """The Lagrangian around one policy."""

    policy: Array
    mask: Array | None
    advantages: Array  # (state, action, 1 + constraint), 0 for an unavailable action
    visits: Array  # (state,) d
    slack: Array

    def response(self, multiplier: Array, step_size: Array) -> tuple[Array, Array]:
        """π(λ') and g(λ')."""
        mixed = _sum(self.advantages * with_reward(multiplier)[None, None], axis=2)
        policy = ascend(self.policy, step_size, mixed, self.mask)
        gains = _sum(policy[:, :, None] * self.advantages[:, :, 1:], axis=1)
        return policy, self.slack + jnp.sum(self.visits[:, None] * gains, axis=0)

    def coupling(self, response: Array) -> Array:
        """K, over the actions that this policy or the response uses."""
        used = ((self.policy > 0) | (response > 0)).astype(float)[:, :, None]
        gains = self.advantages[:, :, 1:]
        mean = _sum(used * gains, axis=1) / _sum(used, axis=1)
        centred = used * (gains - mean[:, None])
        if gains.shape[2] <= _FEW_CONSTRAINTS:
            by_state = _sum(centred[:, :, :, None] * centred[:, :, None], axis=1)
            return jnp.sum(self.visits[:, None, None] * by_state, axis=0)
        return jnp.einsum("sai,saj->ij", self.visits[:, None, None] * centred, centred)


@pytree
@dataclass(frozen=True)
class AdaptivePD(Algorithm):
    """A primal-dual method with no step size to tune, whose iterates do not depend on units.

    Each step is a proximal-point step on the Lagrangian, linearised at the current policy π:

        π' = proj_simplex(π + η·(Aᵣ + λ'·Aᵤ)) in each state
        g' = Vg + Σ d·π'·Aᵤ
        λ' = (λ − σ·(g' − ξ'))₊,  where ξ' minimises h(ξ) + λ'·ξ

    Aᵣ and Aᵤ are π's advantages for the reward and the constraint utilities, d is its state
    occupancy measure, Vg its constraint slack, and h the relaxation cost. Two semismooth Newton
    steps solve approximately for λ', and the reported ξ is the optimal relaxation for the predicted
    slack g'. The step sizes η and σ adapt to the scale of the advantages and to the error in g'.

    The method is not from the paper and has no convergence proof, so check the solution's status.

    Args:
        steps: the number of iterations T. Most problems need under 100, so consider `stop_early`.
        tolerance: of the convergence test. The default is 1e-6 in float64 and 1e-4 in float32.
        window: the minimum and maximum of ξ are recorded over this many final steps.
    """

    steps: int = field(default=1000, metadata=STATIC)
    _: KW_ONLY
    tolerance: Scalar | None = None
    window: int = field(default=DEFAULT_WINDOW, metadata=STATIC)

    name = "AdaptivePD"
    hooks = Hooks(
        check=lambda method: (
            method if method.tolerance is None else with_checked_numbers(method, "tolerance")
        ),
        values_guess=lambda state: state.warm_start,
    )

    def init(self, problem: Problem, cost: Cost | ScaledCost, key: Array | None) -> _State:
        problem, cost = fitted(problem, cost)
        zeros = jnp.zeros(len(problem.constraints))
        return self.start_from(problem, cost, key, Point(first_policy(problem, key), zeros, zeros))

    def start_from(
        self, problem: Problem, cost: ScaledCost, key: Array | None, point: Point
    ) -> _State:
        zero, zeros = jnp.zeros(()), jnp.zeros_like(point.multiplier)
        values = jnp.zeros((problem.num_states, 1 + len(zeros)))
        return _State(
            *point[:3],
            spread=zero,
            sensitivity=zeros,
            trust=zero + 1,
            last_multiplier=point.multiplier,
            damping=zeros + 1,
            squared_length=zero,
            warm_start=values if problem.footprint.iterates else None,
        )

    def step(self, problem: Problem, cost: Cost | ScaledCost, state: _State) -> _State:
        problem, cost = fitted(problem, cost)
        values, mask = evaluate_rows(problem, state.policy, state.warm_start), problem.action_mask
        advantages = values.action_values - values.state_values[:, None]
        advantages = advantages if mask is None else jnp.where(mask[:, :, None], advantages, 0)
        visits = jnp.maximum(_sum(visits_of(problem, state.policy), axis=1), 0)
        model = _Linearised(
            state.policy, mask, computed_once(advantages), computed_once(visits), values.slack
        )

        spread, sensitivity = _running_scales(problem, model, state)
        trust = _next_trust(cost, model, state, size=spread * visits.sum())
        step_size = _POLICY_STEP * trust / spread
        damping = sensitivity / (_MULTIPLIER_STEP * trust * spread)
        damping = jnp.where(damping > 0, damping, 1)  # for a signal that no action changes

        multiplier, identity = state.multiplier, np.eye(len(damping), dtype=damping.dtype)
        for _ in range(_NEWTON_STEPS if problem.constraints else 0):
            response, slack = model.response(multiplier, step_size)
            slack += damping * (multiplier - state.multiplier)
            jacobian = step_size * model.coupling(response) + damping[None] * identity
            multiplier = _newton_step(cost, multiplier, slack, jacobian)
        policy, slack = model.response(multiplier, step_size)
        policy_change = jnp.sum(visits * _sum((policy - state.policy) ** 2, axis=1)) / step_size
        return _State(
            policy,
            cost.project(cost.best_relaxation(slack)),
            multiplier,
            spread,
            sensitivity,
            trust,
            last_multiplier=state.multiplier,
            damping=damping,
            squared_length=policy_change + jnp.sum(damping * (multiplier - state.multiplier) ** 2),
            warm_start=next_warm_start(problem, values),
        )


def _sum(array: Array, axis: int) -> Array:
    """Sum over actions or signals, in a form that a CPU vectorises across runs."""
    return total(jnp.moveaxis(array, axis, 0))


def _running_scales(problem: Problem, model: _Linearised, state: _State) -> tuple[Array, Array]:
    """s and k."""
    visits, steps = model.visits, model.visits.sum()
    sizes = _sum(abs(model.advantages) * with_reward(state.multiplier)[None, None], axis=2)
    # The derivative of `max` is NaN if XLA computes its operand twice, with different rounding.
    largest = functools.reduce(jnp.maximum, jnp.unstack(sizes, axis=1))
    spread = jnp.maximum(_MEMORY * state.spread, jnp.sum(visits * largest) / steps)
    # The lower bound lets λ start moving when the reward is constant. The upper bound stops λ from
    # growing exponentially, and overflowing, when the hard constraints are infeasible.
    reward = jnp.max(abs(problem.reward))
    reward = jnp.where(reward > 0, reward, 1)
    spread = jnp.clip(spread, epsilon() * reward, reward / epsilon() ** 0.5)
    squares = jnp.sum(visits[:, None] * _sum(model.advantages[:, :, 1:] ** 2, axis=1), axis=0)
    return spread, jnp.maximum(_MEMORY * state.sensitivity, squares + model.slack**2 / steps)


def _next_trust(cost: ScaledCost, model: _Linearised, state: _State, size: Array) -> Array:
    """The next t. It is unchanged once steps are at rounding level, relative to `size`."""
    exact, _ = cost.multiplier_step(state.last_multiplier, model.slack, 1 / state.damping)
    squared_error = jnp.sum(state.damping * (state.multiplier - exact) ** 2)
    squared_error = jnp.where(state.squared_length > 0, squared_error, 0)
    rounding = (1e3 * epsilon()) ** 2
    allowed = _RELATIVE_ERROR**2 * state.squared_length / size + rounding
    change = jnp.clip(jnp.sqrt(allowed / (squared_error / size + rounding)), *_TRUST_CHANGE)
    return jnp.clip(state.trust * change, *_TRUST)


def _newton_step(cost: ScaledCost, multiplier: Array, slack: Array, jacobian: Array) -> Array:
    """One step towards λ = prox(λ, slack(λ), σ), whose solution is the same for every σ > 0."""
    identity = np.eye(len(multiplier), dtype=multiplier.dtype)
    step_size = 1 / jnp.sum(jacobian * identity, axis=1)
    stepped, relaxation = cost.multiplier_step(multiplier, slack, step_size)
    slopes = cost.multiplier_slopes(stepped, relaxation, step_size)
    matrix = identity - slopes[:, None] * (identity - step_size[:, None] * jacobian)

    # Gauss–Jordan. Its rows are those of a positive definite matrix, or of I, so none is swapped.
    def clear_column(i: Array, system: Array) -> Array:
        is_pivot = (jnp.arange(len(system), dtype=i.dtype) == i).astype(float)
        return system - (system[:, i] - is_pivot)[:, None] * (system[i] / system[i, i])[None]

    system = jnp.concatenate([matrix, (stepped - multiplier)[:, None]], axis=1)
    change = lax.fori_loop(0, len(system), clear_column, system)[:, -1]
    return jnp.maximum(multiplier + change, 0)
