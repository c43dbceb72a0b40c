"""ResPG-PD, Algorithm 1 of Ding, Huan and Ribeiro (2024)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rescrl_jax.algorithms.primal_dual import Point, PrimalDual, counted
from rescrl_jax.kernels.pytrees import pytree
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.price import Price


class _State(NamedTuple):
    policy: Array
    relaxation: Array
    multiplier: Array
    warm_start: Array | None
    steps: Array | None


@pytree
@dataclass(frozen=True)
class ResPGPD(PrimalDual):
    """The resilient policy gradient primal-dual method: z ← move(z, G(z)).

    With η = 1/√T its average converges at the rate 1/√T (Theorem 3). Its last iterate may circle
    the optimum for ever. The arguments are those of `ResOPGPD`.
    """

    name = "ResPG-PD"
    # The plain step on ξ is unstable for h = α‖ξ‖² once η·α exceeds about this.
    _stable_up_to = 1.0

    def init(self, problem: CMDP, cost: Price, key: Array | None) -> _State:
        point, count = self._start(problem, key)
        guess = jnp.zeros_like(problem._signals[:, 0]) if problem._transitions.iterates else None
        return _State(*point, guess, count)

    def step(self, problem: CMDP, cost: Price, state: _State) -> _State:
        point = Point(*state[:3])
        gradient, guess = self._gradient(problem, cost, point, state.warm_start)
        point = self._move(problem, cost, point, gradient, state.steps)
        return _State(*point, guess, counted(state.steps))
