"""What the PPO methods record, return and take, on runs too short to learn much."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rescrl_jax as rc
from rescrl_jax.algorithms.learned.rollouts import world_of
from rescrl_jax.algorithms.learned.selection import Selection
from rescrl_jax.core.estimate import reconciled, uncertified
from workshop import COST, KEY, workshop

TINY = {"environments": 4, "rollout": 4, "epochs": 1, "minibatches": 1, "width": 4}
TASK = workshop(evaluation_episodes=8)


def steady(key, state, action):
    return state, state, {"reward": action, "heat": 2.0}, False


STEADY = rc.Environment(
    lambda key: (0.0, 0.0),
    steady,
    actions=2,
    horizon=4,
    constraints=["heat<=1"],
    evaluation_episodes=8,
)


@pytest.mark.slow
def test_records_end_with_the_last_policy_and_reach_the_callback():
    records, methods = [], {"long": rc.ResPPO(7 * 16, **TINY), "short": rc.ResPPO(4 * 16, **TINY)}
    options = {"over": {"alpha": [0.5]}, "record_every": 3}
    results = rc.sweep(STEADY, COST, methods, callback=records.append, **options)
    assert results.step.values.tolist() == [3, 4, 6, 7]
    spent = results.history_constraint_spent.squeeze()
    assert_array_equal(spent, [[96, np.nan, 192, 224], [96, 128, np.nan, np.nan]])
    assert len(records) == 5
    for record in records:
        run = results.sel({name: record[name] for name in ("algorithm", "alpha", "step")})
        assert record["multiplier.heat"] == run.history_multiplier.item()
        assert record["reward_value"] == run.history_reward_value
        assert 0 < record["entropy"] <= np.log(2)
        assert record["kl"] >= 0

    records.clear()
    later = rc.sweep(STEADY, COST, methods, start=results, callback=records.append, **options)
    assert_array_equal(later.history_constraint_spent.max("step").squeeze(), [448, 256])
    assert max(record["constraint_spent.heat"] for record in records) == 448


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "method", "options"),
    [
        (TASK, rc.ResPPO(7 * 16, **TINY), {}),
        (rc.problems.three_locations(), rc.AdaptivePD(50), {"stop_early": True}),
    ],
    ids=["environment", "tabular"],
)
def test_solve_gives_the_same_run_when_it_is_watched(problem, method, options):
    records, fractions = [], []
    plain = rc.solve(problem, COST, method, record_every=3, **options)
    listeners = {"callback": records.append, "progress": fractions.append}
    watched = rc.solve(problem, COST, method, record_every=3, **options, **listeners)
    jax.tree.map(lambda *pair: assert_allclose(*pair, atol=1e-9), watched, plain)
    count = len(records)
    assert [record["step"] for record in records] == plain.history.step[:count].tolist()
    assert_allclose([record["objective"] for record in records], plain.history.objective[:count])
    assert fractions == sorted(fractions)
    assert fractions[-1] == plain.steps_taken / method.steps


def test_a_callback_needs_records():
    with pytest.raises(ValueError, match="callback needs record_every"):
        rc.solve(TASK, COST, rc.ResPPO(16, **TINY), callback=print)


def multipliers(method, slacks):
    """The λ after each of these slacks, with the constraint hard."""
    cost, duals = rc.ScaledCost.of(TASK, rc.NoRelaxation()), method._first_duals(*jnp.zeros((2, 1)))
    for updates, slack in enumerate(slacks):
        statistics = types.SimpleNamespace(totals=jnp.array([0, slack - 1]))
        learner = types.SimpleNamespace(statistics=statistics, updates=float(updates))
        duals = method._next_duals(TASK, cost, duals, learner)
        yield duals.applied.item()


SLACKS = [-3.0, -5.0, -1.0, 20.0, 40.0, -2.0, -30.0]


def test_ppo_lagrangian_is_adam_with_a_projection(usual_promotion):
    adam, multiplier, expected = optax.adam(0.1), jnp.zeros(()), []
    moments = adam.init(multiplier)
    for slack in SLACKS:
        change, moments = adam.update(jnp.array(slack), moments)
        expected.append(multiplier := jnp.maximum(multiplier + change, 0))
    found = multipliers(rc.baselines.PPOLagrangian(multiplier_step=0.1), SLACKS)
    assert_allclose(list(found), expected, rtol=1e-3)


@pytest.mark.parametrize(
    "gains", [(0.2, 0.5, 3.0), (0.0, 0.5, 0.0), (0.2, 0.0, 0.0), (0.0, 0.0, 0.0)]
)
def test_ppo_pid_follows_the_published_controller(gains):
    integral, mean, expected = 0, -SLACKS[0], []
    for violation in np.negative(SLACKS):
        integral = max(integral + gains[0] * violation, 0)
        rise = 0.1 * (violation - mean)
        mean += rise
        expected.append(max(gains[1] * mean + integral + gains[2] * max(rise, 0), 0))
    settings = dict(zip(("multiplier_step", "proportional", "derivative"), gains, strict=True))
    assert_allclose(
        list(multipliers(rc.baselines.PPOPID(**settings), SLACKS)), expected, atol=1e-12
    )


@pytest.mark.slow
def test_a_dual_step_of_0_leaves_the_multiplier_at_0():
    over = {"multiplier_step": [0, 0.1], "proportional": [0, 50]}
    results = rc.sweep(
        STEADY, rc.QuadraticCost(9), rc.ResPPO(64, **TINY), over=over, record_every=4
    )
    assert (results.multiplier[0] == 0).all()
    results = results.history_multiplier.squeeze()
    assert (results[0] == 0).all()
    assert 0 < results[1, 0] < results[1, 1]


@pytest.mark.parametrize(
    ("cost", "heat", "trained", "expected"),
    [
        (rc.QuadraticCost(0.5), 4.0, 9.0, 3.1),
        (rc.QuadraticCost(0.5), 4.0, 3.05, 3.05),
        (rc.QuadraticCost(0.5), 0.5, 9.0, 0.0),
        (rc.LinearCost(2.0), 4.0, 0.3, 2.0),
        (rc.LinearCost(2.0), 1.0, 0.3, 0.3),
        (rc.LinearCost(2.0), 0.95, 0.3, 0.3),
        (rc.NoRelaxation(), 0.5, 9.0, 9.0),
    ],
)
def test_the_multiplier_is_a_marginal_cost_that_the_episodes_support(cost, heat, trained, expected):
    cost = rc.ScaledCost.of(TASK, cost)
    solution = uncertified(TASK, cost, jnp.zeros(()), jnp.array([heat]))
    solution = solution.replace(constraint_errors=jnp.array([0.1]))
    assert_allclose(reconciled(TASK, cost, solution, jnp.array([trained])), expected)


@pytest.mark.parametrize(("cost", "good_logit"), [(COST, 0.0), (rc.NoRelaxation(), -9.0)])
def test_a_policy_that_collapses_at_the_end_is_not_the_answer(cost, good_logit):
    """The last of 16 updates leaves a policy that always works, and so overheats."""
    task, method = workshop(evaluation_episodes=64), rc.ResPPO(16 * 2048, width=4)
    scaled = rc.ScaledCost.of(task, cost)
    after_update = jax.jit(Selection(method, world_of(task), scaled).after_update)
    state = method.init(task, scaled, KEY)
    for update, logit in enumerate([good_logit] * 15 + [9.0], 1):
        work = 4 * jax.nn.sigmoid(logit)
        statistics = state.learner.statistics._replace(
            totals=jnp.array([work, -work]), episode_spread=jnp.ones(2), episodes=jnp.array(9.0)
        )
        parameters = state.parameters | {"head": {"logit": jnp.array([0, logit])}}
        changes = {
            "parameters": parameters,
            "statistics": statistics,
            "updates": jnp.array(float(update)),
        }
        state = after_update(state._replace(learner=state.learner._replace(**changes)))
    assert state.parameters["head"]["logit"][1] == good_logit


@dataclasses.dataclass(frozen=True)
class Convolution:
    outputs: int

    def init(self, key, image):
        return {"kernel": jax.random.normal(key, (2, 2)), "dense": jnp.zeros((6, self.outputs))}

    def apply(self, weights, image):
        return (
            jax.scipy.signal.convolve2d(image, weights["kernel"], "valid").ravel()
            @ weights["dense"]
        )


def pictures():
    def reset(key):
        image = jax.random.normal(key, (3, 4))
        return image, image

    def step(key, image, action):
        return image, image, {"reward": (action == 1) == (image[1, 1] > 0)}, True

    return rc.Environment(reset, step, actions=2, horizon=1, evaluation_episodes=256)


@pytest.mark.slow
def test_a_network_gets_the_observation_in_its_own_shape():
    method = rc.ResPPO(8192, environments=16, rollout=8, learning_rate=0.05, network=Convolution)
    solution = rc.solve(pictures(), None, method)
    assert solution.reward_value > 0.8
    act = rc.actor(solution, method, deterministic=True)
    images = jnp.zeros((3, 4)).at[1, 1].set(2), jnp.zeros((3, 4)).at[1, 1].set(-2)
    assert [int(act(None, image, 0)) for image in images] == [1, 0]
    with pytest.raises(ValueError, match="neither a vector of 2 features.*nor an observation"):
        rc.solve(STEADY, None, method)


@pytest.mark.slow
def test_a_deterministic_actor_takes_the_mode():
    task = rc.problems.tracking(horizon=2)
    solution, observation = rc.solve(task, COST, rc.ResPPO(32, **TINY)), jnp.ones((2, 2))
    drawn = jax.vmap(rc.actor(solution), (0, None, None))(
        jax.random.split(KEY, 10_000), observation, 1
    )
    mode = rc.actor(solution, deterministic=True)(KEY, observation, 1)
    assert_allclose(mode, drawn.mean(axis=0), atol=0.04)
    tabular = rc.solve(rc.problems.three_locations(), COST)
    assert rc.actor(tabular, deterministic=True)(KEY, 1, 0) == tabular.policy[1].argmax()


def test_evaluate_gives_each_episodes_totals():
    def step(key, state, action):
        return state, state, {"reward": 1.0, "heat": 3.0}, jax.random.bernoulli(key)

    task = rc.Environment(
        lambda key: (0.0, 0.0),
        step,
        actions=2,
        horizon=9,
        constraints=["heat<=1"],
        evaluation_episodes=8,
    )
    for episodes in (None, 5):
        found = task.evaluate(lambda *_: 0, KEY, episodes)
        assert len(found.episode_rewards) == found.episodes == (episodes or found.episodes)
        assert_array_equal(found.episode_rewards, found.episode_lengths)
        assert_array_equal(found.episode_constraint_values[:, 0], 3 * found.episode_lengths)
        assert_allclose(found.episode_rewards.mean(), found.reward_value)
