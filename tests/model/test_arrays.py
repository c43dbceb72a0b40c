"""Making problems from arrays, and refusing bad ones."""

import tracemalloc

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import rescrl_jax as rc
from oracles import dense_values, random_transitions

random = np.random.default_rng(0)
TABLE, REWARD = random_transitions(random, 3, 2), random.normal(size=(3, 2))
BY_MOVE = random.normal(size=(3, 2, 3))


def build(**changes):
    return rc.CMDP.from_arrays(
        **{"transitions": TABLE, "reward": REWARD, "discount": 0.9} | changes
    )


def with_entry(array, index, value):
    array = array.copy()
    array[index] = value
    return array


FORMS = {
    "dense": (lambda x: x, False),
    "nested lists": (np.ndarray.tolist, False),
    "action first": (lambda x: x.swapaxes(0, 1), True),
    "sparse": (lambda x: scipy.sparse.coo_matrix(x.reshape(6, 3)), False),
    "sparse by action": (lambda x: [scipy.sparse.csr_array(x[:, a]) for a in range(2)], False),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_table_gives_the_same_problem(form):
    convert, action_first = FORMS[form]
    problem = build(transitions=convert(TABLE), reward=convert(BY_MOVE), action_first=action_first)
    assert_allclose(problem.transition_matrix().toarray(), TABLE.reshape(6, 3))
    assert_allclose(problem.reward, (TABLE * BY_MOVE).sum(axis=2))


def test_a_signal_by_state_serves_every_action():
    assert_array_equal(build(reward=[1, 2, 3]).reward, [[1, 1], [2, 2], [3, 3]])


def test_rounded_rows_are_renormalised():
    problem = build(transitions=np.full((3, 2, 3), 0.333333), initial=[0.3333] * 3)
    assert_allclose(problem.transition_matrix().toarray(), 1 / 3, rtol=1e-15)
    assert_allclose(problem.initial, 1 / 3, rtol=1e-15)


def test_what_an_unavailable_action_holds_is_ignored():
    mask = with_entry(np.ones((3, 2), bool), (1, 0), False)
    table, reward = with_entry(TABLE, (1, 0), np.nan), with_entry(REWARD, (1, 0), -np.inf)
    problem = build(transitions=table, reward=reward, action_mask=mask)
    assert problem.reward[1, 0] == 0
    assert problem.transition_matrix()[[2]].nnz == 0


def test_the_callers_arrays_are_neither_changed_nor_kept():
    table, reward = scipy.sparse.csr_array(np.full((6, 3), 0.333333)), REWARD.copy()
    problem = build(transitions=table, reward=reward)
    reward[:] = 0
    assert (table.data == 0.333333).all()
    assert_array_equal(problem.reward, REWARD)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transitions": with_entry(TABLE, (1, 0), 0.3)}, "state 1, action 0 sum to 0.9,"),
        ({"transitions": with_entry(TABLE, (1, 0), 0)}, "False in action_mask"),
        ({"transitions": with_entry(TABLE, (2, 1), [2, -1, 0])}, "2, action 1 to state 1 is -1"),
        ({"transitions": with_entry(TABLE, (0, 1, 2), np.nan)}, "to state 2 is nan"),
        ({"transitions": TABLE.swapaxes(0, 1)}, "pass action_first=True"),
        ({"transitions": scipy.sparse.csr_array((7, 3))}, r"must be \(S·A, S\)"),
        ({"transitions": [[[1], [1, 0]]]}, "transitions must be real numbers"),
        ({"reward": with_entry(REWARD, (2, 0), np.inf)}, "reward at state 2, action 0 is inf"),
        ({"reward": REWARD.T}, r"reward has shape \(2, 3\)"),
        ({"discount": 1.5}, r"discount is 1.5, but must be in \[0, 1\]"),
        ({"discount": -0.1}, "discount is -0.1"),
        ({"discount": np.nan}, "discount is nan"),
        ({"initial": [0.5, 0.4, 0]}, "the sum of initial is 0.9"),
        ({"initial": [2, -1, 0]}, r"initial\[1\] is -1"),
        ({"action_mask": [[1, 1], [0, 0], [1, 0]]}, "no action in state 1"),
        ({"state_names": "aab"}, "'a' more than once"),
        ({"state_names": "abc", "reward": [[0, 0], [0, np.nan], [0, 0]]}, "state 'b', action 1"),
        ({"constraints": [rc.at_least(REWARD, 1)]}, "constraints must map names"),
        ({"constraints": {"c": rc.at_most(REWARD, np.nan)}}, "threshold of 'c' is nan"),
        ({"constraints": {"c": rc.at_most(REWARD, 1, scale=0)}}, "scale of 'c' is 0"),
        ({"constraints": {"c": rc.at_most(REWARD, 0, scale="threshold")}}, "non-zero"),
        ({"constraints": {"c": rc.at_most([1, 2], 1)}}, "signal of 'c' has shape"),
    ],
)
def test_bad_input_names_its_cause_and_place(changes, message):
    with pytest.raises(ValueError, match=message):
        build(**changes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((rc.QuadraticCost(-1),), "alpha is -1"),
        ((rc.LinearCost([1, 2, 3]),), "one for each of the 2 constraints"),
        ((rc.QuadraticCost({"S1": 1}),), "no weight for 'S2'"),
        ((rc.QuadraticCost({"S1": 1, "S3": 1}),), "unknown constraint in alpha: 'S3'"),
        ((rc.CustomCost(lambda x: x + 1),), r"fn\(0\)"),
        ((0.1,), "must be a QuadraticCost"),
        ((None, rc.Exact), "must be an object with `init`"),
        ((None, rc.ResPGPD(-0.1, 10)), "step_size is -0.1"),
        ((None, rc.ResPGPD(0.1, 2.5)), "steps is 2.5"),
        ((None, rc.ResOPGPD(0.1, 10, schedule=0.5)), "must be an optax schedule"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        rc.solve(rc.problems.three_locations(), *arguments)


def test_replace_works_in_the_users_signs():
    problem = build(constraints={"a": rc.at_least(REWARD, 1), "b": rc.at_most(REWARD, 2)})
    changed = problem.replace(utilities={"b": [1, 2, 3]}, thresholds={"b": 5}, discount=0.5)
    assert_array_equal(changed.utilities, [REWARD, [[1, 1], [2, 2], [3, 3]]])
    assert_array_equal(changed.thresholds, [1, 5])
    assert (changed.discount, problem.discount) == (0.5, 0.9)
    with pytest.raises(ValueError, match="unknown constraint in thresholds: 'c'"):
        problem.replace(thresholds={"c": 1})


def test_a_stack_pads_problems_without_changing_their_values():
    problems = [rc.problems.random_cmdp(0, states=s, actions=a) for s, a in ((2, 3), (4, 2))]
    stacked = rc.stack(problems)
    uniform = stacked.action_mask / stacked.action_mask.sum(-1, keepdims=True)
    found = jax.vmap(rc.evaluate_policy)(stacked, uniform).reward_value
    for problem, value in zip(problems, found, strict=True):
        policy = np.full(problem.reward.shape, 1 / problem.num_actions)
        assert_allclose(value, problem.initial @ dense_values(problem, policy)[0][:, 0])
    with pytest.raises(ValueError, match="They must be the same"):
        rc.stack([problems[0], rc.problems.three_locations()])


def test_a_sparse_problem_is_never_made_dense():
    tracemalloc.start()
    problems = rc.problems.garnet(20_000), rc.problems.monitoring_grid(150)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [problem.kernel.kind for problem in problems] == ["sparse", "sparse"]
    # Even an S×S array of single bytes would pass this.
    assert peak < 20_000**2


def test_a_problem_past_the_memory_limit_is_refused_before_it_is_made(monkeypatch):
    monkeypatch.setenv("RESCRL_MEMORY_GB", "1")
    with pytest.raises(ValueError, match="1,000,000,000 states.*the limit is 1.00 GB"):
        rc.problems.garnet(10**9)


def test_garnet_is_seeded_and_has_distinct_successors():
    first, again, other = (rc.problems.garnet(40, seed=s).transition_matrix() for s in (1, 1, 2))
    assert (np.diff(first.indptr) == 5).all()
    assert (first != again).nnz == 0 < (first != other).nnz


def test_the_grid_has_three_areas_of_twelve_cells():
    grid = rc.problems.monitoring_grid()
    assert [np.count_nonzero(x[:, 0]) for x in (grid.reward, *grid.utilities)] == [12, 12, 12]


@pytest.mark.parametrize(("states", "actions"), [(6, 3), (3, 3), (2, 4), (3, 1), (1, 2), (1, 1)])
def test_a_sparse_table_by_state_and_action_reads_as_a_dense_one(states, actions):
    table = np.full((states, actions, states), 1 / states)
    reward = np.arange(1.0, 1 + states * actions).reshape(states, actions)
    sparse = scipy.sparse.csr_matrix(reward)
    problem = rc.CMDP.from_arrays(table, sparse, 0.9, {"c": rc.at_most(2 * sparse, 1)})
    assert_array_equal([problem.reward, *problem.utilities], [reward, 2 * reward])
    other = problem.replace(reward=3 * sparse, utilities=[4 * sparse])
    assert_array_equal([other.reward, *other.utilities], [3 * reward, 4 * reward])


def test_vectors_masks_and_policies_may_be_sparse():
    mask, sparse = with_entry(np.ones((3, 2)), (1, 0), 0), scipy.sparse.csr_array
    problem = build(
        reward=sparse([[1], [0], [3]]), initial=sparse([[0, 1, 0]]), action_mask=sparse(mask)
    )
    assert_array_equal(problem.reward, [[1, 1], [0, 0], [3, 3]])
    assert_array_equal(problem.initial, [0, 1, 0])
    assert_array_equal(problem.action_mask, mask)
    policy = np.array([[1.0, 0], [0, 1], [0, 1]])
    earned = rc.evaluate_policy(problem, sparse(policy)).reward_value
    assert_allclose(earned, dense_values(problem, policy)[0][1, 0])
    with pytest.raises(ValueError, match=r"\(3, 2\) by state and action, or \(6, 3\) by trans"):
        build(reward=sparse(REWARD.T))


@pytest.mark.parametrize("dust", [-2.2e-16, -1.2e-7])
def test_a_probability_that_rounding_made_negative_is_zero(dust):
    row = [0.25, 0.75 - dust, dust]
    table = with_entry(TABLE, (0, 0), row)
    for transitions in (table, scipy.sparse.csr_array(table.reshape(6, 3))):
        problem = build(transitions=transitions, initial=row)
        first = problem.transition_matrix().toarray()[0]
        for read in (first, problem.initial, build().replace(initial=row).initial):
            assert_allclose(read, [0.25, 0.75, 0], rtol=1e-6, atol=0)
    earned = rc.evaluate_policy(problem, [[1 - dust, dust]] * 3).reward_value
    assert_allclose(earned, rc.evaluate_policy(problem, [[1, 0]] * 3).reward_value)
    with pytest.raises(ValueError, match="is -1e-05, but must be 0 or more"):
        build(initial=[0.25, 0.75, -1e-5])


@pytest.mark.parametrize("table", [REWARD[:, 0], REWARD, BY_MOVE], ids=np.ndim)
def test_an_infinite_signal_points_to_the_action_mask(table):
    forbidden = with_entry(table, (1,) * table.ndim, -np.inf)
    for make in (build, build().replace):
        with pytest.raises(ValueError, match="is -inf, .*action_mask"):
            make(reward=forbidden)
    with pytest.raises(ValueError, match="'c'.* is inf, .*action_mask"):
        build(constraints={"c": rc.at_most(-forbidden, 1)})
