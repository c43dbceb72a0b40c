"""A compiled program serves only the code that it was made for."""

import dataclasses
import itertools

import jax
import numpy as np
from numpy.testing import assert_allclose

import rescrl_jax as rc
from rescrl_jax.batching.user_code import code_of

PROBLEM = rc.CMDP.from_arrays([[[1.0]]], [0.0], 0.5, {"u": rc.at_least([0.0], 1)})
CELL = """
from dataclasses import dataclass, field
from typing import NamedTuple
import jax, jax.numpy as jnp

class State(NamedTuple):
    policy: jax.Array
    relaxation: jax.Array
    multiplier: jax.Array

def helper(): return RATE

@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mine:
    steps: int = field(metadata={"static": True})
    def init(self, problem, cost, key): return State(jnp.ones((1, 1)), jnp.zeros(1), jnp.zeros(1))
    def step(self, problem, cost, state): return state._replace(multiplier=jnp.ones(1) * ANSWER)
"""


def notebook(answer, **names):
    names["__name__"] = __name__
    exec(CELL.replace("ANSWER", str(answer)), names)
    return names


def test_a_class_defined_again_runs_its_new_code():
    for answer in (1, 2):
        algorithm = notebook(answer)["Mine"](1)
        assert rc.solve(PROBLEM, None, algorithm).multiplier == answer
        assert rc.sweep(PROBLEM, None, algorithm, batch_size=1).multiplier == answer
    # JAX's own structures are equal here, and it mixes them up only when their hashes collide.
    assert len({code_of(notebook(1)["Mine"](1)) for _ in range(40)}) == 40


def test_an_edited_helper_constant_or_method_is_compiled_again():
    names = notebook("helper()", RATE=1)
    algorithm = names["Mine"](1)
    keys = [code_of(algorithm)]
    assert rc.solve(PROBLEM, None, algorithm).multiplier == 1
    for edit in ("RATE = 2", "def helper(): return 3 * RATE", "Mine.init = lambda *_: None"):
        exec(edit, names)
        keys.append(code_of(algorithm))
        if "RATE = 2" in edit:
            assert rc.solve(PROBLEM, None, algorithm).multiplier == 2
    assert len(set(keys)) == 4
    assert code_of(names["Mine"](1)) == keys[-1]


def test_a_cost_that_reads_a_changed_variable_is_compiled_again():
    weight = 1.0
    cost = rc.CustomCost(lambda x: weight * x**2)
    assert_allclose(rc.solve(PROBLEM, cost).objective, -1)
    weight = 3.0
    assert_allclose(rc.solve(PROBLEM, cost).objective, -3)


def test_a_changed_array_counts_but_a_functions_own_tally_does_not():
    weights, log, calls = np.ones(1), [], 0

    def weighted(x):
        return weights * x**2

    def counting(x):
        nonlocal calls
        calls += 1
        log.append(x)
        return x**2 if calls else unset

    before = [code_of(rc.CustomCost(fn)) for fn in (weighted, counting)]
    weights[0] = counting(2.0)
    after = [code_of(rc.CustomCost(fn)) for fn in (weighted, counting)]
    assert (before[0] == after[0], before[1] == after[1]) == (False, True)
    unset = None


def test_no_two_built_in_classes_have_the_same_structure():
    made = [rc.QuadraticCost(1.0), rc.LinearCost(1.0), rc.Exact(1.0), rc.NoRelaxation()]
    made += [rc.ResPGPD(1.0, 1), rc.ResOPGPD(1.0, 1), rc.ParametricPD(1.0, 1), PROBLEM]
    for one, other in itertools.combinations(made, 2):
        assert jax.tree.structure(one) != jax.tree.structure(other)
    for own in made:
        fields = [field.name for field in dataclasses.fields(own)]
        twin = dataclasses.make_dataclass("Twin", fields, frozen=True)
        static = [f.name for f in dataclasses.fields(own) if f.metadata.get("static")]
        jax.tree_util.register_dataclass(twin, [f for f in fields if f not in static], static)
        copy = twin(*(getattr(own, name) for name in fields))
        assert jax.tree.structure(copy) != jax.tree.structure(own)
