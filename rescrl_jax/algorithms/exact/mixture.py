"""A randomised policy as one draw among deterministic ones."""

import numpy as np

from rescrl_jax.host.model import Mixture
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.interface import meaning_of


def mixture_of(problem: CMDP, table: np.ndarray) -> Mixture:
    """Peel deterministic policies off the occupancy measure, each until one of its pairs is spent.

    That takes one policy for each action beyond a state's first, and one more.
    """
    model = meaning_of(problem).on_host()
    flows = model.visits_of(table)[:, None] * table
    weights: list[float] = []
    actions, policies = table.argmax(axis=1), []
    while len(mixed := np.flatnonzero((flows > 0).sum(axis=1) > 1)):
        actions = np.where(flows.any(axis=1), flows.argmax(axis=1), actions)
        visits = model.evaluate(actions).visits
        with np.errstate(divide="ignore"):
            shares = flows[mixed, actions[mixed]] / visits[mixed]
        weight = min(shares.min(), 1 - sum(weights))
        weights.append(weight)
        policies.append(actions)
        flows[mixed, actions[mixed]] = np.maximum(
            flows[mixed, actions[mixed]] - weight * visits[mixed], 0
        )
        spent = mixed[shares.argmin()]
        flows[spent, actions[spent]] = 0
    weights.append(1 - sum(weights))
    policies.append(np.where(flows.any(axis=1), flows.argmax(axis=1), actions))
    order = [i for i in np.argsort(-np.array(weights), kind="stable") if weights[i] > 0]
    return Mixture(np.array(weights)[order], np.array(policies, np.int32)[order])
