"""The criteria in files, configs and reports."""

import json
import shlex
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import rescrl_jax as rc
from awkward_criteria import CRITERIA, make_case
from manual import ROOT
from rescrl_jax.cli.main import app
from rescrl_jax.configs.config import load_config

CROSS = "crossing.csv --discount 1 --start shore --terminal home --terminal lake --hard fall<=0.05"
HEADER = "step,state,action,next_state,probability,reward\n"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in ROOT.glob("examples/*.csv"):
        shutil.copy(path, ".")


def rescrl(line, code=0):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def load(rows, **words):
    Path("model.csv").write_text(HEADER + rows)
    return rc.load_problem("model.csv", **words)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_a_saved_problem_loads_bit_for_bit(criterion):
    for seed in range(4):
        problem = make_case(seed, "mixed", criterion).problem
        rc.save_problem(problem, "saved.npz")
        loaded = rc.load_problem("saved.npz")
        assert jax.tree.structure(loaded) == jax.tree.structure(problem)
        assert_array_equal(loaded.utilities, problem.utilities)
        for step in range(problem.horizon or 1):
            assert (loaded.transition_matrix(step) != problem.transition_matrix(step)).nnz == 0
        cost = rc.QuadraticCost(1.0)
        assert rc.solve(loaded, cost).objective == rc.solve(problem, cost).objective


def test_in_a_file_of_plain_arrays_the_later_versions_words_are_signals():
    rc.save_problem(rc.problems.three_locations(), "old.npz")
    assert np.load("old.npz")["format_version"] == 4
    assert rc.load_problem("old.npz", long_run=True, constraints=["S1>=0.3", "S2>=0.2"]).long_run
    np.savez("own.npz", transitions=np.ones((1, 1, 1)), reward=[1], horizon=[2], long_run=[3])
    problem = rc.load_problem("own.npz", discount=0.5, constraints=["horizon<=1", "long_run>=1"])
    assert (problem.criterion, problem.utilities.ravel().tolist()) == ("discounted", [2, 3])


def test_files_of_version_2_open_whole():
    folder = ROOT / "tests/data/format2"
    problem, stored = (
        rc.load_problem(folder / "problem.npz"),
        rc.load_results(folder / "results.nc"),
    )
    assert (problem.horizon, problem.state_names) == (4, ("full", "empty"))
    assert_array_equal(problem.reward[:, 0, 1], [10, 10, 30, 10])
    assert_array_equal(problem.final_reward, [5, 0])
    assert [problem.transition_matrix(step)[5, 0] for step in range(4)] == [0.5, 1, 1, 1]
    shutil.copytree(folder / "checkpoint", "checkpoint")
    seen, arguments = [], load_config(folder / "config.toml").arguments
    resumed = rc.sweep(**arguments, checkpoint="checkpoint", progress=lambda *at: seen.append(at))
    assert seen[0] == (4, 4)
    # Format 2 has each problem's policy by position.
    by_state = ["policy", "mixture_actions"]
    others = resumed.drop_vars([*by_state, "state", "action", "hard", "per_step"])
    xarray.testing.assert_equal(others, stored.drop_vars(by_state))
    for instance, each in arguments["problem"].items():
        policy = resumed.policy.sel(
            instance=instance, state=list(each.state_names), action=list(each.action_names)
        )
        positions = {"state": range(each.num_states), "action": range(each.num_actions)}
        assert_allclose(policy, stored.policy.sel(instance=instance).isel(positions))
    assert stored.attrs["format_version"] == 2
    run = stored.sel(instance="episode").isel({"threshold.wear": 0})
    assert run.status == "NEEDS_MIXTURE"
    assert_allclose(run.mixture_weights, [0.75, 0.25])


def test_rows_for_one_step_replace_those_for_all():
    problem = rc.load_problem("trading.csv", horizon=4, start="full", final_reward={"full": 9})
    # Sell, buy, sell at the peak, and buy again to hold at the end.
    assert rc.solve(problem).objective == 10 - 8 + 30 - 8 + 9
    assert problem.action_mask.shape == (2, 3)


def test_an_action_or_a_state_may_exist_only_at_some_steps():
    rows = "0,a,go,b,1,1\n1,b,go,end,1,2\n1,b,win,end,1,5\n1,a,go,end,1,99\n"
    problem = load(rows + "0,a,win,end,1,4\n", horizon=3, terminal="end", minimize="reward")
    assert rc.solve(problem).objective == -3
    with pytest.raises(ValueError, match="start state 'b' has no rows for step 0"):
        load(rows, horizon=2, terminal="end", start="b")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ending", ["", ".0"])
def test_a_tree_starts_at_its_root(ending):
    rows = f"0{ending},a,go,b,1,1\n1{ending},b,go,c,1,10\n2{ending},c,go,c,1,100\n"
    assert rc.solve(load(rows, horizon=3)).objective == 111


def test_a_signal_called_step_reads_as_before():
    rows = "1,a,go,b,1,1\n7,b,go,a,1,0\n"
    assert_array_equal(load(rows, discount=0.5, constraints=["step<=3"]).utilities, [[[1], [7]]])
    assert load(rows, horizon=2, constraints=["step<=3"]).utilities.shape == (1, 2, 1)


@pytest.mark.parametrize(
    ("rows", "words", "message"),
    [
        ("0,a,go,a,1,1\n1,a,go,a,1,2\n", {"discount": 0.5}, "sums to 2.*--finite-horizon"),
        ("1,a,go,a,1,1\n2,a,go,a,1,2\n", {"horizon": 2}, "line 3.*count from 0 to 1"),
        ("0,a,go,a,1,1\n0.5,a,go,a,1,2\n", {"horizon": 2}, "'0.5' is not a step"),
        ("0,a,go,a,1,1\nMay,a,go,a,1,2\n", {"horizon": 2}, "'May' is not a finite number"),
        ("0,a,go,a,1,1\n1,a,go,a,1,2\n", {"horizon": 3}, "line 3.*'a' has no rows for step 2"),
        ("1,a,go,a,1,1\n2,a,go,a,1,2\n", {"horizon": 3}, "no row applies at step 0"),
        ("0,a,go,a,1,1\n1,a,go,a,0.5,2\n", {"horizon": 2}, "line 3.*sums to 0.5"),
    ],
)
def test_bad_steps_are_refused(rows, words, message):
    with pytest.raises(ValueError, match=message):
        load(rows, **words)


def test_the_report_speaks_each_criterions_language():
    output = rescrl(f"solve {CROSS} --out policy.csv")
    assert "fall ≤ (hard) probability 0.05" in " ".join(output.replace("<=", "≤").split())
    assert "--must-reach" in output
    assert "with probability 0.25, shore: cross" in output
    assert "reward (total over an episode): 0.2\n" in output
    drawn = pd.read_csv("policy.csv").query("state == 'shore'")
    assert list(drawn.action) == ["wait", "cross"]
    assert_allclose(drawn.weight, [0.75, 0.25])
    answer = json.loads(rescrl(f"solve {CROSS} --json").splitlines()[-1])
    assert (answer["format_version"], answer["status"]) == (3, "NEEDS_MIXTURE")
    assert_allclose(answer["mixture"]["weights"], [0.75, 0.25])

    for command in ("solve", "inspect"):
        line = f"{command} maintenance.csv --constraint spend<=5000"
        assert "per step in the long run" in rescrl(f"{line} --long-run")
        assert "total over 24 steps" in rescrl(f"{line} --finite-horizon 24")
    rescrl("solve trading.csv --finite-horizon 4 --start full --out steps.csv")
    taken = pd.read_csv("steps.csv").query("occupancy > 0")
    assert list(zip(taken.step, taken.action, strict=True))[:3] == [
        (0, "sell"),
        (1, "buy"),
        (2, "sell"),
    ]
    assert "loop through state 'good'" in rescrl("solve maintenance.csv --discount 1", 1)
    assert "--finite-horizon" in rescrl("solve maintenance.csv --long-run --horizon 5", 1)


def test_a_discounted_rate_far_from_the_long_run_is_pointed_out():
    line = "solve maintenance.csv --start good --per-step spend<=100 --hard spend --discount"
    assert "use --long-run" in rescrl(f"{line} 0.5")
    assert "--long-run" not in rescrl(f"{line} 0.999")


def test_a_config_puts_a_criterion_on_a_built_in_problem():
    problem = 'problem = { name = "queue", states = 40, long_run = true }\n'
    Path("queue.toml").write_text(problem + "cost = {}\nover = { alpha = [10, 1000] }")
    rescrl("run queue.toml --out out")
    wanted = rc.solve(rc.problems.queue(40).replace(long_run=True), rc.QuadraticCost(10.0))
    assert_allclose(pd.read_csv("out/summary.csv").objective[0], wanted.objective)
