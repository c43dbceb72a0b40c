"""Models from functions and frames, and their reports."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import rescrl_jax as rc
from manual import ROOT
from rescrl_jax.configs.config import load_config
from ward import Beds, ward

MAINTENANCE = ROOT / "examples/maintenance.csv"
FRAME = pd.read_csv(MAINTENANCE)
ACTIONS = list(FRAME["action"].unique())


def machine(state, action):
    signals = {}  # one dict, changed in place
    for row in FRAME[(FRAME["state"] == state) & (FRAME["action"] == action)].itertuples():
        signals.update(reward=row.reward, spend=row.spend)
        yield row.probability, row.next_state, signals


@pytest.mark.parametrize("words", [{"discount": 0.9}, {"horizon": 5}, {"long_run": True}], ids=str)
def test_a_function_a_frame_and_a_file_agree(words):
    words = words | {"constraints": {"spend": rc.at_most("spend", 90, per_step=True)}}
    problems = [rc.load_problem(own, start="good", **words) for own in (MAINTENANCE, FRAME)]
    problems.append(rc.CMDP.from_function(machine, "good", ACTIONS, **words))
    first, *others = (rc.solve(own, rc.QuadraticCost(0.01)).objective for own in problems)
    assert_allclose(others, first, rtol=1e-10)


def test_a_frame_keeps_its_labels_and_names_its_rows():
    frame = pd.DataFrame(
        {"State": [1, 2], "action": [(0, "a")] * 2, "next state": [2.0, 1.0]}, [7, 8]
    )
    problem = rc.load_problem(frame.assign(probability="100%", reward=1), discount=0.5, start=2)
    assert (problem.state_names, problem.action_names) == ((1, 2), ((0, "a"),))
    assert list(problem.initial) == [0, 1]
    with pytest.raises(ValueError, match="^row 8, column 'probability': state '2'.* sums to 0.5"):
        rc.load_problem(frame.assign(probability=[1, 0.5], reward=1), discount=0.5)
    with pytest.raises(ValueError, match="unknown column 'probability'"):
        rc.load_problem(frame, discount=0.5)


def test_the_ward_has_its_optimum_and_its_labels_in_every_answer(tmp_path):
    solution = rc.solve(problem := ward())
    assert_allclose(solution.reward_value, 7957.141, atol=1e-3)
    told = rc.report(problem, solution)
    assert list(told.policy) == "state emergency planned action admit hurry chance share".split()
    assert_allclose(told.policy.query("hurry")["share"].sum(), 0.2)
    assert "per unit of time" in str(told)
    ax = rc.plots.plot_policy(told)
    assert (ax.get_xlabel(), ax.images[0].get_array().shape[1]) == ("emergency", 21)
    assert len(rc.plots.plot_policy(told, "planned").patches) == told.policy["action"].nunique()
    results = rc.sweep(small := ward(2, 1, 1), over={"threshold.full": [0.7, 1]})
    assert results.policy.sel(state=Beds(0, 1)).shape == (2, 4)
    assert rc.report(small, results.isel({"threshold.full": 1})).policy["state"][0] == Beds(0, 0)
    rc.save_results(results, tmp_path / "r.nc")
    rc.save_problem(small, tmp_path / "p.npz")
    stored = (
        rc.load_results(tmp_path / "r.nc").state[0].item(),
        rc.load_problem(tmp_path / "p.npz").state_names[0],
    )
    assert stored == (Beds(0, 0), Beds(0, 0))


def test_an_episode_in_continuous_time():
    def events(jobs, speed):
        yield speed * jobs, jobs - 1, {"reward": 2}

    words = {"discount": 1, "terminal": 0, "constraints": ["time<=100"]}
    problem = rc.CMDP.from_function(events, 3, [4], rates=lambda *_: {"time": 1}, **words)
    solution = rc.solve(problem)
    assert_allclose(
        [solution.reward_value, *solution.constraint_values], [6, (1 + 1 / 2 + 1 / 3) / 4]
    )
    with pytest.raises(ValueError, match="accrues per unit of time"):
        rc.chance_limit(problem, "time")
    with pytest.raises(ValueError, match="rates need long_run=True"):
        rc.CMDP.from_function(events, 3, [4], rates=True, discount=0.9)


def test_starts_ends_and_final_values_take_the_users_states():
    def step(state, action):
        return [(1, (state[0] + 1, "x"), {"reward": 1})] if state[0] < 2 else []

    start = {(0, "x"): 0.25, (1, "x"): 0.75}
    problem = rc.CMDP.from_function(
        step, start, "a".split(), horizon=1, terminal=True, final_reward=lambda s: 10 * s[0]
    )
    assert_allclose(rc.solve(problem).reward_value, 1 + 2.5 + 15)
    ending = rc.CMDP.from_function(
        step, (0, "x"), lambda _: [None], discount=1, terminal=(2, "x"), must_reach=(2, "x")
    )
    assert list(rc.report(ending, rc.solve(ending)).policy["state_0"]) == [0, 1]


MISTAKES = {
    "the probabilities sum to 0.9": lambda: [(0.9, 0, {})],
    "a probability or rate is -1": lambda: [(2, 0, {}), (-1, 0, {})],
    "the signal 'lots' looks like a typo for 'lost'": lambda: [(1, 0, {"lots": 1})],
    "the signal 'lost' is nan": lambda: [(1, 0, {"lost": np.nan})],
    "the signal 'lost' is '3'": lambda: [(1, 0, {"lost": "3"})],
    "your function raised ZeroDivisionError": lambda: 1 / 0,
    r"each outcome must be \(probability, next state, dict": lambda: [(1, 0)],
    "each outcome must .* unhashable": lambda: [(1, [0], {})],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_names_the_state_and_the_action(message):
    def outcomes(state, action):
        is_wrong = (state, action) == (1, "b")
        return (
            MISTAKES[message]()
            if is_wrong
            else [(1, 1 - state, {"reward": 1, "lost": 0, "cost": 2})]
        )

    with pytest.raises(ValueError, match=f"^state 1, action 'b': {message}"):
        rc.CMDP.from_function(outcomes, 0, ["a", "b"], discount=0.5, constraints=["lost<=1"])


def test_a_dead_end_and_endless_growth_are_refused():
    with pytest.raises(ValueError, match="state 'gone' has no action with an outcome"):
        rc.CMDP.from_function(lambda s, a: [(1, "gone", {})] * (s == 0), 0, [0], discount=0.5)

    def grows(now, _):
        yield 1, Beds((now.emergency + 1) % 3, now.planned + 1), {}

    with pytest.raises(
        ValueError, match=r"more than 500 states.*growing component is planned, .* 1024"
    ):
        rc.CMDP.from_function(grows, Beds(0, 0), [0], discount=0.5, max_states=500)


def test_a_config_names_a_function(tmp_path):
    words = (
        'function = "test_functions:machine"\nstart = "good"\nactions = "test_functions:ACTIONS"\n'
    )
    (path := tmp_path / "c.toml").write_text(
        f'[problem]\n{words}discount = 0.9\nhard = ["spend<=900"]'
    )
    problem = load_config(path).arguments["problem"]
    assert (problem.num_states, problem.constraint_names) == (4, ("spend",))


def test_the_limits_are_in_the_users_units_and_the_gain_is_true():
    limits = {
        "downtime": rc.at_most("downtime", 0.04, per_step=True),
        "reward": rc.at_least("reward", 0),
    }
    problem = rc.load_problem(FRAME, discount=0.95, constraints=limits, minimize="spend")
    told = rc.report(problem, solution := rc.solve(problem))
    row = told.limits.loc["downtime"]
    assert_allclose([row["asked"], row["achieved"]], 0.04)
    assert list(told.limits["binds"]) == [True, False]
    looser = rc.solve(problem.replace(thresholds={"downtime": 0.0404}))
    assert_allclose(row["gain"], looser.reward_value - solution.reward_value)
    assert f"Discounted spend: {-solution.reward_value:.5g}" in str(told)
    visits = rc.occupancy_measure(problem, solution.policy)
    assert_allclose(told.policy["share"], 0.05 * visits[visits > 0])


def test_users_text_stays_text_in_a_notebook():
    limit = {"<b>$x$": rc.at_most([[0, 1]], 0.5)}
    problem = rc.CMDP.from_arrays([[[1], [1]]], [[0, 1]], 0.5, limit, state_names=["<script>"])
    page = rc.report(problem, rc.solve(problem))._repr_html_()
    assert "&lt;script&gt;" in page
    assert not any(tag in page for tag in ("<script>", "<b>"))
