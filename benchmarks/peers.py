"""Clarabel and HiGHS on the occupancy measures, called directly and at their default settings.

Each gives the optimum, −∞ if it finds the limits impossible, or None if it has no answer.
"""

from typing import NamedTuple

import clarabel
import numpy as np
import scipy.optimize
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from models import Arrays


class _Program(NamedTuple):
    """Maximise reward·x over x ≥ 0, with flow·x = start and costs·x within the limits."""

    reward: np.ndarray
    costs: scipy.sparse.csr_array
    flow: scipy.sparse.csr_array
    start: np.ndarray


def _program(arrays: Arrays) -> _Program:
    """Each is the smallest program that is right for these models."""
    states, actions = arrays.reward.shape
    leaving = scipy.sparse.kron(scipy.sparse.eye_array(states), np.ones((1, actions)), "csr")
    entering, start = arrays.discount * arrays.transitions.T, arrays.initial
    signals = np.vstack([arrays.reward.ravel(), arrays.costs.reshape(len(arrays.limits), -1)])
    flow = (leaving - entering).tocsr()
    if steps := arrays.horizon:
        layers, below = (scipy.sparse.eye_array(steps, k=k) for k in (0, -1))
        flow = scipy.sparse.kron(layers, leaving) - scipy.sparse.kron(below, entering)
        signals, start = np.tile(signals, steps), np.pad(start, (0, (steps - 1) * states))
    elif arrays.long_run:
        # Within each part of the model every state can reach every other, so one flow will do.
        count, part = connected_components(leaving @ arrays.transitions, directed=False)
        sums = scipy.sparse.csr_array(1.0 * (part == np.arange(count)[:, None]))
        kept = np.delete(np.arange(states), np.unique(part, return_index=True)[1])
        flow = scipy.sparse.vstack([flow[kept], sums @ leaving])
        start = np.append(np.zeros(len(kept)), sums @ start)
    elif arrays.discount == 1:
        live = abs(flow).sum(axis=0).reshape(states, actions).max(axis=1) > 1e-12
        pairs = np.repeat(live, actions)
        flow, signals, start = flow[live][:, pairs], signals[:, pairs], start[live]
    return _Program(signals[0], scipy.sparse.csr_array(signals[1:]), flow.tocsr(), start)


def with_clarabel(arrays: Arrays, alpha: float | None = None):
    """The variables are the occupancies and, given α, each excess as a share of its limit."""
    program = _program(arrays)
    pairs, count = len(program.reward), len(arrays.limits)
    blocks = [[program.flow], [program.costs], [-scipy.sparse.eye_array(pairs)]]
    linear, curvature = -program.reward, np.zeros(pairs)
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
        np.concatenate([program.start, arrays.limits, np.zeros(pairs)]),
        [clarabel.ZeroConeT(len(program.start)), clarabel.NonnegativeConeT(count + pairs)],
        settings,
    ).solve()
    if "PrimalInfeasible" in str(found.status):
        return -np.inf
    return -found.obj_val if str(found.status) in ("Solved", "AlmostSolved") else None


def with_highs(arrays: Arrays, method: str):
    """Hard limits, by the dual simplex "highs-ds" or the interior point "highs-ipm"."""
    program = _program(arrays)
    rows = program.costs, arrays.limits, program.flow, program.start
    found = scipy.optimize.linprog(-program.reward, *rows, method=method)
    return -found.fun if found.success else -np.inf if found.status == 2 else None
