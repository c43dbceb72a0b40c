"""What a GPU would be asked to do, from XLA's and NVIDIA's real compilers. It needs no card.

It does need the `cuda` extra. Nothing is run, so the kernel is taken as having passed its trial.
"""

import importlib.util
import math
import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import SingleDeviceSharding

import baselines
import rescrl_jax as rc
from common import table
from rescrl_jax.batching.hot_loop import GPU_BLOCK
from rescrl_jax.core.recording import Recording
from rescrl_jax.linalg.fused import trial
from rescrl_jax.sweeps.grid import Grid
from rescrl_jax.sweeps.jobs import make_jobs
from rescrl_jax.sweeps.programs import Program, Signature
from speed import cases

RUNS = 2**16
H100 = {  # the SXM card's published figures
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


def ours(problem, step_size, device, variants):
    """With `variants`, a set that gains those that are used, the fused kernel is chosen."""

    def verdict(variant, *_):
        if variants is not None:
            variants.add(variant)
        return trial.Verdict(variants is not None and variant.fits, "assumed")

    algorithm = rc.ResOPGPD(step_size, 100)
    (job,) = make_jobs(Grid.of(problem, rc.QuadraticCost(1.0), algorithm, {"alpha": [1, 2]}))
    recording = Recording.plan(algorithm, None, False, False)
    jax.clear_caches()
    with mock.patch.object(trial, "verdict_on", verdict):
        program = Program(Signature.of(job, algorithm, recording, RUNS, np.dtype(float), (device,)))
    program.prepare(10).part("finish"), program.part("start")
    return Module(program.part("advance").as_text()).one_turn(GPU_BLOCK)


def plain(problem, step_size, device):
    alphas = jax.ShapeDtypeStruct((RUNS,), float, sharding=SingleDeviceSharding(device))
    lowered = baselines.plain_jax(problem, step_size, GPU_BLOCK).lower(alphas)
    return Module(lowered.compile().as_text()).one_turn(GPU_BLOCK)


def resources(variant, architecture):
    """What ptxas says of the kernel."""
    import warp

    from rescrl_jax.linalg.fused.launch import kernel_of

    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    ptxas = next((p for f in folders for p in Path(f).glob("*/bin/ptxas")), None) or shutil.which(
        "ptxas"
    )
    with tempfile.TemporaryDirectory() as folder:
        options = {"arch": architecture, "module_dir": folder, "use_ptx": True}
        (ptx,) = warp.compile_aot_module(kernel_of(variant).module, **options)
        command = [ptxas, "-v", f"-arch=sm_{architecture}", ptx, "-o", os.devnull]
        said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    kinds = ("registers", "bytes smem", "bytes spill stores", "bytes stack frame")
    return [f"{int(re.search(rf'([0-9]+) {kind}', said)[1]):,}" for kind in kinds]


def main():
    device, variants, rows = h100(), set(), []
    for name, (problem, size, _) in cases().items():
        each = [ours(problem, size, device, own) for own in (variants, None)]
        each.append(plain(problem, size, device))
        cells = [[f"{c['launches']:,}", f"{c['bytes'] / 1e9:.2f}", c["waits"]] for c in each]
        rows.append([name, *(cell for kind in zip(*cells, strict=True) for cell in kind)])
    measures, programs = (
        ("launches", "GB written", "host waits"),
        ("", ", XLA alone", ", plain JAX"),
    )
    table(
        f"One step of ResOPG-PD for {RUNS:,} runs on an H100, in float64",
        ["problem", *(measure + program for measure in measures for program in programs)],
        rows,
    )
    both = sorted(v._replace(dtype=dtype) for v in variants for dtype in ("float64", "float32"))
    table(
        "The kernel, as ptxas compiles it",
        [
            "variant",
            "card",
            "threads in a block",
            "registers",
            "shared bytes",
            "spilled bytes",
            "stack bytes",
        ],
        [[str(v), f"sm_{card}", v.threads, *resources(v, card)] for v in both for card in (80, 90)],
    )
