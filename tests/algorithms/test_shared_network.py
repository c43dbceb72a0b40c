"""One network for a whole sweep."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rescrl_jax as rc
from rescrl_jax.problems import point_mass
from workshop import COST, KEY, workshop

TINY = {"environments": 4, "rollout": 4, "epochs": 1, "minibatches": 1, "width": 16}
SHARED = rc.ResPPO(160, share_network=True, **TINY)
CALIBRATING = rc.ResPPO(0, share_network=True, **TINY)
TASK = workshop(evaluation_episodes=8)
OVER = {"alpha": [0.1, 1, 10], "threshold.heat": [1.0, 2.0], "seed": [0, 1]}  # 6 points, 4 episodes


def networks(results):
    """The distinct ones. A run's vector ends with its own weights for the reward and the heat."""
    return np.unique(
        results.parameters.values.reshape(-1, results.sizes["parameter"])[:, :-2], axis=0
    )


@functools.cache
def trained():
    return rc.sweep(TASK, COST, SHARED, over=OVER, record_every=4)


@pytest.mark.slow
def test_runs_share_a_network_and_a_budget_but_seeds_do_not():
    results = trained()
    assert len(networks(results)) == 2
    assert len(networks(results.sel(seed=0))) == 1
    assert len(np.unique(results.parameters[..., -1])) > 6
    assert results.step.values.tolist() == [4, 8, 10]
    assert (results.history_environment_steps.sel(step=8) == 8 * 16).all()
    # Calibration plays 24 rounds of 4 episodes for each of the 6 runs.
    assert (results.history_environment_steps.sel(step=10) == 160 + 24 * 4 * 6 * 4).all()


@pytest.mark.slow
def test_a_file_holds_each_network_once(tmp_path):
    results = trained()
    rc.save_results(results, tmp_path / "all.nc")
    loaded = rc.load_results(tmp_path / "all.nc")
    assert_array_equal(loaded.parameters, results.parameters)
    rc.save_results(results.drop_vars("parameters"), tmp_path / "none.nc")
    extra = (tmp_path / "all.nc").stat().st_size - (tmp_path / "none.nc").stat().st_size
    assert extra < results.parameters.nbytes / 4
    one = results.isel(alpha=2, seed=1).isel({"threshold.heat": 0})
    rc.save_results(one, tmp_path / "one.nc")
    assert_array_equal(rc.load_results(tmp_path / "one.nc").parameters, one.parameters)


@pytest.mark.slow
def test_a_budget_of_0_leaves_the_network_as_it_was():
    start = trained().isel({"alpha": 0, "threshold.heat": 0}, drop=True)
    over = {"alpha": [0.3, 30], "seed": [0, 1]}
    results = rc.sweep(TASK, COST, CALIBRATING, over=over, start=start)
    assert_array_equal(networks(results), networks(start))
    assert (results.parameters.isel(parameter=-1).diff("alpha") > 0).all()

    with pytest.raises(ValueError, match="needs a trained network"):
        rc.sweep(TASK, COST, CALIBRATING, over=over)
    mixed = start.rename(seed="alpha").assign_coords(alpha=over["alpha"])
    with pytest.raises(ValueError, match="must start from one network"):
        rc.sweep(TASK, COST, CALIBRATING, over={"alpha": over["alpha"]}, start=mixed)


@pytest.mark.slow
def test_a_checkpoint_grows_by_seeds_and_trains_again_for_more_points(tmp_path):
    def swept(**changes):
        seen, over = [], OVER | changes
        options = {"checkpoint": tmp_path, "progress": lambda done, _: seen.append(done)}
        return rc.sweep(TASK, COST, SHARED, over=over, record_every=4, **options), seen[0]

    swept(seed=[0])
    grown, resumed = swept()
    assert resumed == 6
    assert_array_equal(grown.parameters, trained().parameters)
    other, resumed = swept(alpha=[0.1, 1, 20])
    assert resumed == 0
    assert len(networks(other)) == 2


@pytest.mark.slow
@pytest.mark.optimised
def test_tracking_is_near_its_optimum_at_trained_and_at_new_weights(usual_promotion):
    task, alphas, others = rc.problems.tracking(), np.geomspace(0.003, 3, 8), np.array([0.02, 2.0])
    results = rc.sweep(task, COST, rc.ResPPO(600_000, share_network=True), over={"alpha": alphas})
    assert (results.objective / point_mass.optimum(alphas).objective < 1.04).all()
    start = results.isel(alpha=0, drop=True)
    new = rc.sweep(
        task, COST, rc.ResPPO(0, share_network=True), over={"alpha": others}, start=start
    )
    best = point_mass.optimum(others)
    assert (new.objective / best.objective < 1.04).all()
    assert_allclose(new.multiplier, best.multiplier, rtol=0.25)
    run = new.isel(alpha=1)
    again = task.evaluate(rc.actor(run), KEY)
    assert_allclose(again.constraint_values, run.constraint_values, rtol=0.02)


@pytest.mark.slow
@pytest.mark.optimised
def test_costs_of_several_kinds_and_problems_with_other_thresholds_share(usual_promotion):
    task = rc.problems.tracking(limits=(25.0, 50.0))
    tasks = [task, task.replace(thresholds=[30.0, 50.0])]
    costs = [rc.NoRelaxation(), rc.QuadraticCost(0.01), rc.LinearCost(0.1)]
    results = rc.sweep(tasks, costs, rc.ResPPO(600_000, share_network=True))
    assert len(np.unique(results.parameters.values.reshape(6, -1)[:, :-3], axis=0)) == 1
    assert (results.status == "FEASIBLE").all()
    assert (results.relaxation.isel(cost=0) == 0).all()
    best = point_mass.optimum(0.01, limits=(25.0, 50.0)).objective.item()
    assert_allclose(results.objective[0, 1], best, rtol=0.06)
    assert_allclose(results.multiplier[0, 2, 0], 0.1, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.optimised
def test_a_tabular_problem_gets_each_runs_own_certificate():
    problem, over = rc.problems.random_cmdp(), {"alpha": [0.01, 1.0]}
    found = rc.sweep(problem, COST, rc.ResPPO(share_network=True), over=over)
    best = rc.sweep(problem, COST, over=over)
    for alpha in over["alpha"]:
        run = found.sel(alpha=alpha)
        values = rc.evaluate_policy(problem, run.policy.values)
        earned = values.reward_value - alpha * np.sum(np.minimum(values.slack, 0) ** 2)
        loss = best.objective.sel(alpha=alpha) - earned
        assert 0 <= loss <= min(run.gap, 0.15 * best.reward_value.sel(alpha=alpha))
