"""What the constraints can reach, and the best reward for each relaxation (the paper's Section 3).

They compute in float64 and return NumPy arrays. On traced input, as under `jax.jit` or `jax.grad`,
they compute in JAX's current precision and return JAX arrays.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.interface import (
    constraints_of,
    footprint_of,
    unconstrained,
    unlabelled,
    with_totals,
)
from rescrl_jax.solve import solve


class Range(NamedTuple):
    lowest: np.ndarray  # (constraint,)
    highest: np.ndarray  # (constraint,)


class PrimalValue(NamedTuple):
    value: np.ndarray  # (...) V*(ξ), −∞ where infeasible
    multiplier: np.ndarray  # (..., constraint) a subgradient of −V*, or a proof of infeasibility
    status: np.ndarray  # (...) a `Status` code


def in_float64(function: Callable[..., Any], *arguments: Any) -> Any:
    if checks.is_traced(arguments):
        return function(*arguments)
    with jax.enable_x64(True), jax.core.eval_context():
        return jax.device_get(function(*arguments))


def attainable_range(problem: CMDP) -> Range:
    """The least and the most that each constraint's signal can total, ignoring the others."""
    least, most = in_float64(_extremes, unlabelled(problem)).reshape(2, -1)
    return Range(0.0 - least, most)


@jax.jit
def _extremes(problem: CMDP) -> Array:
    def most(signal: Array) -> Array:
        return solve(unconstrained(problem, signal)).objective

    return lax.map(most, jnp.concatenate([-problem.utilities, problem.utilities]))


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
    out = in_float64(
        _primal_values, unlabelled(problem), totals, checks.is_traced((problem, totals))
    )
    return PrimalValue(*(x.reshape(batch + x.shape[1:]) for x in out))


def _primal_values(problem: CMDP, totals: Array, traced: bool) -> tuple[Array, Array, Array]:
    def at(thresholds: Any) -> tuple[Array, Array, Array]:
        solution = solve(with_totals(problem, thresholds))
        return solution.objective, solution.multiplier, solution.status

    if traced:
        return jax.vmap(at)(totals)
    width = min(footprint_of(problem).cpu_width(len(totals), takes_steps=True), len(totals))
    parts = [
        jax.vmap(at)(np.resize(totals[first : first + width], (width, totals.shape[1])))
        for first in range(0, len(totals), width)
    ]
    return jax.tree.map(lambda *xs: np.concatenate(xs)[: len(totals)], *parts)
