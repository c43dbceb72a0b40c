"""The loop's three parts, compiled for a batch of runs on a set of devices."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rescrl_jax.batching.hints import compiler_options, hasty_options
from rescrl_jax.batching.switch import is_tuned
from rescrl_jax.batching.user_code import code_of
from rescrl_jax.core import loop
from rescrl_jax.core.protocol import steps_of
from rescrl_jax.core.recording import Recording
from rescrl_jax.linalg.fused.dispatch import noting_kernels
from rescrl_jax.model.interface import footprint_of
from rescrl_jax.sweeps.jobs import Job
from rescrl_jax.sweeps.points import apply_point, key_of

_FEW_BATCHES = 2
_FINISHING = threading.Lock()
_SHARED, _BY_RUN = PartitionSpec(), PartitionSpec("run")


def _setup(shared: Any, own: dict[str, Any]) -> loop.Setup:
    problem, cost, algorithm = shared
    problem = own["problem"] if problem is None else problem
    problem, cost, algorithm = apply_point(own["point"], problem, cost, algorithm)
    return loop.Setup.of(problem, cost, algorithm)


def batched(recording: Recording) -> tuple[Callable[..., Any], ...]:
    """`start`, `advance` and `finish` for a batch. The first argument is what its runs share."""

    def start(shared: Any, own: Any) -> loop.Run:
        return loop.start(_setup(shared, own), recording, key_of(own["point"]))

    def advance(shared: Any, own: Any, run: loop.Run) -> loop.Run:
        return loop.advance(_setup(shared[0], own), recording, run, tuple(shared[1]))

    def finish(shared: Any, own: Any, run: loop.Run) -> Any:
        return loop.finish(_setup(shared, own), recording, run)

    return jax.vmap(start, (None, 0)), *(jax.vmap(f, (None, 0, 0)) for f in (advance, finish))


def shared_inputs(job: Job, algorithm: Any) -> Any:
    """What the job's runs have in common.

    `algorithm` is the job's, perhaps without its `steps` and `window` (see `core.counts`).
    """
    return job.problem if len(job.problems) == 1 else None, job.cost, algorithm


@dataclass(frozen=True)
class Signature:
    """Everything that a compiled program depends on."""

    structure: Any  # of (shared inputs, inputs by run)
    shapes: tuple[jax.ShapeDtypeStruct, ...]
    recording: Recording
    takes_steps: bool
    small: bool  # whether the problem is
    iterates: bool  # whether its kernel does
    dtype: np.dtype
    devices: tuple[Any, ...]
    code: Hashable  # of the cost and the algorithm

    @classmethod
    def of(
        cls,
        job: Job,
        algorithm: Any,
        recording: Recording,
        width: int,
        dtype: np.dtype,
        devices: tuple,
    ) -> "Signature":
        def describe(leaf: Any, batch: tuple[int, ...] = ()) -> jax.ShapeDtypeStruct:
            kind = jax.dtypes.canonicalize_dtype(np.result_type(leaf))
            return jax.ShapeDtypeStruct((*batch, *np.shape(leaf)[len(batch) :]), kind)

        shared = jax.tree.map(describe, cast(shared_inputs(job, algorithm), dtype))
        own = cast(job.inputs(job.runs(0, 1), dtype), dtype)
        shapes, structure = jax.tree.flatten(
            (shared, jax.tree.map(lambda leaf: describe(leaf, (width,)), own))
        )
        takes_steps, footprint = steps_of(job.algorithm) > 0, footprint_of(job.problem)
        kind, code = (footprint.is_small, footprint.iterates), code_of(shared[1:])
        return cls(structure, tuple(shapes), recording, takes_steps, *kind, dtype, devices, code)

    @property
    def inputs(self) -> Any:
        return jax.tree.unflatten(self.structure, self.shapes)

    def sharding(self, by_run: bool) -> NamedSharding:
        return NamedSharding(Mesh(np.array(self.devices), ("run",)), _BY_RUN if by_run else _SHARED)


def cast(tree: Any, dtype: np.dtype) -> Any:
    def convert(leaf: Any) -> np.ndarray:
        leaf = np.asarray(leaf)
        return leaf.astype(dtype, copy=False) if leaf.dtype.kind == "f" else leaf

    return jax.tree.map(convert, tree)


class Program:
    """The compiled parts. XLA lets go of the interpreter, so they compile while more is traced."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.stretch = 1  # steps in one call of `advance`, learnt as the program runs
        self._used: set[str] = set()
        start, advance, finish = batched(signature.recording)
        shared, own = signature.inputs
        brief = signature.small
        lowered = self._lower(start, brief, shared, own)
        self._parts, run = {"start": _in_background(lowered.compile)}, _shapes(lowered)
        if signature.takes_steps:
            span = jax.ShapeDtypeStruct((3,), np.int32)
            lowered = self._lower(
                advance, brief and not signature.iterates, (shared, span), own, run
            )
            self._parts["advance"] = _in_background(lowered.compile)
        self._finish = self._lower(finish, brief, shared, own, run)

    def prepare(self, batches: int) -> "Program":
        """Compile `finish`. For a few small batches, optimising it costs more than it saves."""
        signature, parts = self.signature, self._parts
        hasty = batches <= _FEW_BATCHES and signature.small and signature.takes_steps
        name = "hasty finish" if hasty else "finish"
        if not parts.keys() & {name, "finish"}:
            options = hasty_options(signature.devices[0].platform) if hasty else None
            parts[name] = _in_background(_compile_finish, self._finish, options)
        return self

    @property
    def kernel(self) -> str:
        """What evaluates its policies."""
        return "warp" if self._used else "xla" if is_tuned() else "reference"

    def part(self, name: str) -> Any:
        """Wait until it is compiled."""
        return (self._parts.get(name) or self._parts[f"hasty {name}"]).result()

    def _lower(self, function: Callable[..., Any], brief: bool, *inputs: Any) -> Any:
        devices, by_run = self.signature.devices, self.signature.sharding(True)
        shardings = (self.signature.sharding(False), *[by_run] * (len(inputs) - 1))
        if len(devices) > 1:
            specs = tuple(sharding.spec for sharding in shardings)
            function = jax.shard_map(
                function, mesh=by_run.mesh, in_specs=specs, out_specs=_BY_RUN, check_vma=False
            )
        options = compiler_options(devices[0].platform, brief)
        jitted = jax.jit(
            function, in_shardings=shardings, out_shardings=by_run, compiler_options=options
        )
        with noting_kernels() as used:
            lowered = jitted.lower(*inputs)
        self._used |= used
        return lowered


def _compile_finish(lowered: Any, options: Any) -> Any:
    """Algorithms often have the same `finish`. In turn, the second finds it in JAX's disk cache."""
    is_cached = jax.config.values["jax_compilation_cache_dir"]
    with _FINISHING if is_cached else contextlib.nullcontext():
        return lowered.compile(options)


def _in_background(function: Callable[..., Any], *arguments: Any) -> Future:
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future


def _shapes(lowered: Any) -> Any:
    return jax.tree.map(lambda out: jax.ShapeDtypeStruct(out.shape, out.dtype), lowered.out_info)


program_for = functools.lru_cache(maxsize=64)(Program)
