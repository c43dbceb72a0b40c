"""Many runs, many steps, and stopping early."""

import numpy as np

import rescrl_jax as rc
from common import best_of, in_new_process, seconds, table
from speed import our_sweep

KEEP = ["relaxation", "multiplier", "reward_value", "objective", "constraint_values"]
KEEP += ["relaxed_thresholds", "gap", "violation", "status", "relaxation_min", "relaxation_max"]


def many_runs(thousands):
    """Microseconds for one run, after compiling."""
    problem, algorithm = rc.problems.random_cmdp(), rc.ResOPGPD(0.2, 200)

    def run(seeds):
        over = {"alpha": np.geomspace(0.01, 1, 1000), "seed": range(seeds)}
        return rc.sweep(problem, rc.QuadraticCost(1.0), algorithm, over=over, keep=KEEP)

    run(1)
    return 1e3 * seconds(lambda: run(thousands)) / thousands


def many_steps(steps):
    our_sweep(rc.problems.three_locations(), 0.005, steps)


def main():
    few, many = (in_new_process("scale", "many_runs", thousands) for thousands in (10, 1000))
    table(
        "Runs of 200 steps on the random problem, without policies",
        ["runs", "microseconds for one", "speed against 10,000", "peak GB of the process"],
        [
            [runs, f"{time:.0f}", f"{few[0] / time:.0%}", f"{peak:.2f}"]
            for runs, (time, peak) in (("10,000", few), ("1,000,000", many))
        ],
    )
    table(
        "Memory against steps, for 256 runs on three locations",
        ["steps", "peak GB of the process"],
        [[f"{n:,}", f"{in_new_process('scale', 'many_steps', n)[1]:.2f}"] for n in (1000, 10**6)],
    )
    problem, alphas = rc.problems.random_cmdp(), np.geomspace(0.002, 1, 1024)
    rows = {}
    for stop in (False, True):
        our_sweep(problem, 0.2, 100, alphas[:1], stop_early=stop)
        results = []

        def run(stop=stop, results=results):
            results.append(our_sweep(problem, 0.2, 20_000, alphas, stop_early=stop))

        time = best_of({0: run}, 1 + stop)[0]
        converged = int((results[0].status == "CONVERGED").sum())
        rows[stop] = time, f"{float(results[0].steps_taken.mean()):,.0f}", f"{converged:,}"
    table(
        "Stopping early: 1,024 α on the random problem, up to 20,000 steps",
        ["`stop_early`", "seconds", "ratio", "mean steps", "converged"],
        [
            [stop, f"{t:.1f}", f"{rows[False][0] / t:.1f}×", *rest]
            for stop, (t, *rest) in rows.items()
        ],
    )
