"""Compiling a kernel with NVIDIA Warp, and calling it from JAX on a GPU.

Warp keeps each binary in its own cache, by the source and the card's architecture.
"""

import functools
from typing import Any

import warp as wp
from jax import Array

from rescrl_jax.batching.cache import digest
from rescrl_jax.batching.placement import devices_of
from rescrl_jax.codegen.neighbours import WARP

wp.config.log_level = max(wp.config.log_level, wp.LOG_WARNING)
_CALL = "rescrl::advance(thread, own.shape[0], count.data[0], shared.data, own.data, out.data);"


def toolchain() -> object:
    wp.init()
    return wp.__version__, wp.get_cuda_driver_version()


@functools.cache
def kernel_of(source: str) -> Any:
    whole, words, rows = wp.array(dtype=wp.int32), wp.array(dtype=wp.uint32), wp.array2d[wp.uint32]
    build = wp.ModuleBuildOptions(extra_cuda_preamble=source)
    options = {"extra_build_options": build, "block_dim": WARP, "cuda_output": "cubin"}

    @wp.func_native(f"{_CALL}  /* {digest(source)} */")
    def advance(thread: int, count: whole, shared: words, own: rows, out: rows): ...

    @wp.kernel(
        module="unique",
        module_options=options,
        enable_backward=False,
        launch_bounds=WARP,
        grid_stride=False,
    )
    def steps(count: whole, shared: words, own: rows, out: rows):
        advance(wp.tid(), count, shared, own, out)

    return steps


def load(source: str) -> None:
    """Before any launch, since nothing may be loaded while XLA captures a CUDA graph."""
    for device in devices_of("cuda"):
        wp.load_module(kernel_of(source).module, wp.device_from_jax(device), block_dim=WARP)


def run(source: str, threads: int, shape: tuple[int, int], *arguments: Array) -> Array:
    options = {"block_dim": WARP, "module_preload_mode": wp.JaxModulePreloadMode.NONE}
    call = wp.jax_kernel(kernel_of(source), **options)
    return call(*arguments, launch_dims=threads, output_dims={"out": shape})[0]
