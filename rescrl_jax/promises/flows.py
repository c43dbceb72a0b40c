"""A policy's value in many models that share their transitions but differ in probabilities."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from rescrl_jax.host.criteria.discounted import DiscountedModel
from rescrl_jax.host.criteria.long_run import LongRunModel
from rescrl_jax.io.log_successors import transition_probabilities
from rescrl_jax.model.problem import Problem

Tables = list[tuple[float, np.ndarray]]  # a mixture of policies, each with its weight


class Steps(NamedTuple):
    """Distinct transitions, each with its count."""

    pair: np.ndarray
    successor: np.ndarray
    earned: np.ndarray
    times: np.ndarray

    def where(self, kept: np.ndarray) -> "Steps":
        return Steps(*(column[kept] for column in self))


def totals_in_models(
    problem: Problem,
    tables: Tables,
    steps: Steps,
    is_end: np.ndarray,
    weights: np.ndarray,
    initial: np.ndarray,
) -> np.ndarray:
    """(model,) the policy's value in each model, under the criterion of `problem`.

    `weights` are by (model, transition), `initial` by (model, state) and `is_end` by state. A
    transition with a negative successor keeps its signal, and takes its next state from the pair's
    other non-terminal transitions, or else is a self-loop. The models form one block-diagonal
    chain, so a single solve evaluates them all.
    """
    models, states = initial.shape
    actions = problem.num_actions
    pair, earned, is_missing = steps.pair, steps.earned, steps.successor < 0
    successor = np.where(is_missing, pair // actions, steps.successor)
    offsets = np.arange(models)[:, None] * states
    source = (offsets + pair // actions).ravel()
    target = (offsets + successor).ravel()
    group = (offsets * actions + pair).ravel()
    earning = weights.ravel() / np.bincount(group, weights.ravel())[group]
    moving = transition_probabilities(
        group, weights.ravel(), np.tile(is_end[successor], models), np.tile(is_missing, models)
    )

    def taken(table: np.ndarray) -> np.ndarray:
        return np.tile(table.ravel()[pair], models)

    def total(flows: np.ndarray) -> np.ndarray:
        return (flows * earning).reshape(models, -1) @ earned

    totals = np.zeros(models)
    for weight, table in tables:
        if problem.horizon:
            distribution = initial.ravel()
            flows = np.zeros(len(source))
            for step, rule in enumerate(table):
                leaving = distribution[source] * taken(rule)
                flows += float(problem.discount) ** step * leaving
                distribution = np.bincount(target, leaving * moving, len(distribution))
            totals += weight * total(flows)
            continue
        shares = taken(table)
        visits, for_ever = _visits(problem, source, target, shares * moving, initial.ravel())
        totals += weight * total(visits[source] * shares)
        # An episode that may never end has an unbounded total, unless its recurrent signal is 0.
        endless = total(for_ever[source] * shares)
        totals[endless != 0] = np.copysign(np.inf, endless[endless != 0])
    return totals


def _visits(
    problem: Problem,
    source: np.ndarray,
    target: np.ndarray,
    chances: np.ndarray,
    initial: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """By state: the criterion's occupancy, and for episodes the limiting distribution."""
    size = len(initial)
    models = initial.sum()  # as each model's start sums to 1
    ends = np.flatnonzero(np.bincount(source, chances, size) == 0)
    where = np.append(source, ends), np.append(target, ends)
    chain = scipy.sparse.csr_array((np.append(chances, np.ones(len(ends))), where), (size, size))
    chain.eliminate_zeros()
    # The chain as an MDP with one action, no reward and no mask.
    model = chain, np.zeros((size, 1, 1)), initial / models, None
    table = np.ones((size, 1))
    if problem.criterion == "discounted":
        return models * DiscountedModel(*model, float(problem.discount)).visits_of(table), np.zeros(
            size
        )
    followed = LongRunModel(*model).follow(table)
    if problem.long_run:
        return models * followed.staying, np.zeros(size)
    return models * followed.passing, followed.staying
