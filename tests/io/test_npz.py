"""Models and whole problems as .npz files."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rescrl_jax as rc
from oracles import random_transitions

random = np.random.default_rng(0)
TABLE, (REWARD, COST) = random_transitions(random, 3, 2), random.normal(size=(2, 3, 2))
LABELLED = rc.CMDP.from_arrays(
    TABLE,
    REWARD,
    0.7,
    {
        "a/b": rc.at_most(COST, 2, per_step=True, scale="threshold"),
        "ü": rc.at_least(REWARD, -1, hard=True),
        "c": rc.at_least(COST, -9, scale=3),
    },
    [0.2, 0.8, 0],
    [[1, 0], [1, 1], [0, 1]],
    state_names=["NA", "007", "=1"],
    action_names="xy",
)


@pytest.mark.parametrize(
    "problem", [LABELLED, rc.problems.monitoring_grid(), rc.problems.garnet(200, constraints=0)]
)
def test_a_problem_saves_and_loads_whole(tmp_path, problem):
    rc.save_problem(problem, tmp_path / "problem.npz")
    jax.tree.map(assert_array_equal, rc.load_problem(tmp_path / "problem.npz"), problem)


def test_plain_arrays_are_a_model(tmp_path):
    path = tmp_path / "model.npz"
    np.savez(path, transitions=TABLE.swapaxes(0, 1), reward=REWARD, cost=COST)
    problem = rc.load_problem(
        path, discount=0.5, constraints=["cost<=1"], action_first=True, start=2
    )
    assert_allclose(problem.transition_matrix().toarray(), TABLE.reshape(6, 3))
    assert_array_equal(problem.utilities, [COST])
    assert_array_equal(problem.initial, [0, 0, 1])
    with pytest.raises(ValueError, match="no discount"):
        rc.load_problem(path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"transitions": np.array([{}], object)}, "Python objects"),
        ({"P": TABLE}, "no array 'transitions', only"),
        ({"transitions": TABLE, "format_version": 5}, "format version 5: upgrade"),
        ({"transitions": TABLE, "constraints": "[1]"}, "not as save_problem writes them"),
    ],
)
def test_bad_archives_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "model.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        rc.load_problem(tmp_path / "model.npz", discount=0.9)


def test_a_cut_file_and_one_that_unpacks_past_the_limit_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "model.npz"
    np.savez_compressed(path, transitions=np.zeros(10**6))
    monkeypatch.setenv("RESCRL_MEMORY_GB", "0.01")
    with pytest.raises(ValueError, match="its arrays would need about 0.03 GB"):
        rc.load_problem(path)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(ValueError, match="not a valid .npz"):
        rc.load_problem(path)
