"""`replace`, files and configs keep what a threshold and a signal mean."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import rescrl_jax as rc
from rescrl_jax.cli.main import app
from rescrl_jax.configs.config import load_config

THREE = rc.problems.three_locations()
RATES = {"S1": 0.3, "S2": 0.24}
# S1 and S2 take 0.3 and 0.2 of the time, and each is reached from S0, which has the rest.
BEST_MEAN = 0.5


@pytest.mark.parametrize(("given", "stale"), [(None, "'S1', 'S2' is"), ({"S1": 0.3}, "of 'S2' is")])
def test_a_total_does_not_become_a_mean(given, stale):
    with pytest.raises(ValueError, match=f"{stale} a total"):
        THREE.replace(long_run=True, thresholds=given)


@pytest.mark.parametrize("back", [{"discount": 0.9}, {"discount": 1}, {"horizon": 5}])
def test_a_mean_does_not_become_a_total(back):
    means = THREE.replace(long_run=True, thresholds=RATES)
    assert_allclose(rc.solve(means).reward_value, BEST_MEAN)
    assert means.replace(long_run=True).long_run
    with pytest.raises(ValueError, match="'S1', 'S2' is a long-run average"):
        means.replace(**back)
    assert not means.replace(**back, thresholds=[7, 9]).long_run


def test_rates_carry_over():
    queue = rc.problems.queue(10)
    assert_allclose(queue.replace(long_run=True).replace(discount=0.9).thresholds, queue.thresholds)


def test_a_saved_total_does_not_become_a_mean(tmp_path):
    rc.save_problem(THREE, path := tmp_path / "p.npz")
    with pytest.raises(ValueError, match="of 'S2' is a total"):
        rc.load_problem(path, long_run=True, constraints=["S1>=0.3"])
    for command in ("solve", "inspect"):
        done = CliRunner().invoke(app, [command, str(path), "--long-run", "--hard", "S1"])
        assert done.exit_code
        assert "'S1', 'S2' is a total" in " ".join(f"{done.output} {done.exception}".split())
    means = rc.load_problem(path, long_run=True, constraints=["S1>=0.3", "S2>=0.24"])
    assert_allclose(rc.solve(means).reward_value, BEST_MEAN)
    rc.save_problem(means, path)
    assert rc.load_problem(path).long_run
    with pytest.raises(ValueError, match="is a long-run average"):
        rc.load_problem(path, discount=0.9)


def test_a_config_gives_new_thresholds_for_the_long_run(tmp_path):
    rc.save_problem(THREE, tmp_path / "p.npz")
    config = tmp_path / "c.toml"
    for source in ('file = "p.npz"', 'name = "three_locations"'):
        config.write_text(f"[problem]\n{source}\nlong_run = true\n")
        with pytest.raises(ValueError, match="is a total"):
            load_config(config)
    config.write_text(config.read_text() + "thresholds = { S1 = 0.3, S2 = 0.24 }")
    assert_allclose(rc.solve(load_config(config).arguments["problem"]).reward_value, BEST_MEAN)


def coin(by_step):
    """Each step earns and costs 0 or 10, with equal probabilities."""
    signal = np.broadcast_to([0.0, 10.0], (2, 1, 2))
    words = {"horizon": 3} if by_step else {"discount": 0.5}
    signal = rc.by_step([signal] * 3) if by_step else signal
    constraints = {"cost": rc.at_most(signal, 100)}
    return rc.CMDP.from_arrays(np.full((2, 1, 2), 0.5), signal, constraints=constraints, **words)


def earned(problem):
    """By signal, what the moves from state 1 to states 0 and 1 earn."""
    moves = np.ones(2, np.int32), np.arange(2), np.zeros(2)
    return [outcomes.earned(1, *moves) for outcomes in problem.outcomes().values()]


@pytest.mark.parametrize("by_step", [False, True])
def test_a_traced_signal_that_is_given_back_stays_by_transition(by_step):
    @jax.jit
    def given_back(problem, extra):
        utilities = {"cost": problem.utilities[0] + extra}
        return problem.replace(reward=problem.reward + extra, utilities=utilities)

    assert_allclose(earned(given_back(coin(by_step), 0.0)), [[0, 10], [0, 10]])
    assert_allclose(earned(given_back(coin(by_step), 1.0)), [[6, 6], [6, 6]])


def test_samples_are_the_same_inside_jit():
    def sampled(problem):
        same = problem.replace(reward=problem.reward, utilities=problem.utilities)
        return rc.sample_trajectories(same, np.ones((2, 1)), jax.random.key(0), 20, 4)

    inside, outside = jax.jit(sampled)(coin(False)), sampled(coin(False))
    assert set(np.unique(inside.rewards)) == {0, 10}
    jax.tree.map(assert_allclose, inside, outside)


@pytest.mark.parametrize("by_step", [False, True])
def test_a_signal_that_is_given_back_follows_new_transitions(by_step):
    problem = coin(by_step)
    moves = np.broadcast_to([0.2, 0.8], (2, 1, 2))

    def mean(reward):
        return jnp.mean(problem.replace(reward=reward, transitions=moves).reward)

    value, gradient = jax.jit(jax.value_and_grad(mean))(problem.reward)
    assert_allclose([value, gradient.sum()], [8, 1])
    assert_allclose(jax.jit(mean)(problem.reward + 1), 6)
