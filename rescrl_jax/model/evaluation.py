"""Policy evaluation for users: checked, pure and differentiable."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.codegen.evaluation import offer_solve_kernel
from rescrl_jax.model import checks
from rescrl_jax.model.criteria.criterion import Differentiable
from rescrl_jax.model.matching import PolicyLike, fitted_policy
from rescrl_jax.model.precision import computed_in_float64, on_device
from rescrl_jax.model.problem import Problem, require_table
from rescrl_jax.model.values import Evaluation, evaluate_rows, evaluation_of, visits_of


@computed_in_float64
def evaluate_policy(
    problem: Problem, policy: PolicyLike, *, horizon: int | None = None
) -> Evaluation:
    """Evaluate a policy, a (state, action) array of probabilities, under the problem's criterion.

    A problem with a finite horizon also takes a policy for each step. The policy may also be a
    `Solution`, or a sweep's `policy` for one run, and is then matched to the problem by its labels.

    With a `horizon`, the values are instead undiscounted totals over that many steps, such as the
    probability of an event that happens at most once. `slack` then multiplies a `per_step`
    threshold by `horizon`.
    """
    require_table(problem, "evaluate_policy")
    if horizon is not None:
        horizon = checks.whole(horizon, "horizon", least=1)
        if problem.horizon:
            raise ValueError(f"the problem has a horizon of {problem.horizon}: leave horizon= out")
    problem, policy = checked_policy(problem, policy)
    if horizon is not None and problem._sampler:
        raise ValueError("Sampled cannot estimate the totals over another horizon")
    if horizon is None and problem._timed is None and problem.is_compiled:
        return evaluate_rows(problem, policy)
    return _evaluate(problem, policy, horizon)


@computed_in_float64
def occupancy_measure(problem: Problem, policy: PolicyLike) -> Array:
    """The expected visits to each (state, action), with steps weighted as the criterion does.

    Its inner product with r is Vr(ρ), less any final reward. Under the long-run average criterion,
    the entries are fractions of time.
    """
    problem, policy = checked_policy(require_table(problem, "occupancy_measure"), policy)
    return visits_of(problem, policy) if problem._sampler else _occupancy(problem, policy)


def checked_table(problem: Problem, policy: PolicyLike) -> Any:
    policy = checks.dense_if(fitted_policy(problem, policy), problem.policy_shape[-2:])
    checks.refuse_missing_table(policy)
    shape = problem.policy_shape
    policy = checks.distribution(policy, "policy", shape if np.ndim(policy) == 3 else shape[-2:])
    xp = checks.array_module(policy, problem.action_mask)
    policy = xp.broadcast_to(policy, shape)
    if problem.action_mask is not None:
        allowed = xp.broadcast_to(problem.action_mask, shape)
        rule = "0, as that action is unavailable"
        checks.require(allowed | (policy == 0), policy, "policy", rule)
    return policy


def checked_policy(problem: Problem, policy: PolicyLike) -> tuple[Problem, Array]:
    offer_solve_kernel()
    policy = checked_table(problem, policy)
    return on_device((problem.unlabelled(), policy))


def _differentiable(problem: Problem) -> Differentiable:
    criterion = problem.evaluator
    if problem.is_compiled:
        return criterion
    from rescrl_jax.model.criteria.chains import EpisodicChain, LongRunChain  # and SciPy's graphs

    return (LongRunChain if problem.long_run else EpisodicChain)(**vars(criterion))


@functools.partial(jax.jit, static_argnums=2)
def _evaluate(problem: Problem, policy: Array, horizon: int | None) -> Evaluation:
    shape = policy.shape
    problem = problem.within_precision().by_rows()
    criterion = _differentiable(problem)
    policy = policy.reshape(-1, shape[-1])

    def average(by_action: Array) -> Array:
        return jnp.sum(policy[..., None] * by_action, axis=1)

    def one_step_more(_: Array, by_action: Array) -> Array:
        return problem._signals + criterion.transitions.expect(
            average(by_action), differentiable=True
        )

    if horizon is None:
        values, by_action = criterion.differentiable_values(policy)
        bounds = problem.constraints.bounds
    else:
        by_action = lax.fori_loop(1, horizon, one_step_more, problem._signals)
        values = average(by_action)
        times = [rule.sign * (horizon if rule.per_step else 1) for rule in problem._rules]
        bounds = problem.thresholds * jnp.asarray(times, float)
    # Ignore infinite totals at states with initial probability 0.
    start = problem.initial[:, None]
    totals = jnp.sum(start * jnp.where((start != 0) | jnp.isfinite(values), values, 0), axis=0)
    values = values.reshape(*shape[:-1], -1)
    return evaluation_of(problem, totals, values, by_action.reshape(*shape, -1), bounds)


@jax.jit
def _occupancy(problem: Problem, policy: Array) -> Array:
    criterion = _differentiable(problem.within_precision().by_rows())
    visits = criterion.differentiable_occupancy(policy.reshape(-1, policy.shape[-1]))
    return visits.reshape(policy.shape)
