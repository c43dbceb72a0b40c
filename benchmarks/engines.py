"""Where the batched JAX engine overtakes the host, from a new process. It sets `engine="auto"`."""

import time

import numpy as np

import rescrl_jax as rc
from common import in_new_process, table

RUNS = (250, 1000, 4000)


def sweep(engine, problems, runs):
    """Seconds for a sweep over α from 0.01 to 10, with the runs split among random problems."""
    import xarray  # noqa: F401  (`sweep` would import it while it is timed)

    some = [rc.problems.random_cmdp(seed) for seed in range(problems)]
    over = {"alpha": np.geomspace(0.01, 10, runs // problems)}
    began = time.perf_counter()
    results = rc.sweep(some, rc.QuadraticCost(1.0), rc.Exact(engine=engine), over=over)
    assert (results.status == "CONVERGED").all()
    return time.perf_counter() - began


def main():
    def cells(problems, runs):
        times = (in_new_process("engines", "sweep", e, problems, runs)[0] for e in ("host", "jax"))
        return [f"{seconds:.1f}" for seconds in times]

    table(
        "`Exact` on the paper's random problem: seconds from a new process",
        ["runs", "one problem, host", "JAX", "a problem each, host", "JAX"],
        [[f"{runs:,}", *cells(1, runs), *cells(runs, runs)] for runs in RUNS],
    )
