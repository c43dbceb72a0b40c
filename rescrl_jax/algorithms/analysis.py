"""Tools that explain an equilibrium (the paper's Section 3) and a run (its Theorem 3).

They take concrete problems, compute in float64 and return NumPy arrays.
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
from rescrl_jax.kernels.options import compiler_options
from rescrl_jax.model import checks, values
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


def _call(function: Callable[..., Any], problem: CMDP, *arguments: Any) -> Any:
    options = compiler_options(jax.default_backend(), brief=problem._transitions.tile > 1)
    return jax.jit(function, compiler_options=options)(problem, *arguments)


def attainable_range(problem: CMDP) -> Range:
    """The least and the most that each constraint's signal can total, ignoring the others."""
    with jax.enable_x64(True):
        least, most = np.asarray(_call(_extremes, problem._unlabelled())).reshape(2, -1)
    return Range(0.0 - least, most)


def _extremes(problem: CMDP) -> Array:
    def most(signal: Array) -> Array:
        return values.best_value(problem, signal, jnp.zeros(problem.num_states), 1e-9)[0]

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
    totals = problem._totals + problem._signs * relaxation.reshape(int(np.prod(batch)), count)
    rules = tuple(dataclasses.replace(r, per_step=False, relative=False) for r in problem._rules)
    with jax.enable_x64(True):
        out = _call(
            _primal_values, dataclasses.replace(problem._unlabelled(), _rules=rules), totals
        )
        return PrimalValue(*(np.asarray(x).reshape(batch + x.shape[1:]) for x in out))


def _primal_values(problem: CMDP, totals: Array) -> tuple[Array, Array, Array]:
    def at(thresholds: Array) -> tuple[Array, Array, Array]:
        solution = solve(dataclasses.replace(problem, thresholds=thresholds))
        return solution.objective, solution.multiplier, solution.status

    width = min(problem._transitions.tile, len(totals))
    if width <= 1:
        return lax.map(at, totals)
    # Whole batches only, since a remainder would be compiled a second time.
    padded = jnp.pad(totals, ((0, -len(totals) % width), (0, 0)), mode="edge")
    return jax.tree.map(lambda x: x[: len(totals)], lax.map(at, padded, batch_size=width))


def regrets(
    problem: CMDP, cost: Cost, algorithm: Algorithm, *, key: Array | None = None
) -> Regrets:
    """Theorem 3's two regrets, over every step t = 0 … T−1 of one run.

        optimality = (1/T) Σₜ [optimum − (Vr(πₜ) − h(ξₜ))]
        violation  = Σᵢ max(0, (1/T) Σₜ [ξᵢₜ − Vgᵢ(πₜ)])

    Multiply by T for the sums. With no feasible policy, the first is −∞.
    """
    with jax.enable_x64(True):
        best = jax.device_get(solve(problem, cost))
        mean = jax.device_get(solve(problem, cost, algorithm, average=True, key=key).average)
    if best.status not in (Status.CONVERGED, Status.INFEASIBLE):
        raise ArithmeticError(f"the optimum was not found: {Status(int(best.status)).advice}")
    slack = problem._signs * mean.constraint_values - problem._bounds
    return Regrets(
        float(best.objective - (mean.reward_value - mean.cost)),
        float(np.maximum(mean.relaxation - slack, 0).sum()),
    )
