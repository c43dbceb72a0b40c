"""Each baseline against a plain NumPy loop of its published update."""

import ast
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import rescrl_jax as rc
from oracles import clarabel, earned, quadratic, random_transitions

random = np.random.default_rng(1)
MOVES, SIGNALS = random_transitions(random, 4, 3), random.uniform(size=(4, 3, 3))
MASK = np.arange(12).reshape(4, 3) != 4
BOUNDS, ALPHA, SIZE, STEPS = np.array([2.9, 2.6]), 0.4, 0.15, 40
LIMITS = {name: rc.at_least(SIGNALS[..., 1 + i], BOUNDS[i]) for i, name in enumerate("ab")}
PROBLEM = rc.CMDP.from_arrays(MOVES, SIGNALS[..., 0], 0.8, LIMITS, action_mask=MASK)


def evaluated(policy, bonus=0):
    """Q by (state, action, signal), and Vg."""
    signals = SIGNALS + np.multiply.outer(bonus, [1, 0, 0])
    chain = np.einsum("sa,sat->st", policy, MOVES)
    values = np.linalg.solve(np.eye(4) - 0.8 * chain, np.einsum("sa,sak->sk", policy, signals))
    return signals + 0.8 * MOVES @ values, values.mean(axis=0)[1:] - BOUNDS


def tilted(policy, q):
    weights = policy * np.exp(SIZE * q)
    return weights / weights.sum(axis=1, keepdims=True)


def projected(policy, q):
    points = np.where(MASK, policy + SIZE * q, -np.inf)
    levels = (np.cumsum(-np.sort(-points), axis=1) - 1) / [1, 2, 3]
    return np.maximum(points - levels.max(axis=1, keepdims=True), 0)


def plain_loop(name, relaxes, dual_size, published=False, met=None):
    policy, (xi, lam, integral), old = MASK / MASK.sum(1, keepdims=True), np.zeros((3, 2)), None
    for _ in range(STEPS):
        entropy = -0.01 * np.log(np.where(MASK & (name == "RPGPD"), policy, 1))
        q, slack = evaluated(policy, entropy)
        e, price = xi - slack, lam
        mixed = q @ np.append(1, lam)
        old_q, old_e = old or (mixed, e)
        if name in ("NPGPD", "RPGPD"):
            shrunk = (1 - dual_size * 0.01 * (name == "RPGPD")) * lam
            policy, lam = tilted(policy, mixed), np.maximum(shrunk + dual_size * e, 0)
        elif name == "PIDLagrangian":
            integral = np.maximum(integral + dual_size * e, 0)
            lam = price = np.maximum(0.3 * e + integral + 0.1 * np.maximum(e - old_e, 0), 0)
            policy = projected(policy, q @ np.append(1, price) / (1 + published * price.sum()))
        elif name == "AugmentedLagrangian":
            price, lam = np.maximum(lam + 0.3 * e, 0), np.maximum(lam + dual_size * e, 0)
            policy = projected(policy, q @ np.append(1, price))
        elif name == "ReLOAD":
            policy = tilted(policy, 2 * mixed - old_q)
            lam = np.maximum(lam + dual_size * (2 * e - old_e), 0)
        else:
            if met is not None and e.max() <= 0.01:
                met.append(evaluated(policy)[1])
            policy = tilted(policy, q[..., 1 + e.argmax() if e.max() > 0.01 else 0])
        xi, old = relaxes * (xi - SIZE * price) / (1 + 2 * SIZE * ALPHA), (mixed, e)
    return policy, xi, lam


@pytest.mark.parametrize(
    "name", sorted(set(rc.baselines.__all__) - {"CRPO", "PPOLagrangian", "PPOPID"})
)
@pytest.mark.parametrize("relaxes", [True, False], ids=["resilient", "published"])
def test_it_takes_the_published_steps(name, relaxes):
    cost, sizes = rc.QuadraticCost(ALPHA) if relaxes else None, {"b": 0.05, "a": 0.2}
    method = getattr(rc.baselines, name)(SIZE, STEPS, multiplier_step_size=sizes)
    found = rc.solve(PROBLEM, cost, method)
    wanted = plain_loop(name, relaxes, np.array([0.2, 0.05]))
    assert wanted[2].any()
    for own, theirs in zip((found.policy, found.relaxation, found.multiplier), wanted, strict=True):
        assert_allclose(own, theirs, atol=1e-11)


def test_crpo_takes_its_steps_and_its_gap_is_its_true_loss():
    found = rc.solve(PROBLEM, rc.QuadraticCost(ALPHA), rc.baselines.CRPO(SIZE, STEPS))
    assert_allclose(found.policy, plain_loop("CRPO", False, 0)[0], atol=1e-11)
    value = earned(PROBLEM, found.policy, lambda x: ALPHA * x @ x)
    assert_allclose(found.gap, clarabel(PROBLEM, quadratic(ALPHA)) - value, atol=1e-7)


def test_the_published_forms():
    found = rc.solve(PROBLEM, None, rc.baselines.PIDLagrangian(SIZE, STEPS, published=True))
    assert_allclose(found.policy, plain_loop("PIDLagrangian", False, SIZE, True)[0], atol=1e-11)
    found, met = rc.solve(PROBLEM, None, rc.baselines.CRPO(SIZE, STEPS, published=True)), []
    plain_loop("CRPO", False, 0, met=met)
    assert 1 < len(met) < STEPS
    assert_allclose(evaluated(np.asarray(found.policy))[1], np.mean(met, axis=0), atol=1e-11)


def test_a_schedule_scales_every_step_size_and_the_multiplier_has_a_cap():
    cost, kind = rc.QuadraticCost(ALPHA), rc.baselines.PIDLagrangian
    halved = rc.Schedule(lambda step, factor: factor * (step < 10), factor=1)
    method = kind(SIZE, STEPS, multiplier_step_size=0.4, schedule=halved)
    found = rc.sweep(PROBLEM, cost, method, over={"schedule.factor": [0.5]}).squeeze()
    wanted = rc.solve(PROBLEM, cost, kind(SIZE / 2, 10, multiplier_step_size=0.2))
    assert_allclose(found.policy, wanted.policy, atol=1e-12)
    assert_allclose(found.relaxation, wanted.relaxation, atol=1e-12)
    capped = kind(SIZE, STEPS, max_multiplier=0.01, schedule=optax.linear_schedule(1, 0.5, 10))
    assert rc.solve(PROBLEM, None, capped).multiplier.max() == 0.01


def test_they_use_only_the_public_protocol():
    """The PPO baselines are left out, as they share the code of `ResPPO`."""
    folder = Path(rc.baselines.__file__).parent
    for path in set(folder.glob("*.py")) - {folder / "ppo.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("rescrl_jax"):
                assert node.module.startswith("rescrl_jax.baselines")
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                assert not node.attr.startswith("_") or node.attr in ("_replace", "_update")


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="penalty is -1"):
        rc.solve(PROBLEM, None, rc.baselines.AugmentedLagrangian(0.1, 5, penalty=-1))
    with pytest.raises(ValueError, match="multiplier_step_size has no value for 'b'"):
        rc.solve(PROBLEM, None, rc.baselines.NPGPD(0.1, 5, multiplier_step_size={"a": 1}))


def test_a_users_evaluation_can_be_differentiated_inside_a_step():
    def q_sum(policy):
        return rc.evaluate_policy(PROBLEM, policy).lagrangian_action_values(BOUNDS)[MASK].sum()

    policy, nudge = np.asarray(rc.first_policy(PROBLEM)), np.zeros((4, 3))
    nudge[0, :2] = 1e-6, -1e-6
    assert_allclose(q_sum(policy), (evaluated(policy)[0] @ np.append(1, BOUNDS))[MASK].sum())
    change = (q_sum(policy + nudge) - q_sum(policy - nudge)) / 2
    assert_allclose(np.sum(jax.grad(q_sum)(policy) * nudge), change, rtol=1e-6)
