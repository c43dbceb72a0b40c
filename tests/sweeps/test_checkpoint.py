"""Resuming a sweep."""

import errno
import os
import signal
import subprocess
import sys
import time

import numpy as np
import optax
import pytest
import xarray

import rescrl_jax as rc

THREE, COST = rc.problems.three_locations(), rc.QuadraticCost(0.1)
OVER = {"alpha": np.linspace(0.05, 0.2, 128)}
pytestmark = pytest.mark.optimised


def run(folder, problem=THREE, algorithm=None, over=OVER, **options):
    """The results, and how many runs were found in the checkpoint."""
    seen = []
    options |= {"checkpoint": folder, "progress": lambda done, _: seen.append(done)}
    results = rc.sweep(problem, COST, algorithm or rc.ResOPGPD(0.05, 50), over=over, **options)
    return results, seen[0]


def test_missing_and_damaged_chunks_are_computed_again(tmp_path):
    results, found = run(tmp_path)
    missing, cut, flipped, _ = sorted(tmp_path.iterdir())
    missing.unlink()
    cut.write_bytes(cut.read_bytes()[:-100])
    content = bytearray(flipped.read_bytes())
    content[content.index(b"policy.npy") + 300] ^= 1
    flipped.write_bytes(content)
    again, found_again = run(tmp_path)
    assert (found, found_again, run(tmp_path)[1]) == (0, 32, 128)
    assert again.identical(results)


@pytest.mark.parametrize(
    "change",
    [
        {"problem": THREE.replace(thresholds=[7, 9.001])},
        {"algorithm": rc.ResOPGPD(0.05, 51)},
        {"algorithm": rc.ResPGPD(0.05, 50)},
        {"over": {"alpha": OVER["alpha"], "seed": [0]}},
        {"keep": ["gap"]},
        {"dtype": "float32"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_sweeps_checkpoint_is_refused_and_left_alone(tmp_path, change):
    run(tmp_path)
    with pytest.raises(ValueError, match="checkpoint of another sweep"):
        run(tmp_path, **change)
    assert run(tmp_path)[1] == 128


@pytest.mark.filterwarnings("ignore:record_every has no effect")
def test_a_sweep_grows_and_equals_a_fresh_one(tmp_path):
    def grown(folder, sizes, seeds, steps):
        methods = [rc.ResOPGPD(sizes[0], steps[0]), rc.Exact()]
        over = {"seed": seeds, "step_size": sizes, "steps": steps}
        return run(folder, algorithm=methods, over=over, record_every=25)

    assert grown(tmp_path, [0.05, 0.1], range(3), [25])[1] == 0
    larger = [0.01, 0.1, 0.05], [7, 2, 1, 0, 9], [50, 25]
    results, found = grown(tmp_path, *larger)
    assert found == 2 * 3 + 1
    assert results.identical(grown(None, *larger)[0])
    assert grown(tmp_path, *larger)[1] == 3 * 5 * 2 + 1
    fewer, found = grown(tmp_path, [0.01], [9, 0], [50, 25])
    assert found == 2 * 2 + 1
    assert fewer.identical(results.sel(step_size=[0.01], seed=[9, 0]))


def test_a_schedule_is_recognised_by_what_it_computes(tmp_path):
    def scheduled(end):
        return rc.ResPGPD(0.05, 0, schedule=optax.linear_schedule(1.0, end, 10))

    run(tmp_path, algorithm=scheduled(0.5))
    assert run(tmp_path, algorithm=scheduled(0.5))[1] == 128
    with pytest.raises(ValueError, match="another sweep"):
        run(tmp_path, algorithm=scheduled(0.6))


def test_a_full_disk_loses_nothing_that_was_saved(tmp_path, monkeypatch):
    room = iter([True, True])

    def sync(_):
        if not next(room, False):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patched, pytest.raises(OSError, match="No space.*chunk-"):  # noqa: PT012
        patched.setattr(os, "fsync", sync)
        run(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    resumed, found = run(tmp_path)
    assert found == 64
    assert resumed.identical(run(None)[0])


CONFIG = """
problem = { name = "three_locations" }
cost = { name = "quadratic" }
algorithm = { name = "ResOPG-PD", step_size = 0.05, steps = 40000 }
over = { alpha = { start = 1, stop = 2, count = 1025 } }
plot = { exact = false }
"""


@pytest.mark.slow
def test_the_command_resumes_after_ctrl_c_and_kill(tmp_path):
    (tmp_path / "sweep.toml").write_text(CONFIG)
    command = [sys.executable, "-m", "rescrl_jax", "run", "sweep.toml", "--out", "out"]

    def chunks():
        return {path: path.stat().st_ino for path in tmp_path.glob("out/checkpoint/chunk-*")}

    for stop, code in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        before = chunks()
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and len(chunks()) == len(before):
                time.sleep(0.01)
            process.send_signal(stop)
            assert "Traceback" not in process.communicate()[1]
        assert process.returncode == code
        assert before.items() < chunks().items()
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    resumed = rc.load_results(tmp_path / "out/results.nc").isel(alpha=slice(None, None, 16))
    wanted = run(None, algorithm=rc.ResOPGPD(0.05, 40_000), over={"alpha": resumed.alpha.values})
    xarray.testing.assert_allclose(resumed, wanted[0], rtol=0, atol=1e-9)
    assert not (tmp_path / "out/checkpoint").exists()


@pytest.mark.parametrize("stop_early", [False, True])
@pytest.mark.slow
def test_runs_under_way_go_on_from_where_they_were_stopped(stop_early, tmp_path, monkeypatch):
    monkeypatch.setattr("rescrl_jax.batching.pace._SECONDS", 1e-3)
    monkeypatch.setattr("rescrl_jax.batching.pace._MOST_SECONDS", 1e-3)
    seen = []

    def swept(stop_at=np.inf, **options):
        def watch(done, runs):
            seen.append(done / runs)
            # A save after every stretch is slow, so it is asked for only shortly before the stop.
            between = 0 if seen[-1] > stop_at - 0.05 else 120
            monkeypatch.setattr("rescrl_jax.sweeps.saving.SECONDS_BETWEEN", between)
            if seen[-1] > stop_at:
                raise KeyboardInterrupt

        seen.clear()
        method, over = rc.ResOPGPD(0.002, 20_000), {"alpha": [0.05, 0.1, 0.2], "seed": [0, 1]}
        problem, cost = rc.problems.three_locations(), rc.QuadraticCost(1)
        options |= {"record_every": 1000, "average": True, "stop_early": stop_early}
        return rc.sweep(problem, cost, method, over=over, progress=watch, **options)

    with pytest.raises(KeyboardInterrupt):
        swept(0.6, checkpoint=tmp_path)
    (snapshot,) = tmp_path.glob("state-*")
    saved = snapshot.read_bytes()
    resumed = swept(checkpoint=tmp_path)
    assert seen[1] > 0.4
    assert resumed.identical(swept())
    assert not snapshot.exists()
    # A damaged one is passed over.
    for chunk in tmp_path.glob("chunk-*"):
        chunk.unlink()
    snapshot.write_bytes(saved[:-200])
    assert swept(checkpoint=tmp_path).identical(resumed)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, 524])
def test_a_file_system_with_no_locks_warns_and_resumes(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.warns(UserWarning, match="file system with no locks"):
        found = [run(tmp_path)[1] for _ in range(2)]
    assert found == [0, 128]


def test_other_versions_checkpoint_is_known_by_its_numbers(tmp_path, monkeypatch):
    def swept(alphas, scale=1.0):
        seen, cost = [], rc.CustomCost(lambda x: scale * x**2)
        options = {"checkpoint": tmp_path, "progress": lambda *at: seen.append(at)}
        problem, method = rc.problems.three_locations(), rc.ResPGPD(0.1, 9)
        return rc.sweep(problem, cost, method, over={"alpha": alphas}, **options), seen[0]

    with monkeypatch.context() as earlier:
        earlier.setattr("rescrl_jax.sweeps.checkpoint.versions", lambda: "earlier")
        earlier.setattr("rescrl_jax.sweeps.fingerprint._text", lambda part: "another digest")
        stored, _ = swept([0.1, 0.2])
    with pytest.raises(ValueError, match="another sweep"):
        swept([0.1, 0.2], scale=1.1)
    grown, found = swept([0.3, 0.2, 0.1])
    assert found == (2, 3)
    xarray.testing.assert_equal(grown.sel(alpha=[0.1, 0.2]), stored)
