"""A loop that inspects a state and then moves it, for each run of a batch until all have ended.

    inspect(inputs, state) -> (state, findings, running)
    move(inputs, state, findings, running) -> state

`move` must leave a state as it is unless it is `running`, and inspecting it again must change
nothing. Each is compiled once, and the last inspection is not followed by a move.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.hints import as_one_function
from rescrl_jax.batching.lane_map import map_lanes
from rescrl_jax.batching.lanes import any_run, count_lanes, lanewise, widen
from rescrl_jax.batching.switch import instead_of
from rescrl_jax.linalg.reference import one_at_a_time

Stage = Callable[..., Any]


def settle(inspect: Stage, move: Stage, inputs: PyTree, state: PyTree) -> PyTree:
    def turn(carry: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        current, findings, running = inspect(inputs, carry[0])
        more = any_run(jnp.any(running))
        after = lax.cond(more, lambda: move(inputs, current, findings, running), lambda: current)
        return after, more

    return lax.while_loop(lambda carry: carry[1], turn, (state, jnp.bool_(True)))[0]


def settle_in_turn(inspect: Stage, move: Stage, inputs: PyTree, state: PyTree) -> PyTree:
    """`settle` for large arrays. No run repeats its last move while it waits for the slowest."""
    return one_at_a_time(functools.partial(settle, inspect, move))(inputs, state)


@instead_of(settle)
def settle_in_lanes(inspect: Stage, move: Stage, inputs: PyTree, state: PyTree) -> PyTree:
    """`settle` for small arrays, where starting each operation costs more than its arithmetic.

    The two functions must be at module level, and use no traced value that is not in `inputs`.
    """
    return _in_lanes(inspect, move)(inputs, state)


@functools.cache
def _in_lanes(inspect: Stage, move: Stage) -> Stage:
    inspect_lanes = jax.jit(functools.partial(map_lanes, jax.jit(inspect)))
    move_lanes = jax.jit(functools.partial(map_lanes, jax.jit(move)))

    def loop(inputs: PyTree, state: PyTree) -> PyTree:
        return settle(inspect_lanes, move_lanes, inputs, state)

    def kernel(inputs: PyTree, state: PyTree) -> PyTree:
        lanes = count_lanes((inputs, state))
        state = jax.tree.map(lambda leaf: widen(leaf, lanes), state)
        on_cpu = functools.partial(as_one_function, loop)
        return lax.platform_dependent(inputs, state, cpu=on_cpu, default=loop)

    return lanewise(kernel)
