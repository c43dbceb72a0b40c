"""The plain kernels: what the tuned ones must agree with, written to be read."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import scipy.sparse
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from rescrl_jax.linalg.transitions import Transitions, as_table

_DIRECT_STATES = 2048  # up to this many, I − γPπ is written out and factorised
_MOST_BACKUPS = 10**6


@dataclass(frozen=True)
class Reference:
    """Any `Transitions`, read as a plain list of entries."""

    source: Transitions

    kind = "reference"
    tile = 1
    iterates = False

    @property
    def workspace(self) -> int:
        states = self.source.shape[0]
        return 4 * self.source.workspace + 3 * states**2 * (states <= _DIRECT_STATES)

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape

    def entries(self) -> tuple[Array, Array, Array]:
        return self.source.entries()

    def expect(self, values: Array, differentiable: bool = False) -> Array:
        pair, successor, chance = self.entries()
        states, actions = self.shape
        sums = jax.ops.segment_sum(chance[:, None] * values[successor], pair, states * actions)
        return sums.reshape(states, actions, -1)

    def solve(
        self, policy: Array, discount: Array, rhs: Array, guess: Array | None, transpose: bool
    ) -> Array:
        pair, successor, chance = self.entries()
        states, actions = self.shape
        state = pair // actions
        weight = discount * as_table(policy, actions).ravel()[pair] * chance
        if states > _DIRECT_STATES:
            row, column = (successor, state) if transpose else (state, successor)
            return _iterate(row, column, weight, rhs)
        matrix = jnp.eye(states, dtype=rhs.dtype).at[state, successor].add(-weight)
        solve = functools.partial(solve_directly, transpose=transpose)
        return lax.platform_dependent(matrix, rhs, cpu=one_at_a_time(solve), default=solve)

    def sample(self, state: Array, action: Array, uniform: Array) -> Array:
        return self.source.sample(state, action, uniform)

    def to_scipy(self) -> scipy.sparse.csr_array:
        return self.source.to_scipy()


def one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that calls LAPACK, so that `vmap` takes the runs in turn.

    A batched LAPACK call runs on a thread of XLA's pool, and waits for others of that pool. When
    every core makes such a call, no thread is left to do the work, and they wait for ever.
    """
    return sequential_vmap(function)


def solve_directly(matrix: Array, rhs: Array, transpose: bool) -> Array:
    """Factorise the transpose of I − γPπ, in which the diagonal is always the largest pivot.

    Swapping rows would mix each state's rounding error with that of states that it never reaches.
    """
    from jax.scipy.linalg import lu_factor, lu_solve  # slow to import

    return lu_solve(lu_factor(matrix.T), rhs, trans=int(not transpose))


def _iterate(row: Array, column: Array, weight: Array, rhs: Array) -> Array:
    """Sum rhs + γPπ·rhs + (γPπ)²·rhs + … until a term changes nothing, or give NaN if too slow."""

    def backup(series: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        total, term, count = series
        term = jax.ops.segment_sum(weight[:, None] * term[column], row, len(rhs))
        return total + term, term, count + 1

    def changing(series: tuple[Array, Array, Array]) -> Array:
        total, term, count = series
        return jnp.any((total + term != total) & jnp.isfinite(total)) & (count < _MOST_BACKUPS)

    total, _, count = lax.while_loop(changing, backup, (rhs, rhs, jnp.int32(0)))
    return jnp.where(count < _MOST_BACKUPS, total, jnp.nan)


def project(points: Array, mask: Array | None) -> Array:
    """The nearest probability vector to each row, by sorting."""
    if mask is not None:
        points = jnp.where(mask, points, -jnp.inf)
    points = points - jnp.max(points, axis=-1, keepdims=True)
    sums = jnp.cumsum(jnp.sort(points, axis=-1, descending=True), axis=-1)
    sizes = lax.broadcasted_iota(points.dtype, points.shape, points.ndim - 1) + 1
    return jnp.maximum(points - jnp.max((sums - 1) / sizes, axis=-1, keepdims=True), 0)
