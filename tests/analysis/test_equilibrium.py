"""The paper's Section 3 and Theorem 3, as properties of seeded random problems."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rescrl_jax as rc
from oracles import QUIRKS, awkward_problem, clarabel

each_problem = pytest.mark.parametrize(
    "problem", [awkward_problem(seed, 2, quirk) for seed, quirk in enumerate(QUIRKS)], ids=QUIRKS
)
POINTS = np.random.default_rng(0).uniform(-9, 1, (3, 16, 2))
POINTS[2] = (POINTS[0] + POINTS[1]) / 2


@each_problem
def test_lemma_1_the_primal_value_is_concave_and_non_increasing(problem):
    one, other, middle = value = rc.primal_value(problem, POINTS).value
    assert np.isfinite(one + other).any()
    assert (middle >= (one + other) / 2 - 1e-7).all()
    assert (rc.primal_value(problem, POINTS - np.array([0.5, 0])).value >= value - 1e-7).all()


@each_problem
def test_lemma_2_the_multiplier_is_a_subgradient(problem):
    points = POINTS.reshape(-1, 2)
    value, multiplier, _ = rc.primal_value(problem, points)
    assert np.isfinite(value).any()
    for i in np.flatnonzero(np.isfinite(value)):
        assert (value <= value[i] - (points - points[i]) @ multiplier[i] + 1e-7).all()


@each_problem
def test_the_equilibrium_balances_and_a_higher_price_never_buys_more(problem):
    alphas = np.geomspace(1e-3, 1e3, 25)
    results = rc.sweep(problem, rc.QuadraticCost(1.0), over={"alpha": alphas})
    relaxation = results.relaxation.values
    assert_allclose(results.multiplier, -2 * alphas[:, None] * relaxation, rtol=1e-6, atol=1e-7)
    assert (np.diff(np.sum(relaxation**2, axis=1)) <= 1e-7).all()


def test_the_primal_value_matches_clarabel_and_is_minus_infinity_past_the_range():
    problem = awkward_problem(0, 2, "plain")
    points = POINTS + 5
    value, _, status = rc.primal_value(problem, points)
    wanted = [clarabel(problem.replace(thresholds=problem.thresholds + x)) for x in points[0]]
    assert_allclose(value[0], wanted, rtol=1e-6)
    assert np.isfinite(wanted).any()
    assert set(status[np.isinf(value)]) == {rc.Status.INFEASIBLE}


def test_the_attainable_range_matches_clarabel():
    base = awkward_problem(0, 2, "plain")
    table, (first, second) = base.transition_matrix(), base.utilities
    constraints = {"a": rc.at_least(first, 0), "b": rc.at_most(second, 0)}
    lowest, highest = rc.attainable_range(rc.CMDP.from_arrays(table, base.reward, 0.9, constraints))
    for sign, found in ((1, highest), (-1, lowest)):
        wanted = [
            sign * clarabel(rc.CMDP.from_arrays(table, sign * u, 0.9)) for u in base.utilities
        ]
        assert_allclose(found, wanted, rtol=1e-8)


def test_a_solutions_own_relaxation_is_feasible_in_float32(usual_promotion):
    """The two totals add up to 1, so every optimum is on the edge of the feasible set."""
    constraints = {"a": rc.at_least([[1.0, 0.0]], 0.9), "b": rc.at_least([[0.0, 1.0]], 0.7)}
    problem = rc.CMDP.from_arrays([[[1.0], [1.0]]], [[1.0, 0.0]], 0.0, constraints)
    for alpha in (3, 7, 11, 30, 100):
        solution = rc.solve(problem, rc.QuadraticCost(alpha))
        value = rc.primal_value(problem, solution.relaxation).value
        assert_allclose(value, solution.reward_value, rtol=1e-5)
