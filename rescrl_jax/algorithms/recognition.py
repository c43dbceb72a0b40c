"""What a run's compiled program depends on: its cost, its algorithm and its metrics, as traced."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from rescrl_jax.algorithms import registry
from rescrl_jax.batching.user_code import Trace
from rescrl_jax.core import loop
from rescrl_jax.core.on_host import solution_shapes
from rescrl_jax.core.protocol import first_state, hooks_of, steps_of, tolerance_of
from rescrl_jax.core.recording import Recording
from rescrl_jax.core.schedule import Schedule
from rescrl_jax.core.settings import layers, numeric_fields, setting_of, with_settings
from rescrl_jax.core.solution import Point
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.costs import Cost, recognised
from rescrl_jax.model.interface import by_rows, constraints_of
from rescrl_jax.model.precision import on_device
from rescrl_jax.model.scaled_cost import ScaledCost


def key_of_run(
    inputs: tuple[CMDP, Cost, Any],
    recording: Recording,
    key: Any = None,
    start: Point | None = None,
    calls_host: bool = False,
) -> Hashable:
    """Equal for runs that one program can serve. `inputs` are the problem, cost and algorithm.

    The loop takes `steps` and `window` as arguments, so they count only if a step reads them.
    """
    problem, cost, algorithm = inputs
    if calls_host:  # which runs the algorithm's own Python
        method = jax.tree.structure(algorithm)
    elif _has_users_code(algorithm):
        method = Trace(lambda *own: _uses(*on_device(own[0]), *own[1:]), inputs, key, start)
    else:
        counts = [name for name in ("steps", "window") if numeric_fields(algorithm).get(name)]
        method = jax.tree.structure(with_settings(algorithm, dict.fromkeys(counts, 1)))
    shapes = recording.metrics and metric_inputs(problem)
    metrics = [(name, Trace(metric, shapes)) for name, metric in recording.metrics]
    price = recognised(cost, len(constraints_of(problem))).code
    return price, *map(type, layers(algorithm)), *hooks_of(algorithm).metrics, method, *metrics


def metric_inputs(problem: CMDP) -> Any:
    return solution_shapes(problem, Recording(0, None, False, False, False, 1))


def may_sample(algorithm: Any) -> bool:
    """Whether it may need what each transition earns, and not only the expectations."""
    return not registry.is_built_in(algorithm) or setting_of(algorithm, "trajectories") is not None


def _has_users_code(algorithm: Any) -> bool:
    if not registry.is_built_in(algorithm):
        return True
    values = (getattr(own, f.name) for own in layers(algorithm) for f in dataclasses.fields(own))
    return any(callable(own.shape if isinstance(own, Schedule) else own) for own in values)


def _uses(problem: CMDP, cost: Cost, algorithm: Any, key: Any, start: Point | None) -> Any:
    found = first_step(problem, cost, algorithm, lambda: key, start, steps_of(algorithm) > 0)
    return found, hooks_of(algorithm).values_guess(found[1])


def first_step(
    problem: CMDP,
    cost: Cost,
    algorithm: Any,
    key: Callable[[], Any],
    start: Point | None,
    stepping: bool,
) -> Any:
    """The first two states, and all that the loop reads from the second."""
    problem = by_rows(problem)
    price = ScaledCost.of(problem, cost)
    start = start and start._replace(policy=start.policy.reshape(problem.reward.shape))
    first = jax.tree.map(jnp.asarray, first_state(algorithm, problem, price, key(), start))
    loop.check_state(problem, algorithm, first)
    # Behind the barrier, fields that start equal, or as a plain 0, can be told apart in the step.
    hooks, second = hooks_of(algorithm), jax.lax.optimization_barrier(first)
    if stepping:
        second = algorithm.step(problem, price, second)
    # What the loop reads from the state may be a property or a hook, which is code too.
    views = second, hooks.averaged(second)
    read = [getattr(view, name, None) for view in views for name in Point._fields]
    metrics = [metric(second) for metric in hooks.metrics.values()]
    return first, second, read, hooks.work and hooks.work(second), tolerance_of(algorithm), metrics
