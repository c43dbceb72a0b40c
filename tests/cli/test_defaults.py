"""With no options given, an answer is right or is refused."""

import json
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import rescrl_jax as rc
from manual import ROOT
from rescrl_jax.cli.main import app
from rescrl_jax.configs.config import load_config

CROSSING, MAINTENANCE = ROOT / "examples/crossing.csv", ROOT / "examples/maintenance.csv"
THREE = rc.problems.three_locations()


def rescrl(*words):
    return CliRunner().invoke(app, [str(word) for word in words])


def test_with_no_price_the_command_holds_the_limits():
    ends = "--terminal", "home", "--terminal", "lake"
    done = rescrl("solve", CROSSING, "--discount", 1, *ends, "--constraint", "fall<=0.05", "--json")
    answer = json.loads(done.stdout)
    assert (done.exit_code, answer["is_optimal"], answer["relaxation"]) == (0, True, [0])
    assert answer["constraint_values"][0] <= 0.05 + 1e-12


def test_limits_that_conflict_give_their_own_exit_code_and_no_policy(tmp_path):
    limits = "--per-step", "downtime<=0.02", "--per-step", "spend<=100"
    done = rescrl("solve", MAINTENANCE, "--discount", 0.95, *limits, "--out", tmp_path / "a.csv")
    assert (done.exit_code, list(tmp_path.iterdir())) == (3, [])
    assert "no policy meets them: downtime, spend" in done.stdout
    assert "--alpha allows relaxing downtime, spend" in done.stdout
    done = rescrl("solve", MAINTENANCE, "--discount", 0.95, *limits, "--relative")
    assert done.exit_code == 1
    assert "give a cost weight with --alpha" in done.stderr


def test_a_trade_off_writes_only_its_good_runs(tmp_path):
    out = tmp_path / "a.csv"
    flags = "--discount", 0.95, "--out", out, "--json"
    assert rescrl("solve", MAINTENANCE, "--hard", "downtime<=0.01, 5", *flags).exit_code == 0
    assert set(pd.read_csv(out)["threshold.downtime"]) == {5}


def test_a_config_with_no_cost_names_its_conflict(tmp_path):
    (config := tmp_path / "c.toml").write_text('[problem]\nname = "three_locations"')
    done = rescrl("run", config, "--out", tmp_path / "out")
    assert done.exit_code == 3
    assert "In conflict: S1, S2." in done.stdout
    assert "[cost]" in done.stdout


def test_a_promise_that_cannot_be_made_writes_no_policy(tmp_path):
    log = rc.sample_trajectories(THREE, rc.first_policy(THREE), jax.random.key(0), 20, 10)
    log.to_frame().to_csv(path := tmp_path / "log.csv", index=False)
    flags = "--discount", 0.9, "--constraint", "S1>=11", "--out", tmp_path / "a.csv"
    assert rescrl("promise", path, *flags).exit_code == 3
    assert list(tmp_path.iterdir()) == [path]


def test_no_table_is_given_where_none_earns_the_answer():
    stay_or_go = np.eye(2)[[[0, 1], [1, 1]]]  # stay for ever with chance ½, and else leave
    problem = rc.CMDP.from_arrays(
        stay_or_go,
        [1, 0],
        constraints={"away": rc.at_least([0, 1], 0.5)},
        long_run=True,
        initial=[1, 0],
    )
    solution = rc.solve(problem)
    assert (solution.status, solution.is_optimal) == (rc.Status.NEEDS_MIXTURE, True)
    assert np.isnan(solution.policy).all()
    assert np.isnan(rc.sweep(problem).policy).all()
    assert_allclose(solution.mixture.weights, 0.5)
    for use in (rc.evaluate_policy, rc.occupancy_measure):
        with pytest.raises(ValueError, match="solution.mixture"):
            use(problem, solution.policy)


@pytest.mark.parametrize("kind", [rc.ResPGPD, rc.ResOPGPD])
def test_each_run_takes_the_papers_step_only_where_it_is_stable(kind):
    over = {"alpha": [0.1, 5, 100, 1e6]}
    default, papers, proximal = (
        rc.sweep(THREE, rc.QuadraticCost(1), kind(0.05, 201, proximal=choice), over=over).relaxation
        for choice in (None, False, True)
    )
    assert_allclose(default[:2], papers[:2], rtol=1e-12)
    assert_allclose(default[2:], proximal[2:], rtol=1e-9)
    assert (abs(papers[2:]) > 1).all()
    assert ((default < 0) & (default > -10)).all()


@pytest.mark.parametrize(
    "cost",
    [
        rc.QuadraticCost({"S1": 100, "S2": 0.1}),
        rc.CustomCost(lambda x: jnp.cosh(x) - 1, {"S1": 200, "S2": 0.01}),
    ],
)
def test_a_steep_cost_reaches_the_optimum(cost):
    found = rc.solve(THREE, cost, rc.ResOPGPD(0.02, 30_000))
    assert_allclose(found.relaxation, rc.solve(THREE, cost).relaxation, atol=1e-3)


def test_float32_rounds_only_the_result():
    problem = rc.load_problem(MAINTENANCE, discount=0.999999)
    policy = np.asarray(rc.first_policy(problem))
    matrix = problem.transition_matrix().toarray().reshape(*policy.shape, -1)
    system = np.eye(len(policy)) - 0.999999 * np.einsum("sa,sat->st", policy, matrix)
    wanted = problem.initial @ np.linalg.solve(system, (policy * problem.reward).sum(axis=1))
    with jax.enable_x64(False):
        values = [
            rc.evaluate_policy(problem, policy).reward_value,
            (rc.occupancy_measure(problem, policy) * np.float32(problem.reward)).sum(),
            rc.solve(problem, None, rc.ResPGPD(0.0, 1)).reward_value,
        ]
        # Within a transformation it keeps to JAX's precision, even on constants.
        traced = jax.jit(lambda: rc.evaluate_policy(THREE, np.full((3, 2), 0.5)).reward_value)()
    assert {value.dtype.name for value in [*values, traced]} == {"float32"}
    assert_allclose(values, wanted, rtol=1e-6)


def test_online_makes_the_same_run_in_other_units():
    def run(unit):
        limit = {"S1": rc.at_least(unit * THREE.utilities[0], unit * 4)}
        problem = rc.CMDP.from_arrays(THREE.transition_matrix(), unit * THREE.reward, 0.9, limit)
        method = rc.Online(rc.ResOPGPD(0.05 / unit, 50))
        return rc.solve(problem, None, method, key=jax.random.key(0))

    assert_allclose(run(2**-10).policy, run(1.0).policy, atol=1e-9)


def test_success_is_one_boolean_and_a_status_prints_by_name(tmp_path):
    assert "status=INFEASIBLE" in str(rc.solve(THREE))
    costs = [rc.NoRelaxation(), rc.QuadraticCost(1)]
    assert [bool(rc.solve(THREE, cost).is_optimal) for cost in costs] == [False, True]
    rc.save_results(rc.sweep(THREE, costs, keep=["is_optimal"]), tmp_path / "results.nc")
    assert_array_equal(
        rc.load_results(tmp_path / "results.nc").is_optimal, [False, True], strict=True
    )


def test_a_setting_reaches_the_algorithm_inside_any_wrapper():
    settings = ["algorithm.steps=500", "algorithm.horizon=7"]
    methods = load_config(ROOT / "configs/online.toml", settings).arguments["algorithm"]
    assert [(method.algorithm.steps, method.horizon) for method in methods] == [(500, 7)] * 5


def test_a_checkpoint_notices_a_changed_gradient(tmp_path):
    def run(slope):
        square = jax.custom_jvp(lambda x: x**2)
        square.defjvp(lambda at, along: (square(at[0]), slope * at[0] * along[0]))
        rc.sweep(THREE, rc.CustomCost(square), rc.ResPGPD(0.1, 3), checkpoint=tmp_path)

    run(2.0)
    with pytest.raises(ValueError, match="another sweep"):
        run(3.0)


SWEEP = """
import socket, sys, jax, rescrl_jax as rc
from rescrl_jax.sweeps import saving
saving._WORTH_SAVING = 0
if sys.argv[1] == "distributed":
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    jax.distributed.initialize(address, 1, 0, coordinator_bind_address=address)
def tell(done, total):
    if done: print(flush=True)
method = rc.ResOPGPD(0.005, 2 * 10**9)
rc.sweep(rc.problems.three_locations(), None, method, checkpoint=".", progress=tell)
"""


@pytest.mark.parametrize("how", ["alone", pytest.param("distributed", marks=pytest.mark.slow)])
def test_sigterm_saves_a_scripts_runs(tmp_path, how):
    command = [sys.executable, "-c", SWEEP, how]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        try:
            process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGTERM
    (state,) = tmp_path.glob("state-*.npz")
    with np.load(state) as saved:
        assert saved["steps"] > 0
