"""A linear solve as one operation, whose code is chosen for its platform as it is lowered.

Here it is XLA's elimination. `codegen/evaluation.py` adds a generated kernel for a GPU.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from rescrl_jax.batching.lanes import count_lanes
from rescrl_jax.batching.switch import kernel_setting
from rescrl_jax.linalg.neighbours import Neighbours

solve_p = Primitive("evaluation")


class Structure(NamedTuple):
    """One way of storing transitions, as a few arrays."""

    solve: Callable[..., Array]  # XLA's: (transpose, *arrays, policy, discount, rhs), on lanes
    neighbours: Callable[..., Neighbours]  # from one run's arrays
    example: Callable[..., list[Any]]  # one run's arrays, from a generator and their shapes


def solve_anywhere(
    on_cpu: Callable[[], Array], structure: Structure, transpose: bool, *arrays: Array
) -> Array:
    """`on_cpu()`, or on a GPU the better of the kernel and XLA. The arrays have lanes."""
    elsewhere = functools.partial(solve_p.bind, *arrays, structure=structure, transpose=transpose)
    if kernel_setting() == "generated":
        return elsewhere()
    return lax.platform_dependent(cpu=on_cpu, default=elsewhere)


def _result(*arrays: ShapedArray, **_: object) -> ShapedArray:
    return ShapedArray((*arrays[-1].shape[:-1], count_lanes(arrays)), arrays[-1].dtype)


def _by_xla(*arrays: Array, structure: Structure, transpose: bool) -> Array:
    return structure.solve(transpose, *arrays)


solve_p.def_abstract_eval(_result)
mlir.register_lowering(solve_p, mlir.lower_fun(_by_xla, multiple_results=False))
