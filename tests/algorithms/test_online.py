"""Learning from rollouts from the start, and the true loss."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import rescrl_jax as rc
from manual import ROOT, natural_gradient
from oracles import clarabel, dense_values, earned, quadratic, random_transitions
from rescrl_jax.configs.config import load_config

random = np.random.default_rng(3)
MOVES, (REWARD, HARM) = random_transitions(random, 4, 2), random.uniform(size=(2, 4, 2))
PROBLEM = rc.CMDP.from_arrays(MOVES, REWARD, 0.7, {"harm": rc.at_most(HARM, 0.8)})
COST = rc.QuadraticCost(0.5)


@pytest.mark.parametrize(
    ("problem", "algorithm"),
    [
        (PROBLEM, rc.ResOPGPD(0.1, 2000)),
        (PROBLEM.replace(horizon=3, final_reward=np.arange(4.0)), natural_gradient()(0.2, 2000)),
    ],
    ids=["ours", "a user's, with a horizon"],
)
def test_it_learns(problem, algorithm):
    options = {"over": {"seed": range(3)}, "record_every": 100, "record_loss": True}
    results = rc.sweep(problem, COST, rc.Online(algorithm, 2, 10), **options)
    assert (results.history_environment_steps == 2 * (problem.horizon or 10) * results.step).all()
    assert results.history_loss[:, -1].median() < 0.01
    assert (results.history_loss[:, -1] <= results.gap + 1e-9).all()
    ax = rc.plots.plot_convergence(results, variable="loss", x="environment_steps")
    assert_array_equal(ax.lines[0].get_xdata(), results.history_environment_steps[0])


def test_it_learns_nothing_that_no_rollout_meets():
    def far_end(change):
        """A line of six states. A rollout of three moves never acts in the last three."""
        moves = np.eye(6)[np.clip(np.arange(6)[:, None] + [-1, 1], 0, 5)]
        reward = np.linspace([1, 0], [0, 0.9], 6)
        if change:
            moves[3:], reward[3:] = np.eye(6)[5], 0.95
        limit = {"harm": rc.at_most(1 - reward[:, ::-1], 3)}
        return rc.CMDP.from_arrays(moves, reward, 0.9, limit, np.eye(6)[0])

    method = rc.Online(rc.ResOPGPD(0.1, 50), horizon=3)
    first, second = (rc.solve(far_end(change), COST, method) for change in (False, True))
    for name in ("policy", "relaxation", "multiplier"):
        assert_array_equal(getattr(first, name), getattr(second, name))
    assert first.gap != second.gap


def test_a_table_that_is_too_large_is_refused():
    large = rc.CMDP.from_arrays(scipy.sparse.eye_array(5000), np.zeros(5000), 0.9)
    for run in (rc.solve, rc.sweep):
        with pytest.raises(ValueError, match="25,000,000 counts, but the maximum is 16,777,216"):
            run(large, None, rc.Online(rc.ResOPGPD(0.1, 5)))
    with pytest.raises(ValueError, match="bonus is -1"):
        rc.solve(PROBLEM, COST, rc.Online(rc.ResOPGPD(0.1, 5), bonus=-1))


def test_the_loss_is_the_true_one_and_the_regret_its_sum():
    method, keep = rc.ResPGPD(0.3, 12), ["history_policy", "history_loss", "history_regret"]
    table = {"alpha": [0.5, 2, 0.5], "step_size": [0.3, 0.1, 0.2]}
    options = {"record_every": 1, "record_loss": True, "keep": keep}
    results = rc.sweep(PROBLEM, COST, method, over={"setting": table}, **options)
    for number, alpha in enumerate(table["alpha"]):
        run, best = results.isel(setting=number), clarabel(PROBLEM, quadratic(alpha))
        values = [
            earned(PROBLEM, p, lambda x, a=alpha: a * x @ x) for p in run.history_policy.values
        ]
        assert_allclose(run.history_loss, best - np.array(values), atol=1e-7)
        assert_allclose(run.history_regret, run.history_loss.cumsum())
    alone = rc.solve(PROBLEM, COST, method, record_every=4, record_loss=True).history
    assert_allclose(alone.regret, results.history_regret[0, 3::4])
    assert_allclose(alone.loss, results.history_loss[0, 3::4])


def test_a_general_cost_pays_for_the_best_relaxation():
    limits = {"harm": rc.at_most(HARM, 0.8), "easy": rc.at_least(HARM, 0)}
    problem = rc.CMDP.from_arrays(MOVES, REWARD, 0.7, limits)

    def coupled(x):
        return x[0] ** 2 + (x[0] - x[1]) ** 2

    cost = rc.CustomCost(coupled)
    found = rc.solve(problem, cost, rc.ResPGPD(0.01, 1), record_every=1, record_loss=True)
    reward, harm, _ = problem.initial @ dense_values(problem, np.asarray(found.policy))[0]
    paid = scipy.optimize.minimize(coupled, [-5, -5], bounds=[(None, 0.8 - harm), (None, harm)]).fun
    wanted = rc.solve(problem, cost).objective - reward + paid
    assert_allclose(found.history.loss, wanted, atol=1e-7)


def test_without_an_optimum_there_is_no_loss():
    options, impossible = {"record_every": 1, "record_loss": True}, PROBLEM.replace(thresholds=[-1])
    assert np.isnan(rc.solve(impossible, None, rc.ResPGPD(0.1, 2), **options).history.loss).all()
    with pytest.raises(ValueError, match="record_loss needs record_every"):
        rc.sweep(PROBLEM, COST, rc.ResPGPD(0.1, 2), record_loss=True)


def test_the_config_is_checked_before_the_sweep():
    config = ROOT / "configs/online.toml"
    assert load_config(config).arguments["algorithm"][0].name == "Online ResOPG-PD"
    with pytest.raises(ValueError, match="history_environment_steps among what is kept"):
        load_config(config, ['keep=["history_loss"]'])
