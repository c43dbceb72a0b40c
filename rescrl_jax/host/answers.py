"""From an optimum of the program to answers for the user.

With a discount or a horizon, one table has its flows. Otherwise that table may end up elsewhere.
Then come other tables with the mixture's flows, one from a smaller search, and the mixture itself.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rescrl_jax.host.iteration import MOST_ITERATIONS
from rescrl_jax.host.model import Flows, Followed, Model, table_of
from rescrl_jax.host.records import Endless, Mixture, Totals
from rescrl_jax.host.vertex import Optimum

_NEAR = 1e-7  # as a share: a table's totals are worth judging if they are this near the optimum's


class Answer(NamedTuple):
    """Ready to be judged."""

    table: np.ndarray  # of probabilities
    followed: Followed
    policy: Any  # evaluated by the program: this table, or a policy that is nearly best
    multiplier: np.ndarray
    relaxation: np.ndarray
    mixture: Callable[[], Mixture]
    needs_mixture: bool = False  # the totals are the mixture's alone, and not the table's


class Answers:
    def __init__(self, model: Model, optimum: Optimum) -> None:
        self._model, self._program, self._optimum = model, model.program, optimum

    @cached_property
    def _elsewhere(self) -> tuple[Any, Any]:
        """The states that cannot be reached, and the places of their best actions."""
        if not (found := self._model.elsewhere(self._optimum.prices)):
            return [], []
        dropped, program = found
        choice, shortfall = program.first_choice(), 1.0
        for _ in range(MOST_ITERATIONS):
            choice, shortfall, loop = program.improve(np.ones(1), program.evaluate(choice))
            if loop or not shortfall:
                break
        return dropped, program.places_of(choice)[dropped]

    def _places(self, choice: np.ndarray) -> np.ndarray:
        places = self._program.places_of(choice)
        places[self._elsewhere[0]] = self._elsewhere[1]
        return places

    def _one_hot(self, places: np.ndarray) -> np.ndarray:
        table = np.zeros(self._model.shape)
        table.ravel()[places] = 1
        return table

    def _table(self) -> np.ndarray:
        vertex, width = self._optimum.vertex, self._model.shape[-1]
        main = vertex.of(self._program, vertex.choice, vertex.pairs, vertex.flows).choice
        table = self._one_hot(self._places(main))
        places, steps = self._program.steps_of(vertex.pairs, vertex.flows)
        places, steps = places[places >= 0], steps[places >= 0]
        states, group = np.unique(places // width, return_inverse=True)
        table.reshape(-1, width)[states] = 0
        table.ravel()[places] = steps / np.bincount(group, steps)[group]
        return table

    @cached_property
    def _members(self) -> Any:
        members = self._optimum.members()
        return members and sorted(members, key=lambda own: -own[0])[: len(self._optimum.prices)]

    def mixture(self) -> Mixture:
        """Its weight is NaN if the optimum goes round a loop, which no such policy does."""
        weights, choices = zip(
            *self._members or [(np.nan, self._optimum.vertex.choice)], strict=True
        )
        shape, places = self._model.shape, np.array([self._places(own) for own in choices])
        actions = (places % shape[-1]).astype(np.int32).reshape(-1, *shape[:-1])
        return Mixture(np.array(weights) / sum(weights), actions)

    def _answer(self, table: np.ndarray, followed: Followed, needs_mixture: bool = False) -> Answer:
        optimum, policy = self._optimum, followed.policy or self._optimum.policy
        point = optimum.prices[1:], optimum.relaxation
        return Answer(table, followed, policy, *point, self.mixture, needs_mixture)

    def _if_near(self, table: np.ndarray, patient: bool) -> Iterator[Answer]:
        optimum, followed = self._optimum, self._model.follow(table, None, patient)
        apart = abs(followed.totals.values - optimum.totals) + followed.totals.unsolved
        # A limit with room to spare may use more of it, or less.
        if (apart <= _NEAR * np.maximum(optimum.sizes, followed.totals.sizes))[
            np.append(True, optimum.is_tight)
        ].all():
            yield self._answer(table, followed)

    def each(self, best_table: Callable[[Model], np.ndarray] | None) -> Iterator[Answer]:
        """`best_table` solves another model for the same goal."""
        model, optimum, table = self._model, self._optimum, self._table()
        if not model.may_need_mixture:
            yield self._answer(table, model.follow(table, optimum.policy))
            return
        # A table that takes astronomically long to move between its parts is of no use.
        patient = optimum.policy.is_slow or not len(optimum.vertex.departures()[0])
        yield from self._if_near(table, patient)
        if not self._members:
            yield self._answer(table, model.follow(table))
            return
        tables = [self._one_hot(self._places(choice)) for _, choice in self._members]
        each, weights = [model.follow(own) for own in tables], self.mixture().weights
        members = [
            Flows(Totals(*(w * np.array(own.totals))), *(w * x[:, None] * t for x in own[1:3]))
            for w, own, t in zip(weights, each, tables, strict=True)
        ]
        totals, *flows = (np.sum(part, axis=0) for part in zip(*members, strict=True))
        mixed = Flows(Totals(*totals), *flows)
        for own in model.flows_to_try(members, mixed, optimum):
            yield from self._if_near(table_of(own, table), patient)
        if len(tables) > 1 and optimum.prices[0] and best_table:
            with contextlib.suppress(Endless):
                if smaller := model.restricted(mixed):
                    found = table_of(smaller[1], best_table(smaller[0])[: len(table)])
                    yield self._answer(found, model.follow(found, None, patient))
            summed = Followed(mixed.totals, mixed.passing.sum(axis=1), mixed.staying.sum(axis=1))
            yield self._answer(tables[0], summed, needs_mixture=True)
        yield self._answer(tables[0], each[0])
