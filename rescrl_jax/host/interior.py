"""A start near the optimum for problems with many limits, by an interior-point method.

With many limits, column generation and the simplex method both take many small steps. This takes
about twenty, whatever their number, by Mehrotra's (1992) predictor and corrector on it all:

    minimise  c·z + ½ Σ qᵢzᵢ²   subject to   A·z = b,   z ≥ 0

z holds the occupancies, then how far each limit is loosened, then each one's surplus. A's rows are
the states' flow balance, which is sparse, and then the limits. The answer is only a start: the
simplex method makes it exact, and nothing here is trusted.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from rescrl_jax.host.columns import Pool, Watcher
from rescrl_jax.host.master import Goal
from rescrl_jax.host.ordering import OrderedFactors, sparse_order
from rescrl_jax.host.program import Program
from rescrl_jax.host.vertex import Vertex

_MOST_STEPS = 60
_GAP = 1e-8
_HARD_PRICE = 1e4  # of missing a hard limit by its own size, in units of the reward
_LONGEST_ROWS = 30  # mean successors of a pair; the work grows as their square
_MOST_NUMBERS = 2e7  # of the signals


def near_optimum(pool: Pool, goal: Goal, watch: Watcher) -> tuple[Vertex, np.ndarray] | None:
    """With its prices. None if the equations are too many or would fill in."""
    model, policy = pool.program, pool.last
    pairs, states = model.available()
    if policy is None or policy.is_slow or len(pairs) * len(goal.bounds) > _MOST_NUMBERS:
        return None
    inflows = model.inflows(pairs)
    if model.states > 100 and inflows.nnz > _LONGEST_ROWS * len(pairs):
        return None
    steps = float(policy.flows(model.initial[:, None], 1e-2).sum())
    program = _Program(model, pairs, -inflows.T.tocsr()[states], model.initial[states], steps, goal)
    if program.order is None:
        return None
    point = np.append(
        np.full(len(program.pairs), 1 / len(program.pairs)), np.ones(2 * len(goal.bounds))
    )
    slopes, duals = 1 + abs(program.linear), np.zeros(len(program.rhs))
    for _ in range(_MOST_STEPS):
        missed = program.rhs - program.times(point)
        objective = program.linear @ point + program.bends @ point**2 / 2
        watch(program.unit * (point @ slopes))
        if max(point @ slopes / (1e-3 + abs(objective)), abs(missed).max()) < _GAP:
            break
        try:
            moved = _step(program, point, duals, slopes, missed)
        except (RuntimeError, np.linalg.LinAlgError):  # singular, as it becomes near the end
            break
        if not all(np.isfinite(part).all() for part in moved):
            break
        point, duals, slopes = moved
    own, reduced = point[: len(pairs)], slopes[: len(pairs)]
    # A pair that is in use gets its flow. The others get a tiny score that only ranks a state's
    # actions, for states that are barely visited.
    flows = np.where(own > reduced / model.states, own, 1e-30 * (own / reduced) ** 0.5)
    owner = model.owner_of(pairs)
    used = flows > 1e-6 * np.bincount(owner, flows)[owner]
    vertex = Vertex.of(model, policy.choice, pairs[used], flows[used]).as_basis(pairs[used])
    multiplier = duals[program.balance.shape[0] :].clip(0) * program.unit / goal.shortfall_units
    return vertex, np.append(1, multiplier)


class _Program:
    """In units in which the flows sum to about 1, and the reward and the limits are about 1."""

    def __init__(
        self, model: Program, pairs: Any, balance: Any, initial: Any, steps: float, goal: Goal
    ) -> None:
        self.pairs, self.balance = pairs, balance
        self.order = sparse_order(self.balance @ self.balance.T)
        self._balance_t = self.balance.T.tocsr()
        signals, units = steps * model.signals_of(pairs), goal.shortfall_units
        self.unit = float(abs(signals[:, 0]).mean()) or 1.0
        self.limits = signals[:, 1:] / units
        self.rhs = np.append(initial / steps, goal.bounds / units)
        compliance, caps = goal.cost.responses()
        prices = np.where(compliance > 0, 0, np.minimum(caps * units / self.unit, _HARD_PRICE))
        bends = np.divide(
            units**2 / self.unit, compliance, out=0 * compliance, where=compliance > 0
        )
        self.linear = np.concatenate([-signals[:, 0] / self.unit, prices, 0 * prices])
        self.bends = np.concatenate([np.zeros(len(signals)), bends, 0 * bends])

    def _split(self, variables: np.ndarray) -> list[np.ndarray]:
        return np.split(variables, [len(self.pairs), len(self.pairs) + self.limits.shape[1]])

    def times(self, variables: np.ndarray) -> np.ndarray:
        flows, loosening, surplus = self._split(variables)
        return np.append(self.balance @ flows, flows @ self.limits + loosening - surplus)

    def transposed_times(self, duals: np.ndarray) -> np.ndarray:
        values, prices = np.split(duals, [self.balance.shape[0]])
        return np.concatenate([self._balance_t @ values + self.limits @ prices, prices, -prices])

    def factorise(self, weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """A solver for A·diag(weights)·Aᵀ: sparse over the states, and dense over the limits."""
        flows, loosening, surplus = self._split(weights)
        parts = self.balance.data * flows[self.balance.indices], self.balance.indices
        weighted = scipy.sparse.csr_array((*parts, self.balance.indptr), self.balance.shape)
        assert self.order is not None
        factors = OrderedFactors(weighted @ self._balance_t, self.order)
        coupling = weighted @ self.limits
        through = factors.solve(coupling, True)
        dense = (self.limits.T * flows) @ self.limits - coupling.T @ through
        dense += np.diag(loosening + surplus)

        def solve(rhs: np.ndarray) -> np.ndarray:
            by_state, by_limit = np.split(rhs, [len(coupling)])
            prices = np.linalg.solve(dense, by_limit - by_state @ through)
            return np.append(factors.solve(by_state, True) - through @ prices, prices)

        return solve


def _step(
    program: _Program, point: np.ndarray, duals: np.ndarray, slopes: np.ndarray, missed: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`slopes` are the duals of z ≥ 0. At the optimum each is 0 or its variable is."""
    unbalanced = program.linear + program.bends * point - program.transposed_times(duals) - slopes
    weights = 1 / (slopes / point + program.bends)
    solve = program.factorise(weights)

    def toward(products: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        pull = products / point - slopes - unbalanced
        of_duals = solve(missed - program.times(weights * pull))
        of_point = weights * (pull + program.transposed_times(of_duals))
        return of_point, of_duals, (products - slopes * of_point) / point - slopes

    def room(start: np.ndarray, change: np.ndarray) -> float:
        return 1 / max(1.0, (-change / start).max() / 0.99)

    of_point, _, of_slopes = toward(np.zeros_like(point))
    gap = point @ slopes
    reached = (point + room(point, of_point) * of_point) @ (
        slopes + room(slopes, of_slopes) * of_slopes
    )
    centre = (reached / gap) ** 3 * gap / len(point)
    of_point, of_duals, of_slopes = toward(centre - of_point * of_slopes)
    primal, dual = room(point, of_point), room(slopes, of_slopes)
    if program.bends.any():
        primal = dual = min(primal, dual)
    return point + primal * of_point, duals + dual * of_duals, slopes + dual * of_slopes
