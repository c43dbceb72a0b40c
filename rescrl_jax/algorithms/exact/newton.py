"""The linear system behind each move of the master problem.

With W the columns and H the curvature of h, it finds changes of w, ξ, s and the duals y such that

    Wᵀy = force on w,    −H·ξ − λ = force on ξ,    −λ = force on s     for the free variables
    W·w − ξ − s = wanted                                               with the others unchanged

where λ is all of y but its first entry. That is 3m + 2 unknowns, of which only 2m + 2 need a
factorisation. At most m + 1 weights are free. A free ξ gives its λ, so each constraint has one
unknown. A free s takes up whatever its equation leaves.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.linalg.pivoted import solve_pivoted

Parts = list[Array]  # one array each for w, ξ and s


def times(matrix: Array, vector: Array) -> Array:
    """A vector in the matrix's place stands for a diagonal matrix."""
    return matrix * vector if matrix.ndim == 1 else jnp.sum(matrix * vector[None], axis=1)


def diagonal(matrix: Array) -> Array:
    return matrix if matrix.ndim == 1 else jnp.diag(matrix)


def solve_move(
    columns: Array, hessian: Array, free: Parts, force: Parts, wanted: Array
) -> tuple[Parts, Array]:
    """The changes of the variables and of the duals. `columns` is (slot, 1 + m)."""
    (mixing, relaxing, spare), (on_weights, on_relaxation, on_surplus) = free, force
    rows = len(wanted)
    place, slots, used = _pack(mixing, rows)
    basis = jnp.where(used[:, None], columns[slots], 0)

    # For the unknowns z, ξ changes by reach·z and λ by −(response·z + offset). Where h is steep,
    # z is in λ's units, so that neither is found as a small difference of large numbers.
    reach = jnp.where(relaxing, 1 / jnp.maximum(diagonal(hessian), 1), 0)
    offset = jnp.where(relaxing, on_relaxation, 0)
    eye = np.eye(rows - 1, dtype=wanted.dtype)
    if hessian.ndim == 1:
        response = jnp.where(relaxing, hessian * reach, 1)
        felt, response_matrix = basis[:, 1:] * response[None], eye * response[None]
    else:
        response = response_matrix = jnp.where(relaxing[:, None], hessian * reach[None], eye)
        felt = jnp.matmul(basis[:, 1:], response, precision="highest")

    tight = ~jnp.pad(spare, (1, 0))
    own = jnp.where(spare[:, None], response_matrix, -eye * reach[None])
    matrix = jnp.block(
        [
            [jnp.diag(jnp.where(used, 0, 1).astype(wanted.dtype)), basis[:, :1], felt],
            [jnp.where(tight[:, None], basis.T, 0), jnp.pad(own, ((1, 0), (1, 0)))],
        ]
    )
    balance = -jnp.where(used, on_weights[slots], 0) - times(basis[:, 1:], offset)
    met = jnp.where(tight, wanted, jnp.pad(on_surplus - offset, (1, 0)))
    packed, first, unknowns = jnp.split(
        solve_pivoted(matrix, jnp.concatenate([balance, met])), [rows, rows + 1]
    )

    relaxation = reach * unknowns
    surplus = jnp.where(spare, times(basis[:, 1:].T, packed) - relaxation - wanted[1:], 0)
    weights = jnp.where(mixing, packed[jnp.minimum(place, rows - 1)], 0)
    duals = -jnp.concatenate([first, times(response, unknowns) + offset])
    return [weights, relaxation, surplus], duals


def _pack(chosen: Array, size: int) -> tuple[Array, Array, Array]:
    """Line up the chosen slots in `size` places, so that no shape depends on their number.

    Gives each slot's place, each place's slot, and which places are used.
    """
    earlier = np.tri(len(chosen), k=-1, dtype=bool) & chosen[None]
    place = jnp.sum(earlier, axis=1, dtype=jnp.int32)
    found = chosen[None] & (place[None] == np.arange(size, dtype=np.int32)[:, None])
    slots = jnp.max(jnp.where(found, np.arange(len(chosen), dtype=np.int32)[None], -1), axis=1)
    return place, jnp.maximum(slots, 0), slots >= 0
