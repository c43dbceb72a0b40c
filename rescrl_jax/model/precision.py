"""JAX's current precision."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def epsilon() -> float:
    return float(jnp.finfo(jnp.result_type(float)).eps)


def on_device(tree: Any) -> Any:
    """The pytree as JAX arrays, with floats in JAX's current precision."""

    def convert(leaf: Any) -> Array:
        is_float = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.asarray(leaf, float if is_float else None)

    return jax.tree.map(convert, tree)
