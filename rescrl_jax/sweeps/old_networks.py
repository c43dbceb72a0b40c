"""Recognising the runs of `ResPPO` in a checkpoint of format 1 or 2.

Those releases trained by other rules, so training again cannot give the stored numbers. The stored
network is evaluated instead. That vouches for the problem, the cost and the budget, but not for the
other settings of training.
"""

import dataclasses
import types

import numpy as np

from rescrl_jax.algorithms.settings import first_policy
from rescrl_jax.batching.pytrees import size_of
from rescrl_jax.core.parameters import unflattened
from rescrl_jax.model.scaled_cost import ScaledCost
from rescrl_jax.solving import solve
from rescrl_jax.sweeps.jobs import Job
from rescrl_jax.sweeps.points import apply_point
from rescrl_jax.sweeps.upgrade import Rows

_NEEDED = {"parameters", "steps_taken", "objective", "reward_value", "constraint_values"}
_NEEDED |= {"relaxation", "relaxed_thresholds", "multiplier"}
_STANDARD_ERRORS = 6


def earns_its_stored_values(job: Job, run: int, stored: Rows) -> bool:
    """`stored` has one run's variables."""
    if not stored.keys() >= _NEEDED or stored["steps_taken"] != job.method.steps:
        return False
    if np.sum(~np.isnan(stored["parameters"])) != size_of(job.learnt):
        return False
    runs = np.array([run])
    point = {name: values[0] for name, values in job.points(runs, float).items()}
    given = job.grid.problems[job.instances(runs)[0]]
    problem, cost, algorithm = apply_point(point, given, job.cost, job.algorithm)
    kept = job.grid.constraint_indices(problem)
    relaxation = stored["relaxation"][kept]
    start = types.SimpleNamespace(
        policy=problem.policy_shape and first_policy(problem),
        relaxation=relaxation,
        multiplier=stored["multiplier"][kept],
        parameters=unflattened(stored["parameters"], job.learnt),
    )
    idle = dataclasses.replace(algorithm, environment_steps=0)  # type: ignore[type-var]
    try:
        fresh = solve(problem, cost, idle, start=start)
    except ValueError:  # it was trained for another horizon or other actions
        return False

    old = np.append(stored["reward_value"], stored["constraint_values"][kept])
    new = np.append(fresh.reward_value, fresh.constraint_values)
    allowed = 1e-3 * abs(old)
    if fresh.constraint_errors is not None:
        errors = np.append(fresh.reward_error, fresh.constraint_errors)  # type: ignore[arg-type]
        old_errors = np.append(
            stored.get("reward_error", 0),
            stored.get("constraint_errors", 0 * stored["relaxation"])[kept],
        )
        allowed += _STANDARD_ERRORS * np.hypot(errors, old_errors)
    constraints = problem.constraints
    thresholds = constraints.totals + constraints.signs * relaxation
    objective = stored["reward_value"] - ScaledCost.of(problem, cost).value(relaxation)
    return bool(
        (abs(new - old) <= allowed).all()
        and np.allclose(stored["relaxed_thresholds"][kept], thresholds, rtol=1e-4)
        and np.isclose(stored["objective"], objective, rtol=1e-4)
    )
