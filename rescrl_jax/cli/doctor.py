"""`rescrl doctor`."""

import functools
import importlib.metadata
import time
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from typer import Argument, Exit, Option

from rescrl_jax import problems
from rescrl_jax.algorithms.resopg import ResOPGPD
from rescrl_jax.batching.hints import compiler_options
from rescrl_jax.batching.machine import cores
from rescrl_jax.batching.switch import is_tuned, kernel_setting
from rescrl_jax.cli.paths import show_paths
from rescrl_jax.cli.terminal import say, show_table
from rescrl_jax.codegen import trial
from rescrl_jax.codegen.launch import noting_kernels
from rescrl_jax.linalg.reference import Reference
from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.costs import QuadraticCost
from rescrl_jax.model.interface import footprint_of, gpu_threshold, transitions_of
from rescrl_jax.model.memory import memory_limit
from rescrl_jax.model.precision import on_device
from rescrl_jax.sweeps.results import versions

_ALLOWED_ERROR = {"float32": 1e-4, "float64": 1e-10}


def doctor(
    runs: Annotated[
        int | None, Option(help="How many to time at once. The default is 4096 on a GPU, or 32.")
    ] = None,
    config: Annotated[
        Path | None, Argument(help="A sweep's TOML file, to check that in place of the paper's.")
    ] = None,
) -> None:
    """Show the hardware and kernels that sweeps will use, check them, and time them."""
    device = jax.local_devices()[0]
    on_gpu = device.platform != "cpu"
    runs = checks.whole((4096 if on_gpu else 32) if runs is None else runs, "--runs", 1, 2**16)
    arguments = None if config is None else _loaded(config)
    _show_machine(device)
    say()
    if arguments:
        show_paths(arguments)
    is_right = bool(arguments) or _check_the_papers(runs, device)
    for (name, _), (failure, speed_up) in trial.OUTCOMES.items():
        timed = f", and {speed_up:.3g} times as fast as XLA" if speed_up > 0 else " (emulated)"
        say(f"The kernel for {name}: {'FAILED' if failure else f'right{timed}'}")
        for line in (failure or "").splitlines():
            say(f"  {line}")
    if not is_right:
        say("A kernel gave wrong numbers. Set RESCRL_KERNELS=reference, and report this output.")
        raise Exit(1)


def _check_the_papers(runs: int, device: Any) -> bool:
    cases = {
        "three locations": problems.three_locations(),
        "random": problems.random_cmdp(),
        "grid": problems.monitoring_grid(),
    }
    rows = [
        [name, dtype, *_examine(problem, dtype, runs, device)]
        for name, problem in cases.items()
        for dtype in _ALLOWED_ERROR
    ]
    say(f"Evaluating {runs:,} policies, against the reference on the same device:")
    show_table(["problem", "precision", "kernel", "error", "ns for one", "speed-up", "check"], rows)
    say()
    sweep = {"problem": cases, "cost": QuadraticCost(1), "algorithm": ResOPGPD(0.05, 1000)}
    show_paths(sweep | {"over": {"alpha": np.geomspace(0.01, 1, runs)}, "devices": [device]})
    for name, problem in cases.items() if device.platform != "cpu" else ():
        threshold = gpu_threshold(problem, cores(), has_plain_steps=True)
        say(f"A sweep of {name} moves to the GPU from {threshold:,} runs, which is an estimate.")
    return all(row[-1] == "passed" for row in rows)


def _loaded(config: Path) -> dict[str, Any]:
    from rescrl_jax.io.config import load_config  # pydantic is slow to import

    return load_config(config).arguments


def _show_machine(device: Any) -> None:
    has_launcher = trial.has_cuda_core()
    launcher = importlib.metadata.version("cuda-core") if has_launcher else "not installed"
    say(f"{versions()}, cuda-core {launcher}")
    say(f"Host: {cores()} cores, and a memory limit of {memory_limit() / 1e9:,.1f} GB")
    room = (device.memory_stats() or {}).get("bytes_limit")
    each = f", each with {room / 1e9:,.0f} GB for JAX" if room else ""
    say(f"Devices: {jax.local_device_count()} x {device.device_kind}{each}")
    say(f"Kernels: {kernel_setting()}")
    if device.platform == "cpu":
        say("JAX has found no GPU. For an NVIDIA card, install the extra: pip install '.[cuda]'")


def _examine(problem: CMDP, dtype: str, runs: int, device: Any) -> list[Any]:
    random, shape = np.random.default_rng(0), (runs, problem.num_states)
    with jax.enable_x64(dtype == "float64"), noting_kernels() as used:
        kernel = on_device(transitions_of(problem))
        policies = jnp.asarray(random.dirichlet(np.ones(problem.num_actions), shape), float)
        rhs = jnp.asarray(random.normal(size=(*shape, 1 + len(problem.constraint_names))), float)
        options = compiler_options(device.platform)
        (found, ours), (wanted, theirs) = (
            _timed(
                jax.jit(functools.partial(_solve, wrap), compiler_options=options),
                kernel,
                policies,
                rhs,
            )
            for wrap in ((lambda own: own) if is_tuned() else Reference, Reference)
        )
    error = float(np.max(abs(found - wanted)) / np.max(abs(wanted)))
    name = f"{footprint_of(problem).kind} ({'warp' if used else 'xla'})"
    verdict = "passed" if error <= _ALLOWED_ERROR[dtype] else "FAILED"
    return [name, f"{error:.0e}", f"{1e9 * ours / runs:,.0f}", f"{theirs / ours:.1f}x", verdict]


def _solve(wrap: Any, kernel: Any, policies: Any, rhs: Any) -> Any:
    def one(policy: Any, own: Any) -> Any:
        return wrap(kernel).solve(policy, jnp.asarray(0.9, float), own, None, False)

    return jax.vmap(one)(policies, rhs)


def _timed(function: Any, *inputs: Any) -> tuple[np.ndarray, float]:
    seconds = []
    for _ in range(6):
        began, result = time.perf_counter(), function(*inputs).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return np.asarray(result), min(seconds)
