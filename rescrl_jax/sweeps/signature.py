"""What a job's programs depend on, and the loop's three parts traced for a batch of its runs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rescrl_jax.algorithms.recognition import key_of_run
from rescrl_jax.batching.hints import compiler_options
from rescrl_jax.batching.stored import storable, tracing_once
from rescrl_jax.batching.user_code import Recognised
from rescrl_jax.codegen.graph import Untranslatable
from rescrl_jax.core import loop
from rescrl_jax.core.protocol import name_of, steps_of
from rescrl_jax.core.recording import Recording
from rescrl_jax.core.solution import Solution
from rescrl_jax.model.interface import footprint_of
from rescrl_jax.sweeps.jobs import Job
from rescrl_jax.sweeps.points import apply_point, key_of

SPAN = jax.ShapeDtypeStruct((3,), np.int32)  # see `loop.advance`
_SHARED, _BY_RUN = PartitionSpec(), PartitionSpec("run")


def _setup(shared: Any, own: dict[str, Any]) -> loop.Setup:
    problem, method = shared
    problem = own["problem"] if problem is None else problem
    problem, cost, algorithm = apply_point(own["point"], problem, *method.tree)
    return loop.Setup.of(problem, cost, algorithm, method.code, own["optimum"])


class Parts:
    """The loop's parts for a batch. The first argument of each is what its runs share.

    Between them the algorithm's state is a flat list, so a stored program holds no user's class.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._state_structure: Any = None  # known once `start` has been traced

    def start(self, shared: Any, own: Any) -> loop.Run:
        def one_run(own: Any) -> loop.Run:
            run = loop.start(_setup(shared, own), self._recording, key_of(own["point"]))
            leaves, self._state_structure = jax.tree.flatten(run.state)
            return run._replace(state=leaves)

        return jax.vmap(one_run)(own)

    def advance(self, shared: Any, own: Any, run: loop.Run, generated: bool = False) -> loop.Run:
        """Here `shared` is a pair, whose second part is the span of steps."""

        def one_run(setup: loop.Setup, run: loop.Run) -> loop.Run:
            run = loop.advance(setup, self._recording, run, tuple(shared[1]), generated)
            return run._replace(state=jax.tree.leaves(run.state))

        return self._over_runs(one_run, shared[0], own, run)

    def finish(self, shared: Any, own: Any, run: loop.Run) -> Solution:
        def one_run(setup: loop.Setup, run: loop.Run) -> Solution:
            return loop.finish(setup, self._recording, run)

        return self._over_runs(one_run, shared, own, run)

    def ending(self, shared: Any, own: Any, run: loop.Run) -> loop.Ending:
        return self._over_runs(loop.ending, shared, own, run)

    def _over_runs(self, part: Callable[..., Any], shared: Any, own: Any, run: loop.Run) -> Any:
        run = run._replace(state=self._state_structure.unflatten(run.state))
        return jax.vmap(lambda own, run: part(_setup(shared, own), run))(own, run)


def shared_inputs(job: Job, recording: Recording, dtype: np.dtype) -> Any:
    """What the job's runs have in common: the problem if they share it, the cost and algorithm."""
    point = {name: values[0] for name, values in job.points(job.runs(0, 1), dtype).items()}
    key = jax.eval_shape(key_of, point) if "seed" in point else None
    code = key_of_run(apply_point(point, job.problem, job.cost, job.algorithm), recording, key)
    method = Recognised.of((job.cost, job.algorithm), code)
    return cast((job.problem if len(job.problems) == 1 else None, method), dtype)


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

    @classmethod
    def of(
        cls,
        job: Job,
        shared: Any,
        recording: Recording,
        width: int,
        dtype: np.dtype,
        devices: tuple,
    ) -> "Signature":
        """`shared` is from `shared_inputs`."""

        def describe(leaf: Any, batch: tuple[int, ...] = ()) -> jax.ShapeDtypeStruct:
            kind = jax.dtypes.canonicalize_dtype(np.result_type(leaf))
            return jax.ShapeDtypeStruct((*batch, *np.shape(leaf)[len(batch) :]), kind)

        shared = jax.tree.map(describe, shared)
        own = cast(job.inputs(job.runs(0, 1), dtype), dtype)
        shapes, structure = jax.tree.flatten(
            (shared, jax.tree.map(lambda leaf: describe(leaf, (width,)), own))
        )
        takes_steps, footprint = steps_of(job.algorithm) > 0, footprint_of(job.problem)
        kind = footprint.is_small, footprint.iterates
        return cls(structure, tuple(shapes), recording, takes_steps, *kind, dtype, devices)

    @property
    def inputs(self) -> Any:
        return jax.tree.unflatten(self.structure, self.shapes)

    @property
    def platform(self) -> str:
        return self.devices[0].platform

    def __str__(self) -> str:
        (problem, method), own = self.inputs
        states = (problem or own["problem"]).num_states
        return f"{name_of(method.tree[1])} on {states:,} states ({self.dtype})"

    def sharding(self, by_run: bool) -> NamedSharding:
        return NamedSharding(Mesh(np.array(self.devices), ("run",)), _BY_RUN if by_run else _SHARED)

    def trace(self, function: Callable[..., Any], brief: bool, *inputs: Any) -> Any:
        """One of `Parts`, for these devices. `brief` is that of `compiler_options`."""
        by_run = self.sharding(True)
        shardings = (self.sharding(False), *[by_run] * (len(inputs) - 1))
        if len(self.devices) > 1:
            specs = tuple(sharding.spec for sharding in shardings)
            function = jax.shard_map(
                function, mesh=by_run.mesh, in_specs=specs, out_specs=_BY_RUN, check_vma=False
            )
        options = compiler_options(self.platform, brief)
        jitted = jax.jit(
            storable(function),
            in_shardings=shardings,
            out_shardings=by_run,
            compiler_options=options,
        )
        with tracing_once():
            return jitted.trace(*inputs)

    def obstacle(self) -> str | None:
        """What keeps the step from being one kernel, if anything does. This compiles nothing."""
        parts, (shared, own) = Parts(self.recording), self.inputs
        run = jax.eval_shape(parts.start, shared, own)
        try:
            advance = functools.partial(parts.advance, generated=True)
            jax.eval_shape(advance, (shared, SPAN), own, run)
        except Untranslatable as stop:
            return str(stop)
        return None


def cast(tree: Any, dtype: np.dtype) -> Any:
    def convert(leaf: Any) -> np.ndarray:
        leaf = np.asarray(leaf)
        return leaf.astype(dtype, copy=False) if leaf.dtype.kind == "f" else leaf

    return jax.tree.map(convert, tree)
