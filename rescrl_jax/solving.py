"""One run, as a pure function."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.algorithms.recognition import key_of_run, learnt_shapes, may_sample
from rescrl_jax.algorithms.registry import default_algorithm
from rescrl_jax.algorithms.unused import Runs
from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.callback import call_host
from rescrl_jax.batching.derivatives import (
    closure_with_derivatives_of,
    with_derivatives_of,
    without_derivatives,
)
from rescrl_jax.batching.placement import devices_of
from rescrl_jax.batching.stored import stored_jit
from rescrl_jax.batching.user_code import Recognised, compiled_for, traces_in
from rescrl_jax.core import loop, whole_run
from rescrl_jax.core.devices import gpu_threshold
from rescrl_jax.core.kinds.registry import kind_of
from rescrl_jax.core.methods import DirectSolver, Method, checked_algorithm, method_of
from rescrl_jax.core.numpy_judge import MOST_NUMPY_SECONDS, NumpyJudge, numpy_seconds
from rescrl_jax.core.on_host import not_finite, run_on_host, solution_shapes
from rescrl_jax.core.parameters import flattened, layout_of, parameters_in, unflattened
from rescrl_jax.core.progress import counting, watching
from rescrl_jax.core.protocol import Algorithm
from rescrl_jax.core.recording import Metrics, Recording, RunOptions
from rescrl_jax.core.records import Callback
from rescrl_jax.core.settings import for_constraints
from rescrl_jax.core.solution import (
    Point,
    Solution,
    Start,
    in_threshold_units,
    with_float32_thresholds,
)
from rescrl_jax.core.starts import Learnt, start_for, trained_on, training_in
from rescrl_jax.core.stretches import RunData, finished_in_stretches
from rescrl_jax.model import checks
from rescrl_jax.model.constrained import Constrained, require_problem
from rescrl_jax.model.costs import Cost, NoRelaxation, checked_cost
from rescrl_jax.model.endless import EndlessError
from rescrl_jax.model.evaluation import checked_table
from rescrl_jax.model.labels import Labels
from rescrl_jax.model.matching import labels_of
from rescrl_jax.model.memory import require_memory
from rescrl_jax.model.precision import (
    in_float64,
    is_transformed,
    on_device,
    rounded,
    would_lose_digits,
)
from rescrl_jax.model.problem import Problem


def solve(
    problem: Constrained,
    cost: Cost | None = None,
    algorithm: Algorithm | DirectSolver | None = None,
    *,
    record_every: int | None = None,
    average: bool = False,
    stop_early: bool = False,
    key: Array | None = None,
    progress: Callable[[float], None] | bool = False,
    start: object = None,
    record_average: bool = False,
    metrics: Metrics | None = None,
    record_loss: bool = False,
    callback: Callback | None = None,
) -> Solution:
    """Maximise Vr(ρ) − h(ξ) subject to Vg ≥ ξ, over the policy and the relaxation together.

    It works under `jax.jit`, `jax.vmap` and `jax.grad`. Outside those it computes in float64,
    unless it trains a network. The answer is in JAX's current precision.

    Args:
        problem: a CMDP or an Environment.
        cost: the cost h of relaxing. The default is `NoRelaxation()`.
        algorithm: the default is `Exact()`.
        record_every: keep a `history` of every so many steps.
        average: also give Theorem 3's averages.
        stop_early: stop once the certificate holds. It is checked at every record, or else
            every 100 steps.
        key: for a random first policy, and any other randomness of the algorithm.
        progress: show how far a long run has got. A function is called with the fraction of the
            steps that have been taken, or with the gap of a direct solver on the host.
        start: an earlier solution, or anything with its `policy`, `relaxation` and `multiplier`,
            as a warm start. It is matched to the problem by its labels. Steps, schedules
            and averages are counted anew.
        record_average: keep the averages so far in `history.average`.
        metrics: JAX functions from a record's `Solution` to a number, for `history.metrics`.
        record_loss: keep `history.loss` and `history.regret`, against `Exact`'s optimum. They
            are NaN if it finds none. It takes one more evaluation in every step.
        callback: called with a flat dict for each record, as soon as it is made.

    >>> import rescrl_jax as rc
    >>> solution = rc.solve(rc.problems.three_locations(), rc.QuadraticCost(alpha=0.08))
    >>> [round(float(x), 3) for x in solution.relaxation]
    [-5.555, -4.629]
    """
    require_problem(problem)
    if problem.is_stack:
        raise ValueError("the problem is a stack of problems: call `solve` under jax.vmap")
    cost = checked_cost(NoRelaxation() if cost is None else cost, problem.constraint_names)
    algorithm = checked_algorithm(default_algorithm() if algorithm is None else algorithm)
    algorithm = for_constraints(algorithm, problem.constraint_names)
    kind, method = kind_of(problem), method_of(algorithm)
    kind.require_served(method)
    method.require_cost(cost)
    method.require_start(start is not None)
    options = RunOptions(
        record_every, average, stop_early, record_average, metrics, record_loss, callback
    ).checked()
    options.require_served(problem)
    checks.require_key(key)
    given = {"record_every": record_every, "stop_early": stop_early, "start": start, "key": key}
    Runs([problem], [cost], [algorithm]).warn_of_unused(given)
    recording = options.recording(method)
    require_memory(
        8 * (recording.numbers(problem) + kind.numbers_held(method)),
        f"a run of {method.steps:,} steps",
        "Use a larger record_every, a shorter window, or fewer or smaller samples",
    )
    solution = _solved((problem, cost, algorithm), options, key, start, progress)
    training = None if solution.parameters is None else kind.training().text
    notes = problem.notes
    labels = Labels(notes.state_names, notes.action_names, problem.constraint_names, training)
    if problem.policy_shape is None:
        labels = dataclasses.replace(labels, units=_signs_and_steps(problem))
    return in_threshold_units(problem, solution).replace(labels=labels)


def _signs_and_steps(problem: Constrained) -> str:
    """As a Dataset's attribute `constraint_units` has them."""
    facts = {
        rule.name: {"sign": rule.sign, "steps": problem.horizon if rule.per_step else 1}
        for rule in problem.constraints.rules
    }
    return json.dumps(facts)


def _solved(
    inputs: tuple[Constrained, Cost, Algorithm],
    options: RunOptions,
    key: Array | None,
    start: object,
    progress: Callable[[float], None] | bool,
) -> Solution:
    problem, _, algorithm = inputs
    kind, method = kind_of(problem), method_of(algorithm)
    recording = options.recording(method)
    traced = checks.is_traced((inputs, key, start))
    solver = kind.host_solver(method, None if traced else 1)
    if solver and not traced:
        with watching(progress) as watch:
            dtype = jnp.result_type(float)
            found = run_on_host(solver, in_float64(inputs), recording, dtype, watch)
        return found.mapped(jax.device_put)
    is_compiled_whole = traced or is_transformed() or not method.steps
    if is_compiled_whole and options.callback and method.steps:
        raise ValueError("callback cannot be called under jax.jit, vmap or grad. Use `sweep`.")
    if is_compiled_whole and progress:
        message = "progress has no effect: the run is one compiled call. `sweep` can show a bar."
        warnings.warn(message, stacklevel=3)
    kind.require_solvable()
    static = _StaticOptions(recording, calls_host=solver is not None)
    listeners = _Watchers(not is_compiled_whole and progress, options.callback)
    run = functools.partial(
        _compiled_run, static, inputs, key, start, options.record_loss, listeners
    )
    if kind.is_neural(method) or not would_lose_digits():
        return run()
    with jax.enable_x64(True):
        found = jax.device_get(run())
    return rounded(with_float32_thresholds(problem, _with_gap_for_float32(found)))


def _compiled_run(
    options: _StaticOptions,
    inputs: tuple[Constrained, Cost, Algorithm],
    key: Array | None,
    start: object,
    record_loss: bool,
    listeners: _Watchers,
) -> Solution:
    problem, cost, algorithm = inputs
    method = method_of(algorithm)
    steps = method.steps
    span = np.array([0, steps, steps - method.window], np.int32) if steps else None
    bare = problem.unlabelled(may_sample(algorithm))
    shapes = learnt_shapes(bare, cost, algorithm)
    point = None if start is None else _checked_start(problem, method, start, shapes)
    metrics = options.recording.metrics
    code = key_of_run((bare, cost, algorithm), metrics, key, point, options.calls_host)
    known = Recognised.of((cost, algorithm), code)
    optimum = _optimum(problem, cost) if record_loss and steps else None
    with _placed(problem, method, (inputs, key, point)), problem.session() as session:
        bare = bare.within(session.number) if session else bare
        data = on_device(RunData(bare, known, point, optimum, key=None))._replace(key=key)
        if session or (steps and any(listeners)):
            with counting(listeners.progress) as show:

                def watch(fraction: float) -> None:
                    if session:
                        session.check()
                    show(fraction)

                solution = finished_in_stretches(data, options.recording, watch, listeners.callback)
        elif _suits_numpy(options.recording, bare, known) and optimum is None:
            iterates = compiled_for(known.code, _unjudged, options.recording)(data, span)
            judge = NumpyJudge(cast(Problem, bare), cost)
            solution = whole_run.finished_in_numpy(judge, options.recording, iterates)
            solution = jax.device_put(solution)
        else:
            solution = _program(options, problem, known, data)(data, span)
    if shapes is None:
        return solution
    return solution.replace(parameters=unflattened(solution.parameters, shapes))


def _suits_numpy(recording: Recording, problem: Constrained, known: Recognised) -> bool:
    """Whether NumPy should certify the run, so that only its steps are compiled."""
    cost, algorithm = known.tree
    is_plain = method_of(algorithm).steps > 0 and not (recording.stop_early or recording.metrics)
    is_plain &= kind_of(problem).has_certificate and jnp.result_type(float) == jnp.float64
    if not is_plain or is_transformed():
        return False
    records = recording.records or 0
    table = cast(Problem, problem)
    seconds = numpy_seconds(table, cost, recording, runs=1, records=records, calls=1)
    return seconds < MOST_NUMPY_SECONDS


def _program(
    options: _StaticOptions, problem: Constrained, known: Recognised, arguments: PyTree
) -> Callable[..., Solution]:
    """`_run`, compiled, with whatever derivatives the method has."""
    method = method_of(known.tree[1])
    if method.tangent_of:
        return compiled_for(known.code, _optimum_with_derivatives, options)
    program = compiled_for(known.code, _run, options)
    traces = list(traces_in(known.code))
    is_closure = any(trace.reads_tracers for trace in traces)
    if not (is_closure or checks.is_traced(arguments)):
        return program
    if options.calls_host or not (method.is_differentiable and kind_of(problem).has_certificate):
        return without_derivatives(
            f"{method.name} cannot be differentiated: it has no derivative rule. To hold its "
            "solution constant, apply jax.lax.stop_gradient to its inputs."
        )(program)
    fixed = _differentiable_run, options.recording, method.steps, int(method.window)
    may_be_edited = any(trace.has_custom_derivatives for trace in traces)
    twin = stored_jit(*fixed) if may_be_edited else compiled_for(known.code, *fixed)
    if is_closure:
        return closure_with_derivatives_of(twin, program)
    return with_derivatives_of(twin)(program)


def _with_gap_for_float32(solution: Solution) -> Solution:
    """The status stays that of the float64 answer, and the gap grows to cover its rounding."""
    priced = solution.multiplier @ abs(solution.constraint_values)
    size = abs(solution.reward_value) + priced + abs(np.nan_to_num(solution.objective, neginf=0))
    return solution.replace(gap=solution.gap + 2 * np.finfo(np.float32).eps * size)


def _optimum(problem: Constrained, cost: Cost) -> Array:
    best = solve(problem, cost)
    return jnp.where(best.is_optimal, best.objective, jnp.nan)


def _placed(
    problem: Constrained, method: Method, inputs: PyTree
) -> contextlib.AbstractContextManager[Any]:
    """One run of a small problem stays on the CPU, unless the user has chosen a device."""
    is_chosen = checks.is_traced(inputs) or jax.default_device.value is not None
    if is_chosen or jax.default_backend() == "cpu" or not (cpus := devices_of("cpu")):
        return contextlib.nullcontext()
    is_committed = any(getattr(leaf, "committed", False) for leaf in jax.tree.leaves(inputs))
    stays_on_cpu = not is_committed and gpu_threshold(problem, method, cores=1) > 1
    return jax.default_device(cpus[0]) if stays_on_cpu else contextlib.nullcontext()


def _checked_start(problem: Constrained, method: Method, start: Any, shapes: PyTree) -> Start:
    """`shapes` are those of the algorithm's own parameters, if it has any."""
    has_table = problem.policy_shape is not None
    if not all(hasattr(start, name) for name in Point._fields[0 if has_table else 1 :]):
        raise ValueError("start must be a Solution, or have its policy, relaxation and multiplier")
    duals = [checks.as_floats(getattr(start, name), name) for name in Point._fields[1:]]
    if duals[0].ndim != 1 or duals[0].shape != duals[1].shape:
        raise ValueError(
            f"the start is not one run with the constraints {problem.constraint_names}"
        )
    policy: Any = checked_table(cast(Problem, problem), start) if has_table else None
    labels = labels_of(start)
    learnt = None
    if shapes is not None and jax.tree.leaves(parameters := parameters_in(start)):
        training = training_in(trained_on(start), labels)
        learnt = Learnt(flattened(parameters), [layout_of(parameters)], [training])  # type: ignore[arg-type]
        learnt = learnt if learnt.fit(problem, shapes) else None
    point = start_for(problem, method, labels, Point(policy, *duals), learnt, shapes)
    checks.finite(point.relaxation, "the start's relaxation")
    checks.non_negative(point.multiplier, "the start's multiplier")
    return point


class _StaticOptions(NamedTuple):
    """What a compiled run depends on, besides the structure of its arguments."""

    recording: Recording
    calls_host: bool


class _Watchers(NamedTuple):
    progress: Callable[[float], None] | bool
    callback: Callback | None


def _run(options: _StaticOptions, data: RunData, span: Array | None) -> Solution:
    if options.calls_host:
        return _call_host(options, data.problem, data.method)
    recording = options.recording
    return whole_run.finished(data.setup, recording, data.first_run(recording), span)


def _unjudged(recording: Recording, data: RunData, span: Array) -> loop.Iterate:
    return whole_run.unjudged(data.setup, recording, data.first_run(recording), span)


def _differentiable_run(
    recording: Recording, steps: int, window: int, data: RunData, span: Array | None
) -> Solution:
    """`_run` with its counts of steps compiled in, in place of `span`."""
    setup = dataclasses.replace(data.setup, differentiable=True)
    run = loop.start(setup, recording, data.key, data.point)
    return whole_run.finished_differentiably(setup, recording, run, steps, window)


def _call_host(options: _StaticOptions, problem: Constrained, method: Recognised) -> Solution:
    """For traced input. Each run of a `vmap` is solved in turn."""
    dtype = jnp.result_type(float)
    shapes = solution_shapes(problem, options.recording)

    def run(problem: Problem, method: Recognised) -> Solution:
        cost, algorithm = method.tree
        solver = kind_of(problem).host_solver(method_of(algorithm), None)
        assert solver is not None
        numbers = in_float64((problem, cost, algorithm))
        try:
            return run_on_host(solver, numbers, options.recording, dtype, lambda gap: None)
        except EndlessError:  # which a traced program cannot raise
            return not_finite(shapes)

    return call_host(run, shapes, problem, method)


def _with_tangent(
    options: _StaticOptions, inputs: PyTree, tangents: PyTree
) -> tuple[Solution, Solution]:
    solution = _optimum_with_derivatives(options, *inputs)
    tangent_of: Any = method_of(inputs[0].method.tree[1]).tangent_of
    return solution, tangent_of(solution, _problem_and_cost(inputs), _problem_and_cost(tangents))


def _problem_and_cost(inputs: PyTree) -> tuple[Problem, Cost]:
    """Of `_run`'s arguments, or of their tangents, the two that derivatives are taken for."""
    data, _span = inputs
    cost, _algorithm = data.method.tree
    return data.problem, cost


_optimum_with_derivatives = jax.custom_jvp(_run, nondiff_argnums=(0,))
_optimum_with_derivatives.defjvp(_with_tangent)
