"""A model as a list of outcomes, the form used by every reader except the array reader."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from rescrl_jax.model.labels import Slots
from rescrl_jax.model.memory import require_problem_fits
from rescrl_jax.model.outcomes import listed

_Selection = np.ndarray | slice  # of rows
Table = Callable[[Callable[[_Selection], Any]], Any]
# Use per-state action slots if a (state, action) array is this large, and shrinks by this factor.
_LARGE, _SAVING = 250_000, 4


def _for_all_steps(make: Callable[[_Selection], Any]) -> Any:
    return make(slice(None))


@dataclass(frozen=True)
class Rows:
    """A pair with no rows is unavailable. A state with none is absorbing, with zero signals."""

    pair: np.ndarray  # (row,) state·A + action
    successor: np.ndarray  # (row,)
    chance: np.ndarray  # (row,)
    states: Any  # the labels
    actions: Any
    table: Table = _for_all_steps  # `make(rows)`, for the rows of each step if they differ

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.states), len(self.actions)

    def compacted(self) -> "Rows":
        """With each state's actions in slots, if a column for each name would waste much memory."""
        states, actions = self.shape
        if states * actions < _LARGE:
            return self
        pairs, pair_of_row = np.unique(self.pair, return_inverse=True)
        state, action = np.divmod(pairs, actions)
        slot = np.arange(len(pairs)) - np.searchsorted(state, state)
        width = int(slot.max()) + 1
        if actions < _SAVING * width:
            return self
        table = np.full((states, width), -1, np.int32)
        table[:, 0] = 0  # a state with no rows self-loops by action 0, as it does without slots
        table[state, slot] = action
        pair = (state * width + slot)[pair_of_row]
        return dataclasses.replace(self, pair=pair, actions=Slots(self.actions, table))

    def arguments(self, initial: np.ndarray) -> dict[str, Any]:
        """The arguments of `CMDP.from_arrays`."""
        require_problem_fits(*self.shape, len(self.pair), 0)
        names = {"state_names": self.states, "action_names": self.actions}
        tables = {"transitions": self.table(self._moves), "action_mask": self.table(self._mask)}
        return tables | names | {"initial": initial / initial.sum()}

    def signal(self, values: np.ndarray) -> Any:
        """A signal from its value on each row."""

        def of_rows(rows: _Selection) -> Any:
            return listed(
                self.pair[rows], self.successor[rows], self.chance[rows], values[rows], self.shape
            )

        return self.table(of_rows)

    def _resting(self, rows: _Selection) -> np.ndarray:
        """The states that have none of these rows."""
        states, actions = self.shape
        return np.flatnonzero(np.bincount(self.pair[rows] // actions, minlength=states) == 0)

    def _moves(self, rows: _Selection) -> scipy.sparse.csr_array:
        states, actions = self.shape
        resting = self._resting(rows)
        pair = np.append(self.pair[rows], resting * actions)
        successor = np.append(self.successor[rows], resting)
        weights = np.append(self.chance[rows], np.ones(len(resting)))
        return scipy.sparse.csr_array(
            (weights, (pair, successor)), shape=(states * actions, states)
        )

    def _mask(self, rows: _Selection) -> np.ndarray:
        mask = np.zeros(self.shape, bool)
        mask.ravel()[self.pair[rows]] = True
        mask[self._resting(rows), 0] = True
        return mask
