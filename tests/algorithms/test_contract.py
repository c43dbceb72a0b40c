"""What every algorithm gets from the loop, the manual's own among them."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import rescrl_jax as rc
from manual import natural_gradient
from oracles import clarabel, dense_values, earned, quadratic, random_transitions
from rescrl_jax.algorithms import registry
from rescrl_jax.core.methods import method_of
from rescrl_jax.core.solution import OF_ESTIMATES

random = np.random.default_rng(0)
MASK = np.array([[True, True, False], [True, True, True], [False, True, True]])
REWARD, GAIN, HARM = random.uniform(size=(3, 3, 3))
PROBLEM = rc.CMDP.from_arrays(
    random_transitions(random, 3, 3),
    REWARD,
    0.8,
    {"gain": rc.at_least(GAIN, 5, scale=2), "harm": rc.at_most(HARM, 1, per_step=True, hard=True)},
    action_mask=MASK,
)
COST = rc.QuadraticCost(0.5)
BASELINES = [getattr(rc.baselines, name) for name in rc.baselines.__all__]
TINY = {"environments": 4, "rollout": 4, "epochs": 1, "minibatches": 1, "width": 4}
ALGORITHMS = {
    "Exact": rc.Exact(),
    "ResPG-PD": rc.ResPGPD(0.1, 30),
    "ResOPG-PD": rc.ResOPGPD(0.1, 30),
    "AdaptivePD": rc.AdaptivePD(30),
    "ParametricPD": rc.ParametricPD(0.1, 30, trajectories=2, horizon=10),
    "Sampled": rc.Sampled(rc.ResOPGPD(0.1, 30), 2, 10),
    "Online": rc.Online(rc.ResOPGPD(0.1, 30), 2, 10),
    **{kind.name: kind(0.1, 30) for kind in BASELINES if "PPO" not in kind.name},
    **{kind.name: kind(30 * 16, **TINY) for kind in (rc.ResPPO, *BASELINES) if "PPO" in kind.name},
    "NaturalPD": natural_gradient()(0.1, 30),
}


@pytest.mark.filterwarnings("ignore:over.*changes nothing", "ignore:record_every has no effect")
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * name.startswith("PPO")) for name in ALGORITHMS],
)
def test_contract(name, tmp_path):
    algorithm, options = ALGORITHMS[name], {"record_every": 10, "average": True}
    over = {"alpha": [0.5, 0.05], "seed": [3, 7]}
    results = rc.sweep(PROBLEM, COST, algorithm, over=over, checkpoint=tmp_path, **options)

    # A run in a batch is the same run alone.
    run = results.sel(alpha=0.5, seed=7)
    key = jax.random.key(7) if method_of(algorithm).uses_key else None
    alone = rc.solve(PROBLEM, COST, algorithm, key=key)
    for field in dataclasses.fields(rc.Solution):
        value = getattr(alone, field.name)
        if value is None and field.name in ("parameters", *OF_ESTIMATES):
            continue
        if field.name == "parameters":
            value = ravel_pytree(value)[0]
        if field.name not in ("status", "history", "average", "labels", "mixture"):
            assert_allclose(run[field.name], value, atol=1e-9)
    assert run.status == rc.Status(int(alone.status)).name
    assert_allclose(run.history_gap[-1:], alone.gap, atol=1e-9)
    assert list(results.step) == list(range(10, algorithm.steps + 1, 10))

    # It is a real policy, with its own values and an honest certificate.
    for part in ("", "average_"):
        policy = run[f"{part}policy"].values
        assert_allclose(policy.sum(axis=1), 1)
        assert (policy >= 0).all()
        assert (policy[~MASK] == 0).all()
        totals = PROBLEM.initial @ dense_values(PROBLEM, policy)[0]
        assert_allclose([run[f"{part}reward_value"], *run[f"{part}constraint_values"]], totals)
        loss = clarabel(PROBLEM, quadratic(0.5)) - earned(PROBLEM, policy, lambda x: 0.5 * x @ x)
        assert run[f"{part}gap"] >= loss - 1e-8
    assert (results.multiplier >= 0).all()
    assert (results.relaxation.sel(constraint="harm") == 0).all()

    # Its checkpoint is recognised.
    seen = []
    again = rc.sweep(
        PROBLEM,
        COST,
        algorithm,
        over=over,
        checkpoint=tmp_path,
        progress=lambda done, runs: seen.append(done / runs),
        **options,
    )
    assert again.identical(results)
    assert seen[0] == 1


def test_every_built_in_is_held_to_the_contract():
    """`Deterministic` never runs in the loop, and has tests of its own."""
    assert {entry.label for entry in registry.ALGORITHMS} <= {*ALGORITHMS, "Deterministic"}


def test_the_manuals_natural_gradient_converges():
    solution = rc.solve(PROBLEM, COST, natural_gradient()(0.1, 3000))
    assert solution.status == rc.Status.CONVERGED
    assert_allclose(solution.objective, clarabel(PROBLEM, quadratic(0.5)), atol=1e-4)


def test_a_broken_algorithm_is_told_what_it_lacks():
    @dataclasses.dataclass(frozen=True)
    class Stateless:
        steps = 1

        def init(self, problem, cost, key):
            return ()

        step = init

    with pytest.raises(ValueError, match="must be a pytree"):
        rc.solve(PROBLEM, COST, Stateless())
    jax.tree_util.register_dataclass(Stateless)
    with pytest.raises(ValueError, match=r"an array `policy` of shape \(3, 3\)"):
        rc.solve(PROBLEM, COST, Stateless())
