"""What episodes and the long run share on the host: the available pairs, and a table's chain."""

from typing import Any

import numpy as np
import scipy.sparse

from rescrl_jax.host.chain import Chain, Systems
from rescrl_jax.host.graphs import reached
from rescrl_jax.host.pairs import Choices


class UndiscountedOnHost:
    def __init__(self, matrix: Any, signals: Any, initial: Any, mask: Any) -> None:
        self.shape: tuple[int, ...] = signals.shape[:2]
        self._matrix, self._tables, self.initial = matrix, signals, initial / initial.sum()
        self._mask = np.ones(self.shape, bool) if mask is None else mask
        self._available = np.flatnonzero(self._mask)  # state·A + action, by pair
        rows = matrix if mask is None else matrix[self._available]
        self.pairs = Choices.of(rows, self._available // self.shape[1])
        self.signals = signals[self._mask]  # (pair, signal)
        self._systems = Systems(self.pairs)

    def _actions(self, pairs: np.ndarray) -> np.ndarray:
        return (self._available[pairs] % self.shape[1]).astype(np.int32)

    def chain_of(self, table: np.ndarray) -> tuple[Chain, np.ndarray, np.ndarray]:
        """A policy's chain, and by (state, signal) what it earns in a step and the size of that."""
        chances, states = table.ravel()[self._available], self.pairs.states
        parts = chances, np.arange(len(chances)), self.pairs.starts.copy()
        taken = scipy.sparse.csr_array(parts, (states, len(chances)))
        taken.eliminate_zeros()
        steps = Choices(taken @ self.pairs.moves, np.arange(states), np.zeros(states))
        return Chain(steps, self._systems), taken @ self.signals, taken @ abs(self.signals)

    def _arrivals(self, chain: Chain) -> tuple[np.ndarray, np.ndarray]:
        """By state, the visits before a closed class is entered, and the share of the time after.

        A state that can be reached keeps a trace, however rare it is.
        """
        is_reached, closed = reached(chain.steps.moves, self.initial > 0), chain.classes >= 0
        visits = self.initial
        if (is_reached & ~closed).any():
            visits = chain.passing.solve(self.initial[:, None], True)[:, 0]
        visits = np.where(is_reached, np.maximum(visits, 1e-290), 0)
        shares = chain.stationary[:, 0] * chain.by_class(visits)[chain.classes]
        return visits * ~closed, np.where(is_reached & closed, np.maximum(shares, 1e-290), 0)
