"""Policy evaluation for users: checked, pure and differentiable."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.interface import within_precision
from rescrl_jax.model.policies import with_reward
from rescrl_jax.model.precision import on_device


@pytree
@dataclass(frozen=True)
class Evaluation:
    """What a policy earns. Columns are r and then each u, negated for `at_most`."""

    reward_value: Array  # () Vr(ρ)
    constraint_values: Array  # (constraint,) in the user's signs
    slack: Array  # (constraint,) Vg, positive where a constraint is met
    state_values: Array  # (state, 1 + constraint)
    action_values: Array  # (state, action, 1 + constraint)

    def lagrangian_action_values(self, multiplier: Array) -> Array:
        """Q of r + λ·u, by (state, action)."""
        return jnp.sum(self.action_values * with_reward(multiplier)[None, None], axis=-1)


def evaluate_policy(problem: CMDP, policy: Any, *, horizon: int | None = None) -> Evaluation:
    """The discounted values of a (state, action) table of probabilities.

    With a `horizon`, they are the plain totals over that many steps instead, such as the chance
    of an event that happens at most once. `slack` then takes a `per_step` bound that many times.
    """
    if horizon is not None:
        horizon = checks.whole(horizon, "horizon", least=1)
    return _evaluate(*_prepared(problem, policy), horizon)


def occupancy_measure(problem: CMDP, policy: Any) -> Array:
    """Discounted visits to each (state, action). They sum to 1/(1−γ), and times r to Vr(ρ)."""
    return _occupancy(*_prepared(problem, policy))


def _prepared(problem: CMDP, policy: Any) -> tuple[CMDP, Array]:
    policy = checks.distribution(policy, "policy", (problem.num_states, problem.num_actions))
    if problem.action_mask is not None:
        rule = "0, as that action is unavailable"
        checks.require(problem.action_mask | (policy == 0), policy, "policy", rule)
    return on_device((problem._unlabelled(), policy))


@functools.partial(jax.jit, static_argnums=2)
def _evaluate(problem: CMDP, policy: Array, horizon: int | None) -> Evaluation:
    criterion = within_precision(problem)._criterion

    def average(by_action: Array) -> Array:
        return jnp.sum(policy[..., None] * by_action, axis=1)

    def one_step_more(_: Array, by_action: Array) -> Array:
        return problem._signals + criterion.transitions.expect(average(by_action), True)

    if horizon is None:
        (values, by_action), bounds = criterion.differentiable_values(policy), problem._bounds
    else:
        by_action = lax.fori_loop(1, horizon, one_step_more, problem._signals)
        values = average(by_action)
        times = [rule.sign * (horizon if rule.per_step else 1) for rule in problem._rules]
        bounds = problem.thresholds * jnp.asarray(times, float)
    totals = jnp.sum(problem.initial[:, None] * values, axis=0)
    return Evaluation(
        totals[0], problem._signs * totals[1:], totals[1:] - bounds, values, by_action
    )


@jax.jit
def _occupancy(problem: CMDP, policy: Array) -> Array:
    return within_precision(problem)._criterion.differentiable_occupancy(policy)
