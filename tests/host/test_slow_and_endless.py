"""Chains that take astronomically long to mix, and episodes that could go on for ever."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import threadpoolctl
from numpy.testing import assert_allclose

import rescrl_jax as rc
from awkward import KINDS
from awkward_criteria import LongRunTwin, audit_all, table_totals
from awkward_extremes import EXTREMES
from oracles import random_transitions
from rescrl_jax.host.criteria.long_run import LongRunModel


def deterministic(successors, reward, **options):
    eye = np.eye(len(successors))
    return rc.CMDP.from_arrays(eye[successors], reward, initial=eye[0], **options)


def walk(up):
    """A walk on a line, and its stationary law, which detailed balance gives."""
    moves = scipy.sparse.diags_array([up[:-1], 1 - up[1:]], offsets=[1, -1]).toarray()
    law = np.append(0, np.cumsum(np.log(up[:-1] / (1 - up[1:]))))
    law = np.exp(law - law.max())
    return moves + np.diag(1 - moves.sum(axis=1)), law / law.sum()


@pytest.mark.parametrize("states", [30, 70, 100, 400])
@pytest.mark.parametrize("pulls", [(0.3, 0.8), (0.2, 0.7), (0.25, 0.75)])
def test_a_walk_between_two_wells_has_the_shares_of_detailed_balance(states, pulls):
    right = 1.0 * (np.arange(states) >= states // 2)
    moves, law = walk(np.where(right, pulls[1], pulls[0]))
    words = {"long_run": True, "constraints": {"right": rc.at_least(right, 0)}}
    problem = rc.CMDP.from_arrays(moves[:, None], right, initial=np.eye(states)[0], **words)
    only, solution = np.ones((states, 1)), rc.solve(problem)
    found = [rc.evaluate_policy(problem, only).reward_value, solution.objective]
    assert solution.status == rc.Status.CONVERGED
    assert_allclose([*found, *np.ravel(rc.attainable_range(problem))], law @ right, rtol=1e-10)
    assert_allclose(rc.occupancy_measure(problem, only)[:, 0], law, rtol=1e-10)


@pytest.mark.parametrize("rungs", [50, 100])
def test_of_two_ladders_that_are_hardly_ever_climbed_the_likelier_wins(rungs):
    """Each rung is climbed, or sends one back to pick a ladder again, 70 to 30."""
    end = 2 * rungs + 1
    moves, rung = np.zeros((end + 1, 1, end + 1)), np.arange(1, end)
    moves[0, 0, [1, rungs + 1]], moves[end, 0, end] = (0.7, 0.3), 1
    moves[rung, 0, 0] = moves[rung, 0, np.where(rung % rungs, rung + 1, end)] = 0.5
    eye = np.eye(end + 1)
    solution = rc.solve(rc.CMDP.from_arrays(moves, 0.5 * eye[rungs], 1, initial=eye[0]))
    assert solution.status == rc.Status.CONVERGED
    assert_allclose(solution.objective, 0.7, rtol=1e-12)


@pytest.mark.parametrize("seed", range(8))
def test_two_parts_that_are_linked_by_a_tiny_chance(seed):
    random, moves = np.random.default_rng(seed), np.zeros((6, 2, 6))
    moves[:3, :, :3], moves[3:, :, 3:] = (1 - 1e-10) * random.dirichlet(np.ones(3), (2, 3, 2))
    moves[:3, :, 3] = moves[3:, :, 0] = 1e-10
    reward, harm = random.random((2, 6, 2))
    limit = {"harm": rc.at_most(harm, harm.mean(), hard=True)}
    problem = rc.CMDP.from_arrays(moves, reward, long_run=True, constraints=limit)
    solution = rc.solve(problem)
    assert solution.status == rc.Status.CONVERGED
    assert_allclose(solution.objective, table_totals(problem, solution.policy)[0, 0], rtol=1e-9)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", EXTREMES)
def test_seeded_ones_reach_their_twins_optimum(name, kind):
    cases = [EXTREMES[name](seed, kind) for seed in (*range(7), 98)]
    others = [findings for _, findings in audit_all(cases, kind, "float64")[1]]
    # A loop that is best entered with a vanishing chance may be left unsolved, but never wrong.
    assert others == [["unsolved"]] * min(len(others), 2 * (name == "loops"))


def test_a_fair_coin_shares_the_time_between_two_states():
    left = {"left": rc.at_least([1, 0], 0.5, hard=True)}
    problem = deterministic([[0, 1], [1, 0]], [0, 1], constraints=left, long_run=True)
    solution = rc.solve(problem)
    assert solution.status == rc.Status.CONVERGED
    assert_allclose(table_totals(problem, solution.policy)[0], 0.5)


@pytest.mark.parametrize(
    ("earned", "kind", "threshold", "best"), [(3, rc.at_most, 4, 12), (-1, rc.at_least, 3, -3)]
)
def test_a_limit_says_how_often_a_loop_is_gone_round(earned, kind, threshold, best):
    loop = np.array([[1, 0], [0, 0]])
    limit = {"rounds": kind(loop, threshold, hard=True)}
    problem = deterministic([[0, 1], [1, 1]], earned * loop, discount=1, constraints=limit)
    solution = rc.solve(problem)
    assert solution.status == rc.Status.CONVERGED
    assert_allclose(solution.objective, best)
    assert_allclose(table_totals(problem, solution.policy)[0], [best, threshold])


def test_a_goal_that_must_be_reached_rules_out_waiting_for_free(tmp_path):
    words = {"discount": 1, "state_names": ["home", "goal"]}
    problem = deterministic([[0, 1], [1, 1]], [[0, -2], [0, 0]], **words)
    waiting = rc.solve(problem)
    assert waiting.objective == 0
    assert "such as state home. If it must reach a goal" in str(rc.report(problem, waiting))
    rc.save_problem(problem.replace(must_reach=["goal"]), tmp_path / "trip.npz")
    solution = rc.solve(rc.load_problem(tmp_path / "trip.npz"))
    assert (solution.status, solution.objective) == (rc.Status.CONVERGED, -2)
    assert_allclose(solution.policy[0], [0, 1])


def test_an_episode_on_a_symmetric_grid_randomises_in_two_states():
    grid = rc.problems.monitoring_grid(20, discount=0.99).replace(thresholds=[30, 30])
    pairs, actions = grid.reward.size, grid.num_actions
    blocks = [0.99 * grid.transition_matrix(), np.full((pairs, 1), 0.01)]
    moves = scipy.sparse.block_array([blocks, [None, np.ones((actions, 1))]], format="csr")
    reward, *signals = (np.pad(own, ((0, 1), (0, 0))) for own in (grid.reward, *grid.utilities))
    limits = {str(k): rc.at_least(own, 30, hard=True) for k, own in enumerate(signals)}
    solution = rc.solve(rc.CMDP.from_arrays(moves, reward, 1, limits, np.append(grid.initial, 0)))
    assert solution.status == rc.Status.CONVERGED
    assert_allclose(solution.objective, rc.solve(grid).objective, rtol=1e-9)
    assert (np.count_nonzero(solution.policy, axis=1) > 1).sum() <= 2


@pytest.mark.parametrize("successors", [1, 2], ids=["periodic", "random"])
@pytest.mark.parametrize("seed", range(8))
def test_a_loose_bound_on_the_long_run_is_above_the_optimum_and_within_its_margin(seed, successors):
    random, states = np.random.default_rng(seed), 30
    moves = random_transitions(random, states, 3, successors, reach=2)
    moves[:, 0] = np.roll(np.eye(states), 1, axis=1)  # so that every state reaches every other
    reward = random.normal(size=(states, 3))
    twin = LongRunTwin(moves, np.stack([reward] * 3), 1, None, None, False)
    best = -twin.highs(-twin.totals()[0])
    matrix = scipy.sparse.csr_array(moves.reshape(-1, states))
    program = LongRunModel(matrix, reward[..., None], np.ones(states), None).program
    first = program.evaluate(program.first_choice())
    optimal = program.evaluate(program.best_response(np.ones(1), first, 0).actions)
    for near in (first, optimal):
        for margin in (1e-3, 0.1, 10):
            assert -1e-9 <= program.best_response(np.ones(1), near, margin).bound - best <= margin


def test_blas_has_one_thread_whichever_thread_solves():
    seen = set()

    def watch(_):
        pools = threadpoolctl.threadpool_info()
        seen.update(own["num_threads"] for own in pools if own["user_api"] == "blas")

    with ThreadPoolExecutor(1) as pool:
        pool.submit(rc.solve, rc.problems.queue(50), progress=watch).result()
    assert seen == {1}
