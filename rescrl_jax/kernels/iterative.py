"""Solving x = rhs + γ·Px by warm-started iteration, to a checked residual.

Arrays are (state, column, lane). Each column of each lane ends when its own residual is small, so
its answer does not depend on the others.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_SWEEPS = 4  # in a round, besides the one that checks the residual
_KRYLOV_STEPS = 40
_ERROR = 1e-12  # as a share of the largest possible value

Operator = Callable[[Array], Array]


class _Search(NamedTuple):
    point: Array
    residual: Array
    size: Array  # (1, column, lane) of the residual


def _where(condition: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


class System:
    """The equations, scaled so that each column of `rhs` has size 1. `chain` multiplies by P."""

    def __init__(self, chain: Operator, discount: Array, rhs: Array, transpose: bool) -> None:
        self._chain, self._discount, self._transpose = chain, discount[None, None], transpose
        unit = self._norm(rhs)
        self._unit = jnp.where(unit > 0, unit, 1)
        self._rhs = rhs / self._unit
        self._epsilon = float(jnp.finfo(rhs.dtype).eps)
        self._target = jnp.maximum(_ERROR, 4 * self._epsilon / (1 - self._discount))

    def solve(self, guess: Array | None) -> Array:
        """The solution, or NaN if the residual cannot be brought down.

        Plain sweeps always contract. When they are slow, BiCGStab is tried, and kept only if it
        does better than they are sure to.
        """
        discount = self._discount
        # Plain sweeps alone reach rounding error in this many rounds.
        limit = 4 + 2 * jnp.log(self._epsilon * (1 - discount)) / (_SWEEPS * jnp.log(discount))

        def unfinished(search: _Search, rounds: Array) -> Array:
            return (search.size > self._target) & (rounds < limit)

        def one_round(progress: tuple[_Search, Array, Array]) -> tuple[_Search, Array, Array]:
            before, rounds, next_try = progress
            after = _where(unfinished(before, rounds), self._sweep(before), before)
            rounds += 1
            slow = unfinished(after, rounds) & (after.size > 0.8 * before.size)
            slow &= rounds >= next_try

            def try_krylov() -> tuple[_Search, Array]:
                tried = self._krylov(after)
                better = tried.size < after.size * discount ** (2 * _KRYLOV_STEPS)
                # After a failure, sweep for longer than the attempt took before trying again.
                later = jnp.where(slow & ~better, rounds + _KRYLOV_STEPS, next_try)
                return _where(slow & better, tried, after), later

            after, next_try = lax.cond(jnp.any(slow), try_krylov, lambda: (after, next_try))
            return after, rounds, next_try

        start = self._start(guess)
        first = start, jnp.zeros((), discount.dtype), jnp.full_like(start.size, 2)
        search = lax.while_loop(lambda now: jnp.any(unfinished(*now[:2])), one_round, first)[0]
        return jnp.where(search.size <= 100 * self._target, self._answer(search), jnp.nan)

    def solve_if_quick(self, guess: Array | None, otherwise: Callable[[], Array]) -> Array:
        """Sweep while every round gains a factor of 30. `otherwise` solves what that leaves."""

        def one_round(progress: tuple[_Search, Array]) -> tuple[_Search, Array]:
            before, going = progress
            after = _where(going, self._sweep(before), before)
            return after, (after.size > self._target) & (30 * after.size < before.size)

        start = self._start(guess)
        first = start, start.size > self._target
        search, _ = lax.while_loop(lambda now: jnp.any(now[1]), one_round, first)
        answer, left = self._answer(search), search.size > self._target
        return lax.cond(jnp.any(left), lambda: jnp.where(left, otherwise(), answer), lambda: answer)

    def _norm(self, array: Array) -> Array:
        """Pπ contracts in the largest entry, and its transpose in the sum."""
        return (jnp.sum if self._transpose else jnp.max)(jnp.abs(array), axis=0, keepdims=True)

    def _backup(self, point: Array) -> Array:
        return self._rhs + self._discount * self._chain(point)

    def _measure(self, point: Array) -> _Search:
        residual = self._backup(point) - point
        return _Search(point, residual, self._norm(residual))

    def _start(self, guess: Array | None) -> _Search:
        bound = 1 / (1 - self._discount)
        if guess is not None:
            return self._measure(jnp.clip(jnp.nan_to_num(guess / self._unit), -bound, bound))
        # This start has the right total mass, which the transposed sweeps then keep.
        return self._measure(self._rhs * bound if self._transpose else self._rhs)

    def _answer(self, search: _Search) -> Array:
        return (search.point + search.residual) * self._unit

    def _sweep(self, search: _Search) -> _Search:
        def twice(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            before = self._backup(pair[1])
            return before, self._backup(before)

        first = search.point, search.point + search.residual
        before, point = lax.fori_loop(0, _SWEEPS // 2, twice, first)
        if not self._transpose:
            # P keeps a constant, so this centres the residual. That can only shrink it, and it
            # makes the sweeps fast on a chain that mixes well.
            change = point - before
            ends = change.max(0, keepdims=True) + change.min(0, keepdims=True)
            point += self._discount / (1 - self._discount) * ends / 2
        return self._measure(point)

    def _krylov(self, search: _Search) -> _Search:
        correction = _bicgstab(
            lambda x: x - self._discount * self._chain(x), search.residual / search.size
        )
        return self._measure(search.point + search.size * correction)


def _bicgstab(operator: Operator, rhs: Array) -> Array:
    """JAX's own takes all the columns as one system, so that each would depend on the others."""

    def dot(left: Array, right: Array) -> Array:
        return jnp.sum(left * right, axis=0, keepdims=True)

    def going(residual: Array) -> Array:
        return dot(residual, residual) > 1e-12 * dot(rhs, rhs)

    def step(progress: tuple[int, tuple[Array, ...]]) -> tuple[int, tuple[Array, ...]]:
        count, before = progress
        point, residual, direction = before
        image, overlap = operator(direction), dot(rhs, residual)
        length = overlap / dot(rhs, image)
        half = residual - length * image
        half_image = operator(half)
        weight = jnp.nan_to_num(dot(half_image, half) / dot(half_image, half_image))
        rest = half - weight * half_image
        turn = dot(rhs, rest) / overlap * length / weight
        point += length * direction + weight * half
        after = point, rest, rest + turn * (direction - weight * image)
        return count + 1, _where(going(residual), after, before)

    first: Any = 0, (jnp.zeros_like(rhs), rhs, rhs)
    last = lax.while_loop(lambda s: (s[0] < _KRYLOV_STEPS) & jnp.any(going(s[1][1])), step, first)
    return last[1][0]
