"""When runs are worth sending to a GPU."""

from rescrl_jax.batching.placement import runs_for_a_gpu
from rescrl_jax.batching.switch import kernel_setting
from rescrl_jax.codegen import trial
from rescrl_jax.core.kinds.registry import kind_of
from rescrl_jax.core.methods import Method
from rescrl_jax.model.constrained import Constrained


def gpu_threshold(
    problem: Constrained, method: Method, cores: int, has_plain_steps: bool = False
) -> int:
    """The number of runs from which a GPU should beat these cores. Plain steps can be fused."""
    if kernel_setting() == "generated":  # which a CPU could only emulate
        return 1
    # A network or a simulator may be of any size, so it goes where JAX would put it.
    kind = kind_of(problem)
    if kind.is_neural(method) or problem.policy_shape is None:
        return 1
    has_kernels = trial.is_available("gpu")
    return runs_for_a_gpu(
        kind.footprint(method), problem.policy_shape[-2], cores, has_kernels, has_plain_steps
    )
