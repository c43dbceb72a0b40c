"""Compiling a kernel with NVIDIA's `cuda.core`, and launching it on XLA's own stream."""

import contextlib
import functools

import numpy as np
from cuda import core
from cuda.bindings import driver, nvrtc
from jax.experimental.buffer_callback import Buffer, ExecutionContext

from rescrl_jax.batching.cache import cached, digest
from rescrl_jax.batching.placement import devices_of
from rescrl_jax.linalg.neighbours import WARP

_ENTRY = """
extern "C" __global__ void __launch_bounds__(32)
steps(int runs, const int* count, const unsigned* shared, const unsigned* own, unsigned* out) {
    rescrl::advance(blockIdx.x * 32 + threadIdx.x, runs, *count, shared, own, out);
}
"""


def toolchain() -> object:
    """The versions of the compiler and the driver, which a cached verdict depends on."""
    release = None
    with contextlib.suppress(Exception):  # it needs NVML, which a container may lack
        release = core.system.get_kernel_mode_driver_version()
    return _compiler(), driver.cuDriverGetVersion()[1], release


def _compiler() -> object:
    return core.__version__, nvrtc.nvrtcVersion()[1:]


def compiled(source: str, architecture: str) -> bytes:
    """For an architecture such as "sm_90". A cubin, as a driver older than NVRTC refuses PTX."""
    options = core.ProgramOptions(
        arch=architecture, std="c++17", device_as_default_execution_space=True
    )
    return bytes(core.Program(source + _ENTRY, "c++", options).compile("cubin").code)


@functools.cache
def _kernel(source: str, architecture: str) -> tuple[core.ObjectCode, core.Kernel]:
    """It belongs to no context, so it serves every such GPU. Its library must outlive it."""
    key = digest(_compiler(), source, _ENTRY, architecture) + "-cubin"
    library = core.ObjectCode.from_cubin(cached(key, lambda: compiled(source, architecture)))
    return library, library.get_kernel("steps")


def _kernel_on(source: str, ordinal: int) -> core.Kernel:
    """It makes the GPU's primary context, which is XLA's too, current on this thread."""
    card = core.Device(ordinal)
    card.set_current()
    return _kernel(source, f"sm_{card.arch}")[1]


def load(source: str) -> None:
    """Before any launch, so that a failure is an exception here and not within XLA."""
    for device in devices_of("cuda"):
        _kernel_on(source, device.local_hardware_id)


def launch(
    source: str, blocks: int, context: ExecutionContext, out: Buffer, *inputs: Buffer
) -> None:
    """Queue the kernel behind XLA's earlier work. XLA calls this once for each GPU."""
    kernel = _kernel_on(source, out.__dlpack_device__()[1])
    stream = core.Stream.from_handle(context.stream)
    config = core.LaunchConfig(blocks, block=WARP)
    # A Python integer is passed as an address, and a NumPy one at its own width.
    addresses = [buffer.__cuda_array_interface__["data"][0] for buffer in (*inputs, out)]
    core.launch(stream, config, kernel, np.int32(out.shape[0]), *addresses)
