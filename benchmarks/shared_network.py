"""One network for a whole sweep (`share_network=True`), beside a separate run for each point."""

import functools

import jax
import numpy as np
import xarray

import rescrl_jax as rc
import simulators
from common import best_of, table
from rescrl_jax.problems.point_mass import optimum

COST, SEEDS = rc.QuadraticCost(1.0), range(100, 103)
ALPHAS = np.geomspace(0.003, 3, 16)
THREE_BEACONS = {
    "target": (0.3, 1.0, 0.5),
    "beacons": ((-1.0, 0.0, 0.0), (1.0, 0.0, 0.0), (0.0, -1.0, 0.5)),
    "limits": (15.0, 24.0, 20.0),
}
shared = functools.partial(rc.ResPPO, share_network=True)
# With the 46,080 steps of calibration, this is under twice the default budget of one run.
SHARED = shared(550_000)


def loss(results, best):
    return (results.objective / best - 1).median("seed")


def tracking():
    rows = []
    for name, options in {"2 constraints": {}, "3 constraints": THREE_BEACONS}.items():
        task, best = rc.problems.tracking(**options), optimum(ALPHAS, **options).objective
        over = {"alpha": ALPHAS, "seed": SEEDS}
        one, separate = (rc.sweep(task, COST, it, over=over) for it in (SHARED, rc.ResPPO()))
        between = np.sqrt(ALPHAS[1:] * ALPHAS[:-1])
        start = one.isel(alpha=0, drop=True)
        new = rc.sweep(task, COST, shared(0), over=over | {"alpha": between}, start=start)
        losses = loss(one, best), loss(new, optimum(between, **options).objective)
        rows.append([name, *(f"{x.max():.1%}" for x in (*losses, loss(separate, best)))])

    alphas, thresholds = ALPHAS[::2], np.linspace(8, 36, 8)
    over = {"threshold.beacon1": thresholds, "alpha": alphas, "seed": SEEDS}
    grid = rc.sweep(rc.problems.tracking(), COST, shared(1_000_000), over=over)
    optima = [optimum(alphas, limits=(threshold, 24.0)).objective for threshold in thresholds]
    worst = loss(grid, xarray.concat(optima, grid["threshold.beacon1"])).max()
    rows.append(["8 α × 8 thresholds, 1,000,000 steps", f"{worst:.1%}", "", ""])
    header = ["tracking", "shared", "new α, by calibration", "separate runs"]
    table("The largest loss at any of 16 α, as a fraction of the optimal objective", header, rows)


def earned(problem, results):
    """The objective at the ξ that the policy needs, which on an environment it is already."""
    if "policy" not in results:
        return results.objective
    violations = (np.asarray(problem.thresholds) - results.constraint_values).clip(min=0)
    return results.reward_value - results.alpha * (violations**2).sum("constraint")


def other_tasks():
    cases = {
        "the paper's grid": (rc.problems.monitoring_grid(), np.geomspace(0.03, 0.17, 6), 300_000),
        "detour": (simulators.detour(), np.geomspace(0.01, 3, 6), 1_000_000),
    }
    rows = []
    for name, (problem, alphas, steps) in cases.items():
        for method in rc.ResPPO(steps), shared(2 * steps), shared(len(alphas) * steps):
            results = rc.sweep(problem, COST, method, over={"alpha": alphas, "seed": SEEDS})
            medians = earned(problem, results).median("seed").values
            how = "shared" if method.share_network else "each"
            budget = f"{method.environment_steps:,} {how}"
            rows.append([name, budget, ", ".join(f"{x:.2f}" for x in medians)])
    table("The median objective at 6 α", ["task", "steps", "from the lowest α"], rows)

    over = {"alpha": np.geomspace(1e-4, 0.1, 6), "seed": SEEDS}
    results = rc.sweep(simulators.point_goal(most=5.0), COST, shared(2_000_000), over=over)
    results = results.squeeze("constraint")
    rows = []
    pairs = ("reward_value", "reward_error"), ("constraint_values", "constraint_errors")
    for name, error in pairs:
        errors = np.hypot(results[error], results[error].shift(alpha=1))
        rises = results[name].diff("alpha") / errors
        means = ", ".join(f"{x:.1f}" for x in results[name].mean("seed").values)
        rows.append([name, means, f"{rises.max():.1f}"])
    header = ["point_goal", "mean, from the lowest α", "largest rise in a seed, in standard errors"]
    table("The trade-off from 2,000,000 steps", header, rows)


def speed():
    """Two seeds, so that the shared networks have a core each."""
    task, seeds = rc.problems.tracking(), {"seed": range(2)}
    sweep, over = functools.partial(rc.sweep, task, COST), {"alpha": ALPHAS} | seeds
    start = sweep(SHARED, over=over).isel(alpha=0, drop=True)
    seconds = best_of(
        {
            "16 separate runs": lambda: sweep(rc.ResPPO(), over=over),
            "one network for 16 α": lambda: sweep(SHARED, over=over),
            "one run": lambda: sweep(rc.ResPPO(), over=seeds),
            "a new α": lambda: sweep(shared(0), over={"alpha": [0.5]} | seeds, start=start),
        }
    )
    row = [f"{value:.3f}" for value in seconds.values()]
    table("Seconds for 2 seeds on tracking, once compiled", list(seconds), [row])


def main():
    with jax.enable_x64(False):
        for part in (tracking, other_tasks, speed):
            part()
