"""What the loop promises an algorithm: few traces, its hooks, and no reading behind its back."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rescrl_jax as rc
from rescrl_jax.algorithms import registry
from rescrl_jax.core import loop
from rescrl_jax.core.certificate import certify
from rescrl_jax.linalg.dense import Dense
from rescrl_jax.model.precision import on_device
from rescrl_jax.model.scaled_cost import ScaledCost

STATIC = {"static": True}
COST = rc.QuadraticCost(0.5)


def one_state(name="u"):
    """A constraint's name is part of a program, so a new name is sure to be traced anew."""
    return rc.CMDP.from_arrays(
        [[[1.0], [1.0]]], [[1.0, 0.0]], 0.5, {name: rc.at_least([[0, 1]], 3)}
    )


PROBLEM = one_state()


class State(NamedTuple):
    policy: jax.Array
    relaxation: jax.Array
    multiplier: jax.Array
    # The built-in algorithms have fields of these names, with other meanings.
    evaluations: jax.Array
    warm_start: jax.Array


@dataclass(frozen=True)
class Counter:
    """Each step adds `rate` to λ and takes it from ξ."""

    rate: Any
    steps: int = field(metadata=STATIC)
    window: int = field(default=100, metadata=STATIC)

    def increment(self):
        return self.rate

    def init(self, problem, cost, key):
        policy = jnp.full(problem.reward.shape, 1 / problem.num_actions)
        return State(policy, jnp.zeros(1), jnp.zeros(1), jnp.int32(77), jnp.full(5, jnp.nan))

    def step(self, problem, cost, state):
        multiplier = state.multiplier + self.increment()
        return state._replace(multiplier=multiplier, relaxation=-multiplier)


def counter(**members):
    """A user's class: `Counter`, with these methods and attributes."""
    return jax.tree_util.register_dataclass(
        dataclass(frozen=True)(type("Own", (Counter,), members))
    )


def by_sweep(problem, cost, algorithm):
    return rc.sweep(problem, cost, algorithm, over={"discount": [float(problem.discount)]})


@pytest.fixture
def one_trace(monkeypatch):
    """A second trace of any part of the loop raises. The list names the parts that were traced."""
    chex.clear_trace_counter()
    monkeypatch.setattr("rescrl_jax.batching.cache.cache_folder", lambda: None)
    traced = []

    def limit(part):
        def noted(setup, *rest):
            traced.append(part.__name__)
            return part(setup, *rest)

        noted.__name__ = noted.__qualname__ = part.__name__
        return chex.assert_max_traces(noted, n=1)

    for part in (loop.start, loop.take_steps, loop.iterate_of):
        monkeypatch.setattr(loop, part.__name__, limit(part))
    return traced


@pytest.mark.parametrize("run", [rc.solve, by_sweep])
@pytest.mark.parametrize("kind", [rc.ResPGPD, rc.ResOPGPD, rc.ParametricPD, counter()])
def test_other_numbers_and_counts_trace_nothing(kind, run, one_trace):
    problem = one_state("traced once")
    assert run(problem, COST, kind(0.1, 20)).steps_taken == 20
    other = problem.replace(discount=0.8, thresholds=[1], reward=[[2, 0]])
    assert run(other, rc.QuadraticCost(3), kind(0.02, 7, window=3)).steps_taken == 7
    assert one_trace == ["start", "take_steps", "iterate_of"]


def test_other_numbers_trace_nothing_in_a_compiled_exact_solve(one_trace):
    problem = one_state("traced once")
    for threshold, alpha in ((3, 0.5), (4, 2.0)):
        costs = rc.QuadraticCost(jnp.array([alpha]))
        found = jax.vmap(rc.solve, (None, 0))(problem.replace(thresholds=[threshold]), costs)
        assert_allclose(found.relaxation, 2 - threshold)
    assert one_trace == ["start", "iterate_of"]


def at_least_five(self):
    if self.steps < 5:
        raise ValueError("too few steps")


READERS = {
    "a root": {"increment": lambda self: 1 / math.sqrt(self.steps)},
    "a branch": {"increment": lambda self: 0.5 if self.steps > 10 else 0.25},
    "a look-up": {"increment": lambda self: {9: 0.5}.get(self.steps, 0.25)},
    "the window": {"increment": lambda self: 1.0 if self.window == 9 else 2.0},
    "its own jit": {"increment": jax.jit(lambda self: self.rate / self.steps)},
    "a check": {"__post_init__": at_least_five},
}


@pytest.mark.parametrize(
    ("reader", "run"), [*((name, rc.solve) for name in READERS), ("a root", by_sweep)]
)
def test_an_algorithm_may_read_its_own_counts(reader, run):
    kind = counter(**READERS[reader])
    for steps in (9, 16):
        algorithm = kind(0.1, steps, steps)
        assert_allclose(run(PROBLEM, COST, algorithm).multiplier, steps * algorithm.increment())


@pytest.mark.parametrize(
    "algorithm",
    [rc.Exact(), rc.ResPGPD(0.1, 5), rc.ResOPGPD(0.1, 5), rc.ParametricPD(0.1, 5)],
    ids=lambda algorithm: algorithm.name,
)
def test_a_built_in_can_be_stepped_by_hand(algorithm):
    assert isinstance(PROBLEM.reward, np.ndarray)
    cost = rc.QuadraticCost({"u": 0.5})
    state = algorithm.init(PROBLEM, cost, None)
    for _ in range(5):
        state = algorithm.step(PROBLEM, cost, state)
    solution = rc.solve(PROBLEM, COST, algorithm)
    for name in ("policy", "relaxation", "multiplier"):
        assert_allclose(getattr(state, name), getattr(solution, name), atol=1e-9)


def test_the_loop_reads_no_field_that_a_hook_does_not_name():
    """This problem's kernel iterates, so it would take a guess."""
    problem = rc.problems.random_cmdp(states=33, actions=2)
    solution = rc.solve(problem, COST, counter()(0.1, 4))
    assert solution.steps_taken == 4
    assert_allclose(
        solution.reward_value, rc.evaluate_policy(problem, solution.policy).reward_value
    )


def test_hooks_set_the_work_the_average_and_the_tolerance():
    hooks = rc.Hooks(
        work=lambda state: state.evaluations,
        averaged=lambda state: state._replace(multiplier=2 * state.multiplier),
        values_guess=lambda state: jnp.zeros((1, 2)),
        tolerances=(100.0, 100.0),
    )
    hooked, plain = (
        rc.solve(PROBLEM, COST, kind(0.1, 5), average=True)
        for kind in (counter(hooks=hooks), counter())
    )
    assert (hooked.steps_taken, plain.steps_taken) == (77, 5)
    assert_allclose([hooked.average.multiplier, plain.average.multiplier], [[0.4], [0.2]])
    assert (hooked.status, plain.status) == (rc.Status.CONVERGED, rc.Status.NOT_CONVERGED)


def test_hooks_refuse_a_run_before_any_work():
    def check(algorithm):
        if algorithm.rate > 1:
            raise ValueError("rate must be at most 1")
        return algorithm

    for run in (rc.solve, rc.sweep):
        with pytest.raises(ValueError, match="rate must be at most 1"):
            run(PROBLEM, COST, counter(hooks=rc.Hooks(check=check))(2.0, 5))
        with pytest.raises(ValueError, match="GB"):
            run(PROBLEM, COST, counter(hooks=rc.Hooks(workspace=lambda *_: 10**15))(0.1, 5))


def test_a_direct_method_takes_no_steps():
    solution = rc.solve(PROBLEM, COST, counter(hooks=rc.Hooks(direct=True))(0.1, 5))
    assert (solution.steps_taken, solution.multiplier) == (0, 0)


@pytest.mark.parametrize("entry", registry.ALGORITHMS, ids=lambda entry: entry.label)
def test_the_registry_agrees_with_the_classes(entry):
    kind = entry.load()
    assert kind.__name__ == entry.class_name
    assert kind in (rc.Sampled, rc.Online) or kind.name == entry.label
    assert getattr(rc.baselines if "baselines" in entry.module else rc, entry.class_name) is kind
    assert registry.find(entry.label) is registry.find(entry.class_name) is entry


def test_shapes_are_checked_where_one_part_hands_arrays_to_another():
    problem, policy, one = on_device(PROBLEM), jnp.full((1, 2), 0.5), jnp.zeros(1)
    cost, criterion = ScaledCost.of(problem, COST), problem.evaluator

    class Careless(Dense):
        def solve(self, policy, discount, rhs, guess, transpose):
            return rhs[:, 0]

    careless = dataclasses.replace(criterion, transitions=Careless(jnp.ones((1, 2, 1))))
    for wrong in (
        lambda: certify(problem, cost, (policy.T, one, one), 1e-6),
        lambda: certify(problem, cost, (policy, one, jnp.zeros(2)), 1e-6),
        lambda: criterion.occupancy(policy.T),
        lambda: careless.occupancy(policy),
    ):
        with pytest.raises(AssertionError, match="but must have"):
            wrong()
