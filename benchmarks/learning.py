"""Learning from samples: `ParametricPD`, the gain from batching it, and `Sampled`."""

import jax
import numpy as np

import rescrl_jax as rc
from common import best_of, table

STEPS = 20_000


def accuracy(problem, alpha, learning_rate, trajectories):
    cost = rc.QuadraticCost(alpha)
    algorithm = rc.ParametricPD(learning_rate, STEPS, trajectories=trajectories)
    results = rc.sweep(problem, cost, algorithm, over={"seed": range(16)}, average=True)
    exact = rc.sweep(problem, cost).relaxation.values
    errors = np.abs(results.average_relaxation.values - exact).max(axis=1)
    spread = f"{errors.min():.3f} to {errors.max():.3f}"
    return trajectories or "exact", learning_rate, f"{np.median(errors):.3f}", spread


def batching():
    problem, cost = rc.problems.monitoring_grid(), rc.QuadraticCost(0.08)
    algorithm = rc.ParametricPD(0.03, 200, trajectories=8)
    one = jax.jit(lambda key: rc.solve(problem, cost, algorithm, key=key))
    keys = [jax.random.key(seed) for seed in range(256)]
    best = best_of(
        {
            "serial": lambda: [jax.block_until_ready(one(key)) for key in keys],
            "sweep": lambda: rc.sweep(problem, cost, algorithm, over={"seed": range(256)}),
        }
    )
    return (
        f"{best['serial']:.2f}",
        f"{best['sweep']:.2f}",
        f"**{best['serial'] / best['sweep']:.1f}×**",
    )


def sampled(problem, step_size, steps, trajectories, horizon):
    cost, over = rc.QuadraticCost(0.1), {"seed": range(16)}
    algorithm = rc.Sampled(rc.ResOPGPD(step_size, steps), trajectories, horizon)
    results = rc.sweep(problem, cost, algorithm, over=over, average=True, record_every=steps)
    errors = abs(results.average_relaxation - rc.sweep(problem, cost).relaxation).max("constraint")
    found = f"{errors.median():.3f}", f"{errors.min():.3f} to {errors.max():.3f}"
    samples = f"{results.history_environment_steps.max():.1e}"
    return step_size, f"{steps:,}", trajectories, horizon, samples, *found


def sampled_table():
    cases = {
        "three locations": (rc.problems.three_locations(), 0.02, 20_000, 16, 60),
        "random": (rc.problems.random_cmdp(), 0.05, 5_000, 16, 60),
        "grid": (rc.problems.monitoring_grid(), 0.02, 20_000, 16, 60),
    }
    header = ["problem", "step size", "steps", "trajectories", "horizon", "environment steps"]
    table(
        "Sampled ResOPG-PD at α = 0.1: the averaged ξ's largest error, over 16 seeds",
        [*header, "median", "range"],
        [[name, *sampled(*case)] for name, case in cases.items()],
    )


def main():
    sampled_table()
    table(
        "256 sampled runs on the grid, 200 steps of 8 trajectories: seconds",
        ["compiled, one after another", "`sweep`", "ratio"],
        [batching()],
    )
    cases = {
        "three locations, α = 0.1": (rc.problems.three_locations(), 0.1, 0.01),
        "grid, α = 0.08": (rc.problems.monitoring_grid(), 0.08, 0.03),
    }
    table(
        f"The averaged ξ after {STEPS:,} steps: its largest distance from Exact's, over 16 seeds",
        ["problem", "trajectories", "learning rate", "median", "range"],
        [[name, *accuracy(*case, count)] for name, case in cases.items() for count in (None, 16)],
    )
