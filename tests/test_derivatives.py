"""`jax.grad` of the optimum, against finite differences."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rescrl_jax as rc
from oracles import random_transitions

random = np.random.default_rng(0)
TABLE, (REWARD, GAIN, HARM) = random_transitions(random, 4, 3), random.uniform(size=(3, 4, 3))
PROBLEM = rc.CMDP.from_arrays(
    TABLE,
    REWARD,
    0.9,
    {"gain": rc.at_least(GAIN, 9), "harm": rc.at_most(HARM, 0.1, per_step=True, scale="threshold")},
)
POINT = {
    "alpha": np.array([0.3, 0.1]),
    "thresholds": np.array([9, 0.1]),
    "reward": REWARD,
    "utilities": np.array([GAIN, HARM]),
    "discount": np.array(0.9),
}


def solved(point, algorithm=None):
    changes = {name: value for name, value in point.items() if name != "alpha"}
    return rc.solve(PROBLEM.replace(**changes), rc.QuadraticCost(point["alpha"]), algorithm)


value_and_gradient = jax.jit(jax.value_and_grad(lambda point: solved(point).objective))


@pytest.mark.parametrize("name", POINT)
def test_the_gradient_matches_finite_differences(name):
    direction = np.random.default_rng(1).normal(size=POINT[name].shape)
    above, below = (
        value_and_gradient(POINT | {name: np.asarray(POINT[name] + step * direction)})[0]
        for step in (1e-6, -1e-6)
    )
    slope = np.sum(value_and_gradient(POINT)[1][name] * direction)
    assert abs(slope) > 1e-3
    assert_allclose(slope, (above - below) / 2e-6, rtol=1e-5)


def test_an_unsupported_derivative_raises():
    with pytest.raises(NotImplementedError, match="not the relaxation of Exact"):
        jax.jit(jax.grad(lambda point: solved(point).relaxation[0]))(POINT)
    with pytest.raises(NotImplementedError, match="not the objective of ResPG-PD"):
        jax.jit(jax.grad(lambda point: solved(point, rc.ResPGPD(0.1, 0)).objective))(POINT)
    with pytest.raises(NotImplementedError, match="transitions"):
        jax.jit(jax.grad(lambda p: rc.solve(rc.CMDP.from_arrays(p, REWARD, 0.9)).objective))(TABLE)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jit(lambda point: jax.jvp(lambda at: solved(at).objective, (point,), (point,)))(POINT)
