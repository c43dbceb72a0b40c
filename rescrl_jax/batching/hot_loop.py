"""The hot loop: one run's step, repeated for a whole batch, in the way that suits the platform."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.hints import as_one_function
from rescrl_jax.batching.lane_map import map_lanes
from rescrl_jax.batching.lanes import count_lanes, lanewise, widen
from rescrl_jax.batching.switch import instead_of
from rescrl_jax.batching.widths import Footprint

# A GPU waits for the CPU at each iteration of a loop whose length is not known at compile time.
# So each iteration of that loop takes this many steps, in an inner loop of fixed length.
GPU_BLOCK = 25

Step = Callable[[PyTree, PyTree], PyTree]  # from the constants and the carry to the next carry


def _plain_loop(
    step: Step, constants: PyTree, carry: PyTree, count: Array, footprint: Footprint
) -> PyTree:
    return lax.fori_loop(0, count, lambda _, carry: step(constants, carry), carry)


@instead_of(_plain_loop)
def repeat(
    step: Step, constants: PyTree, carry: PyTree, count: Array, footprint: Footprint
) -> PyTree:
    """Apply `carry = step(constants, carry)` `count` times. All runs must share `count`.

    A CPU takes one tile of runs at a time through all their steps, so that they stay in its cache.
    `step` must be a module-level function: its compiled loop is cached.
    """
    return _repeater(step, footprint.tile)(constants, carry, count)


@functools.cache
def _repeater(step: Step, tile: int) -> Callable[..., PyTree]:
    """The loop as a function of one run, which takes the whole batch at once under `vmap`."""
    step_lanes = jax.jit(functools.partial(map_lanes, jax.jit(step)))

    def kernel(constants: PyTree, carry: PyTree, count: Array) -> PyTree:
        lanes = count_lanes((constants, carry))
        return lax.platform_dependent(
            constants,
            jax.tree.map(lambda leaf: widen(leaf, lanes), carry),
            count[0],
            cpu=functools.partial(_in_tiles, step_lanes, tile),
            default=functools.partial(_in_blocks, step_lanes),
        )

    return lanewise(kernel)


def _in_tiles(step: Step, tile: int, constants: PyTree, carry: PyTree, count: Array) -> PyTree:
    def loop(constants: PyTree, carry: PyTree, count: Array) -> PyTree:
        return lax.fori_loop(0, count, lambda _, carry: step(constants, carry), carry)

    lanes = count_lanes(carry)
    if lanes <= tile:
        return as_one_function(loop, constants, carry, count)
    tiles = -(-lanes // tile)

    def run_tile(number: Array) -> PyTree:
        # The last tile is filled up with copies of the last run, which `join` drops.
        runs = jnp.minimum(number * tile + jnp.arange(tile), lanes - 1)
        tile_constants, tile_carry = jax.tree.map(
            lambda leaf: leaf[..., runs] if leaf.shape[-1] > 1 else leaf, (constants, carry)
        )
        return as_one_function(loop, tile_constants, tile_carry, count)

    def join(leaf: Array) -> Array:
        return jnp.moveaxis(leaf, 0, -2).reshape(*leaf.shape[1:-1], tiles * tile)[..., :lanes]

    return jax.tree.map(join, lax.map(run_tile, jnp.arange(tiles)))


def _in_blocks(step: Step, constants: PyTree, carry: PyTree, count: Array) -> PyTree:
    def one_step(_: Array, carry: PyTree) -> PyTree:
        return step(constants, carry)

    def block(_: Array, carry: PyTree) -> PyTree:
        return lax.fori_loop(0, GPU_BLOCK, one_step, carry)

    carry = lax.fori_loop(0, count // GPU_BLOCK, block, carry)
    return lax.fori_loop(0, count % GPU_BLOCK, one_step, carry)
