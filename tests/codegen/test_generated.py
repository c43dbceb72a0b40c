"""Algorithms as generated kernels, run on emulated warps, and the trial that each must pass."""

import dataclasses
import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import rescrl_jax as rc
from manual import ROOT, natural_gradient
from oracles import random_transitions
from rescrl_jax.batching import switch, user_code
from rescrl_jax.batching.switch import kernels_as
from rescrl_jax.cli.main import app
from rescrl_jax.codegen import emulator, launch, trial
from rescrl_jax.configs.config import load_config
from rescrl_jax.core import loop
from rescrl_jax.core.recording import Recording
from rescrl_jax.linalg import reference, simplex
from rescrl_jax.linalg.neighbours import Untranslatable
from rescrl_jax.linalg.reference import Reference
from rescrl_jax.model.precision import on_device
from rescrl_jax.sweeps.programs import program_for
from structures import make

CONFIGS = ROOT / "configs"
# States, and how far a move may go. No group of several threads is full.
SIZES = {
    "tiny": (3, None),
    "5 dense": (5, None),
    "13 dense": (13, None),
    "chain": (41, 1),
    "band": (59, 6),
    "wide band": (131, 11),
}
pytestmark = pytest.mark.slow


def masked(size, seed=0):
    """With as many constraints as it has actions, and in the "5 dense" as it has states."""
    (states, reach), random = SIZES[size], np.random.default_rng(seed)
    actions, order = 5 if states == 5 else 3, random.permutation(states)
    mask = random.random((states, actions)) < 0.7
    mask[np.arange(states), random.integers(actions, size=states)] = True
    table = random_transitions(random, states, actions)
    if reach:
        apart = abs(np.subtract.outer(range(states), range(states)))[:, None]
        table *= np.isin(apart, [0, 1, reach]) & ((random.random(table.shape) < 0.8) | (apart == 1))
        table /= table.sum(axis=2, keepdims=True)
    reward, *signals = random.normal(size=(1 + actions, states, actions))
    limits = {f"u{i}": rc.at_least(u, 1, hard=i == 1) for i, u in enumerate(signals)}
    return rc.CMDP.from_arrays(table[order][:, :, order], reward, 0.9, limits, action_mask=mask)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Differentiating(rc.baselines.AugmentedLagrangian):
    """It takes its gradient through `evaluate_policy`, and reads `occupancy_measure`."""

    def step(self, problem, cost, state):
        slopes = jax.grad(lambda p: rc.evaluate_policy(problem, p).reward_value)(state.policy)
        points = state.policy + self.step_size * (
            slopes + rc.occupancy_measure(problem, state.policy)
        )
        return state._replace(policy=rc.project_simplex(points, problem.action_mask))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Searching(rc.baselines.NPGPD):
    """Its loop has no set length."""

    def step(self, problem, cost, state):
        state = super().step(problem, cost, state)
        small = jax.lax.while_loop(lambda x: x.sum() > 0.1, lambda x: x / 2, state.multiplier)
        return state._replace(multiplier=small)


def stepped(algorithm, size, dtype="float64"):
    """Five runs, each with its own problem, α, step size and seed. One step size is NaN."""
    recording = Recording(average=True)
    rate = "learning_rate" if hasattr(algorithm, "learning_rate") else "step_size"

    def setup(problem, alpha, step_size):
        own = dataclasses.replace(algorithm, **{rate: step_size})
        return loop.Setup.of(problem, rc.QuadraticCost(alpha), own)

    def advance(generated, run, *inputs):
        return loop.advance(setup(*inputs), recording, run, (0, 4, 1), generated)[0]

    def by_reference(seed, *inputs):
        first = loop.start(setup(*inputs), recording, jax.random.PRNGKey(seed))
        return first, advance(False, first, *inputs)

    with jax.enable_x64(dtype == "float64"):
        problems = rc.stack([masked(size, seed) for seed in range(5)])
        sizes = np.array([0.02, np.nan, 0.05, 0.1, 0.2])
        inputs = on_device((problems, np.geomspace(0.05, 1, 5), sizes))
        with kernels_as("reference"):
            first, wanted = jax.jit(jax.vmap(by_reference))(jnp.arange(5), *inputs)
        found = jax.jit(jax.vmap(functools.partial(advance, True)))(first, *inputs)
    assert np.isnan(wanted.state.policy).any(axis=(1, 2)).tolist() == np.isnan(sizes).tolist()
    for ours, theirs in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        assert_allclose(ours, theirs, rtol=0, atol=1e-10 if dtype == "float64" else 1e-3)


class CRPO(rc.baselines.CRPO):
    start_from = rc.baselines.NPGPD.start_from  # which needs no exact solve


jax.tree_util.register_dataclass(CRPO)
SCHEDULE = rc.Schedule("cosine", steps=3, end=0.2)
CASES = {
    "ResPG-PD": (rc.ResPGPD(0.1, 4, schedule=SCHEDULE, proximal=True), "5 dense"),
    "ResOPG-PD": (rc.ResOPGPD(0.1, 4, max_multiplier=0.3), "band"),
    "ResOPG-PD in float32": (rc.ResOPGPD(0.1, 4), "13 dense", "float32"),
    "ParametricPD": (rc.ParametricPD(0.1, 4), "tiny"),
    "NPG-PD": (rc.baselines.NPGPD(0.1, 4), "chain"),
    "RPG-PD": (rc.baselines.RPGPD(0.1, 4), "13 dense"),
    "PID": (rc.baselines.PIDLagrangian(0.1, 4), "tiny"),
    "augmented": (rc.baselines.AugmentedLagrangian(0.1, 4), "wide band"),
    "ReLOAD": (rc.baselines.ReLOAD(0.1, 4), "5 dense"),
    "CRPO": (CRPO(0.1, 4), "chain"),
    "the manual's": (natural_gradient()(0.1, 4), "tiny"),
    "a gradient": (Differentiating(0.1, 4), "chain"),
}


@pytest.mark.parametrize("case", CASES)
def test_an_algorithm_equals_the_reference_beside_a_run_that_is_nan(case):
    stepped(*CASES[case])


@pytest.mark.parametrize("size", ["tiny", "5 dense", "chain"])
def test_the_adaptive_method_equals_the_reference(size):
    recording = Recording()

    def stepped(generated, problem, alpha):
        setup = loop.Setup.of(problem, rc.QuadraticCost(alpha), rc.AdaptivePD(4))
        run = loop.start(setup, recording, None)
        return loop.advance(setup, recording, run, (0, 4, 1), generated)[0]

    inputs = on_device((rc.stack([masked(size, seed) for seed in range(3)]), np.array([0.1, 1, 9])))
    with kernels_as("reference"):
        wanted = jax.jit(jax.vmap(functools.partial(stepped, False)))(*inputs)
    found = jax.jit(jax.vmap(functools.partial(stepped, True)))(*inputs)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        assert_allclose(ours, theirs, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(
    ("problem", "cause"),
    [
        (make("large", 0), "40 dense states"),
        (make("scattered", 0), "150 sparse states"),
        (make("tiny", 0).replace(horizon=3), "a finite horizon"),
        (rc.problems.monitoring_grid(32).replace(discount=0.5), None),
    ],
)
def test_the_structures_that_it_serves(problem, cause):
    def advance(problem):
        setup = loop.Setup.of(problem, rc.NoRelaxation(), rc.ResPGPD(0.1, 4))
        recording = Recording()
        return loop.advance(setup, recording, loop.start(setup, recording, None), (0, 4, 0), True)[
            0
        ]

    if cause is None:
        assert jax.eval_shape(advance, on_device(problem)).state.policy.shape == (1024, 4)
    else:
        with pytest.raises(Untranslatable, match=cause):
            jax.eval_shape(advance, on_device(problem))


@pytest.fixture
def setting(monkeypatch):
    """Call it to start afresh under a setting, as a new process would."""

    def start(name):
        monkeypatch.setenv("RESCRL_KERNELS", name)
        switch._from_environment.cache_clear(), program_for.cache_clear(), trial.OUTCOMES.clear()
        user_code.compiled_for.cache_clear()
        return kernels_as(name)

    yield start
    start("tuned")


@pytest.fixture
def no_verdicts(monkeypatch):
    kept = {}
    monkeypatch.setattr(trial, "read_entry", kept.get)
    monkeypatch.setattr(trial, "write_entry", kept.__setitem__)


def assert_same(found, wanted):
    xarray.testing.assert_allclose(found, wanted, rtol=0, atol=1e-10)


@pytest.mark.filterwarnings("error:the generated kernel")
@pytest.mark.parametrize("figure", ["figure4", "figure7", "figure10"])
def test_the_papers_configs_equal_the_reference(figure, setting, tmp_path):
    config, changes = CONFIGS / f"{figure}.toml", ["algorithm.steps=3", "batch_size=16"]
    with setting("generated"):
        options = ["--out", str(tmp_path), *(f"--set={change}" for change in changes)]
        assert CliRunner().invoke(app, ["run", str(config), *options]).exit_code == 0
    with setting("reference"):
        wanted = rc.sweep(**load_config(config, changes).arguments)
    found = rc.load_results(tmp_path / "results.nc")
    assert (found.kernel, wanted.kernel) == ("generated", "reference")
    assert_same(found, wanted)


SWEEP = """
record_every = 20
average = true
stop_early = true
batch_size = 3
problem = { name = "three_locations" }
cost = { name = "quadratic" }
algorithm = { name = "ResOPG-PD", step_size = 0.05, steps = 200, window = 50, tolerance = 0.1 }
over = { alpha = [0.01, 0.05, 0.2], seed = [0, 1], "threshold.S1" = [3, 7] }
plot = { exact = false }
"""


def test_history_early_stopping_and_several_devices(tmp_path):
    (config := tmp_path / "sweep.toml").write_text(SWEEP)
    settings = {"RESCRL_KERNELS": "generated", "JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    settings["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    command = [sys.executable, "-m", "rescrl_jax", "run", config, "--out", tmp_path / "out"]
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL):
        wanted = rc.sweep(**load_config(config).arguments)
    found = rc.load_results(tmp_path / "out/results.nc")
    assert (found.kernel, found.device) == ("generated", "2 x cpu")
    assert found.steps_taken.min() < found.steps_taken.max()
    assert_same(found, wanted)


def swept(method=rc.ResPGPD, size="tiny", **options):
    options |= {"over": {"alpha": [0.1, 0.2]}, "devices": jax.devices("cpu")[:1]}
    return rc.sweep(masked(size), rc.QuadraticCost(1), method(0.05, 6), **options)


@pytest.mark.filterwarnings("error:the generated kernel")
def test_a_step_that_cannot_be_translated_gets_a_kernel_for_each_evaluation(setting, tmp_path):
    wanted, options = (
        swept(Searching, "chain", batch_size=2),
        {"checkpoint": tmp_path, "batch_size": 2},
    )
    with setting("generated"):
        found = swept(Searching, "chain", **options)
    with setting("tuned"):
        resumed = swept(Searching, "chain", **options)
    assert (found.kernel, resumed.kernel, wanted.kernel) == ("warp", "warp", "xla")
    assert_same(found, wanted)


def test_gradients_pass_through_that_kernel(setting):
    problem = make("panels", 0)
    policy = np.asarray(rc.first_policy(problem))
    visits = np.asarray(rc.occupancy_measure(problem, policy)).sum(axis=1, keepdims=True)
    wanted = visits * rc.evaluate_policy(problem, policy).action_values[..., 0]
    with setting("generated"), launch.noting_kernels() as kernels:
        found = jax.jit(jax.grad(lambda p: rc.evaluate_policy(problem, p).reward_value))(policy)
    assert len(kernels) == 2
    assert_allclose(found, wanted)


@pytest.mark.usefixtures("no_verdicts")
@pytest.mark.parametrize(("speed_up", "kernel"), [(2, "generated"), (0.5, "xla")])
def test_the_faster_path_runs_and_only_a_kernel_that_lost_is_tried_again(
    speed_up, kernel, setting, monkeypatch
):
    """As on a GPU, where speed decides."""
    monkeypatch.setattr(trial, "kernel_setting", lambda: "tuned")
    monkeypatch.setattr(trial, "is_available", lambda platform: True)
    monkeypatch.setattr(trial, "speed_up", lambda *_: speed_up)
    with setting("generated"):
        first = swept()
    timed = []
    monkeypatch.setattr(trial, "speed_up", lambda *_: timed.append(3) or 3)
    with setting("generated"):
        assert (first.kernel, swept().kernel) == (kernel, "generated")
    assert len(timed) == (speed_up < 1)


@pytest.mark.filterwarnings("error:the generated kernel")
@pytest.mark.usefixtures("no_verdicts")
def test_rounding_that_a_discount_near_1_magnifies_is_no_failure(setting):
    with setting("generated"):
        results = rc.sweep(rc.problems.queue(), None, rc.ResOPGPD(0.05, 3), batch_size=1)
    assert results.kernel == "generated"


def test_no_thread_of_a_warp_divides_by_zero(setting, monkeypatch):
    """That is the slow path of a division, and holds up the whole warp."""
    monkeypatch.setenv("CXXFLAGS", "-fsanitize=float-divide-by-zero -fno-sanitize-recover=all")
    problem, method = rc.problems.monitoring_grid(), Differentiating(0.05, 2)
    with setting("generated"):
        assert rc.sweep(problem, rc.QuadraticCost(0.1), method, batch_size=4).kernel == "generated"


FAULTS = {
    "no-such-compiler": lambda patch: patch.setenv("CXX", "no-such-compiler"),
    "error": lambda patch: patch.setattr(launch, "_ENTRY", "not C++"),
    "status": lambda patch: patch.setattr(launch, "_ENTRY", launch._ENTRY + "out += 999;"),
    "off by": lambda patch: patch.setattr(launch, "_ENTRY", launch._ENTRY + "count -= run == 1;"),
}


@pytest.mark.usefixtures("no_verdicts")
@pytest.mark.parametrize("cause", FAULTS)
def test_a_kernel_that_fails_gives_one_warning_and_no_wrong_number(cause, setting, monkeypatch):
    wanted = swept()
    FAULTS[cause](monkeypatch)
    with (
        setting("generated"),
        pytest.warns(UserWarning, match=f"failed its check.*{cause}") as seen,
    ):
        found = swept()
    assert (len(seen), found.kernel) == (1, "xla")
    assert cause in next(iter(trial.OUTCOMES.values())).failure
    assert_same(found, wanted)


def broken(*_):
    raise RuntimeError("out of order")


# Each of these holds the kernel for one solve.
WITH_SOLVES = {
    "sweep": lambda: swept(Searching, "5 dense", batch_size=2),
    "solve": lambda: rc.solve(masked("5 dense"), rc.QuadraticCost(1), rc.ResPGPD(0.05, 2)),
}


@pytest.fixture
def empty_cache(tmp_path):
    rc.use_compilation_cache(tmp_path)
    yield
    rc.use_compilation_cache()


@pytest.mark.filterwarnings("ignore:the generated kernel")
@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize("caller", WITH_SOLVES)
def test_a_fallback_is_not_loaded_in_place_of_another_trial(caller, setting, monkeypatch):
    def outcomes(verdict, earlier=()):
        """Of a new process, in which speed decides as it does on a GPU."""
        monkeypatch.setattr(trial, "_run_trial", verdict)
        with setting("generated"):
            trial.OUTCOMES.update(earlier)
            WITH_SOLVES[caller]()
        return {outcome.failure or outcome.speed_up for outcome in trial.OUTCOMES.values()}

    monkeypatch.setattr(trial.Outcome, "is_used", property(lambda self: self.speed_up > 1))
    another_failed = {("another kernel", None): trial.Outcome("earlier")}
    assert outcomes(broken, earlier=another_failed) == {"earlier"}
    assert outcomes(broken) == {"out of order"}
    assert outcomes(lambda *_: trial.Outcome(None, 0.5)) == {0.5}
    assert outcomes(lambda *_: trial.Outcome(None, 2)) == {2}


@pytest.mark.usefixtures("no_verdicts")
@pytest.mark.parametrize(
    ("run", "kernel"), [(swept, "generated"), (WITH_SOLVES["sweep"], "warp")], ids=["step", "solve"]
)
def test_a_launch_that_fails_after_a_cached_verdict_falls_back(run, kernel, setting, monkeypatch):
    with setting("generated"):
        wanted = run()
    monkeypatch.setattr(emulator, "launch", broken)
    with setting("generated"), pytest.warns(UserWarning, match="failed its check") as seen:
        found = run()
    assert (wanted.kernel, found.kernel, len(seen)) == (kernel, "xla", 1)
    assert_same(found, wanted)


def test_only_the_generated_setting_needs_a_compiler(setting, monkeypatch, recwarn):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with setting("warp"):
        assert (swept().kernel, len(recwarn)) == ("xla", 0)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_nvidias_compiler_takes_a_kernel(architecture):
    card = pytest.importorskip("rescrl_jax.codegen.card")
    with launch.noting_kernels() as kernels:
        stepped(*CASES["NPG-PD"])
    assert card.compiled(kernels[0].source, architecture).startswith(b"\x7fELF")


def test_the_report_runs_under_emulation_and_needs_a_card_otherwise(tmp_path):
    command = [sys.executable, CONFIGS.parent / "benchmarks/gpu_report.py"]
    options = {"cwd": tmp_path, "env": os.environ | {"JAX_PLATFORMS": "cpu"}, "text": True}
    (line,) = subprocess.check_output(command, **options).splitlines()
    assert ("no GPU" in line, list(tmp_path.iterdir())) == (True, [])
    subprocess.check_output([*command, "--emulate"], **options)
    report = (tmp_path / "gpu-report.md").read_text()
    assert (report.count("| passed |"), report.count("×"), "FAILED" in report) == (4, 2, False)


def test_the_gpus_projection_is_the_reference():
    random = np.random.default_rng(0)
    points, mask = random.normal(size=(50, 5)) * 3, random.random((50, 5)) < [1, 1, 0.5, 0.5, 0.5]
    found = simplex._project_at_once(jnp.asarray(points)[..., None], mask[..., None])[..., 0]
    assert_allclose(found, reference.project(points, mask), atol=1e-14)


DOCTORED = """
problem = { name = "three_locations" }
algorithm = [
    { name = "ResPG-PD", step_size = 0.1, steps = 5 },
    { name = "test_generated:Searching", step_size = 0.1, steps = 5 },
]
"""


def test_the_doctor_checks_the_kernels_and_names_what_stops_one(setting, tmp_path, monkeypatch):
    def doctor(*arguments):
        return CliRunner().invoke(app, ["doctor", "--runs", "2", *arguments])

    monkeypatch.setenv("COLUMNS", "200")
    (tmp_path / "own.toml").write_text(DOCTORED)
    output = doctor().output
    assert (output.count("passed"), output.count(" yes")) == (6, 3)
    with setting("generated"):
        output = doctor(str(tmp_path / "own.toml")).output
    assert "because of the operation `while`" in output
    assert "The kernel for ResPG-PD on 3 states (float64): correct" in output
    monkeypatch.setattr(Reference, "solve", lambda self, policy, discount, rhs, *_, **__: rhs)
    monkeypatch.setattr("rescrl_jax.cli.doctor.show_paths", lambda sweep: None)
    failed = doctor()
    assert (failed.exit_code, failed.output.count("FAILED")) == (1, 6)
