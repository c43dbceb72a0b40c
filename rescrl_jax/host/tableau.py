"""The simplex method's tableau, for a small set of policies.

Each *row* has a basic variable. It is a linear function of the nonbasic variables, and all must
stay at 0 or more. The signals' totals are linear in the nonbasic variables too:

    (basic variables, totals) = table[:, :-1] @ point + table[:, -1]

A nonbasic variable may be above 0, where a constraint or the cost's curvature has stopped it.
`active_set.py` moves the point, and calls `pivot` when a basic variable falls to 0.
"""

import numpy as np
from scipy.linalg.blas import dger


class Tableau:
    """The variables are the flows through some (state, action) pairs.

    Args:
        table: (row + signal, variable + 1): what a unit of each variable adds to each basic
            variable and then to each total. Its last entries are their values with all at 0.
        sizes: (variable, signal) the size of the terms that were summed for those totals.
        start_sizes: (signal,) the same for the totals with all variables at 0.
        reach: (variable,) about how large each variable can be.
        ids: (variable,) the caller's numbers for them.
        basic_ids: (row,) likewise.
    """

    def __init__(
        self,
        table: np.ndarray,
        sizes: np.ndarray,
        start_sizes: np.ndarray,
        reach: np.ndarray,
        ids: np.ndarray,
        basic_ids: np.ndarray,
    ) -> None:
        self.table = np.asfortranarray(table)
        self.sizes = sizes
        self.start_sizes = start_sizes
        self.reach = reach
        self.ids = ids
        self.basic_ids = basic_ids
        self.point = np.zeros(len(ids))

    @property
    def rows(self) -> int:
        return len(self.basic_ids)

    @property
    def effects(self) -> np.ndarray:
        """(signal, variable) what a unit of each nonbasic variable adds to each total."""
        return self.table[self.rows :, :-1]

    def values(self) -> tuple[np.ndarray, np.ndarray]:
        """The basic variables and the totals, at `point`."""
        used = self.point.nonzero()[0]
        both = self.table[:, used] @ self.point[used] + self.table[:, -1]
        return np.maximum(both[: self.rows], 0), both[self.rows :]

    def total_sizes(self) -> np.ndarray:
        return self.start_sizes

    def pivot(self, row: int, variable: int) -> None:
        """Make `variable` basic. The row's basic variable, now at 0, takes over its column."""
        column = self.table[:, variable].copy()
        pivot = self.table[row, variable]
        # Solve the row's equation for the entering variable.
        solved = -self.table[row] / pivot
        solved[variable] = 1 / pivot
        # Substitute that into every other row, which is a rank-one update.
        self.table[:, variable] = 0
        self.table = dger(1.0, column, solved, a=self.table, overwrite_a=True)
        self.table[row] = solved
        self.ids[variable], self.basic_ids[row] = self.basic_ids[row], self.ids[variable]
        self.point[variable] = 0

    def after_move(self, free: list[int]) -> None:
        """Called after each move, with the variables that are free to move."""


class MixtureTableau(Tableau):
    """The variables are the weights of whole policies. The one basic variable is the heaviest's.

    Policies' totals can differ by many orders of magnitude. So the tableau is always rebuilt from
    them, as differences from a policy that matters.
    """

    def __init__(self, totals: np.ndarray, sizes: np.ndarray, first: int) -> None:
        self._totals = totals
        self._sizes = sizes
        self.ids = np.delete(np.arange(len(totals)), first)
        self.basic_ids = np.array([first])
        self.point = np.zeros(len(self.ids))
        self._build()

    def add(self, totals: np.ndarray, sizes: np.ndarray) -> None:
        self.ids = np.append(self.ids, len(self._totals))
        self.point = np.append(self.point, 0)
        self._totals = np.vstack([self._totals, totals])
        self._sizes = np.vstack([self._sizes, sizes])
        self._build()

    def weights(self) -> np.ndarray:
        """In the order in which the policies were given."""
        weights = np.zeros(len(self._totals))
        weights[self.ids] = self.point
        weights[self.basic_ids] = self.values()[0]
        return weights

    def total_sizes(self) -> np.ndarray:
        return self.weights() @ self._sizes

    def pivot(self, row: int, variable: int) -> None:
        self._swap(variable, 0.0)

    def after_move(self, free: list[int]) -> None:
        heaviest = max(free, key=self.point.__getitem__, default=None)
        basic_weight = max(1 - self.point.sum(), 0.0)
        if heaviest is not None and self.point[heaviest] > 16 * basic_weight:
            self._swap(heaviest, basic_weight)

    def _swap(self, variable: int, weight: float) -> None:
        self.ids[variable], self.basic_ids[0] = self.basic_ids[0], self.ids[variable]
        self.point[variable] = weight
        self._build()

    def _build(self) -> None:
        base = self._totals[self.basic_ids[0]]
        self.table = np.empty((1 + len(base), len(self.ids) + 1), order="F")
        # The weights sum to 1.
        self.table[0, :-1] = -1
        self.table[0, -1] = 1
        self.table[1:, :-1] = (self._totals[self.ids] - base).T
        self.table[1:, -1] = base
        self.sizes = self._sizes[self.ids] + self._sizes[self.basic_ids]
        self.reach = np.ones(len(self.ids))
