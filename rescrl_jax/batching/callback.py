"""Calling NumPy code from a traced program."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from rescrl_jax.aliases import AnyArray, PyTree


def call_host(
    function: Callable[..., PyTree], shapes: PyTree, *inputs: PyTree, is_described: bool = False
) -> PyTree:
    """`function(*inputs)` on NumPy arrays. Each run of a `vmap` is taken in turn.

    The callback may run on a thread for which `jax.enable_x64` is off, where JAX would round its
    arguments. So eight-byte numbers travel as pairs of four-byte ones.

    `is_described` says that the function's effect is part of the problem's identity, so that a
    trace which calls it hides nothing.
    """
    inputs = jax.tree.map(jnp.asarray, inputs)
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(inputs)]

    def on_host(leaves: list[AnyArray]) -> PyTree:
        arrays = map(_joined, leaves, dtypes)
        return jax.tree.map(_split, function(*jax.tree.unflatten(structure, arrays)), shapes)

    def packed(shape: jax.ShapeDtypeStruct | Array) -> jax.ShapeDtypeStruct | Array:
        is_64_bit = np.dtype(shape.dtype).itemsize == 8
        return jax.ShapeDtypeStruct((*shape.shape, 2), np.uint32) if is_64_bit else shape

    on_host.is_described = is_described  # type: ignore[attr-defined]
    leaves, structure = jax.tree.flatten(inputs)
    leaves = [lax.bitcast_convert_type(leaf, packed(leaf).dtype) for leaf in leaves]
    results = jax.pure_callback(
        on_host, jax.tree.map(packed, shapes), leaves, vmap_method="sequential"
    )
    return jax.tree.map(
        lambda words, shape: lax.bitcast_convert_type(words, shape.dtype), results, shapes
    )


def _joined(leaf: AnyArray, dtype: np.dtype) -> np.ndarray:
    array = np.array(leaf)
    return array.view(dtype)[..., 0] if dtype.itemsize == 8 else array


def _split(leaf: ArrayLike, shape: jax.ShapeDtypeStruct) -> np.ndarray:
    with np.errstate(over="ignore"):
        array = np.array(leaf, shape.dtype, order="C")
    return array[..., None].view(np.uint32) if array.itemsize == 8 else array
