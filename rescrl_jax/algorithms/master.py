"""The master problem of the exact method: the best mixture of a few policies.

    minimise  h(ξ) − Σ wₖRₖ   subject to   Σ wₖ = 1,   Σ wₖUₖ − ξ − s = b,   w, s ≥ 0

It is solved by an active-set method, warm-started from the last mixture. Variables are freed one
at a time, and each move ends at its minimum or at a bound. That keeps the KKT matrix non-singular
even where h has no curvature, and leaves at most 2m + 1 variables free. Each constraint is
measured in its own range, so the user's units do not matter.

While `seeking`, the objective is the hard constraints' total shortfall instead.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.kernels.convex import line_search, room
from rescrl_jax.kernels.pivoted import solve_pivoted
from rescrl_jax.model.costs import CustomCost, LinearCost
from rescrl_jax.model.price import Price


class Master(NamedTuple):
    columns: Array  # (slot, 1 + m) each policy's R and U
    point: Array  # (slot + 2m,) w, ξ and s
    free: Array  # (slot + 2m,) not held at a bound
    duals: Array  # (1 + m,) of the sum, then λ
    seeking: Array
    solved: Array

    @property
    def weights(self) -> Array:
        return self.point[: len(self.columns)]

    @property
    def relaxation(self) -> Array:
        return self.point[self.relaxations]

    @property
    def relaxations(self) -> slice:
        slots, rows = self.columns.shape
        return slice(slots, slots + rows - 1)


def first_master(column: Array, bounds: Array, slots: int, seeking: bool) -> Master:
    slack, first = column[1:] - bounds, np.arange(slots) == 0
    return Master(
        jnp.broadcast_to(column[None], (slots, len(column))),
        jnp.concatenate([first.astype(slack.dtype), jnp.minimum(slack, 0), jnp.maximum(slack, 0)]),
        jnp.concatenate([first, slack < 0, slack >= 0]),
        jnp.zeros_like(column),
        jnp.bool_(seeking),
        jnp.bool_(False),
    )


def optimise(master: Master, price: Price, ranges: Array) -> Master:
    """Move to the best mixture. `ranges` is the unit of each constraint in `master`."""
    slots, count = len(master.columns), len(ranges)
    epsilon = float(jnp.finfo(ranges.dtype).eps)
    custom, hard = isinstance(price.cost, CustomCost), np.array(price.hard, bool)
    linear = isinstance(price.cost, LinearCost)
    seeking, part = master.seeking, master.relaxations

    def joined(*pieces: Array | float) -> Array:
        sizes = (slots, count, count)
        return jnp.concatenate([jnp.full(n, x, float) for n, x in zip(sizes, pieces, strict=True)])

    def slope(relaxation: Array) -> Array:
        priced = jnp.where(hard, 0, ranges * price.gradient(price.project(ranges * relaxation)))
        return jnp.where(seeking, -hard.astype(ranges.dtype), priced)

    def curvature(relaxation: Array) -> Array:
        second = jax.hessian(price.value)(price.project(ranges * relaxation))
        flat = seeking | hard[:, None] | hard[None]
        return jnp.where(flat, 0, second * ranges[:, None] * ranges[None])

    # The linear cost is smooth only up to 0. A hard constraint stays where the search left it.
    reach, held = price.bound / ranges, master.relaxation
    lower = joined(0, jnp.where(seeking, -jnp.inf, jnp.where(hard, held, -reach)), 0)
    highest = jnp.where(seeking, 0, jnp.where(hard, held, 0 if linear else reach))
    upper = joined(jnp.inf, highest, jnp.inf)
    rewards = jnp.where(seeking, 0, master.columns[:, 0])
    minus = -np.eye(count + 1, count, -1, dtype=ranges.dtype)
    matrix = jnp.concatenate([master.columns.at[:, 0].set(1).T, minus, minus], axis=1)

    def inspect(now: Master) -> tuple[Array, Array, Array, Array]:
        """Reduced costs, their scale, and what each free or held variable has to gain."""
        slopes = slope(now.relaxation)
        reduced = joined(-rewards, slopes, 0) - jnp.sum(matrix * now.duals[:, None], axis=0)
        scale = jnp.max(jnp.abs(rewards)) + jnp.sum(jnp.abs(now.duals)) + jnp.sum(jnp.abs(slopes))
        if custom:
            # Rounding ξ moves the slopes by this much, even where its terms cancel in them.
            scale += jnp.sum(_times(jnp.abs(curvature(now.relaxation)), jnp.abs(now.relaxation)))
        gain = jnp.where(jnp.abs(reduced) > 8 * epsilon * scale, jnp.abs(reduced), 0)
        movable = jnp.where(reduced < 0, now.point < upper, now.point > lower)
        return reduced, scale, jnp.where(now.free, gain, 0), jnp.where(movable, gain, 0)

    def pivot(now: Master) -> Master:
        reduced, scale, unsettled, gain = inspect(now)
        newton = jnp.any(unsettled > 0)
        entering = ~newton & (jnp.arange(len(gain)) == jnp.argmax(gain))
        push = jnp.where(entering, -jnp.sign(reduced), 0)
        hessian = curvature(now.relaxation) / scale
        if custom:
            ridge = jnp.where(seeking, 0, epsilon**0.75 + 16 * epsilon * jnp.diag(hessian))
            hessian += jnp.diag(ridge)
        force = jnp.where(newton, reduced / scale, joined(0, _times(hessian, push[part]), 0))
        direction, change = _solve_kkt(matrix, hessian, part, now.free, force, push)

        bend = jnp.sum(direction[part] * _times(hessian, direction[part]))
        length = jnp.where(newton, 1, jnp.max(gain) / scale / jnp.maximum(bend, 0))
        # A variable that only rounding moves must not block, or the KKT matrix would lose rank.
        floor = epsilon**0.75 * jnp.where(newton, 1, jnp.max(jnp.abs(direction)))
        limits = room(now.point, jnp.where(jnp.abs(direction) > floor, direction, 0), lower, upper)
        limit = jnp.min(limits)
        length = jnp.minimum(length, limit)
        if custom:
            start, along = jnp.sum(reduced * direction), direction[part]

            def slope_at(t: Array) -> Array:
                rise = slope(now.relaxation + t * along) - slope(now.relaxation)
                return start + jnp.sum(rise * along) - 8 * epsilon * scale * jnp.sum(jnp.abs(along))

            length = line_search(slope_at, length)
        # Of several variables that block at once, the fastest leaves the best-conditioned matrix.
        blocker = jnp.argmax(jnp.where(limits <= limit, jnp.abs(direction), -1))
        leaving = (length >= limit) & (jnp.arange(len(gain)) == blocker)
        point = jnp.clip(now.point + length * direction, lower, upper)
        return now._replace(
            point=jnp.where(leaving, jnp.where(direction < 0, lower, upper), point),
            free=(now.free | entering) & ~leaving,
            duals=now.duals + length * scale * change,
        )

    def is_solved(now: Master) -> Array:
        _, _, unsettled, gain = inspect(now)
        return ~jnp.any((unsettled > 0) | (gain > 0))

    def advance(search: tuple[Master, Array]) -> tuple[Master, Array]:
        now, left = search
        after = pivot(now)
        sound = jnp.isfinite(jnp.sum(after.point) + jnp.sum(after.duals))
        after = jax.tree.map(lambda new, old: jnp.where(sound, new, old), after, now)
        return after._replace(solved=is_solved(after)), jnp.where(sound, left - 1, 0)

    first = master._replace(solved=is_solved(master)), jnp.int32(30 + 20 * count + 200 * custom)
    return lax.while_loop(lambda s: ~s[0].solved & (s[1] > 0), advance, first)[0]


def _times(matrix: Array, vector: Array) -> Array:
    return jnp.sum(matrix * vector[None], axis=1)


def _solve_kkt(
    matrix: Array, hessian: Array, part: slice, free: Array, force: Array, push: Array
) -> tuple[Array, Array]:
    """How the free variables and the duals answer a `force` on them and a `push` of a held one."""
    rows = len(matrix)
    size = 2 * rows - 1
    before = jnp.sum(np.tri(len(free), k=-1, dtype=bool) & free[None], axis=1)
    pick = (free[None] & (before[None] == jnp.arange(size)[:, None])).astype(matrix.dtype)
    times_each = jax.vmap(_times, (None, 0))
    constraints = times_each(matrix, pick)
    bends = times_each(pick[:, part], times_each(hessian, pick[:, part]))
    unused = jnp.diag(1 - jnp.sum(pick, axis=1))
    kkt = jnp.block([[bends + unused, constraints], [constraints.T, jnp.zeros((rows, rows))]])
    answer = solve_pivoted(kkt, -jnp.concatenate([_times(pick, force), _times(matrix, push)]))
    return push + _times(pick.T, answer[:size]), -answer[size:]
