"""What a GPU would be asked to do, from XLA's and NVIDIA's real compilers. It needs no GPU.

It does need the `cuda` extra. Nothing is run, so each kernel is taken as having passed its check.
"""

import functools
import importlib.util
import itertools
import math
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from cuda.bindings import nvrtc
from jax.experimental import topologies
from jax.sharding import SingleDeviceSharding

import baselines
import rescrl_jax as rc
from common import seconds, table
from rescrl_jax.batching.hot_loop import GPU_BLOCK
from rescrl_jax.batching.switch import kernels_as
from rescrl_jax.codegen import card, evaluation, launch, trial
from rescrl_jax.core.recording import Recording
from rescrl_jax.sweeps.grid import Grid
from rescrl_jax.sweeps.jobs import make_jobs
from rescrl_jax.sweeps.programs import ADVANCE, START, BatchProgram
from rescrl_jax.sweeps.signature import Signature, shared_inputs
from speed import cases

RUNS = 2**16
H100 = {  # the SXM model's published figures
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "core_count": 132,
    "fpus_per_core": 128,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "memory_bandwidth": 3352 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 * 10**9,
}
# What one multiprocessor has, by architecture: registers, shared bytes, blocks and warps.
CARDS = {80: (2**16, 164 * 1024, 32, 64), 90: (2**16, 228 * 1024, 32, 64)}
NO_LAUNCH = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}


def h100():
    figures = " ".join(f"{name}: {value}" for name, value in H100.items())
    capability = "cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }"
    config = f'gpu_device_info {{ {figures} {capability} }} platform_name: "CUDA"'
    config += ' dnn_version_info { major: 9 minor: 10 } device_description_str: "NVIDIA H100"'
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=config, topology="1x1x1"
    ).devices[0]


class Module:
    """Optimised HLO, as text."""

    def __init__(self, text):
        found = re.findall(
            r"^(?:ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL
        )
        self.text, self.bodies = text, {name: body.splitlines() for name, body in found}

    def one_turn(self, length):
        """The counts for one turn of the loop that has this many."""
        (loop,) = (line for line in self.text.splitlines() if _turns(line) == length)
        return self.count(_called(loop, "body"))

    def one_block(self):
        """The counts for one turn of the outermost loop, which goes from record to record."""
        (entry,) = re.findall(r"^ENTRY %(\S+)", self.text, re.MULTILINE)
        (loop,) = (line for line in self.bodies[entry] if " while(" in line)
        return self.count(_called(loop, "body"))

    def count(self, name):
        counts = Counter()
        for line in self.bodies[name]:
            shape, operation = re.search(r" = (.*?) ([a-z][a-z-]*)\(", line).groups()
            if operation == "while":
                turns, inner = _turns(line), self.count(_called(line, "body"))
                counts.update({key: value * (turns or 1) for key, value in inner.items()})
                counts["waits"] += turns is None
            elif operation == "call":
                counts += self.count(_called(line, "to_apply"))
            elif operation == "conditional":
                counts["waits"] += 1
            elif operation not in NO_LAUNCH and not operation.endswith("-done"):
                counts.update(launches=1, bytes=self._written(line, shape))
                counts["kernels"] += operation == "custom-call"
        return counts

    def _written(self, line, shape):
        """An update in place writes only its slice."""
        body = self.bodies[_called(line, "calls")] if "calls=" in line else []
        root = next((own for own in body if own.lstrip().startswith("ROOT")), "")
        if update := re.search(r" dynamic-update-slice\(%\S+ (%[\w.-]+)", root):
            shape = next(own.split(" = ")[1].split()[0] for own in body if f"{update[1]} = " in own)
        sizes = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shape)
        return sum(
            int(bits or 8) // 8 * math.prod(map(int, filter(None, dims.split(","))))
            for bits, dims in sizes
        )


def _turns(line):
    found = " while(" in line and re.search(r'known_trip_count":\{"n":"(\d+)', line)
    return int(found[1]) if found else None


def _called(line, role):
    return re.search(rf"{role}=%([\w.-]+)", line)[1]


def opaque_call(callback, result):
    """The launch as XLA sees it. A client with no GPU cannot hold the attached Python object."""
    return jax.ffi.ffi_call("xla_buffer_python_gpu_callback", result)


def ours(problem, step_size, device, setting, dtype="float64"):
    """The program that takes the steps, its kernel, and the seconds that generating that took."""
    algorithm, translating = rc.ResOPGPD(step_size, 100), []
    (job,) = make_jobs(Grid.of(problem, rc.QuadraticCost(1.0), algorithm, {"alpha": [1, 2]}))
    recording, sources = Recording(), []

    def timed(*arguments, translated=launch.translated):
        began, found = time.perf_counter(), translated(*arguments)
        translating.append(time.perf_counter() - began)
        return found

    jax.clear_caches()
    with (
        jax.enable_x64(dtype == "float64"),
        kernels_as(setting),
        mock.patch.object(trial, "passes", lambda _, source, *rest: not sources.append(source)),
        mock.patch.object(evaluation, "devices_of", return_value=jax.devices("cpu")),
        mock.patch.object(launch, "translated", timed),
        mock.patch.object(launch, "buffer_callback", opaque_call),
    ):
        shared = shared_inputs(job, np.dtype(dtype))
        signature = Signature.of(job, shared, recording, RUNS, np.dtype(dtype), (device,))
        program = BatchProgram(signature).prepare()
        program.choose_path(None, None)
    program.part(START)
    return Module(program.part(ADVANCE).as_text()), sources, sum(translating)


def plain(problem, step_size, device):
    alphas = jax.ShapeDtypeStruct((RUNS,), float, sharding=SingleDeviceSharding(device))
    lowered = baselines.plain_jax(problem, step_size, GPU_BLOCK).lower(alphas)
    return Module(lowered.compile().as_text()).one_turn(GPU_BLOCK)


def as_ptx(source, architecture):
    """From NVRTC itself, since `cuda.core` gives PTX only where there is a driver."""
    _, program = nvrtc.nvrtcCreateProgram((source + card._ENTRY).encode(), b"steps.cu", 0, [], [])
    options = [b"-arch=compute_%d" % architecture, b"-std=c++17", b"-default-device"]
    nvrtc.nvrtcCompileProgram(program, len(options), options)
    ptx = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
    nvrtc.nvrtcGetPTX(program, ptx)
    return ptx.rstrip(b"\0")


def resources(ptx, architecture):
    """Registers, shared bytes, spilled bytes and stack bytes, as ptxas reports them."""
    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    ptxas = next((p for f in folders for p in Path(f).glob("*/bin/ptxas")), shutil.which("ptxas"))
    with tempfile.NamedTemporaryFile(suffix=".ptx") as file:
        Path(file.name).write_bytes(ptx)
        command = [ptxas, "-v", f"-arch=sm_{architecture}", file.name, "-o", os.devnull]
        said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    kinds = ("registers", "bytes smem", "bytes spill stores", "bytes stack frame")
    return [max(map(int, re.findall(rf"(\d+) {kind}", said)), default=0) for kind in kinds]


def occupancy(registers, shared, architecture):
    """The share of a multiprocessor's warps that fit. Each quarter of it has its own registers."""
    all_registers, all_shared, blocks, warps = CARDS[architecture]
    by_registers = 4 * (all_registers // 4 // (256 * math.ceil(registers / 8)))
    return min(by_registers, all_shared // (shared + 1024), blocks) / warps


def traffic_in_the_loop(ptx):
    """The loads from and stores to global memory within the widest backward branch."""
    text = ptx.decode()
    labels = {found[1]: found.start() for found in re.finditer(r"^(\$\w+):", text, re.MULTILINE)}
    jumps = [(labels[found[1]], found.start()) for found in re.finditer(r"bra\S*\s+(\$\w+);", text)]
    begin, end = max(jumps, key=lambda jump: jump[1] - jump[0])
    # An access that names no space may be global.
    spaces = re.findall(r"\b(ld|st)\.(?!local|shared|param|const)", text[begin:end])
    return spaces.count("ld"), spaces.count("st")


def kernel_rows(name, dtype, source, generating):
    for architecture in CARDS:
        ptx = as_ptx(source, architecture)
        compiling = seconds(functools.partial(card.compiled, source, f"sm_{architecture}"))
        registers, shared, *_ = found = resources(ptx, architecture)
        threads = re.search(r"THREADS = (\d+)", source)[1]
        yield [
            *(name, dtype, f"sm_{architecture}", threads, *(f"{count:,}" for count in found)),
            f"{occupancy(registers, shared, architecture):.0%}",
            *traffic_in_the_loop(ptx),
            f"{generating:.1f} + {compiling:.1f}",
        ]


def main():
    jax.config.update("jax_enable_compilation_cache", False)
    device, rows, fallbacks, kernels = h100(), [], [], []
    for (name, (problem, size, _)), dtype in itertools.product(
        cases().items(), ("float64", "float32")
    ):
        module, (source,), generating = ours(problem, size, device, "generated", dtype)
        kernels += kernel_rows(name, dtype, source, generating)
        if dtype == "float32":
            continue
        block = module.one_block()
        partly, alone = (
            ours(problem, size, device, own)[0].one_turn(GPU_BLOCK) for own in ("warp", "xla")
        )
        each = [block, alone, plain(problem, size, device)]
        cells = [[f"{c['launches']:,}", f"{c['bytes'] / 1e9:.2f}", c["waits"]] for c in each]
        cells[0][0] = block["kernels"]
        rows.append([name, *(cell for kind in zip(*cells, strict=True) for cell in kind)])
        rows[-1].append(block["launches"] - block["kernels"])
        fallbacks.append(
            [name, partly["launches"], f"{partly['bytes'] / 1e9:.2f}", partly["waits"]]
        )
    measures = "launches", "GB written", "host waits"
    programs = "", ", XLA alone", ", plain JAX"
    table(
        f"ResOPG-PD for {RUNS:,} runs on an H100, in float64: our block of any number of steps, "
        "and one step of the others",
        ["problem", *(a + b for a in measures for b in programs), "launches that pack and unpack"],
        rows,
    )
    table("One step with a kernel for each evaluation", ["problem", *measures], fallbacks)
    header = "problem, precision, GPU, threads for a run, registers, shared bytes, spilled bytes, "
    header += "stack bytes, occupancy, global loads in the loop, global stores in the loop, "
    header += "seconds to generate + compile"
    table("The generated kernel, as NVRTC and ptxas compile it", header.split(", "), kernels)
