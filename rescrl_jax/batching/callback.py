"""Calling NumPy code from a traced program."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def call_host(function: Callable[..., Any], shapes: Any, *inputs: Any) -> Any:
    """`function(*inputs)` on NumPy arrays. Each run of a `vmap` is taken in turn.

    The callback may run on a thread for which `jax.enable_x64` is off, where JAX would round its
    arguments. So eight-byte numbers travel as pairs of four-byte ones.
    """
    inputs = jax.tree.map(jnp.asarray, inputs)
    kinds = [leaf.dtype for leaf in jax.tree.leaves(inputs)]

    def unpacked(leaves: list[Any]) -> Any:
        arrays = map(_joined, leaves, kinds)
        return jax.tree.map(_split, function(*jax.tree.unflatten(structure, arrays)), shapes)

    def packed(shape: Any) -> jax.ShapeDtypeStruct:
        is_long = np.dtype(shape.dtype).itemsize == 8
        return jax.ShapeDtypeStruct((*shape.shape, 2), np.uint32) if is_long else shape

    leaves, structure = jax.tree.flatten(inputs)
    leaves = [lax.bitcast_convert_type(leaf, packed(leaf).dtype) for leaf in leaves]
    found = jax.pure_callback(
        unpacked, jax.tree.map(packed, shapes), leaves, vmap_method="sequential"
    )
    return jax.tree.map(lambda x, shape: lax.bitcast_convert_type(x, shape.dtype), found, shapes)


def _joined(leaf: Any, dtype: np.dtype) -> np.ndarray:
    array = np.array(leaf)
    return array.view(dtype)[..., 0] if dtype.itemsize == 8 else array


def _split(leaf: Any, shape: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        array = np.array(leaf, shape.dtype, order="C")
    return array[..., None].view(np.uint32) if array.itemsize == 8 else array
