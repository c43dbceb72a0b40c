"""The warning that a user's algorithm can ask for, where a large α unsettles its step on ξ."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rescrl_jax.core.protocol import hooks_of, name_of
from rescrl_jax.model.costs import CustomCost, QuadraticCost
from rescrl_jax.model.interface import constraints_of
from rescrl_jax.model.scaled_cost import ScaledCost
from rescrl_jax.sweeps.jobs import Job


def warn_if_unstable(jobs: Sequence[Job]) -> None:
    for job in jobs:
        limit = hooks_of(job.algorithm).stable_up_to
        if limit is None or getattr(job.algorithm, "proximal", False):
            continue
        product = _largest_product(job)
        if product > limit:
            warnings.warn(
                f"step_size × alpha reaches {product:.3g}, and {name_of(job.algorithm)}'s step on "
                f"the relaxation is unstable above about {limit:.2g}. Lower its step size, or "
                "move the relaxation by cost.prox, which is stable at any alpha.",
                stacklevel=3,
            )
            return


def _swept(job: Job, name: str, otherwise: ArrayLike | None) -> Any:
    """A setting's values in this job, shaped to broadcast with those on other axes."""
    if name not in job.traced:
        return otherwise
    dimension = job.grid.dimension_of[name]
    shape = [-1 if i == dimension else 1 for i in range(len(job.indices))]
    return job.grid.over[name][job.indices[dimension]].reshape(shape)


def _of_constraint(
    job: Job, name: str, values: ArrayLike | None, index: int, otherwise: ArrayLike | None = None
) -> Any:
    names = job.problem.constraint_names
    given = otherwise if values is None else np.broadcast_to(values, len(names))[index]
    return _swept(job, f"{name}.{names[index]}", _swept(job, name, given))


def _largest_product(job: Job) -> float:
    """Of ξ's step and half the curvature of h at 0, which is α for the quadratic cost."""
    cost = job.cost
    algorithm = job.algorithm
    constraints = constraints_of(job.problem)
    if not isinstance(cost, QuadraticCost | CustomCost):
        return 0.0
    half_curvature = np.ones(len(constraints.rules))
    if isinstance(cost, CustomCost):
        scaled = ScaledCost.of(job.problem, CustomCost(cost.fn))
        _, hessian = scaled.derivatives(np.zeros(len(constraints.rules)))
        half_curvature = np.diag(hessian) * constraints.units**2 / 2
    largest = 0.0
    common = _swept(job, "step_size", algorithm.step_size)
    sizes = getattr(algorithm, "relaxation_step_size", None)
    for i in np.flatnonzero(~constraints.hard).tolist():
        step = _of_constraint(job, "relaxation_step_size", sizes, i, common)
        alpha = _of_constraint(job, "alpha", cost.alpha, i)
        unit = min(constraints_of(problem).units[i] for problem in job.problems.values())
        scale = _swept(job, f"scale.{constraints.rules[i].name}", unit)
        largest = max(largest, float(np.max(step * half_curvature[i] * alpha / scale**2)))
    # A schedule that decays into the stable range recovers, so its end is what counts.
    schedule = getattr(algorithm, "schedule", None)
    if schedule is None:
        return largest
    return largest * float(schedule(np.int32(max(algorithm.steps - 1, 0))))
