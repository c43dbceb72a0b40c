"""Running a kernel's own source on a CPU, to test it. `emulator.cc` stands in for the GPU.

Each kernel is a program of its own, so a bad address ends that program and not this one. `CXX` and
`CXXFLAGS` choose the compiler and add to its options.
"""

import atexit
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from importlib import resources
from pathlib import Path

import numpy as np
from jax.experimental.buffer_callback import Buffer, ExecutionContext

from rescrl_jax.batching.cache import cached, digest
from rescrl_jax.linalg.neighbours import WARP


def toolchain() -> list[str]:
    compiler = os.environ.get("CXX") or "c++"
    flags = os.environ.get("CXXFLAGS", "")
    return shlex.split(f"{compiler} -std=c++17 -O1 -w {flags}")


def load(source: str) -> Path:
    return _program(source, tuple(toolchain()))


@functools.cache
def _program(source: str, command: tuple[str, ...]) -> Path:
    text = resources.files(__package__).joinpath("emulator.cc").read_text()
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    program = folder / "program"

    def compiled() -> bytes:
        (folder / "emulator.cc").write_text(text)
        (folder / "kernel.cu").write_text(source)
        _output([*command, folder / "emulator.cc", "-o", program])
        return program.read_bytes()

    key = digest(command, text, source, platform.platform()) + "-emulated"
    program.write_bytes(cached(key, compiled))
    program.chmod(0o700)
    return program


def launch(
    source: str, blocks: int, context: ExecutionContext, out: Buffer, *inputs: Buffer
) -> None:
    count, shared, per_run = map(np.asarray, inputs)
    numbers = map(str, (blocks * WARP, out.shape[0], count[0]))
    words = _output([load(source), *numbers], per_run.tobytes() + shared.tobytes())
    np.asarray(out)[...] = np.frombuffer(words, np.uint32).reshape(out.shape)


def _output(command: list[str | Path], stdin: bytes = b"") -> bytes:
    done = subprocess.run(command, input=stdin, capture_output=True)
    if done.returncode:
        ending = f"{Path(command[0]).name} ended with status {done.returncode}"
        raise RuntimeError(f"{ending}:\n{done.stderr.decode(errors='replace')}")
    return done.stdout
