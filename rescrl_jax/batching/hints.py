"""Steering XLA's fusion: a whole loop as one CPU function, and arrays that it must not recompute.

XLA's CPU runtime dispatches each small operation on its own, which costs more than the arithmetic
of a small problem. It emits a call marked `xla_cpu_small_call` as a single function instead. XLA
sets that mark only on very small loops, so it is set here, one call at a time, with no global flag.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, jaxprs_in_params

from rescrl_jax.batching.switch import instead_of, is_tuned

# The single-function emitter fails on what needs the runtime (sort, scatter, LAPACK, callbacks).
# Users' code can hold anything, so only loops made of these known operations are marked.
_EMITTABLE = frozenset(
    """
    abs add add_any and argmax argmin broadcast_in_dim clamp concatenate cond convert_element_type
    copy custom_jvp_call custom_vmap_call div dynamic_slice dynamic_update_slice eq exp gather ge gt
    integer_pow iota is_finite jit le log lt max min mul ne neg not or pad platform_index pow
    reduce_and reduce_max reduce_min reduce_or reduce_sum rem reshape rev rsqrt scan select_n sign
    slice split sqrt square squeeze stack stop_gradient sub transpose unstack while
    optimization_barrier xla_metadata_value
    """.split()
)
# Past this many numbers in one array the arithmetic outweighs dispatch, and XLA's threads help.
_LARGEST_ARRAY = 2**21
# XLA hands reductions of a few thousand numbers to a library, which the emitter cannot call.
_LARGEST_REDUCTION = 1024


def _is_emittable(jaxpr: Jaxpr) -> bool:
    for equation in jaxpr.eqns:
        name, atoms = equation.primitive.name, (*equation.invars, *equation.outvars)
        limit = _LARGEST_REDUCTION if name.startswith("reduce_") else _LARGEST_ARRAY
        if name not in _EMITTABLE or any(getattr(x.aval, "size", 0) > limit for x in atoms):
            return False
        if not all(map(_is_emittable, jaxprs_in_params(equation.params))):
            return False
    return True


@instead_of(lambda function, *args: function(*args))
def as_one_function(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, marked to become one function if it can. For the CPU only."""
    compiled = jax.jit(function)
    if not _is_emittable(compiled.trace(*args).jaxpr.jaxpr):
        return compiled(*args)

    # The emitter aborts the process on an argument that optimisation has left unused. So the call
    # hands its arguments back. Barriers hide that nobody wants them, and that some are constants.
    @jax.jit
    def one_function(*args: Any) -> Any:
        return compiled(*args), lax.optimization_barrier(args)

    outputs = one_function(*lax.optimization_barrier(args))
    marked = set_xla_metadata(outputs, xla_cpu_small_call="true", inlineable="false")
    return lax.optimization_barrier(marked)[0]


@instead_of(lambda array: array)
def computed_once(array: Array) -> Array:
    """`array`, computed once.

    XLA repeats cheap arithmetic, however long, for each entry that reads the result, and a barrier
    alone does not stop it. It never repeats a division by a whole array, so this divides by ones.
    """
    return array / lax.optimization_barrier(jnp.ones_like(array))


def compiler_options(platform: str, brief: bool = False) -> dict[str, Any]:
    """XLA's options for a top-level program. A nested `jax.jit`, such as `solve`'s, takes none.

    `brief` is for a program that takes longer to compile than it will ever run.
    """
    if platform != "cpu" or not is_tuned():
        return {}
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    # The older emitter compiles in half the time, but large gathers run slower. JAX 0.11 drops it.
    if jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = not brief
    return options
