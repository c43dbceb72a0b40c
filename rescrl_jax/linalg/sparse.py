"""Sparse transitions, in time and memory that follow the number of transitions."""

import dataclasses
import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from rescrl_jax.batching.lanes import (
    UNROLL_LIMIT,
    add_at,
    count_lanes,
    lanewise,
    take,
    total,
    vmap_lanes,
    widen,
)
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.linalg.iterative import BellmanSystem
from rescrl_jax.linalg.reference import one_at_a_time, solve_directly
from rescrl_jax.linalg.transitions import quantile

_DIRECT_STATES = 2048  # up to this many, a dense solve takes over where iteration is slow


@pytree
@dataclass(frozen=True)
class Sparse:
    """A table with the same number of slots for each (state, action), and a list for the rest.

    The table is quick to read. The list, or *tail*, holds the successors that do not fit in it, so
    that one pair with many successors does not widen the table for all.
    """

    successors: Array  # (state, action, slot)
    weights: Array  # (state, action, slot), 0 in unused slots
    tail_pairs: Array  # (entry,) state·A + action, ascending
    tail_successors: Array  # (entry,)
    tail_weights: Array  # (entry,)

    kind = "sparse"
    iterates = True

    @property
    def tile(self) -> int:
        return 16 if self.workspace <= 2**16 else 1

    @property
    def workspace(self) -> int:
        return self.weights.size + 2 * self.tail_weights.size + 30 * len(self.weights)

    @classmethod
    def from_scipy(cls, matrix: scipy.sparse.csr_array, slots: int, tail: int) -> "Sparse":
        pairs, states = matrix.shape
        lengths = np.diff(matrix.indptr)
        successors, weights = np.zeros((pairs, slots), np.int32), np.zeros((pairs, slots))
        for slot in range(slots):
            rows = np.flatnonzero(lengths > slot)
            entries = matrix.indptr[rows] + slot
            successors[rows, slot] = matrix.indices[entries]
            weights[rows, slot] = matrix.data[entries]
        long_rows = np.flatnonzero(lengths > slots)
        extra = lengths[long_rows] - slots
        tail_rows = np.repeat(long_rows, extra)
        within = np.arange(len(tail_rows)) - np.repeat(np.cumsum(extra) - extra, extra)
        entries = matrix.indptr[tail_rows] + slots + within
        padding = (0, tail - len(tail_rows))
        arrays: list = [
            successors.reshape(states, -1, slots),
            weights.reshape(states, -1, slots),
            np.pad(tail_rows, padding, constant_values=pairs - 1).astype(np.int32),
            np.pad(matrix.indices[entries], padding).astype(np.int32),
            np.pad(matrix.data[entries], padding),
        ]
        return cls(*arrays)

    def to_scipy(self) -> scipy.sparse.csr_array:
        states, actions, slots = self.weights.shape
        shape = states * actions, states
        index_type = np.int32 if self.weights.size < 2**31 else int
        starts = np.arange(0, self.weights.size + 1, slots, dtype=index_type)
        head = np.array(self.weights).ravel(), np.array(self.successors).ravel(), starts
        matrix = scipy.sparse.csr_array(head, shape=shape)
        matrix.eliminate_zeros()
        if self.tail_weights.size:
            where = np.asarray(self.tail_pairs), np.asarray(self.tail_successors)
            matrix += scipy.sparse.csr_array((np.asarray(self.tail_weights), where), shape=shape)
        return matrix

    @property
    def shape(self) -> tuple[int, int]:
        return self.weights.shape[-3], self.weights.shape[-2]

    def entries(self) -> tuple[Array, Array, Array]:
        pairs = jnp.arange(self.weights.size, dtype=jnp.int32) // self.weights.shape[-1]
        return (
            jnp.append(pairs, self.tail_pairs),
            jnp.append(self.successors, self.tail_successors),
            jnp.append(self.weights, self.tail_weights),
        )

    def with_chances(self, chances: Array) -> "Sparse":
        head, tail = jnp.split(chances, [self.weights.size])
        return dataclasses.replace(
            self, weights=head.reshape(self.weights.shape), tail_weights=tail
        )

    def expect(self, values: Array, differentiable: bool = False) -> Array:
        if not differentiable:
            return _expect_run(self, values)
        return _expect(*jax.tree.map(lambda leaf: leaf[..., None], (self, values)))[..., 0]

    def solve(
        self, policy: Array, discount: Array, rhs: Array, guess: Array | None, transpose: bool
    ) -> Array:
        return _SOLVERS[transpose](self, policy, discount, rhs, guess)

    def sample(self, state: Array, action: Array, uniform: Array) -> Array:
        weights = self.weights[state, action]
        if not self.tail_weights.size:
            return self.successors[state, action, quantile(weights, uniform)]
        pair = state * self.weights.shape[1] + action
        head_mass = jnp.sum(weights)
        first, end = jnp.searchsorted(self.tail_pairs, jnp.stack([pair, pair + 1]))
        sums = jnp.cumsum(self.tail_weights)
        level = sums[first] - self.tail_weights[first] + uniform - head_mass
        entry = jnp.clip(jnp.searchsorted(sums, level, side="right"), first, end - 1)
        slot = quantile(weights, jnp.minimum(uniform / head_mass, 1))
        in_tail = (uniform >= head_mass) & (end > first)
        return jnp.where(in_tail, self.tail_successors[entry], self.successors[state, action, slot])


def _weighted_sum(successors: Array, weights: Array, values: Array) -> Array:
    """Σ weights[j]·values[successors[j]], over the first axis."""

    def terms(slots: int | slice) -> Array:
        return weights[slots][..., None, :] * take(values, successors[slots])

    if len(weights) > UNROLL_LIMIT:
        return total(terms(slice(None)))
    return sum(map(terms, range(1, len(weights))), start=terms(0))


def _expect(rows: Sparse, values: Array) -> Array:
    successors, weights = (jnp.moveaxis(table, 2, 0) for table in (rows.successors, rows.weights))
    expected = _weighted_sum(successors, weights, values)
    if not rows.tail_weights.size:
        return expected
    extra = rows.tail_weights[:, None] * take(values, rows.tail_successors)
    by_pair = expected.reshape(-1, *expected.shape[2:])
    return add_at(by_pair, rows.tail_pairs, extra).reshape(expected.shape)


def _solve(
    transpose: bool, rows: Sparse, policy: Array, discount: Array, rhs: Array, guess: Array | None
) -> Array:
    lanes = count_lanes((rows, policy, discount, rhs, guess))
    states, actions = rows.weights.shape[:2]
    chances = policy if policy.ndim == 3 else jax.nn.one_hot(policy, actions, dtype=float, axis=1)
    # A deterministic policy needs only its own actions' rows, but each lane then reads different
    # ones. With many lanes it is faster for all to read every row, as whole vectors.
    if policy.ndim == 2 and policy.shape[-1] < 2 * actions:
        chosen = jnp.arange(states, dtype=policy.dtype)[:, None] * actions + policy
        successors, weights = (
            take(table.reshape(states * actions, *table.shape[2:]), chosen)
            for table in (rows.successors, rows.weights)
        )
    else:
        successors, weights = rows.successors, chances[:, :, None] * rows.weights
    # With the slot first, each term of the sum reads its indices and weights in sequence.
    successors, weights = (
        table.reshape(states, -1, table.shape[-1]).swapaxes(0, 1) for table in (successors, weights)
    )
    ends = rows.tail_pairs // actions, rows.tail_successors
    reached, read = ends[::-1] if transpose else ends
    tail = take(chances.reshape(states * actions, -1), rows.tail_pairs) * rows.tail_weights

    def chain(point: Array) -> Array:
        if transpose:
            moved = add_at(jnp.zeros_like(point), successors, weights[:, :, None] * point[None])
        else:
            moved = _weighted_sum(successors, weights, point)
        return add_at(moved, reached, tail[:, None] * take(point, read)) if tail.size else moved

    def one_directly(discount: Array, rhs: Array, *tables: Array) -> Array:
        successors, weights, source, target, tail = tables
        chain = jnp.zeros((states, states), rhs.dtype).at[source, target].add(tail)
        chain = chain.at[jnp.arange(states)[None], successors].add(weights)
        return solve_directly(jnp.eye(states, dtype=rhs.dtype) - discount * chain, rhs, transpose)

    def directly() -> Array:
        tables = successors, weights, *ends, tail
        return vmap_lanes(one_at_a_time(one_directly), lanes, discount, rhs, *tables)

    system = BellmanSystem(chain, discount, widen(rhs, lanes), transpose)
    return system.solve(guess, directly if states <= _DIRECT_STATES else None)


_expect_run = lanewise(_expect)
_SOLVERS = {
    transpose: lanewise(functools.partial(_solve, transpose)) for transpose in (False, True)
}
