"""Discounted totals. A discount is a chance of 1 − γ of ending at each step, so all end."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from rescrl_jax.host.graphs import reached, with_columns
from rescrl_jax.host.model import Followed, Model, available_places
from rescrl_jax.host.program import Improvement, Policy, Program
from rescrl_jax.host.records import BestResponse, Totals
from rescrl_jax.host.systems import EPSILON, System, Systems

_MOST_POLISHES = 60
_ROUGHEST = 1e-3


class Discounted(Model, Program):
    def __init__(self, matrix: Any, signals: Any, initial: Any, mask: Any, discount: float) -> None:
        self._given, self.shape, self.discount = (
            (matrix, signals, mask),
            signals.shape[:2],
            discount,
        )
        self._live = np.ones(len(initial), bool)
        if not initial.all():
            parts = matrix.data, matrix.indices, matrix.indptr[:: self.shape[1]]
            live = reached(scipy.sparse.csr_array(parts, (len(initial),) * 2), initial > 0)
            # The states that are dropped need a search of their own at the end.
            self._live = live if live.mean() < 0.5 else self._live
        places, number = available_places(self.shape, mask), np.cumsum(self._live) - 1
        self.origin = places if self._live.all() else places[self._live[places // self.shape[1]]]
        self.states, self.owner = int(number[-1]) + 1, number[self.origin // self.shape[1]]
        self.ahead = matrix[self.origin]
        self.ahead.data *= discount
        if not self._live.all():
            self.ahead = with_columns(self.ahead, number, self.states)
        self.signals = signals.reshape(-1, signals.shape[2]).take(self.origin, axis=0)
        self.initial = initial[self._live]

    @property
    def program(self) -> Program:  # type: ignore[override]
        return self

    @cached_property
    def system_of(self) -> Callable[[scipy.sparse.csr_array], System]:
        return Systems(lambda: self.summing() @ self.ahead, self.discount)

    def elsewhere(self, weights: np.ndarray) -> tuple[np.ndarray, Program] | None:
        if self._live.all():
            return None
        (matrix, signals, mask), start = self._given, np.ones(len(self._live))
        return ~self._live, Discounted(
            matrix, signals @ weights[:, None], start, mask, self.discount
        )

    def places_of(self, choice: np.ndarray) -> np.ndarray:
        places = np.arange(self.shape[0]) * self.shape[1]
        places[self._live] = self.origin[choice]
        return places

    def evaluate(self, choice: np.ndarray, guess: Any = None, error: float = 0) -> Policy:
        system = self.system_of(self.ahead[choice])
        policy = Policy(choice, system, self.signals_of(choice), self.initial)
        # The states' errors largely cancel in a total over many starts.
        policy.guess, policy.error = guess, min(error / np.linalg.norm(self.initial), _ROUGHEST)
        policy.is_rough = system.iterates and error > 0
        return policy

    def follow(self, table: np.ndarray, near: Any = None, patient: bool = True) -> Followed:
        chances = table.ravel()[self.origin]
        pairs = np.flatnonzero(chances)
        parts = chances[pairs], (self.owner[pairs], np.arange(len(pairs)))
        taken, own = scipy.sparse.csr_array(parts, (self.states, len(pairs))), near
        chain, signals = taken @ self.ahead[pairs], self.signals_of(pairs)
        if near is None or near.is_rough or not (chances[near.choice] == 1).all():
            own = Policy(near and near.choice, self.system_of(chain), taken @ signals, self.initial)
            own.guess = near and near.values
        residual = abs(own.earned + chain @ own.values - own.values)
        # Sizes and errors need only a few digits.
        visits = own.flows(self.initial[:, None], _ROUGHEST / 10 * bool(near))[:, 0].clip(0)
        sizes, everywhere = visits @ taken @ abs(signals), np.zeros(self.shape[0])
        totals = Totals.of(own.totals, sizes, visits @ abs(own.values), visits @ residual)
        everywhere[self._live] = visits
        return Followed(totals, everywhere, policy=own)

    def improve(self, weights: np.ndarray, policy: Policy, floor: Any = None) -> Improvement:
        values, sizes = policy.values.dot(weights), abs(policy.values).dot(weights)
        signal = self.signals.dot(weights)
        if found := self.switches(signal, values, sizes, policy.choice, policy.system.work, floor):
            return Improvement(found.choices[0], found.leads.max() / (1 - self.discount))
        return Improvement(policy.choice, 0)

    def best_response(self, weights: np.ndarray, near: Policy, enough: float) -> BestResponse:
        """As in JAX: see `model/criteria/discounted_bound.py`."""
        signal, sizes = self.signals.dot(weights), abs(self.signals).dot(abs(weights))
        values, system, lift, choice = near.values.dot(weights), near.system, 0.0, near.choice
        for polishes in range(_MOST_POLISHES + 1):
            advantage = self.backup(values, signal) - values[self.owner]
            noise = EPSILON * self.backup(abs(values), sizes)
            shortfall = (advantage + noise).max(initial=0) / (1 - self.discount)
            if not shortfall > enough or polishes == _MOST_POLISHES:
                break
            margins = (2 + min(polishes, 8) / 2) * noise
            choice = self.best(advantage + margins)
            margin, gain = margins[choice], advantage[choice]
            only_rounding = bool((gain <= margin / EPSILON**0.5).all())
            if polishes or not only_rounding:
                system = self.system_of(self.ahead[choice])
            if only_rounding or polishes > _MOST_POLISHES // 2:
                change, lifts = system.solve(np.column_stack([gain + margin, margin])).T
                values, lift = values + change, self.initial @ lifts
            else:
                values, lift = system.solve(signal[choice, None], values[:, None])[:, 0], 0.0
        return BestResponse(self.initial @ values + shortfall, lift, choice)
