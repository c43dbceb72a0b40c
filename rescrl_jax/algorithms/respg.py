"""ResPG-PD, Algorithm 1 of Ding, Huan and Ribeiro (2024)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from rescrl_jax.algorithms.primal_dual import PrimalDual, counted
from rescrl_jax.algorithms.settings import fitted
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.core.solution import Point
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.interface import criterion_of, footprint_of
from rescrl_jax.model.scaled_cost import ScaledCost


class _State(NamedTuple):
    policy: Array
    relaxation: Array
    multiplier: Array
    warm_start: Array | None  # the last state values, if the kernel iterates from a guess
    steps: Array | None  # taken so far, if a schedule needs them


@pytree
@dataclass(frozen=True)
class ResPGPD(PrimalDual):
    """The resilient policy gradient primal-dual method: z ← move(z, G(z)).

    With η = 1/√T its average converges at the rate 1/√T (Theorem 3). Its last iterate may circle
    the optimum for ever. The arguments are those of `ResOPGPD`.
    """

    name = "ResPG-PD"
    _unstable_from = 1.0

    def init(self, problem: CMDP, cost: Any, key: Array | None) -> _State:
        problem, cost = fitted(problem, cost)
        return self.start_from(problem, cost, key, self._first_point(problem, key))

    def start_from(self, problem: CMDP, cost: ScaledCost, key: Array | None, point: Any) -> _State:
        guess = None
        if footprint_of(problem).iterates:
            guess = jnp.zeros_like(criterion_of(problem).signals[:, 0])
        return _State(point.policy, point.relaxation, point.multiplier, guess, self._no_steps)

    def step(self, problem: CMDP, cost: Any, state: _State) -> _State:
        problem, cost = fitted(problem, cost)
        point = Point(*state[:3])
        gradient, guess = self._gradient(problem, cost, point, state.warm_start)
        point = self._move(problem, cost, point, gradient, point, state.steps)
        return _State(*point, guess, counted(state.steps))
