"""What a run's compiled program depends on: its cost, its algorithm and its metrics, as traced."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rescrl_jax.algorithms import registry
from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.traces import Trace
from rescrl_jax.core import loop
from rescrl_jax.core.methods import method_of
from rescrl_jax.core.on_host import solution_shapes
from rescrl_jax.core.protocol import Algorithm
from rescrl_jax.core.recording import Recording
from rescrl_jax.core.schedule import Schedule
from rescrl_jax.core.settings import layers, numeric_fields, setting_of, with_settings
from rescrl_jax.core.solution import Point, Start
from rescrl_jax.model.constrained import Constrained
from rescrl_jax.model.cost_choice import options_of
from rescrl_jax.model.costs import Cost, recognised
from rescrl_jax.model.precision import on_device


def key_of_run(
    inputs: tuple[Constrained, Cost, Algorithm],
    metrics: Iterable[tuple[str, Callable[..., Any]]] = (),
    key: Array | None = None,
    start: Start | None = None,
    calls_host: bool = False,
) -> Hashable:
    """Equal for runs that one program can serve. `inputs` are the problem, cost and algorithm.

    The loop takes `steps` and `window` as arguments, so they count only if a step reads them.
    """
    problem, cost, algorithm = inputs
    if calls_host:  # which runs the algorithm's own Python
        code = jax.tree.structure(algorithm)
    elif not registry.is_built_in(algorithm) or any(map(_is_users, _functions(algorithm))):
        code = Trace(_traced_uses, inputs, key, start)
    else:
        counts = [name for name in ("steps", "window") if numeric_fields(algorithm).get(name)]
        defaults = [field.name for field, value in _functions(algorithm) if value is field.default]
        code = jax.tree.structure(with_settings(algorithm, dict.fromkeys(counts + defaults, 1)))
    judge_key = key_of_judge(problem, cost, metrics)
    return *judge_key, *map(type, layers(algorithm)), *method_of(algorithm).metrics, code


def key_of_judge(
    problem: Constrained, cost: Cost, metrics: Iterable[tuple[str, Callable[..., Any]]]
) -> tuple[Hashable, ...]:
    """The part of that which a certificate depends on."""
    traces = (
        (name, Trace(metric, solution_shapes(problem, Recording()))) for name, metric in metrics
    )
    costs = (recognised(one, len(problem.constraints)).code for one in options_of(cost))
    return *costs, *traces


def may_sample(algorithm: Algorithm) -> bool:
    """Whether it may need what each transition earns, and not only the expectations."""
    return not registry.is_built_in(algorithm) or setting_of(algorithm, "trajectories") is not None


def _functions(algorithm: Algorithm) -> Iterator[tuple[dataclasses.Field, object]]:
    """The settings that hold code: a schedule, an optimiser, a policy or a network."""
    for layer in layers(algorithm):
        for field in dataclasses.fields(layer):
            value = getattr(layer, field.name)
            if callable(value) or hasattr(value, "apply"):
                yield field, value


def _is_users(setting: tuple[dataclasses.Field, object]) -> bool:
    field, value = setting
    return callable(value.shape) if isinstance(value, Schedule) else value is not field.default


def _traced_uses(
    inputs: tuple[Constrained, Cost, Algorithm], key: Array | None, start: Start | None
) -> PyTree:
    """Run all the algorithm's code that the loop does, so that one trace covers it."""
    setup = loop.Setup.of(*on_device(inputs))
    method = setup.method
    first = loop.first_state(setup, key, start)
    # Behind the barrier, fields that start equal, or as a plain 0, can be told apart in the step.
    second = jax.lax.optimization_barrier(first)
    if method.iterates:
        second = setup.algorithm.step(setup.problem, setup.cost, second)
    # What the loop reads from the state may be a property or a hook, which is code too.
    views = second, method.averaged(second)
    read = [getattr(view, name, None) for view in views for name in Point._fields]
    readers = method.parameters, method.work, method.values_guess, *method.metrics.values()
    read += [reader(second) for reader in readers]
    subject = setup.kind.subject(method, second, jnp.int32(0))
    return first, second, read, subject, setup.kind.probe(method, second)


def learnt_shapes(problem: Constrained, cost: Cost, algorithm: Algorithm) -> PyTree:
    """Of the parameters that a run gives back, or None."""
    if not method_of(algorithm).may_learn:
        return None
    inputs = problem, cost, algorithm
    return jax.eval_shape(
        lambda inputs: loop.Setup.of(*on_device(inputs)).first_parameters(), inputs
    )
