"""A new kind of problem and a new direct solver need only their own code and a registry's entry."""

import dataclasses
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rescrl_jax as rc
from known_costs import State
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.core.host_certificate import Certifier
from rescrl_jax.core.kinds import registry
from rescrl_jax.core.kinds.kind import Kind
from rescrl_jax.core.methods import DirectSolver
from rescrl_jax.core.solution import Point
from rescrl_jax.model.constrained import Constrained, read_limits
from rescrl_jax.model.notes import Notes

STATIC = {"static": True}


@pytree
@dataclass(frozen=True)
class Dial(Constrained):
    """One number x is chosen. It earns `gain`·x, and x is limited."""

    gain: float
    _rules: tuple = field(metadata=STATIC)
    thresholds: np.ndarray
    _scales: np.ndarray

    criterion, horizon, notes = "dial", 1, Notes()

    @property
    def structure(self):
        return type(self), self._rules

    def unlabelled(self, samples=False):
        return self


class DialKind(Kind):
    serves = Dial

    def judge(self, subject, judging):
        x = subject.parameters
        return self.solution(judging.cost, self.problem.gain * x[0], x, subject.multiplier)

    def identity(self):
        return jax.tree.leaves(self.problem)


@pytree
@dataclass(frozen=True)
class Turn:
    steps: int = field(default=200, metadata=STATIC)

    def init(self, problem, cost, key):
        return State(*jnp.zeros((3, 1)))

    def step(self, problem, cost, state):
        slack = problem.thresholds - state.parameters
        multiplier, relaxation = cost.multiplier_step(state.multiplier, slack, 1.0)
        return State(state.parameters + 0.3 * (problem.gain - multiplier), relaxation, multiplier)

    def act(self, parameters, key, observation, step):
        return parameters


def test_a_new_kind_of_problem_is_solved_swept_and_resumed(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "KINDS", [*registry.KINDS, DialKind])
    dial, cost = Dial(2.0, *read_limits({"x": rc.at_most("x", 1.0)})), rc.QuadraticCost(1.0)
    assert_allclose(rc.solve(dial, cost, Turn()).parameters, 2)  # x = 1 + gain/2α
    options = {
        "over": {"alpha": [0.5, 1.0], "threshold.x": [1.0]},
        "record_every": 100,
        "checkpoint": tmp_path,
    }
    results = rc.sweep(dial, cost, Turn(), **options)
    assert_allclose(results.constraint_values.squeeze(), [3, 2])
    assert rc.sweep(dial, cost, Turn(), **options).identical(results)
    with pytest.raises(ValueError, match="another sweep"):
        rc.sweep(dataclasses.replace(dial, gain=3.0), cost, Turn(), **options)
    later = rc.sweep(dial, cost, Turn(0), over=options["over"], start=results)
    assert_allclose(later.parameters, results.parameters)
    with pytest.raises(ValueError, match="needs a tabular MDP, and a Dial is not one"):
        rc.solve(dial, cost)


@pytree
@dataclass(frozen=True)
class Myopic(DirectSolver):
    name, criteria = "Myopic", ("discounted",)

    def host_solver(self, problem, runs):
        def solve(problem, cost, myopic, dtype, watch):
            policy = np.eye(problem.num_actions)[problem.reward.argmax(axis=1)]
            zeros = np.zeros(len(problem.constraints))
            return Certifier()(problem, cost, Point(policy, zeros, zeros), 1e-9)

        return solve


def test_a_new_direct_solver_is_solved_traced_and_swept():
    problem = rc.CMDP.from_arrays(np.ones((1, 2, 1)), [[1.0, 3.0]], 0.5)
    assert rc.solve(problem, None, Myopic()).status == "CONVERGED"
    assert jax.jit(lambda p: rc.solve(p, None, Myopic()).reward_value)(problem) == 6
    results = rc.sweep(problem, None, [Myopic(), rc.Exact()], over={"discount": [0.5, 0.9]})
    assert_allclose(results.reward_value, [[6, 30]] * 2)
