"""The linear system behind each move of the master problem.

With W the columns and H the curvature of h, it finds changes of w, ξ, s and the duals y such that

    Wᵀy = force on w,    −H·ξ − λ = force on ξ,    −λ = force on s     for the free variables
    W·w − ξ − s = wanted                                               with the others unchanged

where λ is all of y but its first entry. Little of that needs a factorisation. At most m + 1 weights
are free, and a free s takes up whatever its equation leaves, so 3m + 2 unknowns remain. If H is
diagonal, a free ξ gives its λ, and 2m + 2 remain.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.batching.lanes import total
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
    place, slots, used = _pack(mixing, len(wanted))
    basis = jnp.where(used[:, None], columns[slots], 0)
    forces = [jnp.where(used, on_weights[slots], 0), jnp.where(relaxing, on_relaxation, 0)]
    system = _System(basis, used, relaxing, spare, [*forces, on_surplus], wanted)
    packed, relaxation, duals = (_separable if hessian.ndim == 1 else _coupled)(system, hessian)
    surplus = jnp.where(spare, times(basis[:, 1:].T, packed) - relaxation - wanted[1:], 0)
    weights = jnp.where(mixing, packed[jnp.minimum(place, len(wanted) - 1)], 0)
    return [weights, relaxation, surplus], duals


class _System(NamedTuple):
    basis: Array  # (1 + m, 1 + m) the free columns, and then rows of 0
    used: Array  # (1 + m,) the rows that hold a column
    relaxing: Array  # (m,) ξ is free
    spare: Array  # (m,) s is free
    force: Parts
    wanted: Array

    def blocks(self) -> tuple[Array, Array]:
        """What the weights add to their own equations, and to those that no s takes up."""
        unused = jnp.diag(jnp.where(self.used, 0, 1).astype(self.basis.dtype))
        return unused, jnp.where(jnp.pad(self.spare, (1, 0))[:, None], 0, self.basis.T)

    def targets(self, on_spare: Array) -> Array:
        return jnp.concatenate([self.wanted[:1], jnp.where(self.spare, on_spare, self.wanted[1:])])


def _separable(system: _System, bend: Array) -> tuple[Array, Array, Array]:
    """Each constraint has one unknown z. Its ξ changes by reach·z, and λ by −(response·z + force).

    Where h is steep, z is in λ's units, so that ξ is not a small difference of large numbers.
    """
    basis, (on_weights, offset, on_surplus) = system.basis, system.force
    reach = jnp.where(system.relaxing, 1 / jnp.maximum(bend, 1), 0)
    response = jnp.where(system.relaxing, bend * reach, 1)
    unused, tight = system.blocks()
    own = jnp.diag(jnp.pad(jnp.where(system.spare, response, -reach), (1, 0)))
    felt = basis * jnp.pad(response, (1, 0), constant_values=1)[None]
    rhs = [-on_weights - times(basis[:, 1:], offset), system.targets(on_surplus - offset)]
    answer = solve_pivoted(jnp.block([[unused, felt], [tight, own]]), jnp.concatenate(rhs))
    packed, first, unknowns = jnp.split(answer, [len(basis), len(basis) + 1])
    return packed, reach * unknowns, -jnp.concatenate([first, response * unknowns + offset])


def _coupled(system: _System, hessian: Array) -> tuple[Array, Array, Array]:
    """Both ξ and λ are unknowns. A nearly singular H would give λ only to the rounding of H·ξ."""
    basis, (on_weights, on_relaxation, on_surplus) = system.basis, system.force
    rows, relaxing = len(basis), system.relaxing
    unused, tight = system.blocks()
    eye = np.eye(rows - 1, dtype=basis.dtype)
    bends = jnp.where(relaxing[:, None] & relaxing[None], hessian, eye)
    link = jnp.pad(jnp.where(relaxing[None], -eye, 0), ((1, 0), (0, 0)))
    spare = jnp.pad(system.spare, (1, 0))
    matrix = jnp.block(
        [
            [unused, jnp.zeros_like(link), basis],
            [jnp.zeros_like(link.T), bends, link.T],
            [tight, jnp.where(spare[:, None], 0, link), jnp.diag(spare.astype(basis.dtype))],
        ]
    )
    rhs = jnp.concatenate([-on_weights, -on_relaxation, system.targets(on_surplus)])
    packed, relaxation, duals = jnp.split(solve_pivoted(matrix, rhs), [rows, 2 * rows - 1])
    return packed, relaxation, -duals


def _pack(chosen: Array, size: int) -> tuple[Array, Array, Array]:
    """Line up the chosen slots in `size` places, so that no shape depends on their number.

    Gives each slot's place, each place's slot, and which places are used.
    """
    earlier = np.tri(len(chosen), k=-1, dtype=bool).T & chosen[:, None]
    place = total(earlier.astype(jnp.int32))
    found = chosen[None] & (place[None] == np.arange(size, dtype=np.int32)[:, None])
    slots = jnp.max(jnp.where(found, np.arange(len(chosen), dtype=np.int32)[None], -1), axis=1)
    return place, jnp.maximum(slots, 0), slots >= 0
