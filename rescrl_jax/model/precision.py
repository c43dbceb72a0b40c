"""JAX's current precision."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from rescrl_jax.aliases import PyTree

P = ParamSpec("P")
T = TypeVar("T")


def epsilon() -> float:
    return float(jnp.finfo(jnp.result_type(float)).eps)


def on_device(tree: PyTree) -> PyTree:
    """The pytree as JAX arrays, with floats in JAX's current precision."""

    def convert(leaf: ArrayLike) -> Array:
        is_float = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.asarray(leaf, float if is_float else None)

    return jax.tree.map(convert, tree)


def cast(tree: PyTree, dtype: np.dtype) -> PyTree:
    """The pytree as NumPy arrays, with floats of this dtype. Those that have it are not copied."""

    def convert(leaf: ArrayLike) -> np.ndarray:
        leaf = np.asarray(leaf)
        return leaf.astype(dtype, copy=False) if leaf.dtype.kind == "f" else leaf

    return jax.tree.map(convert, tree)


def in_float64(tree: PyTree) -> PyTree:
    return cast(tree, np.dtype(np.float64))


def is_transformed() -> bool:
    """Whether this is called within `jax.jit`, `jax.vmap`, `jax.grad` or the like."""
    now = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(now != get_opaque_trace_state())


def would_lose_digits() -> bool:
    """Whether JAX is set to float32 outside any transformation, where float64 could be used."""
    return jnp.result_type(float) != jnp.float64 and not is_transformed()


def computed_in_float64(function: Callable[P, T]) -> Callable[P, T]:
    """Outside a JAX transformation it computes in float64, and only its result is rounded."""

    @functools.wraps(function)
    def precise(*arguments: P.args, **options: P.kwargs) -> T:
        if not would_lose_digits():
            return function(*arguments, **options)
        with jax.enable_x64(True):
            result = jax.device_get(function(*arguments, **options))
        return rounded(result)

    return precise


def rounded(tree: T) -> T:
    """NumPy arrays as JAX arrays in the current precision. Values that overflow become infinite."""
    with np.errstate(over="ignore"):
        return jax.device_put(tree)
