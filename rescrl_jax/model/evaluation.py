"""Policy evaluation for users: checked, pure and differentiable."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.model import checks
from rescrl_jax.model.arrays import TableLike
from rescrl_jax.model.interface import (
    by_rows,
    criterion_of,
    is_compiled,
    policy_shape,
    within_precision,
)
from rescrl_jax.model.policies import with_reward
from rescrl_jax.model.precision import computed_in_float64, on_device
from rescrl_jax.model.problem import Problem


@pytree
@dataclass(frozen=True)
class Evaluation:
    """What a policy earns. Columns are r and then each u, negated for `at_most`.

    With a finite horizon, the tables have a leading axis of steps.
    """

    reward_value: Array  # () Vr(ρ)
    constraint_values: Array  # (constraint,) in the user's signs
    slack: Array  # (constraint,) Vg, positive where a constraint is met
    state_values: Array  # (state, 1 + constraint)
    action_values: Array  # (state, action, 1 + constraint)

    def lagrangian_action_values(self, multiplier: Array) -> Array:
        """Q of r + λ·u, by (state, action)."""
        # Straight from `evaluate_policy`, the signals are mixed first, which saves their own Q.
        if quicker := vars(self).get("_mixed"):
            return quicker(jnp.asarray(multiplier, float))
        weights = jnp.broadcast_to(with_reward(multiplier), self.action_values.shape)
        return jnp.sum(self.action_values * weights, axis=-1)


@computed_in_float64
def evaluate_policy(
    problem: Problem, policy: TableLike, *, horizon: int | None = None
) -> Evaluation:
    """The values of a (state, action) table of probabilities, under the problem's criterion.

    A problem with a finite horizon also takes a table for each step.

    With a `horizon`, they are the plain totals over that many steps instead, such as the chance
    of an event that happens at most once. `slack` then takes a `per_step` bound that many times.
    """
    if horizon is not None:
        horizon = checks.whole(horizon, "horizon", least=1)
        if problem.horizon:
            raise ValueError(f"the problem has a horizon of {problem.horizon}: leave horizon= out")
    problem, policy = checked_policy(problem, policy)
    if horizon is not None and problem._sampler:
        raise ValueError("Sampled cannot estimate the totals over another horizon")
    if horizon is None and problem._timed is None and is_compiled(problem):
        return evaluate_rows(problem, policy)
    return _evaluate(problem, policy, horizon)


@computed_in_float64
def occupancy_measure(problem: Problem, policy: TableLike) -> Array:
    """The visits to each (state, action), counted as the criterion counts steps.

    Times r they sum to Vr(ρ), less any final reward. In the long run they are shares of the time.
    """
    return visits_of(*checked_policy(problem, policy))


def visits_of(problem: Problem, policy: Array) -> Array:
    if problem._sampler:
        return problem._sampler.occupancy(criterion_of(problem), policy)
    return _occupancy(problem, policy)


def evaluate_rows(problem: Problem, policy: Array, guess: Array | None = None) -> Evaluation:
    """As an algorithm's step needs it: by the fastest kernel, or from the problem's sampler."""
    if sampler := problem._sampler:
        criterion = criterion_of(problem)
        totals = sampler.totals(criterion, policy)
        by_action = sampler.action_values(criterion, policy)
        values = jnp.sum(policy[..., None] * by_action, axis=1)
        return _labelled(problem, totals, values, by_action)
    evaluation = _evaluate_quickly(problem, policy, guess)
    vars(evaluation)["_mixed"] = functools.partial(_mix_quickly, problem, evaluation.state_values)
    return evaluation


def _labelled(
    problem: Problem, totals: Array, values: Array, by_action: Array, bounds: Array | None = None
) -> Evaluation:
    slack = totals[1:] - (problem._bounds if bounds is None else bounds)
    return Evaluation(totals[0], problem._signs * totals[1:], slack, values, by_action)


def _with_derivatives_of(slow: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """The tuned kernels have no derivatives, so they borrow those of a plain twin."""

    def decorate(fast: Callable[..., Any]) -> Any:
        both = jax.custom_jvp(fast)
        both.defjvp(lambda inputs, changes: jax.jvp(slow, inputs, changes))
        return jax.jit(both)

    return decorate


def _evaluate_plainly(problem: Problem, policy: Array, guess: Array | None) -> Evaluation:
    return _evaluate(problem, policy, None)


@_with_derivatives_of(_evaluate_plainly)
def _evaluate_quickly(problem: Problem, policy: Array, guess: Array | None) -> Evaluation:
    problem = within_precision(problem)
    criterion = criterion_of(problem)
    values = criterion.state_values(policy, guess)
    by_action = criterion.signals + problem.discount * criterion.transitions.expect(values)
    return _labelled(problem, criterion.start_values(values), values, by_action)


def _mix(problem: Problem, values: Array, multiplier: Array) -> Array:
    problem = within_precision(problem)
    weights = with_reward(multiplier)
    transitions = problem._criterion.transitions
    mixed_values = jnp.sum(values * weights[None], 1)
    expected = transitions.expect(mixed_values[:, None], differentiable=True)
    mixed_signal = jnp.sum(problem._signals * weights[None, None], -1)
    return mixed_signal + problem.discount * expected[..., 0]


@_with_derivatives_of(_mix)
def _mix_quickly(problem: Problem, values: Array, multiplier: Array) -> Array:
    return criterion_of(within_precision(problem)).action_values(values, with_reward(multiplier))


def refuse_missing_table(policy: object) -> None:
    if not checks.is_traced(policy) and np.isnan(checks.as_floats(policy, "policy")).all():
        raise ValueError(
            "the policy is all NaN. Under the status NEEDS_MIXTURE no single table earns the "
            "optimum: draw one of the policies in solution.mixture, and keep to it"
        )


def checked_table(problem: Problem, policy: TableLike) -> Any:
    policy = checks.dense_if(policy, policy_shape(problem)[-2:])
    refuse_missing_table(policy)
    shape = policy_shape(problem)
    policy = checks.distribution(policy, "policy", shape if np.ndim(policy) == 3 else shape[-2:])
    xp = checks.array_module(policy, problem.action_mask)
    policy = xp.broadcast_to(policy, shape)
    if problem.action_mask is not None:
        allowed = xp.broadcast_to(problem.action_mask, shape)
        rule = "0, as that action is unavailable"
        checks.require(allowed | (policy == 0), policy, "policy", rule)
    return policy


def checked_policy(problem: Problem, policy: TableLike) -> tuple[Problem, Array]:
    policy = checked_table(problem, policy)
    return on_device((problem._unlabelled(), policy))


@functools.partial(jax.jit, static_argnums=2)
def _evaluate(problem: Problem, policy: Array, horizon: int | None) -> Evaluation:
    shape = policy.shape
    problem = by_rows(within_precision(problem))
    criterion = criterion_of(problem)
    policy = policy.reshape(-1, shape[-1])

    def average(by_action: Array) -> Array:
        return jnp.sum(policy[..., None] * by_action, axis=1)

    def one_step_more(_: Array, by_action: Array) -> Array:
        return problem._signals + criterion.transitions.expect(
            average(by_action), differentiable=True
        )

    if horizon is None:
        values, by_action = criterion.differentiable_values(policy)
        bounds = problem._bounds
    else:
        by_action = lax.fori_loop(1, horizon, one_step_more, problem._signals)
        values = average(by_action)
        times = [rule.sign * (horizon if rule.per_step else 1) for rule in problem._rules]
        bounds = problem.thresholds * jnp.asarray(times, float)
    # An infinite total from a state that is no start does not count.
    start = problem.initial[:, None]
    totals = jnp.sum(start * jnp.where((start != 0) | jnp.isfinite(values), values, 0), axis=0)
    values = values.reshape(*shape[:-1], -1)
    return _labelled(problem, totals, values, by_action.reshape(*shape, -1), bounds)


@jax.jit
def _occupancy(problem: Problem, policy: Array) -> Array:
    criterion = criterion_of(by_rows(within_precision(problem)))
    visits = criterion.differentiable_occupancy(policy.reshape(-1, policy.shape[-1]))
    return visits.reshape(policy.shape)
