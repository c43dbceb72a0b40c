"""The best point of a `Tableau`, by an active-set method (Nocedal and Wright 2006, 16.5).

A variable is *free* or held where it is. A constraint is *tight* (met exactly, with any λ), *loose*
(met with room to spare, so λ = 0) or *capped* (missed, with λ at the most that it can be). A move
is one of two kinds. A Newton step finds the best point with the present free variables and tight
constraints. Or, from that point, one variable or constraint is let go and pushed for as long as it
gains. Either ends early where a variable falls to 0 or a constraint becomes tight.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.lapack import dgesv

from rescrl_jax.host.systems import EPSILON
from rescrl_jax.host.tableau import Tableau

_NOISE = 1e-12  # the share of a number that a few linear solves may leave as rounding
_MOST_RESTARTS = 8
_LOOSE, _TIGHT, _CAPPED = 1, 0, -1  # the sign that the constraint's surplus may have


class Terms(NamedTuple):
    """The objective, as how each limit answers its price: it asks for `bounds − compliance·λ`."""

    reward: float  # its weight: 0 while only the hard constraints' shortfall counts
    bounds: np.ndarray  # (m,)
    compliance: np.ndarray  # (m, m) the inverse of h's curvature; 0 for a limit that does not bend
    caps: np.ndarray  # (m,) at this λ a limit gives way by any amount


class _Move(NamedTuple):
    variables: np.ndarray  # (moving,) the free ones, and then any that is pushed
    direction: np.ndarray  # (moving,)
    units: np.ndarray  # (moving,) of like effect on the tight constraints
    multiplier: np.ndarray  # (m,) its direction
    length: float  # if nothing blocks


class ActiveSet:
    free: list[int]
    states: np.ndarray  # (m,) of the constraints
    multiplier: np.ndarray  # (m,)

    def __init__(self, tableau: Tableau, terms: Terms, last: "ActiveSet | None" = None) -> None:
        """`last` is the set that left the tableau's point where it is."""
        self.tableau, self.terms = tableau, terms
        # Whether the point is the best for its free variables, so that no Newton step is due.
        self._at_best = last is None or not _only_cost_strengths_differ(terms, last.terms)
        if last is None or self._at_best:
            self._restart()
            return
        # The point stays feasible if each limit is loosened as much as it was.
        old, new = last.terms.compliance.diagonal(), terms.compliance.diagonal()
        self.free, self.states = last.free, last.states
        self.multiplier = last.multiplier * np.divide(
            old, new, out=np.ones_like(new), where=new > 0
        )

    def _restart(self) -> None:
        """Keep the point, with every variable held, and class each constraint by its slack."""
        compliance, caps = self.terms.compliance, self.terms.caps
        slack = self.tableau.values()[1][1:] - self.terms.bounds
        bends, noise = compliance.diagonal() > 0, 16 * EPSILON * self._units()
        self.states = np.where((slack < -noise) & ~bends & (caps > 0), _CAPPED, _LOOSE)
        self.multiplier = np.where(self.states == _CAPPED, caps, 0.0)
        # Where a cost couples the limits, one that gives way can make another be missed.
        while (
            missed := bends
            & (self.states == _LOOSE)
            & (slack + compliance @ self.multiplier < -noise)
        ).any():
            self.states[missed] = _TIGHT
            tight = self.states == _TIGHT
            self.multiplier[tight] = np.linalg.solve(
                compliance[np.ix_(tight, tight)], -slack[tight]
            )
        self.free = []

    def _units(self) -> np.ndarray:
        return np.maximum(self.tableau.total_sizes()[1:], abs(self.terms.bounds))

    def solve(self) -> bool:
        """Move to the best point. False if rounding, or a hard constraint, stands in the way."""
        at_best, self._at_best, restarts = self._at_best, True, 0
        for _ in range(100 + 20 * (len(self.tableau.names) + len(self.multiplier))):
            if not np.isfinite(self.multiplier).all():
                return False
            self._measure()
            move = self._push() if at_best and not self._drifted else self._newton()
            if move is None:
                return True
            blocked = self._take(move)
            if blocked is None or (blocked and self._drifted):
                if (restarts := restarts + 1) > _MOST_RESTARTS:
                    return False
                self._restart()
                blocked = False
            at_best = not blocked
        return False

    def _measure(self) -> None:
        terms = self.terms
        self._basics, self.totals = self.tableau.values()
        sizes = self.tableau.total_sizes()
        self.units = np.maximum(sizes[1:], abs(terms.bounds))
        self._surplus = self.totals[1:] - terms.bounds + terms.compliance @ self.multiplier
        self._scale = terms.reward * sizes[0] + abs(self.multiplier) @ self.units
        self._tight = (self.states == _TIGHT).nonzero()[0]
        # Only rounding puts a surplus on the side that its state forbids.
        noise = _NOISE * (self.units + abs(terms.compliance) @ abs(self.multiplier))
        wrong = (self._surplus * self.states <= 0) & (abs(self._surplus) > noise)
        self._drift = np.where(wrong & (terms.caps > 0), self._surplus, 0)
        self._drifted = bool(self._drift.any())

    def _newton(self) -> _Move:
        terms, tight, free = self.terms, self._tight, np.array(self.free, int)
        target = np.where(self.states == _CAPPED, terms.caps, 0.0)
        effects = self.tableau.effects[:, free]
        gains = terms.reward * effects[0] + target @ effects[1:]
        wanted = (terms.compliance @ (self.multiplier - target) - self._drift)[tight]
        direction, units, target[tight] = self._balance(free, -gains, wanted)
        # A Newton step cannot mend a constraint that is not tight.
        length = np.nan if self._drift[self.states != _TIGHT].any() else 1.0
        return _Move(free, direction, units, target - self.multiplier, length)

    def _push(self) -> _Move | None:
        """Let go of what has most to gain, or give None if nothing has."""
        tableau, multiplier = self.tableau, self.multiplier
        weights = np.concatenate([[self.terms.reward], multiplier])
        gains, noise = weights @ tableau.effects, 8 * EPSILON * (tableau.sizes @ abs(weights))
        promise = np.where(gains > noise, gains * tableau.reach, 0)
        # A variable that is held above 0 goes first, so that the answer is a vertex.
        promise[tableau.point > 0] = np.inf
        promise[self.free] = 0
        best = int(promise.argmax()) if len(promise) else None

        beyond = np.maximum(-multiplier, multiplier - self.terms.caps)
        widest = np.maximum(self.units, tableau.sizes[self.free, 1:].max(axis=0, initial=0))
        worth = np.where(beyond * widest > 8 * EPSILON * self._scale, beyond * widest, 0)
        if worth.any() and (best is None or promise[best] < np.inf):
            row = int(worth.argmax())
            return self._push_constraint(row, beyond[row])
        if best is None or promise[best] <= 0:
            return None
        sign = 1.0 if gains[best] > noise[best] else -1.0
        return self._push_variable(best, sign, max(abs(gains[best]), noise[best]))

    def _push_variable(self, variable: int, sign: float, gain: float) -> _Move:
        free, effect = np.array(self.free, int), self.tableau.effects[1:, variable][self._tight]
        direction, units, change = self._balance(free, np.zeros(len(free)), -sign * effect)
        own_unit = 1 / np.max(abs(effect) / self._row_units(free), initial=1)
        self.free.append(variable)
        moving = np.array(self.free), np.append(direction, sign), np.append(units, own_unit)
        return _Move(*moving, *self._until_spent(change, gain))

    def _push_constraint(self, row: int, gain: float) -> _Move:
        free, state = np.array(self.free, int), _LOOSE if self.multiplier[row] < 0 else _CAPPED
        wanted = state * (self._tight == row)
        direction, units, change = self._balance(free, np.zeros(len(free)), wanted)
        self.states[row] = state
        return _Move(free, direction, units, *self._until_spent(change, gain))

    def _until_spent(self, change: np.ndarray, gain: float) -> tuple[np.ndarray, float]:
        """λ's direction, and the length at which h's curvature has used up the gain."""
        multiplier = np.zeros_like(self.multiplier)
        multiplier[self._tight] = change
        bend = multiplier @ self.terms.compliance @ multiplier
        return (multiplier, gain / bend) if bend > 0 else (0 * multiplier, np.inf)

    def _row_units(self, free: np.ndarray) -> np.ndarray:
        units = self.units[self._tight]
        if units.all():
            return units
        sizes = self.tableau.sizes[free][:, 1 + self._tight]
        smallest = np.min(sizes, axis=0, where=sizes > 0, initial=np.inf)
        return np.where(units > 0, units, np.where(smallest < np.inf, smallest, 1))

    def _balance(
        self, free: np.ndarray, gains: np.ndarray, wanted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """z, its units and λ, where effectsᵀ·λ = gains and effects·z + compliance·λ = wanted."""
        tight, count = self._tight, len(free)
        if not len(tight):
            return np.full(count, np.nan), np.ones(count), np.zeros(0)
        rows, scale = self._row_units(free), self._scale or 1.0
        effects = self.tableau.effects[:, free][1 + tight] / rows[:, None]
        units = 1 / abs(effects).max(axis=0, initial=1e-300)
        effects *= units
        matrix = np.zeros((count + len(tight),) * 2, order="F")
        matrix[count:, :count], matrix[:count, count:] = effects, effects.T
        matrix[count:, count:] = (
            self.terms.compliance[tight][:, tight] * (scale / rows) / rows[:, None]
        )
        rhs = np.concatenate([gains * units / scale, wanted / rows])
        _, _, answer, singular = dgesv(matrix, rhs, overwrite_a=True, overwrite_b=True)
        if singular:
            answer[:] = np.nan
        # A limit that must not move, and whose terms do not cancel, shows them to be only rounding.
        terms = effects * answer[:count]
        fixed = (wanted == 0) & (self.terms.compliance.diagonal()[tight] == 0)
        answer[:count][terms[fixed & (2 * abs(terms.sum(1)) > abs(terms).sum(1))].any(axis=0)] = 0
        return answer[:count] * units, units, answer[count:] * scale / rows

    def _take(self, move: _Move) -> bool | None:
        """Make the move. Tell whether it was blocked, or None if it cannot be made."""
        tableau, (variables, direction, units, *_) = self.tableau, move
        rows, count = tableau.rows, len(variables)
        table = tableau.table[:, variables]
        if abs(table[:rows]).max(initial=0) > 1 / EPSILON:  # tiny pivots have left no digits
            return None
        change = table @ direction
        surplus = change[rows + 1 :] + self.terms.compliance @ move.multiplier
        # What only rounding moves must not block, or the next system would be singular.
        pace = abs(direction / units)
        noises = [
            _NOISE * pace.max(initial=0) * units,
            _NOISE * (abs(table[:rows]) @ abs(direction) + abs(direction).max(initial=0)),
            _NOISE / 16 * (abs(direction) @ tableau.sizes[variables, 1:]),
        ]
        side = self.states * (self.terms.caps > 0)
        fall = -np.concatenate([direction, change[:rows], side * surplus])
        room = np.concatenate([tableau.point[variables], self._basics, side * self._surplus])
        noise = np.concatenate(noises)
        falling = (fall > noise).nonzero()[0]
        limits = np.maximum(room[falling], 0) / fall[falling]
        length = min(move.length, limits.min(initial=np.inf))
        if not np.isfinite(length + fall.sum() + move.multiplier.sum()):
            return None

        step = np.where((room[:count] == 0) & (pace <= _NOISE * pace.max(initial=0)), 0, direction)
        tableau.point[variables] = np.maximum(_moved(room[:count], length * step), 0)
        self.multiplier = _moved(self.multiplier, length * move.multiplier)
        if length == move.length or (self._drifted and length > 0.99):
            self.multiplier[self.states == _LOOSE] = 0
            self.multiplier[self.states == _CAPPED] = self.terms.caps[self.states == _CAPPED]
            tableau.tidy(self.free)
            return False
        # Of several that block at once, the fastest leaves the best-conditioned system.
        tied = falling[limits <= length * (1 + _NOISE)]
        self._block(int(tied[(fall[tied] / (noise[tied] + 1e-300)).argmax()]), move, table)
        tableau.tidy(self.free)
        return True

    def _block(self, blocker: int, move: _Move, table: np.ndarray) -> None:
        """`blocker` counts the moving variables, then the basic ones, then the constraints."""
        row = blocker - len(move.variables)
        if row < 0:
            self.tableau.point[self.free.pop(blocker)] = 0
        elif row < self.tableau.rows:
            largest = int(abs(table[row] * move.direction).argmax())
            self.tableau.exchange(row, self.free.pop(largest))
        else:
            self.states[row - self.tableau.rows] = _TIGHT


def _only_cost_strengths_differ(terms: Terms, other: Terms) -> bool:
    def outline(terms: Terms) -> tuple[Any, ...]:
        return (
            terms.reward,
            terms.bounds,
            terms.compliance != 0,
            terms.caps > 0,
            terms.caps < np.inf,
        )

    is_diagonal = np.count_nonzero(terms.compliance) == np.count_nonzero(
        terms.compliance.diagonal()
    )
    return is_diagonal and all(map(np.array_equal, outline(terms), outline(other)))


def _moved(start: np.ndarray, step: np.ndarray) -> np.ndarray:
    """The sum, or 0 where it is only what rounding leaves of a cancellation."""
    end = start + step
    end[abs(end) <= 8 * EPSILON * abs(start)] = 0
    return end
