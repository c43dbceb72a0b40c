"""Random queries on small random PRISM models, against Storm's own answers."""

import numpy as np
import pytest
import stormpy
from numpy.testing import assert_allclose

import rescrl_jax as rc

STATES = 5


def random_states(rng):
    """A state formula, in one of the forms that Storm prints differently."""
    state = rng.integers(STATES)
    forms = ['"a"', '!"a"', '"a" & !"b"', '!("a" | "b")', f"x={state}", f'x!={state} & "b"', "x>1"]
    return rng.choice(forms)


def random_model(rng):
    """Any state may end the run in x=STATES, which earns nothing and has no command."""
    commands = ["[go] x=0 -> (x'=1);"]
    for state in range(STATES):
        for action in rng.choice(["[go]", "[try]", "[]"], rng.integers(1, 4)):
            tenths, (first, second) = rng.integers(1, 10), rng.integers(STATES + 1, size=2)
            updates = f"{tenths}/10:(x'={first}) + {10 - tenths}/10:(x'={second})"
            commands.append(f"{action} x={state} -> {updates};")
    a, b, c, d = rng.choice(STATES, 4)
    return f"""mdp
        module random x : [0..{STATES}] init 0; {" ".join(commands)} endmodule
        label "a" = x={a} | x={b} | x={STATES};
        label "b" = x={c} | x={d};
        rewards "r" x<{STATES} : 1+x; x={a} : 0.5; endrewards
        rewards "s" x={c} : 2; [go] true : 3; [] x={b} : 1; endrewards
    """


def random_operator(rng, kind, is_open_at_start=False):
    """With {} where min=?, max=? or a bound goes."""
    left, right = f"({random_states(rng)})", f"({random_states(rng)})"
    kept = right
    if is_open_at_start:  # Storm's multi refuses a formula that the initial state decides
        left, right, kept = f"(x=0 | {left})", f"(x>0 & {right})", f"(x=0 | {right})"
    bound = f"{rng.choice(['<', '<='])}{rng.integers(1, 6)}"
    reward = 'R{{"' + rng.choice(["r", "s"]) + '"}}{}'
    return {
        "reach": f"P{{}} [F {right}]",
        "always": f"P{{}} [G {kept}]",
        "until": f"P{{}} [{left} U {right}]",
        "bounded reach": f"P{{}} [F{bound} {right}]",
        "bounded until": f"P{{}} [{left} U{bound} {right}]",
        "reward to target": f"{reward} [F {right} | x={STATES}]",
        "time to target": f"T{{}} [F {right} | x={STATES}]",
        "total": f"{reward} [C]",
        "cumulative": f"{reward} [C{bound}]",
        "mean": f"{reward} [LRA]",
        "share": f"LRA{{}} [{right}]",
    }[kind]


def storms(path, query):
    program = stormpy.parse_prism_program(path)
    asked = stormpy.parse_property(query, program)
    model = stormpy.build_model(program, [asked])
    # Storm's default, the sound method, does not end on some long-run queries.
    plain = stormpy.Environment() if "LRA" in query else None
    result = stormpy.model_checking(model, asked, only_initial_states=True, environment=plain)
    return result.get_value(0)


def ours(path, query):
    solution = rc.solve(rc.load_problem(path, query=query))
    assert solution.status in (rc.Status.CONVERGED, rc.Status.NEEDS_MIXTURE), query
    return abs(solution.reward_value)


def cases(tmp_path, seed, count):
    rng, path = np.random.default_rng(seed), tmp_path / "random.prism"
    for _ in range(count):
        path.write_text(random_model(rng))
        yield rng, path


SINGLE = ["reach", "always", "until", "bounded reach", "bounded until", "reward to target"]
SINGLE += ["time to target", "total", "cumulative", "mean", "share"]


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(SINGLE)))
def test_one_objective(tmp_path, seed, kind):
    for rng, path in cases(tmp_path, seed, count=3):
        operator = random_operator(rng, kind)
        for query in operator.format("min=?"), operator.format("max=?"):
            if np.isinf(expected := storms(path, query)):
                with pytest.raises(ValueError, match="infinite|with probability 1|for ever"):
                    ours(path, query)
            else:
                assert_allclose(ours(path, query), expected, rtol=1e-4, atol=1e-6, err_msg=query)
        function = rng.choice(["min", "max", "sum", "avg", "count", "forall", "values"])
        with pytest.raises(ValueError, match="a filter is not supported"):
            ours(path, f"filter({function}, {query}, {random_states(rng)})")


MULTI = [("reach", "until"), ("always", "reach"), ("bounded until", "cumulative"), ("mean", "mean")]


@pytest.mark.parametrize(("seed", "kinds"), list(enumerate(MULTI)))
def test_a_limit_halfway_between_its_extremes(tmp_path, seed, kinds):
    compared = 0
    for rng, path in cases(tmp_path, seed, count=8):
        goal, limit = (random_operator(rng, kind, is_open_at_start=True) for kind in kinds)
        least, most = (storms(path, limit.format(end)) for end in ("min=?", "max=?"))
        if most - least < 0.01:
            continue
        bound = f"{rng.choice(['<=', '>='])}{(least + most) / 2:.6f}"
        query = f"multi({goal.format(rng.choice(['min=?', 'max=?']))}, {limit.format(bound)})"
        expected = storms(path, query)
        assert_allclose(ours(path, query), expected, rtol=1e-3, atol=1e-3, err_msg=query)
        compared += 1
    assert compared >= 2
