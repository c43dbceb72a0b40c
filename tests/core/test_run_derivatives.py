"""Derivatives through the steps of iterative methods, against finite differences."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import rescrl_jax as rc
from manual import natural_gradient
from structures import SWEPT, make

PROBLEM, COST, STEPS = make("tiny", seed=1), rc.QuadraticCost(0.1), 14
METHOD = rc.ResOPGPD(0.01, STEPS)


def differences(function, at, direction, size=1e-6):
    above, below = (function(at + sign * size * direction) for sign in (1, -1))
    return (above - below) / (2 * size)


def assert_gradient_is_right(function, point):
    """Along a random direction in each part of the point."""
    flat, unravel = ravel_pytree(point)
    gradient = jax.jit(jax.grad(function))(point)
    of_flat = jax.jit(lambda flat: function(unravel(flat)))
    random = np.random.default_rng(0)
    for name in point:
        direction = jax.tree.map(np.zeros_like, point)
        direction[name] = random.normal(size=np.shape(point[name]))
        if name in ("policy", "transitions"):  # whose rows must go on summing to 1
            direction[name] -= direction[name].mean(axis=-1, keepdims=True)
        expected = differences(of_flat, flat, ravel_pytree(direction)[0])
        assert abs(expected) > 1e-5, name
        assert_allclose(np.sum(gradient[name] * direction[name]), expected, 1e-5, err_msg=name)


def outcome(solution):
    return solution.objective + solution.multiplier.sum() + jnp.sum(solution.policy**2)


def out_of_reach(problem):
    return problem.replace(thresholds=[20.0])


def test_a_hessian_goes_through_the_projection_in_a_scan():
    def turn(c, _):
        return jnp.sum(rc.project_simplex(jnp.stack([c, -c])) ** 2) / 4, None

    # Inside the simplex a turn is c ← (1/2 + 2c²)/4.
    def closed_form(c):
        for _ in range(3):
            c = 1 / 8 + c**2 / 2
        return c

    found = jax.hessian(lambda c: lax.scan(turn, c, length=3)[0])(0.1)
    assert_allclose(found, jax.hessian(closed_form)(0.1))
    assert_allclose(found, 0.01885, atol=5e-6)


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_steps_taken_by_hand_have_derivatives(derivative):
    @jax.jit
    def after_steps(size):
        method, problem = rc.ResOPGPD(size, 3), out_of_reach(PROBLEM)
        state = method.init(problem, COST, None)
        state, _ = lax.scan(lambda s, _: (method.step(problem, COST, s), None), state, length=3)
        return state.multiplier.sum() + jnp.sum(state.policy**2)

    assert_allclose(derivative(after_steps)(0.02), differences(after_steps, 0.02, 1), 1e-6)


def test_a_gradient_goes_through_solve():
    def objective(size):
        return rc.solve(PROBLEM, COST, rc.ResOPGPD(size, STEPS)).objective

    value, slope = jax.value_and_grad(objective)(0.02)
    assert_allclose(value, objective(0.02), 1e-12)
    assert_allclose(slope, differences(objective, 0.02, 1), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("structure", [*SWEPT, "horizon"])
def test_every_kernel_has_derivatives_in_every_number(structure):
    problem = make("tiny" if structure == "horizon" else structure, seed=1)
    point = {"reward": problem.reward, "utilities": problem.utilities, "thresholds": [20.0]}
    if structure == "horizon":
        problem = problem.replace(horizon=5)
    else:
        point["discount"] = 0.9
    if structure in ("tiny", "panels"):
        point["transitions"] = (
            problem.transition_matrix().toarray().reshape(*problem.reward.shape, -1)
        )
    numbers = list(point)
    point |= {"step_size": 0.01, "alpha": 0.1, "multiplier": [0.3]}
    point["policy"] = rc.first_policy(problem)

    def function(point):
        changed = problem.replace(**{name: point[name] for name in numbers})
        start = types.SimpleNamespace(**point, relaxation=jnp.array([-0.5]))
        method = rc.ResOPGPD(point["step_size"], STEPS)
        return outcome(rc.solve(changed, rc.QuadraticCost(point["alpha"]), method, start=start))

    assert_gradient_is_right(function, {name: jnp.asarray(part) for name, part in point.items()})


METHODS = [
    rc.ResPGPD,
    rc.ParametricPD,
    *(getattr(rc.baselines, name) for name in rc.baselines.__all__ if "PPO" not in name),
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*METHODS, natural_gradient()], ids=lambda kind: kind.__name__)
def test_every_method_has_derivatives(kind):
    def function(point):
        cost, method = rc.QuadraticCost(point["alpha"]), kind(point["step_size"], STEPS)
        return outcome(rc.solve(out_of_reach(PROBLEM), cost, method))

    assert_gradient_is_right(function, {"step_size": 0.01, "alpha": 0.1})


@pytest.mark.slow
@pytest.mark.parametrize(
    "cost_of",
    [
        rc.LinearCost,
        lambda alpha: rc.QuadraticCost(1000 * alpha),
        lambda alpha: rc.CustomCost(lambda x: jnp.sum(x**2 + x**4), 1000 * alpha),
        lambda alpha: rc.CustomCost(lambda x: alpha * jnp.sum(x**2)),
    ],
    ids=["linear", "proximal", "custom", "closure"],
)
def test_every_cost_has_derivatives(cost_of):
    def function(point):
        return outcome(rc.solve(out_of_reach(PROBLEM), cost_of(point["alpha"]), METHOD))

    assert_gradient_is_right(function, {"alpha": 0.1})


@pytest.mark.slow
def test_the_certificate_the_history_and_the_average_have_derivatives():
    def function(point):
        method = dataclasses.replace(METHOD, step_size=point["step_size"])
        found = rc.solve(out_of_reach(PROBLEM), COST, method, record_every=4, average=True)
        return found.gap + found.history.gap.sum() + found.average.objective

    assert_gradient_is_right(function, {"step_size": 0.01})


@pytest.mark.slow
def test_adam_has_derivatives_where_a_state_is_never_visited():
    problem = out_of_reach(PROBLEM).replace(horizon=3, initial=[1, 0, 0])

    def function(point):
        return rc.solve(problem, COST, rc.ParametricPD(point["rate"], STEPS)).objective

    assert_gradient_is_right(function, {"rate": 0.05})


@pytest.mark.slow
def test_a_batch_of_hessians():
    def function(point):
        method = rc.ResOPGPD(point[0], STEPS)
        return outcome(rc.solve(out_of_reach(PROBLEM), rc.QuadraticCost(point[1]), method))

    points = jnp.array([[0.01, 0.1], [0.005, 0.3]])
    gradients = jax.jit(jax.vmap(jax.jacfwd(function)))
    hessians = jax.jit(jax.vmap(jax.hessian(function)))(points)
    for axis, direction in enumerate(np.eye(2)):
        expected = differences(gradients, points, direction[None], size=1e-7)
        assert_allclose(hessians[:, axis], expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize(
    "method",
    [rc.Sampled(METHOD, 2, 5), rc.Online(METHOD), rc.Deterministic()],
    ids=lambda m: m.name,
)
def test_a_method_with_no_derivative_says_so_and_can_be_held_constant(method, derivative):
    def objective(alpha):
        return rc.solve(out_of_reach(PROBLEM), rc.QuadraticCost(alpha), method).objective

    with pytest.raises(NotImplementedError, match="cannot be differentiated"):
        derivative(objective)(0.1)
    held = derivative(lambda alpha: alpha * objective(lax.stop_gradient(alpha)))
    assert_allclose(held(0.1), objective(0.1))
    held = jax.jit(derivative(lambda alpha: alpha * lax.stop_gradient(objective(alpha))))
    assert_allclose(held(0.1), objective(0.1))
