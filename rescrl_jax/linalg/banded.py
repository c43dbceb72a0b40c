"""Sparse transitions whose states can be ordered so that every transition is to a nearby state.

I − γPπ is then a band matrix. Eliminating a state changes only the next `bandwidth` rows and
columns, so Gaussian elimination needs just a small square of pending changes, the *front*, which
slides down the diagonal. The state at position p of the order uses row and column
p mod (bandwidth + 1) of the front, its *slot*, so nothing is shifted as the front slides. The
right-hand sides are further columns of the front. The tables that say which entry of Pπ goes where
are made once, on the host.
"""

import dataclasses
import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax

from rescrl_jax.batching.hints import as_one_function, computed_once
from rescrl_jax.batching.lanes import count_lanes, lanewise, product, take, widen
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.linalg.anywhere import Structure, solve_anywhere
from rescrl_jax.linalg.neighbours import Neighbours
from rescrl_jax.linalg.sparse import Sparse
from rescrl_jax.linalg.transitions import as_table

# A GPU takes a run's states in turn, so on longer chains it iterates instead.
_GPU_STATES = 1024


@pytree
@dataclass(frozen=True)
class Band:
    weights: Array  # (state, action, neighbour); the last neighbour is an always-zero entry
    order: Array  # (position,) the state there
    position: Array  # (state,)
    # Indices into Pπ, which is stored by (state, neighbour) and flattened:
    upper: Array  # (position, slot) of the matrix's row, from the diagonal rightwards
    lower: Array  # (position, slot) of its column, from the diagonal downwards

    @classmethod
    def from_scipy(
        cls, matrix: scipy.sparse.csr_array, order: np.ndarray, width: int, neighbours: int
    ) -> "Band":
        states = matrix.shape[1]
        entries = matrix.tocoo()
        state, action = np.divmod(entries.row.astype(np.int64), matrix.shape[0] // states)
        links, link_of_entry = np.unique(state * states + entries.col, return_inverse=True)
        source, target = np.divmod(links, states)
        neighbour = np.arange(len(links)) - np.searchsorted(source, source)
        weights = np.zeros((states, matrix.shape[0] // states, neighbours + 1))
        weights[state, action, neighbour[link_of_entry]] = entries.data

        position = np.argsort(order).astype(np.int32)
        row, column = position[source], position[target]
        flat_indices = source * (neighbours + 1) + neighbour
        upper, lower = np.full((2, states, width + 1), neighbours, np.int32)
        for table, near, far in ((upper, row, column), (lower, column, row)):
            in_triangle = far >= near
            table[near[in_triangle], far[in_triangle] % (width + 1)] = flat_indices[in_triangle]
        arrays: list = [weights, order.astype(np.int32), position, upper, lower]
        return cls(*arrays)

    def entry_at(self, row: Array, column: Array) -> Array:
        """The index into Pπ, for two positions within the band."""
        size = self.upper.shape[1]
        return jnp.where(
            column >= row, self.upper[row, column % size], self.lower[column, row % size]
        )

    def neighbours(self) -> Neighbours:
        states, _, count = self.weights.shape
        width = self.upper.shape[1] - 1
        row = self.position[:, None]
        shifts = np.arange(-width, width + 1, dtype=np.int32)
        near = jnp.clip(row + shifts[None], 0, states - 1)
        entries = np.arange(states * count, dtype=np.int32).reshape(states, 1, count)[..., :-1]
        is_there = self.entry_at(row, near)[..., None] == entries
        offsets = jnp.where(is_there.any(1), jnp.argmax(is_there, 1).astype(np.int32) - width, 0)
        columns = jnp.clip(row + offsets, 0, states - 1)
        weights = self.weights[..., :-1]
        return Neighbours(weights, self.order, columns, self.order[columns], max(1, width))


@pytree
@dataclass(frozen=True)
class Banded:
    rows: Sparse
    band: Band

    kind = "banded"

    @property
    def tile(self) -> int:
        return 32 if self.workspace <= 2**16 else 1

    @property
    def workspace(self) -> int:
        return 2 * self.band.upper.size + self.band.weights.size

    @property
    def iterates(self) -> bool:
        return self.band.order.shape[-1] > _GPU_STATES

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.shape

    def entries(self) -> tuple[Array, Array, Array]:
        return self.rows.entries()

    def with_chances(self, chances: Array) -> "Banded":
        band = jax.tree.map(jnp.asarray, self.band)
        pair, successor, _ = self.entries()
        state, action = jnp.divmod(pair, self.shape[1])
        flat_indices = band.entry_at(band.position[state], band.position[successor])
        weights = (
            jnp.zeros_like(band.weights)
            .at[state, action, flat_indices % band.weights.shape[2]]
            .add(chances)
        )
        return Banded(self.rows.with_chances(chances), dataclasses.replace(band, weights=weights))

    def expect(self, values: Array, differentiable: bool = False) -> Array:
        return self.rows.expect(values, differentiable)

    def solve(
        self, policy: Array, discount: Array, rhs: Array, guess: Array | None, transpose: bool
    ) -> Array:
        table = as_table(policy, self.band.weights.shape[1])

        def direct() -> Array:
            return _SOLVERS[transpose](self.band, table, discount, rhs)

        def iterate() -> Array:
            return self.rows.solve(policy, discount, rhs, guess, transpose)

        return lax.platform_dependent(cpu=direct, default=iterate) if self.iterates else direct()

    def sample(self, state: Array, action: Array, uniform: Array) -> Array:
        return self.rows.sample(state, action, uniform)

    def to_scipy(self) -> scipy.sparse.csr_array:
        return self.rows.to_scipy()


def _eliminate(transpose: bool, band: Band, policy: Array, discount: Array, rhs: Array) -> Array:
    lanes = count_lanes((band, policy, discount, rhs))
    states, size, _ = band.upper.shape
    columns = rhs.shape[1]
    entries = -discount[None, None] * product("sa,san->sn", policy, band.weights)
    entries = entries.reshape(-1, entries.shape[-1])
    at = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    put = functools.partial(lax.dynamic_update_index_in_dim, allow_negative_indices=False)

    def others(slot: Array) -> Array:
        return (jnp.arange(size + columns, dtype=slot.dtype) != slot)[:, None]

    # Each step eliminates the previous state and clears its slot. It then builds this state's row
    # and column, scaled to a pivot of 1, for the next step. In the other order XLA would copy the
    # front at every step, instead of updating it in place.
    def forward(carry: tuple[Array, ...], inputs: tuple[Array, ...]) -> tuple[tuple, Array]:
        front, row, column = carry
        previous, slot, row_indices, column_indices, rhs_row = inputs
        kept = others(previous).astype(front.dtype)
        column *= kept[:size]
        front = front * (kept[:size, None] * kept[None]) - column[:, None] * row[None]

        row = jnp.concatenate([widen(take(entries, row_indices), lanes), rhs_row]) + at(
            front, slot, 0
        )
        row *= others(slot).astype(row.dtype) * (1 / (1 + at(row, slot, 0)[None]))
        column = take(entries, column_indices) + at(front, slot, 1)
        return (front, row, column), row

    def backward(known: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        """Back substitution. `known` holds the solution at the next positions, by slot."""
        slot, row = inputs
        value = computed_once(row[size:] - product("j,jk->k", row[:size], known))
        return put(known, value, slot, 0), value

    slots = jnp.arange(-1, states, dtype=jnp.int32) % size
    tables = (band.lower, band.upper) if transpose else (band.upper, band.lower)
    front = jnp.zeros((size, size + columns, lanes), rhs.dtype)
    inputs = slots[:-1], slots[1:], *tables, widen(take(rhs, band.order), lanes)
    _, rows = lax.scan(forward, (front, front[0], front[:, 0]), inputs)
    _, solution = lax.scan(backward, front[:, size:], (slots[1:], rows), reverse=True)
    return take(solution, band.position)


def _eliminate_arrays(transpose: bool, *arrays: Array) -> Array:
    return _eliminate(transpose, Band(*arrays[:-3]), *arrays[-3:])


def _neighbours(*arrays: Array) -> Neighbours:
    return Band(*arrays).neighbours()


def _example(random: np.random.Generator, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    """A band of the same sizes, among states in a random order."""
    states, actions, neighbours = shapes[0]
    width = shapes[-1][1] - 1
    count = min(neighbours - 1, 2 * width + 1)
    shifts = np.append([width, -width], random.permutation(np.arange(1 - width, width)))[:count]
    order = random.permutation(states)
    reached = np.clip(np.arange(states)[:, None] + shifts, 0, states - 1)
    successors = np.repeat(order[reached][np.argsort(order)], actions, axis=0)
    chances = random.dirichlet(np.ones(count), len(successors))
    indptr = count * np.arange(len(successors) + 1)
    matrix = scipy.sparse.csr_array(
        (chances.ravel(), successors.ravel(), indptr), (len(successors), states)
    )
    matrix.sum_duplicates()
    return jax.tree.leaves(Band.from_scipy(matrix, order, width, neighbours - 1))


def _solve(transpose: bool, band: Band, policy: Array, discount: Array, rhs: Array) -> Array:
    def on_cpu() -> Array:
        return as_one_function(
            functools.partial(_eliminate, transpose), band, policy, discount, rhs
        )

    if band.upper.shape[1] == 1:  # no state leads to another
        return _eliminate(transpose, band, policy, discount, rhs)
    structure = Structure(_eliminate_arrays, _neighbours, _example)
    return solve_anywhere(
        on_cpu, structure, transpose, *jax.tree.leaves(band), policy, discount, rhs
    )


_SOLVERS = {
    transpose: lanewise(functools.partial(_solve, transpose)) for transpose in (False, True)
}
