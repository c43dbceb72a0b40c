"""One run, as a pure function."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from rescrl_jax.algorithms.exact.method import Exact
from rescrl_jax.batching.callback import call_host
from rescrl_jax.batching.user_code import code_of
from rescrl_jax.core import loop
from rescrl_jax.core.counts import compile_sparingly
from rescrl_jax.core.on_host import not_finite, run_on_host, solution_shapes
from rescrl_jax.core.progress import watching
from rescrl_jax.core.protocol import (
    Algorithm,
    checked_algorithm,
    hooks_of,
    name_of,
    require_served,
    steps_of,
    window_of,
)
from rescrl_jax.core.solution import Solution, Status, with_mixture
from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.costs import Cost, NoRelaxation, checked_cost
from rescrl_jax.model.evaluation import evaluate_policy
from rescrl_jax.model.interface import (
    EndlessError,
    constraints_of,
    is_stack,
    require_finite_totals,
    transitions_of,
    unlabelled,
)
from rescrl_jax.model.memory import require_memory
from rescrl_jax.model.precision import in_float64, on_device
from rescrl_jax.model.scaled_cost import ScaledCost


def solve(
    problem: CMDP,
    cost: Cost | None = None,
    algorithm: Algorithm | None = None,
    *,
    record_every: int | None = None,
    average: bool = False,
    stop_early: bool = False,
    key: Array | None = None,
    progress: Callable[[float], None] | bool = False,
) -> Solution:
    """Maximise Vr(ρ) − h(ξ) subject to Vg ≥ ξ, over the policy and the relaxation together.

    It works under `jax.jit` and `jax.vmap`. The answer is in JAX's current precision.

    Args:
        problem: the constrained MDP.
        cost: the price h of relaxing. The default is `NoRelaxation()`.
        algorithm: the default is `Exact()`.
        record_every: keep a `history` of every so many steps.
        average: also give Theorem 3's averages.
        stop_early: stop once the certificate holds. It is checked at every record, or else
            every 100 steps.
        key: for a random first policy, and any other randomness of the algorithm.
        progress: show the gap of a long solve on the host as it closes, or call `progress(gap)`.

    >>> import rescrl_jax as rc
    >>> solution = rc.solve(rc.problems.three_locations(), rc.QuadraticCost(alpha=0.08))
    >>> [round(float(x), 3) for x in solution.relaxation]
    [-5.555, -4.629]
    """
    if not isinstance(problem, CMDP):
        raise ValueError(f"the problem is a {type(problem).__name__}, but must be a CMDP")
    if is_stack(problem):
        raise ValueError("the problem is a stack of problems: call `solve` under jax.vmap")
    cost = checked_cost(NoRelaxation() if cost is None else cost, problem.constraint_names)
    algorithm = checked_algorithm(Exact() if algorithm is None else algorithm)
    require_served(algorithm, problem)
    if record_every is not None:
        record_every = checks.whole(record_every, "record_every", least=1)
    if isinstance(key, int):
        raise ValueError(f"key must be a JAX key: pass jax.random.key({key})")
    recording = loop.Recording.plan(algorithm, record_every, average, stop_early)
    steps, hooks = steps_of(algorithm), hooks_of(algorithm)
    numbers = recording.numbers(problem) + hooks.workspace(algorithm, len(constraints_of(problem)))
    require_memory(
        numbers * jnp.result_type(float).itemsize,
        f"a run of {steps:,} steps",
        "Use a larger record_every, a shorter window or fewer samples",
    )
    inputs = problem, cost, algorithm
    traced = checks.is_traced((inputs, key))
    solver = hooks.host(algorithm, problem, None if traced else 1)
    if solver and not traced:
        with watching(progress) as watch:
            found = run_on_host(
                solver, in_float64(inputs), recording, jnp.result_type(float), watch
            )
        return with_mixture(jax.device_put(found), found)
    require_finite_totals(problem)
    span = np.array([0, steps, steps - window_of(algorithm)], np.int32) if steps else None

    def run(algorithm: Any) -> Solution:
        plan = _Plan(recording, code_of((cost, algorithm)), solver is not None)
        return _compiled(plan, *on_device((unlabelled(problem), cost, algorithm)), key, span)

    return compile_sparingly(run, algorithm)


class _Plan(NamedTuple):
    """What a compiled run depends on, besides the structure of its arguments."""

    recording: loop.Recording
    code: Hashable
    calls_host: bool


def _run(
    plan: _Plan, problem: CMDP, cost: Cost, algorithm: Any, key: Array | None, span: Any
) -> Solution:
    if plan.calls_host:
        return _call_host(plan, problem, cost, algorithm)
    setup = loop.Setup.of(problem, cost, algorithm)
    run = loop.start(setup, plan.recording, key)
    if span is not None:
        run = loop.advance(setup, plan.recording, run, tuple(span))
    return loop.finish(setup, plan.recording, run)


def _call_host(plan: _Plan, *inputs: Any) -> Solution:
    """For traced input. Each run of a `vmap` is solved in turn."""
    dtype, shapes = jnp.result_type(float), solution_shapes(inputs[0], plan.recording)

    def run(problem: CMDP, cost: Cost, algorithm: Any) -> Solution:
        solver = hooks_of(algorithm).host(algorithm, problem, None)
        numbers = in_float64((problem, cost, algorithm))
        try:
            return run_on_host(solver, numbers, plan.recording, dtype, lambda gap: None)
        except EndlessError:  # which a traced program cannot raise
            return not_finite(shapes)

    return call_host(run, shapes, *inputs)


def _forward(plan: _Plan, *inputs: Any) -> tuple[Solution, Any]:
    problem, _, algorithm, _, _ = inputs
    if any(leaf.perturbed for leaf in jax.tree.leaves((transitions_of(problem), algorithm))):
        raise NotImplementedError(
            "`solve` has no derivative with respect to the transitions or the algorithm's settings"
        )
    problem, cost, algorithm, key, span = custom_vjp_primal_tree_values(inputs)
    solution = _run(plan, problem, cost, algorithm, key, span)
    return solution, (problem, cost, algorithm, solution)


def _backward(plan: _Plan, saved: Any, cotangent: Solution) -> tuple[Any, ...]:
    """The envelope theorem: differentiate the Lagrangian with the saddle point held still."""
    problem, cost, algorithm, solution = saved
    asked = [
        jax.tree_util.keystr(path, simple=True, separator=".")
        for path, leaf in jax.tree.leaves_with_path(cotangent)
        if not isinstance(leaf, SymbolicZero) and leaf.dtype != jax.dtypes.float0
    ]
    if not asked:
        return (None,) * 5
    if asked != ["objective"] or not isinstance(algorithm, Exact):
        raise NotImplementedError(
            f"only the objective of Exact can be differentiated, not the {' and '.join(asked)} of "
            f"{name_of(algorithm)}. Put jax.lax.stop_gradient around the other fields."
        )

    def earned_by(problem: CMDP, policy: Array) -> Array:
        earned = evaluate_policy(problem, policy)
        return earned.reward_value + jnp.sum(solution.multiplier * earned.slack)

    def lagrangian(problem: CMDP, cost: Cost) -> Array:
        paid = ScaledCost.of(problem, cost).value(solution.relaxation)
        if solution.mixture is None:
            return earned_by(problem, solution.policy) - paid
        tables = jax.nn.one_hot(solution.mixture.actions, problem.num_actions, dtype=float)
        each = jax.vmap(functools.partial(earned_by, problem))(tables)
        return jnp.sum(solution.mixture.weights * each) - paid

    undefined = solution.status == Status.INFEASIBLE.value
    _, pull_back = jax.vjp(lagrangian, problem, cost)
    return *pull_back(jnp.where(undefined, jnp.nan, cotangent.objective)), None, None, None


_differentiable = jax.custom_vjp(_run, nondiff_argnums=(0,))
_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
_compiled = jax.jit(_differentiable, static_argnums=0)
