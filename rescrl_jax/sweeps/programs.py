"""The loop's parts for a batch of runs on a set of devices, each loaded or compiled."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, Traced

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.hints import unoptimised_options
from rescrl_jax.batching.pace import Pace
from rescrl_jax.batching.stored import compile_program, load_program, lower_program, program_key
from rescrl_jax.batching.switch import is_tuned, kernel_setting, kernels_as
from rescrl_jax.codegen import trial
from rescrl_jax.codegen.launch import Kernel, noting_kernels
from rescrl_jax.core.loop import Run
from rescrl_jax.linalg.neighbours import Untranslatable
from rescrl_jax.sweeps.jobs import RunInputs
from rescrl_jax.sweeps.parts import Parts, SharedInputs
from rescrl_jax.sweeps.signature import COUNT, SPAN, Signature


class Part(NamedTuple):
    """One compiled program."""

    name: str  # of its method of `Parts`
    optimised: bool = True


ADVANCE = Part("advance")
# What runs once for a batch takes far longer to optimise than to run.
START = Part("start", optimised=False)
ANSWER = Part("answer")


class BatchProgram:
    """The compiled `Parts` for one `Signature`: `start` and `advance`, `answer`, or a judge's.

    XLA releases the GIL, so one part compiles while the next is traced.
    """

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.pace = Pace()
        self.kernel = "xla" if is_tuned() else "reference"  # the path that it takes
        self._functions = Parts(signature.recording)
        self._compiled: dict[Part, Future] = {}
        self._has_kernels = trial.is_available(signature.platform)
        self._key = program_key(signature)
        self._run_shapes: PyTree = None  # of what `start` gives
        self.iterate_shapes: PyTree = None  # of what `advance` or `answer` gives
        self._candidate: tuple[Future, Kernel] | None = None

    def prepare(self) -> "BatchProgram":
        """Load or begin to compile what is not yet there. `advance` takes longest, so it leads."""
        if not self.signature.takes_steps:
            return self.prepare_alone(ANSWER)
        if self._run_shapes is None:
            start = self._load(START)
            self._run_shapes = jax.tree.map(_shape_of, (start or self._start).out_info)
            if self._has_kernels and kernel_setting() != "warp":
                self._candidate = self._generated()
            if not self._candidate:
                self._load_or_compile(ADVANCE)
        return self.prepare_alone(START)

    def prepare_alone(self, part: Part) -> "BatchProgram":
        self._load_or_compile(part)
        return self

    def part(self, part: Part) -> Compiled:
        """Wait until it is compiled."""
        return self._compiled[part].result()

    def choose_path(self, shared: SharedInputs, first_batch: Callable[[], RunInputs]) -> None:
        """If the step is one kernel, settle whether to use it, by a trial on real runs."""
        if not self._candidate:
            return
        generated, kernel = self._candidate
        signature = self.signature

        @functools.cache
        def by_xla() -> Compiled:
            """Compiled on first use, since a cached verdict needs only the generated kernel."""
            with kernels_as("xla"):
                return self._trace(ADVANCE).lower().compile()

        def contenders() -> Any:
            by_run = first_batch()
            step_generated = functools.partial(_stepped, generated.result)
            step_by_xla = functools.partial(_stepped, by_xla)
            run = self.part(START)(shared, by_run)
            return step_generated, step_by_xla, (shared, by_run, run)

        sizes = signature.shapes, signature.recording.block, len(signature.devices)
        if trial.passes(str(signature), kernel.source, sizes, signature.devices[0], contenders):
            self._compiled[ADVANCE] = generated
            self.kernel = "generated"
        else:
            self._load_or_compile(ADVANCE)
        self._candidate = None

    def _key_of(self, part: Part) -> str | None:
        return self._key and f"{self._key}-{part.name}-{part.optimised}"

    def _inputs(self, part: Part) -> tuple[Any, ...]:
        shared, by_run = self.signature.inputs
        if part in (START, ANSWER):
            return shared, by_run
        if part == ADVANCE:
            return (shared, SPAN), by_run, self._run_shapes
        return (shared, COUNT), by_run

    def _load(self, part: Part) -> Compiled | None:
        if stored := load_program(self._key_of(part), *self._inputs(part)):
            self._note_outputs(part, stored.out_info)
            self._compiled[part] = Future()
            self._compiled[part].set_result(stored)
        return stored

    def _note_outputs(self, part: Part, outputs: PyTree) -> None:
        if part in (ADVANCE, ANSWER):
            self.iterate_shapes = jax.tree.map(
                _shape_of, outputs[1] if part == ADVANCE else outputs
            )

    def _load_or_compile(self, part: Part) -> None:
        if part in self._compiled or self._load(part):
            return
        with self._kernels_for(part), noting_kernels() as kernels:
            traced = self._start if part == START else self._trace(part)
            key, lowered = lower_program(self._key_of(part), traced)
        if kernels:
            self.kernel = "warp"
        options = None if part.optimised else unoptimised_options(self.signature.platform)
        self._compiled[part] = _in_background(compile_program, key, lowered, options)

    def _kernels_for(self, part: Part) -> contextlib.AbstractContextManager[Any]:
        """What runs once for a batch does not repay a kernel's compiling and trial."""
        runs_once = self._has_kernels and part not in (ADVANCE, ANSWER)
        return kernels_as("xla") if runs_once else contextlib.nullcontext()

    @functools.cached_property
    def _start(self) -> Traced:
        signature = self.signature
        with self._kernels_for(START):
            return signature.trace(self._functions.start, signature.small, *signature.inputs)

    def _trace(self, part: Part, **options: bool) -> Traced:
        if part == ADVANCE:
            self._start  # noqa: B018, as its trace gives the structure of the state
        signature = self.signature
        method = getattr(self._functions, part.name)
        function = functools.wraps(method)(functools.partial(method, **options))
        brief = signature.small and not (part == ADVANCE and signature.iterates)
        traced = signature.trace(function, brief, *self._inputs(part))
        self._note_outputs(part, traced.out_info)
        return traced

    def _generated(self) -> tuple[Future, Kernel] | None:
        """`advance` with the step as one kernel, and that kernel, which is yet to be tried."""
        try:
            traced = self._trace(ADVANCE, generated=True)
        except Untranslatable:
            return None
        with trial.guarded(str(self.signature)), noting_kernels() as kernels:
            compiled = _in_background(traced.lower().compile)
            return compiled, next(kernel for kernel in kernels if kernel.is_whole_step)
        return None


def _stepped(
    advance: Callable[[], Compiled], inputs: tuple[SharedInputs, RunInputs, Run], steps: int
) -> PyTree:
    shared, by_run, run = inputs
    after, _ = advance()((shared, np.array([0, steps, 0], np.int32)), by_run, run)
    return after.state, after.sums, after.window, after.regret


def _in_background(function: Callable[..., Any], *arguments: object) -> Future:
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future


def _shape_of(output: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(output.shape, output.dtype)


program_for = functools.lru_cache(maxsize=64)(BatchProgram)
