"""Whether some runs are better off on the CPU than on a GPU.

Every figure is an estimate, and none was timed on a GPU. Those of a step that is one kernel come
from its machine code for an H100, and may be off by a factor of two. Any other step takes at least
as long as its launches, however few its runs are.
"""

import jax

from rescrl_jax.batching.widths import Footprint

_BREAK_EVEN = {"tiny": 700, "dense": 100, "banded": 130}  # runs, against 16 cores
_LAUNCH_SECONDS = 5e-6
_CORE_SECONDS = {False: 0.6e-9, True: 3e-9}  # for each number of a workspace, by `iterates`
_STEP_LAUNCHES = 20
_ITERATING_LAUNCHES = 300
_LAUNCHES_FOR_A_STATE = {"tiny": 0, "dense": 7, "banded": 12}  # in XLA's elimination


def runs_for_a_gpu(
    footprint: Footprint, states: int, cores: int, has_kernels: bool, has_plain_steps: bool
) -> int:
    """How many runs a GPU needs to beat so many cores."""
    is_one_kernel = has_kernels and has_plain_steps and footprint.layers == 1
    if is_one_kernel and not footprint.iterates:
        return max(1, _BREAK_EVEN[footprint.kind] * cores // 16)
    if footprint.iterates:
        launches = _ITERATING_LAUNCHES
    elif footprint.layers > 1:
        launches = _STEP_LAUNCHES + 6 * footprint.layers
    else:
        per_state = 0 if has_kernels else _LAUNCHES_FOR_A_STATE.get(footprint.kind, 7)
        launches = _STEP_LAUNCHES + per_state * states
    seconds_on_a_core = _CORE_SECONDS[footprint.iterates] * footprint.workspace
    # One run cannot be shared between cores.
    needed = launches * _LAUNCH_SECONDS / seconds_on_a_core
    return 1 if needed <= 1 else int(cores * needed)


def devices_of(platform: str) -> tuple[jax.Device, ...]:
    """The local devices. There is not even a CPU if JAX has been told to use a GPU alone."""
    try:
        return tuple(jax.local_devices(backend=platform))
    except RuntimeError:
        return ()
