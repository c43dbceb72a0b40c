"""ResOPG-PD, Algorithm 2 of Ding, Huan and Ribeiro (2024)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array

from rescrl_jax.algorithms.primal_dual import PrimalDual, counted
from rescrl_jax.algorithms.settings import fitted
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.core.solution import Point
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.scaled_cost import ScaledCost


class _State(NamedTuple):
    policy: Array  # ẑ, which is reported
    relaxation: Array
    multiplier: Array
    played: Point  # z, which is evaluated and averaged
    gradient: Point  # G(z)
    warm_start: Array | None  # z's state values, if the kernel iterates from a guess
    steps: Array | None  # taken so far, if a schedule needs them


@pytree
@dataclass(frozen=True)
class ResOPGPD(PrimalDual):
    """The optimistic method: z ← move(ẑ, G_old); G_old ← G(z); ẑ ← move(ẑ, G_old).

    For a small enough η, the last iterate ẑ converges (Theorem 4).

    Args:
        step_size: η.
        steps: T.
        policy_step_size: η for π alone. `relaxation_step_size` and `multiplier_step_size` are
            the same for ξ and λ, and may have a value for each constraint, in order or by name.
        schedule: a `Schedule` or an optax one: a factor on every step size, by the step's number.
        max_multiplier: an upper bound on λ.
        tolerance: for the status. The default is 1e-6 in float64 and 1e-4 in float32.
        window: the range of ξ is kept over this many last steps.
        proximal: move ξ by a proximal step, which is stable at any α. By default it takes the
            paper's step wherever η·α lets that be stable. With `LinearCost` it never does.
    """

    name = "ResOPG-PD"
    _unstable_from = 1 / 3

    def init(self, problem: CMDP, cost: Any, key: Array | None) -> _State:
        problem, cost = fitted(problem, cost)
        return self.start_from(problem, cost, key, self._first_point(problem, key))

    def start_from(self, problem: CMDP, cost: ScaledCost, key: Array | None, point: Any) -> _State:
        played = Point(point.policy, point.relaxation, point.multiplier)
        return _State(*played, played, *self._gradient(problem, cost, played, None), self._no_steps)

    def step(self, problem: CMDP, cost: Any, state: _State) -> _State:
        problem, cost = fitted(problem, cost)
        reported = Point(*state[:3])
        played = self._move(problem, cost, reported, state.gradient, state.played, state.steps)
        gradient, guess = self._gradient(problem, cost, played, state.warm_start)
        reported = self._move(problem, cost, reported, gradient, played, state.steps)
        return _State(*reported, played, gradient, guess, counted(state.steps))
