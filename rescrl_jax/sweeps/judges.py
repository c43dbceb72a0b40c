"""Judging a batch's iterates, by programs that every method of a sweep shares, or in NumPy."""

import functools
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from rescrl_jax.aliases import PyTree
from rescrl_jax.core.judging import Judged, answer_of, average_of, record_of
from rescrl_jax.core.loop import Iterate
from rescrl_jax.core.numpy_judge import MOST_NUMPY_SECONDS, NumpyJudge, RunSettings, numpy_seconds
from rescrl_jax.core.recording import Recording
from rescrl_jax.core.solution import Average, History, Solution
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.problem import Problem
from rescrl_jax.sweeps.host_runs import certified_on_host
from rescrl_jax.sweeps.jobs import Job, RunInputs
from rescrl_jax.sweeps.points import COST_INDEX, OF_THE_PROBLEM, apply_point
from rescrl_jax.sweeps.programs import BatchProgram, Part, program_for
from rescrl_jax.sweeps.signature import Signature, judge_inputs

_FEW_RUNS = 16  # of a large problem, which the host's solver certifies one by one
_RESTATING = set(OF_THE_PROBLEM) - {"alpha"}  # the settings that change the problem itself
_SECONDS_TO_RESTATE = 1e-4


class Lanes(NamedTuple):
    """A batch's runs, and what differs between them."""

    runs: np.ndarray  # the grid's numbers. The lanes past them are padding
    inputs: RunInputs


# A function of a batch's operands by (lane, slot), of which so many slots are in use.
OverSlots = Callable[[Lanes, PyTree, int], PyTree]


class _Programs(NamedTuple):
    """Makes the compiled judges of one job."""

    job: Job
    recording: Recording
    stepping: Signature

    def of(self, part: Part, operands: PyTree, slots: int) -> OverSlots:
        """This loads the program, or begins to compile it."""
        job, stepping = self.job, self.stepping
        shared = judge_inputs(job, self.recording, stepping.dtype)
        shapes = jax.tree.map(lambda leaf: _with_slots(leaf, slots), operands)
        inputs = shared, _own_inputs(job, stepping.inputs[1]) | {"operands": shapes}
        programs = program_for(stepping.for_judging(inputs, self.recording)).prepare_alone(part)
        shared = jax.device_put(shared, stepping.sharding(by_run=False))

        def filled(leaf: np.ndarray) -> np.ndarray:
            """An answer has only one slot."""
            return leaf if leaf.shape[1] == slots else np.repeat(leaf, slots, axis=1)

        def call(lanes: Lanes, operands: PyTree, count: int) -> PyTree:
            by_run = _own_inputs(job, lanes.inputs) | {"operands": jax.tree.map(filled, operands)}
            return programs.part(part)((shared, np.int32(count)), by_run)

        return call


def _on_host(function: Callable[[np.ndarray, PyTree, int], PyTree]) -> OverSlots:
    """From a function that skips the lanes that are padding."""

    def call(lanes: Lanes, operands: PyTree, count: int) -> PyTree:
        padded = np.minimum(np.arange(len(lanes.inputs["lanes"])), len(lanes.runs) - 1)
        return jax.tree.map(operator.itemgetter(padded), function(lanes.runs, operands, count))

    return call


@dataclass(frozen=True)
class Judges:
    """Iterates, and all that is made of them, are by (lane, slot)."""

    recording: Recording
    of_records: OverSlots | None  # None if nothing that is kept of a record needs judging
    of_answers: OverSlots
    of_means: OverSlots | None

    @classmethod
    def of(cls, job: Job, recording: Recording, stepping: BatchProgram, width: int) -> "Judges":
        is_judged = recording.judges_records and job.method.steps > 0
        on_host = _can_be_on_host(job, recording, stepping.signature.dtype, is_judged)
        if on_host and _suits_numpy(job, recording, width, is_judged):
            judge = NumpyJudge(job.problem, job.cost)

            def with_settings(function: Callable[[RunSettings, PyTree, int], PyTree]) -> OverSlots:
                return _on_host(lambda runs, *rest: function(_settings(job, judge, runs), *rest))

            judged, of_means = with_settings(judge.judged), with_settings(judge.mean_subjects)
            return cls(recording, judged if is_judged else None, judged, of_means)
        if on_host and job.size <= _FEW_RUNS and not (is_judged or recording.average):
            return cls(recording, None, _on_host(functools.partial(certified_on_host, job)), None)

        programs = _Programs(job, recording, stepping.signature)
        subjects, means = stepping.iterate_shapes.subject, stepping.iterate_shapes.mean
        slots = recording.slots if is_judged else 1
        of_records = programs.of(Part("judge_records"), subjects, slots) if is_judged else None
        of_answers = of_records if job.kind.has_certificate else None
        if of_answers is None:
            part = Part("judge_answers", optimised=job.method.steps == 0 or job.method.shares)
            of_answers = programs.of(part, subjects, 1)
        if not recording.average:
            return cls(recording, of_records, of_answers, None)
        part = Part("mean_subjects", optimised=recording.averages)
        of_means = programs.of(part, (subjects, means), slots)
        return cls(recording, of_records, of_answers, of_means)

    def judged(self, lanes: Lanes, iterates: Iterate, count: int) -> Judged | None:
        """Of the first so many slots, if the records are judged."""
        if self.of_records is None or not count:
            return None
        return self.of_records(lanes, iterates.subject, count)

    def records(
        self, lanes: Lanes, iterates: Iterate, judged: Judged | None, count: int
    ) -> History:
        average = (
            self._average(lanes, iterates, count) if judged and self.recording.averages else None
        )
        history = record_of(iterates, judged, average, self.recording.policies)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[: len(lanes.runs), :count], history)

    def answers(
        self, lanes: Lanes, iterates: Iterate, judged: Judged | None, slots: np.ndarray
    ) -> Solution:
        """By lane, from the iterate in each lane's slot."""

        def chosen(leaf: np.ndarray) -> np.ndarray:
            return (
                leaf if leaf.shape[1] == 1 else np.asarray(leaf)[np.arange(len(slots)), slots, None]
            )

        last = jax.tree.map(chosen, iterates)
        if judged and self.of_answers is self.of_records:
            solution = _first(jax.tree.map(chosen, judged.solution))
        else:
            solution = _first(self.of_answers(lanes, last.subject, 1).solution)
        average = _first(self._average(lanes, last, 1)) if self.recording.average else None
        return answer_of(_first(last), solution).replace(average=average)

    def _average(self, lanes: Lanes, iterates: Iterate, count: int) -> Average:
        assert self.of_means is not None
        assert iterates.mean is not None
        subjects = self.of_means(lanes, (iterates.subject, iterates.mean), count)
        return average_of(subjects, self.of_answers(lanes, subjects, count), iterates.mean)


def _own_inputs(job: Job, by_run: RunInputs) -> RunInputs:
    """Those that the judge reads. A certificate reads no setting of the method, and no seed."""
    if not job.kind.has_certificate:
        return by_run | {"start": None}
    point = {name: by_run["point"][name] for name in _traced(job, (*OF_THE_PROBLEM, COST_INDEX))}
    return by_run | {"point": point, "start": None, "earlier_steps": None}


def _can_be_on_host(job: Job, recording: Recording, dtype: np.dtype, is_judged: bool) -> bool:
    needs_jax = is_judged and (recording.metrics or job.grid.optima is not None)
    is_served = job.kind.has_certificate and job.problem.criterion == "discounted"
    return is_served and dtype == np.float64 and not needs_jax and COST_INDEX not in job.traced


def _suits_numpy(job: Job, recording: Recording, width: int, is_judged: bool) -> bool:
    records = job.method.steps // recording.block if is_judged else 0
    calls = 1 + records // recording.slots  # for each batch
    batches = -(-job.size // width)
    seconds = numpy_seconds(
        job.problem, job.cost, recording, runs=job.size, records=records, calls=batches * calls
    )
    seconds += _SECONDS_TO_RESTATE * job.size * calls * bool(_traced(job, _RESTATING))
    # With no steps beside it, NumPy's time would be most of a warm sweep's.
    most = MOST_NUMPY_SECONDS if job.method.steps else MOST_NUMPY_SECONDS / 10
    return len(job.problems) == 1 and seconds < most


def _traced(job: Job, kinds: Collection[str]) -> list[str]:
    return [name for name in job.traced if name.partition(".")[0] in kinds]


def _settings(job: Job, judge: NumpyJudge, runs: np.ndarray) -> RunSettings:
    points, names = job.points(runs, np.float64), _traced(job, _RESTATING)

    def applied(point: dict[str, np.ndarray]) -> tuple[Problem, Cost]:
        return apply_point(point, judge.problem, judge.cost, None)[:2]

    rows = [
        RunSettings.of(*applied({name: points[name][run] for name in names}))
        for run in range(len(runs) if names else 1)
    ]
    settings = jax.tree.map(lambda *parts: np.concatenate(parts), *rows)
    if alphas := {name: points[name][:, None] for name in _traced(job, ["alpha"])}:
        cost: Any = applied(alphas)[1]
        settings = settings._replace(alpha=cost.alpha + np.zeros_like(settings.alpha))
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (len(runs), *leaf.shape[1:])), settings)


def _with_slots(leaf: jax.ShapeDtypeStruct, slots: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((leaf.shape[0], slots, *leaf.shape[2:]), leaf.dtype)


def _first(tree: PyTree) -> PyTree:
    """Each lane's first slot, in NumPy."""
    return jax.tree.map(lambda leaf: np.asarray(leaf)[:, 0], tree)
