"""Attainable constraint values, and the primal value function V*(ξ) (the paper's Section 3).

These compute in float64 and return NumPy arrays. On traced input, as under `jax.jit` or `jax.grad`,
they compute in JAX's current precision and return JAX arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from rescrl_jax.algorithms.exact.method import Exact
from rescrl_jax.aliases import AnyArray
from rescrl_jax.core.on_host import run_on_host
from rescrl_jax.core.recording import Recording
from rescrl_jax.core.solution import Solution
from rescrl_jax.model import checks
from rescrl_jax.model.costs import NoRelaxation
from rescrl_jax.model.endless import EndlessError, require_an_end
from rescrl_jax.model.precision import in_float64
from rescrl_jax.model.problem import Problem, require_table
from rescrl_jax.solving import solve


class Range(NamedTuple):
    lowest: np.ndarray  # (constraint,)
    highest: np.ndarray  # (constraint,)


class PrimalValue(NamedTuple):
    value: np.ndarray  # (...) V*(ξ), −∞ where infeasible
    multiplier: np.ndarray  # (..., constraint) a subgradient of −V*, or a proof of infeasibility
    status: np.ndarray  # (...) a `Status` code


def precisely(function: Callable[..., Any], *arguments: object) -> Any:
    """`function(*arguments)`, in float64 and as NumPy arrays unless the arguments are traced."""
    if checks.is_traced(arguments):
        return function(*arguments)
    with jax.enable_x64(True), jax.core.eval_context():
        return jax.device_get(function(*arguments))


def most_of(problem: Problem, sign: int = 1) -> Any:
    """The best total of each constraint's signal, in the user's sign, ignoring all thresholds.

    With `sign` −1 it is the worst. In an episode that can be infinite, or on traced input NaN.
    """
    signs = problem.constraints.signs
    goals = sign * np.eye(1 + len(signs))[1:]
    none_kept = np.zeros(len(signs), bool)

    def most(goal: AnyArray) -> Any:
        try:
            return solve(problem.with_only(none_kept, goal)).objective
        except EndlessError:
            if sign > 0:
                require_an_end(problem.with_only(none_kept, 0 * goal))
            return np.inf

    if checks.is_traced(problem):
        return sign * signs * lax.map(most, jnp.asarray(goals))
    return sign * signs * np.array([precisely(most, goal) for goal in goals], float) + 0.0


def attainable_range(problem: Problem) -> Range:
    """The lowest and highest value of each constraint over all policies, ignoring the others."""
    require_table(problem, "attainable_range")
    best = most_of(problem)
    worst = most_of(problem, sign=-1)
    xp = checks.array_module(best)
    return Range(xp.minimum(best, worst), xp.maximum(best, worst))


def primal_value(problem: Problem, relaxation: ArrayLike | Sequence[Any]) -> PrimalValue:
    """V*(ξ), the best reward subject to Vg ≥ ξ, for ξ of shape (..., constraint).

    With one constraint, the last axis may be left out.
    """
    require_table(problem, "primal_value")
    constraints = problem.constraints
    if hasattr(relaxation, "sel") and "constraint" in getattr(relaxation, "dims", ()):
        ordered = relaxation.sel(constraint=list(problem.constraint_names))
        relaxation = ordered.transpose(..., "constraint")
    points = checks.finite(relaxation, "relaxation")
    if getattr(relaxation, "dtype", None) == np.float32 and not checks.is_traced(points):
        # A solution's ξ may lie on the edge of the feasible set, and have been rounded past it.
        points = points - np.finfo(np.float32).eps * abs(points)
    count = len(constraints)
    if count == 1 and (points.ndim < 2 or points.shape[-1] != 1):
        points = points[..., None]
    if points.shape[-1:] != (count,):
        raise ValueError(f"relaxation has shape {points.shape}, but must be (..., {count})")
    batch = points.shape[:-1]
    points = points.reshape(int(np.prod(batch)), count)
    totals = constraints.totals[None] + constraints.signs[None] * points
    fields = precisely(_primal_values, problem, totals)
    return PrimalValue(*(field.reshape(batch + field.shape[1:]) for field in fields))


def _primal_values(problem: Problem, totals: AnyArray) -> tuple[Any, Any, Any]:
    def fields(solution: Solution) -> tuple[Any, Any, Any]:
        return solution.objective, solution.multiplier, solution.status

    batched = jax.vmap(lambda totals: fields(solve(problem.with_totals(totals))))
    if checks.is_traced((problem, totals)) or not len(totals):
        return batched(totals)
    exact = Exact()
    if solver := exact.host_solver(problem, len(totals)):
        problem, totals = in_float64((problem, totals))
        runs = ((problem.with_totals(row), NoRelaxation(), exact) for row in totals)
        found = [
            fields(run_on_host(solver, inputs, Recording(), np.dtype(float), lambda gap: None))
            for inputs in runs
        ]
        return jax.tree.map(lambda *by_run: np.stack(by_run), *found)
    # Whole batches only, since a remainder would be compiled a second time.
    width = problem.footprint.cpu_width(len(totals), cores=1, takes_steps=False)
    shape = (width, totals.shape[1])
    batches = [batched(np.resize(totals[start:], shape)) for start in range(0, len(totals), width)]
    return jax.tree.map(lambda *by_batch: np.concatenate(by_batch)[: len(totals)], *batches)
