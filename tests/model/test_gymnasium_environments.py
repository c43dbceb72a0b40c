"""`Environment.from_gymnasium`, against values that are plain by hand."""

import functools
import multiprocessing
import subprocess
import sys
import threading

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import gyms
import rescrl_jax as rc
from rescrl_jax.batching.pace import Pace
from rescrl_jax.batching.python_code import description_of
from rescrl_jax.cli.main import app
from rescrl_jax.model.environment import code_of
from rescrl_jax.sweeps import saving

KEY = jax.random.PRNGKey(0)
TINY = {"environments": 4, "rollout": 4, "epochs": 1, "minibatches": 1, "width": 4}


def workshop(make=gyms.Workshop, **changes):
    options = {"horizon": 4, "constraints": ["heat<=1"], "evaluation_episodes": 8, "workers": 0}
    return rc.Environment.from_gymnasium(make, **options | changes)


def work_twice(key, observation, step):
    return (step < 2).astype(jnp.int32)


@pytest.mark.parametrize(
    ("make", "signal"), [(lambda: gyms.Workshop(3.0), "Heat"), (lambda: gyms.SixParts(3.0), "cost")]
)
def test_signals_come_from_info_or_from_a_six_part_step(make, signal):
    found = workshop(make, constraints=[f"{signal}<=1"], horizon=10).evaluate(work_twice, KEY, 3)
    assert_array_equal(found.episode_rewards, [2, 2, 2])
    assert_array_equal(found.episode_constraint_values, [[6]] * 3)
    assert_array_equal(found.episode_lengths, [4] * 3)  # where it is truncated


def test_a_worker_sees_a_variable_that_was_set_after_its_module_was_imported(monkeypatch):
    task = workshop(workers=1)
    monkeypatch.setattr(gyms, "WAGE", 5.0)
    assert task.evaluate(work_twice, KEY, 2).reward_value == 10


def test_a_registered_id_has_the_values_of_its_own_model():
    policy = np.full((16, 4), 0.25)
    model = rc.CMDP.from_gymnasium(gymnasium.make("FrozenLake-v1"), horizon=100, discount=1)
    exact = rc.evaluate_policy(model, policy[: model.num_states]).reward_value
    task = rc.Environment.from_gymnasium("FrozenLake-v1", workers=0)
    found = task.evaluate(lambda key, cell, step: jax.random.randint(key, (), 0, 4), KEY)
    assert task.horizon == 100
    assert abs(found.reward_value - exact) < 4 * found.reward_error < exact


@pytest.mark.slow
def test_workers_share_the_copies_and_change_no_number():
    used = workshop(constraints=["process<=0"], workers=2).evaluate(work_twice, KEY, 4)
    assert len(set(used.episode_constraint_values[:, 0].tolist())) == 2
    over, method = {"seed": [0, 1]}, rc.ResPPO(64, **TINY)
    here, apart = (rc.sweep(workshop(workers=n), None, method, over=over) for n in (0, 2))
    assert_array_equal(here.parameters, apart.parameters)
    assert not np.array_equal(*here.parameters)
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_an_exception_arrives_as_it_was_raised_and_the_checkpoint_resumes(tmp_path, monkeypatch):
    jam = tmp_path / "jam"
    monkeypatch.setenv("JAM_FILE", str(jam))
    monkeypatch.setattr(saving, "SECONDS_BETWEEN", 0)
    monkeypatch.setattr(Pace, "note", lambda *_: None)  # so that each call takes one step
    task, records = workshop(gyms.Jamming, workers=1), []
    run = functools.partial(
        rc.sweep, task, None, rc.ResPPO(160, **TINY), record_every=1, checkpoint=tmp_path / "kept"
    )
    first = run(over={"seed": [0]})
    with pytest.raises(gyms.Jam, match="the press has jammed") as raised:
        run(over={"seed": [0, 1]}, callback=lambda record: record["step"] == 6 and jam.touch())
    assert raised.value.code == 7
    assert "gyms.py" in raised.value.__notes__[0]

    jam.unlink()
    resumed = run(over={"seed": [0, 1]}, callback=records.append)
    assert [(record["seed"], record["step"]) for record in records] == [
        (1, 7),
        (1, 8),
        (1, 9),
        (1, 10),
    ]
    assert_array_equal(resumed.parameters[0], first.parameters[0])
    assert resumed.history_reward_value.notnull().all()
    assert (resumed.history_constraint_spent.diff("step") <= 16).all()

    jam.touch()
    with pytest.raises(gyms.Jam):
        task.evaluate(work_twice, KEY)


@pytest.mark.slow
def test_a_checkpoint_is_not_used_for_an_edited_environment(tmp_path):
    def task(threshold, **options):
        class Overheating(gymnasium.Wrapper):
            def step(self, action):
                *others, info = self.env.step(action)
                return *others, {"heat": float(info["heat"] > threshold)}

        return workshop(lambda: Overheating(gyms.Workshop()), **options)

    method, seen = rc.ResPPO(16, **TINY), []
    rc.sweep(task(5), None, method, checkpoint=tmp_path)
    rc.sweep(task(5), None, method, checkpoint=tmp_path, progress=lambda *at: seen.append(at))
    assert seen[0] == (1, 1)
    with pytest.raises(ValueError, match="another sweep"):  # though no step reaches either
        rc.sweep(task(6), None, method, checkpoint=tmp_path)
    versions = [
        code_of(task(threshold, version=it)) for threshold, it in [(5, "a"), (6, "a"), (6, "b")]
    ]
    assert versions[0] == versions[1] != versions[2]


def test_code_is_known_by_what_it_reads():
    def described(source):
        exec(source, scope := {"__name__": "script"})
        return description_of(scope["make"])

    source = "SPEED = {}\nclass A:\n  def f(self): return SPEED + {}\nmake = lambda: A()"
    first, again, *edited = (
        described(source.format(*it)) for it in [(1, 2), (1, 2), (0, 2), (1, 3)]
    )
    assert first == again
    assert first not in edited


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (gyms.Workshop(), {}, "an id or a function"),
        (gyms.Workshop, {"horizon": None}, "no time limit"),
        ("CartPole-v1", {"horizon": 501, "constraints": []}, "horizon"),
        (gyms.Workshop, {"constraints": ["heet<=1"]}, "heat"),
        (gyms.Workshop, {"constraints": ["note<=1"]}, "not one number"),
        (gyms.Workshop, {"constraints": {"h": rc.at_most("heat", 1, per_step=True)}}, "per step"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), {}, "one Gymnasium environment"),
        (lambda: gymnasium.wrappers.NormalizeReward(gyms.Workshop()), {}, "NormalizeReward"),
        (
            functools.partial(lambda _: gyms.Workshop(), threading.Lock()),
            {"workers": 1},
            "workers=0",
        ),
    ],
)
def test_what_cannot_work_is_refused_at_once(make, options, message):
    with pytest.raises(ValueError, match=message):
        workshop(make, **options)


def test_misuse_is_refused():
    only = gyms.Workshop()
    with pytest.raises(ValueError, match="a new environment each time"):
        workshop(lambda: only).evaluate(work_twice, KEY)
    with pytest.raises(ValueError, match="cannot run under jax.jit"):
        jax.jit(lambda key: rc.solve(workshop(), None, rc.ResPPO(16, **TINY), key=key))(KEY)
    with pytest.raises(ValueError, match="no `reset` and `step` in JAX"):
        workshop().reset(KEY)


@pytest.mark.slow
@pytest.mark.optimised
def test_a_dict_observation_is_learnt_and_the_stored_actor_takes_it_as_it_comes(tmp_path):
    task = rc.Environment.from_gymnasium(gyms.Cue, horizon=1)
    rc.save_results(rc.sweep(task, None, rc.ResPPO(30_000)), tmp_path / "cue.nc")
    run = rc.load_results(tmp_path / "cue.nc")
    assert run.reward_value > 0.95
    act, env = jax.jit(rc.actor(run, deterministic=True)), gyms.Cue()
    assert all(env.step(int(act(KEY, env.reset(seed=n)[0], 0)))[1] for n in range(20))
    assert "not known" not in str(rc.report(task, run))


@pytest.mark.slow
@pytest.mark.optimised
def test_a_shared_network_finds_the_closed_form_for_a_box_action():
    task = rc.Environment.from_gymnasium(gyms.Throttle, horizon=2, constraints=["fuel<=24"])
    method, alphas = rc.ResPPO(100_000, share_network=True), np.array([0.005, 5])
    results = rc.sweep(task, rc.QuadraticCost(1), method, over={"alpha": alphas})
    assert_allclose(results.reward_value, np.minimum(24 + 1 / (2 * alphas), 40), atol=1.5)


@pytest.mark.slow
def test_a_script_with_no_main_guard_and_its_own_registered_id(tmp_path):
    (tmp_path / "script.py").write_text("""
import gymnasium, jax, rescrl_jax as rc
print("started")
class Pay(gymnasium.Env):
    action_space = observation_space = gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None): return 0, {}
    def step(self, action): return 0, 2.0, False, False, {}
gymnasium.register("Pay-v0", Pay, max_episode_steps=3, disable_env_checker=True)
task = rc.Environment.from_gymnasium("Pay-v0")
print(task.evaluate(lambda *_: 0, jax.random.key(0)).reward_value)
""")
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert printed == "started\n6.0\n"


@pytest.mark.slow
def test_a_config_names_an_environment(tmp_path):
    (tmp_path / "gym.toml").write_text("""
record_every = 3
[problem]
gymnasium = "gyms:Workshop"
horizon = 4
constraints = ["heat<=1"]
evaluation_episodes = 8
workers = 0
[algorithm]
name = "ResPPO"
environment_steps = 64
environments = 4
rollout = 4
trace_decay = 0.5
""")
    command = ["run", str(tmp_path / "gym.toml"), "--out", str(tmp_path)]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    results = rc.load_results(tmp_path / "results.nc")
    assert results.reward_value == results.constraint_values.item()
    assert '"gae_lambda": 0.5' in results.config
