"""Clarabel, Moreau and HiGHS on the occupancy measures, called directly at their defaults.

Each gives the optimum, −∞ if it finds the problem infeasible, or None if it has no answer.
"""

from typing import NamedTuple

import clarabel
import highspy
import moreau
import numpy as np
import scipy.optimize
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from models import Arrays


class _Program(NamedTuple):
    """Maximise reward·x over x ≥ 0, with flow·x = start and costs·x within the thresholds."""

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


class _Quadratic(NamedTuple):
    """Minimise ½ Σ curvature·x² + linear·x, with rows·x = limits at first and then ≤ limits.

    The variables are the occupancies, which are at least 0, and then each excess, if there is an α.
    """

    curvature: np.ndarray
    linear: np.ndarray
    rows: scipy.sparse.csr_array
    limits: np.ndarray
    equalities: int
    pairs: int

    @classmethod
    def of(cls, arrays: Arrays, alpha: float | None):
        program = _program(arrays)
        pairs, count = len(program.reward), len(arrays.limits)
        blocks, linear, curvature = (
            [[program.flow], [program.costs]],
            -program.reward,
            np.zeros(pairs),
        )
        if alpha is not None:  # an excess is a fraction of its threshold
            blocks = [
                [program.flow, None],
                [program.costs, -scipy.sparse.diags_array(abs(arrays.limits))],
            ]
            linear = np.append(linear, np.zeros(count))
            curvature = np.append(curvature, np.full(count, 2 * alpha))
        rows, limits = (
            scipy.sparse.block_array(blocks, format="csr"),
            np.append(program.start, arrays.limits),
        )
        return cls(curvature, linear, rows, limits, len(program.start), pairs)

    def as_cone_program(self, layout: str):
        """P, q, A and b, with the occupancies' signs as rows, and the number of inequalities."""
        signs = -scipy.sparse.eye_array(self.pairs, len(self.linear))
        rows = scipy.sparse.vstack([self.rows, signs], layout)
        hessian = scipy.sparse.diags_array(self.curvature, format=layout)
        data = hessian, self.linear, rows, np.pad(self.limits, (0, self.pairs))
        return data, rows.shape[0] - self.equalities


def _optimum(status: str, least: float):
    if "PrimalInfeasible" in status:
        return -np.inf
    return -least if status in ("Solved", "AlmostSolved") else None


def with_clarabel(arrays: Arrays, alpha: float | None = None):
    program = _Quadratic.of(arrays, alpha)
    data, inequalities = program.as_cone_program("csc")
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    cones = [clarabel.ZeroConeT(program.equalities), clarabel.NonnegativeConeT(inequalities)]
    found = clarabel.DefaultSolver(*data, cones, settings).solve()
    return _optimum(str(found.status), found.obj_val)


def with_moreau(arrays: Arrays, alpha: float | None = None):
    program = _Quadratic.of(arrays, alpha)
    data, inequalities = program.as_cone_program("csr")
    cones = moreau.Cones(num_zero_cones=program.equalities, num_nonneg_cones=inequalities)
    solver = moreau.Solver(*data, cones=cones)
    solver.solve()
    return _optimum(solver.info.status.name, float(solver.info.obj_val))


def with_hipo(arrays: Arrays, alpha: float | None = None):
    """HiGHS's newer interior-point method, which takes quadratic programs too."""
    program, model, solver = _Quadratic.of(arrays, alpha), highspy.HighsModel(), highspy.Highs()
    linear, rows = model.lp_, program.rows.tocsc()
    linear.num_row_, linear.num_col_ = rows.shape
    linear.col_cost_ = program.linear
    linear.col_lower_ = np.where(np.arange(rows.shape[1]) < program.pairs, 0, -np.inf)
    linear.col_upper_ = np.full(rows.shape[1], np.inf)
    is_equality = np.arange(rows.shape[0]) < program.equalities
    linear.row_lower_ = np.where(is_equality, program.limits, -np.inf)
    linear.row_upper_ = program.limits
    matrices = [(linear.a_matrix_, rows)]
    if alpha is not None:
        model.hessian_.dim_ = rows.shape[1]
        matrices.append((model.hessian_, scipy.sparse.diags_array(program.curvature).tocsc()))
    for theirs, ours in matrices:
        theirs.start_, theirs.index_, theirs.value_ = ours.indptr, ours.indices, ours.data
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("solver", "hipo")
    solver.passModel(model)
    solver.run()
    statuses = {"kOptimal": "Solved", "kInfeasible": "PrimalInfeasible"}
    return _optimum(statuses.get(solver.getModelStatus().name, ""), solver.getObjectiveValue())


def with_highs(arrays: Arrays, method: str):
    """Hard constraints, by the dual simplex "highs-ds" or the interior point "highs-ipm"."""
    program = _program(arrays)
    rows = program.costs, arrays.limits, program.flow, program.start
    found = scipy.optimize.linprog(-program.reward, *rows, method=method)
    return -found.fun if found.success else -np.inf if found.status == 2 else None
