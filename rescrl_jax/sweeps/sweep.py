"""The driver of a sweep, from the call to the Dataset.

1. `Grid` checks the arguments and numbers every run.
2. `make_jobs` groups the runs that one compiled program can take.
3. `plan_work` gives each job its devices and a batch width, and cuts it into chunks.
4. `_compute` reads what a checkpoint holds, and `_run_all` gives the other chunks to threads.
   A `HostRunner` solves them in NumPy. A `Runner` (`chunks.py`) steps them through a compiled
   `BatchProgram` (`programs.py`), which is `core/loop.py` under `vmap` (`parts.py`), and has
   their iterates judged (`judges.py`).
5. `Results` holds a row for each run, and labels the rows as a Dataset.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import itertools
import os
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from numpy.typing import DTypeLike

from rescrl_jax.algorithms.unused import Runs
from rescrl_jax.batching.collector import collector_paused
from rescrl_jax.core.kinds.registry import kind_of
from rescrl_jax.core.methods import DirectSolver, method_of
from rescrl_jax.core.protocol import Algorithm
from rescrl_jax.core.recording import LOSSES, Metrics, RunOptions
from rescrl_jax.core.records import Callback
from rescrl_jax.core.solution import OF_ESTIMATES
from rescrl_jax.model import checks
from rescrl_jax.model.constrained import Constrained
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.memory import require_memory
from rescrl_jax.sweeps import distributed
from rescrl_jax.sweeps.callbacks import Announcer
from rescrl_jax.sweeps.checkpoint import Checkpoint, open_checkpoint
from rescrl_jax.sweeps.chunks import Runner
from rescrl_jax.sweeps.fingerprint import Identity, identify
from rescrl_jax.sweeps.grid import Grid
from rescrl_jax.sweeps.host_runs import HostRunner
from rescrl_jax.sweeps.jobs import Chunk, Job, make_jobs
from rescrl_jax.sweeps.judges import Judges
from rescrl_jax.sweeps.optima import optima_of
from rescrl_jax.sweeps.plans import (
    GPU_WORKERS,
    Hardware,
    Work,
    count_workers,
    plan_work,
)
from rescrl_jax.sweeps.programs import program_for
from rescrl_jax.sweeps.progress import Listener, track
from rescrl_jax.sweeps.results import Results, provenance
from rescrl_jax.sweeps.saving import Saver
from rescrl_jax.sweeps.signature import Signature, shared_inputs
from rescrl_jax.sweeps.termination import delaying_sigterm
from rescrl_jax.sweeps.upgrade import ADDED_LATER, Rows
from rescrl_jax.sweeps.variables import (
    MIXTURE,
    RECORDED_AVERAGES,
    choose_variables,
    needs_judge,
    with_is_optimal,
)

if TYPE_CHECKING:
    import xarray


T = TypeVar("T")
OneOrAxis: TypeAlias = (
    T | Sequence[T] | Mapping[Any, T]
)  # a list makes an axis, and a dict labels it


def sweep(
    problem: OneOrAxis[Constrained],
    cost: OneOrAxis[Cost] | None = None,
    algorithm: OneOrAxis[Algorithm | DirectSolver] | None = None,
    *,
    over: Mapping[str, Any] | None = None,
    record_every: int | None = None,
    average: bool = False,
    stop_early: bool = False,
    keep: Iterable[str] | None = None,
    dtype: DTypeLike | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: Listener | bool = False,
    batch_size: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    record_average: bool = False,
    metrics: Metrics | None = None,
    record_loss: bool = False,
    start: xarray.Dataset | None = None,
    callback: Callback | None = None,
) -> xarray.Dataset:
    """Run `solve` at every point of a grid, on every core, device and machine.

    Args:
        problem: a CMDP or an Environment. A list makes the axis `instance`, and a dict labels it.
        cost: a cost, or a list or dict for the axis `cost`. The default is `NoRelaxation()`.
        algorithm: likewise for the axis `algorithm`. The default is `Exact()`.
        over: values for "seed", "alpha", "discount", "alpha.NAME", "threshold.NAME", "scale.NAME"
            or any numeric field of an algorithm. What lacks a field is repeated along its axis.
            A list of settings (a dict, a DataFrame or a list of dicts) is one axis, under any name.
        record_every: as in `solve`, giving `history_gap` and so on.
        average: as in `solve`, giving `average_relaxation` and so on.
        stop_early: as in `solve`. `steps_taken` says when each run ended.
        keep: the variables to store. The default is all but "history_policy".
        dtype: "float64" or "float32". The default is float64. If every run trains a network it is
            JAX's own precision, which is float32 unless you have switched on `jax_enable_x64`.
        checkpoint: a folder for finished runs. The same call resumes from it, and one with more
            values on an axis makes only the new runs. Ctrl-C and SIGTERM save the runs under way.
            It serves one sweep at a time.
        progress: show a bar, or call `progress(runs_done, runs)`.
        batch_size: runs that a device steps together. The default suits the device and problem.
        devices: the default is all of this process's, but the CPU for runs too few for a GPU.
            Naming them sends every run there, and keeps `Exact()` off the host.
        record_average: as in `solve`, giving `history_average_gap` and so on.
        metrics: as in `solve`, giving `history_NAME` for each.
        record_loss: as in `solve`, giving `history_loss` and `history_regret`.
        start: an earlier sweep's results. Each run is warm-started from the one with the same
            coordinates, and a new axis repeats them. Step counts and histories are continued.
        callback: as in `solve`. Each dict also has its run's coordinates. It is called from other
            threads, one call at a time.

    Returns:
        A Dataset whose variables are the fields of `Solution`.
    """
    options = RunOptions(
        record_every, average, stop_early, record_average, metrics, record_loss, callback
    ).checked()
    if batch_size is not None:
        batch_size = checks.whole(batch_size, "batch_size", least=1)
    if checks.is_traced((problem, cost, algorithm)):
        raise ValueError("sweep runs on the host: under jax.jit or jax.vmap, use solve")
    grid = Grid.of(problem, cost, algorithm, over)
    for instance in grid.problems:
        options.require_served(instance)
    runs = Runs(grid.problems, grid.costs, grid.algorithms, grid.over)
    runs.warn_of_unused({"record_every": record_every, "stop_early": stop_early, "start": start})
    grid = grid if start is None else grid.going_on_from(start)
    dtype = _precision(dtype, grid)

    with jax.enable_x64(dtype == np.float64):
        if record_loss:
            grid = dataclasses.replace(grid, optima=optima_of(grid, sweep))
        jobs = make_jobs(grid)
        names = _variables(jobs, options, keep)
        results = _empty_results(jobs, names, options, dtype)
        options = _for_what_is_kept(options, names, grid)
        work = plan_work(jobs, options, dtype, Hardware.of(devices), batch_size)
        if batch_size and all(planned.new_solver for planned in work):
            warnings.warn("batch_size has no effect: the host solves run by run.", stacklevel=2)
        workers = count_workers(work, sum(results.bytes_by_variable().values()))
        _require_solvable(jobs)
        results.allocate()

        identity = None
        if checkpoint is not None or jax.process_count() > 1:
            hashed = [name for name in names if keep is not None or name not in ADDED_LATER]
            settings = _hashed_settings(hashed, options, dtype)
            identity = identify(grid, jobs, settings, metrics)
        listeners = _Listeners(progress, callback and Announcer(callback))
        kernels = _compute_everywhere(work, results, checkpoint, identity, workers, listeners)
    results.complete()
    return with_is_optimal(results.to_dataset(provenance(work, jax.process_count(), kernels)))


class _Listeners(NamedTuple):
    progress: Listener | bool
    announce: Announcer | None


def _hashed_settings(names: list[str], options: RunOptions, dtype: np.dtype) -> tuple[object, ...]:
    """Its repr is hashed, so any change to it would orphan existing checkpoints."""
    return names, options.record_every, options.average, options.stop_early, dtype.name


def _precision(dtype: DTypeLike | None, grid: Grid) -> np.dtype:
    if dtype is None:
        runs = itertools.product(grid.algorithms, grid.problems)
        # A simulator is written for JAX's current precision, and JAX cannot always trace code that
        # holds a NumPy constant in both.
        is_neural = all(
            kind_of(problem).is_neural(method_of(algorithm)) for algorithm, problem in runs
        )
        dtype = jax.numpy.result_type(float) if is_neural else "float64"
    if not any(dtype == kind for kind in ("float64", "float32", np.float64, np.float32)):
        raise ValueError(f"dtype is {dtype!r}, but must be 'float64' or 'float32'")
    return np.dtype(dtype)


def _require_solvable(jobs: Sequence[Job]) -> None:
    """Refuse now what would otherwise stop the sweep halfway."""
    grid = jobs[0].grid
    for instance in grid.problems:
        kind_of(instance).require_solvable()
    for job in jobs:
        job.method.require_start(grid.earlier is not None)
        if grid.earlier and job.method.iterates:
            job.starts(grid.earlier, job.runs(0, job.size))


def _compute_everywhere(
    work: Sequence[Work],
    results: Results,
    checkpoint: str | os.PathLike[str] | None,
    identity: Identity | None,
    workers: int,
    listeners: _Listeners,
) -> set[str]:
    """Each process takes its share of the chunks, and then all exchange their results."""
    processes = jax.process_count()
    chunks = [chunk for planned in work for chunk in planned.chunks]
    with _store(checkpoint, identity) as store:
        # This also keeps each process from saving until all have tidied the folder.
        if processes > 1 and identity:
            distributed.require_agreement(identity.fingerprint, chunks)
        local_chunks = chunks[jax.process_index() :: processes]
        kernels = _compute(work, local_chunks, results, store, workers, listeners)
    if processes > 1:
        distributed.exchange(results, chunks)
    return kernels


def _variables(jobs: Sequence[Job], options: RunOptions, keep: Iterable[str] | None) -> list[str]:
    grid = jobs[0].grid
    has_history = options.record_every is not None
    others = list(RECORDED_AVERAGES) if options.record_average else []
    if has_history:
        metrics = [name for algorithm in grid.algorithms for name in method_of(algorithm).metrics]
        metrics += [*(options.metrics or ()), *(LOSSES if options.record_loss else ())]
        others += [f"history_{name}" for name in dict.fromkeys(metrics)]
    of_kinds = {name for problem in grid.problems for name in kind_of(problem).variables}
    others += [name for name in (*MIXTURE, *OF_ESTIMATES) if name in of_kinds]
    if any(job.learnt is not None for job in jobs):
        others.append("parameters")
    return choose_variables(keep, has_history, options.average, others, has_table=bool(grid.tables))


def _for_what_is_kept(options: RunOptions, names: Sequence[str], grid: Grid) -> RunOptions:
    metrics = {name for algorithm in grid.algorithms for name in method_of(algorithm).metrics}
    metrics -= set(options.metrics or ())
    is_judged = len(grid.tables) < len(grid.problems) or options.callback is not None
    is_judged |= any(needs_judge(name, metrics) for name in names)
    return options._replace(record_policies="history_policy" in names, judges_records=is_judged)


@contextlib.contextmanager
def _store(
    folder: str | os.PathLike[str] | None, identity: Identity | None
) -> Iterator[Checkpoint | None]:
    if folder is None or identity is None:
        yield None
        return
    with delaying_sigterm(), open_checkpoint(Path(folder), identity) as checkpoint:
        yield checkpoint


def _empty_results(
    jobs: Sequence[Job], names: Sequence[str], options: RunOptions, dtype: np.dtype
) -> Results:
    results = Results(jobs, names, [options.recording(job.method) for job in jobs], dtype)
    sizes = results.bytes_by_variable()
    largest = max(sizes, key=sizes.__getitem__)
    require_memory(
        sum(sizes.values()),
        f"the results of {results.grid.size:,} runs",
        f"{largest!r} alone takes {sizes[largest] / 1e9:,.2f} GB: store less with keep= or a "
        "larger record_every, sweep fewer values",
    )
    return results


def _compute(
    work: Sequence[Work],
    chunks: Sequence[Chunk],
    results: Results,
    store: Checkpoint | None,
    workers: int,
    listeners: _Listeners,
) -> set[str]:
    """Fill in these chunks' results, from the checkpoint or anew. Give the kernels that ran."""
    done = np.zeros(results.grid.size, bool)
    inherited = np.zeros(results.grid.size, bool)  # from the checkpoint of another sweep
    kernels: set[str] = set()

    for saved, is_inherited in store.load(_Rerunner(work, results)) if store else ():
        results.write(saved["runs"], saved)
        if saved["format_version"] < 2:
            results.withdraw_feasible(saved["runs"])
        done[saved["runs"]] = True
        inherited[saved["runs"]] = is_inherited
        kernels.update(map(str, saved.get("kernels", ())))
    resumed = sum(int(done[job.runs(begin, end)].sum()) for job, begin, end in chunks)
    pending = [(job, runs) for job, runs in _joined(chunks, inherited) if not done[runs].all()]
    total = sum(end - begin for _, begin, end in chunks)
    with track(listeners.progress, resumed, max(total, 1)) as report:
        return kernels | _run_all(
            work, pending, results, store, workers, report, done, listeners.announce
        )


@dataclasses.dataclass(frozen=True)
class _Rerunner:
    """An `upgrade.Witness`."""

    work: Sequence[Work]
    results: Results

    def rerun(self, runs: np.ndarray) -> Rows:
        pending = [(self._job_of(runs[0]), runs)]
        _run_all(self.work, pending, self.results, store=None, workers=1, report=lambda *_: None)
        return self.results.read(runs)

    def vouches_for_network(self, run: int, stored: Rows) -> bool | None:
        from rescrl_jax.sweeps.old_networks import earns_its_stored_values  # which few sweeps need

        if (job := self._job_of(run)).method.name != "ResPPO":
            return None
        if is_ours := earns_its_stored_values(job, run, stored):
            warnings.warn(
                "the checkpoint has runs that an earlier release's ResPPO trained, by other rules. "
                "They are kept as they are. To train them again, use another folder.",
                stacklevel=1,
            )
        return is_ours

    def _job_of(self, run: int) -> Job:
        return next(it.job for it in self.work if run in it.job.runs(0, it.job.size))


def _run_all(
    work: Sequence[Work],
    pending: Sequence[tuple[Job, np.ndarray]],
    results: Results,
    store: Checkpoint | None,
    workers: int,
    report: Callable[..., None],
    done: np.ndarray | None = None,
    announce: Announcer | None = None,
) -> set[str]:
    """Make each chunk's runs that are not `done`. Give the kernels that ran."""
    needed = {id(job) for job, _ in pending}
    on_gpu = {id(planned.job) for planned in work if planned.on_gpu}
    gpu_slots = threading.Semaphore(GPU_WORKERS)
    cancelled = threading.Event()
    runs_at_once = min(workers, len(pending))
    kernels: set[str] = set()

    def compute(runner: Runner | HostRunner, runs: np.ndarray) -> None:
        saver = Saver(store, results, first=runs[0], kernels={runner.kernel})
        gpu_slot = gpu_slots if id(runner.job) in on_gpu else contextlib.nullcontext()
        kernels.add(runner.kernel)
        to_do = runs if done is None else runs[~done[runs]]
        # The precision is a setting of each thread.
        with jax.enable_x64(runner.dtype == np.float64), gpu_slot:
            try:
                for batch, solution in runner.solve(to_do, saver):
                    results.add(batch, solution, runner.job.problem)
                    saver.finished(batch)
            except Exception:
                saver.save_finished()
                raise
        saver.close()

    with ThreadPoolExecutor(workers) as pool, ThreadPoolExecutor(1) as importer:
        try:
            with collector_paused():
                runners = {
                    id(planned.job): runner_for(planned, report, cancelled, announce, runs_at_once)
                    for planned in work
                    if id(planned.job) in needed
                }
                futures = [pool.submit(compute, runners[id(job)], runs) for job, runs in pending]
            # xarray is slow to import, so that is done while XLA compiles and runs. It is not done
            # in this thread, as an import can swallow the exception of a Ctrl-C or a SIGTERM.
            importer.submit(collector_paused()(importlib.import_module), "xarray")
            _wait_for(futures)
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)
    return kernels


def _wait_for(futures: Collection[Future]) -> None:
    """Raise the first failure. It wakes now and then, as a signal may arrive in another thread."""
    while futures:
        finished, futures = wait(futures, timeout=0.25, return_when=FIRST_EXCEPTION)
        for future in finished:
            future.result()


def _joined(chunks: Sequence[Chunk], inherited: np.ndarray) -> list[tuple[Job, np.ndarray]]:
    """The runs that a smaller sweep did not leave. Chunks that have few are joined again."""
    joined: list[tuple[Job, np.ndarray]] = []
    for job, begin, end in chunks:
        runs = job.runs(begin, end)
        runs = runs[~inherited[runs]]
        if joined:
            last_job, last_runs = joined[-1]
            if last_job is job and len(last_runs) + len(runs) <= end - begin:
                joined.pop()
                runs = np.append(last_runs, runs)
        joined.append((job, runs))
    return joined


def runner_for(
    work: Work,
    report: Callable[..., None],
    cancelled: threading.Event,
    announce: Announcer | None = None,
    runs_at_once: int = 1,
) -> Runner | HostRunner:
    """For a compiled job, this loads its program or begins to compile it."""
    if work.new_solver:
        return HostRunner(work.job, work.new_solver, work.recording, work.dtype, report, cancelled)
    job = work.job
    shared = shared_inputs(job, work.dtype)
    signature = Signature.of(job, shared, work.recording, work.width, work.dtype, work.devices)
    program = program_for(signature).prepare()
    judges = Judges.of(job, work.recording, program, work.width)
    shared = jax.device_put(shared, signature.sharding(by_run=False))
    runner = Runner(
        job, program, judges, shared, work.width, report, cancelled, announce, runs_at_once
    )
    program.choose_path(shared, lambda: runner.inputs(job.runs(0, min(job.size, work.width))))
    return runner
