"""Running a kernel's own source on a CPU, to test it. `emulator.cc` stands in for the card.

Each kernel is a program of its own, so a bad address ends that program and not this one. `CXX` and
`CXXFLAGS` choose the compiler and add to its options.
"""

import os
import shlex
import subprocess
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from rescrl_jax.codegen.cache import cached


def toolchain() -> list[str]:
    compiler, more = os.environ.get("CXX") or "c++", os.environ.get("CXXFLAGS", "")
    return shlex.split(f"{compiler} -std=c++17 -O1 -w {more}")


def load(source: str) -> Path:
    text = resources.files(__package__).joinpath("emulator.cc").read_text()
    if (program := cached(".emulated", toolchain(), text, source)).exists():
        return program
    program.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=program.parent) as folder:
        Path(folder, "emulator.cc").write_text(text)
        Path(folder, "kernel.cu").write_text(source)
        _output([*toolchain(), Path(folder, "emulator.cc"), "-o", Path(folder, "program")])
        return Path(folder, "program").replace(program)


def run(source: str, threads: int, shape: tuple[int, int], *arguments: Array) -> Array:
    def emulate(count: Any, *buffers: Any) -> np.ndarray:
        shared, own = (np.asarray(words).tobytes() for words in buffers)
        numbers = map(str, (threads, shape[0], np.asarray(count)[0]))
        words = _output([load(source), *numbers], own + shared)
        return np.frombuffer(words, np.uint32).reshape(shape)

    return jax.pure_callback(emulate, jax.ShapeDtypeStruct(shape, np.uint32), *arguments)


def _output(command: list[Any], given: bytes = b"") -> bytes:
    done = subprocess.run(command, input=given, capture_output=True)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        cause = next((line for line in lines if "error" in line.lower()), "it gave no reason")
        raise RuntimeError(f"{Path(command[0]).name} ended with status {done.returncode}: {cause}")
    return done.stdout
