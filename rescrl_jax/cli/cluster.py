"""Joining the processes of a distributed sweep."""

import os
from typing import Any

import jax


def join_hosts(distributed: bool, coordinator: str | None, count: Any, rank: Any) -> None:
    given = [value is not None for value in (coordinator, count, rank)]
    if any(given) and not (all(given) and distributed):
        raise ValueError(
            "--distributed, --coordinator, --num-processes and --process-id go together"
        )
    if not distributed:
        return
    # That service would take SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    if all(given):
        # JAX would listen on every interface. Behind NAT, the variable names the one to use.
        bound = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or coordinator
        options: Any = {"cluster_detection_method": "deactivate", "coordinator_bind_address": bound}
        jax.distributed.initialize(coordinator, count, rank, **options)
        return
    try:
        jax.distributed.initialize()
    except ValueError:
        raise ValueError(
            "--distributed found no cluster, such as Slurm: give --coordinator, "
            "--num-processes and --process-id"
        ) from None
