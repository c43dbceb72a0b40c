"""The loop that drives every algorithm, for one run: `start`, `advance` and `finish`.

`solve` calls the three in a row. A sweep calls `advance` a stretch at a time, so that it can show
progress and drop finished runs. Where the stretches end does not change the numbers.
"""

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.batching.hot_loop import repeat
from rescrl_jax.batching.lanes import any_run
from rescrl_jax.batching.pytrees import code_of, pytree
from rescrl_jax.core.certificate import certify
from rescrl_jax.core.protocol import STATIC, hooks_of, steps_of, tolerance_of, window_of
from rescrl_jax.core.solution import Average, History, Solution, Status
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.interface import constraints_of, criterion_of, footprint_of, within_precision
from rescrl_jax.model.policies import policy_of, with_reward
from rescrl_jax.model.scaled_cost import ScaledCost

CHECK_EVERY = 100  # steps between checks for `stop_early`, unless a history sets the pace


@dataclass(frozen=True)
class Recording:
    """What is kept along the way. It fixes the shapes, so it is static."""

    block: int  # steps between certificates, or 0 for none
    records: int | None  # the history's length, or None for no history
    policies: bool  # in the history
    average: bool
    stop_early: bool
    ranges: int  # of ξ, that make up the window

    @classmethod
    def plan(
        cls,
        algorithm: Any,
        record_every: int | None,
        average: bool,
        stop_early: bool,
        policies: bool = False,
    ) -> "Recording":
        steps = steps_of(algorithm)
        block = record_every or (CHECK_EVERY if stop_early else 0)
        # A last block that is cut short takes a place too.
        ranges = -(-int(window_of(algorithm)) // block) + (steps % block > 0) if stop_early else 1
        records = steps // record_every if record_every else None
        return cls(block, records, policies, bool(average), bool(stop_early), ranges)

    def numbers(self, problem: CMDP) -> int:
        """About how many numbers one run holds for this, with the copies that a loop makes."""
        count = len(problem.constraint_names)
        record = 5 + 5 * count + problem.reward.size * self.policies
        return 3 * (self.records or 0) * record + 6 * self.ranges * count


@pytree
@dataclass(frozen=True)
class Setup:
    problem: CMDP
    cost: ScaledCost
    algorithm: Any
    code: Hashable = field(metadata=STATIC)  # so that the loop's own `jit`s tell algorithms apart

    @classmethod
    def of(cls, problem: CMDP, cost: Cost, algorithm: Any) -> "Setup":
        problem = within_precision(problem)
        return cls(problem, ScaledCost.of(problem, cost), algorithm, code_of(algorithm))


class _Sums(NamedTuple):
    visits: Array
    relaxation: Array
    multiplier: Array
    cost: Array


class Run(NamedTuple):
    state: Any
    sums: _Sums | None
    # A range of ξ is kept as (the largest −ξ, the largest ξ), so that `maximum` merges two.
    window: Array  # (range, 2, constraint)
    block: Array  # (2, constraint) since the last certificate
    history: History | None
    steps: Array
    done: Array


def start(setup: Setup, recording: Recording, key: Array | None) -> Run:
    with jax.default_matmul_precision("highest"):
        state = setup.algorithm.init(setup.problem, setup.cost, key)
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
    _check_state(setup, state)
    empty = jnp.full((2, len(state.relaxation)), -jnp.inf, float)
    sums = history = None
    if recording.average:
        sums = jax.tree.map(jnp.zeros_like, jax.eval_shape(_contribution, setup, state))
    if (records := recording.records) is not None:
        record = _record(jax.eval_shape(_certify, setup, state), empty, recording)
        history = jax.tree.map(lambda x: jnp.full((records, *x.shape), jnp.nan, float), record)
    window = jnp.broadcast_to(empty, (recording.ranges, *empty.shape))
    return Run(state, sums, window, empty, history, jnp.int32(0), jnp.bool_(False))


def advance(setup: Setup, recording: Recording, run: Run, span: tuple[Any, Any, Any]) -> Run:
    """Take steps `begin` to `end`. `span` also has the window's first step, and runs share it."""
    begin, end, window_start = (jnp.asarray(step, jnp.int32) for step in span)
    block = recording.block

    def stretch(progress: tuple[Array, Run]) -> tuple[Array, Run]:
        now, run = progress
        until = jnp.where(now < window_start, jnp.minimum(end, window_start), end)
        if block:
            until = jnp.minimum(until, now + jnp.minimum(block - now % block, end - now))
        empty = jnp.full_like(run.block, -jnp.inf)
        carry = (run.state, run.sums, *empty)
        state, sums, *ends = repeat(_step, setup, carry, until - now, footprint_of(setup.problem))
        seen = jnp.stack(ends)
        since = jnp.maximum(run.block, seen)
        if recording.stop_early:
            slot = jnp.arange(recording.ranges) == now // block % recording.ranges
            window = jnp.where(slot[:, None, None], since[None], run.window)
        else:
            window = jnp.where(now >= window_start, jnp.maximum(run.window, seen[None]), run.window)
        after = Run(state, sums, window, since, run.history, until, run.done)
        if block:
            after = lax.cond(
                until % block == 0, lambda r: close_block(r, until), lambda r: r, after
            )
        if recording.stop_early:
            after = jax.tree.map(lambda old, new: jnp.where(run.done, old, new), run, after)
        return until, after

    def close_block(run: Run, now: Array) -> Run:
        solution, history = _certify(setup, run.state), run.history
        if recording.records:
            record = _record(solution, run.block, recording)
            history = jax.tree.map(
                lambda rows, row: lax.dynamic_update_index_in_dim(rows, row, now // block - 1, 0),
                history,
                record,
            )
        done = recording.stop_early & (solution.status != Status.NOT_CONVERGED.value)
        return run._replace(block=jnp.full_like(run.block, -jnp.inf), history=history, done=done)

    def unfinished(progress: tuple[Array, Run]) -> Array:
        return (progress[0] < end) & any_run(~progress[1].done)

    return lax.while_loop(unfinished, stretch, (begin, run))[1]


def finish(setup: Setup, recording: Recording, run: Run) -> Solution:
    solution, history = _certify(setup, run.state), run.history
    if history is not None:
        steps = recording.block * jnp.arange(1, len(history.gap) + 1, dtype=jnp.int32)
        history = dataclasses.replace(history, step=steps)
    negated_min, largest = jnp.max(run.window, axis=0)
    return dataclasses.replace(
        solution,
        relaxation_min=jnp.minimum(-negated_min, solution.relaxation),
        relaxation_max=jnp.maximum(largest, solution.relaxation),
        steps_taken=work(run.state) if (work := hooks_of(setup.algorithm).work) else run.steps,
        history=history,
        average=_average(setup, run) if recording.average else None,
    )


def _step(setup: Setup, carry: tuple[Any, ...]) -> tuple[Any, ...]:
    state, sums, negated_min, largest = carry
    if sums is not None:
        sums = jax.tree.map(jnp.add, sums, _contribution(setup, state))
    with jax.default_matmul_precision("highest"):
        state = setup.algorithm.step(setup.problem, setup.cost, state)
    relaxation = state.relaxation
    return state, sums, jnp.maximum(negated_min, -relaxation), jnp.maximum(largest, relaxation)


def _check_state(setup: Setup, state: Any) -> None:
    problem = setup.problem
    count = (len(constraints_of(problem)),)
    shapes = {"policy": problem.reward.shape, "relaxation": count, "multiplier": count}
    for name, shape in shapes.items():
        if getattr(getattr(state, name, None), "shape", None) != shape:
            raise ValueError(
                f"the state of {type(setup.algorithm).__name__} must have an array `{name}` "
                f"of shape {shape}"
            )


def _certify(setup: Setup, state: Any) -> Solution:
    point = (state.policy, state.relaxation, state.multiplier)
    guess = hooks_of(setup.algorithm).values_guess(state)
    return certify(setup.problem, setup.cost, point, tolerance_of(setup.algorithm), guess)


def _shared_fields(solution: Solution, kind: type) -> dict[str, Any]:
    names = (own.name for own in dataclasses.fields(kind))
    return {name: getattr(solution, name, None) for name in names}


def _record(solution: Solution, seen: Array, recording: Recording) -> History:
    fields = _shared_fields(solution, History)
    fields |= {"relaxation_min": -seen[0], "relaxation_max": seen[1]}
    return History(**fields if recording.policies else fields | {"policy": None})


def _contribution(setup: Setup, state: Any) -> _Sums:
    point = hooks_of(setup.algorithm).averaged(state)
    visits = criterion_of(setup.problem).occupancy(point.policy)
    return _Sums(visits, point.relaxation, point.multiplier, setup.cost.value(point.relaxation))


def _average(setup: Setup, run: Run) -> Average:
    problem, tolerance = setup.problem, tolerance_of(setup.algorithm)
    mean = jax.tree.map(
        lambda total, only: jnp.where(run.steps > 0, total / run.steps.astype(float), only),
        run.sums,
        _contribution(setup, run.state),
    )
    weights = with_reward(mean.multiplier)
    best = criterion_of(problem).best_response(weights, jnp.zeros(problem.num_states), 0).actions
    point = (policy_of(mean.visits, best), mean.relaxation, mean.multiplier)
    solution = certify(problem, setup.cost, point, tolerance)
    return Average(**_shared_fields(solution, Average) | {"cost": mean.cost})
