"""The commands, as a user types them."""

import json
import re
import shlex
import shutil
from dataclasses import fields
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import rescrl_jax as rc
from manual import ROOT
from oracles import clarabel, quadratic
from rescrl_jax.cli.main import app

# One state, so the policy is one chance p of "risky". A step earns 4p, and does harm 2p.
MODEL = """\
state,action,next_state,probability,reward,harm
=home,[red]safe,=home,1,0,0
=home,risky\x1b[2J,=home,1,4,2
"""
SOLVE = "solve model.csv --discount 0.5"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.csv").write_text(MODEL)
    shutil.copy(ROOT / "configs/figure7.toml", ".")


def rescrl(line, code=0):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def row(output, label):
    """The numbers on the first line that has this label."""
    line = next(line for line in output.splitlines() if label in line)
    return [float(x) for x in re.findall(r"-?\d[\d.e-]*", line.partition(label)[2])]


def test_the_report_says_what_gave_way_and_why():
    output = rescrl(f"{SOLVE} --constraint 'harm<=1' --alpha 2 --horizon 10").stdout
    # Harm is worth 2 a unit, so 2αξ = −2.
    assert row(output, "discounted total") == [1, 0, 1.5, 1.5, 2]
    assert row(output, "per step") == [0.5, 0, 0.75, 0.75]
    assert row(output, "Discounted reward") == [3, 1.5]
    assert row(output, "Undiscounted totals over") == [10, 15, 7.5]
    assert "harm was relaxed by 0.5. It could have been met, but relaxing it is worth" in output
    assert "Status: CONVERGED" in output
    assert "randomises in 1 of 1 states:\n  =home: [red]safe 0.625, risky\\x1b[2J 0.375" in output
    assert "No policy meets it" in rescrl(f"{SOLVE} --constraint 'harm<=-1' --alpha 1").stdout


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ("'harm<=1' --per-step harm --alpha 1", 2 + 1),
        ("'harm<=1' --scale harm=0.1 --alpha 1", 1 + 0.01),
        ("'harm<=0.5' --relative --alpha 1", 0.5 + 0.25),
        ("'harm<=1' --hard harm", 1),
        ("'harm<=1' --cost linear --alpha 3", 1),
        ("'harm>=3' --minimize reward --alpha 1", 2),
    ],
)
def test_options_change_the_limit_as_the_maths_says(options, limit):
    solution = json.loads(rescrl(f"{SOLVE} --json --constraint {options}").stdout)
    assert_allclose(solution["relaxed_thresholds"], [limit / 2 if "per-step" in options else limit])
    assert_allclose(solution["constraint_values"], [limit])


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ("--hard harm", 0.5),
        ("--per-step harm --alpha 1", 1 + 1),
        ("--scale harm=0.1 --alpha 1", 0.5 + 0.01),
        ("--relative --alpha 1", 0.5 + 0.25),
    ],
)
def test_options_reach_a_saved_problems_own_constraint(options, limit):
    problem = rc.load_problem("model.csv", discount=0.5, constraints=["harm<=0.5"])
    rc.save_problem(problem, "saved.npz")
    solution = json.loads(rescrl(f"solve saved.npz --json {options}").stdout)
    assert_allclose(solution["relaxed_thresholds"], [limit / 2 if "per-step" in options else limit])


def test_inspect_knows_a_saved_problems_own_constraint():
    problem = rc.load_problem("model.csv", discount=0.5, constraints=["harm<=0.5"])
    rc.save_problem(problem, "saved.npz")
    output = rescrl("inspect saved.npz --hard harm --per-step harm").stdout
    assert row(output, "harm <=")[:2] == [1, 0.5]
    assert "Did you mean 'harm'" in rescrl("inspect saved.npz --hard ham", code=1).stderr


def test_json_is_strict_when_the_limits_cannot_be_met():
    text = rescrl(f"{SOLVE} --hard 'harm<=-1' --json", 3).stdout
    solution = json.loads(text, parse_constant=pytest.fail)
    assert (solution["status"], solution["objective"]) == ("INFEASIBLE", None)
    absent = {"history", "average", "parameters", "reward_error", "constraint_errors"}
    absent |= {"constraint_bounds", "episodes", "labels", "mixture"}
    assert {field.name for field in fields(rc.Solution)} - set(solution) == absent
    assert "cannot be met: harm" in rescrl(f"{SOLVE} --hard 'harm<=-1'", 3).stdout


def test_the_policy_table_keeps_labels_as_text_and_is_not_overwritten():
    line = f"{SOLVE} --constraint 'harm<=1' --alpha 2 --out policy.csv"
    rescrl(line)
    table = pd.read_csv("policy.csv")
    assert list(table.state) == ["'=home"] * 2
    assert_allclose(table[["probability", "occupancy"]], [[0.625, 2], [0.375, 2]])
    assert "already exists" in rescrl(line, code=1).stderr
    assert "is the model itself" in rescrl(f"{SOLVE} --out model.csv --overwrite", code=1).stderr


def test_labels_cannot_steer_the_terminal():
    Path("model.csv").write_text(MODEL.replace("harm", "[b]\x1b[2J"))
    output = rescrl("inspect model.csv --discount 0.5").stdout
    assert r"[b]\x1b[2J" in output
    assert "\x1b" not in output


def test_several_weights_or_thresholds_give_the_tradeoff():
    output = rescrl(f"{SOLVE} --constraint 'harm<=1' --alpha '0.5, 4'").stdout
    assert row(output.splitlines()[-2], "4")[:4] == [2.5, 1.25, 1.25, 0.625]
    runs = json.loads(rescrl(f"{SOLVE} --hard 'harm<=1, 2' --json --plot own.png").stdout)
    assert [(run["threshold.harm"], run["reward_value"]) for run in runs] == [(1, 2), (2, 4)]
    assert {path.name for path in Path().glob("*.png")} == {"tradeoff.png", "own.png"}


def test_inspect_gives_the_best_of_each_with_the_others_held():
    path = ROOT / "examples/maintenance.csv"
    limits = "--per-step 'downtime<=0.02' --per-step 'spend<=100'"
    output = rescrl(f"inspect {path} --discount 0.95 {limits}").stdout
    assert "4 states, 5 actions, 8 available pairs, 16 transitions" in output
    assert "cannot be met together. In conflict: downtime, spend" in output
    held = {"downtime": rc.at_most("downtime", 0.02, per_step=True)}
    least = -clarabel(rc.load_problem(path, discount=0.95, constraints=held, minimize="spend"))
    assert_allclose(row(output, "spend <="), [2000, 100, least, least / 20], rtol=1e-4)


def test_run_writes_results_a_summary_and_a_plot():
    line = "run figure7.toml --out out --set over.alpha=[0.1,0.12]"
    assert "2 CONVERGED" in rescrl(line).stdout
    results, summary = rc.load_results("out/results.nc"), pd.read_csv("out/summary.csv")
    assert {path.name for path in Path("out").iterdir()} == {
        "results.nc",
        "summary.csv",
        "figure7.png",
    }
    assert json.loads(results.attrs["config"])["over"]["alpha"] == [0.1, 0.12]
    assert {"versions", "device", "format_version"} <= set(results.attrs)
    assert_allclose(
        summary["relaxation.S2"], results.relaxation.sel(constraint="S2").values.ravel()
    )
    wanted = clarabel(rc.problems.three_locations(), quadratic(0.12))
    assert_allclose(summary.objective.iloc[-1], wanted, atol=1e-6)
    assert "already exists" in rescrl(line, code=1).stderr
    assert "NOT_CONVERGED" in rescrl(f"{line} --overwrite --set algorithm.steps=9").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("solve none.csv --discount 0.5", "none.csv: No such file"),
        ("solve model.csv", "no discount"),
        ("solve model.csv --discount 2", "discount is 2"),
        (f"{SOLVE} --constraint 'harm<=1' --alpha -1", "alpha is -1"),
        (f"{SOLVE} --constraint 'harm<=1' --hard ham", "Did you mean 'harm'"),
        (f"{SOLVE} --out nowhere/policy.csv", "does not exist"),
        ("run figure7.toml --out out --set over.aplha=[1]", "unknown axis 'aplha'"),
        ("run figure7.toml --out out --process-id 0", "go together"),
        ("paper --out out --figure 26", "from 1 to 25"),
    ],
)
def test_an_error_is_one_line(line, message):
    (error,) = rescrl(line, code=1).stderr.splitlines()
    assert error.startswith("error: ")
    assert message in error


def test_the_report_states_the_price_and_idle_flags_warn():
    output = " ".join(rescrl(f"{SOLVE} --constraint 'harm<=1' --alpha 2").stdout.split())
    assert "α = 2." in output
    assert "after any relaxation" in output
    assert "--alpha has no effect" in rescrl(f"{SOLVE} --hard 'harm<=1' --alpha 2").stderr
    assert "order of this file is known" in rescrl(f"{SOLVE} --action-first", 1).stderr
