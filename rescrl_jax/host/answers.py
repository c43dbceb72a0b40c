"""From an optimum of the program to answers for the user.

With a discount or a horizon, a single policy attains the optimal occupancy measure. Otherwise that
policy may reach other recurrent classes. The fallbacks are other policies built from the mixture's
occupancy measure, one from a restricted search, and the mixture itself.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rescrl_jax.host.iteration import MOST_ITERATIONS
from rescrl_jax.host.model import Flows, Followed, Model, table_of
from rescrl_jax.host.vertex import Members, Optimum
from rescrl_jax.markov.records import Endless, Mixture, Totals

_NEAR = 1e-7  # a policy is worth certifying if its totals are this near the optimum's, relatively


class Answer(NamedTuple):
    """A candidate solution, ready to be certified."""

    table: np.ndarray  # the policy's action probabilities
    followed: Followed
    policy: Any  # evaluated by the program: this policy, or a nearly optimal one
    multiplier: np.ndarray
    relaxation: np.ndarray
    mixture: Callable[[], Mixture]
    needs_mixture: bool = False  # the totals are the mixture's alone, and not the policy's


class Answers:
    def __init__(self, model: Model, optimum: Optimum) -> None:
        self._model = model
        self._program = model.program
        self._optimum = optimum

    @cached_property
    def _elsewhere(self) -> tuple[Any, Any]:
        """The states that cannot be reached, and the flat indices of their best actions."""
        if not (found := self._model.elsewhere(self._optimum.prices)):
            return [], []
        dropped, program = found
        choice = program.first_choice()
        for _ in range(MOST_ITERATIONS):
            choice, shortfall, loop = program.improve(np.ones(1), program.evaluate(choice))
            if loop or not shortfall:
                break
        return dropped, program.flat_indices_of(choice)[dropped]

    def _flat_indices(self, choice: np.ndarray) -> np.ndarray:
        flat_indices = self._program.flat_indices_of(choice)
        unreachable, their_best = self._elsewhere
        flat_indices[unreachable] = their_best
        return flat_indices

    def _one_hot(self, flat_indices: np.ndarray) -> np.ndarray:
        table = _aligned_zeros(self._model.shape)
        table.ravel()[flat_indices] = 1
        return table

    def _table(self) -> np.ndarray:
        """The policy with the vertex's occupancy measure."""
        vertex = self._optimum.vertex
        width = self._model.shape[-1]
        main = vertex.of(self._program, vertex.choice, vertex.pairs, vertex.flows).choice
        table = self._one_hot(self._flat_indices(main))
        flat_indices, steps = self._program.steps_of(vertex.pairs, vertex.flows)
        in_table = flat_indices >= 0
        flat_indices, steps = flat_indices[in_table], steps[in_table]
        states, group = np.unique(flat_indices // width, return_inverse=True)
        table.reshape(-1, width)[states] = 0
        table.ravel()[flat_indices] = steps / np.bincount(group, steps)[group]
        return table

    @cached_property
    def _members(self) -> Members | None:
        members = self._optimum.members()
        return (
            members and sorted(members, key=lambda member: -member[0])[: len(self._optimum.prices)]
        )

    def mixture(self) -> Mixture:
        """Its weight is NaN if the optimum goes round a loop, which no such policy does."""
        members = self._members or [(np.nan, self._optimum.vertex.choice)]
        weights, choices = zip(*members, strict=True)
        shape = self._model.shape
        flat_indices = np.array([self._flat_indices(choice) for choice in choices])
        actions = (flat_indices % shape[-1]).astype(np.int32).reshape(-1, *shape[:-1])
        return Mixture(np.array(weights) / sum(weights), actions)

    def _answer(self, table: np.ndarray, followed: Followed, needs_mixture: bool = False) -> Answer:
        optimum = self._optimum
        return Answer(
            table=table,
            followed=followed,
            policy=followed.policy or optimum.policy,
            multiplier=optimum.prices[1:],
            relaxation=optimum.relaxation,
            mixture=self.mixture,
            needs_mixture=needs_mixture,
        )

    def _if_near(self, table: np.ndarray, patient: bool) -> Iterator[Answer]:
        """The policy as an answer, if its totals are near the optimum's."""
        optimum = self._optimum
        followed = self._model.follow(table, patient=patient)
        apart = abs(followed.totals.values - optimum.totals) + followed.totals.unsolved
        is_near = apart <= _NEAR * np.maximum(optimum.sizes, followed.totals.sizes)
        # The value of a slack constraint may differ.
        if is_near[np.append(True, optimum.is_tight)].all():
            yield self._answer(table, followed)

    def candidates(self, best_table: Callable[[Model], np.ndarray] | None) -> Iterator[Answer]:
        """The simplest first. `best_table` solves another model for the same goal."""
        model, optimum = self._model, self._optimum
        table = self._table()
        if not model.may_need_mixture:
            yield self._answer(table, model.follow(table, near=optimum.policy))
            return
        # A policy that takes astronomically long to pass between its classes is of no use.
        patient = optimum.policy.is_slow or not len(optimum.vertex.departures()[0])
        yield from self._if_near(table, patient)
        if not self._members:
            yield self._answer(table, model.follow(table))
            return
        tables = [self._one_hot(self._flat_indices(choice)) for _, choice in self._members]
        outcomes = [model.follow(member) for member in tables]
        members = list(map(_weighted_flows, self.mixture().weights, outcomes, tables))
        totals, passing, staying = (np.sum(field, axis=0) for field in zip(*members, strict=True))
        mixed = Flows(Totals(*totals), passing, staying)
        for flows in model.flows_to_try(members, mixed, optimum):
            yield from self._if_near(table_of(flows, table), patient)
        if len(tables) > 1 and optimum.prices[0] and best_table:
            with contextlib.suppress(Endless):
                if restricted := model.restricted(mixed):
                    smaller, fixed_rows = restricted
                    found = table_of(fixed_rows, best_table(smaller)[: len(table)])
                    yield self._answer(found, model.follow(found, patient=patient))
            summed = Followed(mixed.totals, mixed.passing.sum(axis=1), mixed.staying.sum(axis=1))
            yield self._answer(tables[0], summed, needs_mixture=True)
        yield self._answer(tables[0], outcomes[0])


def _aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """At a multiple of 64 bytes, so that JAX takes a large policy without copying it."""
    size = math.prod(shape)
    room = np.zeros(size + 7)
    first = -room.ctypes.data % 64 // 8
    return room[first : first + size].reshape(shape)


def _weighted_flows(weight: float, followed: Followed, table: np.ndarray) -> Flows:
    """What one member adds to a mixture."""
    return Flows(
        totals=Totals(*(weight * np.array(followed.totals))),
        passing=weight * followed.passing[:, None] * table,
        staying=weight * followed.staying[:, None] * table,
    )
