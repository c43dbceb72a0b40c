"""The restricted master program: the best point of a `Tableau`, with hard constraints first."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rescrl_jax.host.active_set import ActiveSet, Terms
from rescrl_jax.host.tableau import Tableau
from rescrl_jax.markov.records import RESOLUTION

_MOST_NEWTON_STEPS = 200


@dataclass(frozen=True)
class Goal:
    """The cost, thresholds and tolerance of one run."""

    cost: Any  # a `ScaledCost`
    bounds: np.ndarray  # (m,) b
    shortfall_units: np.ndarray  # (m,)
    tolerance: float

    @property
    def hard(self) -> np.ndarray:
        return np.array(self.cost.hard, bool)


class Master:
    """After `solve`, it has the point's `totals`, `relaxation` and `multiplier`.

    It is in *phase one* if the hard constraints cannot be met within the tableau. The point then
    minimises their violation, and `prices` applies to that violation alone.
    """

    def __init__(self, tableau: Tableau, goal: Goal, relaxation: np.ndarray | None = None) -> None:
        self.tableau = tableau
        self.goal = goal
        self.relaxation = np.zeros_like(goal.bounds) if relaxation is None else relaxation
        self._tolerated = np.zeros_like(goal.bounds)
        self._active_set: ActiveSet | None = None

    @property
    def prices(self) -> np.ndarray:
        """(1, λ), or (0, λ) in phase one: the weights on the signals for pricing a new policy."""
        return np.concatenate([[float(not self.is_phase_one)], self.multiplier])

    @property
    def is_tight(self) -> np.ndarray:
        return (self.multiplier > 0) | (self._slack() < 1e-7 * self._units())

    @property
    def size(self) -> float:
        """Of the objective's terms."""
        if self.is_phase_one:
            return -self.objective
        return self.tableau.total_sizes()[0] + abs(self.objective - self.totals[0])

    @property
    def allowed_gap(self) -> float:
        """A quarter of the certificate's, which leaves it room for its own errors."""
        return (
            self.goal.tolerance * self.size + RESOLUTION * (self.multiplier @ self._units())
        ) / 4

    def aimed_at(self, goal: Goal) -> "Master":
        """Switch to another goal, warm-started from the current point."""
        if not np.array_equal(goal.bounds, self.goal.bounds):
            self._active_set = None
            self._tolerated = np.zeros_like(goal.bounds)
        self.goal = goal
        return self

    def tolerate_misses(self) -> bool:
        """Proceed to phase two if the violation is well within the tolerance."""
        missed = self._missed()
        near = bool((missed <= self.goal.tolerance / 8 * self._units()).all())
        self._tolerated += near * missed
        return near

    def solve(self) -> bool:
        """False if rounding kept it from the best point."""
        for _ in range(3):
            solved = self._meet_limits()
            if not self.is_phase_one:
                solved = self._optimise()
            if solved:
                break
            self._active_set = None
        self.totals = self.tableau.values()[1]
        self.multiplier = np.nan_to_num(
            np.clip(self._last_set.multiplier, 0, self._last_set.terms.caps)
        )
        self.objective = self._objective()
        return solved

    def _units(self) -> np.ndarray:
        return np.maximum(self.tableau.total_sizes()[1:], abs(self.goal.bounds))

    def _slack(self) -> np.ndarray:
        return self.tableau.values()[1][1:] - self.goal.bounds

    def _missed(self) -> np.ndarray:
        return np.maximum(-self._slack() - self._tolerated, 0) * self.goal.hard

    def _objective(self) -> float:
        if self.is_phase_one:
            return -float((self._missed() / self.goal.shortfall_units).sum())
        return self.totals[0] - float(self.goal.cost.extended_value(self.relaxation))

    def _run(self, terms: Terms) -> bool:
        """Warm-start from the last solve if the terms are the same."""
        if self._active_set is None or not _are_equal(terms, self._active_set.terms):
            self._active_set = ActiveSet(self.tableau, terms, self._active_set)
        self._last_set = self._active_set
        return self._active_set.solve()

    def _meet_limits(self) -> bool:
        """Phase one: minimise the violation of the hard constraints, if there is any."""
        goal = self.goal
        solved = True
        self.is_phase_one = bool((self._missed() > 2e-12 * self._units()).any())
        if self.is_phase_one:
            terms = Terms(
                reward_weight=0.0,
                bounds=goal.bounds - self._tolerated,
                inverse_curvature=np.zeros((len(goal.bounds),) * 2),
                caps=goal.hard / goal.shortfall_units,
            )
            solved = self._run(terms)
            self.is_phase_one = bool((self._missed() > 2e-12 * self._units()).any())
            self.relaxation = np.minimum(self._slack(), 0) * ~goal.hard
        return solved

    def _optimise(self) -> bool:
        """Phase two: maximise the reward, less the cost of the relaxation."""
        cost = self.goal.cost
        soft = ~self.goal.hard
        bounds = self.goal.bounds - self._tolerated
        # The point must start feasible, so a hard threshold is lowered by any rounding violation.
        # After that it stays where it is.
        if self._active_set is not None and self._active_set.terms.reward_weight:
            bounds = np.where(soft, bounds, self._active_set.terms.bounds)
        else:
            bounds -= self._missed()
        if cost.is_general and soft.any():
            return self._optimise_custom(bounds)
        inverse_curvature, caps = cost.responses()
        solved = self._run(
            Terms(
                reward_weight=1.0,
                bounds=bounds,
                inverse_curvature=np.diag(inverse_curvature),
                caps=caps,
            )
        )
        multiplier = np.maximum(self._last_set.multiplier, 0)
        loosened = np.where(multiplier >= caps, np.minimum(self._slack(), 0), 0)
        self.relaxation = np.nan_to_num(
            soft * loosened - inverse_curvature * np.where(inverse_curvature > 0, multiplier, 0)
        )
        return solved

    def _optimise_custom(self, bounds: np.ndarray) -> bool:
        """Newton's method on h: solve under its quadratic model, and search along the way there."""
        cost = self.goal.cost
        soft = ~self.goal.hard
        within = np.ix_(soft, soft)
        reward = self.tableau.values()[1][0]
        current = np.minimum(self.relaxation, self._slack()) * soft
        for _ in range(_MOST_NEWTON_STEPS):
            slope, curvature = map(np.asarray, cost.derivatives(current))
            units = np.where(self._units() > 0, self._units(), 1)
            scale = (self.tableau.total_sizes()[0] + abs(slope) @ units) or 1.0
            # The ridge does not move the answer. It keeps inverse_curvature·slope, which cancels,
            # within about a thousand times the constraints' sizes.
            ridge = (1e-3 * abs(slope) @ units + 1e-12 * scale) / units**2
            ridge += 1e-12 * curvature.diagonal()
            inverse_curvature = np.zeros_like(curvature)
            inverse_curvature[within] = np.linalg.inv((curvature + np.diag(ridge))[within])
            terms = Terms(
                reward_weight=1.0,
                bounds=bounds + current - inverse_curvature @ slope,
                inverse_curvature=inverse_curvature,
                caps=np.full(len(soft), np.inf),
            )
            solved = self._run(terms)
            if not solved:
                return False
            newton = current - inverse_curvature @ (slope + self._last_set.multiplier)
            target = np.minimum(newton, self._slack()) * soft
            self.relaxation = target
            # Newton's method only creeps up on a flat minimum, which is usually at 0.
            unpriced = not self._last_set.multiplier.any() and (self._slack() >= 0)[soft].all()
            if unpriced and not (np.asarray(cost.derivatives(0 * current)[0]) * soft).any():
                self.relaxation = 0 * current
                break
            rise = self.tableau.values()[1][0] - reward
            error = (np.asarray(cost.derivatives(target)[0]) + self._last_set.multiplier) * soft
            if (
                abs(error) @ units <= 1e-12 * scale
                or (abs(target - current) <= 1e-14 * units).all()
            ):
                break
            length = _step_length(cost, current, target - current, rise)
            reward = reward + length * rise
            current = current + length * (target - current)
        return solved


def _are_equal(terms: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    return all(map(np.array_equal, terms, other))


def _step_length(cost: Any, start: np.ndarray, step: np.ndarray, rise: float) -> float:
    """Halve the step until the slope of h − reward at its end is under half that at its start."""

    def slope(length: float) -> float:
        return float(np.asarray(cost.derivatives(start + length * step)[0]) @ step - rise)

    length = 1.0
    first = slope(0.0)
    while first < 0 and length > 1e-9 and not slope(length) <= -first / 2:
        length /= 2
    return length
