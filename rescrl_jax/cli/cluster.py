"""Joining the processes of a distributed sweep."""

import os

import jax


def join_cluster(
    distributed: bool, coordinator: str | None, count: int | None, rank: int | None
) -> None:
    given = [value is not None for value in (coordinator, count, rank)]
    if any(given) and not (all(given) and distributed):
        raise ValueError(
            "--distributed, --coordinator, --num-processes and --process-id go together"
        )
    if not distributed:
        return
    # JAX's preemption service would intercept SIGTERM, which the sweep handles itself.
    jax.config.update("jax_enable_preemption_service", False)
    if all(given):
        # JAX would listen on every interface. Behind NAT, the variable names the one to use.
        address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or coordinator
        jax.distributed.initialize(
            coordinator,
            count,
            rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        return
    try:
        jax.distributed.initialize()
    except ValueError:
        raise ValueError(
            "--distributed found no cluster, such as Slurm: give --coordinator, "
            "--num-processes and --process-id"
        ) from None
