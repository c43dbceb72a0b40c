"""One run from its start to its `Solution`, as `solve` needs it.

It is wholly in JAX, unless NumPy can certify it in less time than the certificate takes to compile.

A run that is differentiated has loops of fixed length, as reverse mode needs. That keeps what each
step computed. So n steps are taken in √n stretches, of which only the starts are kept, and each
stretch is computed again on the way back.
"""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.lanes import any_run
from rescrl_jax.core import loop
from rescrl_jax.core.judging import answer_of, average_of, judge, mean_subject, record_of
from rescrl_jax.core.loop import Iterate, Run, Setup
from rescrl_jax.core.numpy_judge import NumpyJudge, RunSettings
from rescrl_jax.core.recording import Recording
from rescrl_jax.core.solution import Average, History, Solution, Status


class _Latest(NamedTuple):
    """The latest iterate that was judged, or the one at which the run has stopped early."""

    iterate: Iterate
    solution: Solution
    is_done: Array


def finished(setup: Setup, recording: Recording, run: Run, span: Array | None) -> Solution:
    """`span` is (0, the steps, the window's first step), or None for no steps."""
    if span is None or not recording.block:
        run = (
            loop.with_no_steps(setup, run)
            if span is None
            else loop.take_steps(setup, recording, run, span[0], span[1], span[2])
        )
        return with_no_records(setup, recording, run)
    _, end, window_start = span

    def one_block(carry: PyTree) -> PyTree:
        now, run, outcome, history = carry
        until = now + jnp.minimum(recording.block, end - now)
        run = loop.take_steps(setup, recording, run, now, until, window_start)
        outcome, record = after_block(setup, recording, run, outcome)
        if recording.records is not None:
            # The last row is spare, for a last block that is cut short.
            row = now // recording.block
            history = jax.tree.map(lambda rows, new: rows.at[row].set(new), history, record)
        return until, loop.with_new_block(run), outcome, history

    def is_unfinished(carry: PyTree) -> Array:
        now, _, outcome, _ = carry
        return (now < end) & any_run(~outcome.is_done)

    outcome, record = _blank(setup, recording, run)
    first = jnp.int32(0), run, outcome, _rows(record, 1 + (recording.records or 0))
    _, _, outcome, history = lax.while_loop(is_unfinished, one_block, first)
    history = jax.tree.map(lambda rows: rows[:-1], history)
    return _solution(setup, recording, outcome.iterate, outcome.solution, history)


def unjudged(setup: Setup, recording: Recording, run: Run, span: Array) -> Iterate:
    """The iterate of each record, and in the last slot that of the answer."""
    slots = 1 + (recording.records or 0)
    run, iterates = loop.advance(setup, dataclasses.replace(recording, slots=slots), run, span)
    if not recording.block:
        return iterates
    return loop.with_slot(iterates, jnp.int32(slots - 1), loop.iterate_of(setup, run))


def finished_in_numpy(judge: NumpyJudge, recording: Recording, iterates: Iterate) -> Solution:
    """As `finished`, for a run with no `stop_early`, metrics or loss."""
    settings = RunSettings.of(judge.problem, judge.cost)
    iterates = jax.tree.map(lambda leaf: np.asarray(leaf)[None], iterates)  # as a batch of one run

    def averages(iterates: Iterate) -> Average:
        assert iterates.mean is not None
        count = iterates.steps_taken.shape[1]
        subjects = judge.mean_subjects(settings, (iterates.subject, iterates.mean), count)
        return average_of(subjects, judge.judged(settings, subjects, count), iterates.mean)

    def at(index: object, tree: PyTree) -> PyTree:
        return jax.tree.map(operator.itemgetter(index), tree)

    judged = judge.judged(settings, iterates.subject, iterates.steps_taken.shape[1])
    solution = answer_of(*at((0, -1), (iterates, judged.solution)))
    if recording.average:
        solution = solution.replace(average=at((0, 0), averages(at(np.s_[:, -1:], iterates))))
    if recording.records is None:
        return solution
    average = averages(iterates) if recording.averages else None
    history = at(np.s_[0, :-1], record_of(iterates, judged, average, recording.policies))
    history = jax.tree.map(lambda leaf: leaf.astype(float), history)
    return solution.replace(history=recording.with_steps(history))


def finished_differentiably(
    setup: Setup, recording: Recording, run: Run, steps: int, window: int
) -> Solution:
    @jax.jit
    def one_step(run: Run) -> Run:
        carry = loop.step(setup, loop.carry_of(run))
        return loop.after(recording, run, carry, run.steps + 1, run.steps >= steps - window)

    @jax.checkpoint
    def one_block(carry: tuple[Run, _Latest], _: None) -> tuple[PyTree, History | None]:
        run = _repeat(one_step, carry[0], recording.block)
        outcome, record = after_block(setup, recording, run, carry[1])
        return (loop.with_new_block(run), outcome), record

    blocks, rest = divmod(steps, recording.block) if recording.block else (0, steps)
    if not blocks:
        run = run if steps else loop.with_no_steps(setup, run)
        return with_no_records(setup, recording, _repeat(one_step, run, rest))
    first = run, _blank(setup, recording, run)[0]
    (run, outcome), history = lax.scan(one_block, first, length=blocks)
    if rest:
        outcome, _ = after_block(setup, recording, _repeat(one_step, run, rest), outcome)
    return _solution(setup, recording, outcome.iterate, outcome.solution, history)


def after_block(
    setup: Setup, recording: Recording, run: Run, before: _Latest | None
) -> tuple[_Latest, History | None]:
    iterate = loop.iterate_of(setup, run)
    judged = judge(setup, iterate.subject, recording.metrics, is_answer=False)
    is_done = recording.stop_early & (judged.solution.status != Status.NOT_CONVERGED.value)
    outcome = _Latest(iterate, judged.solution, is_done)
    record = None
    if recording.records is not None:
        average = _average(setup, iterate) if recording.averages else None
        record = record_of(iterate, judged, average, recording.policies)
    if before is None or not recording.stop_early:
        return outcome, record
    # A run that has stopped is still stepped with its batch, so that work is thrown away.
    outcome = jax.tree.map(lambda old, new: jnp.where(before.is_done, old, new), before, outcome)
    return outcome, jax.tree.map(lambda new: jnp.where(before.is_done, jnp.nan, new), record)


def _blank(setup: Setup, recording: Recording, run: Run) -> tuple[_Latest, History | None]:
    shapes = jax.eval_shape(
        lambda *given: after_block(given[0], recording, given[1], None), setup, run
    )
    return jax.tree.map(jnp.zeros_like, shapes)


def _rows(record: History | None, count: int) -> History | None:
    return jax.tree.map(lambda leaf: jnp.full((count, *leaf.shape), jnp.nan, float), record)


def with_no_records(setup: Setup, recording: Recording, run: Run) -> Solution:
    history = None if recording.records is None else _rows(_blank(setup, recording, run)[1], 0)
    return _solution(setup, recording, loop.iterate_of(setup, run), None, history)


def _solution(
    setup: Setup,
    recording: Recording,
    iterate: Iterate,
    solution: Solution | None,
    history: History | None,
) -> Solution:
    # On an environment, a record's few episodes do not serve the answer.
    if solution is None or not setup.kind.has_certificate:
        solution = judge(setup, iterate.subject, is_answer=True).solution
    history = history and recording.with_steps(history)
    average = _average(setup, iterate) if recording.average else None
    return answer_of(iterate, solution).replace(history=history, average=average)


def _average(setup: Setup, iterate: Iterate) -> Average:
    assert iterate.mean is not None
    subject = mean_subject(setup, iterate.subject, iterate.mean)
    return average_of(subject, judge(setup, subject, is_answer=True), iterate.mean)


def _repeat(step: Callable[[Run], Run], run: Run, count: int) -> Run:
    def stretch(run: Run, length: int) -> Run:
        return lax.scan(lambda run, _: (step(run), None), run, length=length)[0]

    if not count:
        return run
    # A length that divides the count leaves no second loop to compile.
    root = math.isqrt(count)
    length = next((n for n in range(root, root // 2, -1) if count % n == 0), root)
    stretches, rest = divmod(count, length)
    again = jax.checkpoint(lambda run, _: (stretch(run, length), None))
    run = lax.scan(again, run, length=stretches)[0]
    return stretch(run, rest) if rest else run
