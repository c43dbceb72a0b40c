"""Models as CSV files, as people save them."""

import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rescrl_jax as rc

CLEAN = """\
state,action,next_state,probability,reward,cost
NA,wait,NA,0.75,1.5,0
NA,wait,007,0.25,1.5,0
NA,fix,NA,1,1,1200.5
007,fix,NA,1,-2,3
"""
HEADER, *ROWS = CLEAN.splitlines()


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
    with pytest.raises(ValueError, match="line 2, column 'reward': '1.200' could have thousands"):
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


@pytest.mark.parametrize(
    ("row", "said", "shape"),
    [
        ("na,fix,", r"'NA' \(line 2\) and 'na' \(line 4\) are read as two states", (3, 2)),
        ("NA.,fix,", "two states", (3, 2)),
        ("\uff2e\uff21,fix,", "two states", (3, 2)),
        ("NA,Fix,", r"'Fix' \(line 4\) and 'fix' \(line 5\) are read as two actions", (2, 3)),
    ],
)
def test_labels_that_look_alike_stay_apart_with_a_warning(load, row, said, shape):
    with pytest.warns(UserWarning, match=said):
        problem = load(CLEAN.replace("NA,fix,", row))
    assert problem.action_mask.shape == shape


@pytest.mark.filterwarnings("error")
def test_a_stray_space_makes_no_look_alike(load):
    assert load(CLEAN.replace("NA,fix,", "NA ,fix ,")).action_mask.shape == (2, 2)


def test_too_many_limits_are_refused_with_the_limit(load):
    names = [f"c{i}" for i in range(5001)]
    text = f"{HEADER},{','.join(names)}\ns,a,s,1,1,1{',0' * len(names)}\n"
    with pytest.raises(ValueError, match="5,001 constraints, and the limit is 5,000"):
        load(text, constraints=[f"{name}<=1" for name in names])
