"""A loop that inspects a state and then moves it, for each run of a batch until all have ended.

    inspect(given, state) -> (state, findings, going)
    move(given, state, findings, going) -> state

`move` must leave a state as it is unless it is `going`, and inspecting it again must change
nothing. Each is compiled once, and the last inspection is not followed by a move.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.batching.hints import as_one_function
from rescrl_jax.batching.lane_map import map_lanes
from rescrl_jax.batching.lanes import any_run, count_lanes, lanewise, widen
from rescrl_jax.batching.switch import instead_of
from rescrl_jax.linalg.reference import one_at_a_time

Part = Callable[..., Any]


def settle(inspect: Part, move: Part, given: Any, state: Any) -> Any:
    def turn(carry: tuple[Any, Array]) -> tuple[Any, Array]:
        now, findings, going = inspect(given, carry[0])
        more = any_run(jnp.any(going))
        return lax.cond(more, lambda: move(given, now, findings, going), lambda: now), more

    return lax.while_loop(lambda carry: carry[1], turn, (state, jnp.bool_(True)))[0]


def settle_in_turn(inspect: Part, move: Part, given: Any, state: Any) -> Any:
    """`settle` for large arrays. No run repeats its last move while it waits for the slowest."""
    return one_at_a_time(functools.partial(settle, inspect, move))(given, state)


@instead_of(settle)
def settle_in_lanes(inspect: Part, move: Part, given: Any, state: Any) -> Any:
    """`settle` for small arrays, where starting each operation costs more than its arithmetic.

    The two functions must be at module level, and use no traced value that is not in `given`.
    """
    return _in_lanes(inspect, move)(given, state)


@functools.cache
def _in_lanes(inspect: Part, move: Part) -> Part:
    parts = [jax.jit(functools.partial(map_lanes, jax.jit(part))) for part in (inspect, move)]

    def loop(given: Any, state: Any) -> Any:
        return settle(parts[0], parts[1], given, state)

    def kernel(given: Any, state: Any) -> Any:
        lanes = count_lanes((given, state))
        state = jax.tree.map(lambda leaf: widen(leaf, lanes), state)
        on_cpu = functools.partial(as_one_function, loop)
        return lax.platform_dependent(given, state, cpu=on_cpu, default=loop)

    return lanewise(kernel)
