"""Compiling a whole loop as one CPU function.

XLA's CPU runtime dispatches each small operation on its own, which costs more than the arithmetic
of a small problem. It emits a call marked `xla_cpu_small_call` as a single function instead. XLA
sets that mark only on very small loops, so it is set here, one call at a time, with no global flag.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, jaxprs_in_params

# The single-function emitter fails on whatever needs the runtime (sort, scatter, LAPACK, callbacks).
# Users' code can hold anything, so only loops made of these known operations are marked.
_EMITTABLE = frozenset(
    """
    abs add add_any and argmax argmin broadcast_in_dim clamp concatenate cond convert_element_type
    copy custom_jvp_call custom_vmap_call div dynamic_slice dynamic_update_slice eq exp gather ge gt
    integer_pow iota is_finite jit le log lt max min mul ne neg not or pad platform_index pow
    reduce_and reduce_max reduce_min reduce_or reduce_sum rem reshape rev rsqrt scan select_n sign
    slice split sqrt square squeeze stack stop_gradient sub transpose unstack while
    xla_metadata_value
    """.split()
)
# Past this many numbers in one array the arithmetic outweighs dispatch, and XLA's threads help.
_LARGEST_ARRAY = 2**21


def _is_emittable(jaxpr: Jaxpr) -> bool:
    return all(
        equation.primitive.name in _EMITTABLE
        and all(getattr(out.aval, "size", 0) <= _LARGEST_ARRAY for out in equation.outvars)
        and all(map(_is_emittable, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def as_one_function(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, marked to become one function if it can. For the CPU only."""
    compiled = jax.jit(function)
    out = compiled(*args)
    if not _is_emittable(compiled.trace(*args).jaxpr.jaxpr):
        return out
    return set_xla_metadata(out, xla_cpu_small_call="true", inlineable="false")


def fused_on_cpu(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` on any platform, and as one function on a CPU."""
    compiled = jax.jit(function)
    return jax.lax.platform_dependent(
        *args, cpu=lambda *args: as_one_function(compiled, *args), default=compiled
    )
