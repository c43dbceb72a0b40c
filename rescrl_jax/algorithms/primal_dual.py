"""The gradient and the projected step that the paper's two methods share."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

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
    proximal: bool = field(default=False, metadata=STATIC)

    def _is_proximal(self, cost: ScaledCost) -> bool:
        return self.proximal or cost.has_kink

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
        self, problem: CMDP, cost: ScaledCost, point: Point, gradient: Point, count: Array | None
    ) -> Point:
        """A projected step: up the gradient in π and ξ, and down it in λ."""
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
        proximal = self._is_proximal(cost)
        return Point(
            ascend(point.policy, for_policy, gradient.policy, problem.action_mask),
            cost.prox(relaxation, for_relaxation) if proximal else cost.project(relaxation),
            jnp.clip(
                point.multiplier - for_multiplier * gradient.multiplier, 0, self.max_multiplier
            ),
        )


def _checked(method: PrimalDual) -> PrimalDual:
    if method.schedule is not None and not callable(method.schedule):
        raise ValueError(
            f"schedule is {method.schedule!r}, but must be an optax schedule or an rc.Schedule"
        )
    return with_checked_numbers(
        method, "step_size", "policy_step_size", "max_multiplier", "tolerance"
    )


def hooks_with(stable_up_to: float) -> Hooks:
    return Hooks(
        check=_checked, values_guess=lambda state: state.warm_start, stable_up_to=stable_up_to
    )


def counted(count: Array | None) -> Array | None:
    return None if count is None else count + 1
