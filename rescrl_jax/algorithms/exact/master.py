"""The master problem of the exact method: the best mixture of a few policies.

    minimise  h(ξ) − Σ wₖRₖ   subject to   Σ wₖ = 1,   Σ wₖUₖ − ξ − s = b,   w, s ≥ 0

Policy k is a *column*, with the totals Rₖ and Uₖ. The variables are the weights w, the relaxation ξ
and the surplus s. Each is either *free* or held at a bound.

It is solved by an active-set method, which starts from the last mixture. A move either settles the
free variables by a Newton step, or frees the held one that has most to gain. It ends at its minimum
or where a variable meets a bound, and is held there. That keeps the KKT matrix non-singular even
where h has no curvature, and leaves at most 2m + 1 variables free.

Columns may differ in size by many orders of magnitude. So each move is scaled by the mixture as it
then is, and each variable's gain is judged by the rounding of its own terms.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.linalg.convex import line_search, room
from rescrl_jax.linalg.pivoted import solve_pivoted
from rescrl_jax.model.costs import CustomCost, LinearCost
from rescrl_jax.model.precision import epsilon
from rescrl_jax.model.scaled_cost import ScaledCost


class Master(NamedTuple):
    columns: Array  # (slot, 1 + m) each policy's R and U
    sizes: Array  # (slot, 1 + m) the size of the terms that were summed for each
    point: Array  # (slot + 2m,) w, ξ and s
    free: Array  # (slot + 2m,)
    duals: Array  # (1 + m,) of the sum of the weights, then λ
    seeking: Array  # for a mixture that meets the hard constraints: it minimises their shortfall
    solved: Array
    lost: Array  # rounding has spoilt the point, so start again from one column

    def split(self, variables: Array) -> list[Array]:
        """The parts that belong to w, ξ and s."""
        slots, rows = self.columns.shape
        return jnp.split(variables, [slots, slots + rows - 1])

    @property
    def weights(self) -> Array:
        return self.split(self.point)[0]

    @property
    def relaxation(self) -> Array:
        return self.split(self.point)[1]

    @property
    def mixed_sizes(self) -> Array:
        return jnp.sum(self.weights[:, None] * self.sizes, axis=0)


def start_master(columns: Array, sizes: Array, slot: Array, bounds: Array, seeking: bool) -> Master:
    """The mixture that is all one column."""
    chosen = jnp.arange(len(columns)) == slot
    slack = jnp.sum(jnp.where(chosen[:, None], columns[:, 1:], 0), axis=0) - bounds
    point = [chosen.astype(slack.dtype), jnp.minimum(slack, 0), jnp.maximum(slack, 0)]
    return Master(
        columns,
        sizes,
        jnp.concatenate(point),
        jnp.concatenate([chosen, slack < 0, slack >= 0]),
        jnp.zeros_like(columns[0]),
        jnp.bool_(seeking),
        jnp.bool_(False),
        jnp.bool_(False),
    )


class _Prices(NamedTuple):
    """How the objective answers each variable, with the constraints priced by the duals."""

    reduced: Array  # (variable,) its slope
    promise: Array  # (variable,) |slope| as a share of its own terms, or 0 if that is rounding
    units: Array  # (m,) the size of each constraint under the mixture
    scale: Array  # () the size of the objective
    drift: Array  # (1 + m,) by how much the equations are missed, where that is beyond rounding


def optimise(master: Master, cost: ScaledCost, bounds: Array, shortfall_units: Array) -> Master:
    """Move to the best mixture. While `seeking`, shortfalls are counted in `shortfall_units`."""
    problem = _Problem(master, cost, bounds, shortfall_units)

    def inspect(now: Master, moves_left: Array) -> tuple[Master, _Prices, Array]:
        prices = problem.prices(now)
        found = now.seeking & jnp.all(jnp.where(problem.hard, now.relaxation, 0) >= 0)
        solved = (found | ~jnp.any(prices.promise > 0)) & ~jnp.any(prices.drift != 0)
        return now._replace(solved=solved & ~now.lost), prices, moves_left

    def advance(search: tuple[Master, _Prices, Array]) -> tuple[Master, _Prices, Array]:
        now, prices, moves_left = search
        after = problem.move(now, prices)
        sound = jnp.isfinite(jnp.sum(after.point) + jnp.sum(after.duals)) & ~after.lost
        after = jax.tree.map(lambda new, old: jnp.where(sound, new, old), after, now)
        return inspect(after._replace(lost=~sound), jnp.where(sound, moves_left - 1, 0))

    first = inspect(master, jnp.int32(30 + 20 * len(bounds) + 200 * problem.custom))
    return lax.while_loop(lambda s: ~s[0].solved & (s[2] > 0), advance, first)[0]


@dataclass
class _Problem:
    """What stays the same while the mixture moves."""

    first: Master
    cost: ScaledCost
    bounds: Array
    shortfall_units: Array

    def __post_init__(self) -> None:
        seeking, count = self.first.seeking, len(self.bounds)
        self.custom = isinstance(self.cost.unscaled, CustomCost)
        self.hard = np.array(self.cost.hard, bool)
        # The linear cost is smooth only up to 0. A hard constraint stays where seeking left it.
        box, held = self.cost.bound, self.first.relaxation
        top = 0 if isinstance(self.cost.unscaled, LinearCost) else box
        self.lower = self.join(0, jnp.where(seeking, -jnp.inf, jnp.where(self.hard, held, -box)), 0)
        highest = jnp.where(seeking, 0, jnp.where(self.hard, held, top))
        self.upper = self.join(jnp.inf, highest, jnp.inf)
        self.rewards = jnp.where(seeking, 0, self.first.columns[:, 0])
        minus = -np.eye(count + 1, count, -1, dtype=self.bounds.dtype)
        self.matrix = jnp.concatenate([self.first.columns.at[:, 0].set(1).T, minus, minus], axis=1)

    def join(self, *parts: Array | float) -> Array:
        lengths = (len(self.first.columns), len(self.bounds), len(self.bounds))
        return jnp.concatenate([jnp.full(n, x, float) for n, x in zip(lengths, parts, strict=True)])

    def slope(self, relaxation: Array) -> Array:
        priced = jnp.where(self.hard, 0, self.cost.gradient(self.cost.project(relaxation)))
        return jnp.where(
            self.first.seeking, jnp.where(self.hard, -1 / self.shortfall_units, 0), priced
        )

    def curvature(self, relaxation: Array) -> Array:
        second = jax.hessian(self.cost.value)(self.cost.project(relaxation))
        return jnp.where(self.first.seeking | self.hard[:, None] | self.hard[None], 0, second)

    def loose(self, now: Master) -> Array:
        """The constraints that can give or take any amount at no cost, so that their λ is 0."""
        _, relaxing, surplus = now.split(now.free)
        flat = (self.slope(now.relaxation) == 0) & (jnp.diag(self.curvature(now.relaxation)) == 0)
        return surplus | (relaxing & flat)

    def prices(self, now: Master) -> _Prices:
        slopes, multipliers = self.slope(now.relaxation), jnp.abs(now.duals[1:])
        reduced = self.join(-self.rewards, slopes, 0) - _times(self.matrix.T, now.duals)
        units = jnp.maximum(jnp.abs(self.bounds), now.mixed_sizes[1:])
        reward_sizes = jnp.where(now.seeking, 0, now.sizes[:, 0])
        steepness = multipliers + jnp.abs(slopes)
        if self.custom:
            # Rounding ξ moves the slopes by this much, even where its terms cancel in them.
            steepness += _times(jnp.abs(self.curvature(now.relaxation)), jnp.abs(now.relaxation))
        mixing, relaxing, _ = now.split(now.free)
        priced = jnp.where(relaxing, steepness, multipliers)
        scale = jnp.sum(now.weights * reward_sizes) + jnp.sum(priced * units)

        in_use = jnp.where(mixing[:, None], now.sizes[:, 1:], 0)
        by_column = reward_sizes + _times(now.sizes[:, 1:], multipliers)
        scale += epsilon() * jnp.max(jnp.where(mixing, by_column, 0))
        by_row = steepness + scale / _or_one(jnp.maximum(units, jnp.max(in_use, axis=0)))
        terms = self.join(scale + jnp.abs(now.duals[0]) + by_column, by_row, by_row)
        promise = jnp.abs(reduced) / _or_one(terms)
        movable = now.free | jnp.where(reduced < 0, now.point < self.upper, now.point > self.lower)
        promise = jnp.where(movable & (promise > 8 * epsilon()), promise, 0)

        drift = _with_one(self.bounds) - _times(self.matrix, now.point)
        drift = jnp.where(jnp.abs(drift) > 4 * _faint() * _with_one(units), drift, 0)
        return _Prices(reduced, promise, units, _or_one(scale), drift)

    def scales(self, now: Master, units: Array, moving: Array) -> tuple[Array, Array]:
        """A unit for each variable and each equation, in which no entry of the matrix passes 1."""
        sizes = jnp.where(now.split(moving)[0][:, None], now.sizes[:, 1:], 0)
        smallest = jnp.min(jnp.where(sizes > 0, sizes, jnp.inf), axis=0)
        units = jnp.where(units > 0, units, jnp.where(jnp.isfinite(smallest), smallest, 1))
        tight = jnp.where(self.loose(now)[None], 0, sizes / units[None])
        weights = 1 / jnp.max(tight, axis=1, initial=1)
        units = jnp.maximum(units, jnp.max(weights[:, None] * sizes, axis=0))
        return self.join(weights, units, units), _with_one(units)

    def move(self, now: Master, prices: _Prices) -> Master:
        drifted = jnp.any(prices.drift != 0)
        newton = drifted | jnp.any(now.free & (prices.promise > 0))
        entering = ~newton & (jnp.arange(len(now.free)) == jnp.argmax(prices.promise))
        unit, row_unit = self.scales(now, prices.units, now.free | entering)

        # From here on, all is in those units and the objective's.
        reduced = prices.reduced * unit / prices.scale
        hessian = self.curvature(now.relaxation) * (row_unit[1:, None] / prices.scale)
        hessian *= row_unit[None, 1:]
        if self.custom:
            ridge = jnp.where(now.seeking, 0, _faint() + 16 * epsilon() * jnp.diag(hessian))
            hessian += jnp.diag(ridge)
        push = jnp.where(entering, -jnp.sign(reduced), 0)
        force = jnp.where(newton, reduced, self.join(0, _times(hessian, now.split(push)[1]), 0))
        matrix = self.matrix * unit[None] / row_unit[:, None]
        wanted = prices.drift / row_unit - _times(matrix, push)
        answer, change = _solve_kkt(matrix, hessian, now.free, force, wanted)
        direction = push + answer

        along = now.split(direction)[1]
        bend = jnp.maximum(jnp.sum(along * _times(hessian, along)), 0)
        length = jnp.where(newton, 1, -jnp.sum(reduced * push) / bend)
        # A variable that only rounding moves must not block, or the KKT matrix would lose rank.
        floor = _faint() * jnp.where(newton, 1, jnp.max(jnp.abs(direction)))
        real = jnp.where(jnp.abs(direction) > floor, direction * unit, 0)
        limits = room(now.point, real, self.lower, self.upper)
        length = jnp.minimum(length, jnp.min(limits))
        if self.custom:
            searched = self.search(now, prices, direction * unit, length)
            length = jnp.where(drifted, length, searched)

        # Of several variables that block at once, the fastest leaves the best-conditioned matrix.
        blocker = jnp.argmax(jnp.where(limits <= length, jnp.abs(direction), -1))
        leaving = (limits <= length) & (jnp.arange(len(limits)) == blocker)
        leaving &= ~drifted | (length < 0.99)
        step = jnp.where((now.point == 0) & (self.lower == 0), real, direction * unit)
        point = jnp.clip(_moved(now.point, length * step, 16 * epsilon()), self.lower, self.upper)
        after = now._replace(
            point=jnp.where(leaving, jnp.where(direction < 0, self.lower, self.upper), point),
            free=(now.free | entering) & ~leaving,
            lost=drifted & jnp.any(leaving),
        )
        duals = _moved(now.duals, length * change * (prices.scale / row_unit), _faint())
        return after._replace(duals=duals.at[1:].set(jnp.where(self.loose(after), 0, duals[1:])))

    def search(self, now: Master, prices: _Prices, direction: Array, length: Array) -> Array:
        """The step along `direction`, for a cost whose curvature changes on the way."""
        along, first = now.split(direction)[1], self.slope(now.relaxation)
        noise = 8 * epsilon() * prices.scale * jnp.sum(jnp.abs(along) / _or_one(prices.units))
        start = jnp.sum(prices.reduced * direction) - noise

        def slope_at(step: Array) -> Array:
            return start + jnp.sum((self.slope(now.relaxation + step * along) - first) * along)

        return line_search(slope_at, length)


def _faint() -> float:
    """The share of a number that a few linear solves may leave as rounding."""
    return epsilon() ** 0.75


def _moved(start: Array, step: Array, share: float) -> Array:
    """The sum, or 0 where no more than this share is left. A true 0 has no size to settle by."""
    return jnp.where(jnp.abs(start + step) <= share * jnp.abs(start), 0, start + step)


def _or_one(sizes: Array) -> Array:
    return jnp.where(sizes > 0, sizes, 1)


def _with_one(rows: Array) -> Array:
    return jnp.concatenate([jnp.ones(1, rows.dtype), rows])


def _times(matrix: Array, vector: Array) -> Array:
    return jnp.sum(matrix * vector[None], axis=1)


def _solve_kkt(
    matrix: Array, hessian: Array, free: Array, force: Array, wanted: Array
) -> tuple[Array, Array]:
    """The changes of the free variables and the duals that balance a `force` on those variables.

    `matrix` times the first is `wanted`. Only ξ has a `hessian`.
    """
    rows, count = len(matrix), len(hessian)
    size, relaxations = 2 * rows - 1, slice(len(free) - 2 * count, len(free) - count)
    # Row i of `pick` selects the i-th free variable, so that shapes do not depend on their number.
    before = jnp.sum(np.tri(len(free), k=-1, dtype=bool) & free[None], axis=1, dtype=jnp.int32)
    pick = free[None] & (before[None] == jnp.arange(size, dtype=jnp.int32)[:, None])
    pick = pick.astype(matrix.dtype)
    times_each = jax.vmap(_times, (None, 0))
    constraints = times_each(matrix, pick)
    bends = times_each(pick[:, relaxations], times_each(hessian, pick[:, relaxations]))
    unused = jnp.diag(1 - jnp.sum(pick, axis=1))
    kkt = jnp.block([[bends + unused, constraints], [constraints.T, jnp.zeros((rows, rows))]])
    answer = solve_pivoted(kkt, jnp.concatenate([-_times(pick, force), wanted]))
    return _times(pick.T, answer[:size]), -answer[size:]
