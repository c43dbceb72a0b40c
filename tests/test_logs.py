"""Models counted from logs, and promises."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import rescrl_jax as rc
from rescrl_jax.cli.main import app
from worlds import WORLDS, draw_log, outcome

LOG = pd.DataFrame(
    [
        ("a", 1, "busy", "work", "idle", 3, 1),
        ("a", 0, "idle", "work", "busy", 0, 0),
        ("b", 0, "idle", "work", "busy", 2, 0),
        ("b", 1, "busy", "rest", "idle", 0, 0),
        ("c", 0, "idle", "work", "idle", 1, 3),
    ],
    columns="episode step state action next_state reward harm".split(),
)


def test_a_log_is_counted_from_a_frame_or_a_file(tmp_path):
    LOG.to_csv(path := tmp_path / "log.csv", index=False, sep=";")
    for source in (LOG, path):
        problem = rc.CMDP.from_log(source, discount=0.5, constraints=["harm<=9"])
        assert (problem.state_names, list(problem.initial)) == (("busy", "idle"), [0, 1])
        assert_allclose(
            problem.transition_matrix().toarray(), [[0, 1], [0, 1], [2 / 3, 1 / 3], [0, 0]]
        )
        assert_allclose([problem.reward, *problem.utilities], [[[3, 0], [1, 0]], [[1, 0], [1, 0]]])
    told = rc.report(problem, rc.solve(problem))
    assert list(told.policy["logged"]) == [1, 3]
    assert "rests on 3 logged steps, and 100.0% of its steps on fewer than 10" in str(told)
    assert (
        "Status: CONVERGED"
        in CliRunner().invoke(app, ["solve", str(path), "--log", "--long-run"]).stdout
    )


def test_a_state_that_is_only_entered_is_no_free_exit():
    log = LOG.assign(next_state=[*LOG["next_state"][:-1], "gone"])
    with pytest.warns(UserWarning, match=r"'gone' \(row 4\)"):
        assert rc.CMDP.from_log(log, discount=0.5).num_states == 2
    assert rc.CMDP.from_log(log, discount=0.5, terminal="gone").num_states == 3
    with pytest.raises(ValueError, match="row 2, column 'reward': nan is not a finite"):
        rc.CMDP.from_log(LOG.assign(reward=[0, 0, None, 0, 0]), discount=0.5)


def throws(count, share):
    fails = np.arange(count) < share * count
    columns = {"state": "start", "action": "go", "next_state": np.where(fails, "lost", "home")}
    return pd.DataFrame(columns | {"reward": 1, "failure": fails})


def test_a_bound_is_that_of_the_beta_posterior_of_the_second_half():
    words = {"discount": 1, "terminal": ["home", "lost"], "constraints": ["failure<=0.2"]}
    made = rc.promise(throws(400, 0.1), 0.95, **words)
    limit = made.limits.loc["failure"]
    fails = round(201 * limit["estimate"] - 0.5)
    assert_allclose(
        limit["bound"], scipy.stats.beta.ppf(0.95, fails + 0.5, 200.5 - fails), rtol=0.03
    )
    assert made.holds
    assert limit["aimed_at"] < 0.2
    short, hopeless = (rc.promise(throws(n, p), 0.99, **words) for n, p in ((24, 0.15), (400, 0.5)))
    assert "failure breaks its limit. About" in str(short)
    assert (hopeless.holds, hopeless.limits["more_data"].item()) == (False, np.inf)


@pytest.mark.parametrize("name", WORLDS)
def test_a_long_log_gives_a_promise_that_is_kept(name):
    found = outcome(WORLDS[name](), 0, 4000 if name == "rare failures" else 300)
    assert (found["made"], found["broken"]) == (True, False)


def test_the_command_with_a_horizon_and_no_dice(tmp_path):
    draw_log(WORLDS["machine"](), 0, 100).to_csv(log := tmp_path / "log.csv", index=False)
    words = f"promise {log} --finite-horizon 4 --per-step downtime<=0.2 --deterministic"
    words += f" --out {tmp_path}/p.csv"
    assert (
        "Every limit holds, at a confidence of 0.9" in CliRunner().invoke(app, words.split()).stdout
    )
    assert set(pd.read_csv(tmp_path / "p.csv")["probability"]) == {1}
