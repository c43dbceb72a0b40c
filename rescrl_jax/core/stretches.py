"""One run of `solve`, a stretch of steps at a time, so that Python can act in between.

That serves `progress`, `callback` and an environment with a session. The numbers are those of
`whole_run.finished`. Between programs the run is a flat list, so they hold no class of the user's.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.pace import Pace
from rescrl_jax.batching.user_code import Recognised, compiled_for
from rescrl_jax.core import loop, whole_run
from rescrl_jax.core.methods import method_of
from rescrl_jax.core.recording import Recording
from rescrl_jax.core.records import Callback, flat_records
from rescrl_jax.core.solution import History, Solution, Start
from rescrl_jax.model.constrained import Constrained


class RunData(NamedTuple):
    """The inputs of a compiled run."""

    problem: Constrained
    method: Recognised  # the cost and the algorithm
    point: Start | None
    optimum: Array | None
    key: Array | None

    @property
    def setup(self) -> loop.Setup:
        cost, algorithm = self.method.tree
        code = self.method.code
        return loop.Setup.of(self.problem, cost, algorithm, code, self.optimum, self.key)

    def first_run(self, recording: Recording) -> loop.Run:
        return loop.start(self.setup, recording, self.key, self.point)


def finished_in_stretches(
    data: RunData, recording: Recording, watch: Callable[[float], None], callback: Callback | None
) -> Solution:
    """`watch` is called after each program with the fraction of the steps taken, and may raise."""
    method, pace = method_of(data.method.tree[1]), Pace()
    block = recording.block or method.steps + 1

    def call(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        program = compiled_for(data.method.code, function, recording)
        return jax.block_until_ready(program(data, *arguments))

    leaves, now, records, is_done = call(_started), 0, [], False
    while now < method.steps and not is_done:
        until = min(method.steps, now + min(pace.steps, block - now % block))
        began = time.perf_counter()
        leaves = call(_stepped, leaves, np.array([now, until, method.steps - method.window], "i"))
        if now:  # the first call compiles
            pace.note(until - now, time.perf_counter() - began)
        now, record = until, None
        if now % block == 0 or now == recording.last_step:
            leaves, is_done, record = call(_judged, leaves)
        watch(now / method.steps)
        if record is not None:
            records.append(record)
        if record is not None and callback:
            (flat,) = flat_records(_history([record], 1), data.problem.constraint_names)
            callback({"step": now} | flat)
    solution = call(_answer, leaves)
    if recording.records is None:
        return solution
    if records:
        solution = solution.replace(history=_history(records, recording.records))
    return jax.device_put(solution.replace(history=recording.with_steps(solution.history)))


def _history(records: Sequence[History], count: int) -> History:
    """The records after an early stop are NaN."""

    def stacked(*rows: Array) -> np.ndarray:
        return np.stack([*rows, *[np.nan * np.asarray(rows[0])] * (count - len(rows))])

    return jax.tree.map(stacked, *records)


def _run_of(recording: Recording, data: RunData, leaves: list[Array]) -> loop.Run:
    shapes = jax.eval_shape(lambda data: data.first_run(recording), data)
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _started(recording: Recording, data: RunData) -> list[Array]:
    return jax.tree.leaves(data.first_run(recording))


def _stepped(recording: Recording, data: RunData, leaves: list[Array], span: Array) -> list[Array]:
    run = _run_of(recording, data, leaves)
    return jax.tree.leaves(loop.take_steps(data.setup, recording, run, span[0], span[1], span[2]))


def _judged(
    recording: Recording, data: RunData, leaves: list[Array]
) -> tuple[list[Array], Array, History | None]:
    run = _run_of(recording, data, leaves)
    latest, record = whole_run.after_block(data.setup, recording, run, None)
    return jax.tree.leaves(loop.with_new_block(run)), latest.is_done, record


def _answer(recording: Recording, data: RunData, leaves: list[Array]) -> Solution:
    return whole_run.with_no_records(data.setup, recording, _run_of(recording, data, leaves))
