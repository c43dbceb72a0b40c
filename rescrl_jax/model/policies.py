"""Small operations on policies and on the weights that combine signals."""

from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.aliases import AnyArray, Scalar
from rescrl_jax.batching.lanes import like_lanes


def with_reward(multiplier: Array, weight: Scalar = 1, xp: ModuleType = jnp) -> Array:
    """The weights of the columns in weight·r + λ·u."""
    first = xp.full((1, *multiplier.shape[1:]), weight, multiplier.dtype)
    return xp.concatenate([first, multiplier])


def entries_of(table: Array, actions: Array, xp: ModuleType = jnp) -> Array:
    """Each state's entry of a (state, action) array."""
    return xp.take_along_axis(table, actions[:, None], axis=1)[:, 0]


def policy_of(visits: Array, elsewhere: Array, xp: ModuleType = jnp) -> Array:
    """The policy with this occupancy measure. It takes the actions `elsewhere` where that is 0."""
    total = visits.sum(axis=1, keepdims=True)
    divisor = xp.where(total == 0, 1, total)
    return xp.where(
        total == 0, one_hot(elsewhere, visits.shape[1]).astype(visits.dtype), visits / divisor
    )


def one_hot(actions: AnyArray, count: int) -> Any:
    """By (state, action), whether it is the state's action."""
    numbers = like_lanes(np.arange(count, dtype=actions.dtype), actions)
    return actions[:, None] == numbers[None]
