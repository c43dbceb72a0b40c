"""Taking one chunk of runs from start to finish."""

import dataclasses
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rescrl_jax.aliases import AnyArray, PyTree
from rescrl_jax.core.loop import Run
from rescrl_jax.core.solution import History, Solution, Status
from rescrl_jax.model.checks import is_traced
from rescrl_jax.model.constrained import Session
from rescrl_jax.model.precision import cast
from rescrl_jax.sweeps.callbacks import Announcer
from rescrl_jax.sweeps.jobs import Job, RunInputs
from rescrl_jax.sweeps.judges import Judges, Lanes
from rescrl_jax.sweeps.programs import ADVANCE, ANSWER, START, BatchProgram
from rescrl_jax.sweeps.saving import Saver
from rescrl_jax.sweeps.snapshots import restored

T = TypeVar("T")


class _Batch(NamedTuple):
    lanes: Lanes
    state: Run
    is_live: np.ndarray  # for each of its runs, whether that has yet to end


_Finished = Iterator[tuple[np.ndarray, Solution]]  # runs and their solutions, which may be padded


@dataclass(frozen=True)
class Runner:
    """Takes a job's runs through its compiled program, a batch at a time."""

    job: Job
    program: BatchProgram
    judges: Judges
    shared: Any  # on the devices
    width: int  # over all devices
    report: Callable[[float], None]  # takes the work just done, in runs
    cancelled: threading.Event
    announce: Announcer | None = None
    runs_at_once: int = 1  # that share the cores
    session: Session | None = None  # of the chunk under way

    @property
    def dtype(self) -> np.dtype:
        return self.program.signature.dtype

    @property
    def kernel(self) -> str:
        return self.program.kernel

    def solve(self, runs: np.ndarray, saver: Saver) -> _Finished:
        """The records go straight to the saver's results."""
        with self.job.problem.session(self.runs_at_once) as session:
            yield from dataclasses.replace(self, session=session)._solve(runs, saver)

    def _check_session(self, computed: T) -> T:
        """Raise any exception of the environment, before what it spoiled can be used."""
        if self.session:
            jax.block_until_ready(computed)
            self.session.check()
        return computed

    def _solve(self, runs: np.ndarray, saver: Saver) -> _Finished:
        if self.job.method.shares:  # which are computed together, even if some are not needed
            runs = self.job.runs(0, self.job.size)
        if not self.job.method.steps:
            for members in self._in_batches(runs):
                lanes = Lanes(members, self.inputs(members))
                iterates = self.program.part(ANSWER)(self.shared, lanes.inputs)
                answers = self.judges.answers(lanes, iterates, None, np.zeros(self.width, int))
                yield members, self._check_session(answers)
                self.report(len(members))
            return
        steps, resumed = self._resume(runs, saver)
        batch_runs = self._in_batches(
            runs[~np.isin(runs, [run for b in resumed for run in b.lanes.runs])]
        )
        # Runs that stop early are regrouped between batches, so all of those advance together.
        stops_early = self.judges.recording.stop_early
        groups = [batch_runs] if stops_early else [[members] for members in batch_runs]
        yield from self._advance(resumed, steps, saver)
        for group in groups:
            yield from self._advance([self._start(members) for members in group], 0, saver)

    def _in_batches(self, indices: np.ndarray) -> list[np.ndarray]:
        return [indices[i : i + self.width] for i in range(0, len(indices), self.width)]

    def _resume(self, runs: np.ndarray, saver: Saver) -> tuple[int, list[_Batch]]:
        """The batches that an earlier try left under way, if all of them can resume."""
        steps, saved = saver.unfinished()
        batches = []
        for members, leaves in saved:
            if len(members) > self.width or not np.isin(members, runs).all():
                return 0, []
            batch = self._start(members)
            if (found := restored(_to_save(batch, saver), leaves)) is None:
                return 0, []
            saver.results.write(members, found[1])
            batches.append(batch._replace(state=self._placed(found[0])))
        return steps, batches

    def _padded(self, indices: np.ndarray) -> np.ndarray:
        """Padded to the batch's width, by repeating the last."""
        return indices[np.minimum(np.arange(self.width), len(indices) - 1)]

    def inputs(self, runs: np.ndarray) -> RunInputs:
        """On the devices, so that no call has to move them again."""
        if self.cancelled.is_set():
            raise CancelledError
        signature = self.program.signature
        inputs = cast(self.job.inputs(self._padded(runs), signature.dtype), signature.dtype)
        if self.session:
            inputs["session"] = np.full(self.width, self.session.number)
        # One CPU reads NumPy's arrays as they are, and placing them slows short runs by a fifth.
        is_local = signature.platform == "cpu" and len(signature.devices) == 1
        return inputs if is_local and not signature.takes_steps else self._placed(inputs)

    def _placed(self, by_run: PyTree) -> PyTree:
        return jax.device_put(by_run, self.program.signature.sharding(by_run=True))

    def _start(self, runs: np.ndarray) -> _Batch:
        lanes = Lanes(runs, self.inputs(runs))
        state = self.program.part(START)(self.shared, lanes.inputs)
        return _Batch(lanes, state, np.ones(len(runs), bool))

    def _advance(self, batches: list[_Batch], now: int, saver: Saver) -> _Finished:
        """Step the batches together, and yield each run once it has ended."""
        steps = self.job.method.steps
        unreported = float(sum(len(batch.lanes.runs) for batch in batches))
        while batches:
            if self.cancelled.is_set():
                self._save(batches, now, saver, stopping=True)
                raise CancelledError
            batches = self._save(batches, now, saver, stopping=False)
            end = min(steps, now + self._stretch(now))
            before = list(batches)
            try:
                for number, batch in enumerate(before):
                    batches[number] = yield from self._advance_batch(batch, now, end, saver)
            except Exception:  # of the user's environment or callback
                if len(before) == 1:
                    self._save(before, now, saver, stopping=True)
                raise
            now = end
            batches = self._regrouped(batches, is_forced=False)
            left = sum(batch.is_live.sum() for batch in batches) * (1 - now / steps)
            self.report(unreported - left)
            unreported = left

    def _save(self, batches: list[_Batch], now: int, saver: Saver, stopping: bool) -> list[_Batch]:
        """Save the runs under way if that is due, for which they are regrouped."""
        if saver.is_due(stopping) and now:
            batches = self._regrouped(batches, is_forced=True)
            saver.save_unfinished(now, [(b.lanes.runs, _to_save(b, saver)) for b in batches])
        return batches

    def _stretch(self, now: int) -> int:
        """How many steps the next call takes."""
        recording = self.judges.recording
        if not (block := recording.block):
            return self.program.pace.steps
        blocks = recording.slots
        if recording.stop_early:  # so that no run goes on for more than a quarter too long
            blocks = min(blocks, max(1, now // (4 * block)))
        return min(self.program.pace.steps, blocks * block - now % block)

    def _advance_batch(
        self, batch: _Batch, begin: int, end: int, saver: Saver
    ) -> Generator[tuple[np.ndarray, Solution], None, _Batch]:
        method, recording, lanes = self.job.method, self.judges.recording, batch.lanes
        span = np.array([begin, end, method.steps - method.window], np.int32)
        advance = self.program.part(ADVANCE)
        began = time.perf_counter()
        state, iterates = advance((self.shared, span), lanes.inputs, batch.state)
        self._check_session(state.steps.block_until_ready())
        self.program.pace.note(end - begin, time.perf_counter() - began)

        block = recording.block or method.steps + 1
        first = begin // block
        whole = end // block - first  # the slots that hold the end of a block
        is_last = end == method.steps
        used = whole + (is_last and end % block > 0)
        judged = self._check_session(self.judges.judged(lanes, iterates, used))
        slots = np.full(self.width, used - 1)  # in which each run ends, if it does
        ends = np.full(len(lanes.runs), is_last)
        if recording.stop_early and judged and whole:
            is_decided = np.asarray(judged.solution.status)[:, :whole] != Status.NOT_CONVERGED.value
            slots = np.where(is_decided.any(axis=1), is_decided.argmax(axis=1), slots)
            ends |= is_decided.any(axis=1)[: len(ends)]
        if recording.records and (recorded := used if recording.last_step else whole):
            history = self.judges.records(lanes, iterates, judged, recorded)
            if recording.stop_early:
                history = _until(history, slots[: len(ends)], batch.is_live)
            saver.results.add_records(lanes.runs[batch.is_live], history, first, self.job.problem)
            if self.announce:
                self.announce(self.job, recording, lanes.runs[batch.is_live], history, first)
        if (ends := ends & batch.is_live).any():
            answers = self._check_session(self.judges.answers(lanes, iterates, judged, slots))
            yield lanes.runs[ends], answers if ends.all() else _take(answers, np.flatnonzero(ends))
        return _Batch(lanes, state, batch.is_live & ~ends)

    def _regrouped(self, batches: list[_Batch], is_forced: bool) -> list[_Batch]:
        """Pack the unfinished runs into fewer batches, if they fit."""
        batches = [batch for batch in batches if batch.is_live.any()]
        is_whole = all(batch.is_live.all() for batch in batches)
        count = sum(batch.is_live.sum() for batch in batches)
        if is_whole or (not is_forced and count > self.width * (len(batches) - 1)):
            return batches
        runs = np.concatenate([batch.lanes.runs[batch.is_live] for batch in batches])
        lanes = np.concatenate(
            [self.width * i + np.flatnonzero(b.is_live) for i, b in enumerate(batches)]
        )
        # NumPy reads a CPU's arrays with no copy. A GPU's stay on the device.
        join, take = _ON_HOST if self.program.signature.platform == "cpu" else _ON_DEVICE
        joined = join([(batch.lanes.inputs, batch.state) for batch in batches])

        def batch_of(chosen: np.ndarray) -> _Batch:
            inputs, state = self._placed(take(joined, self._padded(lanes[chosen])))
            return _Batch(Lanes(runs[chosen], inputs), state, np.ones(len(chosen), bool))

        return list(map(batch_of, self._in_batches(np.arange(count))))


def _to_save(batch: _Batch, saver: Saver) -> PyTree:
    return batch.state, saver.results.read_records(batch.lanes.runs)


def _until(history: History, last: np.ndarray, is_live: np.ndarray) -> History:
    """Of the runs that had not yet ended, with NaN after each one's last slot."""

    def cut(records: np.ndarray) -> np.ndarray:
        is_late = np.arange(records.shape[1]) > last[:, None]
        return np.where(
            is_late.reshape(is_late.shape + (1,) * (records.ndim - 2)), np.nan, records
        )[is_live]

    return jax.tree.map(cut, history)


def _join(parts: list[PyTree]) -> PyTree:
    def join(*leaves: AnyArray) -> AnyArray:
        is_key = jnp.issubdtype(leaves[0].dtype, jax.dtypes.prng_key)
        return (jnp if is_key or is_traced(leaves) else np).concatenate(leaves)

    return jax.tree.map(join, *parts)


def _take(tree: PyTree, lanes: np.ndarray) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[lanes], tree)


_ON_HOST = (_join, _take)
_ON_DEVICE = (jax.jit(_join), jax.jit(_take))
