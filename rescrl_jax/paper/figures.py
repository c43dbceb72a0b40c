"""The 25 figures of Ding, Huan and Ribeiro (2024)."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import xarray
from matplotlib.figure import Figure

from rescrl_jax.core.protocol import name_of
from rescrl_jax.paper import diagrams
from rescrl_jax.paper.experiments import Experiment, experiments
from rescrl_jax.plots import style
from rescrl_jax.plots.convergence import draw_history
from rescrl_jax.plots.sweeps import plot_sweep

_SYMBOLS = {
    "policy": "policy",
    "relaxation": "relaxation ξ",
    "reward_value": "reward value",
    "constraint_values": "utility value",
}


def _sweep(experiment: Experiment) -> Figure:
    figure, (ax,) = style.new_figure()
    plot_sweep(experiment.runs, ax, exact=experiment.exact)
    return figure


def _history(variable: str, experiment: Experiment, *, error: bool = False) -> Figure:
    history = experiment.runs[f"history_{variable}"].sel(alpha=experiment.shown)
    title = _SYMBOLS[variable]
    if error:
        optimum = experiment.exact[variable].sel(alpha=experiment.shown).drop_vars("method")
        history = history - optimum
        title = f"{title}: distance to the optimum"
    if variable == "policy":
        history = (history**2).sum(["state", "action"], skipna=False) ** 0.5
    figure, axes = style.new_figure(2, sharey=True)
    for ax, algorithm in zip(axes, experiment.algorithms, strict=True):
        method = name_of(algorithm)
        curves = history.sel(algorithm=method, step=slice(algorithm.steps))
        draw_history(curves, ax, title, log=error)
        alpha = f", α = {experiment.shown[0]}" * (len(experiment.shown) == 1)
        ax.set_title(f"{method}, η = {algorithm.step_size}{alpha}")
    return figure


def _with_and_without(experiment: Experiment) -> Figure:
    (alpha,) = experiment.shown
    runs: dict[str, xarray.Dataset] = {
        f"resilient (α = {alpha})": experiment.runs.sel(algorithm="ResOPG-PD", alpha=alpha),
        "no relaxation": experiment.unrelaxed,
    }
    figure, (ax,) = style.new_figure()
    figure.set_size_inches(7.5, 4.8)
    for dash, (label, run) in zip(style.DASHES, runs.items(), strict=False):
        curves = [run.history_reward_value, *run.history_constraint_values.transpose()]
        names = ("reward (S0)", "utility S1", "utility S2")
        for name, curve, colour in zip(names, curves, diagrams.AREA_COLOURS, strict=True):
            ax.plot(run.step, curve, dash, color=colour, linewidth=1.3, label=f"{name}, {label}")
    style.finish(ax, "step of ResOPG-PD", "discounted value")
    ax.legend(fontsize="small", ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.15))
    return figure


_Drawing = Callable[[Experiment], Figure]
_VALUES: list[_Drawing] = [partial(_history, v) for v in ("reward_value", "constraint_values")]
_ERRORS: list[_Drawing] = [
    partial(_history, v, error=True) for v in ("reward_value", "constraint_values", "relaxation")
]
FIGURES: list[tuple[str, _Drawing]] = [
    ("random", diagrams.equilibrium),
    ("random", partial(_history, "policy", error=True)),
    ("random", partial(_history, "relaxation")),
    ("random", _sweep),
    ("three", diagrams.locations),
    ("three", partial(_history, "relaxation")),
    ("three", _sweep),
    ("grid", diagrams.policies),
    ("grid", _with_and_without),
    ("grid", _sweep),
    *((name, draw) for name in ("random", "three", "grid") for draw in (*_VALUES, *_ERRORS)),
]


def draw_figures(numbers: Iterable[int]) -> Iterator[Figure]:
    shared = experiments()
    for number in numbers:
        name, draw = FIGURES[number - 1]
        figure = draw(shared[name])
        figure.suptitle(f"Figure {number}. {shared[name].name}")
        yield figure
