"""Balance CartPole under two conflicting constraints. It needs `pip install gymnax`.

An episode has at most 500 pushes, but 300 must be to the left and 280 to the right. The plain
Lagrangian's multipliers diverge. The resilient ones converge to 2α times each shortfall.
"""

import gymnax
from matplotlib.figure import Figure

import rescrl_jax as rc


def main(picture="neural_policy.png", seeds=4):
    task = rc.Environment.from_gymnax(
        *gymnax.make("CartPole-v1"),
        signals=lambda state, action, next_state: {"left": 1 - action, "right": action},
        constraints=["left>=300", "right>=280"],
    )
    costs = {"plain Lagrangian": rc.NoRelaxation(), "resilient": rc.QuadraticCost(0.02)}
    results = rc.sweep(task, costs, rc.ResPPO(), over={"seed": range(seeds)}, record_every=3)
    print(rc.report(task, results.sel(cost="resilient", seed=0)))

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    for ax, name in zip(figure.subplots(1, 2, sharey=True), costs, strict=True):
        rc.plots.plot_convergence(results.sel(cost=name), ax, variable="multiplier", log=True)
        ax.set_title(name)
    figure.savefig(picture, dpi=110)
    return results


if __name__ == "__main__":
    main()
