"""Dense transitions with too many states to eliminate side by side.

A dense chain usually mixes within a few steps, so a few Bellman backups solve it. For runs that
share the transitions, a backup of the whole batch is one matrix product. So such a batch iterates,
and LAPACK solves whatever is slow to converge.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.batching.lanes import count_lanes, lanewise, product, vmap_lanes, widen
from rescrl_jax.linalg.iterative import BellmanSystem
from rescrl_jax.linalg.reference import one_at_a_time, solve_directly

_FEWEST_LANES = 4  # a smaller batch goes straight to LAPACK


def solve_large(
    probabilities: Array,
    policy: Array,
    discount: Array,
    rhs: Array,
    guess: Array | None,
    transpose: bool,
) -> Array:
    # A GPU would wait for the host at each check of the residual.
    return lax.platform_dependent(
        cpu=lambda: _ON_CPU[transpose](probabilities, policy, discount, rhs, guess),
        default=lambda: _by_library(transpose, probabilities, policy, discount, rhs),
    )


def _by_library(
    transpose: bool, probabilities: Array, policy: Array, discount: Array, rhs: Array
) -> Array:
    chain = jnp.einsum("sa,sat->st", policy, probabilities, precision="highest")
    matrix = jnp.eye(len(rhs), dtype=rhs.dtype) - discount * chain
    return solve_directly(matrix, rhs, transpose)


def _on_cpu(
    transpose: bool,
    probabilities: Array,
    policy: Array,
    discount: Array,
    rhs: Array,
    guess: Array | None,
) -> Array:
    lanes = count_lanes((probabilities, policy, discount, rhs, guess))
    rhs = widen(rhs, lanes)
    states, actions, _ = policy.shape

    def directly() -> Array:
        in_turn = one_at_a_time(functools.partial(_by_library, transpose))
        return vmap_lanes(in_turn, lanes, probabilities, policy, discount, rhs)

    if lanes < _FEWEST_LANES or probabilities.shape[-1] > 1:
        return directly()
    matmul = functools.partial(jnp.matmul, precision="highest")
    matrix = probabilities.reshape(states * actions, states)

    def forward(values: Array) -> Array:
        expected = matmul(matrix, values.reshape(states, -1))
        return product("sa,sak->sk", policy, expected.reshape(states, actions, -1, lanes))

    def backward(mass: Array) -> Array:
        by_pair = policy[:, :, None] * mass[:, None]
        return matmul(matrix.T, by_pair.reshape(states * actions, -1)).reshape(mass.shape)

    system = BellmanSystem(backward if transpose else forward, discount, rhs, transpose)
    return system.solve_if_quick(guess, directly)


_ON_CPU = {
    transpose: lanewise(functools.partial(_on_cpu, transpose)) for transpose in (False, True)
}
