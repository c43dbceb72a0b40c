"""The cost h(ξ) of relaxing the constraints.

Each cost has `value(ξ)` and `prox(point, step_size, bound)`, the ξ within ±bound that minimises
h(ξ) + ‖ξ − point‖²/(2·step_size). For the certificate, `_dual(λ, bound, guess)` gives λ capped at
h's steepest slope, and an upper bound on the largest −h(ξ) − λ·ξ. A general cost also takes the
`Box` in which it is finite.

`alpha`, the cost weight α, is one number or one per constraint: in order, or as a dict by name.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.aliases import AnyArray, Scalar
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.batching.traces import Trace
from rescrl_jax.batching.user_code import Recognised, compiled_for
from rescrl_jax.linalg.convex import Box, domain_box, minimize_in_box
from rescrl_jax.model import checks
from rescrl_jax.model.precision import on_device


class _Traits:
    """The properties of a cost that solvers need."""

    _has_kink = False  # a kink at 0: its slope is −α below 0, and it is flat above
    _is_general = False  # it may be any smooth convex function, so it needs Newton's method

    def _curvature(self) -> Any:
        """The diagonal of ∇²h, unless it is general."""
        return 0.0


@pytree
@dataclass(frozen=True)
class QuadraticCost(_Traits):
    """h(ξ) = Σ αᵢξᵢ², the paper's cost. Every constraint that binds is relaxed a little."""

    alpha: Any

    def value(self, relaxation: Array) -> Array:
        return (self.alpha * relaxation**2).sum(axis=0)

    def prox(self, point: Array, step_size: Scalar, bound: Scalar = np.inf) -> Array:
        return jnp.clip(point / (1 + 2 * step_size * self.alpha), -bound, bound)

    def _curvature(self) -> Any:
        return 2 * self.alpha

    def _dual(self, multiplier: Array, bound: Array, guess: Array) -> tuple[Array, Array]:
        xp = checks.array_module(multiplier, bound, self.alpha)
        capped = xp.minimum(multiplier, 2 * self.alpha * bound)
        return capped, (capped * (capped / xp.where(self.alpha > 0, 4 * self.alpha, 1))).sum(axis=0)


@pytree
@dataclass(frozen=True)
class LinearCost(_Traits):
    """h(ξ) = Σ αᵢ·max(−ξᵢ, 0). A constraint is met unless that costs more than αᵢ per unit."""

    alpha: Any
    _has_kink = True

    def value(self, relaxation: Array) -> Array:
        # Unlike `maximum`, this has the left derivative (the relaxing side's) at the kink.
        xp = checks.array_module(relaxation)
        return (self.alpha * xp.where(relaxation <= 0, -relaxation, 0)).sum(axis=0)

    def prox(self, point: Array, step_size: Scalar, bound: Scalar = np.inf) -> Array:
        moved = jnp.maximum(point, jnp.minimum(point + step_size * self.alpha, 0))
        return jnp.clip(moved, -bound, bound)

    def _dual(self, multiplier: Array, bound: Array, guess: Array) -> tuple[Array, Array]:
        xp = checks.array_module(multiplier, self.alpha)
        return xp.minimum(multiplier, self.alpha), xp.zeros((), multiplier.dtype)


@pytree
@dataclass(frozen=True)
class CustomCost(_Traits):
    """h(ξ) = α·fn(ξ), for a smooth convex JAX function of the whole vector with fn(0) = 0.

    If `fn` gives one term for each constraint, they are summed, each with its own α. It may be
    NaN or infinite outside an interval for each constraint, as a log barrier is. The relaxation
    then stays within those intervals.
    """

    fn: Callable[[Array], Array] = field(metadata={"static": True})
    alpha: Any = 1.0
    _is_general = True

    def value(self, relaxation: Array) -> Array:
        return jnp.sum(self.alpha * self.fn(relaxation))

    def prox(self, point: Array, step_size: Scalar, bound: Scalar = np.inf) -> Array:
        box = self._domain(jnp.full_like(point, bound, jnp.result_type(point, float)))
        return self._prox_in(point, step_size, box)

    def _domain(self, bound: Array) -> Box:
        """The part of |ξ| ≤ bound in which h is finite."""
        return domain_box(dataclasses.replace(self, alpha=1.0).value, bound)

    def _prox_in(self, point: Array, step_size: Scalar, box: Box) -> Array:
        def objective(relaxation: Array) -> Array:
            return self.value(relaxation) + jnp.sum((relaxation - point) ** 2 / (2 * step_size))

        return minimize_in_box(objective, point, box)

    def _dual(
        self, multiplier: Array, bound: Array, guess: Array, domain: Box
    ) -> tuple[Array, Array]:
        def loss(relaxation: Array) -> Array:
            return self.value(relaxation) + jnp.sum(multiplier * relaxation)

        best = minimize_in_box(loss, guess, domain)
        least, slopes = jax.value_and_grad(loss)(best)
        # The tangent plane bounds the minimiser's remaining error. One huge entry of a signal makes
        # the box huge, so slopes at the level of rounding error are dropped.
        gradient_sizes = jnp.sum(jnp.abs(jax.hessian(loss)(best) * best[None]), axis=1)
        noise = 16 * jnp.finfo(best.dtype).eps * (multiplier + gradient_sizes)
        slopes = jnp.where(jnp.abs(slopes) > noise, slopes, 0)
        return multiplier, jnp.sum(jnp.abs(slopes) * bound + slopes * best) - least


@pytree
@dataclass(frozen=True)
class NoRelaxation(_Traits):
    """Hold ξ at 0: every constraint is hard, as in an ordinary constrained MDP."""

    def value(self, relaxation: Array) -> Array:
        return checks.array_module(relaxation).zeros((), relaxation.dtype)

    def prox(self, point: Array, step_size: Scalar, bound: Scalar = np.inf) -> Array:
        return jnp.zeros_like(point)

    def _dual(self, multiplier: Array, bound: Array, guess: Array) -> tuple[Array, Array]:
        return multiplier, self.value(multiplier)


Cost = QuadraticCost | LinearCost | CustomCost | NoRelaxation


def recognised(cost: Cost, count: int) -> Recognised:
    """For `count` constraints. A user-defined function or subclass is identified by its trace."""
    if type(cost) in (QuadraticCost, LinearCost, NoRelaxation):
        return Recognised.of(cost, type(cost))

    def uses(cost: Cost, probes: Array) -> Any:
        cost = on_device(cost)
        # The built-in `prox` reads nothing but `value`.
        moved = None if type(cost) is CustomCost else cost.prox(*probes)
        return jax.jvp(jax.value_and_grad(cost.value), (probes[0],), (probes[1],)), moved

    shape = jax.ShapeDtypeStruct((3, count), jnp.result_type(float))
    return Recognised.of(cost, (type(cost), Trace(uses, cost, shape)))


def applied(function: Callable[..., Any], cost: Recognised, *arrays: AnyArray | Box) -> Any:
    """`function(cost, *arrays)`, jitted so that a general cost's loops are not recompiled."""
    if not cost.tree._is_general or checks.is_traced((cost, arrays)):
        return function(cost.tree, *arrays)
    return compiled_for(cost.code, _unwrapped, function)(cost, *arrays)


def _unwrapped(function: Callable[..., Any], cost: Recognised, *arrays: AnyArray | Box) -> Any:
    return function(cost.tree, *arrays)


def checked_cost(cost: object, names: Sequence[str]) -> Cost:
    """The cost with `alpha` as a checked array, for constraints of these names."""
    cost = with_checked_alpha(cost, names)
    if isinstance(cost, CustomCost):
        _check_function(cost, len(names))
    return cost


def with_checked_alpha(cost: object, names: Sequence[str]) -> Cost:
    cost = getattr(cost, "unscaled", cost)  # the one that an algorithm's step is given
    if not isinstance(cost, Cost):
        raise ValueError(
            f"the cost is {cost!r}, but must be a QuadraticCost, LinearCost, CustomCost or "
            "NoRelaxation"
        )
    if isinstance(cost, NoRelaxation):
        return cost
    alpha = checks.for_each(cost.alpha, names, "alpha", "weight")
    return dataclasses.replace(cost, alpha=alpha)


def _check_function(cost: CustomCost, count: int) -> None:
    if not callable(cost.fn):
        raise ValueError(f"CustomCost takes a function and then alpha, but got {cost.fn!r} first")
    plain = CustomCost(cost.fn)
    zeros = np.zeros(count)
    at_zero = applied(_terms, Recognised.of(plain, Trace(cost.fn, zeros)), zeros)
    if at_zero.shape not in (cost.alpha.shape, (count,)):
        raise ValueError(
            f"CustomCost's function gives shape {at_zero.shape}, but must give one term for each "
            "constraint, or one number if alpha is one number"
        )
    checks.require(abs(at_zero) <= 1e-6, at_zero, "CustomCost's fn(0)", "0. Subtract it from fn")


def _terms(cost: CustomCost, relaxation: Array) -> Array:
    return jnp.asarray(cost.fn(relaxation))
