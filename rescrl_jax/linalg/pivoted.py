"""General linear systems, which need pivoting, for a batch at a time."""

import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.batching.lanes import count_lanes, lanewise, total, widen
from rescrl_jax.batching.switch import instead_of
from rescrl_jax.linalg.reference import one_at_a_time

# Past this many rows, LAPACK on one run at a time beats elimination across the lanes.
_MOST_ROWS = 16
_with_lapack = one_at_a_time(jnp.linalg.solve)


@instead_of(_with_lapack)
def solve_pivoted(matrix: Array, rhs: Array) -> Array:
    """The x with matrix·x = rhs. It is not finite if the matrix is singular."""
    return (_eliminate if len(rhs) <= _MOST_ROWS else _with_lapack)(matrix, rhs)


@lanewise
def _eliminate(matrix: Array, rhs: Array) -> Array:
    """Gauss–Jordan with partial pivoting. Masks pick the rows, as each lane picks its own."""
    size, lanes = len(rhs), count_lanes((matrix, rhs))
    rows = jnp.arange(size)[:, None]

    def clear_column(i: Array, system: Array) -> Array:
        column = lax.dynamic_index_in_dim(system, i, 1, keepdims=False)
        chosen = rows == jnp.argmax(jnp.where(rows >= i, jnp.abs(column), -1), axis=0)[None]
        pivot = total(jnp.where(chosen[:, None], system, 0))[None]
        system = jnp.where(chosen[:, None], lax.dynamic_index_in_dim(system, i, 0), system)
        pivot = pivot / lax.dynamic_index_in_dim(pivot, i, 1)
        cleared = system - lax.dynamic_index_in_dim(system, i, 1) * pivot
        return jnp.where((rows == i)[:, None], pivot, cleared)

    system = jnp.concatenate([widen(matrix, lanes), widen(rhs, lanes)[:, None]], axis=1)
    return lax.fori_loop(0, size, clear_column, system)[:, size]
