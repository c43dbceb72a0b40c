"""Discounted totals. Discounting is equivalent to ending with probability 1 − γ at each step."""

import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from rescrl_jax.host.model import Followed, Model, available_flat_indices
from rescrl_jax.host.program import ImprovedChoice, Policy, Program
from rescrl_jax.markov.graphs import reached, with_columns
from rescrl_jax.markov.records import BestResponse, Totals
from rescrl_jax.markov.systems import EPSILON, PolicySystem, Systems

_MOST_POLISHES = 60
_ROUGHEST = 1e-3


class DiscountedModel(Model, Program):
    def __init__(
        self,
        matrix: scipy.sparse.csr_array,
        signals: np.ndarray,
        initial: np.ndarray,
        mask: np.ndarray | None,
        discount: float,
    ) -> None:
        self._given = matrix, signals, mask
        self.shape = signals.shape[:2]
        self.discount = discount
        self._live = np.ones(len(initial), bool)
        if not initial.all():
            parts = matrix.data, matrix.indices, matrix.indptr[:: self.shape[1]]
            live = reached(scipy.sparse.csr_array(parts, (len(initial),) * 2), initial > 0)
            # The states that are dropped need a search of their own at the end.
            self._live = live if live.mean() < 0.5 else self._live
        flat_indices = available_flat_indices(self.shape, mask)
        if not self._live.all():
            flat_indices = flat_indices[self._live[flat_indices // self.shape[1]]]
        self.flat_indices = flat_indices
        number = np.cumsum(self._live) - 1  # of each live state
        self.states = int(number[-1]) + 1
        self.owner = number[flat_indices // self.shape[1]]
        self.transitions = matrix[self.flat_indices]
        self.transitions.data *= discount
        if not self._live.all():
            self.transitions = with_columns(self.transitions, number, self.states)
        self.signals = signals.reshape(-1, signals.shape[2]).take(self.flat_indices, axis=0)
        self.initial = initial[self._live]

    @property
    def program(self) -> Program:  # type: ignore[override]
        return self

    @cached_property
    def system_of(self) -> Callable[[scipy.sparse.csr_array], PolicySystem]:
        model = weakref.proxy(self)  # a cycle would keep large arrays long after a solve
        return Systems(lambda: model.summing() @ model.transitions, self.discount)

    def elsewhere(self, weights: np.ndarray) -> tuple[np.ndarray, Program] | None:
        if self._live.all():
            return None
        matrix, signals, mask = self._given
        start = np.ones(len(self._live))
        return ~self._live, DiscountedModel(
            matrix, signals @ weights[:, None], start, mask, self.discount
        )

    def flat_indices_of(self, choice: np.ndarray) -> np.ndarray:
        flat_indices = np.arange(self.shape[0]) * self.shape[1]
        flat_indices[self._live] = self.flat_indices[choice]
        return flat_indices

    def evaluate(
        self, choice: np.ndarray, guess: np.ndarray | None = None, error: float = 0
    ) -> Policy:
        system = self.system_of(self.transitions[choice])
        policy = Policy(choice, system, self.signals_of(choice), self.initial)
        policy.guess = guess
        # The states' errors largely cancel in a total over many starts.
        policy.error = min(error / np.linalg.norm(self.initial), _ROUGHEST)
        policy.is_rough = system.iterates and error > 0
        return policy

    def follow(self, table: np.ndarray, near: Any = None, patient: bool = True) -> Followed:
        chances = table.ravel()[self.flat_indices]
        pairs = np.flatnonzero(chances)
        parts = chances[pairs], (self.owner[pairs], np.arange(len(pairs)))
        taken = scipy.sparse.csr_array(parts, (self.states, len(pairs)))
        chain = taken @ self.transitions[pairs]
        signals = self.signals_of(pairs)
        policy = near
        if near is None or near.is_rough or not (chances[near.choice] == 1).all():
            policy = Policy(
                near and near.choice, self.system_of(chain), taken @ signals, self.initial
            )
            policy.guess = near and near.values
        residual = abs(policy.earned + chain @ policy.values - policy.values)
        # Sizes and errors need only a few digits.
        visits = policy.flows(self.initial[:, None], error=_ROUGHEST / 10 * bool(near))[:, 0].clip(
            0
        )
        sizes = visits @ taken @ abs(signals)
        totals = Totals.of(policy.totals, sizes, visits @ abs(policy.values), visits @ residual)
        everywhere = np.zeros(self.shape[0])
        everywhere[self._live] = visits
        return Followed(totals, everywhere, policy=policy)

    def improve(
        self, weights: np.ndarray, policy: Policy, floor: np.ndarray | None = None
    ) -> ImprovedChoice:
        values, sizes = policy.values.dot(weights), abs(policy.values).dot(weights)
        signal = self.signals.dot(weights)
        if found := self.switches(signal, values, sizes, policy.choice, policy.system.work, floor):
            return ImprovedChoice(found.choices[0], found.leads.max() / (1 - self.discount))
        return ImprovedChoice(policy.choice, shortfall=0)

    def best_response(self, weights: np.ndarray, near: Policy, enough: float) -> BestResponse:
        """As in JAX: see `model/criteria/discounted.py`."""
        signal, sizes = self.signals.dot(weights), abs(self.signals).dot(abs(weights))
        values = near.values.dot(weights)
        system, choice = near.system, near.choice
        lift = 0.0  # the part of the bound that allows for rounding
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
                system = self.system_of(self.transitions[choice])
            if only_rounding or polishes > _MOST_POLISHES // 2:
                change, lifts = system.solve(np.column_stack([gain + margin, margin])).T
                values = values + change
                lift = self.initial @ lifts
            else:
                values = system.solve(signal[choice, None], guess=values[:, None])[:, 0]
                lift = 0.0
        return BestResponse(self.initial @ values + shortfall, lift, choice)
