"""Choosing between the fused kernel and XLA's elimination.

The choice is made as a program is lowered, because only then are its platform and the width of its
batch known. So it reaches every solve alike: in a sweep, under a user's `jit`, or in a gradient.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from rescrl_jax.batching.switch import kernel_setting
from rescrl_jax.linalg.fused import trial
from rescrl_jax.linalg.fused.variant import Variant

_CHOSEN: ContextVar[set[str]] = ContextVar("chosen")
_solve = Primitive("fused_solve")


def fused_or(
    on_cpu: Callable[[], Array], variant: Variant, rival: trial.Rival, *arrays: Array
) -> Array:
    """`on_cpu()`, or on a GPU the better of the kernel and its rival. The arrays have lanes."""
    elsewhere = functools.partial(_solve.bind, *arrays, variant=variant, rival=rival)
    if kernel_setting() == "warp":
        return elsewhere()
    return lax.platform_dependent(cpu=on_cpu, default=elsewhere)


@contextlib.contextmanager
def noting_kernels() -> Iterator[set[str]]:
    """Yield a set that gains "warp" if a program that is lowered meanwhile uses the kernel."""
    chosen: set[str] = set()
    token = _CHOSEN.set(chosen)
    try:
        yield chosen
    finally:
        _CHOSEN.reset(token)


def _result(*arrays: Any, **_: Any) -> Any:
    shape = (*arrays[-1].shape[:-1], max(array.shape[-1] for array in arrays))
    return jax.core.ShapedArray(shape, arrays[-1].dtype)


def _lower(
    platform: str | None, context: Any, *arrays: Any, variant: Variant, rival: trial.Rival
) -> Any:
    lanes, solve = (
        tuple(x.shape[-1] for x in context.avals_in),
        functools.partial(rival.solve, variant.transpose),
    )
    if platform and trial.verdict_on(variant, lanes, platform, rival).is_used:
        solve = functools.partial(trial.fused_solve, variant)
        _CHOSEN.get(set()).add("warp")
    return mlir.lower_fun(solve, multiple_results=False)(context, *arrays)


_solve.def_abstract_eval(_result)
for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(_solve, functools.partial(_lower, _platform), platform=_platform)
