"""XLA's options for a top-level program. A nested `jax.jit`, such as `solve`'s, cannot take any."""

from typing import Any

import jax


def compiler_options(platform: str, brief: bool = False) -> dict[str, Any]:
    """`brief` is for a program that takes longer to compile than it will ever run."""
    if platform != "cpu":
        return {}
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    # The older emitter compiles in half the time, but large gathers run slower. JAX 0.11 drops it.
    if jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = not brief
    return options
