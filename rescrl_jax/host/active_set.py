"""The best point of a `Tableau`, by an active-set method (Nocedal and Wright 2006, 16.5).

A nonbasic variable is *free* (superbasic), or fixed where it is. A constraint is *tight* (met
exactly, with any λ), *loose* (met with slack, so λ = 0) or *capped* (violated, with λ at its
upper bound). One iteration has three steps:

1. Find a direction. Away from the optimum of the present free variables and tight constraints, it
   is the Newton step to there (`_newton`). At that optimum, release the variable with the best
   reduced cost, or a constraint whose λ is out of bounds (`_release`). If there is none, stop.
2. Move until the gain is used up, or the ratio test finds something that blocks (`_take`).
3. Update the active set (`_block`). A free variable that has fallen to 0 is fixed, a basic one
   leaves the basis (`Tableau.pivot`), and a constraint that has been reached becomes tight.
"""

import enum
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.lapack import dgesv

from rescrl_jax.host.tableau import Tableau
from rescrl_jax.markov.systems import EPSILON

_NOISE = 1e-12  # the relative rounding error that a few linear solves may leave
_MOST_RESTARTS = 8
_LOOSE, _TIGHT, _CAPPED = 1, 0, -1  # the sign that the constraint's surplus may have


class Terms(NamedTuple):
    """The objective. At multipliers λ, the totals must reach `bounds − inverse_curvature·λ`."""

    reward_weight: float  # 0 while only the hard constraints' violation counts
    bounds: np.ndarray  # (m,)
    inverse_curvature: np.ndarray  # (m, m) of the cost h; 0 for a hard constraint or a linear cost
    caps: np.ndarray  # (m,) upper bounds on λ, at which a constraint is relaxed by any amount


class _Move(NamedTuple):
    variables: np.ndarray  # (moving,) the free ones, and last any that has just been released
    direction: np.ndarray  # (moving,)
    step_scales: np.ndarray  # (moving,) amounts that have a like effect on the tight constraints
    multiplier_direction: np.ndarray  # (m,)
    length: float  # if nothing blocks


class _StepResult(enum.Enum):
    COMPLETED = enum.auto()
    BLOCKED = enum.auto()
    FAILED = enum.auto()  # the move is unbounded, or rounding has ruined it


class ActiveSet:
    free: list[int]
    statuses: np.ndarray  # (m,) each constraint is _LOOSE, _TIGHT or _CAPPED
    multiplier: np.ndarray  # (m,)

    def __init__(self, tableau: Tableau, terms: Terms, last: "ActiveSet | None" = None) -> None:
        """`last` is the set that left the tableau's point where it is."""
        self.tableau = tableau
        self.terms = terms
        # Whether the point is the best for its free variables, so that no Newton step is due.
        self._at_best = last is None or not _only_cost_strengths_differ(terms, last.terms)
        if last is None or self._at_best:
            self._restart()
            return
        # The point stays feasible if each constraint is relaxed as much as it was.
        old = last.terms.inverse_curvature.diagonal()
        new = terms.inverse_curvature.diagonal()
        self.free = last.free
        self.statuses = last.statuses
        self.multiplier = last.multiplier * np.divide(
            old, new, out=np.ones_like(new), where=new > 0
        )

    def _restart(self) -> None:
        """Keep the point, with every variable fixed, and classify each constraint by its slack."""
        inverse_curvature = self.terms.inverse_curvature
        caps = self.terms.caps
        slack = self.tableau.values()[1][1:] - self.terms.bounds
        is_curved = inverse_curvature.diagonal() > 0
        noise = 16 * EPSILON * self._constraint_scales()
        self.statuses = np.where((slack < -noise) & ~is_curved & (caps > 0), _CAPPED, _LOOSE)
        self.multiplier = np.where(self.statuses == _CAPPED, caps, 0.0)
        # Where a cost couples the constraints, relaxing one can make another violated.
        while True:
            surplus = slack + inverse_curvature @ self.multiplier
            missed = is_curved & (self.statuses == _LOOSE) & (surplus < -noise)
            if not missed.any():
                break
            self.statuses[missed] = _TIGHT
            tight = self.statuses == _TIGHT
            self.multiplier[tight] = np.linalg.solve(
                inverse_curvature[np.ix_(tight, tight)], -slack[tight]
            )
        self.free = []

    def _constraint_scales(self) -> np.ndarray:
        return np.maximum(self.tableau.total_sizes()[1:], abs(self.terms.bounds))

    def solve(self) -> bool:
        """Move to the best point. False if rounding, or a hard constraint, stands in the way."""
        at_best = self._at_best
        self._at_best = True
        restarts = 0
        for _ in range(100 + 20 * (len(self.tableau.ids) + len(self.multiplier))):
            if not np.isfinite(self.multiplier).all():
                return False
            self._measure()
            move = self._release() if at_best and not self._drifted else self._newton()
            if move is None:
                return True
            outcome = self._take(move)
            if outcome is _StepResult.FAILED or (outcome is _StepResult.BLOCKED and self._drifted):
                restarts += 1
                if restarts > _MOST_RESTARTS:
                    return False
                self._restart()
                at_best = True
            else:
                at_best = outcome is _StepResult.COMPLETED
        return False

    def _measure(self) -> None:
        """Recompute the values at the point, and how far rounding has made the surpluses drift."""
        terms = self.terms
        self._basics, self.totals = self.tableau.values()
        sizes = self.tableau.total_sizes()
        self.constraint_scales = np.maximum(sizes[1:], abs(terms.bounds))
        self._surplus = self.totals[1:] - terms.bounds + terms.inverse_curvature @ self.multiplier
        self._scale = terms.reward_weight * sizes[0] + abs(self.multiplier) @ self.constraint_scales
        self._tight = (self.statuses == _TIGHT).nonzero()[0]
        # Only rounding puts a surplus on the side that its status forbids.
        noise = _NOISE * (
            self.constraint_scales + abs(terms.inverse_curvature) @ abs(self.multiplier)
        )
        wrong = (self._surplus * self.statuses <= 0) & (abs(self._surplus) > noise)
        self._drift = np.where(wrong & (terms.caps > 0), self._surplus, 0)
        self._drifted = bool(self._drift.any())

    def _newton(self) -> _Move:
        """The step to the optimum for the present free variables and tight constraints."""
        terms, tight = self.terms, self._tight
        free = np.array(self.free, int)
        target = np.where(self.statuses == _CAPPED, terms.caps, 0.0)  # λ after the step
        effects = self.tableau.effects[:, free]
        gains = terms.reward_weight * effects[0] + target @ effects[1:]
        wanted = (terms.inverse_curvature @ (self.multiplier - target) - self._drift)[tight]
        direction, step_scales, tight_multiplier = self._solve_kkt(free, -gains, wanted)
        target[tight] = tight_multiplier
        # A Newton step cannot mend a constraint that is not tight.
        length = np.nan if self._drift[self.statuses != _TIGHT].any() else 1.0
        return _Move(free, direction, step_scales, target - self.multiplier, length)

    def _release(self) -> _Move | None:
        """Release the variable with the best reduced cost, or a constraint. None at the optimum."""
        tableau, multiplier = self.tableau, self.multiplier
        weights = np.concatenate([[self.terms.reward_weight], multiplier])
        reduced_costs = weights @ tableau.effects
        noise = 8 * EPSILON * (tableau.sizes @ abs(weights))
        scores = np.where(reduced_costs > noise, reduced_costs * tableau.reach, 0)
        # A variable that is fixed above 0 goes first, so that the answer is a vertex.
        scores[tableau.point > 0] = np.inf
        scores[self.free] = 0
        best = int(scores.argmax()) if len(scores) else None

        # A constraint whose λ is below 0 or above its cap goes before any other variable.
        violations = np.maximum(-multiplier, multiplier - self.terms.caps)
        widest = np.maximum(
            self.constraint_scales, tableau.sizes[self.free, 1:].max(axis=0, initial=0)
        )
        worth = np.where(violations * widest > 8 * EPSILON * self._scale, violations * widest, 0)
        if worth.any() and (best is None or scores[best] < np.inf):
            constraint = int(worth.argmax())
            return self._release_constraint(constraint, violations[constraint])
        if best is None or scores[best] <= 0:
            return None
        sign = 1.0 if reduced_costs[best] > noise[best] else -1.0
        return self._release_variable(best, sign, gain=max(abs(reduced_costs[best]), noise[best]))

    def _release_variable(self, variable: int, sign: float, gain: float) -> _Move:
        """Move it by `sign`, while the free variables and λ keep the tight constraints tight."""
        free = np.array(self.free, int)
        effect = self.tableau.effects[1:, variable][self._tight]
        direction, step_scales, change = self._solve_kkt(free, np.zeros(len(free)), -sign * effect)
        step_scale = 1 / np.max(abs(effect) / self._row_scales(free), initial=1)
        self.free.append(variable)
        multiplier_direction, length = self._line_search(change, gain)
        return _Move(
            variables=np.array(self.free),
            direction=np.append(direction, sign),
            step_scales=np.append(step_scales, step_scale),
            multiplier_direction=multiplier_direction,
            length=length,
        )

    def _release_constraint(self, constraint: int, gain: float) -> _Move:
        """Move off it, to the side that its λ asks for, while the other tight ones stay tight."""
        free = np.array(self.free, int)
        status = _LOOSE if self.multiplier[constraint] < 0 else _CAPPED
        wanted = status * (self._tight == constraint)
        direction, step_scales, change = self._solve_kkt(free, np.zeros(len(free)), wanted)
        self.statuses[constraint] = status
        multiplier_direction, length = self._line_search(change, gain)
        return _Move(free, direction, step_scales, multiplier_direction, length)

    def _line_search(self, tight_change: np.ndarray, gain: float) -> tuple[np.ndarray, float]:
        """λ's direction, and the length at which h's curvature has used up the gain."""
        direction = np.zeros_like(self.multiplier)
        direction[self._tight] = tight_change
        curvature = direction @ self.terms.inverse_curvature @ direction
        return (direction, gain / curvature) if curvature > 0 else (0 * direction, np.inf)

    def _row_scales(self, free: np.ndarray) -> np.ndarray:
        """A positive scale for each tight constraint."""
        scales = self.constraint_scales[self._tight]
        if scales.all():
            return scales
        sizes = self.tableau.sizes[free][:, 1 + self._tight]
        smallest = np.min(sizes, axis=0, where=sizes > 0, initial=np.inf)
        return np.where(scales > 0, scales, np.where(smallest < np.inf, smallest, 1))

    def _solve_kkt(
        self, free: np.ndarray, gains: np.ndarray, wanted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The free variables' step z, its scales, and the tight constraints' λ, where

        effectsᵀ·λ = gains   and   effects·z + inverse_curvature·λ = wanted.
        """
        tight = self._tight
        count = len(free)
        if not len(tight):
            return np.full(count, np.nan), np.ones(count), np.zeros(0)
        # Equilibrate the rows, the columns and the objective.
        rows = self._row_scales(free)
        scale = self._scale or 1.0
        effects = self.tableau.effects[:, free][1 + tight] / rows[:, None]
        step_scales = 1 / abs(effects).max(axis=0, initial=1e-300)
        effects *= step_scales
        matrix = np.zeros((count + len(tight),) * 2, order="F")
        matrix[count:, :count] = effects
        matrix[:count, count:] = effects.T
        matrix[count:, count:] = (
            self.terms.inverse_curvature[tight][:, tight] * (scale / rows) / rows[:, None]
        )
        rhs = np.concatenate([gains * step_scales / scale, wanted / rows])
        _, _, answer, singular = dgesv(matrix, rhs, overwrite_a=True, overwrite_b=True)
        if singular:
            answer[:] = np.nan
        step, multiplier = answer[:count], answer[count:]
        # If a total must not move, and its terms do not cancel, then they are only rounding.
        terms = effects * step
        must_not_move = (wanted == 0) & (self.terms.inverse_curvature.diagonal()[tight] == 0)
        do_not_cancel = 2 * abs(terms.sum(1)) > abs(terms).sum(1)
        step[terms[must_not_move & do_not_cancel].any(axis=0)] = 0
        return step * step_scales, step_scales, multiplier * scale / rows

    def _take(self, move: _Move) -> _StepResult:
        """Go along the move as far as the ratio test allows."""
        tableau = self.tableau
        variables, direction = move.variables, move.direction
        rows = tableau.rows
        table = tableau.table[:, variables]
        if abs(table[:rows]).max(initial=0) > 1 / EPSILON:  # tiny pivots have left no digits
            return _StepResult.FAILED
        change = table @ direction
        surplus = change[rows + 1 :] + self.terms.inverse_curvature @ move.multiplier_direction

        # The ratio test covers the moving variables, then the basic ones, then the constraints.
        side = self.statuses * (self.terms.caps > 0)
        start = tableau.point[variables]
        room = np.concatenate([start, self._basics, side * self._surplus])
        fall = -np.concatenate([direction, change[:rows], side * surplus])
        # What only rounding moves must not block, or the next system would be singular.
        pace = abs(direction / move.step_scales)
        pace_noise = _NOISE * pace.max(initial=0)
        noise = np.concatenate(
            [
                pace_noise * move.step_scales,
                _NOISE * (abs(table[:rows]) @ abs(direction) + abs(direction).max(initial=0)),
                _NOISE / 16 * (abs(direction) @ tableau.sizes[variables, 1:]),
            ]
        )
        falling = (fall > noise).nonzero()[0]
        ratios = np.maximum(room[falling], 0) / fall[falling]
        length = min(move.length, ratios.min(initial=np.inf))
        if not np.isfinite(length + fall.sum() + move.multiplier_direction.sum()):
            return _StepResult.FAILED

        step = np.where((start == 0) & (pace <= pace_noise), 0, direction)
        tableau.point[variables] = np.maximum(_moved(start, length * step), 0)
        self.multiplier = _moved(self.multiplier, length * move.multiplier_direction)
        if length == move.length or (self._drifted and length > 0.99):
            self.multiplier[self.statuses == _LOOSE] = 0
            self.multiplier[self.statuses == _CAPPED] = self.terms.caps[self.statuses == _CAPPED]
            tableau.after_move(self.free)
            return _StepResult.COMPLETED
        # Of several that block at once, the fastest leaves the best-conditioned system.
        tied = falling[ratios <= length * (1 + _NOISE)]
        fastest = tied[(fall[tied] / (noise[tied] + 1e-300)).argmax()]
        self._block(int(fastest), move, table)
        tableau.after_move(self.free)
        return _StepResult.BLOCKED

    def _block(self, blocker: int, move: _Move, table: np.ndarray) -> None:
        """`blocker` counts the moving variables, then the basic ones, then the constraints."""
        row = blocker - len(move.variables)
        if row < 0:  # a free variable is fixed at 0
            self.tableau.point[self.free.pop(blocker)] = 0
        elif row < self.tableau.rows:  # a basic one leaves, and the one that moved it most enters
            entering = int(abs(table[row] * move.direction).argmax())
            self.tableau.pivot(row, self.free.pop(entering))
        else:
            self.statuses[row - self.tableau.rows] = _TIGHT


def _only_cost_strengths_differ(terms: Terms, other: Terms) -> bool:
    def outline(terms: Terms) -> tuple[Any, ...]:
        return (
            terms.reward_weight,
            terms.bounds,
            terms.inverse_curvature != 0,
            terms.caps > 0,
            terms.caps < np.inf,
        )

    is_diagonal = np.count_nonzero(terms.inverse_curvature) == np.count_nonzero(
        terms.inverse_curvature.diagonal()
    )
    return is_diagonal and all(map(np.array_equal, outline(terms), outline(other)))


def _moved(start: np.ndarray, step: np.ndarray) -> np.ndarray:
    """The sum, or 0 where it is only what rounding leaves of a cancellation."""
    end = start + step
    end[abs(end) <= 8 * EPSILON * abs(start)] = 0
    return end
