"""The gradient and the projected step that the paper's two methods share."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from rescrl_jax.algorithms.settings import first_policy, optax_promotion, with_checked_numbers
from rescrl_jax.core.protocol import DEFAULT_WINDOW, STATIC, Hooks
from rescrl_jax.core.settings import BY_CONSTRAINT, for_constraints
from rescrl_jax.core.solution import Point
from rescrl_jax.linalg.simplex import ascend
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.evaluation import evaluate_rows
from rescrl_jax.model.interface import constraints_of, footprint_of
from rescrl_jax.model.scaled_cost import ScaledCost

_MARGIN = 0.95  # just inside its limit, the paper's step is stable but all but stands still


@dataclass(frozen=True)
class PrimalDual:
    """The settings of both methods, which `ResOPGPD` describes."""

    step_size: Any
    steps: int = field(metadata=STATIC)
    _: KW_ONLY
    policy_step_size: Any = None
    relaxation_step_size: Any = field(default=None, metadata=BY_CONSTRAINT)
    multiplier_step_size: Any = field(default=None, metadata=BY_CONSTRAINT)
    schedule: Callable[[Array], Any] | None = field(default=None, metadata=STATIC)
    max_multiplier: Any = None
    tolerance: Any = None
    window: int = field(default=DEFAULT_WINDOW, metadata=STATIC)
    proximal: bool | None = field(default=None, metadata=STATIC)

    hooks = Hooks(
        check=lambda method: _checked(method), values_guess=lambda state: state.warm_start
    )
    _unstable_from: ClassVar[float]  # the η·α from which the paper's step on ξ is unstable

    def _is_proximal(self, cost: ScaledCost) -> bool:
        return bool(self.proximal) or cost.has_kink

    def _first_point(self, problem: CMDP, key: Array | None) -> Point:
        zeros = jnp.zeros(len(constraints_of(problem)))
        return Point(first_policy(problem, key), zeros, zeros)

    @property
    def _no_steps(self) -> Array | None:
        """A count of steps, if the schedule needs one."""
        return None if self.schedule is None else jnp.int32(0)

    def _gradient(
        self, problem: CMDP, cost: ScaledCost, at: Point, guess: Array | None
    ) -> tuple[Point, Array | None]:
        """G(z) = (Q of r + λ·u, −∇h(ξ) − λ, Vg − ξ), and a guess for the next evaluation."""
        values = evaluate_rows(problem, at.policy, guess)
        # A proximal step takes care of h by itself.
        slope = 0 if self._is_proximal(cost) else cost.gradient(at.relaxation)
        gradient = Point(
            values.lagrangian_action_values(at.multiplier),
            -slope - at.multiplier,
            values.slack - at.relaxation,
        )
        return gradient, values.state_values if footprint_of(problem).iterates else None

    def _move(
        self,
        problem: CMDP,
        cost: ScaledCost,
        point: Point,
        gradient: Point,
        at: Point,
        count: Array | None,
    ) -> Point:
        """A projected step from `point` along G(`at`): up it in π and ξ, and down it in λ."""
        with optax_promotion():
            factor = 1.0 if self.schedule is None or count is None else self.schedule(count)
        sized = for_constraints(self, problem.constraint_names)
        for_policy, for_relaxation, for_multiplier = (
            jnp.asarray(factor, float) * (self.step_size if own is None else own)
            for own in (
                self.policy_step_size,
                sized.relaxation_step_size,
                sized.multiplier_step_size,
            )
        )
        relaxation = point.relaxation + for_relaxation * gradient.relaxation
        if self._is_proximal(cost):
            relaxation = cost.prox(relaxation, for_relaxation)
        elif self.proximal is None:
            relaxation = self._stabilised(cost, relaxation, at.relaxation, for_relaxation)
        return Point(
            ascend(point.policy, for_policy, gradient.policy, problem.action_mask),
            cost.project(relaxation),
            jnp.clip(
                point.multiplier - for_multiplier * gradient.multiplier, 0, self.max_multiplier
            ),
        )

    def _stabilised(self, cost: ScaledCost, moved: Array, at: Array, step_size: Array) -> Array:
        """The paper's step on ξ where it is stable, and elsewhere the proximal one.

        That is taken on h's quadratic model around `at`, which for the quadratic cost is h itself.
        """
        stiffness = step_size * cost.curvature(at)  # 2ηα
        is_unstable = (stiffness > 2 * _MARGIN * self._unstable_from) & jnp.isfinite(stiffness)
        damping = jnp.where(is_unstable, stiffness, 0)
        return (moved + damping * at) * (1 / (1 + damping))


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


def counted(count: Array | None) -> Array | None:
    return None if count is None else count + 1
