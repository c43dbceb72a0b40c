"""Minimising a smooth convex function of a few variables."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.kernels.pivoted import solve_pivoted

_MOST_STEPS = 200


def backtrack(slope: Callable[[Array], Array], length: Array) -> Array:
    """Halve a step until it certainly descends. `slope(t)` is the derivative along the step.

    By convexity the change is at most t/2·(slope(t/2) + slope(t)). Slopes stay accurate near the
    minimum, where differences of values are lost to rounding.
    """

    def too_long(trial: tuple[Array, Array]) -> Array:
        length, halvings = trial
        return ~(slope(length / 2) + slope(length) <= 0) & (halvings < _MOST_STEPS)

    return lax.while_loop(too_long, lambda t: (t[0] / 2, t[1] + 1), (length, jnp.int32(0)))[0]


def room(point: Array, direction: Array, lower: Array, upper: Array) -> Array:
    """How far each coordinate can go along `direction` before it meets its bound."""
    distance = jnp.where(direction < 0, lower, upper) - point
    return jnp.where(direction == 0, jnp.inf, jnp.maximum(distance / direction, 0))


def minimize_in_box(function: Callable[[Array], Array], start: Array, bound: Array) -> Array:
    """Projected Newton steps over |x| ≤ bound."""
    gradient = jax.grad(function)
    limits = jnp.finfo(start.dtype)

    def newton(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        point, _, steps = search
        slopes = gradient(point)

        def blocked(direction: Array) -> Array:
            return ((point <= -bound) & (direction <= 0)) | ((point >= bound) & (direction >= 0))

        free = ~blocked(-slopes)
        curvature = jnp.where(free[:, None] & free[None], jax.hessian(function)(point), 0)
        # Where the function is flat, the ridge makes the step as long as the box is wide.
        ridge = jnp.abs(slopes) / (2 * bound) + 16 * limits.eps * jnp.diag(curvature) + limits.tiny
        matrix = curvature + jnp.diag(jnp.where(free, ridge, 1))
        direction = solve_pivoted(matrix, jnp.where(free, -slopes, 0))
        direction = jnp.where(blocked(direction), 0, direction)
        reach = room(point, direction, -bound, bound)
        length = backtrack(
            lambda t: jnp.sum(gradient(point + t * direction) * direction),
            jnp.min(reach, initial=1),
        )
        moved = jnp.where(reach <= length, jnp.sign(direction) * bound, point + length * direction)
        moving = jnp.any(jnp.abs(moved - point) > 4 * limits.eps * jnp.abs(point))
        return moved, moving, steps + 1

    first = (jnp.clip(start, -bound, bound), jnp.bool_(True), jnp.int32(0))
    return lax.while_loop(lambda s: s[1] & (s[2] < _MOST_STEPS), newton, first)[0]
