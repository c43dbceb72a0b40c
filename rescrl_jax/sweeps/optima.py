"""The optimum of every run of a sweep, solved once for each distinct problem and cost."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from rescrl_jax.sweeps.grid import Grid
from rescrl_jax.sweeps.points import OF_THE_PROBLEM


def optima_of(grid: Grid, sweep: Callable[..., Any]) -> np.ndarray:
    """In the grid's shape, and NaN where there is none."""
    over = {}
    # For each axis of the grid, the distinct problem or cost that each position stands for.
    indices = [np.arange(grid.shape[0]), np.arange(grid.shape[1]), np.zeros(1, int)]
    for number, axis in enumerate(grid.axes.values()):
        names = [name for name in axis.columns if name.partition(".")[0] in OF_THE_PROBLEM]
        index = np.zeros(1, int)
        if names:
            table = np.stack([axis.columns[name] for name in names], axis=1)
            distinct, index = np.unique(table, axis=0, return_inverse=True)
            over[f"axis_{number}"] = dict(zip(names, distinct.T, strict=True))
        indices.append(index.ravel())
    with warnings.catch_warnings(action="ignore"):  # the sweep itself has given them
        costs = dict(enumerate(grid.costs))
        found = sweep(grid.problems, costs, over=over, keep=["objective", "status"])
    optima = found.objective.where(found.is_optimal).values
    optima = optima.reshape([index.max() + 1 for index in indices])
    return np.broadcast_to(optima[np.ix_(*indices)], grid.shape)
