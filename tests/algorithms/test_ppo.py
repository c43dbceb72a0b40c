"""`ResPPO` against known optima, on our own environments and on other people's."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from typer.testing import CliRunner

import rescrl_jax as rc
from manual import ROOT
from rescrl_jax.cli.main import app
from rescrl_jax.problems import point_mass
from workshop import KEY, workshop

ALPHAS = np.array([0.003, 0.3])


def test_the_tracking_optimum_is_the_best_of_simulated_linear_policies():
    """With two steps, an affine policy for each is general enough, and small enough to search."""
    words = {"target": [1.0], "beacons": [[-1.0]], "limits": [0.5], "horizon": 2}
    task = rc.problems.tracking(**words)

    @jax.jit
    @jax.value_and_grad
    def loss(gains):
        def total(key):
            keys = jax.random.split(key, 3)
            state, earned = task.reset(keys[2])[1], 0
            for time, (*gain, offset) in enumerate(gains.reshape(2, 3)):
                action = jnp.array(gain) @ state + offset
                _, state, signals, _ = task.step(keys[time], state, action)
                earned += signals
            return earned

        reward, less_distance = jax.vmap(total)(jax.random.split(KEY, 100_000)).mean(axis=0)
        return 0.3 * jnp.minimum(less_distance + 0.5, 0) ** 2 - reward

    best = minimize(loss, np.zeros(6), jac=True)
    assert_allclose(-best.fun, point_mass.optimum(0.3, **words).objective, rtol=5e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"minibatches": 5}, "must divide"),
        ({"learning_rate": -1}, "learning_rate"),
        ({"gae_lambda": 1.5}, "gae_lambda"),
        ({"network": 3}, "network must be"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        rc.solve(workshop(), None, rc.ResPPO(**settings))


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_it_nears_the_tracking_optimum_in_any_units(unit, tmp_path, usual_promotion):
    task, over = rc.problems.tracking(unit=unit), {"alpha": ALPHAS / unit, "seed": range(2)}
    results = rc.sweep(task, rc.QuadraticCost(1), rc.ResPPO(), over=over)
    best = point_mass.optimum(ALPHAS / unit, unit=unit)
    assert (abs(results.objective / best.objective - 1) < 0.07).all()
    assert (abs(results.relaxation - best.relaxation) < 2.5 * unit).all()

    rc.save_results(results, tmp_path / "results.nc")
    run = rc.load_results(tmp_path / "results.nc").isel(alpha=0, seed=1)
    again = task.evaluate(rc.actor(run), KEY)
    assert_allclose(again.reward_value, run.reward_value, atol=6 * float(run.reward_error))


@pytest.mark.slow
@pytest.mark.optimised
def test_it_serves_every_cost(usual_promotion):
    costs = {
        "none": rc.NoRelaxation(),
        "quadratic": rc.QuadraticCost(0.5),
        "cheap": rc.LinearCost(0.5),
        "dear": rc.LinearCost(3.0),
        "quartic": rc.CustomCost(lambda x: jnp.sum(x**4) / 32),
    }
    results = rc.sweep(workshop(), costs, rc.ResPPO(200_000))
    # The heat is where the price of the last unit of loosening reaches the reward of 1.
    assert_allclose(results.constraint_values.squeeze(), [1, 2, 4, 1, 3], atol=0.2)
    assert_allclose(results.multiplier.squeeze(), [1, 1, 0.5, 1, 1], atol=0.25)


@pytest.mark.slow
@pytest.mark.optimised
def test_it_prices_a_rare_failure_that_ends_the_episode(usual_promotion):
    def step(key, state, action):
        falls = (action == 1) & (jax.random.uniform(key) < 0.02)
        return state, state, {"reward": action, "fall": falls}, falls

    words = {"actions": 2, "horizon": 20, "constraints": ["fall<=0.1"]}
    task = rc.Environment(lambda key: (0.0, 0.0), step, **words)
    results = rc.sweep(task, None, rc.ResPPO(), over={"seed": range(6)})
    results = results[["reward_value", "multiplier"]].median("seed")
    # Each unit of reward risks 0.02 of a fall, so the optimum is 5, at the price 50.
    assert_allclose(results.reward_value, 5, rtol=0.25)
    assert 25 < results.multiplier < 100


@pytest.mark.slow
@pytest.mark.optimised
def test_on_a_table_it_has_the_true_certificate():
    problem, cost = rc.problems.three_locations(), rc.QuadraticCost(0.1)
    found, best = rc.solve(problem, cost, rc.ResPPO()), rc.solve(problem, cost)
    values = rc.evaluate_policy(problem, found.policy)
    assert_allclose(found.reward_value, values.reward_value, rtol=1e-4)
    loss = best.objective - values.reward_value + 0.1 * jnp.sum(jnp.minimum(values.slack, 0) ** 2)
    assert 0 <= loss <= min(found.gap + 1e-4, 0.05 * best.reward_value)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_flax_network_learns_gymnaxs_cartpole_and_goes_on(usual_promotion):
    import gymnax
    from flax import linen

    def network(outputs):
        return linen.Sequential([linen.Dense(32), linen.tanh, linen.Dense(outputs)])

    task = rc.Environment.from_gymnax(*gymnax.make("CartPole-v1"), horizon=200)
    found = rc.solve(task, None, rc.ResPPO(network=network))
    assert found.reward_value > 190
    idle = rc.ResPPO(1, learning_rate=0, network=network)
    assert rc.solve(task, None, idle, start=found).reward_value > 190
    assert task.evaluate(rc.actor(found, idle), KEY).reward_value > 190


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Brax System")
def test_a_crax_task_has_the_totals_of_its_own_steps_and_can_be_trained(usual_promotion):
    from crax import envs

    robot = envs.get_environment("safe_velocity_hopper", backend="spring")
    task = rc.Environment.from_brax(
        robot, horizon=20, constraints=["cost<=1"], evaluation_episodes=256
    )
    action = jnp.ones(robot.action_size)

    @jax.jit
    @jax.vmap
    def totals(key):
        def advance(state, _):
            after = robot.step(state, action)
            earned = (1 - state.done) * jnp.stack([after.reward, after.metrics["cost"]])
            return after.replace(done=jnp.maximum(state.done, after.done)), earned

        return jax.lax.scan(advance, robot.reset(key), length=20)[1].sum(axis=0)

    expected = totals(jax.random.split(KEY, 256)).mean(axis=0)
    found = task.evaluate(lambda *_: action, KEY, 256)
    assert expected[1] > 0
    assert abs(found.reward_value - expected[0]) < 6 * found.reward_error
    assert abs(found.constraint_values[0] - expected[1]) < 6 * found.constraint_errors[0]
    solution = rc.solve(task, rc.QuadraticCost(1.0), rc.ResPPO(40_000))
    assert solution.status == rc.Status.FEASIBLE
    assert solution.objective > found.reward_value - min(found.slack[0], 0) ** 2


@pytest.mark.slow
@pytest.mark.optimised
def test_the_config_draws_its_figure(tmp_path):
    small = ["--set", "algorithm.environment_steps=20000", "--set", "over.seed=[0]"]
    command = ["run", str(ROOT / "configs/tracking.toml"), "--out", str(tmp_path), *small]
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert list(tmp_path.glob("*.png"))
    assert callable(rc.actor(rc.load_results(tmp_path / "results.nc").isel(alpha=0, seed=0)))


@pytest.mark.slow
def test_several_devices_give_the_same_runs():
    code = """
import jax, numpy as np, rescrl_jax as rc
from workshop import workshop
one, both = (
    rc.sweep(workshop(), rc.QuadraticCost(0.5), rc.ResPPO(4096), over={"seed": range(3)}, devices=d)
    for d in (jax.devices()[:1], jax.devices())
)
np.testing.assert_allclose(one.parameters, both.parameters, atol=1e-4)
print(len(jax.devices()), len(set(both.objective.values)))
"""
    settings = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output(
        [sys.executable, "-c", code],
        cwd=ROOT / "tests/support",
        env=os.environ | settings,
        text=True,
    )
    assert printed == "2 3\n"
