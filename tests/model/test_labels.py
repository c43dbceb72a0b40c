"""The order of a problem's states, actions and constraints changes no labelled answer."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import pytest
import xarray
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import rescrl_jax as rc
from oracles import dense_values, random_transitions
from rescrl_jax.model.labels import Values

COST = rc.QuadraticCost(0.3)
STILL = rc.ResPGPD(0.0, 1)  # which gives back its start


class Place(NamedTuple):
    room: str
    floor: int


@dataclasses.dataclass(frozen=True)
class Stock:
    level: int


LABELS = {
    "numbers": [0, 1, 2, 3],
    "texts": ["good", "worn", "poor", "failed"],
    "named tuples": [Place("hall", 0), Place("hall", 1), Place("lab", 0), Place("lab", 1)],
    "dataclasses": list(map(Stock, range(4))),
}
ACTIONS, CONSTRAINTS = ["run", "patch", "replace"], ["spend", "downtime", "output"]
PLAIN = [0, 1, 2, 3], [0, 1, 2], [0, 1, 2]


def ordered(order=PLAIN, kind="texts", seed=0, **criterion):
    """One problem, with its states, actions and constraints listed in this order."""
    random = np.random.default_rng(seed)
    moves = random_transitions(random, 4, 3)
    reward, signals = random.uniform(size=(4, 3)), random.integers(0, 4, (3, 4, 3))
    states, actions, constraints = map(list, order)
    pairs = np.ix_(states, actions)
    limits = [
        rc.at_most(signals[0][pairs], 1.0),
        rc.at_most(signals[1][pairs], 0.4, per_step=True),
        rc.at_least(signals[2][pairs], 20.0),
    ]
    return rc.CMDP.from_arrays(
        moves[np.ix_(states, actions, states)],
        reward[pairs],
        constraints={CONSTRAINTS[i]: limits[i] for i in constraints},
        initial=np.array([0.1, 0.2, 0.3, 0.4])[states],
        state_names=Values(LABELS[kind][i] for i in states),
        action_names=[ACTIONS[i] for i in actions],
        **criterion or {"discount": 0.8},
    )


def saved_and_loaded(results, folder):
    rc.save_results(results, folder / "results.nc")
    return rc.load_results(folder / "results.nc")


def labelled_answers(problem, run):
    """What each public function that takes a run makes of it, by label."""
    told = rc.report(problem, run, COST)
    assert "not solved" not in str(told)
    policy = run if isinstance(run, rc.Solution) else run.policy
    values = rc.evaluate_policy(problem, policy)
    states = pd.Index(list(map(str, problem.state_names)))
    steps = problem.horizon or 1

    def by_pair(table):
        table = np.reshape(table, (steps, 4, 3))[0]
        return pd.DataFrame(table, states, problem.action_names).stack()

    def by_constraint(row):
        return pd.Series(np.asarray(row), problem.constraint_names)

    resumed = rc.solve(problem, COST, STILL, start=run)
    table = rc.actor(run, problem=problem).args[-1]
    answers = {
        "limits": told.limits[["asked", "relaxed_to", "achieved", "gain"]].stack(),
        "policy": told.policy.astype({"state": str}).groupby(["state", "action"])["share"].sum(),
        "values": by_constraint(values.constraint_values),
        "visits": by_pair(rc.occupancy_measure(problem, policy)),
        "actor": by_pair(table),
        "start": by_pair(resumed.policy),
        "multiplier": by_constraint(resumed.multiplier),
        "range": by_constraint(rc.attainable_range(problem).lowest),
    }
    if problem.horizon:
        answers["distribution"] = rc.distribution(problem, run, "spend")
    if not isinstance(run, rc.Solution):
        swept = rc.sweep(problem, COST, STILL, start=run)
        answers["swept"] = by_pair(swept.policy.values)
        answers["swept multiplier"] = swept.multiplier.to_series()
        answers["primal"] = pd.Series(float(rc.primal_value(problem, run.relaxation - 0.1).value))
        answers["again"] = by_constraint(
            problem.replace(thresholds=run.relaxed_thresholds).thresholds
        )
    return answers


ORDERS = st.tuples(*map(st.permutations, PLAIN))


@pytest.mark.parametrize("criterion", [{}, {"horizon": 3}], ids=["discounted", "horizon"])
@settings(max_examples=4, phases=[Phase.generate])
@given(order=ORDERS, kind=st.sampled_from(list(LABELS)), seed=st.integers(0, 99))
def test_no_labelled_answer_depends_on_the_order(tmp_path_factory, criterion, order, kind, seed):
    # Only one other order of the constraints, as each has programs of its own.
    order = *order[:2], [2, 0, 1]
    plain, permuted = (ordered(each, kind, seed, **criterion) for each in (PLAIN, order))
    swept = rc.sweep(plain, COST)
    wanted = labelled_answers(plain, swept)
    stored = saved_and_loaded(swept, tmp_path_factory.mktemp("results"))
    for run in (rc.solve(plain, COST), swept, stored, rc.sweep(permuted, COST)):
        for name, found in labelled_answers(permuted, run).items():
            found, expected = found.align(wanted[name], fill_value=0)
            assert_allclose(
                found.astype(float), expected.astype(float), rtol=1e-6, atol=1e-7, err_msg=name
            )


REVERSED = [3, 1, 0, 2], [2, 0, 1], [1, 2, 0]


@pytest.mark.parametrize("kind", LABELS)
def test_stored_labels_select_as_the_problems_do(kind, tmp_path):
    results = rc.sweep(ordered(REVERSED, kind), COST)
    loaded = saved_and_loaded(results, tmp_path)
    xarray.testing.assert_equal(loaded, results)
    for label in LABELS[kind]:
        assert_allclose(loaded.policy.sel(state=label), results.policy.sel(state=label))


@pytest.mark.parametrize("criterion", [{"discount": 0.8}, {"long_run": True}], ids=str)
def test_each_problem_of_a_sweep_keeps_its_labels(criterion, tmp_path):
    problems = [ordered(order, "numbers", **criterion) for order in (PLAIN, REVERSED)]
    results = saved_and_loaded(rc.sweep(problems, COST), tmp_path)
    assert_allclose(*results.policy.transpose("instance", ...), atol=1e-8)
    if "mixture_actions" in results:
        weighted = results.mixture_weights * (
            results.mixture_actions == xarray.DataArray(range(3), dims="action")
        )
        assert ((weighted.sum("draw") > 0) == (results.policy > 0)).all()
    for instance in (0, 1):
        told = rc.report(problems[1], results.sel(instance=instance))
        assert "not solved" not in str(told)


def test_problems_with_other_labels_share_an_axis_with_gaps():
    problems = [ordered(kind="texts"), ordered(REVERSED, "named tuples")]
    first = rc.sweep(problems, COST)
    assert first.sizes["state"] == 8
    assert first.policy.sel(instance=1, state="good").isnull().all()
    again = rc.sweep(problems, COST, STILL, start=first)
    assert_allclose(again.policy, first.policy, atol=1e-12)


def test_a_frame_is_matched_by_its_labels_and_an_array_by_position():
    problem = ordered(REVERSED)
    table = np.random.default_rng(0).dirichlet(np.ones(3), 4)
    wanted = ordered().initial @ dense_values(ordered(), table)[0][:, 0]
    frame = pd.DataFrame(table, LABELS["texts"], ACTIONS)
    assert_allclose(rc.evaluate_policy(problem, frame).reward_value, wanted)
    assert_allclose(rc.evaluate_policy(ordered(), pd.DataFrame(table)).reward_value, wanted)


def test_labels_survive_jit():
    solution = jax.jit(lambda solution: solution)(rc.solve(ordered(), COST))
    found = rc.evaluate_policy(ordered(REVERSED), solution)
    assert_allclose(found.reward_value, solution.reward_value)


def test_a_policy_that_does_not_cover_the_problem_is_refused():
    solution = rc.solve(ordered(), COST)
    with pytest.raises(ValueError, match="no state Place"):
        rc.report(ordered(kind="named tuples"), solution)
    frame = pd.DataFrame(np.eye(3)[[0, 1, 2, 0]], LABELS["texts"], ["run", "patch", "sell"])
    with pytest.raises(ValueError, match="the action 'sell', which the problem lacks"):
        rc.evaluate_policy(ordered(), frame)


def test_a_report_on_another_model_evaluates_the_policy_there():
    nominal = ordered()
    solution = rc.solve(nominal, COST)
    stressed = nominal.replace(utilities={"spend": 2 * nominal.utilities[0]})
    told = rc.report(stressed, solution)
    assert_allclose(told.limits["achieved"]["spend"], 2 * solution.constraint_values[0])
    assert "not solved for this model" in str(told)
    assert "violates the relaxed threshold of spend" in str(told)
    assert "CONVERGED" not in str(told)

    # The policy earns the same here, but an action that it never takes has become the best.
    slack = rc.solve(nominal.replace(thresholds=[99, 99, 0]))
    richer = nominal.replace(
        thresholds=[99, 99, 0], reward=np.where(slack.policy, nominal.reward, 9)
    )
    assert "not solved for this model" in str(rc.report(richer, slack))
    assert "not solved for this model" in str(
        rc.report(nominal.replace(thresholds=[2, 1, 0]), solution)
    )


def test_results_say_which_constraints_are_hard():
    problem, method = rc.problems.three_locations(), rc.ResPGPD(0.02, 100)
    options = {"over": {"step_size": [0.0, 1e-4]}, "record_every": 50, "record_loss": True}
    soft = rc.sweep(problem, rc.QuadraticCost(0.1), method, **options)
    reachable = problem.replace(thresholds=[6, 1])
    hard = rc.sweep(reachable, None, method, start=soft, **options)
    assert (soft.hard.any(), hard.hard.all()) == (False, True)
    found = rc.compare(hard, "step_size", variable="loss")
    assert (
        found.table["median late loss"].item()
        >= found.best.history_violation.isel(step=-1).item()
        > 0
    )
    both = rc.sweep(problem, [rc.NoRelaxation(), COST])
    assert both.hard.values.tolist() == [[True, True], [False, False]]


def test_parameters_by_state_do_not_carry_over_to_another_order():
    features = rc.FeaturePolicy(lambda key, x: 0 * x[:, :3], lambda w, x: x @ w, np.eye(4))
    method = rc.ParametricPD(0.1, 0, policy=features)
    solution = rc.solve(ordered(), COST, method)
    assert rc.solve(ordered(), COST, method, start=solution).objective == solution.objective
    with pytest.raises(ValueError, match="in the same order"):
        rc.solve(ordered((REVERSED[0], *PLAIN[1:])), COST, method, start=solution)
