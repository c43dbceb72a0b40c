"""What episodes and the long run share: the available pairs, and where a table leads."""

from typing import Any

import numpy as np

from rescrl_jax.host.chain import Recurrence
from rescrl_jax.host.graphs import reached
from rescrl_jax.host.model import Followed, Model, available_places
from rescrl_jax.host.pairs import Pairs
from rescrl_jax.host.records import Totals
from rescrl_jax.host.systems import Systems

_TRACE = 1e-290  # is kept by a state that can be reached, however rare it is


def chain_of(pairs: Pairs, chances: np.ndarray, systems: Systems | None = None) -> Recurrence:
    steps = Pairs(pairs.graph(chances), np.arange(pairs.states))
    return Recurrence(steps, systems or Systems(steps.graph))


class Undiscounted(Model):
    may_need_mixture = True

    def __init__(self, matrix: Any, signals: Any, initial: Any, mask: Any) -> None:
        self.shape, self._given = signals.shape[:2], (matrix, signals, mask)
        self.initial, self.places = initial / initial.sum(), available_places(self.shape, mask)
        self.pairs = Pairs.of(matrix[self.places], self.places // self.shape[1])
        self.signals = signals.reshape(-1, signals.shape[2]).take(self.places, axis=0)

    def _earns(self, passing: np.ndarray, staying: np.ndarray) -> np.ndarray:
        """Of these flows, the ones that count."""
        raise NotImplementedError

    def follow(self, table: np.ndarray, near: Any = None, patient: bool = True) -> Followed:
        """Its totals are sums over its flows, each of which is known to all its digits."""
        chances = table.ravel()[self.places]
        steps = Pairs(self.pairs.graph(chances), np.arange(self.pairs.states))
        live = reached(steps.moves, self.initial > 0)
        steps, (passing, staying) = (
            steps.within(live, np.flatnonzero(live)),
            np.zeros((2, len(live))),
        )
        chain, visits = Recurrence(steps, Systems(steps.graph)), self.initial[live, None]
        closed = chain.is_closed
        steps = steps.within(closed, np.flatnonzero(closed))
        classes, shares = Recurrence(steps, Systems(steps.graph)), np.zeros(len(closed))
        if patient or not (classes.cycle.is_slow or (not closed.all() and chain.passing.is_slow)):
            visits = visits if closed.all() else chain.passing.solve(visits, None, True, -1)
            shares[closed] = classes.limit(visits[closed], True)[:, 0].clip(_TRACE)
        passing[live], staying[live] = visits[:, 0].clip(_TRACE) * ~closed, shares / shares.sum()
        counted = self._earns(passing, staying)[self.pairs.owner] * chances
        used = np.flatnonzero(counted)
        sizes = counted[used] @ abs(self.signals[used])
        # Whatever is lost on the way to the closed classes shows a solve that has failed.
        unsolved = sizes * np.where(abs(1 - shares.sum()) < 1e-12, 0, np.nan)
        totals = Totals.of(counted[used] @ self.signals[used], sizes, 8 * sizes, unsolved)
        return Followed(totals, passing, staying)
