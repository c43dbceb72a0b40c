"""A cost applied to one problem's constraints."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.aliases import AnyArray
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.batching.user_code import Recognised
from rescrl_jax.linalg.convex import minimize_in_box
from rescrl_jax.model import checks
from rescrl_jax.model.constrained import Constrained
from rescrl_jax.model.costs import Cost, NoRelaxation, QuadraticCost, applied, recognised


@pytree
@dataclass(frozen=True)
class ScaledCost:
    """h with the constraints' scales, over the box Ξ. Algorithms receive this as their `cost`."""

    recognised: Recognised  # the user's cost
    scale: Array  # (constraint,)
    bound: Array  # (constraint,) Ξ is |ξ| ≤ bound, which is 0 for a hard constraint
    hard: tuple[bool, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, problem: Constrained, cost: Cost) -> "ScaledCost":
        hard = tuple(rule.hard or isinstance(cost, NoRelaxation) for rule in problem._rules)
        bound = problem._widest_miss()
        xp = checks.array_module(bound, problem._units)
        is_hard = np.array(hard, bool)
        scale = xp.where(is_hard, 1, problem._units)
        return cls(recognised(cost, len(hard)), scale, xp.where(is_hard, 0, bound), hard)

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
        """How far each limit loosens for a unit of λ, and the λ at which it loosens without end.

        For a general cost this is only how it begins.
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
        """h(ξ)."""
        return applied(_value, self.recognised, relaxation / self.scale)

    def best_relaxation(self, slack: AnyArray) -> Any:
        """The cheapest ξ ≤ slack, with which a policy pays for the soft limits that it misses."""
        xp = checks.array_module(slack)
        if not self.is_general:
            return xp.where(np.array(self.hard, bool), 0, xp.minimum(slack, 0))
        scaled = self.project(slack) / self.scale, self.bound / self.scale
        return self.scale * applied(_least, self.recognised, *scaled)

    def gradient(self, relaxation: Array) -> Array:
        """∇h(ξ)."""
        return jax.grad(self.value)(relaxation)

    def curvature(self, relaxation: Array) -> Array:
        """(constraint,) a diagonal that bounds ∇²h(ξ) from above."""
        if type(self.unscaled) in (QuadraticCost, NoRelaxation):
            return self.unscaled._curvature() / self.scale**2
        return abs(jax.hessian(self.value)(relaxation)).sum(axis=1)

    def derivatives(self, relaxation: AnyArray) -> tuple[Any, Any]:
        """∇h(ξ) and ∇²h(ξ)."""
        return applied(_derivatives, self.recognised, relaxation, self.scale)

    def project(self, relaxation: AnyArray) -> Any:
        """The nearest point of Ξ."""
        return checks.array_module(relaxation, self.bound).clip(relaxation, -self.bound, self.bound)

    def prox(self, point: Array, step_size: Array) -> Array:
        """The ξ in Ξ that minimises h(ξ) + ‖ξ − point‖²/(2·step_size)."""
        scale = self.scale
        scaled = point / scale, step_size / scale**2, self.bound / scale
        return scale * applied(_prox, self.recognised, *scaled)

    def multiplier_step(
        self, multiplier: Array, slack: Array, step_size: Array
    ) -> tuple[Array, Array]:
        """A proximal step on the dual, with ξ eliminated: the next λ, and the ξ that it prices.

        With y = λ − step_size·Vg, ξ minimises h(ξ) + ‖(y + step_size·ξ)₊‖²/(2·step_size), and λ is
        (y + step_size·ξ)₊. For the quadratic cost that is y₊/(1 + step_size/2α).
        """
        stepped = multiplier - step_size * slack

        def price(relaxation: Array) -> Array:
            return jnp.maximum(stepped + step_size * relaxation, 0)

        def penalised(relaxation: Array) -> Array:
            return self.value(relaxation) + jnp.sum(price(relaxation) ** 2 / (2 * step_size))

        relaxation = self.prox(-jnp.maximum(stepped, 0) / step_size, 1 / step_size)
        if self.is_general:  # which may gain from tightening a limit that is met
            relaxation = minimize_in_box(penalised, relaxation, self.bound)
        return price(relaxation), relaxation

    def dual(self, multiplier: AnyArray, guess: AnyArray) -> tuple[Any, Any]:
        """A λ for the dual bound, and an upper bound on the largest −h(ξ) − λ·ξ over Ξ.

        A multiplier above h's steepest slope only loosens the bound, so it is cut down to that.
        """
        scale = self.scale
        xp = checks.array_module(multiplier, scale)
        scaled = multiplier * scale, self.bound / scale, guess / scale
        capped, conjugate = applied(_dual, self.recognised, *scaled)
        return xp.where(np.array(self.hard, bool), multiplier, capped / scale), conjugate


def _value(cost: Cost, *arrays: Array) -> Array:
    return cost.value(*arrays)


def _least(cost: Cost, upper: Array, bound: Array) -> Array:
    return minimize_in_box(cost.value, 0 * upper, bound, upper)


def _prox(cost: Cost, *arrays: Array) -> Array:
    return cost.prox(*arrays)


def _dual(cost: Cost, *arrays: Array) -> tuple[Array, Array]:
    return cost._dual(*arrays)


def _derivatives(cost: Cost, relaxation: Array, scale: Array) -> tuple[Array, Array]:
    def value(relaxation: Array) -> Array:
        return cost.value(relaxation / scale)

    return jax.grad(value)(relaxation), jax.hessian(value)(relaxation)
