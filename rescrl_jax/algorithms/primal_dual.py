"""What the paper's two methods share: settings, initialisation and a stable step on ξ."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from rescrl_jax.algorithms.settings import first_policy, optax_promotion, with_checked_numbers
from rescrl_jax.aliases import ByConstraint, Scalar
from rescrl_jax.core.protocol import DEFAULT_WINDOW, STATIC, Algorithm, Hooks
from rescrl_jax.core.settings import BY_CONSTRAINT, for_constraints
from rescrl_jax.core.solution import Point
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost
from rescrl_jax.model.values import Evaluation

_MARGIN = 0.95  # just inside its stability bound, the paper's step converges very slowly


class _StepSizes(NamedTuple):
    policy: Array
    relaxation: Array  # () or (constraint,)
    multiplier: Array  # () or (constraint,)


@dataclass(frozen=True)
class PrimalDual(Algorithm):
    """The settings of both methods, which `ResOPGPD` describes."""

    step_size: Scalar
    steps: int = field(metadata=STATIC)
    _: KW_ONLY
    policy_step_size: Scalar | None = None
    relaxation_step_size: ByConstraint | None = field(default=None, metadata=BY_CONSTRAINT)
    multiplier_step_size: ByConstraint | None = field(default=None, metadata=BY_CONSTRAINT)
    schedule: Callable[[Array], Any] | None = field(default=None, metadata=STATIC)
    max_multiplier: Scalar | None = None
    tolerance: Scalar | None = None
    window: int = field(default=DEFAULT_WINDOW, metadata=STATIC)
    proximal: bool | None = field(default=None, metadata=STATIC)

    hooks = Hooks(
        check=lambda method: _checked(method), values_guess=lambda state: state.warm_start
    )
    _unstable_from: ClassVar[float]  # the η·α from which the paper's step on ξ is unstable

    def _is_proximal(self, cost: ScaledCost) -> bool:
        return bool(self.proximal) or cost.has_kink

    def _first_point(self, problem: Problem, key: Array | None) -> Point:
        zeros = jnp.zeros(len(problem.constraints))
        return Point(first_policy(problem, key), zeros, zeros)

    def _first_step_count(self) -> Array | None:
        """Steps are counted only for a schedule."""
        return None if self.schedule is None else jnp.int32(0)

    def _step_sizes(self, problem: Problem, step_count: Array | None) -> _StepSizes:
        """η for each of π, ξ and λ, at this point of the schedule."""
        with optax_promotion():
            factor = (
                1.0 if self.schedule is None or step_count is None else self.schedule(step_count)
            )

        def scheduled(override: Scalar | None) -> Array:
            return jnp.asarray(factor, float) * (self.step_size if override is None else override)

        settings = for_constraints(self, problem.constraint_names)
        return _StepSizes(
            policy=scheduled(self.policy_step_size),
            relaxation=scheduled(settings.relaxation_step_size),
            multiplier=scheduled(settings.multiplier_step_size),
        )

    def _explicit_cost_gradient(self, cost: ScaledCost, relaxation: Array) -> Scalar:
        """∇h(ξ), or 0 if a proximal step accounts for h instead."""
        return 0 if self._is_proximal(cost) else cost.gradient(relaxation)

    def _stabilised(
        self, cost: ScaledCost, stepped: Array, *, at: Array, step_size: Array
    ) -> Array:
        """Return `stepped`, the gradient step on ξ, or the proximal step that replaces it.

        By default it is replaced only where the paper's step is unstable. The proximal step then
        uses h's quadratic model around `at`, the gradient's ξ, which is exact for a quadratic cost.
        """
        if self._is_proximal(cost):
            return cost.prox(stepped, step_size)
        if self.proximal is not None:
            return stepped
        stiffness = step_size * cost.curvature(at)  # 2ηα
        is_unstable = (stiffness > 2 * _MARGIN * self._unstable_from) & jnp.isfinite(stiffness)
        damping = jnp.where(is_unstable, stiffness, 0)
        return (stepped + damping * at) * (1 / (1 + damping))


def _checked(method: PrimalDual) -> PrimalDual:
    if method.schedule is not None and not callable(method.schedule):
        raise ValueError(
            f"schedule is {method.schedule!r}, but must be an optax schedule or an rc.Schedule"
        )
    if method.proximal not in (None, False, True):
        raise ValueError(f"proximal is {method.proximal!r}, but must be True, False or None")
    return with_checked_numbers(
        method, "step_size", "policy_step_size", "max_multiplier", "tolerance"
    )


def next_warm_start(problem: Problem, values: Evaluation) -> Array | None:
    """Only an iterative linear solver can use the last state values."""
    return values.state_values if problem.footprint.iterates else None


def incremented(step_count: Array | None) -> Array | None:
    return None if step_count is None else step_count + 1
