"""Axes, batching and early stopping."""

import dataclasses

import jax
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose

import rescrl_jax as rc
from oracles import awkward_problem, clarabel, dense_values, quadratic
from rescrl_jax.batching.pace import Pace

THREE, COST = rc.problems.three_locations(), rc.QuadraticCost(0.1)
ALPHAS = {"alpha": np.linspace(0.05, 0.2, 70)}


def test_results_do_not_depend_on_the_batch():
    algorithm = rc.ResOPGPD(0.05, 200)
    whole = rc.sweep(THREE, COST, algorithm, over=ALPHAS)
    backwards = {"alpha": ALPHAS["alpha"][::-1]}
    other = rc.sweep(THREE, COST, algorithm, over=backwards, batch_size=40)
    xarray.testing.assert_allclose(whole, other.sortby("alpha"), rtol=0, atol=1e-10)


def test_wide_batches_of_a_large_dense_problem_do_not_deadlock():
    """It mixes slowly, so every step goes to LAPACK."""
    base = rc.problems.random_cmdp(states=60, actions=2)
    table = 0.1 * base.transition_matrix().toarray() + 0.9 * np.eye(60).repeat(2, axis=0)
    problem = rc.CMDP.from_arrays(table.reshape(60, 2, 60), base.reward, 0.9)
    over = {"step_size": np.linspace(0.05, 0.2, 128)}
    results = rc.sweep(problem, None, rc.ResPGPD(0.2, 100), over=over, batch_size=32)
    values = dense_values(problem, results.policy.values[77])[0]
    assert_allclose(results.reward_value[77], values[:, 0].mean())


def test_one_bad_run_spoils_no_other():
    algorithm = rc.ResOPGPD(0.05, 200, proximal=False)
    results = rc.sweep(THREE, COST, algorithm, over={"alpha": [0.1, 1e308]})
    assert list(results.status) == ["NOT_CONVERGED", "NONFINITE"]
    alone = rc.sweep(THREE, COST, algorithm, over={"alpha": [0.1]})
    assert results.isel(alpha=[0]).identical(alone)


def test_each_axis_reaches_its_field():
    base = awkward_problem(0, 2, "plain", states=4)

    def problem(discount, threshold, scale):
        constraints = {
            "a": rc.at_least(base.utilities[0], threshold, per_step=True),
            "b": rc.at_most(base.utilities[1], -9, scale=scale),
        }
        return rc.CMDP.from_arrays(base.transition_matrix(), base.reward, discount, constraints)

    over = {
        "discount": [0.5, 0.9],
        "alpha.b": [0.01, 2],
        "threshold.a": [0.2, 0.9],
        "alpha": [0.3],
        "scale.b": [0.5, 4],
    }
    results = rc.sweep(problem(0.1, 0, 1), COST, over=over)
    assert results.objective.dims == tuple(over)
    for at in np.ndindex(results.objective.shape):
        discount, own, threshold, alpha, scale = (
            v[i] for v, i in zip(over.values(), at, strict=True)
        )
        wanted = clarabel(problem(discount, threshold, scale), quadratic(np.array([alpha, own])))
        assert_allclose(results.objective[at], wanted, rtol=1e-7)


def test_lists_and_dicts_make_axes_and_what_lacks_a_field_is_repeated():
    algorithms = {"short": rc.ResOPGPD(0.05, 0), "long": rc.ResOPGPD(0.05, 9), "best": rc.Exact()}
    over = {"seed": [0, 1], "step_size": [0.01, 0.02]}
    results = rc.sweep(
        {"x": THREE, "y": THREE.replace(discount=0.5)}, [COST], algorithms, over=over
    )
    assert results.gap.dims == ("instance", "cost", "algorithm", "seed", "step_size")
    assert list(results.method) == ["ResOPG-PD", "ResOPG-PD", "Exact"]
    distinct = [len(np.unique(results.reward_value.sel(algorithm=name))) for name in algorithms]
    assert distinct == [2 * 2, 2 * 2 * 2, 2]
    assert (results.status.sel(algorithm="best") == "CONVERGED").all()


def test_instances_may_differ_in_size():
    problems = [rc.problems.random_cmdp(0, states=states, actions=2) for states in (1, 2)]
    results = rc.sweep(problems, COST, rc.ResPGPD(0.1, 0), keep=["policy", "status"])
    assert list(results) == ["policy", "status", "is_optimal"]
    assert_allclose(results.policy, [[[0.5, 0.5], [np.nan, np.nan]], [[0.5, 0.5], [0.5, 0.5]]])


def test_stopping_early_gives_the_run_as_it_was_at_that_step():
    algorithm = rc.ResOPGPD(0.05, 3000)
    over = {"alpha": np.geomspace(1e-4, 0.2, 600)}
    results = rc.sweep(THREE, COST, algorithm, over=over, stop_early=True, batch_size=8)
    steps, converged = results.steps_taken.values, results.status.values == "CONVERGED"
    assert len(set(steps)) > 5
    assert (steps[~converged] == 3000).all()
    for run in (results.isel(alpha=i) for i in (0, 200, 400, 599)):
        shorter = rc.ResOPGPD(0.05, run.steps_taken.item())
        plain = rc.sweep(THREE, COST, shorter, over={"alpha": [run.alpha.item()]}).isel(alpha=0)
        xarray.testing.assert_allclose(run, plain, rtol=0, atol=1e-9)


@pytest.mark.optimised
def test_float32_is_near_float64_and_its_tolerance_matches():
    algorithms = [rc.Exact(), rc.ResOPGPD(0.005, 100_000)]
    over = {"alpha": np.linspace(0.08, 0.18, 5), "seed": [1]}
    single = rc.sweep(THREE, COST, algorithms, over=over, dtype="float32")
    assert single.gap.dtype == np.float32
    assert (single.status == "CONVERGED").all()
    wanted = [clarabel(THREE, quadratic(alpha)) for alpha in over["alpha"]]
    assert_allclose(single.objective[..., 0], [wanted, wanted], atol=1e-3)


def test_progress_moves_within_a_single_chunk(monkeypatch):
    # The steps in one call usually follow the clock.
    fixed = property(lambda _: 50, lambda *_: None)
    monkeypatch.setattr(Pace, "steps", fixed, raising=False)
    seen = []
    algorithm = rc.ResOPGPD(0.05, 200)
    rc.sweep(THREE, COST, algorithm, over={"alpha": [0.1]}, progress=lambda *at: seen.append(at))
    assert seen == sorted(seen)
    assert set(seen) == {(quarters / 4, 1) for quarters in range(5)}


def test_settling_ignores_a_first_crossing_and_a_small_gap_with_a_missed_limit():
    gaps = [[1, 0, 1, 0, 0], [0, 0, 0, 0, 1], [0, 0, 0, 0, 0], [1, 0, np.nan, np.nan, np.nan]]
    gaps, missed, dims = [*gaps, [0] * 5], np.outer(range(5), np.ones(5)) == 4, ("seed", "step")
    results = xarray.Dataset(
        {"history_gap": (dims, gaps), "history_violation": (dims, 1.0 * missed)},
        {"step": [5, 10, 15, 20, 25]},
    )
    step, never = rc.settling_step(results, 0.1)
    assert (list(step), never) == ([20, np.inf, 5, 10, np.inf], 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"over": {"aplha": [1]}}, "unknown axis 'aplha'. Did you mean 'alpha'"),
        ({"over": {"threshold.S3": [1]}}, "unknown axis 'threshold.S3'"),
        ({"over": {"alpha": [1, -2]}}, r"over\['alpha'\]\[1\] is -2"),
        ({"over": {"alpha": [1, 1]}}, "more than once"),
        ({"over": {"alpha": []}}, "must be a list of numbers"),
        ({"over": {"discount": [1]}}, r"in \[0, 1\)"),
        ({"over": {"seed": [0.5]}}, "a whole number"),
        ({"algorithm": rc.ResPGPD(1, 1), "over": {"step_size": [-1]}}, "step_size is -1"),
        ({"algorithm": [rc.Exact(), rc.Exact()]}, "Pass a dict"),
        ({"keep": ["gapp"]}, "Did you mean 'gap'"),
        ({"keep": ["history_gap"]}, "needs record_every"),
        ({"dtype": "float16"}, "dtype is 'float16'"),
        ({"over": {"alpha": range(10**6), "seed": range(10**6)}}, "GB of memory.*keep="),
    ],
)
@pytest.mark.filterwarnings("ignore:over.'seed'. changes nothing")
def test_bad_sweeps_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        rc.sweep(THREE, COST, **options)


@pytest.mark.parametrize(
    ("keys", "labels"),
    [
        ([(0.1, 10), (np.float64(0.2), "a")], ["(0.1, 10)", "(0.2, a)"]),
        ([1, "best"], ["1", "best"]),
        ([None, 0.5], ["None", "0.5"]),
        ([1, 0.5], [1, 0.5]),
        ([True, False], [True, False]),
    ],
    ids=str,
)
def test_any_labels_can_be_selected_saved_and_plotted(keys, labels, tmp_path):
    axes = (dict.fromkeys(keys, item) for item in (THREE, COST, rc.ResOPGPD(0.1, 0)))
    results = rc.sweep(*axes, over={"alpha": [0.1, 0.2]})
    rc.save_results(results, tmp_path / "results.nc")
    loaded = rc.load_results(tmp_path / "results.nc")
    for axis in ("instance", "cost", "algorithm"):
        assert loaded[axis].values.tolist() == labels
        assert loaded.sel({axis: labels[1]}).equals(results.isel({axis: 1}))
    legend = rc.plots.plot_sweep(loaded).get_legend()
    assert str(labels[1]) in legend.get_texts()[-1].get_text()


def test_labels_and_names_that_would_clash_are_refused():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Gapped(rc.ResOPGPD):
        gap: float = 0.1

    with pytest.raises(ValueError, match=r"labels \[1, '1'\], which are stored as text"):
        rc.sweep(THREE, {1: COST, "1": COST})
    with pytest.raises(ValueError, match="'gap', a name that the results use"):
        rc.sweep(THREE, COST, Gapped(0.1, 0), over={"gap": [1, 2]})
