"""A small set of policies, as linear functions of a few non-negative variables.

Each *row* has a basic variable, which is a linear function of the others and must stay at 0 or
more. The totals are linear in them too. This is the simplex method's tableau.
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
        names: (variable,) the caller's numbers for them.
        basic_names: (row,) likewise.
    """

    def __init__(
        self,
        table: np.ndarray,
        sizes: np.ndarray,
        start_sizes: np.ndarray,
        reach: np.ndarray,
        names: np.ndarray,
        basic_names: np.ndarray,
    ) -> None:
        self.table, self.sizes, self.start_sizes = np.asfortranarray(table), sizes, start_sizes
        self.reach, self.names, self.basic_names = reach, names, basic_names
        self.point = np.zeros(len(names))

    @property
    def rows(self) -> int:
        return len(self.basic_names)

    @property
    def effects(self) -> np.ndarray:
        """(signal, variable) on the totals."""
        return self.table[self.rows :, :-1]

    def values(self) -> tuple[np.ndarray, np.ndarray]:
        """The basic variables and the totals, at `point`."""
        used = self.point.nonzero()[0]
        both = self.table[:, used] @ self.point[used] + self.table[:, -1]
        return np.maximum(both[: self.rows], 0), both[self.rows :]

    def total_sizes(self) -> np.ndarray:
        return self.start_sizes

    def exchange(self, row: int, variable: int) -> None:
        """Make the variable basic. The row's own, which has fallen to 0, takes its place."""
        column, pivot = self.table[:, variable].copy(), self.table[row, variable]
        solved = -self.table[row] / pivot
        solved[variable] = 1 / pivot
        self.table[:, variable] = 0
        self.table = dger(1.0, column, solved, a=self.table, overwrite_a=True)
        self.table[row] = solved
        self.names[variable], self.basic_names[row] = self.basic_names[row], self.names[variable]
        self.point[variable] = 0

    def tidy(self, free: list[int]) -> None:
        """Called after each move, with the variables that are free to move."""


class Mixtures(Tableau):
    """The variables are the weights of whole policies. The one basic variable is the heaviest's.

    Policies' totals can differ by many orders of magnitude. So the table is always made anew from
    them, as differences from a policy that matters.
    """

    def __init__(self, totals: np.ndarray, sizes: np.ndarray, first: int) -> None:
        self._totals, self._sizes = totals, sizes
        self.names, self.basic_names = np.delete(np.arange(len(totals)), first), np.array([first])
        self.point = np.zeros(len(self.names))
        self._build()

    def add(self, totals: np.ndarray, sizes: np.ndarray) -> None:
        self.names, self.point = np.append(self.names, len(self._totals)), np.append(self.point, 0)
        self._totals, self._sizes = (
            np.vstack([self._totals, totals]),
            np.vstack([self._sizes, sizes]),
        )
        self._build()

    def weights(self) -> np.ndarray:
        """In the order in which the policies were given."""
        weights = np.zeros(len(self._totals))
        weights[self.names], weights[self.basic_names] = self.point, self.values()[0]
        return weights

    def total_sizes(self) -> np.ndarray:
        return self.weights() @ self._sizes

    def exchange(self, row: int, variable: int) -> None:
        self._swap(variable, 0.0)

    def tidy(self, free: list[int]) -> None:
        heaviest = max(free, key=self.point.__getitem__, default=None)
        own = max(1 - self.point.sum(), 0.0)
        if heaviest is not None and self.point[heaviest] > 16 * own:
            self._swap(heaviest, own)

    def _swap(self, variable: int, weight: float) -> None:
        self.names[variable], self.basic_names[0] = self.basic_names[0], self.names[variable]
        self.point[variable] = weight
        self._build()

    def _build(self) -> None:
        base = self._totals[self.basic_names[0]]
        self.table = np.empty((1 + len(base), len(self.names) + 1), order="F")
        self.table[0], self.table[1:, :-1] = -1, (self._totals[self.names] - base).T
        self.table[0, -1], self.table[1:, -1] = 1, base
        self.sizes = self._sizes[self.names] + self._sizes[self.basic_names]
        self.reach = np.ones(len(self.names))
