"""A model as a list of outcomes, which is how every reader but that of arrays holds it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from rescrl_jax.model.memory import require_problem_fits
from rescrl_jax.model.outcomes import listed

Table = Callable[[Callable[[Any], Any]], Any]


def _for_all_steps(make: Callable[[Any], Any]) -> Any:
    return make(slice(None))


@dataclass(frozen=True)
class Rows:
    """A pair with no rows is unavailable. A state with none stays put, and earns nothing."""

    pair: np.ndarray  # (row,) state·A + action
    successor: np.ndarray  # (row,)
    chance: np.ndarray  # (row,)
    states: Any  # the labels
    actions: Any
    table: Table = _for_all_steps  # `make(rows)`, for the rows of each step if they differ

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.states), len(self.actions)

    def arguments(self, initial: np.ndarray) -> dict[str, Any]:
        """Of `CMDP.from_arrays`."""
        require_problem_fits(*self.shape, len(self.pair), 0)
        names = {"state_names": self.states, "action_names": self.actions}
        tables = {"transitions": self.table(self._moves), "action_mask": self.table(self._mask)}
        return tables | names | {"initial": initial / initial.sum()}

    def signal(self, values: np.ndarray) -> Any:
        """From what each row earns."""
        columns = self.pair, self.successor, self.chance, values
        return self.table(lambda rows: listed(*(own[rows] for own in columns), self.shape))  # type: ignore[call-arg]

    def _resting(self, rows: Any) -> np.ndarray:
        states, actions = self.shape
        return np.flatnonzero(np.bincount(self.pair[rows] // actions, minlength=states) == 0)

    def _moves(self, rows: Any) -> scipy.sparse.csr_array:
        rest, (states, actions) = self._resting(rows), self.shape
        where = np.append(self.pair[rows], rest * actions), np.append(self.successor[rows], rest)
        weights = np.append(self.chance[rows], np.ones(len(rest)))
        return scipy.sparse.csr_array((weights, where), shape=(states * actions, states))

    def _mask(self, rows: Any) -> np.ndarray:
        mask = np.zeros(self.shape, bool)
        mask.ravel()[self.pair[rows]] = mask[self._resting(rows), 0] = True
        return mask
