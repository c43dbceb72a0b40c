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

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.algorithms.exact.lockstep import settle, settle_in_lanes, settle_in_turn
from rescrl_jax.algorithms.exact.newton import diagonal, solve_move, times
from rescrl_jax.linalg.convex import line_search, room
from rescrl_jax.model.precision import epsilon
from rescrl_jax.model.scaled_cost import ScaledCost

# With more constraints than this, each move calls LAPACK, which takes one run at a time.
_MOST_IN_LANES = 7


class Master(NamedTuple):
    columns: Array  # (slot, 1 + m) each policy's R and U
    sizes: Array  # (slot, 1 + m) the size of the terms that were summed for each
    point: Array  # (slot + 2m,) w, ξ and s
    free: Array  # (slot + 2m,)
    duals: Array  # (1 + m,) of the sum of the weights, then λ
    is_phase_one: (
        Array  # for a mixture that meets the hard constraints: it minimises their shortfall
    )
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


def start_master(
    columns: Array, sizes: Array, slot: Array, bounds: Array, is_phase_one: bool
) -> Master:
    """The mixture that is all one column."""
    chosen = jnp.arange(len(columns), dtype=jnp.result_type(slot)) == slot
    slack = jnp.sum(jnp.where(chosen[:, None], columns[:, 1:], 0), axis=0) - bounds
    point = [chosen.astype(slack.dtype), jnp.minimum(slack, 0), jnp.maximum(slack, 0)]
    return Master(
        columns,
        sizes,
        jnp.concatenate(point),
        jnp.concatenate([chosen, slack < 0, slack >= 0]),
        jnp.zeros_like(columns[0]),
        jnp.bool_(is_phase_one),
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


class _Progress(NamedTuple):
    """The fields of `Master` that a move changes, and how many more moves there may be."""

    point: Array
    free: Array
    duals: Array
    solved: Array
    lost: Array
    moves_left: Array

    def within(self, master: Master) -> Master:
        fields = self._asdict()
        del fields["moves_left"]
        return master._replace(**fields)


_Given = tuple[Master, ScaledCost, Array, Array]


def optimise(master: Master, cost: ScaledCost, bounds: Array, shortfall_units: Array) -> Master:
    """Move to the best mixture. In phase one, shortfalls are counted in `shortfall_units`."""
    custom = cost.is_general
    moves = jnp.int32(30 + 20 * len(bounds) + 200 * custom)
    start = _Progress(master.point, master.free, master.duals, master.solved, master.lost, moves)
    loop: Callable[..., _Progress] = settle_in_lanes
    if custom:
        # A user's function may hold traced values of its own, which only plain `vmap` can see.
        loop = settle
    elif len(bounds) > _MOST_IN_LANES:
        loop = settle_in_turn
    return loop(_inspect, _advance, (master, cost, bounds, shortfall_units), start).within(master)


def _inspect(given: _Given, progress: _Progress) -> tuple[_Progress, _Prices, Array]:
    problem, now = _Problem(*given), progress.within(given[0])
    prices = problem.prices(now)
    found = now.is_phase_one & jnp.all(jnp.where(problem.hard, now.relaxation, 0) >= 0)
    solved = (found | ~jnp.any(prices.promise > 0)) & ~jnp.any(prices.drift != 0) & ~now.lost
    return progress._replace(solved=solved), prices, ~solved & (progress.moves_left > 0)


def _advance(given: _Given, now: _Progress, prices: _Prices, going: Array) -> _Progress:
    after = _Problem(*given).move(now.within(given[0]), prices)
    sound = jnp.isfinite(jnp.sum(after.point) + jnp.sum(after.duals)) & ~after.lost
    taken = going & sound
    return now._replace(
        point=jnp.where(taken, after.point, now.point),
        free=jnp.where(taken, after.free, now.free),
        duals=jnp.where(taken, after.duals, now.duals),
        lost=jnp.where(going, ~sound, now.lost),
        moves_left=jnp.where(taken, now.moves_left - 1, 0),
    )


@dataclass
class _Problem:
    """What stays the same while the mixture moves."""

    first: Master
    cost: ScaledCost
    bounds: Array
    shortfall_units: Array

    def __post_init__(self) -> None:
        is_phase_one = self.first.is_phase_one
        self.custom = self.cost.is_general
        self.hard = np.array(self.cost.hard, bool)
        # The linear cost is smooth only up to 0. A hard constraint stays where phase one left it.
        box, held = self.cost.bound, self.first.relaxation
        top = 0 if self.cost.has_kink else box
        self.lower = self.join(
            0, jnp.where(is_phase_one, -jnp.inf, jnp.where(self.hard, held, -box)), 0
        )
        highest = jnp.where(is_phase_one, 0, jnp.where(self.hard, held, top))
        self.upper = self.join(jnp.inf, highest, jnp.inf)
        self.rewards = jnp.where(is_phase_one, 0, self.first.columns[:, 0])
        # What a unit of each weight adds to the equations.
        self.entries = jnp.pad(self.first.columns[:, 1:], ((0, 0), (1, 0)), constant_values=1)
        if not self.custom:
            # A built-in cost has one term for each constraint, whose slope is a straight line.
            zero = jnp.zeros_like(self.bounds)
            slope, bend = jax.jvp(self.cost.gradient, (zero,), (zero + 1,))
            self.slope_at_zero = self.as_sought(slope)
            self.bend = jnp.where(is_phase_one | self.hard, 0, bend)

    def join(self, *parts: Array | float) -> Array:
        lengths = (len(self.first.columns), len(self.bounds), len(self.bounds))
        return jnp.concatenate([jnp.full(n, x, float) for n, x in zip(lengths, parts, strict=True)])

    def as_sought(self, slope: Array) -> Array:
        """The cost's slope, or in phase one that of the hard constraints' shortfall."""
        shortfall = jnp.where(self.hard, -1 / self.shortfall_units, 0)
        return jnp.where(self.first.is_phase_one, shortfall, jnp.where(self.hard, 0, slope))

    def slope(self, relaxation: Array) -> Array:
        inside = self.cost.project(relaxation)
        if self.custom:
            return self.as_sought(self.cost.gradient(inside))
        return self.slope_at_zero + jnp.where(inside == 0, 0, self.bend * inside)

    def curvature(self, relaxation: Array) -> Array:
        """The Hessian, or only its diagonal where that is all of it."""
        if not self.custom:
            return self.bend
        second = jax.hessian(self.cost.value)(self.cost.project(relaxation))
        return jnp.where(self.first.is_phase_one | self.hard[:, None] | self.hard[None], 0, second)

    def loose(self, now: Master) -> Array:
        """The constraints that can give or take any amount at no cost, so that their λ is 0."""
        _, relaxing, surplus = now.split(now.free)
        slope = self.slope(now.relaxation) if self.custom else self.slope_at_zero
        return surplus | (relaxing & (slope == 0) & (diagonal(self.curvature(now.relaxation)) == 0))

    def prices(self, now: Master) -> _Prices:
        slopes, multipliers = self.slope(now.relaxation), jnp.abs(now.duals[1:])
        by_weight = -self.rewards - times(self.entries, now.duals)
        reduced = self.join(by_weight, slopes + now.duals[1:], now.duals[1:])
        # The rest finds the size of the terms in each variable's slope, `terms`. A slope within a
        # few epsilons of that is only rounding. `scale` is the size of the whole objective.
        units = jnp.maximum(jnp.abs(self.bounds), now.mixed_sizes[1:])
        reward_sizes = jnp.where(now.is_phase_one, 0, now.sizes[:, 0])
        steepness = multipliers + jnp.abs(slopes)
        if self.custom:
            # Rounding ξ moves the slopes by this much, even where its terms cancel in them.
            steepness += times(jnp.abs(self.curvature(now.relaxation)), jnp.abs(now.relaxation))
        mixing, relaxing, _ = now.split(now.free)
        priced = jnp.where(relaxing, steepness, multipliers)
        scale = jnp.sum(now.weights * reward_sizes) + jnp.sum(priced * units)

        in_use = jnp.where(mixing[:, None], now.sizes[:, 1:], 0)
        by_column = reward_sizes + times(now.sizes[:, 1:], multipliers)
        scale += epsilon() * jnp.max(jnp.where(mixing, by_column, 0))
        by_row = steepness + scale / _or_one(jnp.maximum(units, jnp.max(in_use, axis=0)))
        terms = self.join(scale + jnp.abs(now.duals[0]) + by_column, by_row, by_row)
        promise = jnp.abs(reduced) / _or_one(terms)
        movable = now.free | jnp.where(reduced < 0, now.point < self.upper, now.point > self.lower)
        promise = jnp.where(movable & (promise > 8 * epsilon()), promise, 0)

        drift = _with_one(self.bounds) - _sides(self.entries, now.split(now.point))
        drift = jnp.where(jnp.abs(drift) > 4 * _noise_share() * _with_one(units), drift, 0)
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

    def scaled_curvature(self, now: Master, units: Array, scale: Array) -> Array:
        hessian = self.curvature(now.relaxation)
        if not self.custom:
            return hessian * (units / scale) * units
        hessian = hessian * (units[:, None] / scale) * units[None]
        ridge = jnp.where(now.is_phase_one, 0, _noise_share() + 16 * epsilon() * jnp.diag(hessian))
        return hessian + jnp.diag(ridge)

    def move(self, now: Master, prices: _Prices) -> Master:
        drifted = jnp.any(prices.drift != 0)
        newton = drifted | jnp.any(now.free & (prices.promise > 0))
        entering = ~newton & (jnp.arange(len(now.free)) == jnp.argmax(prices.promise))
        unit, row_unit = self.scales(now, prices.units, now.free | entering)

        # From here on, all is in those units and the objective's.
        reduced = prices.reduced * unit / prices.scale
        hessian = self.scaled_curvature(now, row_unit[1:], prices.scale)
        push = jnp.where(entering, -jnp.sign(reduced), 0)
        force = jnp.where(newton, reduced, self.join(0, times(hessian, now.split(push)[1]), 0))
        entries = self.entries * now.split(unit)[0][:, None] / row_unit[None]
        wanted = prices.drift / row_unit - _sides(entries, now.split(push))
        answer, change = solve_move(entries, hessian, now.split(now.free), now.split(force), wanted)
        direction = push + self.join(*answer)

        along = now.split(direction)[1]
        bend = jnp.maximum(jnp.sum(along * times(hessian, along)), 0)
        length = jnp.where(newton, 1, -jnp.sum(reduced * push) / bend)
        # A variable that only rounding moves must not block, or the KKT matrix would lose rank.
        floor = _noise_share() * jnp.where(newton, 1, jnp.max(jnp.abs(direction)))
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
        duals = _moved(now.duals, length * change * (prices.scale / row_unit), _noise_share())
        return after._replace(duals=jnp.where(jnp.pad(self.loose(after), (1, 0)), 0, duals))

    def search(self, now: Master, prices: _Prices, direction: Array, length: Array) -> Array:
        """The step along `direction`, for a cost whose curvature changes on the way."""
        along, first = now.split(direction)[1], self.slope(now.relaxation)
        noise = 8 * epsilon() * prices.scale * jnp.sum(jnp.abs(along) / _or_one(prices.units))
        start = jnp.sum(prices.reduced * direction) - noise

        def slope_at(step: Array) -> Array:
            return start + jnp.sum((self.slope(now.relaxation + step * along) - first) * along)

        return line_search(slope_at, length)


def _noise_share() -> float:
    """The share of a number that a few linear solves may leave as rounding."""
    return epsilon() ** 0.75


def _moved(start: Array, step: Array, share: float) -> Array:
    """The sum, or 0 if only this share is left, which no relative test would ever accept."""
    return jnp.where(jnp.abs(start + step) <= share * jnp.abs(start), 0, start + step)


def _or_one(sizes: Array) -> Array:
    return jnp.where(sizes > 0, sizes, 1)


def _with_one(rows: Array) -> Array:
    return jnp.concatenate([jnp.ones(1, rows.dtype), rows])


def _sides(entries: Array, variables: list[Array]) -> Array:
    """The left side of each equation."""
    weights, relaxation, surplus = variables
    return times(entries.T, weights) - jnp.pad(relaxation + surplus, (1, 0))
