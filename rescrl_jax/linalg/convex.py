"""Minimising a smooth convex function of a few variables."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.linalg.pivoted import solve_pivoted

_MOST_STEPS = 200
_MOST_HALVINGS = 100


def line_search(slope: Callable[[Array], Array], length: Array) -> Array:
    """The whole step if it certainly descends, or else the minimum along it, by bisection.

    `slope(t)` is the derivative along the step. By convexity the change is at most
    t/2·(slope(t/2) + slope(t)), which stays accurate where differences of values round to 0.
    """
    zero = jnp.zeros_like(length)
    tolerance = jnp.finfo(length.dtype).eps ** 0.75
    too_long = (slope(zero) < 0) & jnp.isfinite(length) & ~(slope(length / 2) + slope(length) <= 0)

    def halve(bracket: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, count = bracket
        middle = (low + high) / 2
        falling = slope(middle) <= 0
        return jnp.where(falling, middle, low), jnp.where(falling, high, middle), count + 1

    def wide(bracket: tuple[Array, Array, Array]) -> Array:
        low, high, count = bracket
        return (high - low > tolerance * high) & (count < _MOST_HALVINGS)

    first = jnp.where(too_long, zero, length), length, jnp.int32(0)
    return lax.while_loop(wide, halve, first)[0]


def room(point: Array, direction: Array, lower: Array, upper: Array) -> Array:
    """How far each coordinate can go along `direction` before it meets its bound."""
    distance = jnp.where(direction < 0, lower, upper) - point
    return jnp.where(direction == 0, jnp.inf, jnp.maximum(distance / direction, 0))


def minimize_in_box(
    function: Callable[[Array], Array], start: Array, bound: Array, upper: Array | None = None
) -> Array:
    """The minimum over |x| ≤ bound, and x ≤ `upper` if that is given, within the box.

    Its derivatives are those of the optimality conditions, and not of the search.
    """
    top = bound if upper is None else upper

    def residual(point: Array) -> Array:
        slopes = jax.grad(function)(point)
        at_bottom = (point <= -bound) & (slopes >= 0)
        at_top = (point >= top) & (slopes <= 0)
        return jnp.where(at_bottom, point + bound, jnp.where(at_top, point - top, slopes))

    def solve_linear(product: Callable[[Array], Array], rhs: Array) -> Array:
        return jnp.linalg.pinv(jax.jacfwd(product)(jnp.zeros_like(rhs)), rtol=0) @ rhs

    def search(_: object, start: Array) -> Array:
        return _projected_newton(function, start, bound, upper)

    return lax.custom_root(residual, start, search, solve_linear) if start.size else start


def _projected_newton(
    function: Callable[[Array], Array], start: Array, bound: Array, upper: Array | None
) -> Array:
    top = bound if upper is None else upper
    gradient = jax.grad(function)
    limits = jnp.finfo(start.dtype)

    def newton(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        point, _, steps = search
        slopes = gradient(point)

        def blocked(direction: Array) -> Array:
            return ((point <= -bound) & (direction <= 0)) | ((point >= top) & (direction >= 0))

        free = ~blocked(-slopes)
        hessian = jnp.where(free[:, None] & free[None], jax.hessian(function)(point), 0)
        # Where the function is flat, the ridge makes the step as long as the box is wide.
        ridge = jnp.abs(slopes) / (2 * bound) + 16 * limits.eps * jnp.diag(hessian) + limits.tiny
        matrix = hessian + jnp.diag(jnp.where(free, ridge, 1))
        direction = solve_pivoted(matrix, jnp.where(free, -slopes, 0))
        direction = jnp.where(blocked(direction), 0, direction)
        max_lengths = room(point, direction, -bound, top)
        length = line_search(
            lambda t: jnp.sum(gradient(point + t * direction) * direction),
            jnp.min(max_lengths, initial=1),
        )
        moved = jnp.where(
            max_lengths <= length, jnp.sign(direction) * bound, point + length * direction
        )
        moved = moved if upper is None else jnp.minimum(moved, upper)
        moving = jnp.any(jnp.abs(moved - point) > 4 * limits.eps * jnp.abs(point))
        return moved, moving, steps + 1

    def unfinished(search: tuple[Array, Array, Array]) -> Array:
        _, moving, steps = search
        return moving & (steps < _MOST_STEPS)

    first = (jnp.clip(start, -bound, top), jnp.bool_(True), jnp.int32(0))
    return lax.while_loop(unfinished, newton, first)[0]
