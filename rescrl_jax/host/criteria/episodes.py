"""Totals over a whole episode.

An episode has ended once it stays among *idle* pairs, which are those that earn nothing unless the
user has named others. A policy must end for certain, or one of its totals would be infinite.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse

from rescrl_jax.host.criteria.staying import Staying
from rescrl_jax.host.criteria.stopping import Stopping
from rescrl_jax.host.criteria.undiscounted import UndiscountedModel
from rescrl_jax.host.model import Flows, Followed, Model
from rescrl_jax.host.program import Policy, Program
from rescrl_jax.markov.graphs import closed_classes, reached, renumbered
from rescrl_jax.markov.records import Endless

if TYPE_CHECKING:
    from rescrl_jax.host.vertex import Optimum


class EpisodesModel(UndiscountedModel):
    """`idle` is (state, action). It raises `Endless` if a start cannot be sure to end."""

    def __init__(
        self,
        matrix: scipy.sparse.csr_array,
        signals: np.ndarray,
        initial: np.ndarray,
        mask: np.ndarray | None,
        idle: np.ndarray,
    ) -> None:
        super().__init__(matrix, signals, initial, mask)
        self._idle = idle
        pairs = self.pairs
        every = np.ones(len(self.flat_indices), bool)
        self._component, self._inner = pairs.end_components(idle.ravel()[self.flat_indices])
        self._usable = pairs.surely_reaching(every, self._component >= 0)
        self._ends = pairs.having(self._usable | self._inner)
        self._usable |= (pairs.leaving == 0) & self._ends[pairs.owner] & (self.signals > 0).any(1)
        if not self._ends.all():
            self._refuse_traps()
        self._live = self._reached(self.initial)

    def _reached(self, initial: np.ndarray) -> np.ndarray:
        return reached(self.pairs.graph(self._usable | self._inner), initial > 0)

    def _stopping(self, signals: np.ndarray, initial: np.ndarray, live: np.ndarray) -> Stopping:
        kept = live[self.pairs.owner]
        return Stopping(
            self.pairs,
            signals,
            self.flat_indices,
            component=renumbered(self._component, live & (self._component >= 0)),
            inner=self._inner & kept,
            usable=self._usable & kept,
            initial=initial,
        )

    @cached_property
    def program(self) -> Stopping:  # type: ignore[override]
        return self._stopping(self.signals, self.initial, self._live)

    def elsewhere(self, weights: np.ndarray) -> tuple[np.ndarray, Program] | None:
        if not (dropped := self._ends & ~self._live).any():
            return None
        signal = self.signals @ weights[:, None]
        return dropped, self._stopping(signal, 1.0 * dropped, self._reached(dropped))

    def _refuse_traps(self) -> None:
        """A trap that costs is avoided, unless a start cannot. One that gains is never right."""
        pairs, signals = self.pairs, self.signals
        graph = pairs.graph()
        trapped = reached(graph, self.initial > 0) & ~self._ends
        component, inner = pairs.end_components(trapped[pairs.owner] & (signals[:, 1:] >= 0).all(1))
        if (signals[inner, 0] > 0).any():
            staying = Staying(pairs, component, inner)
            reward = signals[staying.pairs, 0]
            best = staying.best_response(reward, abs(reward), staying.first_choice(reward))
            component_gains = best.bounds > 64 * best.rounding
            gains = component_gains[staying.component] & (reward[best.choice] > 0)
            if gains.any():
                raise Endless(
                    signal=0, state=int(np.flatnonzero(staying.is_inside)[gains.argmax()])
                )
        if (stuck := (self.initial > 0) & ~self._ends).any():
            start = int(stuck.argmax())
            trapped &= reached(graph, np.arange(len(stuck)) == start) & (closed_classes(graph) >= 0)
            scores = trapped[pairs.owner, None] * (1 + (signals < 0))
            pair, signal = np.unravel_index(scores.argmax(), signals.shape)
            raise Endless(int(signal), int(pairs.owner[pair]), start)

    def _earns(self, passing: np.ndarray, staying: np.ndarray) -> np.ndarray:
        return passing

    def follow(
        self, table: np.ndarray, near: Policy | None = None, patient: bool = True
    ) -> Followed:
        found = super().follow(table, near, patient)
        if table[found.staying > 0][~self._idle[found.staying > 0]].any():  # it never ends
            return found._replace(
                totals=found.totals._replace(unsolved=np.inf + found.totals.sizes)
            )
        return found

    def could_leave(self, states: np.ndarray) -> np.ndarray:
        """Of these states of end components, those from which there is an exit."""
        exits = self._usable & ~self._inner & (self.pairs.leaving > 0)
        can_leave = self._component[self.pairs.owner[exits]]
        return np.flatnonzero(states & np.isin(self._component, can_leave))

    def flows_to_try(
        self, members: list[Flows], mixed: Flows, optimum: "Optimum"
    ) -> Iterator[np.ndarray]:
        yield np.where(mixed.staying.any(axis=1, keepdims=True), mixed.staying, mixed.passing)

    def restricted(self, mixed: Flows) -> tuple[Model, np.ndarray]:
        """Rest only where none of the mixture's policies passes through."""
        matrix, signals, mask = self._given
        idle = self._idle & ~mixed.passing.any(1, keepdims=True)
        return EpisodesModel(matrix, signals, self.initial, mask, idle), np.zeros(self.shape)
