"""The passes over a horizon's steps. A long one of a small model is compiled, once that pays."""

from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.typing import ArrayLike

from rescrl_jax.batching.hints import as_one_function
from rescrl_jax.batching.placement import devices_of

_STEPS_TO_COMPILE = 15_000  # Python's own time for so many is about that of compiling
_MOST_COMPILED = 20_000  # entries of a step's matrix, past which that time hardly counts


class Passes:
    """`matrices` are (action·S + state, successor), and `which` is that of each step."""

    def __init__(
        self, matrices: list[scipy.sparse.csr_array], which: np.ndarray, initial: np.ndarray
    ) -> None:
        self.matrices = matrices
        self.which = which
        self.initial = initial
        self._taken = 0  # steps, over all passes so far
        transposed = [matrix.T for matrix in matrices]
        self.transitions = [matrices[i] for i in which]
        self._onward = [transposed[i] for i in which]

    @cached_property
    def stacked(self) -> scipy.sparse.csr_array:
        return scipy.sparse.vstack(self.matrices, "csr")

    @cached_property
    def _tables(self) -> Any:
        """On the CPU, if they are small."""
        tables = _padded(self.matrices)
        devices = devices_of("cpu")
        return tables and devices and jax.device_put(tables, devices[0])

    def _is_compiled(self) -> bool:
        self._taken += len(self.which)
        return self._taken > _STEPS_TO_COMPILE and bool(self._tables)

    def backward(self, signal: np.ndarray) -> tuple[np.ndarray, float]:
        """The best actions by (step, state) for a signal by (step, pair), and what they earn."""
        values = 0 * self.initial
        count = signal.shape[1] // len(self.initial)
        if self._is_compiled():
            values, actions = map(np.asarray, _backward(self._tables, self.which, signal, values))
            return actions, self.initial @ values
        # `argmax` is slow along a short axis, so the actions are ranked, with the first highest.
        ranks = np.arange(count, 0, -1, dtype=np.min_scalar_type(count))[:, None]
        highest = np.empty((len(signal), len(values)), ranks.dtype)
        for step in reversed(range(len(signal))):
            q = (self.transitions[step] @ values + signal[step]).reshape(count, -1)
            values = q.max(axis=0)
            ((q == values) * ranks).max(axis=0, out=highest[step], initial=1)
        return count - highest, self.initial @ values

    def forward(self, pairs: np.ndarray) -> np.ndarray:
        """The visits by (step, state), under these pairs."""
        if self._is_compiled():
            return np.asarray(_forward(self._tables, self.which, pairs, self.initial))
        visits = np.empty(pairs.shape)
        here = self.initial
        for step, onward in enumerate(self._onward):
            flows = np.zeros(onward.shape[1])
            flows[pairs[step]] = visits[step] = here
            here = onward @ flows
        return visits

    def spread(self, table: np.ndarray) -> np.ndarray:
        """The flows by (step, action, state), under a stochastic policy."""
        flows = table.swapaxes(1, 2).copy()
        here = self.initial
        for step_flows, onward in zip(flows, self._onward, strict=True):
            step_flows *= here
            here = onward @ step_flows.ravel()
        return flows


def _padded(matrices: list[scipy.sparse.csr_array]) -> tuple[np.ndarray, np.ndarray] | None:
    """Their columns and entries, by (matrix, slot, row)."""
    slots = max(np.diff(matrix.indptr).max() for matrix in matrices)
    rows = matrices[0].shape[0]
    if slots * rows > _MOST_COMPILED:
        return None
    columns = np.zeros((len(matrices), slots, rows), np.int32)
    entries = np.zeros(columns.shape)
    for number, matrix in enumerate(matrices):
        row = matrix.tocoo().row
        at = number, np.arange(matrix.nnz) - matrix.indptr[row], row
        columns[at], entries[at] = matrix.indices, matrix.data
    return columns, entries


@jax.jit
def _backward(
    tables: tuple[Array, Array], which: ArrayLike, signal: ArrayLike, values: ArrayLike
) -> tuple[Array, Array]:
    def step(values: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, earned = now
        columns, entries = (table[matrix] for table in tables)
        expected = jnp.sum(entries * values.at[columns].get(mode="promise_in_bounds"), axis=0)
        q = (earned + expected).reshape(-1, len(values))
        # This is twice as quick as `argmax`.
        best = q.max(axis=0)
        actions = np.arange(len(q), dtype=np.int32)[:, None]
        return best, jnp.where(q == best[None], actions, len(q) - 1).min(axis=0)

    return as_one_function(partial(jax.lax.scan, step, reverse=True), values, (which, signal))


@jax.jit
def _forward(
    tables: tuple[Array, Array], which: ArrayLike, pairs: ArrayLike, initial: ArrayLike
) -> Array:
    def step(here: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, taken = now
        columns, entries = (table[matrix].at[:, taken].get(mode="clip") for table in tables)
        return jnp.zeros_like(here).at[columns].add(entries * here[None]), here

    return as_one_function(partial(jax.lax.scan, step), initial, (which, pairs))[1]
