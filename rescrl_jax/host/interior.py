"""A start near the optimum for problems with many limits, by an interior-point method.

With many limits, column generation and the simplex method both take many small steps. This takes
about twenty, whatever their number, by Mehrotra's (1992) predictor and corrector:

    minimise  c·z + ½ Σ qᵢzᵢ²   subject to   A·z = b,   z ≥ 0

z holds the flows, then how far each limit is loosened, then each one's surplus. A's rows are the
states' flow balance and then the limits. The answer is only a start, and nothing here is trusted.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from rescrl_jax.host.columns import Pool, Watcher
from rescrl_jax.host.master import Goal
from rescrl_jax.host.ordering import OrderedFactors, sparse_order
from rescrl_jax.host.vertex import Vertex

_MOST_STEPS, _GAP = 50, 1e-8
HARD_PRICE = 1e4  # of missing a hard limit by its own size, in units of the reward
_LONGEST_ROWS = 30  # mean successors of a pair; the work grows as their square
_MOST_NUMBERS = 2e7  # of the signals


def near_optimum(pool: Pool, goal: Goal, watch: Watcher) -> tuple[Vertex, np.ndarray] | None:
    """With its prices, or None if the equations are too large."""
    program, policy = pool.program, pool.evaluate(None, 1e-2)
    (pairs, states), units = program.available(), goal.shortfall_units
    if policy.is_slow or len(pairs) * len(units) > _MOST_NUMBERS:
        return None
    balance = -program.inflows(pairs).T.tocsr()[states]
    if program.states > 100 and balance.nnz > _LONGEST_ROWS * len(pairs):
        return None
    # In these units the flows are about 1, and so are the reward and the limits.
    flow = float(policy.flows(program.initial[:, None], 1e-2).mean())
    signals = flow * program.signals_of(pairs)
    unit, (compliance, caps) = abs(signals[:, 0]).mean() or 1.0, goal.cost.responses()
    units, eye = units / program.states, np.eye(len(units))
    limits = np.hstack([signals[:, 1:].T / units[:, None], eye, -eye])
    balance.resize(balance.shape[0], limits.shape[1])
    if (rows := _Rows(balance, limits)).order is None:
        return None
    prices = np.where(compliance > 0, 0, np.minimum(caps * units / unit, HARD_PRICE))
    bends = np.divide(units**2 / unit, compliance, out=0 * units, where=compliance > 0)
    linear = np.concatenate([-signals[:, 0] / unit, prices, 0 * prices])
    rhs = np.append(program.initial[states] / flow, goal.bounds / units)
    bends = np.pad(bends, (len(pairs), len(bends)))
    # It starts with room to loosen every limit, so that impossible ones take no longer.
    is_flow, duals = np.arange(len(linear)) < len(pairs), 0 * rhs
    point, slopes = np.where(is_flow, 1, len(pairs) / 5), np.where(is_flow, HARD_PRICE, 1 + linear)
    with contextlib.suppress(RuntimeError, np.linalg.LinAlgError):  # singular, as near the end
        for _ in range(_MOST_STEPS):
            missed, gap = rhs - rows.times(point), point @ slopes
            watch(unit * gap)
            size = 1e-3 * program.states + abs(linear @ point + bends @ point**2 / 2)
            if max(gap / size, abs(missed).max() / program.states) < _GAP:
                break
            unbalanced = linear + bends * point - rows.transposed_times(duals) - slopes
            moved = _step(rows, bends, point, slopes, missed, unbalanced)
            if not all(np.isfinite(part).all() for part in moved):
                break
            point, duals, slopes = moved[0], duals + moved[1], moved[2]
    # A pair that is in use has more flow than slope. Elsewhere that ratio still ranks the actions.
    flows, ratios = flow * point[: len(pairs)], (point / slopes)[: len(pairs)]
    choice = Vertex.of(program, policy.choice, pairs, np.where(ratios > 1, flows, 1e-99 * ratios))
    vertex = Vertex(program, choice.choice, pairs[ratios > 1], flows[ratios > 1])
    return vertex.as_basis((), lambda: np.zeros(program.states)), np.append(
        1, duals[-len(units) :].clip(0) * unit / units
    )


class _Rows:
    """A, as sparse rows and then dense ones."""

    def __init__(self, balance: Any, limits: np.ndarray) -> None:
        if np.count_nonzero(limits) < 0.1 * limits.size:
            balance = scipy.sparse.vstack([balance, scipy.sparse.csr_array(limits)], "csr")
            limits = limits[:0]
        self._sparse, self._sparse_t = balance, balance.T.tocsr()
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
        through = factors.solve(coupling, True)
        dense = (self._dense * weights) @ self._dense.T - coupling.T @ through

        def solve(rhs: np.ndarray) -> np.ndarray:
            by_state, by_limit = np.split(rhs, [len(coupling)])
            prices = np.linalg.solve(dense, by_limit - by_state @ through)
            return np.append(factors.solve(by_state, True) - through @ prices, prices)

        return solve


def _step(rows: _Rows, bends: Any, point: Any, slopes: Any, missed: Any, unbalanced: Any) -> Any:
    """The next point, the duals' change, and the next `slopes`, which are the duals of z ≥ 0."""
    weights = 1 / (slopes / point + bends)
    solve = rows.factorise(weights)

    def toward(products: np.ndarray) -> Any:
        pull = products / point - slopes - unbalanced
        of_duals = solve(missed - rows.times(weights * pull))
        of_point = weights * (pull + rows.transposed_times(of_duals))
        of_slopes = (products - slopes * of_point) / point - slopes
        primal, dual = (1 / max(1, -x.min() / 0.99) for x in (of_point / point, of_slopes / slopes))
        primal, dual = [min(primal, dual)] * 2 if bends.any() else (primal, dual)
        moved = point + primal * of_point, dual * of_duals, slopes + dual * of_slopes
        return moved, of_point * of_slopes

    (reached, bent), gap = toward(0 * point), point @ slopes
    return toward((reached[0] @ reached[2] / gap) ** 3 * gap / len(point) - bent)[0]
