"""The loop's three parts, compiled for a batch of runs on a set of devices."""

import contextlib
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from rescrl_jax.batching.hints import unoptimised_options
from rescrl_jax.batching.switch import is_tuned, kernel_setting, kernels_as
from rescrl_jax.codegen import trial
from rescrl_jax.codegen.graph import Untranslatable
from rescrl_jax.codegen.launch import Kernel, noting_kernels
from rescrl_jax.sweeps.signature import SPAN, Signature, batched

_FEW_BATCHES = 2
_FINISHING = threading.Lock()


class Program:
    """The compiled parts. XLA lets go of the interpreter, so they compile while more is traced."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.stretch = 1  # steps in one call of `advance`, learnt as the program runs
        self.kernel = "xla" if is_tuned() else "reference"  # the path that it takes
        start, _, finish = batched(signature.recording)
        shared, own = signature.inputs
        has_kernels = signature.takes_steps and trial.is_available(signature.platform)
        # What runs once for a batch does not repay a kernel's compiling and trial.
        once = functools.partial(kernels_as, "xla") if has_kernels else contextlib.nullcontext
        with once():
            lowered = self._lower(signature.trace(start, signature.small, shared, own))
        self._parts, self._run = {"start": _in_background(lowered.compile)}, _shapes(lowered)
        self._candidate = self._generated() if has_kernels and kernel_setting() != "warp" else None
        if signature.takes_steps and not self._candidate:
            self._parts["advance"] = _in_background(self._lower(self._advance()).compile)
        with once():
            traced = signature.trace(finish, signature.small, shared, own, self._run)
            self._finish = self._lower(traced)

    def prepare(self, batches: int) -> "Program":
        """Compile `finish`. For a few small batches, optimising it costs more than it saves."""
        signature, parts = self.signature, self._parts
        unoptimised = batches <= _FEW_BATCHES and signature.small and signature.takes_steps
        name = "unoptimised finish" if unoptimised else "finish"
        if not parts.keys() & {name, "finish"}:
            options = unoptimised_options(signature.platform) if unoptimised else None
            parts[name] = _in_background(_compile_finish, self._finish, options)
        return self

    def choose_path(self, shared: Any, first_batch: Callable[[], Any]) -> None:
        """If the step is one kernel, settle whether to use it, by a trial on real runs."""
        if not self._candidate:
            return
        (ours, kernel), signature = self._candidate, self.signature

        def contenders() -> Any:
            with kernels_as("xla"):
                theirs = self._advance().lower().compile()
            own = jax.device_put(first_batch(), signature.sharding(by_run=True))
            both = (functools.partial(_stepped, advance) for advance in (ours.result(), theirs))
            return *both, (shared, own, self.part("start")(shared, own))

        sizes = signature.shapes, signature.recording.block, len(signature.devices)
        if trial.passes(str(signature), kernel.source, sizes, signature.devices[0], contenders):
            self._parts["advance"], self.kernel = ours, "generated"
        else:
            self._parts["advance"] = _in_background(self._lower(self._advance()).compile)
        self._candidate = None

    def part(self, name: str) -> Any:
        """Wait until it is compiled."""
        return (self._parts.get(name) or self._parts[f"unoptimised {name}"]).result()

    def _advance(self, generated: bool = False) -> Any:
        signature, (shared, own) = self.signature, self.signature.inputs
        advance = batched(signature.recording, generated)[1]
        brief = signature.small and not signature.iterates
        return signature.trace(advance, brief, (shared, SPAN), own, self._run)

    def _lower(self, traced: Any) -> Any:
        with noting_kernels() as kernels:
            lowered = traced.lower()
        self.kernel = "warp" if kernels else self.kernel
        return lowered

    def _generated(self) -> tuple[Future, Kernel] | None:
        """`advance` with the step as one kernel, and that kernel, which is yet to be tried."""
        try:
            traced = self._advance(generated=True)
        except Untranslatable:
            return None
        with trial.guarded(str(self.signature)), noting_kernels() as kernels:
            compiled = _in_background(traced.lower().compile)
            return compiled, next(kernel for kernel in kernels if kernel.is_whole_step)
        return None


def _stepped(advance: Any, inputs: Any, steps: int) -> Any:
    after = advance((inputs[0], np.array([0, steps, 0], np.int32)), *inputs[1:])
    return after.state, after.sums, after.window, after.regret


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
