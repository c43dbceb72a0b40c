"""Tools that explain an equilibrium (the paper's Section 3) and a run (its Theorem 3).

They compute in float64 and return NumPy arrays. On traced input, as under `jax.jit` or `jax.grad`,
they compute in JAX's current precision and return JAX arrays.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.algorithms.protocol import Algorithm
from rescrl_jax.algorithms.solution import Status
from rescrl_jax.algorithms.solve import solve
from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.costs import Cost


class Range(NamedTuple):
    lowest: np.ndarray  # (constraint,)
    highest: np.ndarray  # (constraint,)


class PrimalValue(NamedTuple):
    value: np.ndarray  # (...) V*(ξ), −∞ where infeasible
    multiplier: np.ndarray  # (..., constraint) a subgradient of −V*, or a proof of infeasibility
    status: np.ndarray  # (...) a `Status` code


class Regrets(NamedTuple):
    optimality: float
    violation: float


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    if checks.is_traced(arguments):
        return function(*arguments)
    with jax.enable_x64(True), jax.core.eval_context():
        return jax.device_get(function(*arguments))


def attainable_range(problem: CMDP) -> Range:
    """The least and the most that each constraint's signal can total, ignoring the others."""
    least, most = _call(_extremes, problem._unlabelled()).reshape(2, -1)
    return Range(0.0 - least, most)


@jax.jit
def _extremes(problem: CMDP) -> Array:
    def most(signal: Array) -> Array:
        none = problem.thresholds[:0]
        alone = dataclasses.replace(
            problem, _signals=signal[..., None], _scales=none, thresholds=none, _rules=()
        )
        return solve(alone).objective

    return lax.map(most, jnp.concatenate([-problem.utilities, problem.utilities]))


def primal_value(problem: CMDP, relaxation: Any) -> PrimalValue:
    """V*(ξ), the best reward subject to Vg ≥ ξ, for ξ of shape (..., constraint).

    With one constraint, the last axis may be left out.
    """
    relaxation, count = checks.finite(relaxation, "relaxation"), len(problem._rules)
    if count == 1 and (relaxation.ndim < 2 or relaxation.shape[-1] != 1):
        relaxation = relaxation[..., None]
    if relaxation.shape[-1:] != (count,):
        raise ValueError(f"relaxation has shape {relaxation.shape}, but must be (..., {count})")
    batch = relaxation.shape[:-1]
    relaxation = relaxation.reshape(int(np.prod(batch)), count)
    totals = problem._totals[None] + problem._signs[None] * relaxation
    rules = tuple(dataclasses.replace(r, per_step=False, relative=False) for r in problem._rules)
    fixed = dataclasses.replace(problem._unlabelled(), _rules=rules)
    out = _call(_primal_values, fixed, totals, checks.is_traced((problem, totals)))
    return PrimalValue(*(x.reshape(batch + x.shape[1:]) for x in out))


def _primal_values(problem: CMDP, totals: Array, traced: bool) -> tuple[Array, Array, Array]:
    def at(thresholds: Any) -> tuple[Array, Array, Array]:
        solution = solve(dataclasses.replace(problem, thresholds=thresholds))
        return solution.objective, solution.multiplier, solution.status

    if traced:
        return jax.vmap(at)(totals)
    width = min(problem._transitions.tile, len(totals))
    parts = [
        jax.vmap(at)(np.resize(totals[first : first + width], (width, totals.shape[1])))
        for first in range(0, len(totals), width)
    ]
    return jax.tree.map(lambda *xs: np.concatenate(xs)[: len(totals)], *parts)


def regrets(
    problem: CMDP, cost: Cost, algorithm: Algorithm, *, key: Array | None = None
) -> Regrets:
    """Theorem 3's two regrets, over every step t = 0 … T−1 of one run.

        optimality = (1/T) Σₜ [optimum − (Vr(πₜ) − h(ξₜ))]
        violation  = Σᵢ max(0, (1/T) Σₜ [ξᵢₜ − Vgᵢ(πₜ)])

    Multiply by T for the sums. With no feasible policy, the first is −∞.
    """

    def both(problem: CMDP, cost: Cost, algorithm: Algorithm, key: Array | None) -> Any:
        return solve(problem, cost), solve(problem, cost, algorithm, average=True, key=key).average

    best, mean = _call(both, problem, cost, algorithm, key)
    slack = problem._signs * mean.constraint_values - problem._bounds
    optimality = best.objective - (mean.reward_value - mean.cost)
    violation = (mean.relaxation - slack).clip(min=0).sum()
    found = (best.status == Status.CONVERGED.value) | (best.status == Status.INFEASIBLE.value)
    if checks.is_traced((best, mean)):
        return Regrets(jnp.where(found, optimality, jnp.nan), violation)  # type: ignore[arg-type]
    if not found:
        raise ArithmeticError(f"the optimum was not found: {Status(int(best.status)).advice}")
    return Regrets(float(optimality), float(violation))
