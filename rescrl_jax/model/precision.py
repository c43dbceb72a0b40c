"""JAX's current precision."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def epsilon() -> float:
    return float(jnp.finfo(jnp.result_type(float)).eps)


def on_device(tree: Any) -> Any:
    """The pytree as JAX arrays, with floats in JAX's current precision."""

    def convert(leaf: Any) -> Array:
        is_float = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.asarray(leaf, float if is_float else None)

    return jax.tree.map(convert, tree)


def in_float64(tree: Any) -> Any:
    """The pytree as NumPy arrays. Those that already are NumPy's float64 are not copied."""

    def convert(leaf: Any) -> np.ndarray:
        leaf = np.asarray(leaf)
        return leaf.astype(np.float64, copy=False) if leaf.dtype.kind == "f" else leaf

    return jax.tree.map(convert, tree)
