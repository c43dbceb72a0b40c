"""Euclidean projection onto the probability simplex."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from rescrl_jax.batching.derivatives import changes_as, with_derivatives_of
from rescrl_jax.batching.hints import computed_once
from rescrl_jax.batching.lanes import lanewise
from rescrl_jax.batching.switch import instead_of
from rescrl_jax.linalg import reference

# Sorting by a fixed network of comparisons takes n²/2. Past this many actions `sort` is cheaper.
_NETWORK_LIMIT = 12


def _larger(x: Array, y: Array) -> Array:
    """`maximum` in one instruction instead of three, because it may drop a NaN.

    No NaN is lost by that: `_project` ends by subtracting from the points themselves.
    """
    return lax.select(x > y, x, y)


def _threshold(points: Array) -> Array:
    """The t at which max(points − t, 0) sums to 1, for points of shape (..., action, lane).

    It is the largest of (sum of the k largest points − 1)/k.
    """
    count = points.shape[-2]
    if count > _NETWORK_LIMIT:
        sums = jnp.cumsum(jnp.sort(points, axis=-2, descending=True), axis=-2)
        sizes = lax.broadcasted_iota(points.dtype, points.shape, points.ndim - 2) + 1
        return jnp.max((sums - 1) / sizes, axis=-2)
    return _threshold_of([points[..., a, :] for a in range(count)])


def _threshold_of(rows: list[Array]) -> Array:
    """The same, from a few actions' points."""
    rows = list(rows)
    count = len(rows)
    # Odd–even sort: each pass orders pairs of neighbours, so no lane needs a branch of its own.
    for pass_number in range(count):
        for a in range(pass_number % 2, count - 1, 2):
            x, y = rows[a : a + 2]
            rows[a], rows[a + 1] = _larger(x, y), lax.select(x < y, x, y)
    excess = threshold = rows[0] - 1
    for size, row in enumerate(rows[1:], start=2):
        excess = excess + row
        threshold = _larger(threshold, excess * (1 / size))
    return threshold


def _project(points: Array, mask: Array | None) -> Array:
    if not 2 < points.shape[-2] <= _NETWORK_LIMIT:
        return _project_in_parts(points, mask)
    return lax.platform_dependent(points, mask, cpu=_project_in_parts, default=_project_at_once)


def _project_at_once(points: Array, mask: Array | None) -> Array:
    """A GPU is memory-bound here. So this is one kernel, which stores no intermediate result."""
    rows = list(jnp.unstack(points if mask is None else jnp.where(mask, points, -jnp.inf), axis=-2))
    largest = functools.reduce(_larger, rows)
    rows = [row - largest for row in rows]
    threshold = _threshold_of(rows)
    return lax.optimization_barrier(
        jnp.stack([jnp.maximum(row - threshold, 0) for row in rows], -2)
    )


def _project_in_parts(points: Array, mask: Array | None) -> Array:
    if mask is not None:
        points = jnp.where(mask, points, -jnp.inf)
    count = points.shape[-2]
    if count == 2:
        # Two actions have a closed form, which needs neither the shift nor the threshold below.
        return computed_once(jnp.clip((points - jnp.flip(points, -2) + 1) / 2, 0, 1))
    # The projection ignores a shift, and without this one a row of huge numbers would lose its 1.
    if count > _NETWORK_LIMIT:
        largest = jnp.max(points, axis=-2)
    else:
        largest = functools.reduce(_larger, [points[..., a, :] for a in range(count)])
    points = points - largest[..., None, :]
    return computed_once(jnp.maximum(points - computed_once(_threshold(points))[..., None, :], 0))


def _plain_ascend(policy: Array, step_size: Array, values: Array, mask: Array | None) -> Array:
    return reference.project(policy + step_size * values, mask)


_project_run = instead_of(reference.project)(lanewise(_project))


def _project_smoothly(points: Array, mask: Array | None) -> Array:
    """Within the face that it lands on, the projection subtracts the mean of any change."""
    projected = _project_run(lax.stop_gradient(points), mask)
    support = projected > 0
    inside = jnp.where(support, points, 0)
    mean = inside.sum(-1, keepdims=True) / support.astype(points.dtype).sum(-1, keepdims=True)
    return changes_as(projected, jnp.where(support, inside - mean, 0))


def _ascend_smoothly(policy: Array, step_size: Array, values: Array, mask: Array | None) -> Array:
    return _project_smoothly(policy + step_size * values, mask)


@with_derivatives_of(_ascend_smoothly)
@instead_of(_plain_ascend)
@lanewise
def ascend(policy: Array, step_size: Array, values: Array, mask: Array | None) -> Array:
    """The projection of `policy + step_size * values`, with shapes (state, action)."""
    return _project(policy + step_size[None, None] * values, mask)


@with_derivatives_of(_project_smoothly)
def _differentiable(points: Array, mask: Array) -> Array:
    return _project_run(points, mask)


def project_simplex(points: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """The nearest probability vector to each row (last axis) of `points`.

    Entries where `mask` is false get probability 0.

    >>> project_simplex([2.0, 1.5, -1.0]).tolist()
    [0.75, 0.25, 0.0]
    """
    points = jnp.asarray(points)
    points = points.astype(jnp.result_type(points, 1.0))
    allowed = jnp.asarray(True if mask is None else mask, bool)
    return _differentiable(points, jnp.broadcast_to(allowed, points.shape))
