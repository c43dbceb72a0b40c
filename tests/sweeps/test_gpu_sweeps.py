"""The host's side of a GPU sweep, with stand-ins for the card and the clock."""

import re
import tomllib
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import xarray
from typer.testing import CliRunner

import rescrl_jax as rc
from cards import GRID, planned
from manual import ROOT
from rescrl_jax.batching import stored
from rescrl_jax.batching.pace import Pace
from rescrl_jax.cli import doctor
from rescrl_jax.cli.main import app
from rescrl_jax.codegen import trial
from rescrl_jax.sweeps import chunks, sizing
from rescrl_jax.sweeps.programs import ADVANCE, BatchProgram


@pytest.mark.parametrize("fixed", [0.001, 0.1, 0.13, 0.5])
def test_a_calls_fixed_cost_is_a_small_share_of_the_time(fixed):
    pace, left, calls, each = Pace(), 200_000, [], 1e-4
    while left:
        steps = min(pace.steps, left)
        calls.append(fixed + each * steps)
        pace.note(steps, calls[-1])
        left -= steps
    assert sum(calls) < 1.7 * 200_000 * each
    assert max(calls) <= 2.01


def test_slow_steps_are_taken_one_at_a_time():
    pace = Pace()
    for _ in range(3):
        pace.note(pace.steps, 5.0 * pace.steps)
    assert pace.steps == 1


def test_padding_is_a_small_share_of_a_wide_batch():
    for runs in (*np.geomspace(200, 2**16, 40).astype(int).tolist(), 33_000):
        (part,) = planned(GRID, runs, named=True)
        assert runs <= part.width < 1.07 * runs


def test_the_thresholds_are_those_of_one_kernel_for_the_steps(monkeypatch):
    monkeypatch.setattr("rescrl_jax.sweeps.plans.cores", lambda: 16)
    monkeypatch.setattr(trial, "has_cuda_core", lambda: True)
    for problem, runs in ((rc.problems.three_locations(), 700), (GRID, 130)):
        assert [planned(problem, count)[0].on_gpu for count in (runs - 1, runs)] == [False, True]
    assert not planned(GRID, 130, algorithm=rc.Sampled(rc.ResOPGPD(0.05, 100)))[0].on_gpu


@pytest.fixture
def calls(monkeypatch):
    """Each call of `advance`: the bytes that it would upload, and the steps of all its lanes."""
    seen, part = [], BatchProgram.part

    def watched(program, name):
        def advance(shared, inputs, state):
            leaves = jax.tree.leaves((shared, inputs, state))
            uploaded = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray))
            seen.append((uploaded, int(shared[1][1] - shared[1][0]) * len(state.steps)))
            return part(program, name)(shared, inputs, state)

        return advance if name == ADVANCE else part(program, name)

    monkeypatch.setattr(BatchProgram, "part", watched)
    return seen


def test_inputs_are_moved_once_and_finished_runs_give_up_their_places(calls, monkeypatch):
    """The CPU takes a card's plan, with its capacity scaled down, and regroups as a card does."""
    problems = [rc.problems.three_locations(discount=discount) for discount in (0.8, 0.9)]
    options = {"over": {"alpha": np.geomspace(0.003, 0.12, 8)}, "stop_early": True}
    arguments = problems, rc.QuadraticCost(1), rc.ResOPGPD(0.05, 20_000)
    wanted = rc.sweep(*arguments, **options, batch_size=2)

    (part,) = planned(GRID, 60_000, named=True, stop_early=True)
    assert 60_000 / len(part.chunks) > 4 * part.width  # a chunk has batches to give up
    monkeypatch.setattr(sizing, "chunk_size", lambda runs, *_: runs)
    monkeypatch.setattr(chunks, "_ON_HOST", chunks._ON_DEVICE)
    monkeypatch.setattr(chunks.Runner, "inputs", counted(chunks.Runner.inputs, uploads := []))
    calls.clear()
    found = rc.sweep(*arguments, **options, batch_size=2)
    xarray.testing.assert_allclose(found, wanted)
    uploaded, stepped = np.transpose(calls)
    assert (len(uploads), set(uploaded)) == (8, {12})  # the span of steps alone
    needed = found.steps_taken.sum().item()
    assert stepped.sum() < 1.4 * needed < 16 * found.steps_taken.max().item()


def counted(function, calls):
    return lambda *arguments: calls.append(arguments) or function(*arguments)


def test_a_trial_times_the_steps_and_not_the_call(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(trial, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(fixed, each):
        return lambda inputs, steps: setattr(clock, "now", clock.now + fixed + each * steps)

    # Over 25 steps the first would seem the slower.
    assert trial.speed_up(taking(0.002, 1e-6), taking(0.0001, 5e-5), 0, "gpu") == pytest.approx(50)
    assert clock.now < 1


def test_a_launch_has_its_cards_context_xlas_stream_and_the_kernels_types(monkeypatch, tmp_path):
    card, done = pytest.importorskip("rescrl_jax.codegen.card"), []

    def device(ordinal):
        return SimpleNamespace(arch=["80", "90"][ordinal], set_current=lambda: done.append(ordinal))

    class Buffer(SimpleNamespace):
        def __dlpack_device__(self):
            return 2, 1

    library = SimpleNamespace(from_cubin=lambda code: SimpleNamespace(get_kernel=lambda _: code))
    monkeypatch.setattr(card.core, "Device", device)
    monkeypatch.setattr(card.core, "ObjectCode", library)
    monkeypatch.setattr(card.core, "Stream", SimpleNamespace(from_handle=hex))
    monkeypatch.setattr(card.core, "launch", lambda *arguments: done.append(arguments))
    monkeypatch.setattr(card, "compiled", counted(lambda _, kind: kind.encode(), compiled := []))
    out, *inputs = (
        Buffer(shape=(40, 6), __cuda_array_interface__={"data": (address, False)})
        for address in (400, 100, 200, 300)
    )
    for _ in range(2):  # as two processes would
        card._kernel.cache_clear()
        card.launch(str(tmp_path), 2, SimpleNamespace(stream=255), out, *inputs)
    ordinal, (stream, shape, kernel, *arguments) = done[:2]
    assert (ordinal, stream, kernel, len(compiled)) == (1, "0xff", b"sm_90", 1)
    assert (shape.grid, shape.block) == ((2, 1, 1), (32, 1, 1))
    assert arguments == [40, 100, 200, 300, 400]
    declared = re.search(r"steps\((.*)\)", card._ENTRY)[1].split(", ")
    assert list(map(type, arguments)) == [int if "*" in text else np.int32 for text in declared]


def test_a_verdict_depends_on_the_driver(monkeypatch):
    card = pytest.importorskip("rescrl_jax.codegen.card")

    def toolchain(cuda, release):
        monkeypatch.setattr(card.driver, "cuDriverGetVersion", lambda: (0, cuda))
        monkeypatch.setattr(card.core.system, "get_kernel_mode_driver_version", release)
        return card.toolchain()

    def no_nvml():
        raise RuntimeError("no NVML")

    releases = lambda: (580, 65), lambda: (580, 82), no_nvml
    found = [toolchain(cuda, release) for cuda in (13000, 13010) for release in releases]
    assert len(set(found)) == 6


def test_programs_stored_without_cuda_core_are_not_loaded_with_it(monkeypatch):
    monkeypatch.setattr(stored, "_versions", stored._versions.__wrapped__)
    keys = set()
    for versions in ({}, {"cuda-core": "1.3"}):
        monkeypatch.setattr(stored, "installed_version", versions.get)
        keys.add(stored.program_key("a program"))
    assert len(keys) == 2


def test_each_extra_installs_one_cuda():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extra in doctor._EXTRAS:
        plugin, _, bindings = project["optional-dependencies"][extra.name]
        assert plugin == f"jax[cuda{extra.cuda}]"
        assert re.fullmatch(rf"cuda-bindings>={extra.cuda}[.\d]*,<{extra.cuda + 1}", bindings)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Call it with what nvidia-smi prints, if it exists, and the CUDA versions of JAX's plugins."""

    def set_up(listing, plugins):
        if listing is not None:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
            (tmp_path / "nvidia-smi").chmod(0o700)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("COLUMNS", "400")
        versions = {f"jax-cuda{cuda}-plugin": "1" for cuda in plugins}
        monkeypatch.setattr(doctor, "installed_version", versions.get)

    return set_up


@pytest.mark.parametrize(
    ("listing", "plugins", "extras", "removed"),
    [
        ("580.65.06, 7.5", [], ["cuda"], []),
        ("590.44, 12.0", [13], ["cuda"], []),
        ("550.54.14, 9.0", [], ["cuda12"], []),
        ("580.65.06, 12.0\n580.65.06, 7.0", [], ["cuda12"], []),
        ("580.65.06, 9.0", [12], ["cuda12"], []),
        ("550.54.14, 9.0", [13], ["cuda12"], ["13"]),
        ("580.65.06, 9.0", [12, 13], ["cuda"], ["12"]),
        ("515.43, 8.0", [], [], []),
        ("No devices were found", [], ["cuda", "cuda12"], []),
        (None, [], ["cuda", "cuda12"], []),
    ],
)
def test_the_doctor_names_the_extra_that_suits_the_gpu(listing, plugins, extras, removed, machine):
    machine(listing, plugins)
    advice = doctor._advice_without_gpu()
    assert re.findall(r"pip install '\.\[(\w+)]'", advice) == extras
    assert re.findall(r"pip uninstall jax-cuda(\d+)", advice) == removed


def test_the_doctor_keeps_a_working_cuda_12(machine, monkeypatch, capsys):
    machine("580.65.06, 9.0", [12])
    monkeypatch.setattr(trial, "has_cuda_core", lambda: False)
    doctor._show_machine(SimpleNamespace(platform="gpu", device_kind="H100", memory_stats=dict))
    assert "need cuda-core: pip install '.[cuda12]'" in capsys.readouterr().out


def test_the_doctor_advises_when_jax_cannot_start(machine, monkeypatch):
    def failing():
        raise RuntimeError("Unable to initialize backend 'cuda'")

    machine("550.54.14, 9.0", [13])
    monkeypatch.setattr(jax, "local_devices", failing)
    result = CliRunner().invoke(app, ["doctor"])
    assert (result.exit_code, "pip install '.[cuda12]'" in result.output) == (1, True)
