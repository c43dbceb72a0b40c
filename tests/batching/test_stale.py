"""No stored program, program in memory or checkpoint outlives a change in what it computed."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from numpy.testing import assert_allclose

import rescrl_jax as rc
from known_costs import Idle
from notebooks import PROBLEM
from processes import forget, run_python
from rescrl_jax.batching import cache
from rescrl_jax.batching.traces import Trace
from rescrl_jax.model.environment import code_of

HORIZON = 5


def paying(reward):
    """An environment whose state counts the steps, each of which earns `reward(state)`."""

    def step(key, state, action):
        return state, state + 1, {"reward": reward(state)}, False

    start = jnp.int32(0), jnp.int32(0)
    return rc.Environment(lambda key: start, step, actions=1, horizon=HORIZON)


def looking_up(table):
    return paying(lambda state: jnp.take(table, state))


def earned(task):
    return rc.solve(task, None, Idle()).reward_value, rc.sweep(task, None, Idle()).reward_value


@pytest.mark.parametrize("module", [np, jnp])
def test_a_large_constant_is_in_a_stored_programs_key(folder, module):
    for pay in (1.0, 7.0):
        forget()
        assert_allclose(earned(looking_up(module.full(300, pay))), HORIZON * pay)


def test_a_program_keeps_its_own_copy_of_a_constant(folder):
    table = np.ones(3000)
    task = looking_up(table)
    assert_allclose(earned(task), 5)
    table[:] = 7
    assert_allclose(earned(task), 35)
    assert_allclose(earned(looking_up(np.ones(3000))), 5)


def test_a_schedule_follows_its_table(folder):
    for rate in (1.0, 3.0):
        rates = jnp.full(300, rate)
        method = rc.ResPGPD(0.5, 1, schedule=lambda step, rates=rates: rates[step])
        assert_allclose(rc.solve(PROBLEM, None, method).multiplier, 0.5 * rate)


def test_a_checkpoint_of_another_large_constant_is_refused(tmp_path):
    rc.sweep(looking_up(np.ones(300)), None, Idle(), checkpoint=tmp_path)
    with pytest.raises(ValueError, match="another sweep"):
        rc.sweep(looking_up(np.full(300, 7.0)), None, Idle(), checkpoint=tmp_path)


def test_a_changed_batching_rule_is_followed(folder):
    own = SimpleNamespace(pay=1.0)
    reward = jax.custom_batching.custom_vmap(lambda state: state.astype(float))
    reward.def_vmap(lambda size, batched, state: (jnp.full(size, own.pay), True))
    for own.pay in (1.0, 7.0):
        assert_allclose(rc.solve(paying(reward), None, Idle()).reward_value, HORIZON * own.pay)
    assert not list(folder.iterdir())


def test_a_changed_derivative_rule_is_followed():
    own = SimpleNamespace(slope=1.0)
    factor = jax.custom_jvp(lambda step, rate: rate)
    factor.defjvp(lambda inputs, changes: (inputs[1], own.slope * changes[1]))

    def multiplier(rate):
        schedule = rc.Schedule(lambda step, rate: factor(step, rate), rate=rate)
        return rc.solve(PROBLEM, None, rc.ResPGPD(0.5, 1, schedule=schedule)).multiplier[0]

    for own.slope in (1.0, 3.0):
        assert_allclose(jax.grad(multiplier)(1.0), 0.5 * own.slope)


def test_runs_that_call_python_are_not_taken_from_a_checkpoint(tmp_path):
    own = SimpleNamespace(pay=1)

    def in_python(state):
        return np.full(np.shape(state), own.pay, np.float32)

    shape = jax.ShapeDtypeStruct((), np.float32)
    task = paying(
        lambda state: jax.pure_callback(in_python, shape, state, vmap_method="expand_dims")
    )
    assert rc.sweep(task, None, Idle(), checkpoint=tmp_path).reward_value == 5
    own.pay = 100
    with pytest.warns(UserWarning, match="made again"):
        assert rc.sweep(task, None, Idle(), checkpoint=tmp_path).reward_value == 500


def test_code_is_recognised_without_lowering_it_for_any_platform(tmp_path, monkeypatch):
    """With a GPU as the backend, JAX cannot lower a print or a callback for the CPU."""

    def noisy(state):
        jax.debug.print("{}", state)
        return 1.0

    with monkeypatch.context() as patched:
        patched.setattr(jax.stages.Traced, "lower", None)
        assert code_of(paying(noisy)).digest == code_of(paying(noisy)).digest is not None


def test_a_primitive_of_the_users_has_no_digest():
    own = Primitive("own")
    own.def_abstract_eval(lambda x: x)
    assert Trace(own.bind, 1.0).digest is None


DIGESTS = """
import json, jax, optax, rescrl_jax as rc
from rescrl_jax.algorithms.recognition import key_of_run
from rescrl_jax.core.recording import Recording
from rescrl_jax.model.environment import code_of
cost = rc.CustomCost(lambda x: jax.nn.softplus(x) - jax.nn.softplus(0.0))
runs = [
    (rc.problems.tracking().unlabelled(), cost, rc.ResPPO()),
    (rc.problems.monitoring_grid(5).unlabelled(), cost, rc.ParametricPD(0.1, 5, trajectories=2)),
]
keys = [key_of_run(run) for run in runs]
print(json.dumps([repr(keys), code_of(runs[0][0]).digest]))
"""


def test_a_digest_is_the_same_in_every_process(tmp_path):
    first, second = (run_python(DIGESTS, tmp_path, PYTHONHASHSEED=seed) for seed in "12")
    assert first == second
    assert " at 0x" not in first[0]
    assert first[1] is not None


def test_only_our_own_files_are_evicted_or_cleared(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 4500)
    (folder / "data").mkdir(parents=True, mode=0o700)
    users_files = [folder / ("a" * 40), tmp_path / ".state-of-the-art", tmp_path / ".chunk-notes"]
    for path in users_files:
        path.write_bytes(bytes(5000))
    for key in "abcde":
        cache.write_entry(key, bytes(1000))
    assert len(list(folder.iterdir())) == 2 + 4
    rc.sweep(PROBLEM, checkpoint=tmp_path)
    assert all(path.exists() for path in users_files)
