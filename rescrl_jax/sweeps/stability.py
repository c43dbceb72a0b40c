"""The warning for the paper's step on ξ, which a large α makes unstable."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rescrl_jax.core.protocol import hooks_of, name_of
from rescrl_jax.model.costs import CustomCost, QuadraticCost
from rescrl_jax.model.interface import constraints_of
from rescrl_jax.sweeps.jobs import Job


def warn_if_unstable(jobs: Sequence[Job]) -> None:
    for job in jobs:
        limit = hooks_of(job.algorithm).stable_up_to
        if limit is None or getattr(job.algorithm, "proximal", False):
            continue
        product = _largest_step(job) * _largest_weight(job)
        if product > limit:
            warnings.warn(
                f"step_size × alpha reaches {product:.3g}, and {name_of(job.algorithm)}'s step on "
                f"the relaxation is unstable above about {limit:.2g}. Set proximal=True, which "
                "is stable at any alpha, or lower relaxation_step_size.",
                stacklevel=3,
            )
            return


def _swept(job: Job, axis: str, otherwise: Any) -> Any:
    return job.grid.over[axis] if axis in job.traced else otherwise


def _largest_step(job: Job) -> float:
    algorithm = job.algorithm
    own = _swept(job, "relaxation_step_size", getattr(algorithm, "relaxation_step_size", None))
    step = np.max(_swept(job, "step_size", algorithm.step_size) if own is None else own)
    # A schedule that decays into the stable range recovers, so its end is what counts.
    last = np.int32(max(algorithm.steps - 1, 0))
    schedule = getattr(algorithm, "schedule", None)
    return float(step) * (1 if schedule is None else float(schedule(last)))


def _largest_weight(job: Job) -> float:
    """Half the largest curvature of h at 0, which is α for the quadratic cost."""
    cost, rules = job.cost, constraints_of(job.problem).rules
    if not isinstance(cost, QuadraticCost | CustomCost):
        return 0.0
    shape = np.ones(len(rules))
    if isinstance(cost, CustomCost):
        shape = np.diag(jax.hessian(CustomCost(cost.fn).value)(0 * shape)) / 2
    largest = 0.0
    for i, rule in enumerate(rules):
        if rule.hard:
            continue
        alpha = _swept(job, "alpha", np.broadcast_to(cost.alpha, len(rules))[i])
        alpha = np.max(_swept(job, f"alpha.{rule.name}", alpha))
        units = [constraints_of(problem).units[i] for problem in job.problems.values()]
        scale = np.min(_swept(job, f"scale.{rule.name}", units))
        largest = max(largest, shape[i] * alpha / scale**2)
    return largest
