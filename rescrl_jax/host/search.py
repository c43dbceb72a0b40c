"""The search, for every criterion. It offers answers, best guess first, until one is certified.

1. Column generation (`columns.py`) gets near the optimum. With many constraints an interior-point
   method (`interior.py`) does instead, or for a horizon `dual.py`. In a sweep the last run's answer
   may be near already.
2. The simplex method (`simplex.py`) finishes, at a policy that randomises in few states.
3. Where that fails, as it can when numbers differ by many orders of magnitude, column generation
   runs to convergence by itself.
"""

from collections.abc import Iterator

import numpy as np

from rescrl_jax.host.answers import Answer, Answers
from rescrl_jax.host.columns import Accuracy, ColumnGeneration, Pool, Watcher
from rescrl_jax.host.dual import near_prices
from rescrl_jax.host.interior import near_optimum
from rescrl_jax.host.master import Goal, Master
from rescrl_jax.host.model import Model
from rescrl_jax.host.simplex import Simplex
from rescrl_jax.host.tableau import MixtureTableau
from rescrl_jax.host.vertex import Optimum, Vertex
from rescrl_jax.markov.records import Endless

_MANY_LIMITS = 6
_PATIENCE = 120  # rounds of column generation, times the constraints, before the interior point
# Column generation hands over once its last policy gained no more than this fraction,
_SMALL_LEAD = 1e-4
# and a few states hold all but this fraction of the visits to those whose action is in doubt.
_UNCOVERED = 0.05
# One more state may be in doubt at the hand-over for every so many, as evaluations get slower.
_STATES_FOR_A_PIVOT = 1000
# Rounds of the simplex method before it hands back. Each later try has twice as many.
_FIRST_TRY = 3
_MOST_STATES = 100_000  # past which its rounds are so slow that column generation first gets nearer


class Search:
    """For one model. What it finds for one goal speeds up the next."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.program = model.program
        self.pool = Pool(model.program)
        self._simplex: Simplex | None = None
        self._warm_rounds = _FIRST_TRY
        self._accuracy = Accuracy.ROUGH

    def answers(self, goal: Goal, watch: Watcher, nested: bool = False) -> Iterator[Answer]:
        def best_table(model: Model) -> np.ndarray:
            return next(Search(model).answers(goal, watch, nested=True)).table

        for optimum in self._optima(goal, watch):
            yield from Answers(self.model, optimum).candidates(None if nested else best_table)
        # No answer was accepted. In phase one, the hard constraints are the cause.
        if optimum.prices[0]:
            goal.cost.require_inside(optimum.relaxation)

    def _optima(self, goal: Goal, watch: Watcher) -> Iterator[Optimum]:
        if self._simplex:
            many = len(goal.bounds) >= _MANY_LIMITS
            found = self._simplex.solve(goal, watch, rounds=self._warm_rounds * (1 + many))
            # Where it failed last time, only the tableau that is already there is tried.
            self._warm_rounds = _FIRST_TRY if found else 1
            if found:
                yield found
        yield from self._generate(goal, watch, self._accuracy)
        if self.pool.is_rough:
            self.pool.columns = []
            self.pool.is_rough = False
            self._accuracy = Accuracy.FULL
            yield from self._generate(goal, watch, Accuracy.FULL)
        yield from self._generate(goal, watch, Accuracy.CAREFUL)

    def _finish(
        self, simplex: Simplex, goal: Goal, watch: Watcher, rounds: float = np.inf
    ) -> Iterator[Optimum]:
        """The simplex method's optimum, if it finds one. It is kept for the next goal."""
        self._simplex = simplex
        if found := simplex.solve(goal, watch, rounds):
            yield found

    def _from_estimate(self, search: ColumnGeneration, watch: Watcher) -> Iterator[Optimum]:
        """Start from an interior point, or for a horizon from a descent on the dual."""
        near = near_prices if self.program.improves_to_best else near_optimum
        if not (found := near(self.pool, search.goal, watch)):
            return
        vertex, prices = found
        # A closed class needs the right action in its rarest state, which the flows do not show.
        for _ in range(10 if self.model.may_need_mixture else 0):
            policy = self.pool.evaluate(vertex.choice)
            vertex.choice, shortfall, _ = self.program.improve(prices, policy)
            if not shortfall or vertex.choice is policy.choice:
                break
        search.centre = prices
        vertex = vertex.as_basis(spare=(), visits=lambda: np.zeros(len(vertex.choice)))
        if len(vertex.choice) < _MOST_STATES:
            simplex = Simplex(self.pool, vertex, prices, relaxation=0 * prices[1:])
            yield from self._finish(simplex, search.goal, watch)

    def _generate(self, goal: Goal, watch: Watcher, accuracy: Accuracy) -> Iterator[Optimum]:
        """Column generation, which hands over to the simplex method whenever it seems near."""
        search = ColumnGeneration(self.pool, goal, watch, accuracy)
        limits = len(goal.bounds)
        may_pivot = limits > 0 and accuracy is not Accuracy.CAREFUL
        next_try = 2  # the first round after which it may hand over
        patience = _FIRST_TRY
        estimate_round = 2 if self.program.improves_to_best else _PATIENCE // max(limits, 1)
        for rounds in range(300 * (2 + limits) + self.program.states):
            if limits >= _MANY_LIMITS and may_pivot and rounds == estimate_round:
                yield from self._from_estimate(search, watch)
            search.one_round()
            self._refuse_unbounded(search)
            if search.done:
                break
            # If it is still not near after this long, the simplex method takes over for good.
            is_late = rounds >= 10 * patience * (1 + limits)
            may_pivot &= not (self._simplex and self._simplex.is_too_slow)
            if may_pivot and rounds + 1 >= next_try and (is_late or self._is_near(search)):
                allowed = np.inf if is_late else patience
                yield from self._finish(self._simplex_from(search), goal, watch, rounds=allowed)
                next_try = rounds + 1 + max(rounds // 2, patience)
                patience *= 2
        mixed = self._mixed(search)
        if may_pivot and len(mixed.vertex.departures()[0]) > limits:
            yield from self._finish(self._simplex_from(search), goal, watch)
        yield mixed

    def _refuse_unbounded(self, search: ColumnGeneration) -> None:
        for weight, column in search.mixture():
            if column.flows is not None and weight > 1e-3 and column.totals[0] > 0:
                pair = (column.flows * self.program.signals[:, 0]).argmax()
                raise Endless(
                    signal=0, state=int(self.program.flat_indices[pair]) // self.model.shape[-1]
                )

    def _in_doubt(self, search: ColumnGeneration, choice: np.ndarray) -> np.ndarray:
        """By state, whether any of the mixture's policies differs from this choice."""
        differs = [
            (column.choice != choice) | (column.flows is not None) for _, column in search.mixture()
        ]
        return np.any(differs, axis=0)

    def _is_near(self, search: ColumnGeneration) -> bool:
        """Whether a few pivots would settle nearly all that is still in doubt."""
        if search.lead > _SMALL_LEAD or search.last.is_slow:
            return False
        doubted = self._in_doubt(search, search.choice)
        last = search.last
        if not self.program.improves_to_best and last.system.iterates:
            # Each candidate then costs a long solve, which pays only once column generation crawls.
            return len(search.goal.bounds) >= _MANY_LIMITS and bool(doubted.sum() <= last.capacity)
        count = len(last.totals) + min(len(doubted) // _STATES_FOR_A_PIVOT, 64)
        if self.program.improves_to_best and search.centre is not None:
            count = 2 * last.capacity
        visits = np.sort(last.visits[doubted]) if doubted.sum() > count else np.zeros(0)
        return bool(visits[:-count].sum() <= _UNCOVERED * visits.sum())

    def _simplex_from(self, search: ColumnGeneration) -> Simplex:
        """It starts near the mixture: each state draws among its policies by their weights."""
        states = self._in_doubt(search, search.choice)
        mixture = search.mixture()
        pairs = np.concatenate([column.choice[states] for _, column in mixture])
        flows = np.repeat([weight for weight, _ in mixture], states.sum())
        vertex = Vertex.of(self.program, search.choice, pairs, flows)
        vertex = vertex.as_basis(search.choice, lambda: search.last.visits)
        return Simplex(self.pool, vertex, search.master.prices, search.master.relaxation)

    def _mixed(self, search: ColumnGeneration) -> Optimum:
        """The mixture with its own flows. Where it has none, it acts greedily."""
        master, last = search.master, search.last
        weights, columns = zip(*search.mixture(), strict=True)
        states = self._in_doubt(search, last.choice)
        pairs, flows, totals = [], [], []
        for column in columns if states.any() else ():
            if column.flows is None:
                is_last = np.array_equal(column.choice, last.choice)
                policy = last if is_last else self.program.evaluate(column.choice)
                totals.append(
                    policy.visits @ policy.earned if self.pool.is_rough else column.totals
                )
                pairs.append(column.choice[states])
                flows.append(policy.visits[states])
            else:
                pairs.append(column.flows.nonzero()[0])
                flows.append(column.flows[pairs[-1]])
        if self.pool.is_rough and totals:
            # The policies have been chosen, but their weights need exact totals.
            sizes = np.array([column.sizes for column in columns])
            mixtures = MixtureTableau(np.array(totals), sizes, first=0)
            master = Master(mixtures, search.goal, master.relaxation)
            master.solve()
            weights = tuple(mixtures.weights())
        mixed = np.concatenate([[], *map(np.multiply, weights, flows)])
        used = np.concatenate([np.zeros(0, int), *pairs])[mixed > 0]
        vertex = Vertex.of(self.program, last.choice, used, mixed[mixed > 0])
        has_loop = any(column.flows is not None for column in columns)
        members = [
            (weight, column.choice)
            for weight, column in zip(weights, columns, strict=True)
            if weight > 0
        ]
        return Optimum.of(vertex, last, master, lambda: None if has_loop else members)
