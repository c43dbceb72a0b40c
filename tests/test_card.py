"""The host's side of a GPU sweep, with stand-ins for the card and the clock."""

import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import xarray

import rescrl_jax as rc
from rescrl_jax.codegen import trial
from rescrl_jax.sweeps import chunks, sizing
from rescrl_jax.sweeps.pace import Pace
from rescrl_jax.sweeps.programs import ADVANCE, BatchProgram
from test_plans import GRID, planned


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
            seen.append((uploaded, int(shared[1][1] - shared[1][0]) * len(state.done)))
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
