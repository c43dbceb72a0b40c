"""One case of the GPU report, in a process of its own: python gpu_cases.py FUNCTION JSON.

It prints a line once it has a first answer, and then waits for a line before it times anything. So
many cases can compile at once, and each still has the GPU to itself for its timing.
"""

import json
import sys
import time

import jax
import numpy as np

import baselines
import rescrl_jax as rc

# ResOPG-PD's step size and steps in the paper.
PROBLEMS = {
    "three_locations": (0.005, 100_000),
    "random_cmdp": (0.2, 2000),
    "monitoring_grid": (0.05, 2000),
}
FIRST_STEPS, LEAST_SECONDS = 25, 0.3
ALLOWED_ERROR = {"float64": 1e-9, "float32": 2e-3}


def swept(name, alphas, steps, dtype, **options):
    problem, method = getattr(rc.problems, name)(), rc.ResOPGPD(PROBLEMS[name][0], steps)
    options |= {"over": {"alpha": alphas}, "dtype": dtype, "devices": jax.local_devices()[:1]}
    return rc.sweep(problem, rc.QuadraticCost(1.0), method, **options)


def seconds(function):
    began = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - began


def wait_for_the_card():
    print(flush=True)
    sys.stdin.readline()


def check(name, dtype):
    """The path that `RESCRL_KERNELS` names, with records, against a plain NumPy loop."""
    alphas = np.geomspace(0.02, 0.2, 5)
    results = swept(name, alphas, FIRST_STEPS, dtype, record_every=10)
    wait_for_the_card()
    problem, error = getattr(rc.problems, name)(), 0
    for i, alpha in enumerate(alphas):
        wanted = baselines.numpy_run(problem, PROBLEMS[name][0], FIRST_STEPS, alpha)
        found = results.policy[i], results.relaxation[i], results.multiplier[i]
        errors = [abs(a.values - b).max() for a, b in zip(found, wanted, strict=True)]
        error = np.max([error, *errors])
    is_right = bool(error <= ALLOWED_ERROR[dtype])
    return {"kernel": results.kernel, "error": float(error), "is_right": is_right}


def ours(name, dtype, runs, most_steps):
    alphas, steps = np.geomspace(0.01, 1, runs), FIRST_STEPS

    def sweep():
        return swept(name, alphas, steps, dtype, keep=["gap"])

    kernel = sweep().kernel
    wait_for_the_card()
    most_steps = min(most_steps, PROBLEMS[name][1])
    while (took := seconds(sweep)) < LEAST_SECONDS and steps < most_steps:
        steps = min(8 * steps, most_steps)
    return {"kernel": kernel, "nanoseconds": 1e9 * min(took, seconds(sweep)) / steps / runs}


def plain(name, dtype, runs, most_steps):
    """Its steps are compiled in, so it is timed over calls that are queued one behind another."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    problem, alphas = getattr(rc.problems, name)(), np.geomspace(0.01, 1, runs).astype(dtype)
    run = baselines.plain_jax(problem, PROBLEMS[name][0], FIRST_STEPS, dtype)
    seconds(lambda: run(alphas))
    wait_for_the_card()
    calls, alphas = 1, jax.device_put(alphas)
    while (took := seconds(lambda n=calls: [run(alphas) for _ in range(n)])) < LEAST_SECONDS:
        if calls * FIRST_STEPS >= most_steps:
            break
        calls *= 4
    return {"nanoseconds": 1e9 * took / (calls * FIRST_STEPS) / runs}


if __name__ == "__main__":
    function = {"check": check, "ours": ours, "plain": plain}[sys.argv[1]]
    print(json.dumps(function(**json.loads(sys.argv[2]))), flush=True)
