"""What the constraints can reach, and the best reward for each relaxation (the paper's Section 3).

These compute in float64 and return NumPy arrays. On traced input, as under `jax.jit` or `jax.grad`,
they compute in JAX's current precision and return JAX arrays.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rescrl_jax.algorithms.exact.method import Exact
from rescrl_jax.core.on_host import run_on_host
from rescrl_jax.core.recording import Recording
from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.costs import NoRelaxation
from rescrl_jax.model.endless import EndlessError, require_an_end
from rescrl_jax.model.interface import constraints_of, footprint_of, with_only, with_totals
from rescrl_jax.model.precision import in_float64
from rescrl_jax.solving import solve


class Range(NamedTuple):
    lowest: np.ndarray  # (constraint,)
    highest: np.ndarray  # (constraint,)


class PrimalValue(NamedTuple):
    value: np.ndarray  # (...) V*(ξ), −∞ where infeasible
    multiplier: np.ndarray  # (..., constraint) a subgradient of −V*, or a proof of infeasibility
    status: np.ndarray  # (...) a `Status` code


def precisely(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, in float64 and as NumPy arrays unless the arguments are traced."""
    if checks.is_traced(arguments):
        return function(*arguments)
    with jax.enable_x64(True), jax.core.eval_context():
        return jax.device_get(function(*arguments))


def most_of(problem: CMDP, sign: int = 1) -> Any:
    """The best total of each constraint's signal, in its sign and whatever the limits.

    With `sign` −1 it is the worst. In an episode that can be infinite, or on traced input NaN.
    """
    signs = constraints_of(problem).signs
    goals, none = sign * np.eye(1 + len(signs))[1:], np.zeros(len(signs), bool)

    def most(goal: Any) -> Any:
        try:
            return solve(with_only(problem, none, goal)).objective
        except EndlessError:
            if sign > 0:
                require_an_end(with_only(problem, none, 0 * goal))
            return np.inf

    if checks.is_traced(problem):
        return sign * signs * lax.map(most, jnp.asarray(goals))
    return sign * signs * np.array([precisely(most, goal) for goal in goals], float) + 0.0


def attainable_range(problem: CMDP) -> Range:
    """The least and the most that each constraint's signal can total, ignoring the others."""
    best, worst = most_of(problem), most_of(problem, -1)
    xp = checks.array_module(best)
    return Range(xp.minimum(best, worst), xp.maximum(best, worst))


def primal_value(problem: CMDP, relaxation: Any) -> PrimalValue:
    """V*(ξ), the best reward subject to Vg ≥ ξ, for ξ of shape (..., constraint).

    With one constraint, the last axis may be left out.
    """
    constraints = constraints_of(problem)
    relaxation, count = checks.finite(relaxation, "relaxation"), len(constraints)
    if count == 1 and (relaxation.ndim < 2 or relaxation.shape[-1] != 1):
        relaxation = relaxation[..., None]
    if relaxation.shape[-1:] != (count,):
        raise ValueError(f"relaxation has shape {relaxation.shape}, but must be (..., {count})")
    batch = relaxation.shape[:-1]
    relaxation = relaxation.reshape(int(np.prod(batch)), count)
    totals = constraints.totals[None] + constraints.signs[None] * relaxation
    out = precisely(_primal_values, problem, totals)
    return PrimalValue(*(x.reshape(batch + x.shape[1:]) for x in out))


def _primal_values(problem: CMDP, totals: Any) -> tuple[Any, Any, Any]:
    def fields(solution: Any) -> tuple[Any, Any, Any]:
        return solution.objective, solution.multiplier, solution.status

    batched = jax.vmap(lambda totals: fields(solve(with_totals(problem, totals))))
    if checks.is_traced((problem, totals)) or not len(totals):
        return batched(totals)
    exact = Exact()
    if solver := exact.hooks.host(exact, problem, len(totals)):
        problem, totals = in_float64((problem, totals))
        options = Recording.plan(exact, None, False, False), np.dtype(float), lambda gap: None
        runs = ((with_totals(problem, own), NoRelaxation(), exact) for own in totals)
        found = [fields(run_on_host(solver, inputs, *options)) for inputs in runs]
        return jax.tree.map(lambda *each: np.stack(each), *found)
    # Whole batches only, since a remainder would be compiled a second time.
    shape = (
        footprint_of(problem).cpu_width(len(totals), cores=1, takes_steps=False),
        totals.shape[1],
    )
    parts = [batched(np.resize(totals[at:], shape)) for at in range(0, len(totals), shape[0])]
    return jax.tree.map(lambda *each: np.concatenate(each)[: len(totals)], *parts)
