"""The simplex method on flows, with multiple pricing (Orchard-Hays 1968).

A round factorises one choice, and picks some *candidates*: pairs that are better, or nearly so.
Sending flow through one changes each total by its advantage, and the choice's own flows linearly.
So the best use of them all is a small dense program. Its answer is a vertex, which randomises in at
most as many states as there are constraints.

`pricing.py` picks the candidates and builds their tableau, and `active_set.py` makes the pivots.
"""

import dataclasses

import numpy as np

from rescrl_jax.host.columns import Pool, Watcher
from rescrl_jax.host.master import Goal, Master
from rescrl_jax.host.pricing import Pricing
from rescrl_jax.host.program import Policy
from rescrl_jax.host.vertex import Optimum, Vertex

_MOST_STALLS = 4


class Simplex:
    """It keeps its tableau, so a nearby goal takes only a few more pivots."""

    def __init__(self, pool: Pool, start: Vertex, prices: np.ndarray, relaxation: np.ndarray):
        self._pool = pool
        self._vertex = start
        self._prices = prices
        self._relaxation = relaxation
        self._master: Master | None = None
        self._pricing: Pricing | None = None
        self.is_too_slow = False  # whether it has met a choice that cannot be factorised

    def solve(self, goal: Goal, watch: Watcher, rounds: float = np.inf) -> Optimum | None:
        """The optimum, or None if the search stalls or needs more than so many rounds."""
        # Progress is meeting the hard constraints at last, or gaining more than the allowed gap.
        to_beat = (False, -np.inf)
        stalls = 0
        while stalls <= _MOST_STALLS and rounds >= 1:
            rounds -= 1
            master = self._master or self._new_master(goal)
            self._master = None  # it is kept only if it reaches the optimum
            if master is None or not master.aimed_at(goal).solve():
                return None
            self._move_to(master)
            is_feasible = not master.is_phase_one
            stalled = (is_feasible, master.objective) <= to_beat
            stalls += stalled
            to_beat = max(to_beat, (is_feasible, master.objective + master.allowed_gap))
            found = self._optimum_by_bound(master) if stalled else None
            found = found or self._optimum_by_pricing(master, watch)
            if found:
                self._master = master
                # A constraint that is violated within the tolerance is left to column generation.
                return None if master.is_phase_one and master.tolerate_misses() else found
        return None

    def _basis(self) -> Policy | None:
        """The vertex's choice, evaluated, or None if it cannot be factorised."""
        self.is_too_slow = self._pool.program.is_slow(self._vertex.choice)
        return None if self.is_too_slow else self._pool.evaluate(self._vertex.choice)

    def _new_master(self, goal: Goal) -> Master | None:
        if not (policy := self._basis()):
            return None
        self._tableau_basis = policy
        visits = self._pricing.visits if self._pricing else policy.visits
        tableau = Pricing(self._vertex, policy, self._prices, visits).tableau()
        return Master(tableau, goal, self._relaxation)

    def _move_to(self, master: Master) -> None:
        """A state with no flow takes its basic pair, which is the best there at this λ."""
        tableau = master.tableau
        used = tableau.point > 0
        pairs = np.concatenate([tableau.basic_ids, tableau.ids[used]])
        flows = np.concatenate([tableau.values()[0], tableau.point[used]])
        vertex = Vertex.of(self._pool.program, self._vertex.choice, pairs, flows)
        on_old_basis = dataclasses.replace(vertex, choice=self._tableau_basis.choice)
        self._vertex = vertex.as_basis(pairs, lambda: on_old_basis.visits(self._tableau_basis))
        self._prices = master.prices
        self._relaxation = master.relaxation

    def _optimum_by_bound(self, master: Master) -> Optimum | None:
        """Among ties, states that are not visited may never settle, though the vertex is best."""
        pool, vertex = self._pool, self._vertex
        if not (policy := self._basis()):
            return None
        best = pool.program.best_response(self._prices, policy, master.allowed_gap / 2)
        if not best.bound - master.totals @ self._prices <= master.allowed_gap:
            return None
        return Optimum.of(vertex, pool.evaluate(best.actions), master, vertex.peeled)

    def _optimum_by_pricing(self, master: Master, watch: Watcher) -> Optimum | None:
        """The vertex, if no pair improves on it. Otherwise improve it outside the candidates."""
        vertex = self._vertex
        for _ in range(20):
            if not (policy := self._basis()):
                break
            better, shortfall, _ = self._pool.program.improve(self._prices, policy)
            if shortfall <= master.allowed_gap:
                return Optimum.of(vertex, policy, master, vertex.peeled)
            watch(np.inf if master.is_phase_one else shortfall)
            self._pricing = Pricing(vertex, policy, self._prices, vertex.visits(policy))
            if not self._pricing.take_small(better, master.tableau.ids):
                break
        return None
