"""Timing and tables. Times drift on shared machines, so trust only ratios within one run."""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import jax

from rescrl_jax.batching.machine import cores


def seconds(function):
    began = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - began


def best_of(functions, repeats=3):
    """Each function's minimum time. Calls are interleaved, so that drift affects all equally."""
    times = {name: [] for name in functions}
    for _ in range(repeats):
        for name, function in functions.items():
            times[name].append(seconds(function))
    return {name: min(values) for name, values in times.items()}


def in_new_process(module, function, *arguments):
    """Call `module.function` in a new process with no cache. Give its result and its peak GB."""
    code = (
        f"import json, {module} as m, common;"
        f"print(json.dumps([m.{function}(*{arguments!r}), common.peak_memory()]))"
    )
    folder = Path(__file__).parent
    unstored = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    out = subprocess.run(
        [sys.executable, "-c", code],
        cwd=folder,
        env=unstored,
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    )
    return json.loads(out.stdout.splitlines()[-1])


def peak_memory():
    """This process's own peak, in GB. `getrusage` would count its parent's too."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e9


def table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    versions = ", ".join(
        f"{name} {importlib.metadata.version(name)}"
        for name in ("rescrl-jax", "jax", "numpy", "clarabel", "cuda-core")
        if any(importlib.metadata.distributions(name=name))
    )
    return (
        f"Device: {jax.device_count()} × {jax.devices()[0].device_kind}. "
        f"Host: {next(names, platform.machine())}, {cores()} cores. "
        f"Python {platform.python_version()}, {versions}."
    )
