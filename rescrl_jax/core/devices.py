"""When runs are worth sending to a GPU."""

from rescrl_jax.batching.placement import runs_for_a_gpu
from rescrl_jax.batching.switch import kernel_setting
from rescrl_jax.codegen import trial
from rescrl_jax.core.protocol import Algorithm, is_neural
from rescrl_jax.model.constrained import Constrained
from rescrl_jax.model.interface import footprint_of
from rescrl_jax.model.problem import Problem


def gpu_threshold(
    problem: Constrained, algorithm: Algorithm, cores: int, has_plain_steps: bool = False
) -> int:
    """From how many runs a GPU should beat so many cores. Plain steps can be one kernel."""
    if kernel_setting() == "generated":  # which a CPU could only emulate
        return 1
    # A network or a simulator may be of any size, so it goes where JAX would put it.
    if is_neural(algorithm, problem) or not isinstance(problem, Problem):
        return 1
    has_kernels = trial.is_available("gpu")
    return runs_for_a_gpu(
        footprint_of(problem), problem.num_states, cores, has_kernels, has_plain_steps
    )
