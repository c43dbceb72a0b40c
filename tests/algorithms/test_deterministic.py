"""One action for each state."""

import json
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import rescrl_jax as rc
from enumerated import audit_deterministic
from rescrl_jax.cli.main import app

METHOD = rc.Deterministic()


def test_small_models_equal_enumeration_under_every_criterion_and_cost():
    counts, wrong = audit_deterministic([*range(18), 178, 19])
    assert wrong == []
    assert counts["CONVERGED"] > 10


def coin(lowest, highest):
    """One state, in which the second action earns 1."""
    limits = {"a": rc.at_least([[0, 1]], lowest), "b": rc.at_most([[0, 1]], highest)}
    return rc.CMDP.from_arrays([[[1], [1]]], [[0, 1]], constraints=limits, long_run=True)


def test_limits_that_only_dice_can_meet_are_proved_impossible():
    found = rc.solve(coin(0.3, 0.6), None, METHOD)
    assert (found.status, found.objective) == (rc.Status.INFEASIBLE, -np.inf)
    assert "Only a stochastic policy" in str(rc.report(coin(0.3, 0.6), found))
    unproved = rc.solve(coin(0.3, 0.6), None, rc.Deterministic(effort=0))
    assert unproved.status == rc.Status.NOT_CONVERGED


def test_a_large_model_is_feasible_with_an_honest_gap_and_the_same_each_time():
    problem, method = rc.problems.queue(60, hard=True), rc.Deterministic(effort=0.2)
    found, again = (rc.solve(problem, None, method) for _ in range(2))
    assert found.status == rc.Status.FEASIBLE
    assert (found.policy == again.policy).all()
    values = rc.evaluate_policy(problem, found.policy)
    assert (values.slack >= 0).all()
    assert_allclose(values.reward_value, found.objective)
    assert_allclose(found.objective + found.gap, rc.solve(problem).objective)
    assert "Determinism costs at most" in str(rc.report(problem, found))


def test_it_can_be_stopped():
    def stop(gap):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rc.solve(rc.problems.queue(60, hard=True), None, METHOD, progress=stop)


def test_it_is_swept_beside_exact(tmp_path):
    options = {"over": {"alpha": [0.1, 10]}, "checkpoint": tmp_path}
    results = rc.sweep(coin(0, 0.6), rc.QuadraticCost(1), [rc.Exact(), METHOD], **options)
    assert_allclose(results.objective, [[0.984, 0.625], [0.984, 0]], atol=1e-12)
    assert (results.status == "CONVERGED").all()


def test_the_command_says_what_it_costs(tmp_path):
    rows = "state,action,next_state,probability,reward,harm\ns,safe,s,1,1,0\ns,bold,s,1,3,1\n"
    (path := tmp_path / "m.csv").write_text(rows)
    words = ["solve", str(path), "--long-run", "--hard", "harm<=0.5", "--deterministic"]
    with warnings.catch_warnings(action="error"):
        assert "Determinism costs 1 (50.00%)" in CliRunner().invoke(app, words).stdout
    assert json.loads(CliRunner().invoke(app, [*words, "--json"]).stdout)["policy"] == [[1, 0]]
