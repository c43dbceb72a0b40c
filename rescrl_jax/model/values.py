"""Policy evaluation as an algorithm's step needs it: unchecked, and by the fastest kernel."""

import dataclasses
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from rescrl_jax.batching.derivatives import with_derivatives_of
from rescrl_jax.batching.pytrees import Transient, pytree
from rescrl_jax.model.policies import with_reward
from rescrl_jax.model.problem import Problem


@pytree
@dataclass(frozen=True)
class Evaluation:
    """A policy's values. Columns are r and then each u, negated for `at_most`.

    With a finite horizon, the arrays have a leading axis of steps.
    """

    reward_value: Array  # () Vr(ρ)
    constraint_values: Array  # (constraint,) in the user's signs
    slack: Array  # (constraint,) Vg, positive where a constraint is met
    state_values: Array  # (state, 1 + constraint)
    action_values: Array  # (state, action, 1 + constraint)
    _mixing: "_Mixing | None" = field(default=None, repr=False, compare=False)

    def lagrangian_action_values(self, multiplier: Array) -> Array:
        """Q of r + λ·u, by (state, action)."""
        # Directly after `evaluate_policy`, combining the signals first avoids computing each Q.
        if self._mixing:
            multiplier = jnp.asarray(multiplier, float)
            return _mix_quickly(self._mixing.problem, self.state_values, multiplier)
        weights = jnp.broadcast_to(with_reward(multiplier), self.action_values.shape)
        return jnp.sum(self.action_values * weights, axis=-1)


@dataclass(frozen=True)
class _Mixing(Transient):
    problem: Problem


def visits_of(problem: Problem, policy: Array) -> Array:
    """The occupancy measure, or the problem's sampler's estimate of it."""
    if problem._sampler:
        return problem._sampler.occupancy(problem.evaluator, policy)
    return problem.within_precision().evaluator.differentiable_occupancy(policy)


def evaluate_rows(problem: Problem, policy: Array, guess: Array | None = None) -> Evaluation:
    """As an algorithm's step needs it: by the fastest kernel, or from the problem's sampler."""
    if sampler := problem._sampler:
        criterion = problem.evaluator
        totals = sampler.totals(criterion, policy)
        by_action = sampler.action_values(criterion, policy)
        values = jnp.sum(policy[..., None] * by_action, axis=1)
        return evaluation_of(problem, totals, values, by_action)
    evaluation = _evaluate_quickly(problem, policy, guess)
    return dataclasses.replace(evaluation, _mixing=_Mixing(problem))


def evaluation_of(
    problem: Problem, totals: Array, values: Array, by_action: Array, bounds: Array | None = None
) -> Evaluation:
    slack = totals[1:] - (problem.constraints.bounds if bounds is None else bounds)
    return Evaluation(totals[0], problem.constraints.signs * totals[1:], slack, values, by_action)


def _evaluate_plainly(problem: Problem, policy: Array, guess: Array | None) -> Evaluation:
    problem = problem.within_precision()
    values, by_action = problem.evaluator.differentiable_values(policy)
    totals = jnp.sum(problem.initial[:, None] * values, axis=0)
    return evaluation_of(problem, totals, values, by_action)


@jax.jit
@with_derivatives_of(_evaluate_plainly)
def _evaluate_quickly(problem: Problem, policy: Array, guess: Array | None) -> Evaluation:
    problem = problem.within_precision()
    criterion = problem.evaluator
    values = criterion.state_values(policy, guess)
    by_action = criterion.signals + problem.discount * criterion.transitions.expect(values)
    return evaluation_of(problem, criterion.start_values(values), values, by_action)


def _mix(problem: Problem, values: Array, multiplier: Array) -> Array:
    problem = problem.within_precision()
    weights = with_reward(multiplier)
    transitions = problem.evaluator.transitions
    mixed_values = jnp.sum(values * weights[None], 1)
    expected = transitions.expect(mixed_values[:, None], differentiable=True)
    mixed_signal = jnp.sum(problem._signals * weights[None, None], -1)
    return mixed_signal + problem.discount * expected[..., 0]


@jax.jit
@with_derivatives_of(_mix)
def _mix_quickly(problem: Problem, values: Array, multiplier: Array) -> Array:
    return problem.within_precision().evaluator.action_values(values, with_reward(multiplier))
