"""Column generation: the best mixture of whole policies (Dantzig and Wolfe 1960).

It progresses quickly at first, because a policy changes in all its states at once, and it always
reaches the optimum. But with many constraints it slows down near the end.
"""

import enum
from collections import deque
from collections.abc import Callable

import numpy as np

from rescrl_jax.host.master import Goal, Master
from rescrl_jax.host.program import Column, ImprovedChoice, Policy, Program
from rescrl_jax.host.tableau import MixtureTableau

_MOST_STALLS = 10
_MOST_IDLE_ROUNDS = 30
_SMOOTHED_LIMITS = 4  # the number of constraints from which the multipliers are smoothed
_SMOOTHING = 0.8  # the weight of the best multipliers so far
_ROUGH_SHARE = 2e-3  # the error that an iterative solve may leave, relative to the last `lead`
_REMEMBERED_VALUES = 6
_REMEMBERED_COLUMNS = 200
Watcher = Callable[[float], None]  # takes a bound on the gap, or infinity while there is none


class Accuracy(enum.Enum):
    ROUGH = enum.auto()  # policies are evaluated only as closely as the progress calls for
    FULL = enum.auto()
    CAREFUL = enum.auto()  # also, each comes from the certificate's search, which is more exact


class Pool:
    """The policies found so far. They depend on no cost and no threshold, so runs share them."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.evaluations = 0
        self.columns: list[Column] = []
        self.is_rough = False  # whether any column is
        self._values: deque[np.ndarray] = deque(maxlen=_REMEMBERED_VALUES)
        self.last: Policy | None = None

    def evaluate(self, choice: np.ndarray | None = None, error: float = 0) -> Policy:
        """Evaluate this policy or the last, and keep its column. It may be off by `error`."""
        last = self.last
        if choice is None:
            choice = last.choice if last else self.program.first_choice()
        is_known = last and self.columns and (error or not last.is_rough)
        if last and is_known and np.array_equal(choice, last.choice):
            return last
        guess = vars(last).get("values") if last else None  # only if they have been solved for
        self.last = last = None  # which frees its factors before the next are made
        self.last = policy = self.program.evaluate(choice, guess, error)
        self.is_rough = self.is_rough or policy.is_rough
        self.evaluations += 1
        if np.isfinite(policy.totals).all() or not self.columns:
            self.columns.append(Column(choice.astype(np.int32), policy.totals, policy.sizes))
            if policy.floor is not None:
                self._values.append(policy.floor)
        return policy

    def floor(self, prices: np.ndarray) -> np.ndarray | None:
        """In each state, the best value of the weighted signals among the last few policies."""
        return (
            np.max([values @ prices for values in self._values], axis=0) if self._values else None
        )


class ColumnGeneration:
    """The search for one goal. `done` is set once no policy can improve on the mixture."""

    def __init__(self, pool: Pool, goal: Goal, watch: Watcher, accuracy: Accuracy) -> None:
        self.pool = pool
        self.goal = goal
        self._watch = watch
        self._error_share = _ROUGH_SHARE if accuracy is Accuracy.ROUGH else 0.0
        self._careful = accuracy is Accuracy.CAREFUL
        self.last = pool.evaluate(error=self._error_share)
        del pool.columns[:-_REMEMBERED_COLUMNS]
        self.choice = self.last.choice  # the next to evaluate
        self.columns = list(pool.columns)
        _, totals, sizes, _ = zip(*self.columns, strict=True)
        first = max(i for i, column in enumerate(self.columns) if column.flows is None)
        self.mixtures = MixtureTableau(np.array(totals), np.array(sizes), first)
        self.master = Master(self.mixtures, goal)
        self.done = False
        self._stalls = 0
        self._objective = -np.inf
        self.centre: np.ndarray | None = None  # multipliers from another method
        self._step = 0.01  # from `centre` towards the master's multipliers
        self._idle_rounds = 0
        self._tried: list[np.ndarray] = []  # the best multipliers so far, and the last
        self.lead = np.inf  # the last policy's relative gain over the mixture before it

    def one_round(self) -> None:
        """Add the next policy's column, solve the master, and price a better policy."""
        pool, master = self.pool, self.master
        policy = pool.evaluate(self.choice, error=self._error_share * min(self.lead, 0.1))
        for column in pool.columns[len(self.columns) :]:
            if hasattr(master, "totals"):
                lead = abs((column.totals - master.totals) @ master.prices)
                self.lead = lead / (master.size or 1)
            self.columns.append(column)
            self.mixtures.add(column.totals, column.sizes)
        solved = master.solve()
        prices = self._smoothed(master.prices)
        better, shortfall, loop = self._improve(prices, policy)
        if loop:
            pool.columns.append(loop)
        # Only the master's own multipliers bound the gap, or can show that no policy is better.
        is_unsmoothed = np.array_equal(prices, master.prices)
        reduced_cost = (policy.totals - master.totals) @ prices
        if pool.is_rough:  # a rough column may flatter the mixture
            reduced_cost = max(reduced_cost, 0)
        gap = reduced_cost + shortfall if is_unsmoothed else np.inf
        self._watch(np.inf if master.is_phase_one else gap)
        self.done = solved and is_unsmoothed and (not shortfall or gap <= master.allowed_gap)
        # A single policy is about to be the answer, so it is first evaluated exactly.
        if self.done and policy.is_rough and not self.mixtures.point.any():
            self.done = False
            self._error_share = 0
        if self.done and master.is_phase_one and master.tolerate_misses():
            self.done = False
        self._stalls += not solved
        self.done |= self._idle_rounds > _MOST_IDLE_ROUNDS and is_unsmoothed
        self.done |= self._stalls > _MOST_STALLS or not np.isfinite(policy.totals).all()
        self.choice = better
        self.last = policy

    def _improve(self, prices: np.ndarray, policy: Policy) -> ImprovedChoice:
        program = self.pool.program
        found = program.improve(prices, policy, self.pool.floor(prices))
        if found.loop or not self._careful:
            return found
        best = program.best_response(prices, policy, enough=0)
        if np.array_equal(best.actions, policy.choice) or not np.isfinite(best.bound):
            return ImprovedChoice(policy.choice, shortfall=0)
        return ImprovedChoice(best.actions, best.bound - 2 * best.rounding - policy.totals @ prices)

    def _smoothed(self, prices: np.ndarray) -> np.ndarray:
        """Multipliers part of the way from the best so far to the master's (Wentges 1997).

        With many constraints the master's oscillate widely, and each policy is then of little use.
        After a round that gained nothing they are not smoothed.
        """
        master, goal = self.master, self.goal
        gain = master.objective - self._objective
        self._objective = master.objective
        gained = gain > 0
        is_idle = abs(gain) <= 1e-13 * master.size and self.lead < 1e-9
        self._idle_rounds = self._idle_rounds + 1 if is_idle else 0
        if self.centre is not None:  # which is nearly right, so only a step from it is needed
            self._step = min(1, self._step * (0.8 if gained else 1.5))
            size = (self.centre[1:] @ goal.shortfall_units) / (prices[1:] @ goal.shortfall_units)
            away = np.nan_to_num(size) * prices if master.is_phase_one else prices - self.centre
            return self.centre + self._step * away if self._step < 1 else prices
        if master.is_phase_one or len(goal.bounds) < _SMOOTHED_LIMITS:
            return prices
        totals = np.array([column.totals for column in self.columns])

        def dual_bound(at: np.ndarray) -> float:
            conjugate = goal.cost.dual(at[1:], master.relaxation)[1]
            return (totals @ at).max() - at[1:] @ goal.bounds + float(conjugate)

        best = min(self._tried or [prices], key=dual_bound)
        smoothed = _SMOOTHING * best + (1 - _SMOOTHING) * prices if gained else prices
        self._tried = [best, smoothed]
        return smoothed

    def mixture(self) -> list[tuple[float, Column]]:
        """The columns that have any weight, heaviest first."""
        weights = self.mixtures.weights()
        return [(weights[i], self.columns[i]) for i in np.argsort(-weights) if weights[i] > 0]
