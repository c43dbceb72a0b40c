"""Models counted from logs, and promises."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import rescrl_jax as rc
from rescrl_jax.cli.main import app
from worlds import WORLDS, outcome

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
    assert "logged 3 times, and 100.0% of its steps use one logged fewer than 10" in str(told)
    assert (
        "Status: CONVERGED"
        in CliRunner().invoke(app, ["solve", str(path), "--log", "--long-run"]).stdout
    )


def test_a_state_that_is_only_entered_must_be_explained():
    log = LOG.assign(next_state=["gone", "busy", "busy", "idle", "gone"])
    with pytest.raises(ValueError, match=r"'gone' \(row 0\).*terminal=True.*drop_unlogged"):
        rc.CMDP.from_log(log, discount=0.5)
    assert rc.CMDP.from_log(log, discount=0.5, drop_unlogged=True).num_states == 2
    for terminal in ("gone", True, lambda state: state.startswith("g")):
        ended = rc.CMDP.from_log(log, discount=0.5, terminal=terminal)
        assert ended.state_names == ("busy", "idle", "gone")
    with pytest.raises(ValueError, match="row 2, column 'reward': nan is not a finite"):
        rc.CMDP.from_log(LOG.assign(reward=[0, 0, None, 0, 0]), discount=0.5)


def value(log, **words):
    return float(rc.solve(rc.CMDP.from_log(log, **words)).reward_value)


MISSION = WORLDS["rare failures"]().draw_log(0, 600)
FORMS = {
    "short names": lambda log: log.rename(
        columns={"state": "s", "action": "a", "reward": "r", "next_state": "sp", "episode": "ep"}
    ),
    "Gymnasium's names": lambda log: log.rename(
        columns={"state": "obs", "next_state": "next_obs", "episode": "episode_id"}
    ),
    "done": lambda log: log.assign(done=log.terminated | log.truncated).drop(columns="terminated"),
    "no episodes": lambda log: log.drop(columns="episode"),
    "a reset state after an end": lambda log: log.assign(
        next_state=log.next_state.where(~log.terminated, 0)
    ),
    "shuffled, with steps": lambda log: log.assign(t=log.groupby("episode").cumcount() + 1).sample(
        frac=1, random_state=0
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_log_as_people_keep_it_gives_the_clean_ones_answer(form, tmp_path):
    wanted = value(MISSION.drop(columns=["terminated", "truncated"]), discount=1, terminal=True)
    FORMS[form](MISSION).to_csv(path := tmp_path / "log.csv", index=False)
    assert_allclose([value(source, discount=1) for source in (FORMS[form](MISSION), path)], wanted)


def test_the_next_row_gives_the_next_state(tmp_path):
    log = WORLDS["swaps"]().draw_log(0, 300)[["state", "action", "next_state", "reward"]]
    wanted = value(log[:-1], discount=0.9)
    assert_allclose(value(log.drop(columns="next_state"), discount=0.9), wanted)
    log.assign(next_state=log.state.shift(-1)).to_csv(path := tmp_path / "log.csv", index=False)
    assert ",1.0," in path.read_text()
    assert_allclose(value(path, discount=0.9), wanted)
    named = log.set_axis(["miles", "choice", "later", "profit"], axis=1)[:-1]
    columns = {"state": "miles", "action": "choice", "next_state": "later", "reward": "profit"}
    assert_allclose(value(named, discount=0.9, columns=columns), wanted)
    with pytest.raises(ValueError, match="columns="):
        value(named, discount=0.9)
    named.to_csv(path, index=False)
    flags = [f"--column={ours}={theirs}" for ours, theirs in columns.items()]
    told = CliRunner().invoke(app, ["solve", str(path), "--log", "--discount=0.9", *flags]).stdout
    assert f"{wanted:.4g}"[:-1] in told
    assert "only in the model estimated from the log" in told


def burning(episodes, **columns):
    """Each episode burns 5 and 5, and ends."""
    rows = [(e, *row) for e in range(episodes) for row in [("full", "low"), ("low", "empty")]]
    frame = pd.DataFrame(rows, columns=["episode_id", "state", "next_state"])
    return frame.assign(action="go", reward=1, fuel=5, **columns)


def test_episodes_start_at_their_starts():
    words = {"discount": 1, "terminal": "empty", "constraints": ["fuel<=7"]}
    for log in (burning(30), burning(30).drop(columns="episode_id")):
        made = rc.promise(log, **words)
        assert (made.holds, made.limits["logged"].item()) == (False, pytest.approx(10))
    with pytest.raises(ValueError, match="order of its rows.*start="):
        rc.promise(burning(30).drop(columns="episode_id").sort_values("state"), **words)


def test_a_closing_row_gives_the_last_state():
    rows = [(e, *row) for e in range(3) for row in [("full", "go", 5), ("empty", None, None)]]
    log = pd.DataFrame(rows, columns=["episode", "state", "action", "reward"])
    assert value(log, discount=1, terminal="empty") == value(log, discount=1, terminal=True) == 5
    with pytest.raises(ValueError, match="row 1.*signals must be 0"):
        value(log.fillna({"reward": 1}), discount=1, terminal=True)


def test_last_rows_that_look_like_ends_are_not_dropped():
    log = pd.DataFrame({"episode": np.arange(60) // 3, "state": 0, "action": 0})
    log["reward"] = -100.0 * (np.arange(60) % 3 == 2)
    with pytest.raises(ValueError, match="last rows.*terminal=True"):
        value(log, discount=0.9)


def test_a_log_that_was_only_cut_off_loses_only_that_step():
    log = pd.DataFrame({"state": [0, 1, 0, 1, 2], "action": 0, "next_state": [1, 0, 1, 2, 3]})
    assert value(log.assign(reward=1), discount=0.5) == pytest.approx(2)


def test_steps_are_pooled_only_if_the_log_agrees():
    log = pd.DataFrame({"episode": np.arange(200) // 10, "step": np.arange(200) % 10})
    log = log.assign(state=0, action=0, next_state=0, reward=0, cost=10 * (log.step < 2))
    made = rc.promise(log, horizon=2, constraints=["cost<=5"])
    assert (made.holds, made.limits["bound"].item()) == (False, pytest.approx(20))
    for criterion in ({"horizon": 3}, {"discount": 0.9}):
        with pytest.raises(ValueError, match="'cost'.*before and after step 2"):
            rc.promise(log, constraints=["cost<=5"], **criterion)


def test_an_end_by_flag_leads_nowhere():
    """One hand of cards wins at most 1, whatever state the log shows after it."""
    wins = np.random.default_rng(0).random(400) < 0.4
    log = pd.DataFrame({"obs": 20, "action": "stick", "next_obs": 20, "reward": 2.0 * wins - 1})
    log = log.assign(terminated=True, truncated=False)
    made = rc.promise(log, discount=0.99, constraints=["reward>=1"])
    assert made.logged_reward_value == pytest.approx(log.reward.mean())
    assert -0.5 < made.limits["bound"].item() < 0


def throws(count, share):
    fails = np.arange(count) < share * count
    columns = {"state": "start", "action": "go", "next_state": np.where(fails, "lost", "home")}
    return pd.DataFrame(columns | {"reward": 1, "failure": fails})


@pytest.mark.parametrize("share", [0, 0.1])
def test_a_bound_is_that_of_a_beta_posterior_of_the_second_half(share):
    words = {"discount": 1, "terminal": ["home", "lost"], "constraints": ["failure<=0.2"]}
    made = rc.promise(throws(400, share), 0.97, **words)
    limit = made.limits.loc["failure"]
    fails = 200 * limit["estimate"]
    wanted = scipy.stats.beta.ppf(0.98, fails + 0.5, 200 - fails)
    assert_allclose(limit["logged"], share)
    assert_allclose(limit["bound"], wanted, rtol=0.03 if share else 0.1)
    assert made.holds


def test_a_promise_that_cannot_be_made_says_what_would_help():
    words = {"discount": 1, "terminal": True, "constraints": ["failure<=0.2"]}
    short, hopeless = (rc.promise(throws(n, p), 0.99, **words) for n, p in ((24, 0.15), (400, 0.5)))
    assert "failure violates its threshold. About" in str(short)
    assert (hopeless.holds, hopeless.limits["more_data"].item()) == (False, np.inf)


def test_a_crash_that_is_rarely_seen_is_never_promised_away():
    for seed in range(10):
        crashes = np.random.default_rng(seed).random(40) < 0.02
        log = throws(40, 0).assign(failure=crashes)
        assert not rc.promise(log, discount=1, terminal=True, constraints=["failure<=0.001"]).holds


def test_a_signal_that_an_action_settles_is_known():
    log = WORLDS["swaps"]().draw_log(0, 3000, is_uniform=False)
    made = rc.promise(log, long_run=True, constraints=["used<=0"])
    assert (made.holds, made.limits["bound"].item()) == (True, 0)


def test_an_unknown_step_counts_against_the_bound():
    log = pd.DataFrame({"state": ["up"] * 200 + ["down"] * 200, "action": 0, "reward": 0})
    log = log.assign(next_state=["up", "?"] * 100 + ["down"] * 200, outage=log.state == "down")
    made = rc.promise(log, discount=0.9, start="up", drop_unlogged=True, constraints=["outage<=1"])
    assert (made.limits["estimate"].item(), made.holds) == (0, False)
    assert made.limits["bound"].item() > 0.9 * 10 * 0.5 / (1 - 0.9 * 0.5)


def test_running_on_is_not_lent_a_swaps_renewal():
    world = WORLDS["filters"]()
    world = dataclasses.replace(world, criterion={"long_run": True}, limits={"used": 0.9})
    found = pd.DataFrame([outcome(world, seed, 800, is_uniform=False) for seed in range(6)])
    assert not found["broken"].any()


@pytest.mark.parametrize("name", WORLDS)
def test_a_long_log_gives_a_promise_that_is_kept(name):
    world = WORLDS[name]()
    found = outcome(world, 1, world.sizes[1], is_uniform=name != "swaps")
    assert (found["made"], found["broken"]) == (True, False)


def test_the_command_with_a_horizon_and_no_dice(tmp_path):
    WORLDS["machine"]().draw_log(0, 5000).to_csv(log := tmp_path / "log.csv", index=False)
    words = f"promise {log} --finite-horizon 4 --per-step downtime<=0.2 --deterministic"
    told = CliRunner().invoke(app, [*words.split(), "--out", f"{tmp_path}/p.csv"]).stdout
    assert "Every constraint holds, at a confidence of 0.9" in told
    assert "the behaviour policy's is" in told
    assert set(pd.read_csv(tmp_path / "p.csv")["probability"]) == {1}


def test_a_policy_that_dwells_at_the_edge_of_the_log_is_not_vouched_for():
    """A short log never reaches the most worn states, into which running on would lead."""
    world = WORLDS["swaps"]()
    assert not any(outcome(world, seed, 800)["broken"] for seed in range(25))
