"""Output is refused before the work, written whole, and never shared with another run."""

import os
import resource
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import xarray
from typer.testing import CliRunner

import rescrl_jax as rc
from manual import ROOT
from rescrl_jax.cli import main, run, solve
from rescrl_jax.files import atomically
from rescrl_jax.sweeps import folders
from rescrl_jax.sweeps.checkpoint import open_checkpoint
from rescrl_jax.sweeps.fingerprint import Identity
from rescrl_jax.sweeps.progress import track

DATA = ROOT / "tests/data/format1"
SOLVE, RUN = f"solve {DATA}/problem.npz", f"run {DATA}/config.toml"


@pytest.fixture(autouse=True)
def _no_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in (run, solve):
        monkeypatch.setattr(module, "sweep", lambda *_, **__: pytest.fail("the work began"))


def error_of(line):
    result = CliRunner().invoke(main.app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 1, result.output
    (error,) = result.stderr.splitlines()
    return error


def names(folder="."):
    return {path.name for path in Path(folder).iterdir()}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{SOLVE} --out locked/policy.csv", "the folder locked is read-only"),
        (f"{SOLVE} --out locked.csv --overwrite", "locked.csv is read-only"),
        (f"{SOLVE} --out folder --overwrite", "folder is a folder, but a file is needed"),
        (f"{SOLVE} --out file/policy.csv", "file is a file, but a folder is needed"),
        (f"{SOLVE} --alpha '1, 2' --plot locked/a.png", "the folder locked is read-only"),
        (f"{SOLVE} --alpha '1, 2' --plot noext", "noext needs an extension"),
        (f"{SOLVE} --alpha '1, 2' --plot a.pgn", "unknown format for --plot: '.pgn'"),
        (f"{SOLVE} --alpha '1, 2' --plot a.png --out folder/../a.png", "its own file"),
        (f"{RUN} --out locked", "the folder locked is read-only"),
        (f"{RUN} --out locked/new/out", "the folder locked is read-only"),
        (f"{RUN} --out file", "file is a file, but a folder is needed"),
        (f"{RUN} --out folder --overwrite", "results.nc is a folder"),
        ("paper --out locked", "the folder locked is read-only"),
        ("paper --out file", "file is a file, but a folder is needed"),
    ],
)
def test_a_bad_place_is_refused_before_the_work(line, message, monkeypatch):
    for folder in ("locked", "folder/results.nc"):
        Path(folder).mkdir(parents=True)
    for file in ("locked.csv", "file"):
        Path(file).touch()
    # Permissions do not bind root, who may be running the tests.
    monkeypatch.setattr(os, "access", lambda at, mode: mode == os.R_OK or Path(at).stem != "locked")
    assert message in error_of(line)


def test_the_default_picture_does_not_take_the_policys_name():
    assert solve._unused_name(Path("tradeoff.png")) == Path("tradeoff-2.png")


def test_a_bad_or_busy_checkpoint_is_refused_before_the_work(monkeypatch):
    def refusal(folder):
        with pytest.raises(ValueError, match=folder) as caught:
            rc.sweep(rc.problems.three_locations(), checkpoint=folder, progress=pytest.fail)
        return str(caught.value)

    Path("file").touch()
    assert "a folder is needed" in refusal("file")
    with open_checkpoint(Path("shared"), ""):
        Path("shared/.chunk-0.0123abcd.partial.npz").touch()
        assert "in use by another run" in refusal("shared")
    assert names("shared") == {".chunk-0.0123abcd.partial.npz"}
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert "read-only" in refusal("shared")


HOLD = """
import filelock, sys
with filelock.FileLock(sys.argv[1]):
    print(flush=True)
    input()
"""


def test_a_folder_is_refused_while_another_process_has_it_and_not_after_a_kill():
    command = [sys.executable, "-c", HOLD, f"out/{folders.LOCK_PREFIX}0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        for line in (f"{RUN} --out out", f"{RUN} --out out --overwrite", "paper --out out"):
            assert "out is in use by another run" in error_of(line)
        holder.kill()
    with folders.claimed(Path("out")):
        pass
    assert names("out") == set()


def test_bad_input_leaves_no_folder(monkeypatch):
    monkeypatch.setattr(run, "sweep", rc.sweep)
    assert "unknown axis" in error_of(f"{RUN} --out out --set over.aplha=[1]")
    assert names() == set()


def test_a_failed_save_is_one_line_and_keeps_the_checkpoint(monkeypatch):
    results = rc.load_results(DATA / "results.nc")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def swept(checkpoint, **_):
        with open_checkpoint(
            checkpoint, Identity("abc", *np.zeros((3, 4), "S16"), np.zeros(4, bool), (4,), False)
        ) as store:
            store.save(np.arange(4), {}, [])
        return results.assign(large=("step", ["x" * 10**6] * 2))

    def save_on_a_small_disk(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
        try:
            rc.save_results(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(run, "sweep", swept)
    monkeypatch.setattr(run, "save_results", save_on_a_small_disk)
    assert error_of(f"{RUN} --out out") == (
        "error: out/results.nc: File too large. Saved runs are in out/checkpoint. The same "
        "command resumes."
    )
    assert names("out") == {"checkpoint", "config.png", "summary.csv"}
    assert names("out/checkpoint") == {"chunk-000000000000-4-abc.npz"}


def test_what_a_killed_save_left_is_cleared_by_the_next():
    others = {".other.0123abcd.partial.nc", ".a[1].b.0123abcd.partial.nc"}
    for name in (".a[1].0123abcd.partial.nc", ".a[1].nc.lock", *others):
        Path(name).touch()
    rc.save_results(xarray.Dataset(), "a[1].nc")
    assert names() == {"a[1].nc", *others}
    Path(".chunk-000000000007-3.0123abcd.partial.npz").touch()
    with open_checkpoint(Path(), ""):
        pass
    assert names() == {"a[1].nc", *others}


def test_a_save_in_progress_is_not_taken_for_a_killed_one():
    def write():
        with atomically(Path("file")) as scratch:
            scratch.write_text("second")

    with atomically(Path("file")) as scratch:
        scratch.write_text("first")
        (second := threading.Thread(target=write)).start()
        second.join(0.1)
        assert scratch.exists()
    second.join()
    assert (names(), Path("file").read_text()) == ({"file"}, "second")


def test_saving_makes_no_folder():
    with pytest.raises(FileNotFoundError, match="nowhere/problem.npz"):
        rc.save_problem(rc.problems.three_locations(), "nowhere/problem.npz")


def test_progress_in_a_log_is_one_line(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    with track(True, 0, 1) as report:
        for _ in range(100):
            report(0.01)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("1 of 1 runs")
