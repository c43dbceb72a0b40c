"""Sparse transitions, in time and memory that follow the number of transitions."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from rescrl_jax.kernels.iterative import iterate
from rescrl_jax.kernels.lanes import UNROLL_LIMIT, lanewise, product, rows_at, take
from rescrl_jax.kernels.transitions import as_table, quantile


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sparse:
    """Each pair's first successors lie in a table, and those of longer rows in a flat tail."""

    successors: Array  # (state, action, slot)
    weights: Array  # (state, action, slot), 0 in unused slots
    tail_pairs: Array  # (entry,) state·A + action, ascending
    tail_successors: Array  # (entry,)
    tail_weights: Array  # (entry,)

    kind = "sparse"
    iterates = True
    # Runs need different numbers of sweeps, so a batch would wait for its slowest.
    tile = 1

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
        owners = np.repeat(long_rows, extra)
        within = np.arange(len(owners)) - np.repeat(np.cumsum(extra) - extra, extra)
        entries = matrix.indptr[owners] + slots + within
        padding = (0, tail - len(owners))
        arrays: list = [
            successors.reshape(states, -1, slots),
            weights.reshape(states, -1, slots),
            np.pad(owners, padding, constant_values=pairs - 1).astype(np.int32),
            np.pad(matrix.indices[entries], padding).astype(np.int32),
            np.pad(matrix.data[entries], padding),
        ]
        return cls(*arrays)

    def to_scipy(self) -> scipy.sparse.csr_array:
        states, actions, slots = self.weights.shape
        rows = np.repeat(np.arange(states * actions, dtype=np.int32), slots)
        columns = np.append(np.asarray(self.successors), np.asarray(self.tail_successors))
        weights = np.append(np.asarray(self.weights), np.asarray(self.tail_weights))
        where = (np.append(rows, np.asarray(self.tail_pairs)), columns)
        matrix = scipy.sparse.csr_array((weights, where), shape=(states * actions, states))
        matrix.eliminate_zeros()
        return matrix

    def expect(self, values: Array, differentiable: bool = False) -> Array:
        if differentiable:
            successors, weights = (jnp.moveaxis(x, 2, 0) for x in (self.successors, self.weights))
            expected = _weighted_sum(successors, weights, values)
        else:
            expected = _expect(self.successors, self.weights, values)
        if self.tail_weights.size:
            state, action = jnp.divmod(self.tail_pairs, self.weights.shape[1])
            extra = self.tail_weights[:, None] * values[self.tail_successors]
            expected = expected.at[state, action].add(extra)
        return expected

    def solve(
        self, policy: Array, discount: Array, rhs: Array, guess: Array | None, transpose: bool
    ) -> Array:
        return iterate(self._chain(policy, transpose), discount, rhs, guess, transpose)

    def _chain(self, policy: Array, transpose: bool) -> Callable[[Array], Array]:
        """Multiplication by Pπ. A deterministic policy reads only its own actions' rows."""
        states, actions, _ = self.weights.shape
        if policy.ndim == 1:
            chosen = jnp.arange(states), policy
            successors, weights = self.successors[chosen], self.weights[chosen]
        else:
            successors, weights = self.successors, policy[..., None] * self.weights
        # With the slot first, each term of the sum reads its indices and weights in sequence.
        successors, weights = (table.reshape(states, -1).T for table in (successors, weights))
        source, action = jnp.divmod(self.tail_pairs, actions)
        tail = (as_table(policy, actions)[source, action] * self.tail_weights)[:, None]

        def forward(values: Array) -> Array:
            expected = _weighted_sum(successors, weights, values)
            return expected.at[source].add(tail * values[self.tail_successors])

        def backward(mass: Array) -> Array:
            moved = jnp.zeros_like(mass).at[successors].add(weights[..., None] * mass[None])
            return moved.at[self.tail_successors].add(tail * mass[source])

        return backward if transpose else forward

    def sample(self, state: Array, action: Array, uniform: Array) -> Array:
        weights = self.weights[state, action]
        if not self.tail_weights.size:
            return self.successors[state, action, quantile(weights, uniform)]
        pair, head = state * self.weights.shape[1] + action, jnp.sum(weights)
        first, end = jnp.searchsorted(self.tail_pairs, jnp.stack([pair, pair + 1]))
        sums = jnp.cumsum(self.tail_weights)
        level = sums[first] - self.tail_weights[first] + uniform - head
        entry = jnp.clip(jnp.searchsorted(sums, level, side="right"), first, end - 1)
        slot = quantile(weights, jnp.minimum(uniform / head, 1))
        in_tail = (uniform >= head) & (end > first)
        return jnp.where(in_tail, self.tail_successors[entry], self.successors[state, action, slot])


@lanewise
def _expect(successors: Array, weights: Array, values: Array) -> Array:
    slots = weights.shape[2]
    if slots > UNROLL_LIMIT:
        return product("saj,sajk->sak", weights, take(values, successors))
    terms = (weights[:, :, j, None] * take(values, successors[:, :, j]) for j in range(slots))
    return sum(terms, start=next(terms))


def _weighted_sum(successors: Array, weights: Array, values: Array) -> Array:
    """Σ weights[j]·values[successors[j]]. Unlike `_expect`, JAX can transpose it."""

    def terms(slots: int | slice) -> Array:
        return weights[slots][..., None] * rows_at(values, successors[slots])

    if len(weights) > UNROLL_LIMIT:
        return jnp.sum(terms(slice(None)), axis=0)
    return sum(map(terms, range(1, len(weights))), start=terms(0))
