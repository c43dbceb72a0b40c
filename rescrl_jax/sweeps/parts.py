"""The parts of one run's loop (`core/loop.py`), under `vmap` for a batch of runs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching import sharing
from rescrl_jax.batching.user_code import Recognised
from rescrl_jax.core import judging, loop
from rescrl_jax.core.judging import Judged
from rescrl_jax.core.kinds.kind import Subject
from rescrl_jax.core.methods import method_of
from rescrl_jax.core.recording import Recording
from rescrl_jax.model.cost_choice import CostChoice
from rescrl_jax.model.problem import Problem
from rescrl_jax.sweeps.jobs import RunInputs
from rescrl_jax.sweeps.points import apply_point, key_of

# The problem, unless it differs between the runs, and then the cost and the algorithm.
SharedInputs = tuple[Problem | None, Recognised]
_WithCount = tuple[SharedInputs, Array]  # and how many slots are in use


def _setup(shared: SharedInputs, by_run: RunInputs) -> loop.Setup:
    """One run's own: `apply_point` puts its swept values in their places."""
    problem, cost_and_algorithm = shared
    problem = by_run["problem"] if problem is None else problem
    if by_run["session"] is not None:
        problem = problem.within(by_run["session"])
    problem, cost, algorithm = apply_point(by_run["point"], problem, *cost_and_algorithm.tree)
    code = cost_and_algorithm.code
    return loop.Setup.of(problem, cost, algorithm, code, by_run["optimum"], _key(by_run))


def _batched(shared: SharedInputs, one_run: Callable[..., PyTree]) -> Callable[..., PyTree]:
    _cost, algorithm = shared[1].tree
    return jax.vmap(one_run, axis_name=sharing.AXIS if method_of(algorithm).shares else None)


def _key(by_run: RunInputs) -> Array | None:
    """A warm-started run must not draw the same numbers again."""
    key = key_of(by_run["point"])
    if by_run["earlier_steps"] is None:
        return key
    return jax.random.fold_in(
        jax.random.PRNGKey(0) if key is None else key, by_run["earlier_steps"]
    )


class Parts:
    """The loop's parts for a batch. The first argument of each is what its runs share.

    Between them the algorithm's state is a flat list, so a stored program holds no user's class.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._state_structure: Any = None  # known once `start` has been traced

    def start(self, shared: SharedInputs, by_run: RunInputs) -> loop.Run:
        def one_run(by_run: RunInputs) -> loop.Run:
            run = loop.start(_setup(shared, by_run), self._recording, _key(by_run), by_run["start"])
            leaves, self._state_structure = jax.tree.flatten(run.state)
            return run._replace(state=leaves)

        return _batched(shared, one_run)(by_run)

    def advance(
        self,
        shared_and_span: tuple[SharedInputs, Array],
        by_run: RunInputs,
        run: loop.Run,
        generated: bool = False,
    ) -> tuple[loop.Run, loop.Iterate]:
        shared, span = shared_and_span

        def one_run(by_run: RunInputs, run: loop.Run) -> tuple[loop.Run, loop.Iterate]:
            run = run._replace(state=self._state_structure.unflatten(run.state))
            setup = _setup(shared, by_run)
            run, iterates = loop.advance(setup, self._recording, run, span, generated)
            return run._replace(state=jax.tree.leaves(run.state)), iterates

        return _batched(shared, one_run)(by_run, run)

    def answer(self, shared: SharedInputs, by_run: RunInputs) -> loop.Iterate:
        """In one slot, the first iterate of a method that takes no steps."""

        def one_run(by_run: RunInputs) -> loop.Iterate:
            setup = _setup(shared, by_run)
            run = loop.start(setup, self._recording, _key(by_run), by_run["start"])
            iterate = loop.iterate_of(setup, loop.with_no_steps(setup, run))
            return jax.tree.map(lambda leaf: leaf[None], iterate)

        return jax.vmap(one_run)(by_run)

    def judge_records(self, shared_and_count: _WithCount, by_run: RunInputs) -> Judged:
        judge = functools.partial(judging.judge, metrics=self._recording.metrics, is_answer=False)
        return _over_slots(judge, shared_and_count, by_run)

    def judge_answers(self, shared_and_count: _WithCount, by_run: RunInputs) -> Judged:
        judge = functools.partial(judging.judge, is_answer=True)
        return _over_slots(judge, shared_and_count, by_run)

    def mean_subjects(self, shared_and_count: _WithCount, by_run: RunInputs) -> Subject:
        def mean_subject(setup: loop.Setup, operands: tuple[Subject, loop.Sums]) -> Subject:
            return judging.mean_subject(setup, *operands)

        return _over_slots(mean_subject, shared_and_count, by_run)


def _over_slots(
    function: Callable[[loop.Setup, PyTree], PyTree],
    shared_and_count: _WithCount,
    by_run: RunInputs,
) -> PyTree:
    """Apply it to each run's first so many "operands", one slot of the whole batch at a time."""
    shared, count = shared_and_count

    def one_run(by_run: RunInputs) -> PyTree:
        setup, operands = _setup(shared, by_run), by_run["operands"]
        slots = len(jax.tree.leaves(operands)[0])

        @jax.jit
        def of_slot(setup: loop.Setup, number: Array) -> PyTree:
            return function(setup, jax.tree.map(lambda leaf: leaf[number], operands))

        if slots == 1:
            return jax.tree.map(lambda leaf: leaf[None], of_slot(setup, 0))
        empty = loop.empty_slots(jax.eval_shape(of_slot, setup, count), slots)
        return lax.fori_loop(
            jnp.int32(0), count, lambda i, out: loop.with_slot(out, i, of_slot(setup, i)), empty
        )

    # Runs that share a network are many for one batch, and may share a session or differ in cost.
    cost, algorithm = shared[1].tree
    is_shared = isinstance(cost, CostChoice) or (algorithm and method_of(algorithm).shares)
    return lax.map(one_run, by_run) if is_shared else jax.vmap(one_run)(by_run)
