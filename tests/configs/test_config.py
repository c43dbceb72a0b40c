"""Configs, and `--set`."""

import inspect
import sys

import optax
import pytest
from numpy.testing import assert_allclose

import rescrl_jax as rc
from manual import ROOT
from rescrl_jax.configs.config import load_config
from rescrl_jax.configs.schema import Config

FIGURE4 = ROOT / "configs/figure4.toml"


def arguments(*overrides):
    return load_config(FIGURE4, overrides).arguments


def test_a_config_can_say_all_that_sweep_takes():
    left_to_the_command = {"callback", "checkpoint", "progress", "start"}
    assert set(inspect.signature(rc.sweep).parameters) - left_to_the_command == set(arguments())
    assert set(arguments()) < set(Config.model_fields)


def test_the_seeds_config_has_64_weights_and_32_seeds():
    over = load_config(ROOT / "configs/seeds.toml").arguments["over"]
    assert (len(over["alpha"]), list(over["seed"])) == (64, list(range(32)))
    assert_allclose(over["alpha"][[0, 21, 63]], [0.002, 0.002 ** (2 / 3), 1])


def test_overrides_reach_one_entry_or_all():
    changed = arguments(
        "algorithm.steps=7",
        "algorithm.ResOPG-PD.step_size = 0.5",
        "algorithm.0.schedule={name='linear_schedule',init_value=1,end_value=0,transition_steps=4}",
        "over.threshold.utility=[1, 2]",
        "problem.seed=[3, 4]",
        "dtype=float32",
    )
    first, second = changed["algorithm"]
    assert (first.steps, first.step_size, first.schedule(1)) == (7, 0.2, 0.75)
    assert second == rc.ResOPGPD(0.5, 7)
    assert changed["over"]["threshold.utility"] == [1, 2]
    assert_allclose(changed["problem"][4].reward, rc.problems.random_cmdp(4).reward)
    assert changed["dtype"] == "float32"


def test_labels_files_and_imported_names(tmp_path):
    (tmp_path / "model.csv").write_bytes((ROOT / "examples/maintenance.csv").read_bytes())
    text = """
        [problem]
        file = "model.csv"
        discount = 0.9
        constraints = ["downtime<=0.02", "spend<=100"]
        per_step = ["downtime", "spend"]
        hard = "spend"
        start = "good"
        [cost]
        name = "custom"
        fn = "jax.numpy:square"
        [[algorithm]]
        label = "slow"
        name = "ParametricPD"
        optimizer = "sgd"
        steps = 5
        [[algorithm]]
        name = "Exact"
        [over]
        learning_rate = [0.1, 0.2]
        threshold.spend = { start = 0.1, stop = 0.3, count = 3 }
    """
    (tmp_path / "sweep.toml").write_text("\ufeff" + text, newline="\r\n")
    read = load_config(tmp_path / "sweep.toml").arguments
    assert read["algorithm"] == {
        "slow": rc.ParametricPD(0.1, 5, optimizer=optax.sgd),
        "Exact": rc.Exact(),
    }
    rules = read["problem"].constraints.rules
    assert [(rule.hard, rule.per_step) for rule in rules] == [(0, 1), (1, 1)]
    assert list(read["over"]["threshold.spend"]) == [0.1, 0.2, 0.3]
    assert read["cost"].fn(3.0) == 9


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stop_erly=true", "unknown key 'stop_erly'. Did you mean 'stop_early'"),
        ("algorithm.stepsize=1", "Did you mean 'algorithm.step_size'"),
        ("algorithm.ResPG.steps=1", "Did you mean 'ResPG-PD'"),
        ("problem.name=grid", "unknown problem.name 'grid'"),
        ("average=yes", "average is 'yes'"),
        ("algorithm.proximal=no", "must be true or false"),
        ("over.alpha={start=0,stop=1,count=3,log=true}", "must be more than 0"),
        ("plot.x=seed", "unknown axis for plot.x"),
        ("plot.titel=A", "unknown key 'plot.titel'. Did you mean 'plot.title'"),
        ("plot.log=3", "plot.log is 3"),
        ("cost.fn=no_such_module:f", "cannot import"),
        ("format_version=2", "format version 2: upgrade"),
        ("steps", "must look like key=value"),
    ],
)
def test_mistakes_name_the_file_and_the_key(override, message):
    with pytest.raises(ValueError, match=f"figure4.toml: .*{message}"):
        arguments(override)


def test_bad_toml_names_its_line(tmp_path):
    (tmp_path / "sweep.toml").write_text("[problem]\nname = random_cmdp\n")
    with pytest.raises(ValueError, match="sweep.toml: .*line 2"):
        load_config(tmp_path / "sweep.toml")


def test_keys_reach_a_saved_problems_own_constraints(tmp_path):
    rc.save_problem(rc.problems.three_locations(), tmp_path / "saved.npz")
    first, second = rc.problems.three_locations().constraint_names
    keys = f"hard = '{first}'\nper_step = '{second}'\nscale.{second} = 4\nrelative = true"
    (tmp_path / "sweep.toml").write_text(f"[problem]\nfile = 'saved.npz'\n{keys}")
    problem = load_config(tmp_path / "sweep.toml").arguments["problem"]
    rules = [(rule.hard, rule.per_step, rule.relative) for rule in problem.constraints.rules]
    assert rules == [(True, False, True), (False, True, False)]
    assert problem.constraints.units[1] == 4


def test_a_module_beside_the_config_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "beside_it.py").write_text("from rescrl_jax import ResPGPD as Mine")
    text = 'problem.name = "three_locations"\n'
    text += 'algorithm = { name = "beside_it:Mine", step_size = 0.1, steps = 3 }'
    (tmp_path / "sweep.toml").write_text(text)
    assert load_config(tmp_path / "sweep.toml").arguments["algorithm"] == rc.ResPGPD(0.1, 3)


def any_keys(states=3, **others):
    return rc.problems.random_cmdp(states=states, **others)


def test_an_imported_function_may_take_any_keys(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text(
        '[problem]\nname = "test_config:any_keys"\nactions = 7\n[algorithm]\nname = "Exact"'
    )
    assert load_config(path).arguments["problem"].num_actions == 7
