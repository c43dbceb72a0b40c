"""The transitions as a generated kernel holds them, and how its threads share out the states."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive

from rescrl_jax.batching.pytrees import pytree

WARP = 32  # threads
_MOST_ROWS = 16
_MOST_UNROLLED_ROWS = 3

# It is only ever traced. `translate.py` makes it a call of `solve` in `group.h`.
_solve = Primitive("solve_together")
_solve.def_abstract_eval(lambda chain, columns, rhs, transpose: rhs)


class Untranslatable(Exception):
    """The step cannot be one kernel. The message names what stopped it."""


class Layout(NamedTuple):
    """With no states, one thread owns a whole run."""

    states: int = 0
    reach: int = 0  # how far a transition can go in the order of the states

    @property
    def threads(self) -> int:
        """For a run: the fewest that make its matrix block tridiagonal, so that a warp holds many.

        With two rows for each thread, any matrix is block tridiagonal. A long chain takes more
        threads, so as not to fill their memory. Those left over in the warp cost nothing.
        """
        fewest = max(1, min(self.reach, -(-self.states // 2)), -(-self.states // _MOST_ROWS))
        return WARP // max(1, WARP // fewest)

    @property
    def rows(self) -> int:
        return max(1, -(-self.states // self.threads))

    @property
    def unroll(self) -> int:
        """Only an unrolled loop can keep its arrays in registers, and only a few rows would fit."""
        return self.rows if self.rows <= _MOST_UNROLLED_ROWS else 1


@pytree
@dataclass(frozen=True)
class Neighbours:
    """`Transitions` by the few states that each state leads to. Unused neighbours weigh 0."""

    weights: Array  # (state, action, neighbour)
    order: Array | None  # (position,) the state there; None if every state is a neighbour
    columns: Array | None  # (state, neighbour) the neighbour's position
    successors: Array | None  # (state, neighbour) and its number
    reach: int = field(metadata={"static": True})
    source: Any = None  # the `Transitions` that it stands in for

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("source"), name)

    @property
    def layout(self) -> Layout:
        return Layout(self.weights.shape[0], self.reach)

    def expect(self, values: Array, differentiable: bool = False) -> Array:
        if self.successors is None:
            return jnp.einsum("sat,tk->sak", self.weights, values)
        next_values = values.at[self.successors].get(mode="clip", wrap_negative_indices=False)
        return jnp.einsum("san,snk->sak", self.weights, next_values)

    def solve(
        self, policy: Array, discount: Array, rhs: Array, guess: Array | None, transpose: bool
    ) -> Array:
        if policy.ndim == 1:
            policy = jax.nn.one_hot(policy, self.weights.shape[1], dtype=rhs.dtype)
        chain = jnp.einsum("sa,san->sn", discount * policy, self.weights)
        columns = self.columns
        if columns is None:
            columns = lax.broadcasted_iota(jnp.int32, chain.shape, 1)
        return _solve.bind(chain, columns, rhs, transpose=transpose)
