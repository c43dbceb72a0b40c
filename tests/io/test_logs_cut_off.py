"""Logs whose episodes are cut off, in the layouts of the common libraries."""

import re

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import rescrl_jax as rc
from worlds import CUT_LOGS, CUT_WORLDS, LAYOUTS, outcome


def fuel_log():
    """Exactly a tenth of the episodes end at each step, and the rest are cut off after three."""
    lengths = [(1, True)] * 100 + [(2, True)] * 90 + [(3, True)] * 81 + [(3, False)] * 729
    rows = [
        (episode, step, step == length - 1 and ends, step == length - 1 and not ends)
        for episode, (length, ends) in enumerate(lengths)
        for step in range(length)
    ]
    log = pd.DataFrame(rows, columns=["episode", "step", "terminated", "truncated"])
    return log.assign(state=0, action=0, reward=1, fuel=1)


FUEL = fuel_log()
STEPS = FUEL[["state", "action", "reward", "fuel"]]
DONE = FUEL.terminated | FUEL.truncated
AT_LIMIT = FUEL.step == 2


def with_closing_rows(log, closed, state, kept=()):
    closing = log[closed][list(kept)].assign(state=state)
    return pd.concat([log, closing]).sort_index(kind="stable").reset_index(drop=True)


FORMS = {
    "D4RL": STEPS.assign(terminals=FUEL.terminated, timeouts=FUEL.truncated),
    "Gymnasium": FUEL.assign(truncated=AT_LIMIT),
    "Brax": STEPS.assign(done=1.0 * DONE, truncation=1.0 * FUEL.truncated),
    "Brax, with next states": STEPS.assign(done=DONE, truncation=FUEL.truncated, next_obs=0),
    "Gym": STEPS.assign(done=DONE, **{"TimeLimit.truncated": FUEL.truncated}),
    "done hides the ends at the limit": STEPS.assign(done=DONE, truncated=AT_LIMIT),
    "the same, with next states": STEPS.assign(done=DONE, truncated=AT_LIMIT, next_obs=0),
    "only terminated": FUEL.drop(columns="truncated"),
    "Minari": with_closing_rows(FUEL, DONE, 0, ["episode"]),
    "closing rows with only a state": with_closing_rows(FUEL, DONE, 0),
    "closing rows and no episodes": with_closing_rows(FUEL.iloc[:, 2:], DONE, 0),
    "a closing row only after an end": with_closing_rows(
        STEPS.assign(episode=FUEL.episode), FUEL.terminated, 9, ["episode"]
    ),
    "a closing row only within the limit": with_closing_rows(
        STEPS.assign(episode=FUEL.episode), FUEL.terminated & ~AT_LIMIT, 9, ["episode"]
    ),
}


def value(log, **words):
    return float(rc.solve(rc.CMDP.from_log(log, **words)).reward_value)


@pytest.mark.parametrize("form", FORMS)
def test_the_probability_of_ending_is_counted_from_all_steps(form, tmp_path):
    FORMS[form].to_csv(path := tmp_path / "log.csv", index=False)
    for source in (FORMS[form], path):
        assert_allclose(value(source, discount=1, terminal=9), 10)
        assert_allclose(value(source, horizon=3, terminal=9), 2.71)
    made = rc.promise(FORMS[form], discount=1, terminal=9, constraints=["fuel<=9"])
    assert (made.holds, made.limits["logged"].item()) == (False, pytest.approx(10))
    assert 10 < made.limits["bound"].item() < 14


def test_the_bound_is_that_of_a_beta_posterior_of_ending():
    limit = rc.promise(FORMS["D4RL"], 0.97, discount=1, constraints=["fuel<=20"]).limits.iloc[0]
    steps = len(FUEL) / 2
    ends = steps / limit["estimate"]
    wanted = 1 / scipy.stats.beta.ppf(0.02, ends, steps - ends + 0.5)
    assert_allclose(limit["bound"], wanted, rtol=0.015)


@pytest.mark.parametrize("name", ["timeout", "infos/TimeLimit.truncated", "is_cutoff", "trunc"])
def test_an_unknown_flag_is_refused(name):
    log = STEPS.assign(done=DONE, **{name: FUEL.truncated})
    for unclear in (log, log.assign(episode=FUEL.episode)):
        with pytest.raises(ValueError, match=f"'{name}' looks like a flag.*columns="):
            value(unclear, discount=1)
    assert_allclose(value(log, discount=1, columns={"truncated": name}), 10)


def test_a_signal_with_the_name_of_a_flag_is_read_if_episodes_go_on_past_it():
    log = FUEL.drop(columns="truncated").assign(timeout=FUEL.episode % 2)
    assert rc.CMDP.from_log(log, discount=1, constraints=["timeout<=9"]).num_states == 2


@pytest.mark.parametrize("criterion", [{"discount": 1}, {"long_run": True}, {"horizon": 3}])
def test_a_time_limit_that_passes_for_an_end_is_refused(criterion):
    with pytest.raises(ValueError, match="differs before and after step 2.*`truncated`"):
        value(STEPS.assign(done=DONE, x=FUEL.truncated), **criterion)


def test_episodes_that_end_only_at_the_horizon_were_cut_off():
    log = pd.DataFrame({"episode": np.arange(300) // 3, "state": 0, "action": 0, "reward": 1})
    assert_allclose(value(log.assign(done=log.index % 3 == 2), horizon=3), 3)
    assert_allclose(value(log, horizon=3, terminal=True), 3)


@pytest.mark.parametrize("has_next_state", [False, True])
def test_a_state_that_holds_the_time_is_counted_up_to_the_time_limit(has_next_state):
    log = FUEL.assign(state=FUEL.step, reward=FUEL.terminated)
    log = log.assign(next_state=log.step + 1) if has_next_state else log
    assert_allclose(value(log, horizon=3), 0.271)
    with pytest.raises(ValueError, match="truncated after 3 steps.*horizon of at most 3"):
        value(log, discount=1)


def test_a_pair_that_shows_no_successor_does_not_always_end():
    rare = pd.DataFrame({"episode": [-1, -2], "terminated": [True, False]})
    rare = rare.assign(truncated=~rare.terminated, step=0, state=0, action=1, reward=7, fuel=1)
    assert_allclose(value(pd.concat([FUEL, rare]), discount=1), 7 / 0.5)


def test_steps_into_unlogged_states_count_in_the_probability_of_ending():
    log = FUEL.assign(next_state=np.where(FUEL.truncated, FUEL.episode, 0))
    assert_allclose(value(log, discount=1), 10)


def test_a_harm_on_a_row_that_is_cut_off_counts_in_the_bound():
    log = FUEL.assign(harm=1000.0 * (FUEL.index == FUEL.index[-1]))
    made = rc.promise(log, discount=1, constraints=["harm<=1"])
    assert (made.holds, made.limits["logged"].item()) == (False, pytest.approx(1e4 / len(log)))


def wearing_out():
    """A new part wears out at once, and then costs 1 a step. It is reset after five steps."""
    step = np.arange(500) % 5
    log = pd.DataFrame({"episode": np.arange(500) // 5, "obs": np.minimum(step, 1), "action": 0})
    return log.assign(next_obs=1 * (step < 4), reward=log.obs, cost=log.obs, truncated=step == 4)


RESETS = {
    "flagged": wearing_out(),
    "no episodes": wearing_out().drop(columns="episode"),
    "no flags": wearing_out().drop(columns="truncated"),
    "shuffled": wearing_out().drop(columns="episode").sample(frac=1, random_state=0),
    "side by side": wearing_out().assign(t=np.arange(500) % 5).sort_values("t"),
}


@pytest.mark.parametrize("form", RESETS)
def test_a_reset_is_no_successor(form):
    assert_allclose(value(RESETS[form], long_run=True), 1)
    made = rc.promise(RESETS[form], long_run=True, constraints=["cost<=0.9"])
    assert (made.holds, made.limits["logged"].item()) == (False, pytest.approx(1))


def test_a_reset_at_the_horizon_is_no_successor():
    assert_allclose(value(wearing_out().rename(columns={"truncated": "done"}), horizon=5), 4)


def test_resets_to_random_starts_are_no_successors():
    states = np.random.default_rng(0).integers(4, size=101)
    log = pd.DataFrame({"state": states[:-1].repeat(2), "action": 0, "reward": 0})
    log = log.assign(next_state=np.append(log.state[1:], states[-1]), truncated=log.index % 2)
    assert_allclose(rc.CMDP.from_log(log, discount=0.9).transition_matrix().toarray(), np.eye(4))


def test_a_true_successor_on_a_truncated_row_is_counted():
    log = wearing_out().assign(next_obs=lambda log: np.where(log.episode % 2, 1, log.next_obs))
    assert_allclose(rc.CMDP.from_log(log, long_run=True).transition_matrix()[1, 0], 1 / 8)


def test_a_failure_that_renews_the_part_is_no_reset():
    """Each episode is the life of one part, which is 2 or 4 steps."""
    fails = np.tile([0, 1, 0, 0, 0, 1], 20)
    log = pd.DataFrame({"episode": fails.cumsum() - fails, "action": 0, "reward": -fails})
    log = log.assign(state=np.roll(1 - fails, 1), next_state=1 - fails)
    assert_allclose(value(log, long_run=True), -1 / 3)


def test_a_row_that_records_a_reset_is_refused():
    episode = [(0, 1, 0, False), (1, 1, 1, False), (1, 1, 1, True), (1, 0, 0, False)]
    log = pd.DataFrame(episode * 20, columns=["obs", "next_obs", "reward", "truncated"])
    with pytest.raises(ValueError, match="records a reset.*Drop those rows"):
        value(log.assign(action=0), long_run=True)


def test_only_a_closing_row_may_leave_a_flag_empty():
    log = FORMS["Minari"].copy()
    log.loc[2, "terminated"] = None
    with pytest.raises(ValueError, match="row 2, column 'terminated': empty"):
        value(log, discount=1)


def test_a_closing_row_gives_the_successor_of_a_truncated_step():
    log = pd.DataFrame({"state": [0, 1, 1, 0] * 3, "action": [0, None] * 6, "reward": 0})
    log = log.assign(reward=log.state * (1 - log.action), truncated=1 - log.action)
    assert_allclose(value(log, discount=0.5, start=1), 1 / (1 - 0.5**2))


@pytest.mark.parametrize("criterion", [{"long_run": True}, {"horizon": 4}])
def test_the_verdict_says_how_rare_an_event_it_cannot_cover(criterion):
    """2,300 steps miss an event of probability 1 in 1,000 one time in ten."""
    log = pd.DataFrame({"state": [0] * 2303, "action": 0, "next_state": 0, "reward": 1, "harm": 0})
    verdict = str(rc.promise(log, 0.9, constraints=["harm<=0.1"], **criterion))
    assert re.search("holds.*barring events.* 1 in 1,000 of this policy's steps", verdict)


@pytest.mark.parametrize(("name", "layout"), CUT_LOGS)
def test_every_layout_gives_the_true_model(name, layout):
    world = CUT_WORLDS[name]()
    log = LAYOUTS[layout](world.draw_log(0, 100_000), world)
    counted = rc.CMDP.from_log(log, **world.words)
    solution = rc.solve(counted)
    found = [solution.reward_value, *solution.constraint_values]
    assert_allclose(found, world.true_totals(counted, solution), rtol=0.1)
    assert not outcome(world, 0, world.sizes[1], layout=layout)["broken"]
