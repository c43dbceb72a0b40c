"""Exchanging values between the runs of a batch that share one network.

Such a batch is a `vmap` with a named axis. What is gathered over it is no longer batched, so
whatever is computed from that is computed once. Outside such a batch a run is alone.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.aliases import PyTree

AXIS = "runs_that_share"


def sharing_runs() -> int:
    return lax.axis_size(AXIS) if _is_named() else 1


def own_index() -> Array:
    return lax.axis_index(AXIS) if _is_named() else jnp.int32(0)


def of_all_runs(tree: PyTree) -> PyTree:
    """With a leading axis over the runs."""
    if _is_named():
        return lax.all_gather(jax.tree.map(jnp.asarray, tree), AXIS)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], tree)


def in_common(tree: PyTree) -> PyTree:
    """One copy of values that are equal in every run."""
    return jax.tree.map(lambda leaf: leaf[0], of_all_runs(tree))


def _is_named() -> bool:
    try:
        lax.axis_size(AXIS)
    except NameError:
        return False
    return True
