"""Discounted totals in NumPy and SciPy, for the host engine.

A *pair* is numbered action·S + state here, so that the best action is a maximum over whole rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from rescrl_jax.host.model import BestResponse, Totals
from rescrl_jax.host.product import Product
from rescrl_jax.host.systems import EPSILON, System, choose_system

_MOST_POLISHES = 60
_ROUGHEST = 1e-3
_BLOCK = 2**22  # numbers in one set of right-hand sides


@dataclass
class Evaluated:
    """A policy's equations, and their solution."""

    chain: scipy.sparse.csr_array  # γPπ
    system: System
    values: np.ndarray  # (state, signal)
    initial: np.ndarray
    is_rough: bool  # iteration stopped early, so this serves only to guide the search

    is_sound = True

    @property
    def floor(self) -> np.ndarray | None:
        """A chain that is iterated mixes so quickly that the next would gain nothing from this."""
        return None if self.system.iterates else self.values

    @cached_property
    def totals(self) -> np.ndarray:
        return self.initial @ self.values

    @cached_property
    def sizes(self) -> np.ndarray:
        return self.initial @ abs(self.values)

    @cached_property
    def visits(self) -> np.ndarray:
        """(state,)"""
        return np.maximum(self.system.solve(self.initial[:, None], None, True)[:, 0], 0)

    def visits_within(self, error: float) -> np.ndarray:
        if not self.system.iterates or "visits" in vars(self):
            return self.visits
        return np.maximum(self.system.solve(self.initial[:, None], None, True, error)[:, 0], 0)


class DiscountedOnHost:
    def __init__(self, matrix: Any, signals: Any, initial: Any, mask: Any, discount: float) -> None:
        self.states, self.actions, self.num_signals = signals.shape
        order = np.arange(self.states * self.actions).reshape(self.states, -1).T.ravel()
        self.ahead = matrix[order]  # γP, by (pair, successor)
        self.ahead.data *= discount
        self._backup = Product(self.ahead)
        self.signals = np.ascontiguousarray(signals.swapaxes(0, 1)).reshape(-1, self.num_signals)
        self.initial, self.discount = initial, discount
        self._unavailable = None if mask is None else np.flatnonzero(~mask.T)
        self._every_state = np.arange(self.states)
        self._make_system: Any = None

    def total(self, rate: Any) -> Any:
        return rate / (1 - self.discount)

    def pairs(self, actions: np.ndarray) -> np.ndarray:
        return actions.astype(np.intp) * self.states + self._every_state

    def first_actions(self) -> np.ndarray:
        reward = self.mixed_signal(np.eye(self.num_signals)[0])
        return reward.reshape(self.actions, -1).argmax(axis=0)

    def mixed_signal(self, weights: np.ndarray) -> np.ndarray:
        """By pair, and −∞ where an action is unavailable."""
        signal = self.signals.dot(weights)
        if self._unavailable is not None:
            signal[self._unavailable] = -np.inf
        return signal

    def bellman_backup(self, signal: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Q by (action, state)."""
        return self._backup(values, signal).reshape(self.actions, self.states)

    def evaluate(self, actions: np.ndarray, guess: Any = None, error: float = 0) -> Evaluated:
        """`error` is the share of the totals by which iteration may miss them."""
        pairs = self.pairs(actions)
        # The states' errors largely cancel in a total over many starts.
        error = min(error / np.linalg.norm(self.initial), _ROUGHEST)
        return self._evaluate(self.ahead[pairs], self.signals.take(pairs, axis=0), guess, error)

    def evaluate_table(
        self, policy: np.ndarray, guess: Any = None, known: Evaluated | None = None
    ) -> tuple[Evaluated, Totals]:
        """For (state, action) probabilities, with the errors of the totals. It may be `known`."""
        state, action = np.divmod(np.flatnonzero(policy), self.actions)
        starts = np.append(0, np.bincount(state, minlength=self.states).cumsum())
        parts = policy[state, action], action * self.states + state, starts
        chosen = scipy.sparse.csr_array(parts, shape=(self.states, len(self.signals)))
        earned = chosen @ self.signals
        own = known or self._evaluate(chosen @ self.ahead, earned, guess)
        residual = abs(earned + own.chain @ own.values - own.values)
        # Sizes and errors need only a few digits.
        visits = own.visits_within(_ROUGHEST / 10)
        sizes = (visits[state] * parts[0]) @ abs(self.signals.take(parts[1], axis=0))
        return own, Totals.of(own.totals, sizes, visits @ abs(own.values), visits @ residual)

    def visits_of(self, table: np.ndarray) -> np.ndarray:
        return self.evaluate_table(table)[0].visits

    def _evaluate(self, chain: Any, earned: np.ndarray, guess: Any, error: float = 0) -> Evaluated:
        system = self._system(chain)
        values = system.solve(earned, guess, False, error)
        return Evaluated(chain, system, values, self.initial, system.iterates and error > 0)

    def _system(self, chain: Any) -> System:
        if self._make_system is None:
            self._make_system = choose_system(chain, self._every_move)
        return self._make_system(chain, self.discount)

    def _every_move(self) -> scipy.sparse.csr_array:
        return self._leaving() @ self.ahead

    def _leaving(self) -> scipy.sparse.csr_array:
        """(state, pair): 1 where the pair is the state's."""
        count = len(self.signals)
        parts = np.ones(count), np.arange(count) % self.states, np.arange(count + 1)
        return scipy.sparse.csc_array(parts, shape=(self.states, count)).tocsr()

    def flow_balance(self) -> tuple[np.ndarray, scipy.sparse.csr_array]:
        """The available pairs, and the matrix that takes their occupancies to `initial`."""
        pairs = np.flatnonzero(np.isfinite(self.mixed_signal(np.zeros(self.num_signals))))
        return pairs, (self._leaving() - self.ahead.T).tocsc()[:, pairs].tocsr()

    def visits_and_totals(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of a deterministic policy, from one solve however many signals there are."""
        pairs = self.pairs(actions)
        visits = self._system(self.ahead[pairs]).solve(self.initial[:, None], None, True)[:, 0]
        return np.maximum(visits, 0), visits @ self.signals.take(pairs, axis=0)

    def advantages(self, policy: Evaluated, pairs: np.ndarray) -> np.ndarray:
        """(pair, signal): what a unit of flow through each pair adds to the policy's totals."""
        own = policy.values[pairs % self.states]
        return self.signals[pairs] + self.ahead[pairs] @ policy.values - own

    def diverted(self, policy: Evaluated, pairs: np.ndarray, states: np.ndarray) -> np.ndarray:
        """(state, pair): what that unit adds to the flow through the policy's own actions."""
        parts, width = [np.zeros((len(states), 0))], max(1, _BLOCK // self.states)
        # An error here counts only as much as these states do.
        error = min(1e-13 * policy.visits.sum() / (policy.visits[states].sum() + 1e-300), 1e-6)
        for first in range(0, len(pairs), width):
            some = pairs[first : first + width]
            inflow = self.ahead[some].toarray().T
            inflow[some % self.states, np.arange(len(some))] -= 1
            parts.append(policy.system.solve(inflow, None, True, error)[states])
        return np.hstack(parts)

    def backups_worth(self, work: float) -> int:
        """How many Bellman backups take about as long as this much work."""
        return int(work / (8e3 + self.ahead.nnz + 2 * len(self.signals)))

    def improve(
        self, weights: np.ndarray, policy: Evaluated, actions: np.ndarray, floor: Any = None
    ) -> tuple[np.ndarray, float]:
        """Better actions for a mix, and the most by which any policy beats the present ones.

        Backups between two factorisations carry news across many states, where one step of policy
        iteration carries it across one. They start from `floor`, values that some policy reaches.
        """
        signal, values = self.mixed_signal(weights), policy.values.dot(weights)
        q, pairs = self.bellman_backup(signal, values), self.pairs(actions)
        most, current = q.max(axis=0), q.ravel()[pairs]
        noise = 4 * EPSILON * abs(policy.values).dot(weights) + abs(current - values)
        better = most - current > noise
        if not better.any():
            return actions, 0.0
        shortfall = self.total((most - values)[better].max())
        first = actions.copy()
        first[better] = q[:, better].argmax(axis=0)
        values = most if floor is None else np.maximum(most, floor)
        budget, stretch, improved = self.backups_worth(policy.system.work), 2, first
        while budget >= stretch:
            for _ in range(stretch):
                q = self.bellman_backup(signal, values)
                values = q.max(axis=0)
            changed = (values - q.ravel()[self.pairs(improved)] > noise).nonzero()[0]
            if not len(changed):
                break
            improved = improved.copy()
            improved[changed] = q[:, changed].argmax(axis=0)
            budget, stretch = budget - stretch, 2 * stretch
        return first if (improved == actions).all() else improved, shortfall

    def best_response(self, weights: np.ndarray, near: Evaluated, enough: float) -> BestResponse:
        """An upper bound for a mix, from a policy that is nearly best. See `discounted_bound`."""
        signal, sizes = self.mixed_signal(weights), abs(self.signals).dot(abs(weights))
        values, system, lift = near.values.dot(weights), near.system, 0.0
        for polishes in range(_MOST_POLISHES + 1):
            advantage = self.bellman_backup(signal, values) - values
            noise = EPSILON * self.bellman_backup(sizes, abs(values))
            shortfall = self.total((advantage + noise).max(initial=0))
            if not shortfall > enough or polishes == _MOST_POLISHES:
                break
            margins = (2 + min(polishes, 8) / 2) * noise
            pairs = self.pairs((advantage + margins).argmax(axis=0))
            margin, gain = margins.ravel()[pairs], advantage.ravel()[pairs]
            only_rounding = bool((gain <= margin / EPSILON**0.5).all())
            if polishes or not only_rounding:
                system = self._system(self.ahead[pairs])
            if only_rounding or polishes > _MOST_POLISHES // 2:
                change, lifts = system.solve(np.column_stack([gain + margin, margin])).T
                values, lift = values + change, self.initial @ lifts
            else:
                values, lift = system.solve(signal[pairs, None], values[:, None])[:, 0], 0.0
        return BestResponse(self.initial @ values + shortfall, lift, None)
