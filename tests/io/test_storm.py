"""PRISM, JANI and DRN files, against Storm's own answers."""

import sys

import numpy as np
import pytest
import stormpy
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import rescrl_jax as rc
from rescrl_jax.cli.main import app

# "top" can be left again, and the walk may be lost for good.
MODEL = """\
mdp
const int N;
module walk
  x : [0..N] init 0;
  lost : bool init false;
  [up] !lost & x<N -> 0.6:(x'=x+1) + 0.4:(x'=max(x-1, 0));
  [up] !lost & x<N -> 0.9:(x'=x+1) + 0.1:(lost'=true);
  [down] !lost & x>0 -> (x'=x-1);
  [] !lost & x=N -> 0.5:true + 0.5:(lost'=true);
endmodule
label "top" = x=N;
rewards "time" !lost : 1; endrewards
rewards "effort" [up] true : 2; x=1 & !lost : 0.5; endrewards
"""
QUERIES = """\
Pmax=? [F lost & x=1]
Pmin=? [F "top" | lost]
Pmax=? [x!=1 | !lost U "top" & lost]
Pmax=? [F<=4 "top"]
Pmax=? [!lost U<4 "top"]
Pmax=? [!"top" U<=2 x=2]
Pmax=? [F[0,4] "top"]
Pmin=? [F<=2 x=0]
Tmin=? [F "top" | lost]
R{"effort"}max=? [C<floor(N/2)+2]
Pmax=? [F x=0]
Pmin=? [G !"top"]
Pmax=? [G x>0]
R{"effort"}min=? [F "top" | lost]
R{"time"}min=? [F "top" & !lost]
R{"time"}min=? [C]
R{"effort"}max=? [C<=N+2]
R{"effort"}max=? [S]
LRAmax=? ["top" & !lost]
multi(Pmax=? [F "top" & lost], R{"time"}<=5 [C])
multi(Pmin=? [F lost], P>=0.9 [F "top"], R{"effort"}<=14 [F "top" | lost])
multi(Pmax=? [F<=5 "top"], P<=1/10 [F<=3 lost])
multi(Pmax=? [F "top"], P>=0.8 [G x<2])
multi(R{"effort"}min=? [LRA], R{"time"}>=0.5 [LRA])""".splitlines()


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "walk.prism").write_text(MODEL)
    return path


def built(path, query):
    program = stormpy.parse_prism_program(path)
    asked = stormpy.parse_property(query.replace("1/10", "0.1"), program)
    program, (asked,) = stormpy.instantiate_constants(program, "N=3", asked)
    return program, stormpy.build_model(program, [asked]), asked


def storms(path, query):
    _, model, asked = built(path, query)
    return stormpy.model_checking(model, asked, only_initial_states=True)[0].value


def ours(path, query, constants="N=3"):
    solution = rc.solve(rc.load_problem(path, query=query, constants=constants))
    assert solution.status in (rc.Status.CONVERGED, rc.Status.NEEDS_MIXTURE)
    return abs(solution.reward_value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("query", QUERIES)
def test_it_equals_storm(path, query):
    assert_allclose(
        ours(path, query), storms(path, query), rtol=1e-5, atol=2e-4 if "multi" in query else 1e-9
    )


def test_a_bounded_always_is_the_other_side_of_a_bounded_eventually(path):
    assert_allclose(ours(path, "Pmin=? [G<=4 x<N]"), 1 - storms(path, "Pmax=? [F<=4 x=N]"))


def test_a_bounded_always_beside_an_until_from_false(path):
    query = 'multi(Pmin=? [G<=4 x<N], P<=0 [false U<=4 x<0 | "top"])'
    assert_allclose(ours(path, query), ours(path, "Pmin=? [G<=4 x<N]"))


def test_a_limit_may_be_repeated(path):
    once = 'multi(Pmax=? [F "top"], R{"time"}<=5 [C]'
    assert_allclose(ours(path, once + 2 * ', R{"time"}<=5 [C]' + ")"), ours(path, once + ")"))


def test_a_reward_until_a_target_must_reach_it_inside_multi_too(tmp_path):
    (path := tmp_path / "quit.prism").write_text("""mdp module m x : [0..2];
        [finish] x=0 -> (x'=1); [quit] x=0 -> (x'=2); endmodule
        rewards "cost" [finish] true : 5; [quit] true : 1; endrewards""")
    assert_allclose(ours(path, 'multi(R{"cost"}min=? [F x=1], P>=0.5 [F x=1])', None), 5)
    assert_allclose(ours(path, 'multi(R{"cost"}min=? [C], P>=0.5 [F x=1])', None), 3)


COIN = """\
// not a dtmc
const double p; const bool fair; const int SIDES = 2; {}
formula heads = x=1;
module coin x : [0..1]; [toss] x=0 -> (fair ? 1/SIDES : p):(x'=1) + (fair ? 1/SIDES : 1-p):true;
  [wait] x=0 -> true; endmodule
rewards x=0 : 1; endrewards
"""


@pytest.mark.parametrize("model_type", ["mdp", "nondeterministic", ""])
def test_constants_and_the_model_type_are_read_as_prism_reads_them(path, model_type):
    path.write_text(COIN.format(model_type))
    within = "Pmax=? [F<=deadline heads]"
    assert_allclose(ours(path, within, {"p": 1, "fair": False, "deadline": np.int64(2)}), 1)
    assert_allclose(ours(path, within, "p=1/4, fair=false, deadline=2"), 1 - 0.75**2)
    assert_allclose(ours(path, "Rmin=? [C<=SIDES]", {"p": 1e-5, "fair": np.True_}), 1.5)
    limited = "multi(Rmin=? [C<=2], P<=risk [F<=1 heads])"
    assert_allclose(ours(path, limited, {"p": 1, "fair": False, "risk": 0.25}), 1.75)


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ("p=1,fair=true,faire=true", "unknown constant 'faire'"),
        ("p=1,fair=true,x=1", "unknown constant 'x'"),
        ("p=1,fair=true,SIDES=3", "already gives the constant SIDES"),
        ("p=1,fair=1", "must be true or false"),
        ("p=true,fair=true", "must be a number"),
        ("p=nan,fair=true", "must be a number"),
        ("p=0,5,fair=true", "give each constant once"),
    ],
)
def test_a_faulty_constant_is_named(path, constants, message):
    path.write_text(COIN.format("mdp"))
    with pytest.raises(ValueError, match=message):
        ours(path, "Pmax=? [F heads]", constants)


def test_a_bare_reward_is_refused_where_prism_and_storm_differ(path):
    path.write_text(MODEL + "rewards true : 7; endrewards")
    with pytest.raises(ValueError, match="name a reward structure"):
        ours(path, "Rmax=? [C<=1]")
    path.write_text(MODEL.replace('rewards "time"', "rewards"))
    assert_allclose(ours(path, "Rmax=? [C<=1]"), 1)


def test_the_other_formats(path):
    program, model, asked = built(path, query := 'Pmax=? [F<=4 "top"]')
    stormpy.io.export_to_drn(model, drn := path.with_suffix(".drn"))
    jani, (stored,) = program.to_jani([asked])
    stormpy.io.export_jani_to_file(jani_path := path.with_suffix(".jani"), jani, [stored])
    (windows := path.with_suffix(".NM")).write_text(MODEL, "utf-8-sig", newline="\r\n")
    found = (
        ours(drn, query, None),
        ours(drn, query.replace("4", "deadline"), "deadline=4"),
        ours(jani_path, stored.get_name(), None),
        ours(windows, query, {"N": 3}),
    )
    assert_allclose(found, storms(path, query))


def test_bounds_may_give_way_and_the_policy_is_by_variable(path):
    query = 'multi(Pmax=? [F "top"], R{"time"}<=1 [C])'
    assert (
        rc.solve(rc.load_problem(path, query=query, constants="N=3")).status == rc.Status.INFEASIBLE
    )
    problem = rc.load_problem(path, query=query, constants="N=3", soft=True)
    told = rc.report(problem, rc.solve(problem, rc.QuadraticCost(0.01)))
    assert told.limits.loc["time", "relaxed_to"] > 1
    assert list(told.policy.loc[0, ["x", "lost", "action"]]) == [0, False, "up"]
    words = ["solve", str(path), "--query", query, "--constants", "N=3", "--soft", "--alpha=1"]
    assert "time was relaxed" in CliRunner().invoke(app, words).stdout


REFUSED = {
    'Pmax=? [X "top"]': r'X "top"\] is not supported',
    'Pmax=? [F[1,3] "top"]': "is not supported",
    'Pmax=? [F{"time"}<=3 "top"]': "is not supported",
    'R{"time"}max=? [I=2]': "is not supported",
    "Pmax=? [F P>0.5 [F lost]]": "nested formula",
    'multi(Pmax=? [F "top"], R{"time"}<=2 [C<=3])': "mix two criteria",
    'multi(Pmax=? [F "top"], Pmin=? [F lost])': "must have one objective",
    'multi(Pmax=? [F "top"], P<0.1 [F lost])': "strict bound",
    'P=? [F "top"]': "must say min or max",
    'R{"time"}max=? [F "top"]': "is infinite, since a policy may never reach",
    'R{"time"}min=? [F lost & x>N]': "no policy reaches a goal state",
    'filter(max, Pmax=? [F<=1 "top"], !"init")': "a filter is not supported",
    'filter(count, Pmax=? [F<=1 "top"], "init")': "a filter is not supported",
    'multilex(Pmax=? [F "top"], P<=0.1 [F lost])': "is not supported",
    'R{"time"}max=? [C{"effort"}<=3]': "is not supported",
    'R{"time"}max=? [Cdiscount=0.9]': "is not supported",
    'R{"time"}max=? [C<=N/2]': "must be a whole number",
    'R{"time"}max=? [C<=x]': "must be a constant",
    'Pmax=? [F<=1/(N-3) "top"]': "must be a finite constant",
    'multi(Pmax=? [F "top"], P<=1/0 [F lost])': "must be a finite constant",
    '"top"': "is not supported",
    "Rmax=? [C<=2]": "name a reward structure",
    'Pmax=? [F G "top"]': "nested formula",
    "Pmax=? [F y=1]": "cannot be parsed",
    None: "give a query",
}


@pytest.mark.parametrize("query", REFUSED)
def test_anything_else_is_refused_by_name(path, query, capfd):
    with pytest.raises(ValueError, match=REFUSED[query]):
        ours(path, query)
    assert capfd.readouterr().out == ""


def test_a_faulty_file_or_install_is_named(path, monkeypatch):
    with pytest.raises(ValueError, match="give the constants N"):
        ours(path, QUERIES[0], None)
    for old, new, message in (
        ("x>0 ->", "true ->", "out of its range"),
        ("init 0;", "", "error at 5"),
        (MODEL, "", "it has no module"),
    ):
        path.write_text(MODEL.replace(old, new))
        with pytest.raises(ValueError, match=message):
            ours(path, QUERIES[0])
    monkeypatch.setitem(sys.modules, "stormpy", None)
    with pytest.raises(ValueError, match=r"needs Storm: pip install 'rescrl-jax\[storm\]'$"):
        ours(path, QUERIES[0])
