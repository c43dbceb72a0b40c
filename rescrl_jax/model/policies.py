"""Small operations on policies and on the weights of a mix."""

import jax.numpy as jnp
from jax import Array

from rescrl_jax.aliases import Scalar
from rescrl_jax.linalg.transitions import as_table


def with_reward(multiplier: Array, weight: Scalar = 1) -> Array:
    """The weights of the columns in weight·r + λ·u."""
    return jnp.concatenate([jnp.full(1, weight, multiplier.dtype), multiplier])


def entries_of(table: Array, actions: Array) -> Array:
    """Each state's entry of a (state, action) table."""
    return jnp.take_along_axis(table, actions[:, None], axis=1)[:, 0]


def policy_of(visits: Array, elsewhere: Array) -> Array:
    """The policy with this occupancy measure. It takes the actions `elsewhere` where that is 0."""
    total = jnp.sum(visits, axis=1, keepdims=True)
    divisor = jnp.where(total == 0, 1, total)
    return jnp.where(total == 0, as_table(elsewhere, visits.shape[1]), visits / divisor)
