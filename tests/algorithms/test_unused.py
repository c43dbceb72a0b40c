"""An axis, argument or setting that can have no effect is an error or a warning."""

import warnings

import jax
import pytest

import rescrl_jax as rc
from rescrl_jax.algorithms.unused import Runs

SOFT = rc.problems.three_locations()
MIXED = rc.CMDP.from_arrays(
    [[[1.0]]], [0], 0.5, {"firm": rc.at_least([1], 0, hard=True), "loose": rc.at_least([1], 0)}
)
FREE, TIMED = rc.CMDP.from_arrays([[[1.0]]], [0], 0.5), SOFT.replace(horizon=3)
COST, NONE, PD = rc.QuadraticCost(1.0), rc.NoRelaxation(), rc.ResPGPD(0.1, 5)
APART = {f"{part}_step_size": 0.1 for part in ("policy", "relaxation", "multiplier")}
CASES = [
    (FREE, COST, PD, {}, "cost has no effect: there is no constraint"),
    (SOFT, NONE, PD, ["scale.S1"], "under NoRelaxation nothing is relaxed"),
    (MIXED, COST, PD, ["alpha.firm"], "'firm' is hard"),
    (SOFT, NONE, rc.ResPGPD(0.1, 5, proximal=True), {}, "proximal has no effect"),
    (FREE, NONE, rc.ResPGPD(0.1, 5, max_multiplier=3.0), {}, "max_multiplier has no effect"),
    (SOFT, COST, rc.Exact(), {"record_every": 1}, "Exact takes no steps"),
    (SOFT, COST, rc.Exact(), {"stop_early": True}, "Exact takes no steps"),
    (SOFT, COST, rc.Exact(), ["seed"], "no algorithm here .Exact. uses a seed"),
    (SOFT, COST, PD, ["trajectories"], r"'trajectories'] changes nothing.*\(ResPG-PD\) has that"),
    (SOFT, COST, rc.Exact(), ["steps"], "has that field"),
    (SOFT, NONE, rc.Exact(), ["alpha"], "NoRelaxation"),
    (SOFT, COST, rc.ParametricPD(0.1, 5), ["horizon"], "only if `trajectories` is set"),
    (SOFT, COST, PD, {"record_every": 6}, "only 5 steps"),
    (SOFT, COST, rc.ResPGPD(0.1, 5, **APART), ["step_size"], "each have their own"),
    (TIMED, COST, rc.Sampled(PD, horizon=7), {}, "sampled to its end"),
    (SOFT, COST, rc.ParametricPD(0.1, 5, horizon=7), {}, "only if `trajectories` is set"),
]


@pytest.mark.parametrize(("problem", "cost", "algorithm", "given", "why"), CASES)
def test_each_says_why(problem, cost, algorithm, given, why):
    swept, arguments = (given, {}) if isinstance(given, list) else ((), given)
    with pytest.warns(UserWarning, match=why):
        Runs([problem], [cost], [algorithm], swept).warn_of_unused(arguments)


def test_what_matters_to_some_run_is_silent():
    axes = ["alpha", "scale.S1", "threshold.S1", "seed", "step_size", "horizon", "trajectories"]
    runs = Runs([SOFT, FREE], [COST, NONE], [PD, rc.Exact(), rc.ParametricPD(0.1, 5)], axes)
    with warnings.catch_warnings(record=True) as caught:
        runs.warn_of_unused({"record_every": 5, "stop_early": True})
    assert caught == []


def test_solve_sweep_and_the_constraints_use_them():
    with pytest.warns(UserWarning, match="key has no effect"):
        rc.solve(SOFT, COST, key=jax.random.key(0))
    with pytest.warns(UserWarning, match="batch_size has no effect"):
        rc.sweep(SOFT, COST, batch_size=4)
    with pytest.warns(UserWarning, match="scale has no effect"):
        rc.at_most([1], 1, hard=True, scale=2)


def test_the_long_run_has_no_discount_to_sweep():
    with pytest.raises(ValueError, match="no discount"):
        rc.sweep(rc.problems.queue().replace(long_run=True), COST, over={"discount": [0.9, 0.99]})
