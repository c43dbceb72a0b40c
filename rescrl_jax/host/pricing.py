"""Choosing the pairs that a round of the simplex method may switch to."""

import numpy as np
from scipy.linalg.lapack import dgesv

from rescrl_jax.host.program import Policy
from rescrl_jax.host.tableau import Tableau
from rescrl_jax.host.vertex import Vertex

_SMALL_EFFECT = 1e-3  # relative to the candidates', so that the next tableau can correct it
_TRACE = 1e-12  # a negligible fraction of a flow


class Pricing:
    """The pairs that a vertex does not take. `policy` is its choice. `visits` may be rough."""

    def __init__(self, vertex: Vertex, policy: Policy, prices: np.ndarray, visits: np.ndarray):
        self._program = vertex.program
        self._vertex = vertex
        self._policy = policy
        self._prices = prices
        self.visits = visits
        # A pair of a state that is not visited now may yet be needed.
        self._reach = visits + 1e-9 * visits.mean()
        # A constraint with λ = 0 now may yet bind.
        sizes = np.where(policy.sizes > 0, policy.sizes, np.inf)
        self._limit_prices = prices[1:] + 1e-3 * (prices @ policy.sizes) / sizes[1:]

    def _advantages(self, pairs: np.ndarray) -> np.ndarray:
        """(pair, signal): what a unit of flow through each adds to the totals."""
        return self._program.signals_of(pairs) + self._program.inflows(pairs) @ self._policy.values

    def _effects(self, pairs: np.ndarray) -> np.ndarray:
        """How much a state's flow through each pair would change the constraints, weighted by λ."""
        per_unit = abs(self._advantages(pairs)[:, 1:]) @ self._limit_prices
        return per_unit * self._reach[self._program.owner_of(pairs)]

    def _promising(self, count: int) -> np.ndarray:
        """Of each state's next best pair, those that would matter most if λ changed a little."""
        program, vertex = self._program, self._vertex
        gains = program.gains(self._prices, self._policy.values @ self._prices)
        gains[vertex.choice] = gains[vertex.pairs] = -np.inf
        pairs = program.best(gains)
        pairs = pairs[np.isfinite(gains[pairs])]
        visits = self._reach[program.owner_of(pairs)]
        gain = visits * gains[pairs]
        effect = self._effects(pairs)
        better = np.argsort(-gain)[: min(count, np.count_nonzero(gain > 0))]
        # Rank the rest by their effect, discounted by how far λ must change to make them best.
        distance = np.maximum(-gain, 0) / np.maximum(effect, 1e-300)
        nearest = np.sort(distance[(visits > 1e-3 * self._reach.mean()) & (gain < 0)])[:count]
        score = effect / (1 + distance / np.clip(nearest.max(initial=0) / 10, 1e-12, 1)) ** 2
        score[better] = np.inf
        return pairs[np.argsort(-score)[: count + len(better) // 2]]

    def tableau(self) -> Tableau:
        """At the vertex. Its variables are the departures in use, and then the candidates.

        It has a row for each of their states, whose basic variable is the choice's flow there.
        """
        program, policy = self._program, self._policy
        count = policy.capacity
        departures, flows, shares = self._vertex.departures()
        used = np.argsort(-shares * self._effects(departures))[: 2 * (count + len(policy.totals))]
        pairs = np.append(departures[used], self._promising(count))
        owner = program.owner_of(pairs)
        states, row_of = np.unique(owner, return_inverse=True)
        diverted = policy.diverted(program.inflows(pairs), states)
        visits = policy.visits[states]
        changes = np.vstack([diverted, self._advantages(pairs).T])
        tableau = Tableau(
            np.column_stack([changes, np.append(visits, policy.totals)]),
            sizes=abs(program.signals_of(pairs)) + 2 * abs(policy.values[owner]),
            start_sizes=policy.sizes,
            reach=self._reach[owner],
            ids=pairs,
            basic_ids=self._vertex.choice[states].astype(pairs.dtype),
        )
        tableau.point[: len(used)] = _flows_with_shares(
            shares[used], flows[used], row_of[: len(used)], diverted[:, : len(used)], visits
        )
        return tableau

    def take_small(self, better: np.ndarray, candidates: np.ndarray) -> bool:
        """Switch to the better pairs of least effect, as far as the next tableau can correct.

        Tells whether that was all of them, and no total noticed, as in states that are not visited.
        """
        program, vertex = self._program, self._vertex
        differs = better != vertex.choice
        departures, _, shares = vertex.departures()
        differs[program.owner_of(departures)] = False
        if (shares > 1 - _TRACE).any():  # the least change could open a closed class of them
            differs &= self.visits < _TRACE * self.visits.mean()
        states = differs.nonzero()[0]
        pairs = better[differs]
        shifts = self.visits[states] @ abs(self._advantages(pairs))
        unnoticed = len(states) > 0 and (shifts <= 1e-14 * self._policy.sizes).all()
        if not unnoticed:
            effects = self._effects(pairs)
            allowed = _SMALL_EFFECT * self._effects(candidates).sum() / len(shifts) ** 2
            order = np.argsort(effects)
            states = states[order[effects[order].cumsum() <= allowed]]
        old = vertex.choice
        vertex.choice = old.copy()
        vertex.choice[states] = better[states]
        kept = ~np.isin(program.owner_of(vertex.pairs), states)
        vertex.choice = program.repaired(vertex.choice, old[states])
        vertex.pairs, vertex.flows = vertex.pairs[kept], vertex.flows[kept]
        return bool(unnoticed)


def _flows_with_shares(
    shares: np.ndarray,
    old_flows: np.ndarray,
    rows: np.ndarray,
    diverted: np.ndarray,
    visits: np.ndarray,
) -> np.ndarray:
    """The departures' flows, where each takes its share of all that goes through its state.

    Args:
        shares: (departure,)
        old_flows: (departure,)
        rows: (departure,) the tableau's row for its state.
        diverted: (row, departure) what a unit of its flow adds to each basic variable.
        visits: (row,) the basic variables with no departures.
    """
    # In a closed class of departures any flow has those shares. A trace of the old one settles it.
    shares = shares * (1 - _TRACE)
    through = shares[:, None] * (diverted[rows] + (rows[:, None] == rows))
    flows = shares * visits[rows] + _TRACE * old_flows
    if len(rows):
        flows = np.nan_to_num(dgesv(np.eye(len(rows)) - through, flows)[2].clip(0))
    # Scale them down until no basic variable is negative.
    lost = -diverted @ flows
    overdrawn = lost > visits + 1e-11 * (abs(diverted) @ flows + visits.mean())
    return flows * (visits[overdrawn] / lost[overdrawn]).min(initial=1)
