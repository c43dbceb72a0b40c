"""`ResPPO` with its defaults on the small simulators, and on variants that it was not tuned on."""

import jax
import numpy as np

import rescrl_jax as rc
import simulators
from common import table

STEPS = 1_000_000
SEEDS = range(200, 210)  # the defaults were chosen on lower seeds
# The environment, and the cost weight α. With none the constraints are hard.
TASKS = {
    "detour": (simulators.detour, [0.05, 3]),
    "swing_up": (simulators.swing_up, [1]),
    "hill": (simulators.hill, None),
    "lake": (simulators.lake, None),
    "point_goal": (simulators.point_goal, None),
    "swing_up, gravity 12, torque ≤ 60, down ≤ 70": (lambda: simulators.swing_up(12, 60, 70), None),
    "hill, power 0.0012": (lambda: simulators.hill(0.0012), None),
    "lake, other holes, hole ≤ 0.2": (lambda: simulators.lake((6, 7, 11, 12), 0.2), None),
    "detour, wall 0.4, hazard ≤ 1, fuel ≤ 20": (lambda: simulators.detour(0.4, 1, 20), None),
    "point_goal, 12 hazards, cost ≤ 15": (lambda: simulators.point_goal(12, 15), None),
}


def row(name, runs):
    objective = runs.objective.values
    has_hard = runs.sizes["constraint"] and bool(runs.hard.any())
    feasible = f"{int((runs.status == 'FEASIBLE').sum())} of {len(SEEDS)}" if has_hard else ""
    return [name, *(f"{x:.4g}" for x in np.quantile(objective, [0.5, 0, 1])), feasible]


def main():
    rows = []
    with jax.enable_x64(False):
        for name, (make, alphas) in TASKS.items():
            over = {"seed": SEEDS} | ({"alpha": alphas} if alphas else {})
            runs = rc.sweep(make(), alphas and rc.QuadraticCost(1.0), rc.ResPPO(STEPS), over=over)
            by_alpha = [(f"{name}, α = {alpha}", runs.sel(alpha=alpha)) for alpha in alphas or ()]
            rows += [row(*case) for case in by_alpha or [(name, runs)]]
    header = ["task", "median objective", "lowest", "highest", "FEASIBLE"]
    table(f"ResPPO after {STEPS:,} steps", header, rows)
