"""Models as CSV files, as people save them."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rescrl_jax as rc
from manual import ROOT
from rescrl_jax.io.text import write_table

CLEAN = """\
state,action,next_state,probability,reward,cost
NA,wait,NA,0.75,1.5,0
NA,wait,007,0.25,1.5,0
NA,fix,NA,1,1,1200.5
007,fix,NA,1,-2,3
"""
HEADER, *ROWS = CLEAN.splitlines()
MAINTENANCE = (ROOT / "examples/maintenance.csv").read_text()


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, **options):
        path = tmp_path / "model.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return rc.load_problem(path, **{"discount": 0.9, "constraints": ["cost<=3"]} | options)

    return write_and_load


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "loose header": "\n".join([" State , ACTION,Next State,Probability ,Reward,COST", *ROWS]),
    "CRAAM": "\n".join(["idstatefrom,idaction,idstateto,probability,reward,cost", *ROWS]),
    "blank rows": "\n,,,,,\n\n".join(["", HEADER, *ROWS, ""]),
    "title": 'My "model", version 2\n\n' + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "quotes": "\n".join('"' + line.replace(",", '","') + '"' for line in (HEADER, *ROWS)),
    "spaces": CLEAN.replace(",", " , "),
    "formatted numbers": CLEAN.replace("0.75", "75%").replace("0.25", "1/4").replace("-2", "(2)"),
    "money": CLEAN.replace("1200.5", '"$1,200.50"'),
    "notes": "\n".join([HEADER + ",note", *(row + ',"one,\ntwo"' for row in ROWS)]),
    "split transition": CLEAN.replace(
        "007,fix,NA,1,", "007,fix,NA,0.5,0,3\n007,fix,NA,0.5,"
    ).replace("-2", "-4"),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_problem(load, form):
    problem = load(SAVED[form])
    assert (problem.state_names, problem.action_names) == (("NA", "007"), ("wait", "fix"))
    assert_array_equal(problem.action_mask, [[True, True], [False, True]])
    assert_allclose(problem.transition_matrix().toarray(), [[0.75, 0.25], [1, 0], [0, 0], [1, 0]])
    assert_allclose(problem.reward, [[1.5, 1], [0, -2]])
    assert_allclose(problem.utilities, [[[0, 1200.5], [0, 3]]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("-2", "lots"), "line 5, column 'reward': 'lots' is not a finite number"),
        ("Title\n\n" + CLEAN.replace("-2", "inf"), "line 7, column 'reward': 'inf'"),
        (SAVED["notes"].replace("-2", ""), "line 8, column 'reward': empty"),
        (CLEAN.replace("0.25", "0.2"), r"'NA', action 'wait' sums to 0.95 \(lines 2, 3\)"),
        (CLEAN.replace("0.25", "-0.25"), "line 3, column 'probability': -0.25 is negative"),
        (CLEAN.replace("wait,007", "wait,07"), "line 3.*'07' has no rows.*Did you mean '007'"),
        (CLEAN.replace("NA,fix", "NA,"), "line 4, column 'action': the cell is empty"),
        (CLEAN.replace("1200.5", "1,200"), "line 4 has more cells than the header"),
        (CLEAN.replace("probability", "p"), "line 1: the header has no column 'probability'"),
        (CLEAN.replace("cost", "costs"), "unknown column 'cost'. Did you mean 'costs'"),
        (CLEAN.replace("cost", "Reward"), "the column 'reward' more than once"),
        (CLEAN.replace("reward", "profit"), "with --minimize or --maximize"),
        (HEADER, "no rows below the header"),
        ("", "no header"),
        (CLEAN.replace("wait", "warté").encode("cp1252"), "line 2 is not UTF-8"),
    ],
    ids=range(15),
)
def test_an_error_names_the_file_and_the_place(load, text, message):
    with pytest.raises(ValueError, match=f"model.csv: .*{message}"):
        load(text)


def test_an_ambiguous_number_needs_its_decimal_mark(load):
    text = HEADER.replace(",", ";") + "\na;x;a;1;1.200;0"
    with pytest.raises(ValueError, match="line 2, column 'reward': '1.200' may have a thousands"):
        load(text)
    assert [load(text, decimal=mark).reward.item() for mark in ".,"] == [1.2, 1200]


def test_a_terminal_state_must_be_declared_and_earns_nothing(load):
    text = "\n".join([HEADER, *ROWS[:3]])
    problem = load(text, terminal="007")
    assert_allclose(problem.initial, [1, 0])
    assert_allclose(problem.transition_matrix().toarray()[2], [0, 1])
    assert not problem.reward[1].any()
    with pytest.raises(ValueError, match="line 5.*declared terminal.*rows that lead to it"):
        load(CLEAN, terminal="007")


def test_minimize_start_and_two_limits_on_one_column(load):
    problem = load(CLEAN, minimize="Cost", start="007", constraints=["reward>=1", "reward ≤ 2"])
    assert_allclose(problem.reward, [[0, -1200.5], [0, -3]])
    assert_allclose(problem.initial, [0, 1])
    assert problem.constraint_names == ("reward.min", "reward.max")
    with pytest.raises(ValueError, match="unknown start state '7'"):
        load(CLEAN, start=7)


@pytest.mark.parametrize(
    ("limit", "message"),
    [("cost<3", "must look like"), ("cost<=1,5", "one number or a list"), ("cost<=x", "finite")],
)
def test_unclear_limits_are_refused(load, limit, message):
    with pytest.raises(ValueError, match=message):
        load(CLEAN, constraints=[limit])


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2 * 10**9)
    with pytest.raises(ValueError, match="2.00 GB, and the limit for a .csv is 1 GB"):
        rc.load_problem(tmp_path / "huge.csv", discount=0.9)


def with_outcomes(header, chance):
    rows = [f"a,x,a,{chance},{reward},0,{outcome}" for outcome, reward in enumerate((1, 3))]
    return "\n".join([f"{HEADER},{header}", *rows])


@pytest.mark.parametrize("header", ["idoutcome", "Scenario"])
def test_a_column_that_holds_several_models_is_named(load, header):
    with pytest.raises(ValueError, match=f"line 3, column '{header}': .* several models"):
        load(with_outcomes(header, 1))
    assert load(with_outcomes(header, 0.5)).reward.item() == 2
    with pytest.raises(ValueError, match="sums to 0.9 "):
        load(with_outcomes(header, 0.45))


def test_a_probability_that_rounding_made_negative_is_zero(load):
    problem = load(CLEAN + "007,fix,007,-2.22E-16,0,0")
    assert_array_equal(problem.transition_matrix().toarray()[3], [1, 0])


def test_an_infinite_reward_says_how_to_rule_an_action_out(load):
    with pytest.raises(ValueError, match="line 5, column 'reward': '-Inf'.*leave out its rows"):
        load(CLEAN.replace("-2", "-Inf"))


SLIPS = {
    "case": str.capitalize,
    "full stop": "{}.".format,
    "full width": lambda word: "".join(chr(ord(letter) + 0xFEE0) for letter in word),
    "tag": "<b>{}</b>&nbsp;".format,
    "emphasis": "**{}**".format,
    "terminal code": "\x1b[31m{}\x1b[0m".format,
    "zero width": "{}\u200b".format,
}


@pytest.mark.parametrize("slip", SLIPS)
@pytest.mark.parametrize(
    ("line", "column", "other"),
    [(14, 0, 12), (13, 0, 12), (13, 1, 2), (8, 2, 12)],
    ids=["a whole action", "part of one", "an action", "a next state"],
)
def test_a_slip_in_one_cell_is_refused_with_both_lines(load, slip, line, column, other):
    rows = [row.split(",") for row in MAINTENANCE.splitlines()]
    rows[line - 1][column] = SLIPS[slip](rows[line - 1][column])
    with pytest.raises(ValueError, match=r"line \d+, column.*\(line \d+\)") as caught:
        load("\n".join(map(",".join, rows)), constraints=[])
    assert {line, other} == set(map(int, re.findall(r"line (\d+)", str(caught.value))))


def test_a_slip_in_an_action_of_one_row_is_refused(load):
    with pytest.raises(ValueError, match=r"line 4.*'Fix' looks like a typo for 'fix' \(line 5\)"):
        load(CLEAN.replace("NA,fix,", "NA,Fix,"))


@pytest.mark.parametrize("action", ["self", "keep"])
def test_genotypes_are_whole_states(load, action):
    rows = [f"Aa,self,{child},{chance},0,0" for child, chance in [("AA", 0.25), ("Aa", 0.5)]]
    rows += ["Aa,self,aa,0.25,0,0", f"AA,{action},AA,1,1,0", f"aa,{action},aa,1,0,0"]
    problem = load("\n".join([HEADER, *rows]), start="Aa")
    assert problem.state_names == ("Aa", "AA", "aa")
    assert_allclose(rc.solve(problem).reward_value, 0.9 * 0.25 * 10 / (1 - 0.9 * 0.5))


def test_actions_that_one_state_offers_side_by_side_are_two(load):
    assert load(f"{HEADER}\ns,a,s,1,1,0\ns,A,s,1,2,0").action_names == ("a", "A")


def test_flags_are_ones_and_zeros(load):
    problem = load(f"{HEADER}\ns,a,s,1,0,True\ns,b,s,1,0,False\ns,c,s,1,0,TRUE")
    assert_array_equal(problem.utilities, [[[1, 0, 1]]])


DAYS = pd.date_range("2024-01-01", periods=3, unit="ns")


@pytest.mark.parametrize(
    "labels",
    [DAYS, DAYS.as_unit("s"), DAYS.tz_localize("UTC"), DAYS - DAYS[0], pd.Categorical(DAYS)],
    ids=["dates", "in seconds", "with a zone", "durations", "categories"],
)
def test_dates_and_durations_are_labels(labels):
    columns = {"state": labels[:2], "action": labels[:2], "next_state": labels[1:]}
    frame = pd.DataFrame(columns | {"probability": 1, "reward": [1, 10]})
    last = np.asarray(labels)[2]
    problem = rc.load_problem(frame, discount=1, start=labels[0], terminal=last)
    assert list(problem.state_names) == list(labels)
    solution = rc.solve(problem)
    assert_allclose(solution.reward_value, 11)
    assert list(rc.report(problem, solution).policy.state) == list(labels[:2])


def test_steps_are_time_even_where_no_pair_repeats(load):
    text = f"{HEADER},step\ns,sow,s,1,1,0,0\ns,reap,s,1,10,0,1"
    assert_allclose(rc.solve(load(text, discount=1, horizon=2)).reward_value, 11)
    with pytest.raises(ValueError, match="'step' cannot be a signal.*rename it"):
        load(text, horizon=2, constraints=["step<=1"])
    with pytest.raises(ValueError, match="'2024' is not a step"):
        load(f"{HEADER},step\ns,sow,s,1,1,0,2024\ns,reap,s,1,10,0,2025", horizon=2)


def test_a_written_label_cannot_steer_a_terminal(tmp_path):
    labels = ["\x1b[2Jworn", "a\rb\x9b", "=1\x07", "two\nlines\u00a0می\u200cرود"]
    write_table(pd.DataFrame({"state\x1b": labels}), tmp_path / "out.csv")
    wanted = [r"\x1b[2Jworn", r"a\rb\x9b", r"'=1\x07", labels[3]]
    assert pd.read_csv(tmp_path / "out.csv").to_dict("list") == {r"state\x1b": wanted}


@pytest.mark.filterwarnings("error")
def test_a_stray_space_makes_no_look_alike(load):
    assert load(CLEAN.replace("NA,fix,", "NA ,fix ,")).action_mask.shape == (2, 2)


def test_too_many_limits_are_refused_with_the_limit(load):
    names = [f"c{i}" for i in range(5001)]
    text = f"{HEADER},{','.join(names)}\ns,a,s,1,1,1{',0' * len(names)}\n"
    with pytest.raises(ValueError, match="5,001 constraints, and the limit is 5,000"):
        load(text, constraints=[f"{name}<=1" for name in names])
