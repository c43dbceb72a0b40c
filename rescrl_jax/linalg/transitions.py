"""What every kind of transition structure can do."""

import itertools
from typing import Protocol

import jax
import jax.numpy as jnp
import scipy.sparse
from jax import Array

from rescrl_jax.batching.lanes import UNROLL_LIMIT
from rescrl_jax.batching.switch import is_tuned


class Transitions(Protocol):
    """P(s'|s,a), stored for one kernel. Arguments and results are in the user's numbering."""

    @property
    def kind(self) -> str:
        """The kernel's name, for reports."""

    @property
    def tile(self) -> int:
        """How many runs a CPU core should step together."""

    @property
    def workspace(self) -> int:
        """About how many numbers one run's solve holds."""

    @property
    def iterates(self) -> bool:
        """Whether `solve` may gain from a guess."""

    @property
    def shape(self) -> tuple[int, int]:
        """How many states and actions there are."""

    def entries(self) -> tuple[Array, Array, Array]:
        """Every stored entry's state·A + action, successor and probability."""

    def expect(self, values: Array, differentiable: bool = False) -> Array:
        """Σ P(s'|s,a)·values[s', k], from (state, k) to (state, action, k).

        Ask for `differentiable` under `jax.grad`, which the fastest form does not support.
        """

    def solve(
        self, policy: Array, discount: Array, rhs: Array, guess: Array | None, transpose: bool
    ) -> Array:
        """Solve (I − γPπ)x = rhs, or its transpose, for `rhs` of shape (state, k).

        `policy` is (state, action) probabilities, or one action for each state. Only an
        iterative kernel uses `guess`.
        """

    def sample(self, state: Array, action: Array, uniform: Array) -> Array:
        """The successor at the quantile `uniform`."""

    def to_scipy(self) -> scipy.sparse.csr_array:
        """The (S·A, S) matrix."""


def as_table(policy: Array, actions: int) -> Array:
    """(state, action) probabilities, from either form of a policy."""
    return policy if policy.ndim == 2 else jax.nn.one_hot(policy, actions, dtype=float)


def quantile(probabilities: Array, uniform: Array) -> Array:
    """The index drawn by `uniform` in [0, 1). Rounding never picks one of probability 0."""
    if len(probabilities) > UNROLL_LIMIT or not is_tuned():
        sums = jnp.cumsum(probabilities)
        return jnp.sum(sums[:-1] <= uniform * sums[-1], dtype=jnp.int32)
    # Written out, the sums and the count are one loop over the draws, and store nothing.
    *partial_sums, total = itertools.accumulate(jnp.unstack(probabilities))
    is_passed = (partial_sum <= uniform * total for partial_sum in partial_sums)
    return sum((passed.astype(jnp.int32) for passed in is_passed), jnp.int32(0))
