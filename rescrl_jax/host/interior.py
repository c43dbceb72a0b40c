"""A start near the optimum for problems with many constraints, by an interior-point method.

With many constraints, column generation and the simplex method both take many small steps. This
takes about twenty, however many there are, by Mehrotra's (1992) predictor–corrector method:

    minimise  c·z + ½ Σ qᵢzᵢ²   subject to   A·z = b,   z ≥ 0

z holds the occupancy measure, then each constraint's relaxation, then its surplus. A's rows are the
states' flow balance and then the constraints. The result is only a warm start, and is not trusted.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from rescrl_jax.host.columns import Pool, Watcher
from rescrl_jax.host.master import Goal
from rescrl_jax.host.program import Program
from rescrl_jax.host.vertex import Vertex
from rescrl_jax.markov.ordering import OrderedFactors, sparse_order

_MOST_STEPS = 50
_GAP = 1e-8
HARD_PRICE = 1e4  # the penalty for violating a hard constraint by 100%, in units of the reward
_LONGEST_ROWS = 30  # mean successors of a pair; the work grows as their square
_MOST_NUMBERS = 2e7  # of the signals


class _InteriorPoint(NamedTuple):
    point: np.ndarray  # z
    duals: np.ndarray  # of A·z = b
    reduced_costs: np.ndarray  # the duals of z ≥ 0


def near_optimum(pool: Pool, goal: Goal, watch: Watcher) -> tuple[Vertex, np.ndarray] | None:
    """A vertex and its multipliers, or None if the equations are too large."""
    program = pool.program
    policy = pool.evaluate(error=1e-2)
    pairs, states = program.available()
    units = goal.shortfall_units
    if policy.is_slow or len(pairs) * len(units) > _MOST_NUMBERS:
        return None
    balance = -program.inflows(pairs).T.tocsr()[states]
    if program.states > 100 and balance.nnz > _LONGEST_ROWS * len(pairs):
        return None

    # In these units the flows are about 1, and so are the reward and the constraints.
    flow = float(policy.flows(program.initial[:, None], error=1e-2).mean())
    signals = flow * program.signals_of(pairs)
    unit = abs(signals[:, 0]).mean() or 1.0
    inverse_curvature, caps = goal.cost.responses()
    units = units / program.states
    eye = np.eye(len(units))
    limits = np.hstack([signals[:, 1:].T / units[:, None], eye, -eye])
    balance.resize(balance.shape[0], limits.shape[1])
    if (rows := _ConstraintMatrix(balance, limits)).order is None:
        return None
    prices = np.where(inverse_curvature > 0, 0, np.minimum(caps * units / unit, HARD_PRICE))
    curvature = np.divide(
        units**2 / unit, inverse_curvature, out=0 * units, where=inverse_curvature > 0
    )
    linear = np.concatenate([-signals[:, 0] / unit, prices, 0 * prices])
    rhs = np.append(program.initial[states] / flow, goal.bounds / units)
    curvature = np.pad(curvature, (len(pairs), len(curvature)))

    # It starts with room to relax every constraint, so that infeasible ones take no longer.
    is_flow = np.arange(len(linear)) < len(pairs)
    now = _InteriorPoint(
        point=np.where(is_flow, 1, len(pairs) / 5),
        duals=0 * rhs,
        reduced_costs=np.where(is_flow, HARD_PRICE, 1 + linear),
    )
    with contextlib.suppress(RuntimeError, np.linalg.LinAlgError):  # singular, as near the end
        for _ in range(_MOST_STEPS):
            primal_residual = rhs - rows.times(now.point)
            gap = now.point @ now.reduced_costs
            watch(unit * gap)
            size = 1e-3 * program.states + abs(linear @ now.point + curvature @ now.point**2 / 2)
            if max(gap / size, abs(primal_residual).max() / program.states) < _GAP:
                break
            gradient = linear + curvature * now.point
            dual_residual = gradient - rows.transposed_times(now.duals) - now.reduced_costs
            moved = _step(rows, curvature, now, primal_residual, dual_residual)
            if not all(np.isfinite(vector).all() for vector in moved):
                break
            now = moved

    flows = flow * now.point[: len(pairs)]
    ratios = (now.point / now.reduced_costs)[: len(pairs)]
    vertex = _vertex(program, policy.choice, pairs, flows, ratios)
    return vertex, np.append(1, now.duals[-len(units) :].clip(0) * unit / units)


def _vertex(
    program: Program, choice: np.ndarray, pairs: np.ndarray, flows: np.ndarray, ratios: np.ndarray
) -> Vertex:
    """`ratios` are of each pair's flow to its reduced cost."""
    # A pair that is in use has a ratio over 1. Elsewhere the ratio still ranks the actions.
    in_use = ratios > 1
    choice = Vertex.of(program, choice, pairs, np.where(in_use, flows, 1e-99 * ratios)).choice
    vertex = Vertex(program, choice, pairs[in_use], flows[in_use])
    return vertex.as_basis(spare=(), visits=lambda: np.zeros(program.states))


class _ConstraintMatrix:
    """A, as sparse rows and then dense ones."""

    def __init__(self, balance: scipy.sparse.csr_array, limits: np.ndarray) -> None:
        if np.count_nonzero(limits) < 0.1 * limits.size:
            balance = scipy.sparse.vstack([balance, scipy.sparse.csr_array(limits)], "csr")
            limits = limits[:0]
        self._sparse = balance
        self._sparse_t = balance.T.tocsr()
        self._dense = np.asfortranarray(limits)  # or each sparse product would copy it
        self.order: Any = sparse_order(balance @ self._sparse_t)

    def times(self, variables: np.ndarray) -> np.ndarray:
        return np.append(self._sparse @ variables, self._dense @ variables)

    def transposed_times(self, duals: np.ndarray) -> np.ndarray:
        return self._sparse_t @ duals[: len(self.order)] + duals[len(self.order) :] @ self._dense

    def factorise(self, weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """A solver for A·diag(weights)·Aᵀ."""
        parts = self._sparse.data * weights[self._sparse.indices], self._sparse.indices
        weighted = scipy.sparse.csr_array((*parts, self._sparse.indptr), self._sparse.shape)
        factors = OrderedFactors(weighted @ self._sparse_t, self.order)
        if not len(self._dense):
            return factors.solve
        coupling = weighted @ self._dense.T
        through = factors.solve(coupling, transpose=True)
        dense = (self._dense * weights) @ self._dense.T - coupling.T @ through

        def solve(rhs: np.ndarray) -> np.ndarray:
            by_state, by_limit = np.split(rhs, [len(coupling)])
            prices = np.linalg.solve(dense, by_limit - by_state @ through)
            return np.append(factors.solve(by_state, transpose=True) - through @ prices, prices)

        return solve


def _step(
    rows: _ConstraintMatrix,
    curvature: np.ndarray,
    now: _InteriorPoint,
    primal_residual: np.ndarray,
    dual_residual: np.ndarray,
) -> _InteriorPoint:
    """The predictor and then the corrector, which share one factorisation."""
    point, duals, reduced_costs = now
    weights = 1 / (reduced_costs / point + curvature)
    solve = rows.factorise(weights)

    def toward(products: np.ndarray) -> tuple[_InteriorPoint, np.ndarray]:
        """Newton's step for point·reduced_costs = products, and its second-order error."""
        pull = products / point - reduced_costs - dual_residual
        duals_step = solve(primal_residual - rows.times(weights * pull))
        point_step = weights * (pull + rows.transposed_times(duals_step))
        costs_step = (products - reduced_costs * point_step) / point - reduced_costs
        primal_length = _length_inside(point, point_step)
        dual_length = _length_inside(reduced_costs, costs_step)
        if curvature.any():  # the dual residual then depends on the point too
            primal_length = dual_length = min(primal_length, dual_length)
        moved = _InteriorPoint(
            point=point + primal_length * point_step,
            duals=duals + dual_length * duals_step,
            reduced_costs=reduced_costs + dual_length * costs_step,
        )
        return moved, point_step * costs_step

    predicted, second_order = toward(0 * point)
    gap = point @ reduced_costs
    centring = (predicted.point @ predicted.reduced_costs / gap) ** 3
    return toward(centring * gap / len(point) - second_order)[0]


def _length_inside(positive: np.ndarray, step: np.ndarray) -> float:
    """Of the step: all of it, or 99% of the way to where an entry would reach 0."""
    return 1 / max(1, -(step / positive).min() / 0.99)
