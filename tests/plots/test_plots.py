"""What the plots draw."""

import dataclasses
import io

import numpy as np
import pytest
import scipy.stats
import xarray
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.testing import assert_allclose

import rescrl_jax as rc
from rescrl_jax.configs.schema import Plot
from rescrl_jax.paper import figures as paper
from rescrl_jax.paper.experiments import experiments
from rescrl_jax.plots.overview import overview

RUNS = ("algorithm", "alpha", "seed")
VALUES = np.random.default_rng(0).uniform(size=(2, 4, 3, 2))
RESULTS = xarray.Dataset(
    {
        "relaxation": ((*RUNS, "constraint"), VALUES),
        "relaxation_min": ((*RUNS, "constraint"), VALUES - 1),
        "relaxation_max": ((*RUNS, "constraint"), VALUES + 1),
        "constraint_values": ((*RUNS, "constraint"), 2 * VALUES),
        "reward_value": (RUNS, VALUES[..., 1]),
        "history_gap": ((*RUNS, "step"), VALUES),
    },
    {
        "algorithm": ["a", "b"],
        "method": ("algorithm", ["ResPG-PD", "ResOPG-PD"]),
        "alpha": [0.001, 0.01, 0.1, 1.0],
        "seed": [0, 1, 2],
        "constraint": [r"$\nonsense$", "_hidden"],
        "step": [5, 10],
    },
)


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_sweep_has_bars_crosses_and_a_band(ax):
    rc.plots.plot_sweep(RESULTS.isel(constraint=[0]), ax)
    (crosses,) = (line for line in ax.lines if line.get_marker() == "x")
    assert_allclose(crosses.get_ydata(), np.median(VALUES[1, ..., 0], axis=1))
    bars, band = ax.collections
    ends = np.array(bars.get_segments())[..., 1]
    assert_allclose(ends.T, [VALUES[0, ..., 0].min(1) - 1, VALUES[0, ..., 0].max(1) + 1])
    assert_allclose(band.get_paths()[0].vertices[:, 1].max(), VALUES[1, ..., 0].max())
    assert ax.get_xscale() == "log"


def test_bars_show_the_confidence_interval_when_asked(ax):
    rc.plots.plot_sweep(RESULTS.isel(algorithm=0, constraint=0), ax, band="confidence")
    values = VALUES[0, ..., 0]
    wanted = scipy.stats.t.interval(0.95, 2, values.mean(axis=1), scipy.stats.sem(values, axis=1))
    assert_allclose(np.array(ax.collections[0].get_segments())[..., 1].T, wanted)


def test_a_solution_has_its_history_drawn(ax):
    problem, cost = rc.problems.three_locations(), rc.QuadraticCost(0.1)
    solution = rc.solve(problem, cost, rc.ResOPGPD(0.05, 20), record_every=5)
    rc.plots.plot_convergence(solution, ax)
    rc.plots.plot_convergence(solution, ax, variable="relaxation")
    history = solution.history
    assert_allclose([line.get_ydata() for line in ax.lines], [history.gap, *history.relaxation.T])
    assert_allclose(ax.lines[0].get_xdata(), [5, 10, 15, 20])
    with pytest.raises(ValueError, match="no history"):
        rc.plots.plot_convergence(dataclasses.replace(solution, history=None), ax)
    with pytest.raises(ValueError, match="a Dataset from sweep, not a Solution"):
        rc.plots.plot_sweep(solution, ax)


@pytest.mark.parametrize("plot", [rc.plots.plot_sweep, rc.plots.plot_tradeoff])
def test_an_escape_character_is_spelled_out(ax, plot):
    labels = [f"\x1b[2J{number}" for number in range(4)]
    results = RESULTS.assign_coords(alpha=labels, constraint=labels[:2]).rename(alpha="\x1b$x$")
    plot(results, ax, x="\x1b$x$")
    ax.figure.savefig(io.BytesIO())
    drawn = "".join(text.get_text() for text in ax.figure.findobj(Text))
    assert "\x1b" not in drawn
    assert r"\x1b[2J0" in drawn


def test_names_are_neither_mathematics_nor_hidden(ax):
    rc.plots.plot_sweep(RESULTS.sel(algorithm="b").drop_vars("method"), ax)
    ax.figure.savefig(io.BytesIO())
    labels = [text.get_text().strip() for text in ax.get_legend().get_texts()]
    assert labels == [r"\$\nonsense\$", "_hidden"]


def test_convergence_shows_the_gap(ax):
    rc.plots.plot_convergence(RESULTS.isel(algorithm=0, alpha=0), ax)
    assert_allclose(ax.lines[0].get_xydata().T, [[5, 10], np.median(VALUES[0, 0], axis=0)])
    assert (ax.get_yscale(), ax.get_ylabel()) == ("log", "duality gap")
    for bare in (RESULTS.drop_dims("step"), RESULTS.isel(step=[])):
        with pytest.raises(ValueError, match="no history.*Exact takes no steps"):
            rc.plots.plot_convergence(bare, ax)


def test_a_legend_names_each_method_beside_its_best_setting(ax):
    best = RESULTS.isel(alpha=0, drop=True).assign_coords(step_size=("algorithm", [0.1, 0.5]))
    rc.plots.plot_convergence(best, ax)
    labels = [text.get_text().strip() for text in ax.get_legend().get_texts()]
    assert [label.split()[0] for label in labels] == ["a", "b"]
    assert "0.5" in labels[1]


def test_many_curves_have_a_short_legend_beside_the_axes(ax):
    many = xarray.concat([RESULTS.drop_vars("method")] * 2, "algorithm").assign_coords(
        algorithm=list("abcd")
    )
    rc.plots.plot_convergence(many, ax)
    ax.figure.savefig(io.BytesIO())
    legend = ax.get_legend()
    assert [text.get_text() for text in legend.get_texts()] == [
        *"abcd",
        *(f"α = {a:g}" for a in many.alpha.values),
    ]
    assert legend.get_window_extent().x0 >= ax.get_window_extent().x1
    assert sum(len(line.get_xdata()) > 0 for line in ax.lines) == 16


def test_the_plots_know_the_thresholds_and_the_scales(ax):
    """There is one policy, 100% over the first threshold and 2.5% under the second."""
    constraints = {
        "over": rc.at_most([1.0], 0.5, per_step=True, scale="threshold"),
        "under": rc.at_least([1000.0], 2000 / 0.975, scale="threshold"),
    }
    problem = rc.CMDP.from_arrays([[[1.0]]], [0.0], 0.5, constraints)
    results = rc.sweep(problem, rc.QuadraticCost(1), over={"alpha": [1, 2]})
    rc.plots.plot_sweep(results, ax)
    assert_allclose([line.get_ydata()[0] for line in ax.lines], [-1, -0.025])
    assert ax.get_ylabel() == "relaxation ξ / |threshold|"
    assert [line.get_label() for line in ax.lines] == ["Exact, over", "Exact, under"]

    tradeoff, curves, gaps = Figure().subplots(1, 3)
    rc.plots.plot_tradeoff(results, tradeoff, constraint="over")
    assert_allclose(tradeoff.lines[-1].get_xdata(), 1)
    history = results.assign(
        history_constraint_values=results.constraint_values.expand_dims(step=[1, 2])
    )
    rc.plots.plot_convergence(history, curves, variable="constraint_values")
    assert_allclose([line.get_ydata()[0] for line in curves.lines[-2:]], [1, 2051], rtol=1e-3)
    assert rc.plots.plot_sweep(results, gaps, variable="gap").get_yscale() == "log"


def test_the_tradeoff_has_bars_over_the_seeds(ax):
    rc.plots.plot_tradeoff(RESULTS.isel(algorithm=0), ax, constraint="_hidden")
    ends = np.array(ax.collections[1].get_segments())[..., 1]
    assert_allclose(ends.T, [VALUES[0, ..., 1].min(axis=1), VALUES[0, ..., 1].max(axis=1)])


def test_the_tradeoff_sets_the_reward_against_a_constraint(ax):
    rc.plots.plot_tradeoff(RESULTS.isel(algorithm=0, seed=0), ax, constraint="_hidden")
    assert_allclose(ax.lines[0].get_xydata(), np.outer(VALUES[0, :, 0, 1], [2, 1]))


@pytest.mark.parametrize(
    "part",
    [
        RESULTS,
        RESULTS[["history_gap"]],
        RESULTS.isel(alpha=0),
        RESULTS.isel(dict.fromkeys(RUNS, 1)),
    ],
    ids=["all", "history", "no alpha", "one run"],
)
def test_any_sweep_has_an_overview(part):
    figure = overview(part, None, Plot())
    assert all(ax.has_data() and ax.get_xlabel() and ax.get_ylabel() for ax in figure.axes)


@pytest.mark.slow
def test_all_25_figures_are_drawn_from_shared_runs(monkeypatch):
    small = experiments()
    # One 2×2 grid stands in for all three problems, so that their programs are compiled once.
    areas = np.eye(4)
    constraints = {"S1": rc.at_least(areas[1], 7), "S2": rc.at_least(areas[2], 9)}
    grid = rc.CMDP.from_arrays(np.broadcast_to(areas, (4, 4, 4)), areas[0], 0.9, constraints)
    for experiment in small.values():
        experiment.problem, experiment.record_every = grid, 5
        experiment.algorithms = rc.ResPGPD(0.1, 50), rc.ResOPGPD(0.1, 50)
        assert experiment.runs.sizes["alpha"] < experiment.exact.sizes["alpha"]
    # Figures 1 and 5 read the problem itself.
    small["three"].problem = rc.problems.three_locations()
    small["random"].problem = rc.problems.random_cmdp(states=2, actions=2)
    small["random"].exact = small["random"].exact.isel(constraint=[0])
    monkeypatch.setattr(paper, "experiments", lambda: small)
    figures = list(paper.draw_figures(range(1, 26)))
    assert [figure.get_suptitle().split(".")[0] for figure in figures] == [
        f"Figure {number}" for number in range(1, 26)
    ]
    for ax in (ax for figure in figures for ax in figure.axes if ax.axison):
        assert ax.has_data()
        assert ax.get_xlabel()
        assert ax.get_ylabel()
