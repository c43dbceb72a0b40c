"""`Exact`, as the loop sees it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from rescrl_jax.algorithms.exact.columns import generate_columns, mixed_policy
from rescrl_jax.algorithms.settings import fitted, with_checked_numbers
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.core.protocol import Hooks, tolerance_of
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.costs import CustomCost


class _State(NamedTuple):
    policy: Array
    relaxation: Array
    multiplier: Array
    warm_start: Array  # the values of the last policy that was evaluated
    evaluations: Array


def _checked(exact: "Exact") -> "Exact":
    return exact if exact.tolerance is None else with_checked_numbers(exact, "tolerance")


@pytree
@dataclass(frozen=True)
class Exact:
    """Solve to the optimum, with nothing to tune.

    If the hard constraints cannot be met, the status is INFEASIBLE, the policy has the least total
    shortfall (each as a share of its threshold), and the constraints that conflict have positive
    multipliers. `jax.grad` of the objective works, by the envelope theorem.

    Args:
        tolerance: of the certificate. The default is 1e-9 in float64 and 1e-4 in float32.
    """

    tolerance: Any = None

    name = "Exact"
    hooks = Hooks(
        check=_checked,
        direct=True,
        uses_key=False,
        tolerances=(1e-4, 1e-9),
        values_guess=lambda state: state.warm_start,
        work=lambda state: state.evaluations,
    )

    def init(self, problem: CMDP, cost: Any, key: Array | None) -> _State:
        problem, cost = fitted(problem, cost)
        search = generate_columns(problem, cost, tolerance_of(self))
        relaxation = search.master.relaxation
        if not isinstance(cost.unscaled, CustomCost):
            # Tightening gains nothing, though at α = 0 it also costs nothing.
            relaxation = jnp.minimum(relaxation, 0)
        return _State(
            mixed_policy(problem, search),
            cost.project(relaxation),
            jnp.maximum(search.master.duals[1:], 0),
            search.values,
            search.rounds,
        )

    # The loop uses neither of these. They let a loop written by hand treat all algorithms alike.
    steps = 0

    def step(self, problem: CMDP, cost: Any, state: _State) -> _State:
        return state
