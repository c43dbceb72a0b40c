"""The examples run, and show what they say they do."""

import gymnasium
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import frozen_lake
import learn_alpha
import many_rewards
import neural_policy
import rescrl_jax as rc
import shared_budget
import tune_with_optuna


def test_the_lakes_true_chance_of_a_hole_is_at_most_5_percent():
    policy, lake = np.asarray(frozen_lake.main()), gymnasium.make("FrozenLake8x8-v1").unwrapped
    moves, here = np.zeros((64, 4, 64)), np.eye(64)[0]
    for state, action in np.ndindex(64, 4):
        for chance, successor, _, _ in lake.P[state][action]:
            moves[state, action, successor] += chance
    for table in policy:
        here = np.einsum("s,sa,sat->t", here, table, moves)
    assert_allclose(here[lake.desc.ravel() == b"H"].sum(), 0.05)
    assert here[-1] > 0.9


def test_shares_give_way_and_the_total_does_not():
    spent = 0.05 * shared_budget.main().constraint_values
    assert (spent.sel(constraint="total") <= shared_budget.BUDGET + 1e-9).all()
    assert spent.sel(constraint="search")[0] > 2
    assert spent.sel(constraint="search")[-1] < 0.81


def test_raters_are_loosened_in_proportion_to_their_prices():
    results = many_rewards.main()
    assert ((results.relaxation < 0).sum("constraint") >= 2).all()
    assert_allclose(results.multiplier, -2 * results.relaxation * results.alpha, atol=1e-9)


@pytest.mark.slow
def test_the_learnt_weight_gives_the_wanted_relaxation():
    cost = rc.QuadraticCost(learn_alpha.main(-3.0))
    assert_allclose(rc.solve(rc.problems.random_cmdp(), cost).relaxation, -3, atol=1e-7)


def test_tuning_finds_better_step_sizes_than_most():
    study = tune_with_optuna.main(batches=2, trials_each=8)
    assert study.best_value < np.median([trial.value for trial in study.trials]) - 1


@pytest.mark.optimised
@pytest.mark.slow
def test_resilient_multipliers_settle_where_plain_ones_grow(tmp_path):
    with (  # JAX's defaults, as the example is written for them
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.enable_x64(False),
    ):
        (plain, _), (resilient, costs) = neural_policy.main(tmp_path / "plot.png", 700, seeds=1)
    assert plain[0, -1].sum() > 1.7 * plain[0, 350].sum()
    # At α = 0.3 the equilibrium has λ = 2α·(cost − limit).
    wanted = 0.6 * np.subtract(costs[0, 0, -100:].mean(axis=0), neural_policy.LIMITS)
    assert_allclose(resilient[0, 0, -100:].mean(axis=0), wanted, rtol=0.1)
    assert (tmp_path / "plot.png").exists()
