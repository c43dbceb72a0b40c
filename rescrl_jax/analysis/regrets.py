"""The regrets of the paper's Theorem 3."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from rescrl_jax.analysis.values import precisely
from rescrl_jax.core.protocol import Algorithm
from rescrl_jax.core.solution import Status
from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.interface import constraints_of
from rescrl_jax.solve import solve


class Regrets(NamedTuple):
    optimality: float
    violation: float


def regrets(
    problem: CMDP, cost: Cost, algorithm: Algorithm, *, key: Array | None = None
) -> Regrets:
    """Theorem 3's two regrets, over every step t = 0 … T−1 of one run.

        optimality = (1/T) Σₜ [optimum − (Vr(πₜ) − h(ξₜ))]
        violation  = Σᵢ max(0, (1/T) Σₜ [ξᵢₜ − Vgᵢ(πₜ)])

    Multiply by T for the sums. With no feasible policy, the first is −∞.
    """

    def both(problem: CMDP, cost: Cost, algorithm: Algorithm, key: Array | None) -> Any:
        mean = solve(problem, cost, algorithm, average=True, key=key).average
        return solve(problem, cost), mean

    best, mean = precisely(both, problem, cost, algorithm, key)
    slack = constraints_of(problem).signs * mean.constraint_values - constraints_of(problem).bounds
    optimality = best.objective - (mean.reward_value - mean.cost)
    violation = (mean.relaxation - slack).clip(min=0).sum()
    found = (best.status != Status.NOT_CONVERGED.value) & (best.status != Status.NONFINITE.value)
    if checks.is_traced((best, mean)):
        return Regrets(jnp.where(found, optimality, jnp.nan), violation)  # type: ignore[arg-type]
    if not found:
        raise ArithmeticError(f"the optimum was not found: {Status(int(best.status)).advice}")
    return Regrets(float(optimality), float(violation))
