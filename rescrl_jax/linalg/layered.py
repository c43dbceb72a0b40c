"""Transitions over a finite horizon, read as one chain whose states are (step, state).

State t·S + s is state s at step t, and nothing follows the last step. I − γPπ is then triangular by
blocks, so a solve is one pass over the steps. No step's matrix is ever copied.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax

from rescrl_jax.batching.lanes import contract
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.batching.switch import is_tuned
from rescrl_jax.linalg.reference import Reference
from rescrl_jax.linalg.transitions import Transitions, as_table


@pytree
@dataclass(frozen=True)
class Layered:
    kernels: Any  # one step's `Transitions`; with `which`, several along a leading axis
    which: Array | None  # (step,) the kernel of each step, if they differ
    steps: int = field(metadata={"static": True})

    iterates = False

    @property
    def _sample_kernel(self) -> Transitions:
        if self.which is None:
            return self.kernels
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self.kernels)

    @property
    def kind(self) -> str:
        return self._sample_kernel.kind

    @property
    def tile(self) -> int:
        return 16 if self.workspace <= 2**18 else 1

    @property
    def workspace(self) -> int:
        return 8 * self.shape[0] * self.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        states, actions = self._sample_kernel.shape
        return self.steps * states, actions

    def kernel_at(self, step: Any) -> Transitions:
        if self.which is None:
            return self.kernels
        index = jnp.asarray(self.which)[step]
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], self.kernels)

    def at(self, step: Any) -> Transitions:
        return self.kernel_at(step) if is_tuned() else Reference(self.kernel_at(step))

    def by_step(self, rows: Array) -> Array:
        return rows.reshape(self.steps, -1, *rows.shape[1:])

    def over_steps(self, one: Any, first: Any, tables: Any, reverse: bool) -> Any:
        """Scan `one(kernel, carried, that step's rows of each table) -> carried, rows`."""

        def scanned(carried: Any, now: Any) -> Any:
            return one(self.at(now[0]), carried, now[1])

        inputs = jnp.arange(self.steps), jax.tree.map(self.by_step, tables)
        found = lax.scan(scanned, first, inputs, reverse=reverse)[1]
        return jax.tree.map(lambda rows: rows.reshape(-1, *rows.shape[2:]), found)

    def expect(self, values: Array, differentiable: bool = False) -> Array:
        def one(kernel: Transitions, _: None, later: Array) -> tuple[None, Array]:
            return None, kernel.expect(later, differentiable)

        states = len(values) // self.steps
        return self.over_steps(one, None, jnp.pad(values[states:], ((0, states), (0, 0))), False)

    def solve(
        self, policy: Array, discount: Array, rhs: Array, guess: Array | None, transpose: bool
    ) -> Array:
        def backward(kernel: Transitions, later: Array, now: Any) -> tuple[Array, Array]:
            values = now[1] + discount * contract("sa,sak->sk", now[0], kernel.expect(later))
            return values, values

        def forward(kernel: Transitions, arriving: Array, now: Any) -> tuple[Array, Array]:
            mass = now[1] + arriving
            push = jax.linear_transpose(lambda values: kernel.expect(values, True), mass)
            return discount * push(now[0][..., None] * mass[:, None])[0], mass

        tables, none = (as_table(policy, self.shape[1]), rhs), jnp.zeros_like(self.by_step(rhs)[0])
        return self.over_steps(forward if transpose else backward, none, tables, not transpose)

    def sample(self, state: Array, action: Array, uniform: Array) -> Array:
        """After the last step it stays in the last layer, where nothing more should be counted."""
        states = self.shape[0] // self.steps
        step, own = jnp.divmod(state, states)
        successor = self.at(step).sample(own, action, uniform)
        return jnp.minimum(step + 1, self.steps - 1) * states + successor

    def matrix(self, step: int) -> scipy.sparse.csr_array:
        """That step's (S·A, S) matrix."""
        if self.which is None:
            return self.kernels.to_scipy()
        index = int(self.which[step])
        return jax.tree.map(lambda leaf: np.asarray(leaf)[index], self.kernels).to_scipy()

    def matrices(self) -> tuple[list[scipy.sparse.csr_array], np.ndarray]:
        """The distinct ones, and which of them each step has."""
        which = np.zeros(self.steps, int) if self.which is None else self.which
        _, firsts, numbers = np.unique(which, return_index=True, return_inverse=True)
        return [self.matrix(step) for step in firsts], numbers.astype(np.int32)
