"""The loop that steps every algorithm, for one run: `start`, and then `take_steps`.

It judges nothing. It gives back `Iterate`s, which `judging.py` turns into records and answers.
`whole_run.py` does all that in one program for `solve`. A sweep calls `advance` a stretch at a
time, so that it can show progress and drop finished runs. Where the stretches end does not change
the numbers.

With a history or `stop_early`, the steps are cut into equal *blocks*, and each block ends with an
iterate. The *window* is the last `algorithm.window` steps, over which ξ's range is reported.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.aliases import PyTree, Scalar
from rescrl_jax.batching.hot_loop import repeat
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.codegen import launch
from rescrl_jax.codegen.evaluation import offer_solve_kernel
from rescrl_jax.core.kinds.kind import Kind, Subject
from rescrl_jax.core.kinds.registry import kind_of
from rescrl_jax.core.methods import Method, method_of, require_array
from rescrl_jax.core.parameters import flattened, unflattened
from rescrl_jax.core.protocol import STATIC, Algorithm
from rescrl_jax.core.recording import LOSSES, SPENT, Recording
from rescrl_jax.core.solution import (
    LearnedPoint,
    Point,
    Start,
)
from rescrl_jax.linalg.neighbours import Untranslatable
from rescrl_jax.linalg.structure import for_one_kernel
from rescrl_jax.model.constrained import Constrained
from rescrl_jax.model.cost_choice import for_chosen, for_each_option
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.scaled_cost import ScaledCost
from rescrl_jax.model.values import evaluate_rows


@pytree
@dataclass(frozen=True)
class Setup:
    """What stays the same through a run."""

    problem: Any  # a `Constrained`, by rows
    cost: ScaledCost  # or a `CostChoice` of them, if the method `shares`
    algorithm: Any
    code: Hashable = field(metadata=STATIC)  # so that an edited algorithm is traced again
    shape: tuple[int, ...] | None = field(metadata=STATIC)  # of a policy, as the user sees it
    optimum: Array | None = None  # if the loss is recorded
    judging_key: Array | None = None
    differentiable: bool = field(default=False, metadata=STATIC)

    @classmethod
    def of(
        cls,
        problem: Constrained,
        cost: Cost,
        algorithm: Algorithm,
        code: Hashable = None,
        optimum: Array | None = None,
        key: Array | None = None,
    ) -> "Setup":
        offer_solve_kernel()
        rows = problem.within_precision().by_rows()
        scaled = for_each_option(functools.partial(ScaledCost.of, rows), cost)
        judging_key = kind_of(problem).judging_key(key)
        return cls(rows, scaled, algorithm, code, problem.policy_shape, optimum, judging_key)

    @property
    def kind(self) -> Kind:
        return kind_of(self.problem)

    @property
    def method(self) -> Method:
        return method_of(self.algorithm)

    def first_parameters(self) -> PyTree:
        """For their shapes, which no key changes."""
        state = self.method.first_state(self.problem, self.cost, jax.random.PRNGKey(0), None)
        return self.method.parameters(state)


class Sums(NamedTuple):
    """Over the steps so far, for the averages."""

    visits: Array
    relaxation: Array
    multiplier: Array
    cost: Array


class Run(NamedTuple):
    """What changes from step to step."""

    state: PyTree  # the algorithm's own
    sums: Sums | None
    # A range of ξ is kept as (the largest −ξ, the largest ξ), so that `maximum` merges two.
    window: Array  # (range, 2, constraint)
    block_range: Array  # (2, constraint) in the current block
    steps: Array  # taken so far
    regret: Array | None = None  # the sum of the losses so far


class Iterate(NamedTuple):
    """All that is reported of a run at one step, before it is judged."""

    subject: Subject
    window_min: Array  # of ξ
    window_max: Array
    block_min: Array
    block_max: Array
    steps_taken: Array
    parameters: Array | None  # as one vector
    mean: Sums | None
    metrics: dict[str, Array]  # the algorithm's own, and the regret


# Of the hot loop: the algorithm's state, the sums, the regret, the largest −ξ and the largest ξ.
Carry = tuple[PyTree, Sums | None, Array | None, Array, Array]


def _fitted_start(setup: Setup, point: Start) -> Start:
    """With its policy by rows, its ξ within Ξ, and its vector of parameters as their pytree."""
    policy = point.policy.reshape(-1, setup.shape[-1]) if setup.shape else point.policy
    relaxation = for_chosen(lambda cost: cost.project(point.relaxation), setup.cost)
    fitted = Point(policy, relaxation, point.multiplier)
    if not isinstance(point, LearnedPoint):
        return fitted
    shapes = jax.eval_shape(Setup.first_parameters, setup)
    return LearnedPoint(*fitted, unflattened(point.parameters, shapes))


def first_state(setup: Setup, key: Array | None, point: Start | None) -> PyTree:
    method, kind = setup.method, setup.kind
    point = point and _fitted_start(setup, point)
    with jax.default_matmul_precision("highest"):
        state = method.first_state(setup.problem, setup.cost, kind.first_key(key), point)
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
    kind.check_state(method, state)
    for name in ("relaxation", "multiplier"):
        require_array(method, state, name, (len(setup.problem.constraints),))
    return state


def start(setup: Setup, recording: Recording, key: Array | None, point: Start | None = None) -> Run:
    state = first_state(setup, key, point)
    empty = jnp.full((2, len(state.relaxation)), -jnp.inf, float)
    sums = None
    if recording.average:
        sums = jax.tree.map(jnp.zeros_like, jax.eval_shape(_summands, setup, state))
    window = jnp.broadcast_to(empty, (recording.ranges, *empty.shape))
    regret = None if setup.optimum is None else jnp.zeros(())
    return Run(state, sums, window, block_range=empty, steps=jnp.int32(0), regret=regret)


def advance(
    setup: Setup,
    recording: Recording,
    run: Run,
    span: Array | tuple[int, int, int],
    generated: bool = False,
) -> tuple[Run, Iterate]:
    """Take the steps of `span`: (begin, end, the window's first step). A batch must share it.

    It also gives an iterate for each block that it works on, in the first of `recording.slots`.
    With `generated` the hot loop is one GPU kernel, or else this raises `Untranslatable`.
    """
    begin, end, window_start = (jnp.asarray(number, jnp.int32) for number in span)
    if not (block := recording.block):
        run = take_steps(setup, recording, run, begin, end, window_start, generated)
        return run, jax.tree.map(lambda leaf: leaf[None], iterate_of(setup, run))

    def to_end_of_block(carry: tuple[Array, Run, Iterate]) -> tuple[Array, Run, Iterate]:
        now, run, iterates = carry
        until = now + jnp.minimum(block - now % block, end - now)
        run = take_steps(setup, recording, run, now, until, window_start, generated)
        iterates = with_slot(iterates, now // block - begin // block, iterate_of(setup, run))
        emptied = jnp.where(until % block == 0, -jnp.inf, run.block_range)
        return until, run._replace(block_range=emptied), iterates

    first = begin, run, empty_slots(jax.eval_shape(iterate_of, setup, run), recording.slots)
    return lax.while_loop(lambda carry: carry[0] < end, to_end_of_block, first)[1:]


def empty_slots(shapes: PyTree, slots: int) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros((slots, *leaf.shape), leaf.dtype), shapes)


def with_slot(slots: PyTree, number: Array, values: PyTree) -> PyTree:
    return jax.tree.map(
        lambda rows, row: lax.dynamic_update_index_in_dim(rows, row, number, 0), slots, values
    )


def with_new_block(run: Run) -> Run:
    return run._replace(block_range=jnp.full_like(run.block_range, -jnp.inf))


def take_steps(
    setup: Setup,
    recording: Recording,
    run: Run,
    begin: Array,
    end: Array,
    window_start: Array,
    generated: bool = False,
) -> Run:
    """Within one block. The hot loop keeps no records, so it pauses at the window's start."""
    hot_loop = _in_one_kernel if generated else _by_xla

    def to_next_pause(progress: tuple[Array, Run]) -> tuple[Array, Run]:
        now, run = progress
        until = jnp.where(now < window_start, jnp.minimum(end, window_start), end)
        carry = hot_loop(setup, carry_of(run), until - now)
        return until, after(recording, run, carry, until, in_window=now >= window_start)

    return lax.while_loop(lambda progress: progress[0] < end, to_next_pause, (begin, run))[1]


def _by_xla(setup: Setup, carry: Carry, count: Array) -> Carry:
    if setup.kind.is_neural(setup.method):
        return lax.fori_loop(0, count, lambda _, carry: step(setup, carry), carry)
    return repeat(step, setup, carry, count, setup.problem.footprint)


def _in_one_kernel(setup: Setup, carry: Carry, count: Array) -> Carry:
    if setup.kind.is_neural(setup.method):
        raise Untranslatable("a neural network")
    transitions, layout, order = for_one_kernel(setup.problem.kernel)
    setup = dataclasses.replace(
        setup, problem=dataclasses.replace(setup.problem, kernel=transitions)
    )
    return launch.repeat(step, layout, order, setup, carry, count)


def carry_of(run: Run) -> Carry:
    negated_min, largest = jnp.full_like(run.block_range, -jnp.inf)
    return run.state, run.sums, run.regret, negated_min, largest


def after(recording: Recording, run: Run, carry: Carry, until: Array, in_window: Array) -> Run:
    """The run once the hot loop has reached step `until`, with the range of ξ that it saw."""
    state, sums, regret, negated_min, largest = carry
    seen = jnp.stack([negated_min, largest])
    block_range = jnp.maximum(run.block_range, seen)
    if recording.stop_early:
        # The window is a ring buffer of blocks, in which each overwrites the oldest.
        slot = (until - 1) // recording.block % recording.ranges
        is_current = jnp.arange(recording.ranges, dtype=slot.dtype) == slot
        window = jnp.where(is_current[:, None, None], block_range[None], run.window)
    else:
        window = jnp.where(in_window, jnp.maximum(run.window, seen[None]), run.window)
    return Run(state, sums, window, block_range, until, regret)


def iterate_of(setup: Setup, run: Run) -> Iterate:
    method, state = setup.method, run.state
    subject = setup.kind.subject(method, state, run.steps)
    if subject.policy is not None:
        subject = subject._replace(policy=subject.policy.reshape(setup.shape))
    metrics = {name: metric(state) for name, metric in method.metrics.items()}
    if run.regret is not None:
        if taken := metrics.keys() & LOSSES:
            raise ValueError(f"the metric {taken.pop()!r} needs another name beside record_loss")
        metrics["regret"] = run.regret
    negated_min, largest = jnp.max(run.window, axis=0)
    work = method.work(state)
    return Iterate(
        subject,
        window_min=jnp.minimum(-negated_min, state.relaxation),
        window_max=jnp.maximum(largest, state.relaxation),
        block_min=-run.block_range[0],
        block_max=run.block_range[1],
        steps_taken=run.steps if work is None else jnp.asarray(work),
        parameters=flattened(method.parameters(state)),
        mean=run.sums and _mean(run),
        metrics=checked_metrics(metrics),
    )


def checked_metrics(metrics: Mapping[str, Scalar]) -> dict[str, Array]:
    for name, value in metrics.items():
        if name != SPENT and (shape := jnp.shape(value)):
            raise ValueError(f"the metric {name!r} has shape {shape}, but must be one number")
    return {name: jnp.asarray(value, float) for name, value in metrics.items()}


def step(setup: Setup, carry: Carry) -> Carry:
    """The body of the hot loop."""
    state, sums, regret, negated_min, largest = carry
    if sums is not None:
        sums = jax.tree.map(jnp.add, sums, _summands(setup, state))
    with jax.default_matmul_precision("highest"):
        state = setup.algorithm.step(setup.problem, setup.cost, state)
    if regret is not None:
        values = evaluate_rows(setup.problem, state.policy, setup.method.values_guess(state))
        regret = regret + loss_of(setup, values.reward_value, values.slack)
    negated_min = jnp.maximum(negated_min, -state.relaxation)
    largest = jnp.maximum(largest, state.relaxation)
    return state, sums, regret, negated_min, largest


def loss_of(setup: Setup, reward: Array, slack: Array) -> Array:
    """The optimum less Vr − h(ξ), at the best ξ ≤ Vg. Missing a hard constraint is no gain."""
    assert setup.optimum is not None
    relaxation_cost = for_chosen(lambda cost: cost.value(cost.best_relaxation(slack)), setup.cost)
    return jnp.maximum(setup.optimum - reward + relaxation_cost, 0)


def _summands(setup: Setup, state: PyTree) -> Sums:
    point = setup.method.averaged(state)
    criterion = setup.problem.evaluator
    occupancy = criterion.differentiable_occupancy if setup.differentiable else criterion.occupancy
    visits = occupancy(point.policy)
    relaxation_cost = for_chosen(lambda cost: cost.value(point.relaxation), setup.cost)
    return Sums(visits, point.relaxation, point.multiplier, relaxation_cost)


def with_no_steps(setup: Setup, run: Run) -> Run:
    """A run that takes none is its own mean."""
    return run._replace(sums=run.sums and _summands(setup, run.state))


def _mean(run: Run) -> Sums:
    count = jnp.maximum(run.steps, 1).astype(float)
    return jax.tree.map(lambda total: total / count, run.sums)
