"""Column generation: the best mixture of whole deterministic policies.

It makes great strides at first, because a policy changes in all its states at once, and it always
gets to the optimum. But with many limits it slows down near the end.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rescrl_jax.host.discounted import Evaluated
from rescrl_jax.host.master import Goal, Master
from rescrl_jax.host.model import Totals
from rescrl_jax.host.tableau import Mixtures

_MOST_STALLS = 10
_STEADIED_LIMITS = 4  # from which prices are steadied
_STEADINESS = 0.8  # the share that the best prices so far then have
_ROUGH_SHARE = 2e-3  # of the last policy's lead: the error that iteration may leave
_REMEMBERED_VALUES, _REMEMBERED_COLUMNS = 6, 200
Watcher = Callable[[float], None]  # takes a bound on the gap, or infinity while there is none


@dataclass
class Column:
    actions: np.ndarray
    totals: np.ndarray
    sizes: np.ndarray


class Pool:
    """The policies found so far. They depend on no cost and no threshold, so runs share them."""

    def __init__(self, model: Any) -> None:
        """`model` is a `HostModel`."""
        self.model, self.evaluations = model, 0
        self._first = model.first_actions()
        self.columns: list[Column] = []
        self.is_rough = False  # whether any column is
        self._values: deque[np.ndarray] = deque(maxlen=_REMEMBERED_VALUES)
        self._last: tuple[np.ndarray, Evaluated] | None = None

    def _known(self, actions: np.ndarray, error: float = 0) -> Evaluated | None:
        if self._last and np.array_equal(actions, self._last[0]):
            return None if self._last[1].is_rough and not error else self._last[1]
        return None

    def evaluate(self, actions: np.ndarray, error: float = 0) -> Evaluated:
        """Evaluate a policy, and keep its column. Its totals may be off by the share `error`."""
        if self._last is None or not self._known(actions, error):
            guess, self._last = self._last and self._last[1].values, None
            policy = self.model.evaluate(actions, guess, error)
            self.is_rough |= policy.is_rough
            small = actions.astype(np.min_scalar_type(actions.max()))
            self._last, self.evaluations = (actions, policy), self.evaluations + 1
            if (policy.is_sound and np.isfinite(policy.totals).all()) or not self.columns:
                self.columns.append(Column(small, policy.totals, policy.sizes))
                if policy.floor is not None:
                    self._values.append(policy.floor)
        return self._last[1]

    def evaluate_table(self, table: np.ndarray, actions: np.ndarray) -> tuple[Evaluated, Totals]:
        """For a policy that mostly takes `actions`."""
        guess = self._last and self._last[1].values
        known = self._known(actions) if np.count_nonzero(table) == len(table) else None
        self.evaluations += known is None
        return self.model.evaluate_table(table, guess, known)

    def floor(self, prices: np.ndarray) -> np.ndarray | None:
        """The most that any of the last few policies earns of a mix, from each state."""
        return np.max([own @ prices for own in self._values], axis=0) if self._values else None

    def forget_oldest(self) -> None:
        del self.columns[:-_REMEMBERED_COLUMNS]

    def forget_all(self) -> None:
        if self._last:
            self._first = self._last[0]
        self.columns, self.is_rough, self._last = [], False, None

    def first_actions(self) -> np.ndarray:
        return self._last[0] if self._last else self._first


class Generation:
    """The search for one goal. `done` is set once no policy can improve on the mixture."""

    def __init__(
        self, pool: Pool, goal: Goal, watch: Watcher, roughly: bool, careful: bool = False
    ) -> None:
        """`roughly` evaluates policies only as closely as the search's progress calls for.

        `careful` takes each next policy from the certificate's own search, which misses less.
        """
        self._share, self._careful = _ROUGH_SHARE * roughly, careful
        self.pool, self.goal, self._watch = pool, goal, watch
        self.actions = pool.first_actions()
        self.last = pool.evaluate(self.actions, self._share)
        pool.forget_oldest()
        self.columns = list(pool.columns)
        totals, sizes = (
            np.array([getattr(c, n) for c in self.columns]) for n in ("totals", "sizes")
        )
        self.mixtures = Mixtures(totals, sizes, len(totals) - 1)
        self.master = Master(self.mixtures, goal)
        self.done, self._stalls = False, 0
        self._objective = -np.inf
        self._tried: list[np.ndarray] = []  # the best prices so far, and the last
        self.lead = np.inf  # of the last policy over the mixture before it, as a share

    def one_round(self) -> None:
        pool, master = self.pool, self.master
        policy = pool.evaluate(self.actions, self._share * min(self.lead, 0.1))
        for column in pool.columns[len(self.columns) :]:
            self.lead = abs((column.totals - master.totals) @ master.prices) / (master.size or 1)
            self.columns.append(column)
            self.mixtures.add(column.totals, column.sizes)
        solved = master.solve()
        prices = self._steadied(master.prices)
        better, shortfall = self._improve(prices, policy)
        # Only the master's own prices bound the gap, or can show that no policy is better.
        is_own = np.array_equal(prices, master.prices)
        ahead = (policy.totals - master.totals) @ prices
        # A rough column may flatter the mixture.
        gap = (max(ahead, 0) if pool.is_rough else ahead) + shortfall if is_own else np.inf
        self._watch(np.inf if master.seeking else gap)
        self.done = solved and is_own and (better is self.actions or gap <= master.allowed_gap)
        # A single policy is about to be the answer, so it is first evaluated exactly.
        if self.done and policy.is_rough and not self.mixtures.point.any():
            self.done, self._share = False, 0
        if self.done and master.seeking and master.forgive():
            self.done = False
        self._stalls += not solved
        self.done |= self._stalls > _MOST_STALLS or not np.isfinite(policy.totals).all()
        self.actions, self.last = better, policy

    def _improve(self, prices: np.ndarray, policy: Evaluated) -> tuple[np.ndarray, float]:
        model = self.pool.model
        if not self._careful:
            return model.improve(prices, policy, self.actions, self.pool.floor(prices))
        best = model.best_response(prices, policy, 0)
        if np.array_equal(best.actions, self.actions) or not np.isfinite(best.bound):
            return self.actions, 0.0
        return best.actions, best.bound - 2 * best.rounding - policy.totals @ prices

    def _steadied(self, prices: np.ndarray) -> np.ndarray:
        """Prices part of the way from the best so far to the master's (Wentges 1997).

        With many limits the master's prices swing widely, and each policy is then of little use.
        After a round that gained nothing they are taken as they are.
        """
        master, goal = self.master, self.goal
        gained, self._objective = master.objective > self._objective, master.objective
        if master.seeking or len(goal.bounds) < _STEADIED_LIMITS:
            return prices
        totals = np.array([column.totals for column in self.columns])

        def dual_bound(at: np.ndarray) -> float:
            conjugate = goal.cost.dual(at[1:], master.relaxation)[1]
            return (totals @ at).max() - at[1:] @ goal.bounds + float(conjugate)

        best = min(self._tried or [prices], key=dual_bound)
        steadied = _STEADINESS * best + (1 - _STEADINESS) * prices if gained else prices
        self._tried = [best, steadied]
        return steadied

    def mixture(self) -> tuple[np.ndarray, list[Column]]:
        """The weights, heaviest first, and the policies that have any."""
        weights = self.mixtures.weights()
        used = [i for i in np.argsort(-weights, kind="stable") if weights[i] > 0]
        return weights[used], [self.columns[i] for i in used]
