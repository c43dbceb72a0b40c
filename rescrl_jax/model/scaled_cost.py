"""A cost applied to one problem's constraints."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.aliases import AnyArray, Scalar
from rescrl_jax.batching.lanes import like_lanes
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.batching.user_code import Recognised
from rescrl_jax.linalg.convex import Box, minimize_in_box
from rescrl_jax.model import checks
from rescrl_jax.model.constrained import Constrained
from rescrl_jax.model.costs import (
    Cost,
    CustomCost,
    NoRelaxation,
    QuadraticCost,
    applied,
    recognised,
)


class OutsideDomainError(ValueError):
    """The best relaxation is outside the box in which the cost is finite."""


@pytree
@dataclass(frozen=True)
class ScaledCost:
    """h with the constraints' scales, over the box Ξ. Algorithms receive this as their `cost`."""

    recognised: Recognised  # the user's cost
    scale: Array  # (constraint,)
    bound: Array  # (constraint,) Ξ is |ξ| ≤ bound, which is 0 for a hard constraint
    hard: tuple[bool, ...] = field(metadata={"static": True})
    domain: Any = None  # for a general cost, the `Box` within Ξ in which it is finite

    @classmethod
    def of(cls, problem: Constrained, cost: Cost) -> "ScaledCost":
        hard = tuple(rule.hard or isinstance(cost, NoRelaxation) for rule in problem._rules)
        bound = problem._widest_miss()
        xp = checks.array_module(bound, problem.constraints.units)
        is_hard = np.array(hard, bool)
        scale = xp.where(is_hard, 1, problem.constraints.units)
        bound = xp.where(is_hard, 0, bound)
        known = recognised(cost, len(hard))
        if not cost._is_general:
            return cls(known, scale, bound, hard)
        domain = applied(_domain, known, bound, scale)
        return cls(known, scale, bound, hard, domain if xp is jnp else _in_numpy(domain))

    @property
    def unscaled(self) -> Cost:
        return self.recognised.tree

    @property
    def has_kink(self) -> bool:
        return self.unscaled._has_kink

    @property
    def is_general(self) -> bool:
        """Whether it is neither quadratic nor linear."""
        return self.unscaled._is_general

    def responses(self) -> tuple[np.ndarray, np.ndarray]:
        """Each constraint's relaxation per unit of λ, and the λ at which it becomes unbounded.

        For a general cost this is a local approximation at ξ = 0.
        """
        cost: Any = self.unscaled
        soft = ~np.array(self.hard, bool)
        zeros = np.zeros(len(self.hard))
        curvature = cost._curvature() / self.scale**2
        if self.is_general and soft.any():
            curvature = np.asarray(self.derivatives(zeros)[1]).diagonal()
        slopes = cost.alpha / self.scale if self.has_kink else 0
        inverse_curvature = np.divide(1, curvature, out=zeros, where=soft & (curvature > 0))
        return inverse_curvature, np.where(soft & (curvature <= 0), slopes, np.inf)

    def value(self, relaxation: AnyArray) -> Any:
        """h(ξ), which is infinite outside its domain."""
        value = applied(_value, self.recognised, relaxation / self.scale)
        if not self.is_general:
            return value
        xp = checks.array_module(value, self.domain)
        return xp.where(self.is_outside(relaxation).any(), np.inf, value)

    def is_outside(self, relaxation: AnyArray) -> Any:
        """(constraint,) whether ξ is past an edge of a general cost's domain."""
        lower, upper = self.domain
        is_below = (relaxation < lower) & (lower > -self.bound)
        return is_below | ((relaxation > upper) & (upper < self.bound))

    def require_inside(self, relaxation: np.ndarray) -> None:
        """For the relaxation that is best under `extended_value`."""
        if self.is_general and self.is_outside(relaxation).any():
            index = self.is_outside(relaxation).argmax()
            raise OutsideDomainError(
                "the optimum is not inside the cost's domain, taken as a box on which CustomCost's "
                f"function is finite and convex. For constraint {index} the box ends at a "
                f"relaxation of {self.project(relaxation)[index]:.6g}, but the best policy needs "
                f"{relaxation[index]:.6g}. Widen the function's domain, or change the thresholds."
            )

    def extended_value(self, relaxation: AnyArray) -> Any:
        """h, continued along its tangent outside its domain, where a solver may have to start."""
        if not self.is_general:
            return self.value(relaxation)
        nearest = self.project(relaxation)
        xp = checks.array_module(nearest)
        beyond = self.derivatives(nearest)[0] * (relaxation - nearest)
        return self.value(nearest) + xp.where(self.is_outside(relaxation), beyond, 0).sum()

    def best_relaxation(self, slack: AnyArray) -> Any:
        """The cheapest ξ ≤ slack: the relaxation that covers the violated soft constraints."""
        xp = checks.array_module(slack)
        if not self.is_general:
            return xp.where(np.array(self.hard, bool), 0, xp.minimum(slack, 0))
        box = Box(self.domain.lower, self.project(slack))
        best = self.project(self.scale * applied(_least, self.recognised, self._in_units(box)))
        is_too_low = self.is_outside(slack) & (slack < 0)
        return checks.array_module(best, slack).where(is_too_low, slack, best)

    def gradient(self, relaxation: Array) -> Array:
        """∇h(ξ)."""
        return jax.grad(self.value)(relaxation)

    def curvature(self, relaxation: Array) -> Array:
        """(constraint,) a diagonal that bounds ∇²h(ξ) from above."""
        if type(self.unscaled) in (QuadraticCost, NoRelaxation):
            return self.unscaled._curvature() / self.scale**2
        return abs(jax.hessian(self.value)(relaxation)).sum(axis=1)

    def derivatives(self, relaxation: AnyArray) -> tuple[Any, Any]:
        """The gradient and the Hessian of `extended_value`."""
        if not self.is_general:
            return applied(_derivatives, self.recognised, relaxation, self.scale)
        outside = self.is_outside(relaxation)
        nearest = checks.array_module(outside).where(outside, self.project(relaxation), relaxation)
        slopes, hessian = applied(_derivatives, self.recognised, nearest, self.scale)
        xp = checks.array_module(nearest)
        return slopes, xp.where(outside[:, None] | outside[None], 0, hessian)

    def project(self, relaxation: AnyArray) -> Any:
        """The nearest point of Ξ that is in h's domain."""
        box = self.domain or (-self.bound, self.bound)
        return checks.array_module(relaxation, box).clip(relaxation, *box)

    def _in_units(self, box: Box) -> Box:
        return Box(box.lower / self.scale, box.upper / self.scale)

    def prox(self, point: Array, step_size: Scalar) -> Array:
        """The ξ in Ξ that minimises h(ξ) + ‖ξ − point‖²/(2·step_size)."""
        scale = self.scale
        scaled = point / scale, step_size / scale**2
        if type(self.unscaled).prox is not CustomCost.prox:
            return scale * applied(_prox, self.recognised, *scaled, self.bound / scale)
        box = self._in_units(self.domain)
        return self.project(scale * applied(CustomCost._prox_in, self.recognised, *scaled, box))

    def multiplier_step(
        self, multiplier: Array, slack: Array, step_size: Array
    ) -> tuple[Array, Array]:
        """A proximal step on the dual, with ξ eliminated: the next λ, and the corresponding ξ.

        With y = λ − step_size·Vg, ξ minimises h(ξ) + ‖(y + step_size·ξ)₊‖²/(2·step_size), and λ is
        (y + step_size·ξ)₊. For the quadratic cost that is y₊/(1 + step_size/2α).
        """
        stepped = multiplier - step_size * slack

        def price(relaxation: Array) -> Array:
            return jnp.maximum(stepped + step_size * relaxation, 0)

        def penalised(relaxation: Array) -> Array:
            return self.value(relaxation) + jnp.sum(price(relaxation) ** 2 / (2 * step_size))

        relaxation = self.prox(-jnp.maximum(stepped, 0) / step_size, 1 / step_size)
        if self.is_general:  # which may gain from tightening a constraint that is met
            relaxation = minimize_in_box(penalised, relaxation, self.domain)
        return price(relaxation), relaxation

    def multiplier_slopes(self, multiplier: Array, relaxation: Array, step_size: Array) -> Array:
        """(constraint,) ∂λ/∂y in `multiplier_step`, from its results. A general cost's is rough."""
        is_fixed = relaxation <= self.project(jnp.full_like(relaxation, -jnp.inf))
        is_fixed |= self.has_kink & (relaxation >= 0)
        curvature = 0 * relaxation if self.has_kink else self.curvature(relaxation)
        is_fixed |= ~jnp.isfinite(curvature)
        slopes = jnp.where(is_fixed, 1, curvature / (curvature + step_size))
        return jnp.where(multiplier > 0, slopes, 0)

    def dual(self, multiplier: AnyArray, guess: AnyArray) -> tuple[Any, Any]:
        """A λ for the dual bound, and an upper bound on the largest −h(ξ) − λ·ξ over Ξ.

        A multiplier above h's steepest slope only loosens the bound, so it is capped there.
        """
        scale = self.scale
        xp = checks.array_module(multiplier, scale)
        scaled: list[Any] = [multiplier * scale, self.bound / scale, guess / scale]
        scaled += [self._in_units(self.domain)] if self.is_general else []
        capped, conjugate = applied(_dual, self.recognised, *scaled)
        hard = like_lanes(np.array(self.hard, bool), multiplier)
        return xp.where(hard, multiplier, capped / scale), conjugate


def _value(cost: Cost, *arrays: Array) -> Array:
    return cost.value(*arrays)


def _domain(cost: CustomCost, bound: Array, scale: Array) -> Box:
    in_units = jnp.asarray(bound / scale)
    lower, upper = cost._domain(in_units)
    # An unrestricted side must equal the bound exactly, despite rounding in the scaling.
    return Box(
        lower=jnp.where(lower > -in_units, lower * scale, -bound),
        upper=jnp.where(upper < in_units, upper * scale, bound),
    )


def _in_numpy(box: Box) -> Box:
    """For the host's solvers, unless the cost is traced."""
    return box if checks.is_traced(box) else jax.device_get(box)


def _least(cost: Cost, box: Box) -> Array:
    return minimize_in_box(cost.value, jnp.zeros_like(box.upper), box)


def _prox(cost: Cost, *arrays: Array) -> Array:
    return cost.prox(*arrays)


def _dual(cost: Cost, *arrays: Any) -> tuple[Array, Array]:
    return cost._dual(*arrays)


def _derivatives(cost: Cost, relaxation: Array, scale: Array) -> tuple[Array, Array]:
    def value(relaxation: Array) -> Array:
        return cost.value(relaxation / scale)

    return jax.grad(value)(relaxation), jax.hessian(value)(relaxation)
