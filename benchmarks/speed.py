"""ResOPG-PD through `sweep`, against plain JAX and a NumPy loop."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import baselines
import rescrl_jax as rc
from common import best_of, seconds, table
from rescrl_jax.sweeps.sizing import cores

ALPHAS = np.geomspace(0.01, 1, 256)


def renumbered(problem):
    order = np.random.default_rng(0).permutation(problem.num_states)
    dense = problem.transition_matrix().toarray().reshape(*problem.reward.shape, -1)
    parts = zip(problem.constraint_names, problem.utilities, problem.thresholds, strict=True)
    constraints = {name: rc.at_least(signal[order], least) for name, signal, least in parts}
    return rc.CMDP.from_arrays(
        dense[order][:, :, order], problem.reward[order], problem.discount, constraints
    )


def cases():
    """Each problem with its step size and steps."""
    return {
        "three locations": (rc.problems.three_locations(), 0.005, 50_000),
        "random": (rc.problems.random_cmdp(), 0.2, 2_000),
        "grid": (rc.problems.monitoring_grid(), 0.05, 1_000),
    }


def our_sweep(problem, step_size, steps, alphas=ALPHAS, **options):
    algorithm = rc.ResOPGPD(step_size, steps)
    return rc.sweep(problem, rc.QuadraticCost(1.0), algorithm, over={"alpha": alphas}, **options)


def measure(problem, step_size, steps):
    whole = baselines.plain_jax(problem, step_size, steps)
    # The baselines are timed on a tenth of the steps, and all are compared per step.
    few = steps // 10
    plain = baselines.plain_jax(problem, step_size, few)

    def threaded():
        with ThreadPoolExecutor(cores()) as pool:
            parts = np.array_split(ALPHAS, cores())
            return list(pool.map(lambda part: jax.block_until_ready(plain(part)), parts))

    contenders = {
        "ours": lambda: our_sweep(problem, step_size, steps),
        "plain": lambda: plain(ALPHAS),
        "threaded": threaded,
        "numpy": lambda: baselines.numpy_run(problem, step_size, few, 0.1),
    }
    first = {name: seconds(function) for name, function in contenders.items()}
    best = best_of(contenders)
    counts = {"ours": steps * 256, "plain": few * 256, "threaded": few * 256, "numpy": few}
    each = {name: 1e9 * best[name] / count for name, count in counts.items()}
    ours = our_sweep(problem, step_size, steps).isel(alpha=slice(None, None, 8))
    pairs = zip((ours.policy, ours.relaxation, ours.multiplier), whole(ALPHAS[::8]), strict=True)
    return [
        *(f"{each[name]:,.0f}" for name in ("numpy", "plain", "threaded", "ours")),
        f"**{each['plain'] / each['ours']:.0f}×**",
        f"{each['threaded'] / each['ours']:.0f}×",
        f"{first['ours'] - best['ours']:.1f}",
        f"{max(np.abs(a.values - b).max() for a, b in pairs):.0e}",
    ]


def main():
    problems = cases()
    grid, *settings = problems["grid"]
    problems["grid, renumbered"] = (renumbered(grid), *settings)
    table(
        "ResOPG-PD, 256 α: nanoseconds for one step of one run",
        ["problem", "NumPy loop", "plain JAX", "plain JAX, threaded", "`sweep`"]
        + ["against plain", "against threaded", "compile (s)", "iterates differ by"],
        [[name, *measure(*case)] for name, case in problems.items()],
    )
