"""Clarabel and HiGHS on the occupancy measures, called directly and at their default settings.

Each gives the optimum, or None if it says that it found none.
"""

import clarabel
import numpy as np
import scipy.optimize
import scipy.sparse

from models import Arrays


def _flow(arrays: Arrays):
    """What leaves each state less what enters it, which must equal its share of the start."""
    states, actions = arrays.reward.shape
    leaving = scipy.sparse.kron(scipy.sparse.eye_array(states), np.ones((1, actions)), "csr")
    return leaving - arrays.discount * arrays.transitions.T


def _costs(arrays: Arrays):
    return scipy.sparse.csr_array(arrays.costs.reshape(len(arrays.limits), -1))


def with_clarabel(arrays: Arrays, alpha: float | None = None):
    """The variables are the occupancies and, given α, each excess as a share of its limit."""
    pairs, count = arrays.reward.size, len(arrays.limits)
    blocks = [[_flow(arrays)], [_costs(arrays)], [-scipy.sparse.eye_array(pairs)]]
    linear, curvature = -arrays.reward.ravel(), np.zeros(pairs)
    if alpha is not None:
        excess = [None, scipy.sparse.diags_array(-abs(arrays.limits)), None]
        blocks = [[*row, block] for row, block in zip(blocks, excess, strict=True)]
        linear = np.append(linear, np.zeros(count))
        curvature = np.append(curvature, np.full(count, 2 * alpha))
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    found = clarabel.DefaultSolver(
        scipy.sparse.diags_array(curvature, format="csc"),
        linear,
        scipy.sparse.block_array(blocks, format="csc"),
        np.concatenate([arrays.initial, arrays.limits, np.zeros(pairs)]),
        [clarabel.ZeroConeT(len(arrays.initial)), clarabel.NonnegativeConeT(count + pairs)],
        settings,
    ).solve()
    return -found.obj_val if str(found.status) in ("Solved", "AlmostSolved") else None


def with_highs(arrays: Arrays, method: str):
    """Hard limits, by the dual simplex "highs-ds" or the interior point "highs-ipm"."""
    rows = _costs(arrays), arrays.limits, _flow(arrays), arrays.initial
    found = scipy.optimize.linprog(-arrays.reward.ravel(), *rows, method=method)
    return -found.fun if found.success else None
