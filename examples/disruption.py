"""A corridor of the monitoring grid closes in mid-run, and later opens again.

The area S2 lies in a room with one way in. While that is closed, S2's constraint is infeasible.
The resilient method relaxes it. The plain method's multiplier winds up, and must unwind afterwards.
"""

import numpy as np
from matplotlib.figure import Figure

import rescrl_jax as rc

COSTS = {"resilient": rc.QuadraticCost(0.5), "plain": rc.NoRelaxation()}
BOUND = 0.01  # a run has recovered once its gap and its violation stay under this


def walled_grid(is_open):
    grid = rc.problems.monitoring_grid().replace(thresholds={"S1": 1.0, "S2": 3.0})
    x, y = np.divmod(np.arange(100), 10)
    in_room = (x >= 6) & (y <= 3)
    in_corridor = is_open & (y == 3) & ((x == 5) | (x == 6))
    states = np.arange(100)[:, None]
    targets = grid.transition_matrix().argmax(axis=1).reshape(100, 4)
    is_blocked = (in_room[states] != in_room[targets]) & ~(
        in_corridor[states] & in_corridor[targets]
    )
    return grid.replace(transitions=np.eye(100)[np.where(is_blocked, states, targets)])


def main(picture="disruption.png", seeds=8):
    phases = ("start", True), ("closes", False), ("opens", True)
    method = rc.ResOPGPD(0.05, 1500)
    options = {"over": {"seed": range(seeds)}, "record_every": 11}
    results, recovery = None, {}
    for event, is_open in phases:
        results = rc.sweep(walled_grid(is_open), COSTS, method, start=results, **options)
        if event != "start":
            recovery[event] = rc.settling_step(results, BOUND, since_change=True).step

    figure = Figure(figsize=(11, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    rc.plots.plot_convergence(results.sel(constraint="S2"), left, variable="multiplier")
    rc.plots.plot_convergence(results, right, variable="reward_value")
    lines = [f"The corridor {event}: {described(steps)}" for event, steps in recovery.items()]
    figure.suptitle("\n".join(lines))
    figure.savefig(picture, dpi=110)
    print(*lines, sep="\n")
    return recovery


def described(steps):
    medians = steps.median("seed").to_series()
    return ", and ".join(
        f"{name} recovers in {median:,.0f} steps" if median < np.inf else f"{name} never recovers"
        for name, median in medians.items()
    )


if __name__ == "__main__":
    main()
