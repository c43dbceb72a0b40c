"""A policy's total in many models that differ only in the chances of the same steps."""

import numpy as np
import scipy.sparse

from rescrl_jax.host.criteria.discounted import DiscountedModel
from rescrl_jax.host.criteria.long_run import LongRunModel
from rescrl_jax.model.problem import Problem

Tables = list[tuple[float, np.ndarray]]  # a mixture of policies, each with its weight


def totals_in_models(
    problem: Problem,
    tables: Tables,
    pair: np.ndarray,
    successor: np.ndarray,
    earned: np.ndarray,
    weights: np.ndarray,
    initial: np.ndarray,
) -> np.ndarray:
    """(model,) under the criterion of `problem`. A state with no steps is an end.

    `pair`, `successor` and `earned` are by step, `weights` by (model, step) and `initial` by
    (model, state). The models are set side by side as one chain, so one solve serves them all.
    """
    models, states = initial.shape
    actions = problem.num_actions
    offsets = np.arange(models)[:, None] * states
    source = (offsets + pair // actions).ravel()
    target = (offsets + successor).ravel()
    group = (offsets * actions + pair).ravel()
    chance = weights.ravel() / np.bincount(group, weights.ravel())[group]

    def step_chances(table: np.ndarray) -> np.ndarray:
        return chance * np.tile(table.ravel()[pair], models)

    totals = np.zeros(models)
    for weight, table in tables:
        if problem.horizon:
            distribution = initial.ravel()
            flows = np.zeros(len(chance))
            for step, rule in enumerate(table):
                moving = distribution[source] * step_chances(rule)
                flows += float(problem.discount) ** step * moving
                distribution = np.bincount(target, moving, len(distribution))
            totals += weight * (flows.reshape(models, -1) @ earned)
            continue
        chances = step_chances(table)
        visits, for_ever = _visits(problem, source, target, chances, initial.ravel())
        totals += weight * ((visits[source] * chances).reshape(models, -1) @ earned)
        # An episode that may never end has no bound, unless it then earns nothing.
        endless = (for_ever[source] * chances).reshape(models, -1) @ earned
        totals[endless != 0] = np.copysign(np.inf, endless[endless != 0])
    return totals


def _visits(
    problem: Problem,
    source: np.ndarray,
    target: np.ndarray,
    chances: np.ndarray,
    initial: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """By state: as the criterion counts them, and the share of all time that an episode stays."""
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
