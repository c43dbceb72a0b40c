"""The master problem of the exact method: the best mixture of a few policies.

    minimise  h(ξ) − Σ wₖRₖ   subject to   Σ wₖ = 1,   Σ wₖUₖ − ξ − s = b,   w, s ≥ 0

Policy k is a *column*, with the totals Rₖ and Uₖ. The variables are the weights w, the relaxation ξ
and the surplus s. Each is either *free* or held at a bound.

It is solved by an active-set method, which starts from the last mixture. A move is either a Newton
step in the free variables, or releases the held variable with the best reduced cost. It ends at its
minimum or where a variable meets a bound, and is held there. That keeps the KKT matrix non-singular
even where h has no curvature, and leaves at most 2m + 1 variables free.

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


class MasterState(NamedTuple):
    columns: Array  # (slot, 1 + m) each policy's R and U
    sizes: Array  # (slot, 1 + m) the size of the terms that were summed for each
    point: Array  # (slot + 2m,) w, ξ and s
    free: Array  # (slot + 2m,)
    duals: Array  # (1 + m,) of the sum of the weights, then λ
    is_phase_one: Array  # it is still minimising the violation of the hard constraints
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
    columns: Array, sizes: Array, slot: Array, bounds: Array, *, is_phase_one: bool
) -> MasterState:
    """The mixture that is all one column."""
    chosen = jnp.arange(len(columns), dtype=jnp.result_type(slot)) == slot
    slack = jnp.sum(jnp.where(chosen[:, None], columns[:, 1:], 0), axis=0) - bounds
    point = [chosen.astype(slack.dtype), jnp.minimum(slack, 0), jnp.maximum(slack, 0)]
    return MasterState(
        columns=columns,
        sizes=sizes,
        point=jnp.concatenate(point),
        free=jnp.concatenate([chosen, slack < 0, slack >= 0]),
        duals=jnp.zeros_like(columns[0]),
        is_phase_one=jnp.bool_(is_phase_one),
        solved=jnp.bool_(False),
        lost=jnp.bool_(False),
    )


class _Prices(NamedTuple):
    """The reduced costs at the current duals, and the scales by which they are judged."""

    reduced: Array  # (variable,) the slope of the Lagrangian
    relative_gain: Array  # (variable,) |reduced| over the size of its terms; 0 if rounding
    units: Array  # (m,) the size of each constraint under the mixture
    scale: Array  # () the size of the objective
    residual: Array  # (1 + m,) of the equations, where it is beyond rounding


class _Progress(NamedTuple):
    """The fields of `MasterState` that a move changes, and how many more moves there may be."""

    point: Array
    free: Array
    duals: Array
    solved: Array
    lost: Array
    moves_left: Array

    def within(self, master: MasterState) -> MasterState:
        fields = self._asdict()
        del fields["moves_left"]
        return master._replace(**fields)


_Inputs = tuple[MasterState, ScaledCost, Array, Array]


def optimise(
    master: MasterState, cost: ScaledCost, bounds: Array, shortfall_units: Array
) -> MasterState:
    """Move to the best mixture. In phase one, violations are measured in `shortfall_units`."""
    is_general_cost = cost.is_general
    moves = jnp.int32(30 + 20 * len(bounds) + 200 * is_general_cost)
    start = _Progress(master.point, master.free, master.duals, master.solved, master.lost, moves)
    loop: Callable[..., _Progress] = settle_in_lanes
    if is_general_cost:
        # A user's function may hold traced values of its own, which only plain `vmap` can see.
        loop = settle
    elif len(bounds) > _MOST_IN_LANES:
        loop = settle_in_turn
    return loop(_inspect, _advance, (master, cost, bounds, shortfall_units), start).within(master)


def _inspect(inputs: _Inputs, progress: _Progress) -> tuple[_Progress, _Prices, Array]:
    problem = _MasterProblem(*inputs)
    state = progress.within(inputs[0])
    prices = problem.prices(state)
    is_feasible = state.is_phase_one & jnp.all(jnp.where(problem.hard, state.relaxation, 0) >= 0)
    is_optimal = is_feasible | ~jnp.any(prices.relative_gain > 0)
    solved = is_optimal & ~jnp.any(prices.residual != 0) & ~state.lost
    return progress._replace(solved=solved), prices, ~solved & (progress.moves_left > 0)


def _advance(inputs: _Inputs, progress: _Progress, prices: _Prices, running: Array) -> _Progress:
    after = _MasterProblem(*inputs).move(progress.within(inputs[0]), prices)
    is_valid = jnp.isfinite(jnp.sum(after.point) + jnp.sum(after.duals)) & ~after.lost
    taken = running & is_valid
    return progress._replace(
        point=jnp.where(taken, after.point, progress.point),
        free=jnp.where(taken, after.free, progress.free),
        duals=jnp.where(taken, after.duals, progress.duals),
        lost=jnp.where(running, ~is_valid, progress.lost),
        moves_left=jnp.where(taken, progress.moves_left - 1, 0),
    )


@dataclass
class _MasterProblem:
    """What stays the same while the mixture moves."""

    first: MasterState
    cost: ScaledCost
    bounds: Array
    shortfall_units: Array

    def __post_init__(self) -> None:
        is_phase_one = self.first.is_phase_one
        self.is_general_cost = self.cost.is_general
        self.hard = np.array(self.cost.hard, bool)
        # The linear cost is smooth only up to 0. A hard constraint stays where phase one left it.
        box = self.cost.bound
        held = self.first.relaxation
        top = 0 if self.cost.has_kink else box
        lowest = jnp.where(is_phase_one, -jnp.inf, jnp.where(self.hard, held, -box))
        self.lower = self.join(0, lowest, 0)
        highest = jnp.where(is_phase_one, 0, jnp.where(self.hard, held, top))
        self.upper = self.join(jnp.inf, highest, jnp.inf)
        self.rewards = jnp.where(is_phase_one, 0, self.first.columns[:, 0])
        # What a unit of each weight adds to the equations.
        self.entries = jnp.pad(self.first.columns[:, 1:], ((0, 0), (1, 0)), constant_values=1)
        if not self.is_general_cost:
            # A quadratic or linear cost has a term for each constraint, with a straight slope.
            zero = jnp.zeros_like(self.bounds)
            slope, curvature = jax.jvp(self.cost.gradient, (zero,), (zero + 1,))
            self.slope_at_zero = self.phase_slope(slope)
            self.constant_curvature = jnp.where(is_phase_one | self.hard, 0, curvature)

    def join(self, *parts: Array | float) -> Array:
        """The inverse of `MasterState.split`. A number fills its whole part."""
        lengths = (len(self.first.columns), len(self.bounds), len(self.bounds))
        return jnp.concatenate(
            [jnp.full(length, fill, float) for length, fill in zip(lengths, parts, strict=True)]
        )

    def phase_slope(self, slope: Array) -> Array:
        """The cost's slope, or in phase one that of the hard constraints' violation."""
        shortfall = jnp.where(self.hard, -1 / self.shortfall_units, 0)
        return jnp.where(self.first.is_phase_one, shortfall, jnp.where(self.hard, 0, slope))

    def slope(self, relaxation: Array) -> Array:
        inside = self.cost.project(relaxation)
        if self.is_general_cost:
            return self.phase_slope(self.cost.gradient(inside))
        return self.slope_at_zero + jnp.where(inside == 0, 0, self.constant_curvature * inside)

    def curvature(self, relaxation: Array) -> Array:
        """The Hessian, or only its diagonal where that is all of it."""
        if not self.is_general_cost:
            return self.constant_curvature
        second = self.cost.derivatives(jnp.clip(relaxation, -self.cost.bound, self.cost.bound))[1]
        return jnp.where(self.first.is_phase_one | self.hard[:, None] | self.hard[None], 0, second)

    def loose(self, state: MasterState) -> Array:
        """The constraints whose values can change either way at no cost, so that their λ is 0."""
        _, free_relaxation, free_surplus = state.split(state.free)
        slope = self.slope(state.relaxation) if self.is_general_cost else self.slope_at_zero
        is_flat = free_relaxation & (slope == 0) & (diagonal(self.curvature(state.relaxation)) == 0)
        return free_surplus | is_flat

    def prices(self, state: MasterState) -> _Prices:
        slopes = self.slope(state.relaxation)
        multipliers = jnp.abs(state.duals[1:])
        by_weight = -self.rewards - times(self.entries, state.duals)
        reduced = self.join(by_weight, slopes + state.duals[1:], state.duals[1:])
        # The rest finds the size of the terms in each variable's slope, `terms`. A slope within a
        # few epsilons of that is only rounding. `scale` is the size of the whole objective.
        units = jnp.maximum(jnp.abs(self.bounds), state.mixed_sizes[1:])
        reward_sizes = jnp.where(state.is_phase_one, 0, state.sizes[:, 0])
        slope_sizes = multipliers + jnp.abs(slopes)
        if self.is_general_cost:
            # Rounding ξ moves the slopes by this much, even where its terms cancel in them.
            hessian_sizes = jnp.abs(self.curvature(state.relaxation))
            slope_sizes += times(hessian_sizes, jnp.abs(state.relaxation))
        free_weights, free_relaxation, _ = state.split(state.free)
        priced = jnp.where(free_relaxation, slope_sizes, multipliers)
        scale = jnp.sum(state.weights * reward_sizes) + jnp.sum(priced * units)

        in_use = jnp.where(free_weights[:, None], state.sizes[:, 1:], 0)
        by_column = reward_sizes + times(state.sizes[:, 1:], multipliers)
        scale += epsilon() * jnp.max(jnp.where(free_weights, by_column, 0))
        by_row = slope_sizes + scale / _or_one(jnp.maximum(units, jnp.max(in_use, axis=0)))
        terms = self.join(scale + jnp.abs(state.duals[0]) + by_column, by_row, by_row)
        relative_gain = jnp.abs(reduced) / _or_one(terms)
        has_room = jnp.where(reduced < 0, state.point < self.upper, state.point > self.lower)
        movable = state.free | has_room
        relative_gain = jnp.where(movable & (relative_gain > 8 * epsilon()), relative_gain, 0)

        residual = _with_one(self.bounds) - _left_sides(self.entries, state.split(state.point))
        is_significant = jnp.abs(residual) > 4 * _relative_noise() * _with_one(units)
        residual = jnp.where(is_significant, residual, 0)
        return _Prices(reduced, relative_gain, units, _or_one(scale), residual)

    def scales(self, state: MasterState, units: Array, moving: Array) -> tuple[Array, Array]:
        """A unit for each variable and each equation, in which no entry of the matrix passes 1."""
        sizes = jnp.where(state.split(moving)[0][:, None], state.sizes[:, 1:], 0)
        smallest = jnp.min(jnp.where(sizes > 0, sizes, jnp.inf), axis=0)
        units = jnp.where(units > 0, units, jnp.where(jnp.isfinite(smallest), smallest, 1))
        tight = jnp.where(self.loose(state)[None], 0, sizes / units[None])
        weights = 1 / jnp.max(tight, axis=1, initial=1)
        units = jnp.maximum(units, jnp.max(weights[:, None] * sizes, axis=0))
        return self.join(weights, units, units), _with_one(units)

    def scaled_curvature(self, state: MasterState, units: Array, scale: Array) -> Array:
        hessian = self.curvature(state.relaxation)
        if not self.is_general_cost:
            return hessian * (units / scale) * units
        hessian = hessian * (units[:, None] / scale) * units[None]
        ridge = _relative_noise() + 16 * epsilon() * jnp.diag(hessian)
        return hessian + jnp.diag(jnp.where(state.is_phase_one, 0, ridge))

    def move(self, state: MasterState, prices: _Prices) -> MasterState:
        has_residual = jnp.any(prices.residual != 0)
        is_newton = has_residual | jnp.any(state.free & (prices.relative_gain > 0))
        # Unless a Newton step is due, release the variable with the best reduced cost.
        entering = ~is_newton & (jnp.arange(len(state.free)) == jnp.argmax(prices.relative_gain))
        unit, row_unit = self.scales(state, prices.units, state.free | entering)

        # From here on, all is in those units and the objective's.
        reduced = prices.reduced * unit / prices.scale
        hessian = self.scaled_curvature(state, row_unit[1:], prices.scale)
        entering_step = jnp.where(entering, -jnp.sign(reduced), 0)
        entering_force = self.join(0, times(hessian, state.split(entering_step)[1]), 0)
        force = jnp.where(is_newton, reduced, entering_force)
        entries = self.entries * state.split(unit)[0][:, None] / row_unit[None]
        target = prices.residual / row_unit - _left_sides(entries, state.split(entering_step))
        free_steps, dual_step = solve_move(
            entries, hessian, state.split(state.free), state.split(force), target
        )
        direction = entering_step + self.join(*free_steps)

        relaxation_direction = state.split(direction)[1]
        curvature = jnp.sum(relaxation_direction * times(hessian, relaxation_direction))
        curvature = jnp.maximum(curvature, 0)
        length = jnp.where(is_newton, 1, -jnp.sum(reduced * entering_step) / curvature)
        # A variable that only rounding moves must not block, or the KKT matrix would lose rank.
        floor = _relative_noise() * jnp.where(is_newton, 1, jnp.max(jnp.abs(direction)))
        significant = jnp.where(jnp.abs(direction) > floor, direction * unit, 0)
        # The ratio test.
        limits = room(state.point, significant, self.lower, self.upper)
        length = jnp.minimum(length, jnp.min(limits))
        if self.is_general_cost:
            searched = self.search_line(state, prices, direction * unit, length)
            length = jnp.where(has_residual, length, searched)

        # Of several variables that block at once, the fastest leaves the best-conditioned matrix.
        blocker = jnp.argmax(jnp.where(limits <= length, jnp.abs(direction), -1))
        leaving = (limits <= length) & (jnp.arange(len(limits)) == blocker)
        leaving &= ~has_residual | (length < 0.99)
        step = jnp.where((state.point == 0) & (self.lower == 0), significant, direction * unit)
        point = _add_or_cancel(state.point, length * step, share=16 * epsilon())
        point = jnp.clip(point, self.lower, self.upper)
        after = state._replace(
            point=jnp.where(leaving, jnp.where(direction < 0, self.lower, self.upper), point),
            free=(state.free | entering) & ~leaving,
            lost=has_residual & jnp.any(leaving),
        )
        dual_change = length * dual_step * (prices.scale / row_unit)
        duals = _add_or_cancel(state.duals, dual_change, share=_relative_noise())
        return after._replace(duals=jnp.where(jnp.pad(self.loose(after), (1, 0)), 0, duals))

    def search_line(
        self, state: MasterState, prices: _Prices, direction: Array, length: Array
    ) -> Array:
        """The step along `direction`, for a cost whose curvature changes on the way."""
        relaxation_direction = state.split(direction)[1]
        first_slope = self.slope(state.relaxation)
        rounding = 8 * epsilon() * prices.scale
        noise = rounding * jnp.sum(jnp.abs(relaxation_direction) / _or_one(prices.units))
        start = jnp.sum(prices.reduced * direction) - noise

        def slope_at(step: Array) -> Array:
            slope = self.slope(state.relaxation + step * relaxation_direction)
            return start + jnp.sum((slope - first_slope) * relaxation_direction)

        return line_search(slope_at, length)


def _relative_noise() -> float:
    """The relative rounding error that a few linear solves may leave."""
    return epsilon() ** 0.75


def _add_or_cancel(start: Array, step: Array, share: float) -> Array:
    """The sum, or 0 if only this fraction is left, which no relative test would ever accept."""
    return jnp.where(jnp.abs(start + step) <= share * jnp.abs(start), 0, start + step)


def _or_one(sizes: Array) -> Array:
    return jnp.where(sizes > 0, sizes, 1)


def _with_one(rows: Array) -> Array:
    return jnp.concatenate([jnp.ones(1, rows.dtype), rows])


def _left_sides(entries: Array, variables: list[Array]) -> Array:
    """The left side of each equation."""
    weights, relaxation, surplus = variables
    return times(entries.T, weights) - jnp.pad(relaxation + surplus, (1, 0))
