"""Learning from samples: `Online`, `Sampled`, `ParametricPD`, and the time per transition."""

import functools

import jax
import numpy as np

import rescrl_jax as rc
from common import best_of, in_new_process, seconds, table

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


def online(name, step_size, steps, horizon, record_loss=True):
    """The median loss at the end, or the median gap."""
    method = rc.Online(rc.ResOPGPD(step_size, steps), horizon=horizon)
    options = {"record_every": steps, "record_loss": True} if record_loss else {}
    problem, over = getattr(rc.problems, name)(), {"seed": range(64)}
    results = rc.sweep(problem, rc.QuadraticCost(0.1), method, over=over, **options)
    return float(results["history_loss" if record_loss else "gap"].median())


def online_table():
    sizes = {"three_locations": 0.05, "random_cmdp": 0.1, "monitoring_grid": 0.05}
    budgets = (500, 20), (2000, 50)
    table(
        "Online ResOPG-PD at α = 0.1: the median loss of 64 seeds",
        ["problem", "step size", "10,000 transitions", "100,000 transitions"],
        [[n, size, *(f"{online(n, size, *b):.1e}" for b in budgets)] for n, size in sizes.items()],
    )
    run = functools.partial(in_new_process, "learning", "online", "random_cmdp", 0.1, 2000, 50)
    row = [f"{seconds(functools.partial(run, loss)):.1f}" for loss in (False, True)]
    table(
        "64 seeds for 100,000 transitions, in a new process",
        ["seconds", "with `record_loss`"],
        [row],
    )


def moves_table():
    rows, method = [], rc.Sampled(rc.ResOPGPD(0.05, 200), 8, 60)
    for name in ("random_cmdp", "monitoring_grid"):
        problem = getattr(rc.problems, name)()
        swept = functools.partial(rc.sweep, problem, rc.QuadraticCost(0.1), method)
        best = best_of({n: functools.partial(swept, over={"seed": range(n)}) for n in (4, 64)}, 4)
        moves = 64 * 201 * 8 * 60 * (1 + problem.num_actions)
        rows.append([name, f"{1e9 * best[64] / moves:.0f}", f"{best[4] / best[64]:.2f}"])
    table(
        "A sampled transition",
        ["problem", "nanoseconds, with 64 seeds", "4 seeds against 64"],
        rows,
    )


def main():
    online_table()
    moves_table()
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
