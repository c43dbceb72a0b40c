"""Compiling `kernel.h` with NVIDIA Warp, and calling it from JAX on a GPU or a CPU."""

import functools
from typing import Any

import jax.numpy as jnp
import warp as wp
from jax import Array

from rescrl_jax.linalg.fused.variant import Variant

wp.config.log_level = max(wp.config.log_level, wp.LOG_WARNING)


@functools.cache
def kernel_of(variant: Variant) -> Any:
    reals, whole = wp.array2d(dtype=getattr(wp, variant.dtype)), wp.array2d(dtype=wp.int32)

    @wp.func_native(variant.source())
    def solve_run(
        run: int,
        weights: reals,
        across: whole,
        down: whole,
        order: whole,
        policy: reals,
        discount: reals,
        rhs: reals,
        solution: reals,
        factors: reals,
    ): ...

    @wp.kernel(enable_backward=False, module="unique")
    def solve_batch(
        weights: reals,
        across: whole,
        down: whole,
        order: whole,
        policy: reals,
        discount: reals,
        rhs: reals,
        solution: reals,
        factors: reals,
    ):
        solve_run(wp.tid(), weights, across, down, order, policy, discount, rhs, solution, factors)

    solve_batch.module.options["block_dim"] = variant.threads
    return solve_batch


@functools.cache
def _callable(variant: Variant) -> Any:
    preload = (
        wp.JaxModulePreloadMode.ALL_DEVICES
    )  # loading is not allowed while a graph is captured
    options = {"block_dim": variant.threads, "module_preload_mode": preload}
    return wp.jax_kernel(kernel_of(variant), num_outputs=2, **options)


def solve(variant: Variant, *arrays: Array) -> Array:
    """The transitions (P, or a `Band`'s fields), then the policy, the discount and the rhs."""
    *moves, policy, discount, rhs = arrays
    lanes, tables = max(array.shape[-1] for array in arrays), [jnp.zeros((1, 1), jnp.int32)] * 3
    if variant.width:
        _, order, _, upper, lower = moves
        tables = [lower, upper, order] if variant.transpose else [upper, lower, order]
    flat = (x.reshape(-1, x.shape[-1]) for x in (moves[0], *tables, policy, discount, rhs))
    shapes = {
        "solution": (variant.states * variant.columns, lanes),
        "factors": (variant.states * variant.width or 1, lanes),
    }
    solution, _ = _callable(variant)(*flat, launch_dims=lanes, output_dims=shapes)
    return solution.reshape(variant.states, variant.columns, lanes)
