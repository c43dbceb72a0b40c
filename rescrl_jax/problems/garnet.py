"""Garnet problems: random sparse MDPs with a fixed number of successors."""

import numpy as np
import scipy.sparse

from rescrl_jax.io.cmdp import CMDP
from rescrl_jax.model import checks
from rescrl_jax.model.constraints import at_least
from rescrl_jax.model.memory import require_problem_fits


def garnet(
    states: int,
    actions: int = 4,
    successors: int = 5,
    constraints: int = 2,
    *,
    seed: int = 0,
    discount: float = 0.9,
    rate: float = 0.75,
) -> CMDP:
    """Each state–action pair has `successors` distinct random next states and random probabilities.

    The reward and the utilities `u1`, `u2`, … are uniform on (0, 1). Each utility should average
    at least `rate` per step. With 4 actions and the default, any one can be met, but not two.
    """
    states, actions = checks.whole(states, "states", 1), checks.whole(actions, "actions", 1)
    successors = checks.whole(successors, "successors", 1, states)
    constraints = checks.whole(constraints, "constraints")
    pairs = states * actions
    require_problem_fits(states, actions, pairs * successors, constraints)
    random = np.random.default_rng(checks.whole(seed, "seed", most=2**32 - 1))
    index = np.int32 if pairs * successors < 2**31 else np.int64
    # Floyd's algorithm draws a subset uniformly, here for every pair at once.
    targets = np.empty((pairs, successors), index)
    for slot, last in enumerate(range(states - successors, states)):
        drawn = random.integers(0, last + 1, pairs)
        targets[:, slot] = np.where((targets[:, :slot] == drawn[:, None]).any(axis=1), last, drawn)
    weights = random.exponential(size=(pairs, successors))
    weights /= weights.sum(axis=1, keepdims=True)
    starts = np.arange(pairs + 1, dtype=index) * successors
    transitions = scipy.sparse.csr_array(
        (weights.ravel(), targets.ravel(), starts), (pairs, states)
    )
    reward, *utilities = random.uniform(size=(1 + constraints, states, actions))
    named = {f"u{i}": at_least(u, rate, per_step=True) for i, u in enumerate(utilities, start=1)}
    return CMDP.from_arrays(transitions, reward, discount, named)
