"""Recognising a sweep, so that a checkpoint is never mixed with another sweep's.

Only what the user gave is hashed, and not how it is stored, so a later release can resume.
Fields that have their default are left out for the same reason. The user's own code is known by
the traces that identify its compiled program, in every setting in which the sweep runs it.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, get_args

import jax
import numpy as np
from numpy.typing import ArrayLike

from rescrl_jax.algorithms import registry
from rescrl_jax.batching.switch import is_tuned, kernels_as
from rescrl_jax.batching.traces import Trace
from rescrl_jax.batching.user_code import traces_in
from rescrl_jax.core.kinds.registry import kind_of
from rescrl_jax.core.protocol import Algorithm
from rescrl_jax.core.recording import Metrics
from rescrl_jax.core.schedule import Schedule
from rescrl_jax.core.settings import setting_of
from rescrl_jax.model.cost_choice import options_of
from rescrl_jax.model.costs import Cost
from rescrl_jax.sweeps.grid import Grid
from rescrl_jax.sweeps.jobs import Job
from rescrl_jax.sweeps.points import apply_point


class Identity(NamedTuple):
    fingerprint: str  # of the whole sweep, in its own numbering of the runs
    sources: np.ndarray  # (run,) a digest of all that a run depends on, but its swept numbers
    keys: np.ndarray  # (run,) of that and those numbers. A run that only repeats another has b""
    points: np.ndarray  # (run,) those numbers, as bytes
    # (run,) whether it calls code that no trace shows, so that a stored result may be out of date
    is_unverifiable: np.ndarray
    shape: tuple[int, ...]  # of the grid
    varies_by_version: bool  # whether other versions may have known it by another


def identify(
    grid: Grid, jobs: Sequence[Job], options: tuple[object, ...], metrics: Metrics | None
) -> Identity:
    """A run has the same key in every sweep that holds it, which is what lets a sweep grow."""
    with kernels_as("tuned" if is_tuned() else "reference"):  # never with an emulated kernel
        distinct = {_choice(job): job for job in reversed(jobs)}
        codes = {choice: _users_code(job, metrics or {}) for choice, job in distinct.items()}
        models = [list(kind_of(problem).identity()) for problem in grid.problems]
    later = [kind_of(problem).later_identity() for problem in grid.problems]
    settings = [part for owner in (*grid.costs, *grid.algorithms) for part in _settings(owner)]
    starts = grid.earlier.digests.ravel() if grid.earlier else ()
    parts = [*_axes(grid, options), *itertools.chain(*models, settings, *codes.values()), *starts]
    fingerprint = _digest(parts)
    if any(later):  # it has a digest of its own after a "+", which old checkpoints lack
        fingerprint = f"{fingerprint}+{_digest(itertools.chain(*later))}"

    sources, keys = np.zeros((2, grid.size), "S16")
    swept = np.full(grid.size, b"", object)
    is_unverifiable = np.zeros(grid.size, bool)
    model_digests = [_digest(model + more) for model, more in zip(models, later, strict=True)]
    for job in jobs:
        # A swept setting is set to 1, so that the value it was given with does not count.
        placeholders = dict.fromkeys(job.traced, 1.0)
        _, cost, algorithm = apply_point(placeholders, job.problem, job.cost, job.algorithm)
        common = repr((options, grid.constraints, sorted(job.traced), sorted(metrics or ())))
        code = codes[_choice(job)]
        costs = (part for one in options_of(cost) for part in _settings(one))
        method = _digest([common, *costs, *_settings(algorithm), *code])
        runs = job.runs(0, job.size)
        is_users = not registry.is_built_in(job.algorithm)
        is_unverifiable[runs] = is_users and job.method.host_solver(job.problem, 1) is not None
        for instance in job.problems:
            chosen = runs[job.instances(runs) == instance]
            sources[chosen] = _short((method + model_digests[instance]).encode())
            is_unverifiable[chosen] |= not all(t.digest for t in _traces(code + models[instance]))
        if len(starts):
            sources[runs] = [_short(sources[run] + starts[run].encode()) for run in runs]
        points = job.points(runs, float)
        rows = _rounded([np.zeros(len(runs)), *(points[name] for name in sorted(points))]).T
        swept[runs] = [row.tobytes() for row in rows]
        keys[runs] = list(map(run_key, sources[runs], swept[runs]))
        if job.method.shares:  # so each run depends on all the others
            company = _short(keys[runs].tobytes())
            keys[runs] = [run_key(key, company) for key in keys[runs]]
    varies = bool(_traces(parts)) or any(map(_was_hashed_otherwise, grid.algorithms))
    return Identity(fingerprint, sources, keys, swept, is_unverifiable, grid.shape, varies)


def _was_hashed_otherwise(algorithm: Algorithm) -> bool:
    """Version 1 left proximal=False out, as its default. Until version 3 a schedule was traced.

    Until then too, ResPPO had numbers as the defaults of its learning rate and entropy bonus.
    """
    defaults = {"learning_rate": 0.01, "entropy": 0.003}
    if any(np.array_equal(setting_of(algorithm, name), old) for name, old in defaults.items()):
        return True
    has_schedule = setting_of(algorithm, "schedule") is not None
    return has_schedule or setting_of(algorithm, "proximal") is False


def run_key(source: bytes, point: bytes) -> bytes:
    return _short(source + point)


def _short(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def _rounded(numbers: ArrayLike) -> np.ndarray:
    """Drop 12 bits, in which generated data can differ between machines and NumPy versions."""
    return np.ascontiguousarray((np.array(numbers, "<f8", ndmin=1).view("<u8") + 2**11) >> 12)


def _traces(parts: Iterable[object]) -> list[Trace]:
    return [part for part in parts if isinstance(part, Trace)]


def _text(part: str | Trace) -> str:
    return part if isinstance(part, str) else part.digest or "unknown code"


def _digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, str | Trace):
            text = _text(part)
            digest.update(f"{len(text)}:{text}".encode())
        else:
            digest.update(f"{np.shape(part)}".encode())
            digest.update(_rounded(part).data)
    return digest.hexdigest()


def _axes(grid: Grid, options: tuple[object, ...]) -> Iterator[object]:
    yield repr((grid.shape, options))
    for name, values in grid.over.items():
        yield from (name, values)
    if grid.axes.keys() != grid.over.keys():
        yield repr(grid.dimension_of)


def _choice(job: Job) -> Hashable:
    """Its structure of problem, its cost, its algorithm and its swept static values."""
    return job.problem.structure, tuple(index[0] for index in job.indices[1:])


def _users_code(job: Job, metrics: Metrics) -> list[object]:
    """Static fields and class attributes show in the traces. The counts of steps need not."""
    traces = list(traces_in(job.program_key(tuple(metrics.items()), jax.numpy.result_type(float))))
    return [*traces, repr((job.method.steps, int(job.method.window)))] if traces else []


def _settings(owner: Any) -> Iterator[object]:
    """Of a cost or an algorithm. Its functions are left to the traces."""
    if type(owner) not in get_args(Cost) and not registry.is_built_in(owner):
        yield repr([kind.__name__ for kind in type(owner).__mro__])
        for leaf in map(np.asarray, jax.tree.leaves(owner)):
            yield leaf if leaf.dtype.kind == "f" else repr(leaf.tolist())
        return
    yield type(owner).__name__
    for field in dataclasses.fields(owner):
        value = getattr(owner, field.name)
        default: Any = field.default
        if value is default or np.array_equal(value, default):
            continue
        yield field.metadata.get("hashed_as", field.name)
        if field.metadata.get("wraps"):
            yield from _settings(value)
        elif isinstance(value, Schedule) and not callable(value.shape):
            yield from (value.shape, *jax.tree.leaves(value))
        elif value is None:
            yield ""
        else:
            yield from (leaf for leaf in jax.tree.leaves(value) if not callable(leaf))
