"""The search for a finite horizon, an episode or the long run: column generation, to the end.

Its answer is a mixture of deterministic policies. The answers that it offers, in turn, are tables
with the mixture's flows, a table from a second and smaller search, and the mixture itself.
"""

from collections.abc import Iterator

import jax
import numpy as np

from rescrl_jax.host.columns import Generation, Pool, Watcher
from rescrl_jax.host.master import Goal
from rescrl_jax.host.model import Followed, MixingModel, Mixture, Totals, table_of
from rescrl_jax.host.vertex import Candidate

_NEAR = 1e-7  # as a share: a table's totals are worth judging if they are this near the mixture's


class MixingEngine:
    """For one model. What it finds for one goal speeds up the next."""

    def __init__(self, model: MixingModel) -> None:
        self.model, self.pool = model, Pool(model)

    def candidates(self, goal: Goal, watch: Watcher) -> Iterator[Candidate]:
        for careful in (False, True):
            yield from self._answers(self._search(goal, watch, careful), watch)

    def _search(self, goal: Goal, watch: Watcher, careful: bool) -> Generation:
        search = Generation(self.pool, goal, watch, roughly=False, careful=careful)
        for _ in range(300 * (2 + len(goal.bounds))):
            search.one_round()
            if search.done:
                break
        return search

    def _one_hot(self, actions: np.ndarray) -> np.ndarray:
        return 1.0 * (actions[..., None] == np.arange(self.model.shape[-1]))

    def _mixed(self, search: Generation) -> tuple[Mixture, Followed, np.ndarray]:
        """The mixture, evaluated afresh, and a table for the states that it never visits."""
        (weights, columns), most = search.mixture(), 1 + len(search.goal.bounds)
        weights, columns = weights[:most], columns[:most]
        actions = np.array([self.model.actions_of(column.actions) for column in columns])
        mixture, mixed = Mixture(weights / weights.sum(), actions), None
        for weight, own in zip(*mixture, strict=True):
            part = jax.tree.map(weight.__mul__, self.model.follow(self._one_hot(own)))
            mixed = part if mixed is None else jax.tree.map(np.add, mixed, part)
        assert mixed is not None
        return mixture, mixed, self._one_hot(self.model.actions_of(search.actions))

    def _answers(self, search: Generation, watch: Watcher) -> Iterator[Candidate]:
        model, master = self.model, search.master
        mixture, mixed, greedy = self._mixed(search)

        def answer(table: np.ndarray, totals: Totals, needs_mixture: bool = False) -> Candidate:
            point = master.multiplier, master.relaxation
            return Candidate(table, search.last, totals, *point, mixture, needs_mixture)

        for flows in model.flows_to_try(mixed):
            table = table_of(flows, greedy)
            totals = model.follow(table).totals
            if (abs(totals.values - mixed.totals.values) <= _NEAR * mixed.totals.sizes).all():
                yield answer(table, totals)
        likeliest = self._one_hot(mixture.actions[0])
        if len(mixture.weights) > 1 and not master.seeking and mixed.staying.any():
            if (found := self._search_again(search, mixed, watch)) is not None:
                yield answer(found, model.follow(found).totals)
            yield answer(likeliest, mixed.totals, needs_mixture=True)
        yield answer(likeliest, model.follow(likeliest).totals)

    def _search_again(
        self, first: Generation, mixed: Followed, watch: Watcher
    ) -> np.ndarray | None:
        """A table from a restricted model, if that does as well."""
        if not (restriction := self.model.restricted(mixed)):
            return None
        engine = MixingEngine(restriction.model)
        search = engine._search(first.goal, watch, False)
        self.pool.evaluations += engine.pool.evaluations
        loss = first.master.objective - search.master.objective
        if search.master.seeking or loss > _NEAR * first.master.size:
            return None
        _, flows, greedy = engine._mixed(search)
        table = table_of(next(engine.model.flows_to_try(flows)), greedy)
        return table_of(restriction.fixed, table[: len(restriction.fixed)])

    def shift_when_rounded(self, answer: Candidate, dtype: np.dtype) -> np.ndarray:
        """How far the totals move when the answer is held in a shorter float."""
        if answer.needs_mixture:
            return np.finfo(dtype).eps * answer.totals.sizes
        rounded = table_of(answer.table.astype(dtype).astype(float), answer.table)
        return abs(self.model.follow(rounded).totals.values - answer.totals.values)
