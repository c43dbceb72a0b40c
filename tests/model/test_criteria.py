"""Finite horizons, whole episodes and the long run, against linear programs and closed forms."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import rescrl_jax as rc
from awkward import KINDS
from awkward_criteria import CRITERIA, answer_totals, audit_all, make_case, table_totals
from manual import natural_gradient
from oracles import random_transitions
from rescrl_jax.core.solution import tables_of

each_criterion = pytest.mark.parametrize("criterion", CRITERIA)
WORDS = {"horizon": {"horizon": 6}, "episodic": {"discount": 1}, "long_run": {"long_run": True}}


def falls(state, action, next_state, reward, terminated):
    return terminated and reward == 0


def lake(limit, **words):
    env, hole = gymnasium.make("FrozenLake-v1").unwrapped, rc.at_most(falls, limit, hard=True)
    return rc.CMDP.from_gymnasium(env, constraints={"hole": hole}, **words)


@functools.cache
def small(criterion):
    """Its limit binds. In an episode, each move may end it."""
    random = np.random.default_rng(3)
    moves, (reward, harm) = random_transitions(random, 4, 3), random.uniform(size=(2, 4, 3))
    if criterion == "episodic":
        moves[3], reward[3], harm[3] = np.eye(4)[3], 0, 0
    return rc.CMDP.from_arrays(
        moves, reward, constraints={"harm": rc.at_most(harm + reward, 0.1)}, **WORDS[criterion]
    )


def deterministic(successors, reward, **options):
    return rc.CMDP.from_arrays(np.eye(len(successors))[successors], reward, **options)


@each_criterion
@pytest.mark.parametrize("kind", KINDS)
def test_awkward_problems_reach_the_programs_optimum(criterion, kind):
    cases = [make_case(seed, kind, criterion) for seed in range(60)]
    counts, others = audit_all(cases, kind, "float64")
    assert (counts["solved"], others) == (60, [])
    assert criterion != "long_run" or 0 < counts["by a mixture"] < 20


@each_criterion
def test_larger_ones_do_too_and_float32_stays_honest(criterion):
    cases = [make_case(seed, "mixed", criterion, 70) for seed in range(4)]
    assert audit_all(cases, "mixed", "float64")[1] == audit_all(cases, "mixed", "float32")[1] == []


def test_the_jax_engine_takes_a_horizon():
    cases = [make_case(seed, "mixed", "horizon") for seed in range(32)]
    assert audit_all(cases, "mixed", "float64", rc.Exact(engine="jax"))[1] == []


@pytest.mark.parametrize(
    ("limit", "words", "goal", "status"),
    [
        (0.05, {"discount": 1}, 0.2333333, "NEEDS_MIXTURE"),
        (1, {"discount": 1}, 14 / 17, "CONVERGED"),
        (0.05, {"horizon": 100}, 0.2333327, "CONVERGED"),
        (1, {"horizon": 100}, 0.7441903, "CONVERGED"),
    ],
)
def test_the_lake_has_the_optima_that_highs_finds(limit, words, goal, status):
    problem = lake(limit, **words)
    solution = rc.solve(problem)
    assert solution.status == rc.Status[status]
    answer = solution.policy if status == "CONVERGED" else solution.mixture
    totals = answer_totals(problem, answer)[0]
    assert_allclose(totals[0], goal, atol=1e-7)
    assert_allclose(totals, [solution.reward_value, *solution.constraint_values])


def test_the_lakes_policy_really_ends_when_it_is_played():
    policy, env = np.asarray(rc.solve(lake(1, discount=1)).policy), gymnasium.make("FrozenLake-v1")
    won, env = 0, env.unwrapped
    for seed in range(1000):
        (state, _), ended = env.reset(seed=seed), False
        for _ in range(10_000):
            state, reward, ended, *_ = env.step(int(policy[state].argmax()))
            if ended:
                break
        assert ended
        won += reward
    assert abs(won / 1000 - 14 / 17) < 0.04


def test_a_queues_long_run_mean_is_the_limit():
    problem = rc.problems.queue(hard=True).replace(long_run=True)
    solution = rc.solve(problem)
    assert solution.status == rc.Status.CONVERGED
    assert_allclose(solution.objective, 37.550723, atol=1e-6)
    assert_allclose(table_totals(problem, solution.policy)[0, 1:], [6, 0.42])


def test_a_table_is_found_where_the_start_can_choose_between_closed_classes():
    watch = {"left": rc.at_least([0, 1, 0], 0.4, hard=True)}
    problem = deterministic([[1, 2], [1, 0], [2, 0]], [0, 0, 1], constraints=watch, long_run=True)
    solution = rc.solve(problem)
    assert solution.status == rc.Status.CONVERGED
    assert_allclose(solution.policy, [[0.2, 0.8], [1, 0], [1, 0]])
    # From inside one of them, staying for ever with chance 0.4 takes a draw.
    solution = rc.solve(problem.replace(initial=[0, 1, 0]))
    assert solution.status == rc.Status.NEEDS_MIXTURE
    assert_allclose([solution.objective, *solution.mixture.weights], [0.6, 0.6, 0.4])


def test_an_episode_rests_aside_rather_than_need_a_mixture():
    reward = [[0, 1], [0, 0], [0, 0]]
    limit = {"risk": rc.at_most(reward, 0.25, hard=True)}
    words = {"discount": 1, "constraints": limit, "initial": [1, 0, 0]}
    solution = rc.solve(deterministic([[1, 2], [0, 1], [2, 2]], reward, **words))
    assert solution.status == rc.Status.CONVERGED
    assert_allclose(solution.policy[:2], [[0.75, 0.25], [0, 1]])


def test_a_rare_exit_from_a_long_loop_is_not_taken_for_rounding():
    """Waiting earns a little more than leaving at once, but only 1e-17 more in each step."""
    moves, reward = np.zeros((4, 2, 4)), np.zeros((4, 2))
    moves[0, 0, 3] = moves[1, :, 0] = moves[2:, :, 3] = reward[0, 0] = 1
    moves[0, 1, 1:3], reward[2] = (1 - 1e-10, 1e-10), 1 + 1e-7
    solution = rc.solve(rc.CMDP.from_arrays(moves, reward, 1, initial=np.eye(4)[0]))
    assert solution.status == rc.Status.CONVERGED
    assert_allclose(solution.objective, 1 + 1e-7, rtol=1e-10)


def test_a_huge_toll_does_not_hide_a_slightly_better_class():
    reward = [[1, -1e12], [1 + 2e-6, -1e12], [1, 1]]
    solution = rc.solve(deterministic([[0, 1], [2, 0], [1, 1]], reward, long_run=True))
    assert solution.status == rc.Status.CONVERGED
    assert_allclose(solution.objective, 1 + 1e-6, rtol=1e-10)


def test_a_chain_that_would_fill_in_is_iterated_to_the_same_mean():
    problem = rc.problems.garnet(1500, constraints=0).replace(long_run=True)
    solution, values = rc.solve(problem), np.zeros(1500)
    for _ in range(200):
        q = problem.reward + (problem.transition_matrix() @ values).reshape(1500, -1)
        values, gain = q.max(axis=1), q.max(axis=1)[0] - values[0]
    assert solution.status == rc.Status.CONVERGED
    assert_allclose(solution.objective, gain, rtol=1e-10)


def test_unbounded_totals_are_refused_with_the_signal_and_a_state():
    words = {"discount": 1, "state_names": ["a", "b", "end"], "initial": [1, 0, 0]}
    moves, none = [[1, 2], [0, 2], [2, 2]], np.zeros((3, 2))

    def loop(there, back):
        return np.array([[there, 0], [back, 1], [0, 0]])

    rising = deterministic(moves, loop(2, -1), **words)
    for run in (rc.solve, rc.sweep, lambda p: jax.jit(lambda: rc.solve(p))()):
        with pytest.raises(ValueError, match="the reward is unbounded: a loop through state 'a'"):
            run(rising)
    assert jax.jit(rc.solve)(rising).status == rc.Status.NONFINITE
    # A limit's own total may be unbounded: no more of it is needed than its threshold.
    gains = deterministic(moves, none, constraints={"fun": rc.at_least(loop(0, 1), 5)}, **words)
    assert rc.solve(gains).status == rc.conflicts(gains).status == rc.Status.CONVERGED
    assert_array_equal(rc.attainable_range(gains), [[0], [np.inf]])
    with pytest.raises(ValueError, match="no policy terminates .* from state 'a'.*state 'b'"):
        rc.solve(deterministic([[1, 1], [1, 1], [2, 2]], [0, -1, 0], **words))
    # A loop that loses, or breaks even, or is out of reach, is no trouble.
    assert rc.solve(deterministic(moves, loop(1, -2), **words)).objective == 2
    assert rc.solve(deterministic(moves, loop(1, -1), **words)).objective == 2
    assert rc.solve(deterministic([[2, 2], [1, 1], [2, 2]], [3, 1, 0], **words)).objective == 3


def test_a_loop_that_costs_only_reward_is_no_way_to_avoid_a_risk():
    risk = {"risk": rc.at_most([[0, 1], [0, 0]], 0.5)}
    words = {"discount": 1, "constraints": risk, "initial": [1, 0]}
    problem = deterministic([[0, 1], [1, 1]], [-1, 0], **words)
    assert_array_equal(rc.attainable_range(problem), [[1], [1]])
    assert rc.conflicts(problem).names == ("risk",)


@each_criterion
def test_any_policys_values_and_occupancy(criterion):
    for seed in range(8):
        problem = make_case(seed, "quadratic", criterion, disguises=[]).problem
        optimal = tables_of(rc.solve(problem, rc.QuadraticCost(1.0)))[0][1]
        uniform = problem.action_mask / problem.action_mask.sum(axis=1, keepdims=True)
        for policy in (optimal, (optimal + uniform) / 2):
            found, totals = rc.evaluate_policy(problem, policy), table_totals(problem, policy)[0]
            totals = np.where(abs(totals) > 1e15, np.copysign(np.inf, totals), totals)
            assert_allclose([found.reward_value, *found.constraint_values], totals, atol=1e-10)
            if np.isfinite(found.action_values).all():
                mean = (policy[..., None] * found.action_values).sum(axis=-2)
                assert_allclose(mean, found.state_values, atol=1e-9)
        bare = (
            problem.replace(final_reward=0 * problem.final_reward) if problem.horizon else problem
        )
        earned = np.sum(np.asarray(rc.occupancy_measure(bare, optimal)) * bare.reward)
        assert_allclose(earned, table_totals(bare, optimal)[0, 0], atol=1e-10)


def test_a_policy_that_never_ends_has_infinite_totals():
    problem = deterministic([[0, 1], [1, 1]], [-1, 0], discount=1)
    assert_array_equal(rc.evaluate_policy(problem, np.eye(2)).state_values[:, 0], [-np.inf, 0])
    assert_array_equal(rc.occupancy_measure(problem, np.eye(2)), [[np.inf, 0], [0, 0]])


@each_criterion
def test_derivatives_under_jit_match_finite_differences(criterion):
    problem, random = small(criterion), np.random.default_rng(0)
    tilt, shift = random.normal(size=(2, 4, 3)) * (problem.reward != 0)

    def outcomes(x):
        changed = problem.replace(
            reward=problem.reward + x * shift,
            thresholds=[0.1 + x],
            initial=jax.nn.softmax(x * jnp.arange(4.0)),
        )
        policy = jax.nn.softmax(x * tilt)
        earned = rc.evaluate_policy(changed, policy)
        visits = rc.occupancy_measure(changed, policy)
        best = rc.solve(changed, rc.QuadraticCost(1 + x)).objective
        return jnp.stack(
            [best, earned.reward_value, jnp.sum(earned.action_values**2), jnp.sum(visits**2)]
        )

    above, below = jax.jit(jax.vmap(outcomes))(jnp.array([0.3 + 1e-6, 0.3 - 1e-6]))
    assert_allclose(jax.jit(jax.jacrev(outcomes))(0.3), (above - below) / 2e-6, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:record_every has no effect")
def test_a_mixture_survives_jit_and_has_a_gradient():
    problem = lake(0.05, discount=1)

    def solved(limit):
        return rc.solve(problem.replace(thresholds=[limit]), record_every=1, average=True)

    assert_allclose(jax.jit(solved)(0.05).mixture.weights, [1 - 0.05 * 17 / 3, 0.05 * 17 / 3])
    assert_allclose(jax.grad(lambda limit: solved(limit).objective)(0.05), 14 / 3)
    with jax.enable_x64(False):
        assert_allclose(jax.jit(solved)(0.05).objective, 0.05 * 14 / 3, rtol=1e-6)


@each_criterion
def test_every_cost_and_the_analysis_functions(criterion):
    problem = small(criterion)
    quadratic, custom = (
        rc.solve(problem, cost) for cost in (rc.QuadraticCost(0.5), rc.CustomCost(jnp.square, 0.5))
    )
    assert quadratic.status == custom.status == rc.Status.CONVERGED
    assert_allclose(custom.objective, quadratic.objective, rtol=1e-9)
    best = rc.primal_value(problem, quadratic.relaxation - 1e-12).value
    assert_allclose(best, quadratic.reward_value, rtol=1e-8)
    lowest = rc.attainable_range(problem).lowest
    assert_allclose(rc.conflicts(problem).with_others_held, lowest)
    assert_allclose(jax.jit(rc.attainable_range)(problem).lowest, lowest)
    assert_allclose(rc.regrets(problem, rc.QuadraticCost(0.5), rc.Exact()), 0, atol=1e-9)


@pytest.mark.parametrize("criterion", ["episodic", "long_run"])
def test_an_algorithm_that_cannot_serve_a_criterion_names_one_that_can(criterion):
    problem, plain = small(criterion), rc.ResOPGPD(0.1, 10)
    for algorithm in (plain, rc.Exact(engine="jax"), natural_gradient()(0.1, 10)):
        for run in (rc.solve, rc.sweep):
            with pytest.raises(ValueError, match=r"cannot solve a problem with.*Use Exact\(\)"):
                run(problem, None, algorithm)
    with pytest.raises(ValueError, match="cannot solve"):
        plain.init(problem, rc.NoRelaxation(), None)


def seasons():
    random = np.random.default_rng(0)
    dry, wet = (random_transitions(random, 3, 2) for _ in range(2))
    mask = np.ones((4, 3, 2), bool)
    mask[1, 0, 1] = False
    use = rc.at_most(random.uniform(size=(3, 2)), 0.2, per_step=True, final=[0, 1, 2])
    return rc.CMDP.from_arrays(
        rc.by_step([dry, dry, wet, dry]),
        rc.by_step(random.uniform(size=(4, 3, 2))),
        0.9,
        {"use": use},
        action_mask=rc.by_step(mask),
        horizon=4,
        final_reward=[3, 0, 1],
    )


@pytest.mark.parametrize(
    ("algorithm", "error"),
    [
        (rc.ResOPGPD(0.2, 2000), 1e-6),
        (rc.ResPGPD(0.2, 2000), 1e-2),
        (natural_gradient()(0.2, 2000), 1e-3),
        (rc.ParametricPD(0.05, 1000, trajectories=8), 0.1),
    ],
    ids=["ResOPG-PD", "ResPG-PD", "a user's", "ParametricPD"],
)
def test_every_algorithm_takes_a_horizon(algorithm, error):
    problem, cost, over = seasons(), rc.QuadraticCost(1.0), {"alpha": [0.2, 0.5]}
    results = rc.sweep(problem, cost, algorithm, over=over, average=True, record_every=500)
    assert results.average_policy.dims == ("alpha", "time", "state", "action")
    assert_allclose(results.objective, rc.sweep(problem, cost, over=over).objective, atol=error)
    for run in (results.isel(alpha=0), results.isel(alpha=1)):
        assert run.policy[1, 0, 1] == 0
        assert_allclose(table_totals(problem, run.policy)[0, 0], run.reward_value)
        assert_allclose(table_totals(problem, run.average_policy)[0, 0], run.average_reward_value)


def test_data_that_does_not_change_is_stored_once():
    problem = seasons()
    assert problem.kernel.kernels.probabilities.shape == (2, 3, 2, 3)
    assert (problem.reward.shape, problem.utilities.shape) == ((4, 3, 2), (1, 3, 2))
    sizes = [
        sum(map(np.size, jax.tree.leaves(rc.problems.queue(50).replace(horizon=steps))))
        for steps in (2, 2000)
    ]
    assert sizes[0] == sizes[1]
    assert_allclose(problem.constraints.totals, 0.2 * (1 + 0.9 + 0.81 + 0.729))


def test_a_problems_own_tables_and_words_go_back_into_replace():
    random = np.random.default_rng(0)
    moves, reward = random_transitions(random, 3, 3), random.random((3, 3, 3))
    cube = rc.CMDP.from_arrays(moves, rc.by_step(reward), horizon=3)
    assert_array_equal(cube.replace(reward=2 * cube.reward).reward, 2 * reward)
    assert small("horizon").replace(horizon=None, discount=0.9).criterion == "discounted"
    bonus = np.eye(16)[15]
    assert_array_equal(lake(1, horizon=5, final_reward=bonus).final_reward, bonus)


def test_a_signal_by_transition_follows_each_steps_chances():
    stay, swap = scipy.sparse.eye_array(2, format="csr"), scipy.sparse.csr_array(1 - np.eye(2))
    moved = 1 - np.eye(2)[:, None]
    problem = rc.CMDP.from_arrays(rc.by_step([stay, swap, swap]), moved, horizon=3)
    assert_array_equal(problem.reward[:, 0, 0], [0, 1, 1])
    assert rc.solve(problem).objective == 2


def test_one_sweep_compares_criteria_and_resumes(tmp_path):
    base = small("long_run")
    problems = {
        "mean": base,
        "near": base.replace(discount=0.5, thresholds=base.thresholds),
        "3": base.replace(horizon=3, discount=1, thresholds=base.thresholds),
    }
    first, again = (rc.sweep(problems, rc.QuadraticCost(1.0), checkpoint=tmp_path) for _ in "12")
    assert first.identical(again)
    for name, problem in problems.items():
        alone, run = rc.solve(problem, rc.QuadraticCost(1.0)), first.sel(instance=name)
        assert_allclose(run.objective, alone.objective)
        assert_allclose(run.policy, np.broadcast_to(alone.policy, (3, 4, 3)), atol=1e-9)
    with pytest.raises(ValueError, match="another sweep"):
        rc.sweep(
            problems | {"mean": problems["3"].replace(horizon=2)},
            rc.QuadraticCost(1.0),
            checkpoint=tmp_path,
        )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ({}, "specify a criterion"),
        ({"long_run": True, "discount": 0.9}, "long-run average has no discount"),
        ({"long_run": True, "horizon": 3}, "long-run average has no horizon"),
        ({"horizon": 0}, "horizon is 0"),
        ({"horizon": 2 * 10**9}, "GB of memory"),
        ({"discount": 0.9, "final_reward": [1, 1]}, "needs a horizon"),
        ({"discount": 0.9, "reward": rc.by_step([[1, 2]])}, "needs a horizon"),
        ({"horizon": 3, "reward": rc.by_step([[1, 2]])}, "has 1 steps, but the horizon is 3"),
        ({"horizon": 3, "reward": np.ones((3, 2))}, "wrap it in by_step"),
        ({"horizon": 2, "reward": rc.by_step([[1, 2], [1, np.nan]])}, "step 1: reward"),
        ({"discount": 1, "constraints": {"c": rc.at_most([1, 0], 1, per_step=True)}}, "long_run"),
    ],
)
def test_bad_words_are_refused(words, message):
    with pytest.raises(ValueError, match=message):
        rc.CMDP.from_arrays(np.eye(2)[:, None], **{"reward": [0, 0]} | words)


def test_a_time_limit_offers_a_horizon():
    with pytest.raises(ValueError, match="Pass horizon=100"):
        rc.CMDP.from_gymnasium(gymnasium.make("FrozenLake-v1"), 1)
