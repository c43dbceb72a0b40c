"""Solving x = rhs + γ·Px by iteration from a guess, until the residual is small.

A Bellman *backup* is x ← rhs + γ·Px, and the residual is the change that it would make. A *round*
is a few backups and then a check of the residual.

Arrays are (state, column, lane). Each column of each lane ends when its own residual is small, so
its answer does not depend on the others. Each state's residual is compared with that state's own
values, so a huge penalty in one state does not blur the rest.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.batching.hints import computed_once

_BACKUPS = 4  # in a round, besides the one that checks the residual
_BICGSTAB_STEPS = 40
_ERROR = 4e-12  # allowed, relative to each state's values
_MOST_ROUNDS = 2000
_ROUNDS_BEFORE_FALLBACK = 40

Operator = Callable[[Array], Array]
T = TypeVar("T")


class _BackupIterate(NamedTuple):
    point: Array
    residual: Array
    size: Array  # (1, column, lane) the residual's norm over the unsettled states; 0 when solved


def _where(condition: Array, chosen: T, other: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


class BellmanSystem:
    """The equations, scaled so that each column of `rhs` has size 1. `chain` multiplies by P."""

    def __init__(self, chain: Operator, discount: Array, rhs: Array, transpose: bool) -> None:
        self._chain = chain
        self._discount = discount[None, None]
        self._transpose = transpose
        # No solution is more than this many times the size of its right-hand side.
        self._horizon = 1 / (1 - self._discount)
        scale = self._norm(rhs)
        self._scale = jnp.where(scale > 0, scale, 1)
        self._rhs = rhs / self._scale
        self._epsilon = float(jnp.finfo(rhs.dtype).eps)
        # A value this far below the largest entry is taken for 0, which iteration only ever nears.
        self._negligible = 1e-28 if transpose or rhs.dtype == jnp.float32 else 1e-40

    def solve(self, guess: Array | None, fallback: Callable[[], Array] | None) -> Array:
        """The solution. If the residual is slow to fall, it comes from `fallback`, or is NaN.

        Each backup is sure to shrink the residual by γ. When a round gains little, BiCGStab is
        tried. It has no such guarantee, so it is kept only if it beats as many backups.
        """
        discount = self._discount
        limit = _MOST_ROUNDS if fallback is None else _ROUNDS_BEFORE_FALLBACK

        def one_round(
            progress: tuple[_BackupIterate, Array, Array],
        ) -> tuple[_BackupIterate, Array, Array]:
            before, rounds, next_try = progress
            after = _where(before.size > 0, self._round(before, all_large), before)
            rounds += 1
            slow = (after.size > 0.8 * before.size) & (rounds >= next_try)

            def try_bicgstab() -> tuple[_BackupIterate, Array]:
                tried = self._corrected(after)
                better = tried.size < after.size * discount ** (2 * _BICGSTAB_STEPS)
                # After a failure, do backups for longer than the attempt took before trying again.
                later = jnp.where(slow & ~better, rounds + _BICGSTAB_STEPS, next_try)
                # Backups always shrink the residual, so one that does not fall is rounding error.
                stuck = (after.size >= before.size) & (after.size <= self._rounding(after.point))
                plain = after._replace(size=jnp.where(slow & stuck, 0, after.size))
                return _where(slow & better, tried, plain), later

            after, next_try = lax.cond(jnp.any(slow), try_bicgstab, lambda: (after, next_try))
            return after, rounds, next_try

        def unfinished(progress: tuple[_BackupIterate, Array, Array]) -> Array:
            iterate, rounds, _ = progress
            return jnp.any(iterate.size > 0) & (rounds < limit)

        start = self._start(guess)
        all_large = self._all_large(start)
        first = start, jnp.zeros((), discount.dtype), jnp.full_like(start.size, 2)
        iterate = lax.while_loop(unfinished, one_round, first)[0]
        return self._answer(iterate, fallback or (lambda: jnp.full_like(iterate.point, jnp.nan)))

    def solve_if_quick(self, guess: Array | None, fallback: Callable[[], Array]) -> Array:
        """Iterate while each round cuts the residual 30-fold. `fallback` solves what is left."""

        def one_round(progress: tuple[_BackupIterate, Array]) -> tuple[_BackupIterate, Array]:
            before, active = progress
            after = _where(active, self._round(before, all_large), before)
            return after, (after.size > 0) & (30 * after.size < before.size)

        start = self._start(guess)
        all_large = self._all_large(start)
        iterate, _ = lax.while_loop(
            lambda progress: jnp.any(progress[1]), one_round, (start, start.size > 0)
        )
        return self._answer(iterate, fallback)

    def _norm(self, array: Array) -> Array:
        """Pπ contracts in the largest entry, and its transpose in the sum."""
        return (jnp.sum if self._transpose else jnp.max)(jnp.abs(array), axis=0, keepdims=True)

    def _backup(self, point: Array) -> Array:
        return self._rhs + self._discount * self._chain(point)

    def _measure(self, point: Array) -> _BackupIterate:
        residual = computed_once(self._backup(point) - point)
        return _BackupIterate(point, residual, self._norm(self._unsettled(point, residual)))

    def _unsettled(self, point: Array, residual: Array) -> Array:
        """The residual, with 0 in each state where it is small beside that state's values."""
        tolerance = _ERROR / self._horizon + 4 * self._epsilon
        allowed = tolerance * jnp.abs(point) + max(_ERROR, 4 * self._epsilon) * jnp.abs(self._rhs)
        allowed += self._negligible / self._horizon
        return jnp.where(jnp.abs(residual) <= allowed, 0, residual)

    def _rounding(self, point: Array) -> Array:
        return 4 * self._epsilon * self._norm(point)

    def _start(self, guess: Array | None) -> _BackupIterate:
        bound = self._horizon
        if guess is not None:
            return self._measure(jnp.clip(jnp.nan_to_num(guess / self._scale), -bound, bound))
        # This start has the right total mass, which transposed backups then keep.
        return self._measure(self._rhs * bound if self._transpose else self._rhs)

    def _answer(self, iterate: _BackupIterate, fallback: Callable[[], Array]) -> Array:
        point = iterate.point + iterate.residual
        unsolved = iterate.size > 0
        answer = jnp.where(jnp.abs(point) <= 2 * self._negligible, 0, point) * self._scale
        return lax.cond(
            jnp.any(unsolved), lambda: jnp.where(unsolved, fallback(), answer), lambda: answer
        )

    def _all_large(self, iterate: _BackupIterate) -> Array:
        """Whether no state's value is far below the largest that there could be."""
        smallest = jnp.min(jnp.abs(iterate.point) + jnp.abs(self._rhs), axis=0, keepdims=True)
        return smallest > 1e-3 * self._horizon

    def _round(self, iterate: _BackupIterate, all_large: Array) -> _BackupIterate:
        def twice(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            before = self._backup(pair[1])
            return before, self._backup(before)

        first = iterate.point, iterate.point + iterate.residual
        before, point = lax.fori_loop(0, _BACKUPS // 2, twice, first)
        if not self._transpose:
            point += self._common_error(point - before, all_large)
        return self._measure(point)

    def _common_error(self, change: Array, all_large: Array) -> Array:
        """What all further backups would add to every state alike, from the last one's `change`.

        Rows of P sum to 1, so an error that all states share shrinks only by γ at each backup. In
        a chain that mixes well it is the only slow part, and it is added at once as a geometric
        series. That would swamp a state whose value is far below the others', such as an absorbing
        one. So it is added only if there is no such state, or if all changed by about as much.
        """
        low, high = change.min(0, keepdims=True), change.max(0, keepdims=True)
        safe = (low > high / 8) | (high < low / 8) | all_large
        return jnp.where(safe, self._discount * self._horizon * (low + high) / 2, 0)

    def _corrected(self, iterate: _BackupIterate) -> _BackupIterate:
        """One step of iterative refinement, whose correction comes from BiCGStab."""
        unsettled = self._unsettled(iterate.point, iterate.residual) / iterate.size
        correction = _bicgstab(lambda x: x - self._discount * self._chain(x), unsettled)
        return self._measure(iterate.point + iterate.size * correction)


def _bicgstab(operator: Operator, rhs: Array) -> Array:
    """JAX's own takes all the columns as one system, so that each would depend on the others."""

    def dot(left: Array, right: Array) -> Array:
        return jnp.sum(left * right, axis=0, keepdims=True)

    def unconverged(residual: Array) -> Array:
        return dot(residual, residual) > 1e-12 * dot(rhs, rhs)

    def step(progress: tuple[int, tuple[Array, ...]]) -> tuple[int, tuple[Array, ...]]:
        """In the usual notation. The shadow residual is `rhs`, since the start is 0."""
        count, before = progress
        point, residual, direction = before
        image = operator(direction)
        rho = dot(rhs, residual)
        alpha = rho / dot(rhs, image)
        half = residual - alpha * image
        half_image = operator(half)
        omega = jnp.nan_to_num(dot(half_image, half) / dot(half_image, half_image))
        next_residual = half - omega * half_image
        beta = dot(rhs, next_residual) / rho * alpha / omega
        point += alpha * direction + omega * half
        after = point, next_residual, next_residual + beta * (direction - omega * image)
        return count + 1, _where(unconverged(residual), after, before)

    def unfinished(progress: tuple[int, tuple[Array, ...]]) -> Array:
        count, (_, residual, _) = progress
        return (count < _BICGSTAB_STEPS) & jnp.any(unconverged(residual))

    first: Any = 0, (jnp.zeros_like(rhs), rhs, rhs)
    _, (solution, _, _) = lax.while_loop(unfinished, step, first)
    return solution
