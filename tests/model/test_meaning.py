"""What a problem means survives `replace`, a file and a sweep."""

import collections
import dataclasses
import datetime
import enum
import fractions
import importlib.util

import gymnasium
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import rescrl_jax as rc
from manual import ROOT
from rescrl_jax.cli.main import app

EXAMPLES, FORMAT4 = ROOT / "examples", ROOT / "tests/data/format4"
CRITERIA = {
    "discounted": {"discount": 0.9},
    "horizon": {"horizon": 3},
    "episodic": {"discount": 1},
    "long_run": {"long_run": True},
}
Place = collections.namedtuple("Place", "room lit")
PLACES, OUT = [Place("hall", False), Place("hall", True), Place("attic", True)], Place("out", False)
ACTIONS = [("go", 1), ("go", 2)]
GOAL = {"minimize": "spend", "constraints": ["wear<=2"]}


def rows_of(seed, words):
    """A table of outcomes. Only in the long run does it never end."""
    random, rows = np.random.default_rng(seed), []
    targets = PLACES if "long_run" in words else [*PLACES, OUT]
    for state in PLACES:
        for action in ACTIONS:
            for target, chance in zip(targets, random.dirichlet([3] * len(targets)), strict=True):
                rows.append((state, action, target, chance, random.uniform(), random.integers(2)))
    columns = ["state", "action", "next_state", "probability", "spend", "wear"]
    return pd.DataFrame(rows, columns=columns)


def from_function(seed, words):
    rows = list(rows_of(seed, words).itertuples(index=False))

    def outcomes(state, action):
        for row in rows:
            if (row.state, row.action) == (state, action):
                yield row.probability, row.next_state, {"spend": row.spend, "wear": row.wear}

    return rc.CMDP.from_function(outcomes, PLACES[0], ACTIONS, terminal=True, **GOAL, **words)


def from_rates(seed, words):
    return from_function(seed, words | {"rates": lambda state, action: {"wear": action[1] / 4}})


def from_table(seed, words):
    terminal = None if "long_run" in words else [OUT]
    return rc.load_problem(rows_of(seed, words), terminal=terminal, **GOAL, **words)


def from_log(seed, words):
    log = rows_of(seed, words).sample(300, replace=True, weights="probability", random_state=seed)
    log, terminal = log.drop(columns="probability"), None if "long_run" in words else [OUT]
    start = log["state"].iloc[:1].tolist()
    return rc.CMDP.from_log(log, start=start, terminal=terminal, **GOAL, **words)


def from_arrays(seed, words):
    random = np.random.default_rng(seed)
    moves, wear = random.dirichlet([3] * 4, (4, 2)), random.integers(2, size=(4, 2, 4))
    reward = random.uniform(size=(4, 2))
    moves[3], reward[3], wear[3] = np.eye(4)[3], 0, 0
    return rc.CMDP.from_arrays(moves, reward, constraints={"wear": rc.at_most(wear, 2)}, **words)


def from_gymnasium(seed, words):
    hole = rc.at_most(lambda *move: move[4] and move[3] == 0, 0.1)
    lake = gymnasium.make("FrozenLake-v1", desc=["SFH", "FFG"]).unwrapped
    return rc.CMDP.from_gymnasium(lake, constraints={"hole": hole}, **words)


def from_csv(seed, words):
    path = EXAMPLES / "maintenance.csv"
    return rc.load_problem(path, minimize="spend", constraints=["downtime<=0.1"], **words)


def from_prism(seed, words):
    if not importlib.util.find_spec("stormpy"):
        pytest.skip("it needs Storm")
    query = 'multi(R{"time"}min=? [F "stopped"], P<=0.05 [F broken])'
    query = "Pmax=? [F<=6 place=LENGTH]" if "horizon" in words else query
    return rc.load_problem(EXAMPLES / "robot.prism", query=query, constants={"LENGTH": 3})


def with_a_chance_limit(seed, words):
    return rc.chance_limit(from_function(seed, words), "wear", 0.1)


def built_in(seed, words):
    return rc.problems.queue(states=8).replace(**words)


SERVED = {
    from_rates: ["episodic", "long_run"],
    from_csv: ["discounted", "horizon", "long_run"],
    built_in: ["discounted", "horizon", "long_run"],
    from_prism: ["episodic", "horizon"],
    with_a_chance_limit: ["episodic", "horizon"],
} | dict.fromkeys([from_function, from_table, from_log, from_arrays, from_gymnasium], CRITERIA)


def reloaded(problem, folder, **words):
    rc.save_problem(problem, folder / "problem.npz")
    return rc.load_problem(folder / "problem.npz", **words)


def outcome_of(function, *arguments, **words):
    try:
        return repr(function(*arguments, **words))
    except ValueError as error:
        return f"refused: {error}"


def behaviour(problem, run):
    """Its report, and the answer or the refusal for each question that depends on its meaning."""
    told = rc.report(problem, run)
    found = [line for line in str(told).splitlines() if not line.startswith("Gap")]
    found += [told.policy.round(9).to_string(), told.limits.round(9).to_string()]
    found += [outcome_of(problem.replace, **words) for words in CRITERIA.values()]
    for name in (problem.notes.goal, *problem.constraint_names):
        found.append(outcome_of(rc.distribution, problem, told.solution, name, 1))
        found.append(outcome_of(rc.chance_limit, problem, name, 0.1, 1))
    return found


@pytest.mark.filterwarnings("ignore:.*rounded pessimistically", "ignore:cost has no effect")
@pytest.mark.parametrize(
    ("seed", "make", "criterion"),
    [(seed, make, name) for make, names in SERVED.items() for seed, name in enumerate(names)],
)
def test_a_copy_a_file_and_a_sweep_of_one_run_behave_alike(seed, make, criterion, tmp_path):
    problem, cost = make(seed, CRITERIA[criterion]), rc.QuadraticCost(1.0)
    names = "reward utilities thresholds discount initial final_reward horizon long_run"
    attributes = {name: getattr(problem, name) for name in names.split()}
    copy = problem.replace(**attributes, transitions=problem.transition_matrix())
    wanted = behaviour(problem, rc.solve(problem, cost))
    for same in (problem.replace(), copy, reloaded(problem, tmp_path)):
        assert behaviour(same, rc.solve(same, cost)) == wanted
        assert list(same.state_names or ()) == list(problem.state_names or ())
    rc.save_results(rc.sweep(problem, cost, dtype="float64"), tmp_path / "run.nc")
    assert behaviour(problem, rc.load_results(tmp_path / "run.nc")) == wanted


def wearing(state, action):
    yield 1, state, {"reward": 1, "wear": 1}


def test_a_change_that_would_falsify_a_counter_is_refused(tmp_path):
    base = rc.CMDP.from_function(wearing, 0, [0], horizon=3, constraints=["wear<=5"])
    problem = rc.chance_limit(base, "wear")
    count = problem.num_states
    for change in (
        {"horizon": 10},
        {"discount": 0.9},
        {"initial": np.eye(count)[-1]},
        {"utilities": {"wear": np.ones(count)}},
        {"transitions": np.full((count, 1, count), 1 / count)},
    ):
        with pytest.raises(ValueError, match="Make the change first"):
            problem.replace(**change)
    with pytest.raises(ValueError, match="Make the change first"):
        reloaded(problem, tmp_path, horizon=10)
    with pytest.raises(ValueError, match="is a chance constraint"):
        reloaded(problem, tmp_path, constraints=["wear<=2"])
    with pytest.raises(ValueError, match=r"a probability in \[0, 1\]"):
        problem.replace(thresholds={"wear": 6})


def test_a_saved_signal_keeps_its_sign_its_final_values_and_its_clock(tmp_path):
    limits = {"wear": rc.at_most([1.0], 9, final=[4])}
    problem = rc.CMDP.from_arrays(np.ones((1, 1, 1)), [1], horizon=3, constraints=limits)
    restated = reloaded(problem, tmp_path, minimize="wear", constraints=["wear<=8"])
    found = rc.solve(restated)
    assert_allclose([found.reward_value, *found.constraint_values], [-7, 7])
    table = from_table(0, CRITERIA["horizon"])
    assert_array_equal(
        reloaded(table, tmp_path, constraints=["spend<=1"]).utilities[1], -table.reward
    )
    with pytest.raises(ValueError, match="built from rates"):
        reloaded(from_rates(0, CRITERIA["long_run"]), tmp_path, discount=0.9)
    assert table.replace(reward=2 * table.reward).notes.goal == "reward"


class Colour(enum.Enum):
    RED = "r"


@dataclasses.dataclass(frozen=True)
class Crate:
    size: int
    place: Place


def test_labels_keep_their_values_or_else_how_they_print(tmp_path):
    plain = [None, True, 2, 2.5, "2", (1, ("a", ())), frozenset([3]), OUT, fractions.Fraction(1, 3)]
    plain += [datetime.date(2020, 1, 2), pd.Timestamp(2020, 1, 3), datetime.timedelta(1, 2)]
    labels = [*plain, Colour.RED, (Colour.RED, 1), Crate(1, OUT)]
    problem = rc.CMDP.from_function(wearing, labels, [0], discount=0.5)
    loaded = reloaded(problem, tmp_path, start=Crate(1, OUT))
    assert list(loaded.state_names[: len(plain)]) == plain
    assert list(map(repr, loaded.state_names)) == list(map(repr, labels))
    assert list(map(str, loaded.state_names)) == list(map(str, labels))
    assert (loaded.state_names[-1].place.room, loaded.initial[-1]) == ("out", 1)


@pytest.mark.parametrize(
    "damage",
    [
        {"notes": b"{"},
        {"notes": b'{"state_names": [["namedtuple", "a b", []]]}'},
        {"logged": np.ones(3, int)},
        {"slots": np.full((4, 2), 9)},
    ],
)
def test_damaged_notes_are_refused(damage, tmp_path):
    with np.load(FORMAT4 / "log.npz") as stored:
        np.savez(tmp_path / "damaged.npz", **{**stored, **damage})
    with pytest.raises(ValueError, match="not as save_problem writes them"):
        rc.load_problem(tmp_path / "damaged.npz")


def test_files_of_version_4_open_whole():
    chance, rates, log, ring = (
        rc.load_problem(FORMAT4 / f"{name}.npz") for name in ("chance", "rates", "log", "ring")
    )
    assert (chance.state_names[0].state.room, chance.state_names[0].used) == ("hall", 0)
    solution = rc.solve(chance, rc.QuadraticCost(1.0))
    broken = rc.distribution(chance, solution, "wear").attrs["broken"]
    assert_allclose(solution.constraint_values, [broken])
    assert f"spend (total over 3 steps): {-solution.reward_value:.5g}" in str(
        rc.report(chance, solution)
    )
    assert rates.notes.accruing == {"wear"}
    assert log.notes.logged.sum() == 300
    assert set(ring.action_names_in(ring.state_names.index(7))) == {6, 8}


@pytest.mark.parametrize(
    "settings", [{"threshold.spend": 2200.0}, {"discount": 0.5}, {"scale.spend": 10.0}]
)
@pytest.mark.parametrize("as_table", [False, True])
def test_a_run_of_a_sweep_is_reported_with_its_own_numbers(settings, as_table, tmp_path):
    def maintenance(threshold=500.0, discount=0.95, scale=1.0):
        limits = {"spend": rc.at_most("spend", threshold, scale=scale)}
        return rc.load_problem(EXAMPLES / "maintenance.csv", discount=discount, constraints=limits)

    over = {name: [value] for name, value in settings.items()} | {"alpha": [0.01]}
    cost = rc.QuadraticCost(1.0)
    results = rc.sweep(
        maintenance(), cost, over={"row": over} if as_table else over, dtype="float64"
    )
    rc.save_results(results, tmp_path / "run.nc")
    place = dict.fromkeys(results.status.dims, 0)
    run = rc.load_results(tmp_path / "run.nc").isel(place)
    truth = maintenance(**{name.partition(".")[0]: value for name, value in settings.items()})
    wanted = rc.report(truth, rc.solve(truth, rc.QuadraticCost(0.01)), rc.QuadraticCost(0.01))
    told = rc.report(maintenance(), run, cost)
    assert str(told).split("Gap")[0] == str(wanted).split("Gap")[0]
    pd.testing.assert_frame_equal(told.limits, wanted.limits)
    with pytest.raises(ValueError, match="lost its value"):
        rc.report(maintenance(), results.isel(place, drop=True))


def test_limits_that_conflict_are_said_to():
    problem = rc.problems.three_locations()
    assert "These constraints conflict, so no policy meets them: S1, S2" in str(
        rc.report(problem, rc.solve(problem))
    )


def gamble(reward=2.0, **words):
    """From state 0, a safe way earns 1, and one that falls 12% of the time earns more."""
    moves = np.eye(3)[:, None].repeat(2, axis=1)
    moves[0] = [[0, 1, 0], [0, 0.88, 0.12]]
    fall = rc.at_most([[0, 0.12], [0, 0], [0, 0]], 0.05, hard=True)
    return rc.CMDP.from_arrays(
        moves, [[1, reward], [0, 0], [0, 0]], constraints={"fall": fall}, **words
    )


def test_an_episode_starts_in_states_that_have_not_ended(tmp_path):
    discounted = gamble(discount=0.9)
    assert_allclose(discounted.initial, 1 / 3)
    rows = [(0, 0, 1, 1, 1, 0), (0, 1, 1, 0.88, 2, 0), (0, 1, 2, 0.12, 2, 1)]
    rows += [(1, 0, 1, 1, 0, 0), (2, 0, 2, 1, 0, 0)]
    table = pd.DataFrame(rows, columns="state action next_state probability reward fall".split())
    for problem in (
        gamble(discount=1),
        gamble(horizon=2),
        discounted.replace(discount=1),
        reloaded(discounted, tmp_path, discount=1),
        rc.load_problem(table, discount=1, constraints=["fall<=0.05"]),
    ):
        solution = rc.solve(problem)
        assert_allclose(solution.reward_value, 1 + 0.05 / 0.12)
        assert "Initial state: 0." in str(rc.report(problem, solution))
    assert_allclose(gamble(discount=0.9, initial=[0.5, 0.5, 0]).replace(discount=1).initial[1], 0.5)


@pytest.mark.parametrize("words", [{"discount": 1}, {"horizon": 2}])
def test_a_traced_model_has_the_same_start(words):
    problem = gamble(**words)
    assert_array_equal(jax.jit(lambda reward: gamble(reward, **words).initial)(2.0), [1, 0, 0])
    moved = jax.jit(lambda chances: problem.replace(transitions=chances).initial)
    assert_array_equal(moved(problem.transition_matrix().data), [1, 0, 0])


def test_a_total_that_a_loop_can_drive_and_undo_is_refused():
    def trade(state, action):
        yield 1, "done" if action == 0 else state, {"reward": 0, "debt": action}

    words = {"discount": 1, "terminal": "done", "constraints": ["debt<=1"]}
    with pytest.raises(ValueError, match="both signs"):
        rc.chance_limit(rc.CMDP.from_function(trade, 0, [-1, 0, 1], **words), "debt")


def test_a_total_that_goes_far_and_returns_keeps_its_limit():
    def there_and_back(step, action):
        yield 1, step + 1, {"reward": 0, "debt": 1 if step < 50 else -1}

    words = {"discount": 1, "terminal": 100, "constraints": ["debt<=1"]}
    problem = rc.chance_limit(rc.CMDP.from_function(there_and_back, 0, [0], **words), "debt")
    assert_allclose(rc.solve(problem).constraint_values, 0, atol=1e-12)


def test_a_terminal_state_that_is_never_reached_is_refused():
    with pytest.raises(ValueError, match="'hoem' is never reached"):
        rc.CMDP.from_function(wearing, "home", [0], discount=0.9, terminal="hoem")


def test_a_report_gives_the_chance_of_waiting_for_ever():
    words = {"discount": 1, "start": "shore", "terminal": ["home", "lake"]}
    problem = rc.load_problem(EXAMPLES / "crossing.csv", constraints=["fall<=0.05"], **words)
    assert "With probability 0.75 the policy stays for ever" in str(
        rc.report(problem, rc.solve(problem))
    )


def test_an_escape_character_is_inert_in_html():
    text = "\x1b[2J<b>"
    record = collections.namedtuple("Record", "part")
    problem = rc.CMDP.from_function(
        lambda state, action: [(1, state, {"reward": 1, text: 1})],
        [text, record(text)],
        [text],
        discount=0.5,
        constraints={text: rc.at_most(text, 5)},
    )
    page = rc.report(problem, rc.solve(problem))._repr_html_()
    assert "\x1b" not in page
    assert "<b>" not in page
    assert page.count(r"\x1b[2J&lt;b&gt;") >= 4


def ring(states, **words):
    def outcomes(state, target):
        yield 1, target, {"reward": target == 3, "toll": target % 2}

    def neighbours(state):
        return [(state + 1) % states, (state - 1) % states]

    return rc.CMDP.from_function(outcomes, 0, neighbours, constraints=["toll<=9"], **words)


def test_actions_with_many_names_are_held_in_slots(tmp_path):
    small, large = ring(20, horizon=4), ring(600, horizon=4)
    assert (small.num_actions, large.num_actions) == (20, 2)
    for problem in (large, reloaded(large, tmp_path), rc.chance_limit(large, "toll")):
        told = rc.report(problem, rc.solve(problem))
        assert told.solution.reward_value == 1
        assert list(told.policy["action"][:3]) == [1, 2, 3]
    rc.save_results(rc.sweep(large), tmp_path / "run.nc")
    assert set(rc.load_results(tmp_path / "run.nc").action_name.sel(state=7).values) == {"6", "8"}


def test_slots_keep_their_names_in_logs_tables_and_the_command_line(tmp_path):
    problem = ring(600, discount=0.9)
    policy, key = rc.first_policy(problem), jax.random.key(0)
    played = rc.sample_trajectories(problem, policy, key, 2, 9).to_frame()
    assert_array_equal(played["action"], played["next_state"])
    rows = [(s, (s + d) % 600, (s + d) % 600, d) for s in range(600) for d in (1, -1)]
    log = pd.DataFrame(rows, columns=["state", "action", "next_state", "reward"])
    assert rc.CMDP.from_log(log, discount=0.9, start=0).notes.logged.shape == (600, 2)
    log.assign(probability=1).to_csv(model := tmp_path / "ring.csv", index=False)
    assert rc.load_problem(model, discount=0.9).num_actions == 2
    words = ["solve", str(model), "--discount", "0.9", "--json", "--out", str(tmp_path / "out.csv")]
    assert '"action_names": [["1", "599"]' in CliRunner().invoke(app, words).output
    taken = pd.read_csv(tmp_path / "out.csv")
    assert_array_equal(taken["action"], (taken["state"] + 1) % 600)


def test_a_sweep_may_not_discount_a_chance_limit():
    with pytest.raises(ValueError, match="Make the change first"):
        rc.sweep(with_a_chance_limit(0, CRITERIA["horizon"]), over={"discount": [0.5, 1]})
