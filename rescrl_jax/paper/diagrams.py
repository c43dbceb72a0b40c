"""The paper's figures that are neither sweeps nor histories: 1, 5 and 8."""

from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyArrowPatch, Patch

from rescrl_jax.analysis.values import attainable_range, primal_value
from rescrl_jax.paper.experiments import Experiment
from rescrl_jax.plots import style
from rescrl_jax.problems.paper import GRID_MOVES

AREA_COLOURS = (style.COLOURS[2], style.COLOURS[0], style.COLOURS[1])  # S0, S1, S2


def equilibrium(experiment: Experiment) -> Figure:
    problem = experiment.problem
    alpha = 0.1
    edge = float(attainable_range(problem).highest[0] - problem.thresholds[0])
    feasible = np.linspace(-11, edge - 1e-6, 600)
    x_limits = np.array([-11.0, 0.0])
    best = experiment.exact.sel(alpha=alpha).relaxation.item()
    figure, (ax,) = style.new_figure()
    ax.plot(
        x_limits, 2 * alpha * x_limits, "--", color=style.COLOURS[1], label=f"∇h(ξ), α = {alpha}"
    )
    slopes = -primal_value(problem, feasible).multiplier[:, 0]
    ax.step(feasible, slopes, where="mid", color=style.COLOURS[0], label="∂V*(ξ)")
    ax.plot(best, 2 * alpha * best, "ko", label=f"ξ* = {best:.3f}")
    ax.axvspan(edge, 0, color="0.85", label="infeasible")
    ax.set(xlim=tuple(x_limits), ylim=(-2.4, 0.15))
    style.finish(ax, "relaxation ξ", "(sub)gradient")
    return figure


def locations(experiment: Experiment) -> Figure:
    problem = experiment.problem
    centres: Any = np.array([[0.0, 0], [-2.4, 0], [2.4, 0]])
    signals = np.array([problem.reward, *problem.utilities])[:, :, 0]
    figure, (ax,) = style.new_figure()
    figure.set_size_inches(7.5, 3)
    discs = [
        Circle(centre, 0.55, alpha=0.35, color=colour)
        for centre, colour in zip(centres, AREA_COLOURS, strict=True)
    ]
    for state, (disc, name) in enumerate(zip(discs, ("r", "u₁", "u₂"), strict=True)):
        ax.add_patch(disc)
        label = f"S{state}\n{name} = {signals[state, state]:g}"
        ax.annotate(label, centres[state], ha="center", va="center")
    for pair, target in zip(*problem.transition_matrix().nonzero(), strict=True):
        state, action = divmod(int(pair), problem.num_actions)
        begin, end = centres[state], centres[target]
        if state == target:
            side = np.sign(begin[0])
            begin, end = begin + [0.42 * side, -0.36 * side], end + [0.42 * side, 0.36 * side]
            label_position = centres[state] + [1.5 * side, 0]
            curvature = 1.7
            ends = {}
        else:
            label_position = (begin + end) / 2 + [0, -0.55 * np.sign(end[0] - begin[0])]
            curvature = 0.3
            ends = {"patchA": discs[state], "patchB": discs[target]}
        curve = f"arc3,rad={curvature}"
        ax.add_patch(
            FancyArrowPatch(
                begin,
                end,
                connectionstyle=curve,
                arrowstyle="-|>",
                mutation_scale=14,
                color="0.2",
                **ends,
            )
        )
        ax.annotate(f"action {action}", label_position, ha="center", va="center", fontsize="small")
    ax.set(xlim=(-4.4, 4.4), ylim=(-1.1, 1.1), aspect="equal")
    ax.set_axis_off()
    return figure


def policies(experiment: Experiment) -> Figure:
    problem = experiment.problem
    (alpha,) = experiment.shown
    size = round(problem.num_states**0.5)
    signals = np.array([problem.reward, *problem.utilities])[:, :, 0]
    areas = np.where(signals.any(axis=0), signals.argmax(axis=0), np.nan).reshape(size, size)
    x, y = np.divmod(np.arange(size**2), size)
    runs = {
        "without relaxation": experiment.unrelaxed,
        f"resilient, α = {alpha}": experiment.runs.sel(algorithm="ResOPG-PD", alpha=alpha),
    }
    figure, axes = style.new_figure(2)
    figure.set_size_inches(9.5, 6.0)
    for ax, (title, run) in zip(axes, runs.items(), strict=True):
        ax.imshow(areas.T, origin="lower", cmap=ListedColormap(AREA_COLOURS), alpha=0.4)
        for move, chances in zip(GRID_MOVES, run.policy.values.T, strict=True):
            used = chances > 0.02
            arrows = np.outer(move, 0.2 + 0.35 * chances[used])
            ax.quiver(
                x[used], y[used], *arrows, angles="xy", scale_units="xy", scale=1, width=0.005
            )
        ax.set(title=f"ResOPG-PD, {title}", xlabel="x", ylabel="y")
    keys = [Patch(color=colour, alpha=0.4, label=f"S{i}") for i, colour in enumerate(AREA_COLOURS)]
    figure.legend(
        handles=keys,
        loc="outside lower center",
        ncols=3,
        title="Longer arrows are likelier actions",
    )
    return figure
