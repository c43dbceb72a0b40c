"""The simplex method on occupancy measures, with many pivots for each factorisation.

A round factorises one deterministic policy, and picks some *rivals*: other actions that are better
or nearly so. Sending flow through a rival changes each total by its advantage, and the policy's own
flows linearly. So the best use of all the rivals is a small dense problem. Its answer is a vertex,
which randomises in at most as many states as there are limits.
"""

from typing import Any, NamedTuple

import numpy as np

from rescrl_jax.host.columns import Pool, Watcher
from rescrl_jax.host.master import Goal, Master
from rescrl_jax.host.model import Mixture, Totals
from rescrl_jax.host.pricing import Rivals, Vertex, capacity

_MOST_STALLS = 4


class Candidate(NamedTuple):
    """An answer, ready to be judged."""

    table: np.ndarray  # of probabilities
    policy: Any  # evaluated by the model: this table, or a policy that is nearly best
    totals: Totals
    multiplier: np.ndarray
    relaxation: np.ndarray
    mixture: Mixture | None = None  # if the search has one with the same totals
    needs_mixture: bool = False  # the totals are the mixture's alone, and not the table's


class Simplex:
    """It keeps its tableau, so a nearby goal takes only a few more pivots."""

    def __init__(self, pool: Pool, start: Vertex) -> None:
        self.pool, self.vertex = pool, start
        self._master: Master | None = None

    def solve(self, goal: Goal, watch: Watcher, rounds: float = np.inf) -> Candidate | None:
        """The optimum, or None if the search stalls or needs more than so many rounds."""
        best, stalls = (False, -np.inf), 0
        while stalls <= _MOST_STALLS and (rounds := rounds - 1) >= 0:
            master = self._master or self._new_master(goal)
            self._master = None
            master.aim_at(goal)
            if not master.solve():
                return None
            self.vertex = self.vertex.moved_to(master)
            if found := self._inspect(master, watch):
                self._master = master
                # A limit that is missed within the tolerance is left to column generation.
                return None if master.seeking and master.forgive() else found
            # Progress is meeting the hard limits at last, or gaining more than the allowed gap.
            stalls += (not master.seeking, master.objective) <= best
            best = max(best, (not master.seeking, master.objective + master.allowed_gap))
        return None

    def _new_master(self, goal: Goal) -> Master:
        policy = self.pool.evaluate(self.vertex.actions)
        rivals = Rivals(self.pool.model, policy, self.vertex)
        return Master(
            rivals.tableau(capacity(self.pool.model, policy)), goal, self.vertex.relaxation
        )

    def _inspect(self, master: Master, watch: Watcher) -> Candidate | None:
        """Evaluate the vertex. If it is not the best, improve it where the rivals did not reach."""
        model, vertex = self.pool.model, self.vertex
        for _ in range(20):
            table = vertex.table(model.actions)
            policy, totals = self.pool.evaluate_table(table, vertex.actions)
            better, shortfall = model.improve(vertex.prices, policy, vertex.actions)
            if better is vertex.actions or shortfall <= master.allowed_gap:
                return Candidate(table, policy, totals, vertex.prices[1:], vertex.relaxation)
            watch(shortfall if not master.seeking else np.inf)
            rivals = Rivals(model, policy, vertex)
            if rivals.take_unnoticed(better):
                continue
            rivals.take_small(better, master)
            break
        return None
