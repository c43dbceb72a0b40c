"""The search under a discount. It offers answers, best guess first, until one is certified.

1. Column generation (`pool.py`) gets near the optimum. With many limits an interior-point method
   (`interior.py`) does instead, and in a sweep the last run's answer may be near already.
2. The simplex method (`simplex.py`) finishes, at a policy that randomises in few states.
3. Where that fails, as it can when numbers differ by many orders of magnitude, column generation
   goes on to the end by itself.
"""

from collections.abc import Iterator

import numpy as np

from rescrl_jax.host.columns import Generation, Pool, Watcher
from rescrl_jax.host.discounted import DiscountedOnHost
from rescrl_jax.host.interior import near_optimum
from rescrl_jax.host.master import Goal, Master
from rescrl_jax.host.pricing import Vertex, capacity
from rescrl_jax.host.tableau import Mixtures
from rescrl_jax.host.vertex import Candidate, Simplex

_MANY_LIMITS = 6
# Column generation hands over once its last policy gained no more than this share,
_SMALL_LEAD = 1e-4
# and a few states hold all but this share of the visits to those whose action is in doubt.
_UNCOVERED = 0.05
# One more state may be in doubt at the hand-over for each millisecond that an evaluation costs.
_WORK_FOR_A_PIVOT = 1e6
# Rounds of the simplex method before it hands back. Each later try has twice as many.
_FIRST_TRY = 3


class Engine:
    """For one model. What it finds for one goal speeds up the next."""

    def __init__(self, model: DiscountedOnHost) -> None:
        self.pool = Pool(model)
        self._simplex: Simplex | None = None
        self._warm_rounds, self._roughly = _FIRST_TRY, True

    def candidates(self, goal: Goal, watch: Watcher) -> Iterator[Candidate]:
        many = len(goal.bounds) >= _MANY_LIMITS
        if self._simplex:
            found = self._simplex.solve(goal, watch, self._warm_rounds * (1 + many))
            # Where it failed last time, only the tableau that is already there is tried.
            self._warm_rounds = _FIRST_TRY if found else 1
            yield from filter(None, [found])
        if many and (near := near_optimum(self.pool.model, goal, watch)):
            flows, prices = near[0].reshape(self.pool.model.actions, -1), np.append(1, near[1])
            yield from self._finish(Vertex.of(flows, prices, 0 * goal.bounds), goal, watch)
        yield from self._generate(goal, watch)
        if self.pool.is_rough:
            self.pool.forget_all()
            self._roughly = False
            yield from self._generate(goal, watch)

    def shift_when_rounded(self, answer: Candidate, dtype: np.dtype) -> np.ndarray:
        """How far the totals move when the answer is held in a shorter float."""
        model, rounded = self.pool.model, answer.table.astype(dtype).astype(float)
        error = rounded / rounded.sum(axis=1, keepdims=True) - answer.table
        state, action = error.nonzero()
        advantages = model.advantages(answer.policy, action * model.states + state)
        visits = answer.policy.visits_within(1e-3)[state] if len(state) else 0
        return abs(visits * error[state, action]) @ abs(advantages)

    def _finish(
        self, start: Vertex, goal: Goal, watch: Watcher, rounds: float = np.inf
    ) -> Iterator[Candidate]:
        self._simplex = Simplex(self.pool, start)
        if found := self._simplex.solve(goal, watch, rounds):
            yield found

    def _generate(self, goal: Goal, watch: Watcher) -> Iterator[Candidate]:
        model, search = self.pool.model, Generation(self.pool, goal, watch, self._roughly)
        count, next_try, patience = len(goal.bounds), 2, _FIRST_TRY
        for rounds in range(1, 200 * (2 + count) + model.states):
            search.one_round()
            if search.done:
                break
            # If it is still not near after this long, the simplex method takes over for good.
            is_late = rounds >= 10 * patience * (1 + count)
            if count and rounds >= next_try and (self._is_near(search) or is_late):
                allowed = np.inf if is_late else patience
                yield from self._finish(self._vertex(search), goal, watch, allowed)
                next_try, patience = rounds + max(rounds // 2, patience), 2 * patience
        table, master = self._mixed_table(search)
        is_vertex = np.count_nonzero(table) <= model.states + count
        if not is_vertex:
            yield from self._finish(self._vertex(search), goal, watch)
        evaluated = self.pool.evaluate_table(table, table.argmax(axis=1))
        yield Candidate(table, *evaluated, master.multiplier, master.relaxation)

    def _is_near(self, search: Generation) -> bool:
        """Whether a few pivots would settle nearly all that is still in doubt."""
        if search.lead > _SMALL_LEAD:
            return False
        doubted = np.any([column.actions != search.actions for column in search.mixture()[1]], 0)
        if search.last.system.iterates:
            # Each rival then costs a long solve, which pays only once column generation crawls.
            count = capacity(self.pool.model, search.last)
            return len(search.goal.bounds) >= _MANY_LIMITS and bool(doubted.sum() <= count)
        count = self.pool.model.num_signals + int(search.last.system.work / _WORK_FOR_A_PIVOT)
        count = min(count, capacity(self.pool.model, search.last))
        if doubted.sum() <= count:
            return True
        visits = np.sort(search.last.visits[doubted])
        return bool(visits[:-count].sum() <= _UNCOVERED * visits.sum())

    def _vertex(self, search: Generation) -> Vertex:
        """The mixture, roughly: each state draws among its policies by their weights."""
        model = self.pool.model
        flows = np.zeros(len(model.signals))
        for weight, column in zip(*search.mixture(), strict=True):
            flows[model.pairs(column.actions)] += weight
        master = search.master
        return Vertex.of(flows.reshape(model.actions, -1), master.prices, master.relaxation)

    def _mixed_table(self, search: Generation) -> tuple[np.ndarray, Master]:
        """The one policy with the mixture's occupancy measure, which is greedy where that is 0."""
        model, master, (weights, columns) = self.pool.model, search.master, search.mixture()
        table, states = np.zeros((model.states, model.actions)), np.arange(model.states)
        # With no limits this has been policy iteration, whose last policy is the answer.
        is_last = len(columns) == 1 and np.array_equal(columns[0].actions, search.actions)
        if len(search.goal.bounds) and not is_last:
            visits, totals = zip(
                *(model.visits_and_totals(c.actions) for c in columns), strict=True
            )
            if self.pool.is_rough:
                # The policies have been chosen, but their weights need exact totals.
                mixtures = Mixtures(np.array(totals), np.array([c.sizes for c in columns]), 0)
                master = Master(mixtures, search.goal, master.relaxation)
                master.solve()
                weights = mixtures.weights()
            for weight, own, column in zip(weights, visits, columns, strict=True):
                table[states, column.actions] += weight * own
        unvisited = ~table.any(axis=1)
        table[unvisited, search.actions[unvisited]] = 1
        return table / table.sum(axis=1, keepdims=True), master
