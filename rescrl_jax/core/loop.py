"""The loop that drives every algorithm, for one run: `start`, `advance` and `finish`.

`solve` calls the three in a row. A sweep calls `advance` a stretch at a time, so that it can show
progress and drop finished runs. Where the stretches end does not change the numbers.

With a history or `stop_early`, the steps are cut into equal *blocks*, and each block ends with a
certificate. The *window* is the last `algorithm.window` steps, over which ξ's range is reported.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.hot_loop import repeat
from rescrl_jax.batching.lanes import any_run
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.codegen import evaluation as _kernel  # noqa: F401, which offers a GPU its own solve
from rescrl_jax.codegen import launch
from rescrl_jax.core.certificate import certify
from rescrl_jax.core.protocol import (
    STATIC,
    Algorithm,
    first_state,
    hooks_of,
    tolerance_of,
)
from rescrl_jax.core.recording import LOSSES, Recording
from rescrl_jax.core.solution import Average, History, Point, Solution, Status
from rescrl_jax.linalg.structure import for_one_kernel
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.interface import (
    by_rows,
    constraints_of,
    criterion_of,
    footprint_of,
    policy_shape,
    transitions_of,
    with_transitions,
    within_precision,
)
from rescrl_jax.model.policies import policy_of, with_reward
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost
from rescrl_jax.model.values import evaluate_rows


@pytree
@dataclass(frozen=True)
class Setup:
    """What stays the same through a run."""

    problem: Problem  # by rows
    cost: ScaledCost
    algorithm: Any
    code: Hashable = field(metadata=STATIC)  # so that an edited algorithm is traced again
    shape: tuple[int, ...] = field(metadata=STATIC)  # of a policy, as the user sees it
    optimum: Any = None  # if the loss is recorded

    @classmethod
    def of(
        cls,
        problem: Problem,
        cost: Cost,
        algorithm: Algorithm,
        code: Hashable = None,
        optimum: Array | None = None,
    ) -> "Setup":
        rows = by_rows(within_precision(problem))
        scaled = ScaledCost.of(rows, cost)
        return cls(rows, scaled, algorithm, code, policy_shape(problem), optimum)


class _Sums(NamedTuple):
    """Over the steps so far, for the averages."""

    visits: Array
    relaxation: Array
    multiplier: Array
    cost: Array


class Run(NamedTuple):
    """What changes from step to step."""

    state: PyTree  # the algorithm's own
    sums: _Sums | None
    # A range of ξ is kept as (the largest −ξ, the largest ξ), so that `maximum` merges two.
    window: Array  # (range, 2, constraint)
    block_range: Array  # (2, constraint) in the current block
    history: History | None
    steps: Array  # taken so far
    done: Array  # whether it has stopped early
    regret: Array | None = None  # the sum of the losses so far


# Of the hot loop: the algorithm's state, the sums, the regret, the largest −ξ and the largest ξ.
_Carry = tuple[PyTree, _Sums | None, Array | None, Array, Array]


def start(setup: Setup, recording: Recording, key: Array | None, point: Point | None = None) -> Run:
    if point is not None:
        policy = point.policy.reshape(setup.problem.reward.shape)
        point = Point(policy, setup.cost.project(point.relaxation), point.multiplier)
    with jax.default_matmul_precision("highest"):
        state = first_state(setup.algorithm, setup.problem, setup.cost, key, point)
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
    check_state(setup.problem, setup.algorithm, state)
    empty = jnp.full((2, len(state.relaxation)), -jnp.inf, float)
    sums = None
    if recording.average:
        sums = jax.tree.map(jnp.zeros_like, jax.eval_shape(_summands, setup, state))
    window = jnp.broadcast_to(empty, (recording.ranges, *empty.shape))
    regret = None if setup.optimum is None else jnp.zeros(())
    run = Run(
        state=state,
        sums=sums,
        window=window,
        block_range=empty,
        history=None,
        steps=jnp.int32(0),
        done=jnp.bool_(False),
        regret=regret,
    )
    if (records := recording.records) is None:
        return run

    def first_record(setup: Setup, run: Run) -> History:
        return _record(setup, recording, run, _certify(setup, run.state))

    shapes = jax.eval_shape(first_record, setup, run)
    history = jax.tree.map(lambda leaf: jnp.full((records, *leaf.shape), jnp.nan, float), shapes)
    return run._replace(history=history)


def advance(
    setup: Setup,
    recording: Recording,
    run: Run,
    span: tuple[Any, Any, Any],
    generated: bool = False,
) -> Run:
    """Take the steps of `span`: (begin, end, the window's first step). A batch must share it.

    With `generated` the hot loop is one GPU kernel, or else this raises `Untranslatable`.
    """
    hot_loop = functools.partial(_in_one_kernel if generated else _by_xla, setup)
    begin, end, window_start = (jnp.asarray(step, jnp.int32) for step in span)
    block = recording.block

    def to_next_pause(progress: tuple[Array, Run]) -> tuple[Array, Run]:
        """The hot loop keeps no records. It pauses at the window's start and a block's end."""
        now, run = progress
        until = jnp.where(now < window_start, jnp.minimum(end, window_start), end)
        if block:
            until = jnp.minimum(until, now + jnp.minimum(block - now % block, end - now))
        after = _take_steps(hot_loop, recording, run, now, until, in_window=now >= window_start)
        if block:
            close = functools.partial(_close_block, setup, recording, until)
            after = lax.cond(until % block == 0, close, lambda same: same, after)
        if recording.stop_early:
            # A run that has stopped is still stepped with its batch, so that work is thrown away.
            after = jax.tree.map(lambda old, new: jnp.where(run.done, old, new), run, after)
        return until, after

    def unfinished(progress: tuple[Array, Run]) -> Array:
        now, run = progress
        return (now < end) & any_run(~run.done)

    return lax.while_loop(unfinished, to_next_pause, (begin, run))[1]


def _by_xla(setup: Setup, carry: _Carry, count: Array) -> _Carry:
    return repeat(_step, setup, carry, count, footprint_of(setup.problem))


def _in_one_kernel(setup: Setup, carry: _Carry, count: Array) -> _Carry:
    transitions, layout, order = for_one_kernel(transitions_of(setup.problem))
    setup = dataclasses.replace(setup, problem=with_transitions(setup.problem, transitions))
    return launch.repeat(_step, layout, order, setup, carry, count)


def _take_steps(
    hot_loop: Callable[[_Carry, Array], _Carry],
    recording: Recording,
    run: Run,
    now: Array,
    until: Array,
    in_window: Array,
) -> Run:
    """Run the hot loop from `now` to `until`, and merge the range of ξ that it saw."""
    negated_min, largest = jnp.full_like(run.block_range, -jnp.inf)
    carry = (run.state, run.sums, run.regret, negated_min, largest)
    state, sums, regret, negated_min, largest = hot_loop(carry, until - now)
    seen = jnp.stack([negated_min, largest])
    block_range = jnp.maximum(run.block_range, seen)
    if recording.stop_early:
        # The window is a ring buffer of blocks, in which each overwrites the oldest.
        slot = now // recording.block % recording.ranges
        is_current = jnp.arange(recording.ranges, dtype=slot.dtype) == slot
        window = jnp.where(is_current[:, None, None], block_range[None], run.window)
    else:
        window = jnp.where(in_window, jnp.maximum(run.window, seen[None]), run.window)
    return Run(state, sums, window, block_range, run.history, until, run.done, regret)


def _close_block(setup: Setup, recording: Recording, now: Array, run: Run) -> Run:
    """Certify the state, for the history and for `stop_early`."""
    solution = _certify(setup, run.state)
    history = run.history
    if recording.records:
        index = now // recording.block - 1
        history = jax.tree.map(
            lambda rows, row: lax.dynamic_update_index_in_dim(rows, row, index, 0),
            history,
            _record(setup, recording, run, solution),
        )
    done = recording.stop_early & (solution.status != Status.NOT_CONVERGED.value)
    empty = jnp.full_like(run.block_range, -jnp.inf)
    return run._replace(block_range=empty, history=history, done=done)


class Ending(NamedTuple):
    """Where a run stands, before it is certified."""

    point: Point
    tolerance: Array
    relaxation_min: Array
    relaxation_max: Array
    steps_taken: Array

    def described(self, solution: Solution) -> Solution:
        """The point's certified solution, with the fields that describe the run."""
        return dataclasses.replace(
            solution,
            relaxation_min=self.relaxation_min,
            relaxation_max=self.relaxation_max,
            steps_taken=self.steps_taken,
        )


def ending(setup: Setup, run: Run) -> Ending:
    state = run.state
    work = hooks_of(setup.algorithm).work
    negated_min, largest = jnp.max(run.window, axis=0)
    return Ending(
        Point(state.policy, state.relaxation, state.multiplier),
        tolerance=jnp.asarray(tolerance_of(setup.algorithm), float),
        relaxation_min=jnp.minimum(-negated_min, state.relaxation),
        relaxation_max=jnp.maximum(largest, state.relaxation),
        steps_taken=work(state) if work else run.steps,
    )


def finish(setup: Setup, recording: Recording, run: Run) -> Solution:
    solution = ending(setup, run).described(_certify(setup, run.state))
    history = run.history
    if history is not None:
        steps = recording.block * jnp.arange(1, len(history.gap) + 1, dtype=jnp.int32)
        history = dataclasses.replace(history, step=steps)
    average = _average(setup, run) if recording.average else None
    return dataclasses.replace(solution, history=history, average=average)


def _step(setup: Setup, carry: _Carry) -> _Carry:
    """The body of the hot loop."""
    state, sums, regret, negated_min, largest = carry
    if sums is not None:
        sums = jax.tree.map(jnp.add, sums, _summands(setup, state))
    with jax.default_matmul_precision("highest"):
        state = setup.algorithm.step(setup.problem, setup.cost, state)
    if regret is not None:
        regret = regret + _loss(setup, state)
    negated_min = jnp.maximum(negated_min, -state.relaxation)
    largest = jnp.maximum(largest, state.relaxation)
    return state, sums, regret, negated_min, largest


def _loss(setup: Setup, state: PyTree) -> Array:
    """The optimum less Vr − h(ξ), at the best ξ ≤ Vg. Missing a hard limit is no gain."""
    guess = hooks_of(setup.algorithm).values_guess(state)
    evaluation = evaluate_rows(setup.problem, state.policy, guess)
    relaxation_cost = setup.cost.value(setup.cost.best_relaxation(evaluation.slack))
    return jnp.maximum(setup.optimum - evaluation.reward_value + relaxation_cost, 0)


def check_state(problem: Problem, algorithm: Algorithm, state: PyTree) -> None:
    by_constraint = (len(constraints_of(problem)),)
    shapes = {
        "policy": (problem.num_states, problem.num_actions),
        "relaxation": by_constraint,
        "multiplier": by_constraint,
    }
    for name, shape in shapes.items():
        if getattr(getattr(state, name, None), "shape", None) != shape:
            raise ValueError(
                f"the state of {type(algorithm).__name__} must have an array `{name}` "
                f"of shape {shape}"
            )


def _certify(setup: Setup, state: PyTree) -> Solution:
    point = (state.policy, state.relaxation, state.multiplier)
    guess = hooks_of(setup.algorithm).values_guess(state)
    solution = certify(setup.problem, setup.cost, point, tolerance_of(setup.algorithm), guess)
    return dataclasses.replace(solution, policy=solution.policy.reshape(setup.shape))


def _shared_fields(solution: Solution, kind: type) -> dict[str, Any]:
    names = (declared.name for declared in dataclasses.fields(kind))
    return {name: getattr(solution, name, None) for name in names}


def _record(setup: Setup, recording: Recording, run: Run, solution: Solution) -> History:
    fields = _shared_fields(solution, History)
    fields |= {"relaxation_min": -run.block_range[0], "relaxation_max": run.block_range[1]}
    if recording.averages:
        fields["average"] = dataclasses.replace(_average(setup, run), policy=None)  # type: ignore[arg-type]
    solution = dataclasses.replace(solution, steps_taken=run.steps)
    state_metrics = hooks_of(setup.algorithm).metrics
    metrics = {name: metric(run.state) for name, metric in state_metrics.items()}
    metrics |= {name: metric(solution) for name, metric in recording.metrics}
    if run.regret is not None:
        if taken := metrics.keys() & LOSSES:
            raise ValueError(f"the metric {taken.pop()!r} needs another name beside record_loss")
        metrics |= {"loss": _loss(setup, run.state), "regret": run.regret}
    for name, value in metrics.items():
        if jnp.shape(value):
            raise ValueError(
                f"the metric {name!r} has shape {jnp.shape(value)}, but must be one number"
            )
    fields["metrics"] = {name: jnp.asarray(value, float) for name, value in metrics.items()} or None
    if not recording.policies:
        fields["policy"] = None
    return History(**fields)


def _summands(setup: Setup, state: PyTree) -> _Sums:
    point = hooks_of(setup.algorithm).averaged(state)
    visits = criterion_of(setup.problem).occupancy(point.policy)
    return _Sums(visits, point.relaxation, point.multiplier, setup.cost.value(point.relaxation))


def _average(setup: Setup, run: Run) -> Average:
    """The policy with the mean occupancy measure, which acts greedily where that is 0."""
    problem = setup.problem
    tolerance = tolerance_of(setup.algorithm)
    mean = jax.tree.map(
        lambda total, initial: jnp.where(run.steps > 0, total / run.steps.astype(float), initial),
        run.sums,
        _summands(setup, run.state),
    )
    weights = with_reward(mean.multiplier)
    best = criterion_of(problem).best_response(weights, jnp.zeros(problem.num_states), 0).actions
    point = (policy_of(mean.visits, best), mean.relaxation, mean.multiplier)
    solution = certify(problem, setup.cost, point, tolerance)
    overrides = {"cost": mean.cost, "policy": solution.policy.reshape(setup.shape)}
    return Average(**_shared_fields(solution, Average) | overrides)
