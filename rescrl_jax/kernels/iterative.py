"""Solving x = rhs + γ·Px by warm-started iteration, to a checked residual."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import bicgstab

_SWEEPS = 4  # between checks of the residual
_KRYLOV_STEPS = 40
_ERROR = 1e-12  # as a share of the largest possible value


class _Search(NamedTuple):
    point: Array
    residual: Array
    size: Array  # of the residual
    rounds: Array
    next_krylov: Array  # the first round that may try BiCGStab


def iterate(
    chain: Callable[[Array], Array],
    discount: Array,
    rhs: Array,
    guess: Array | None,
    transpose: bool,
) -> Array:
    """Solve for each column of `rhs`, or give NaN if the residual cannot be brought down.

    Plain sweeps always contract, and removing the error's mean makes them fast on a chain that
    mixes well. When they are slow, BiCGStab is tried, and kept only if it lowers the residual.
    """
    epsilon = float(jnp.finfo(rhs.dtype).eps)
    # Pπ contracts in the largest entry, and its transpose in the sum.
    norm = jnp.sum if transpose else jnp.max
    unit = norm(jnp.abs(rhs), axis=0, keepdims=True)
    unit = jnp.where(unit > 0, unit, 1)
    rhs = rhs / unit
    target = jnp.maximum(_ERROR, 4 * epsilon / (1 - discount))
    # Plain sweeps alone reach rounding error in this many rounds.
    limit = 4 + 2 * jnp.log(epsilon * (1 - discount)) / (_SWEEPS * jnp.log(discount))

    def measure(point: Array) -> tuple[Array, Array, Array]:
        residual = rhs + discount * chain(point) - point
        return point, residual, jnp.max(norm(jnp.abs(residual), axis=0))

    def sweep(_: Array, point: Array) -> Array:
        return rhs + discount * chain(point)

    def plain_round(search: _Search) -> _Search:
        point = search.point + search.residual
        if not transpose:
            # P keeps a constant, so this centres the residual, which can only shrink it.
            ends = search.residual.max(0, keepdims=True) + search.residual.min(0, keepdims=True)
            point += discount / (1 - discount) * ends / 2
        point = lax.fori_loop(1, _SWEEPS, sweep, point)
        after = _Search(*measure(point), search.rounds + 1, search.next_krylov)
        slow = (after.size > 0.8 * search.size) & (after.size > target)
        return lax.cond(slow & (after.rounds >= after.next_krylov), krylov, lambda s: s, after)

    def krylov(search: _Search) -> _Search:
        correction, _ = bicgstab(
            lambda x: x - discount * chain(x),
            search.residual / search.size,
            tol=1e-6,
            maxiter=_KRYLOV_STEPS,
        )
        tried = _Search(
            *measure(search.point + search.size * correction), search.rounds, search.rounds
        )
        # After a failure, sweep for longer than the attempt took before trying again.
        kept = search._replace(next_krylov=search.rounds + _KRYLOV_STEPS)
        better = tried.size < search.size * discount ** (2 * _KRYLOV_STEPS)
        return _Search(*(jnp.where(better, *pair) for pair in zip(tried, kept, strict=True)))

    # The default start has the right total mass, which the transposed sweeps then keep.
    start = rhs / (1 - discount) if transpose else rhs
    if guess is not None:
        start = jnp.clip(jnp.nan_to_num(guess / unit), -1 / (1 - discount), 1 / (1 - discount))
    search = lax.while_loop(
        lambda search: (search.size > target) & (search.rounds < limit),
        plain_round,
        _Search(*measure(start), jnp.zeros(()), jnp.full((), 2.0)),
    )
    return jnp.where(search.size <= 100 * target, (search.point + search.residual) * unit, jnp.nan)
