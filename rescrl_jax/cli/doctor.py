"""`rescrl doctor`."""

import functools
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from typer import Argument, Exit, Option

from rescrl_jax import problems
from rescrl_jax.algorithms.resopg import ResOPGPD
from rescrl_jax.batching.hints import compiler_options
from rescrl_jax.batching.machine import cores
from rescrl_jax.batching.stored import installed_version
from rescrl_jax.batching.switch import is_tuned, kernel_setting
from rescrl_jax.cli.paths import show_paths
from rescrl_jax.cli.terminal import say, show_table
from rescrl_jax.codegen import trial
from rescrl_jax.codegen.launch import noting_kernels
from rescrl_jax.core.devices import gpu_threshold
from rescrl_jax.core.methods import method_of
from rescrl_jax.linalg.reference import Reference
from rescrl_jax.linalg.transitions import Transitions
from rescrl_jax.model import checks
from rescrl_jax.model.costs import QuadraticCost
from rescrl_jax.model.memory import memory_limit
from rescrl_jax.model.precision import on_device
from rescrl_jax.model.problem import Problem
from rescrl_jax.sweeps.results import versions

_ALLOWED_ERROR = {"float32": 1e-4, "float64": 1e-10}


class _Extra(NamedTuple):
    """One of the package's GPU extras, with the oldest driver and GPU that its CUDA supports."""

    name: str
    cuda: int
    driver: int
    capability: float

    @property
    def command(self) -> str:
        return f"pip install '.[{self.name}]'"

    @property
    def requirements(self) -> str:
        return f"driver {self.driver} and compute capability {self.capability}, or later"

    @property
    def plugin(self) -> str:
        return f"jax-cuda{self.cuda}-plugin"


_EXTRAS = (
    _Extra(name="cuda", cuda=13, driver=580, capability=7.5),
    _Extra(name="cuda12", cuda=12, driver=525, capability=5.2),
)


def doctor(
    runs: Annotated[
        int | None, Option(help="The batch size to time. The default is 4096 on a GPU, else 32.")
    ] = None,
    config: Annotated[
        Path | None, Argument(help="A sweep's TOML file, to check instead of the paper's problems.")
    ] = None,
) -> None:
    """Show the hardware and kernels that sweeps will use, check them, and time them."""
    try:
        device = jax.local_devices()[0]
    except RuntimeError as error:  # as from a CUDA that is too new for the driver
        say(f"JAX could not start: {error}")
        say(_advice_without_gpu())
        raise Exit(1) from None
    on_gpu = device.platform != "cpu"
    runs = checks.whole((4096 if on_gpu else 32) if runs is None else runs, "--runs", 1, 2**16)
    arguments = None if config is None else _sweep_arguments(config)
    _show_machine(device)
    say()
    if arguments:
        show_paths(arguments)
    is_right = bool(arguments) or _check_paper_problems(runs, device)
    for (name, _), (failure, speed_up) in trial.OUTCOMES.items():
        timed = f", and {speed_up:.3g} times as fast as XLA" if speed_up > 0 else " (emulated)"
        say(f"The kernel for {name}: {'FAILED' if failure else f'correct{timed}'}")
        for line in (failure or "").splitlines():
            say(f"  {line}")
    if not is_right:
        say("A kernel gave wrong results. Set RESCRL_KERNELS=reference, and report this output.")
        raise Exit(1)


def _check_paper_problems(runs: int, device: jax.Device) -> bool:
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
    show_table(["problem", "precision", "kernel", "error", "ns each", "speed-up", "check"], rows)
    say()
    method = ResOPGPD(0.05, 1000)
    sweep = {"problem": cases, "cost": QuadraticCost(1), "algorithm": method}
    show_paths(sweep | {"over": {"alpha": np.geomspace(0.01, 1, runs)}, "devices": [device]})
    for name, problem in cases.items() if device.platform != "cpu" else ():
        threshold = gpu_threshold(problem, method_of(method), cores(), has_plain_steps=True)
        say(f"A sweep of {name} uses the GPU from {threshold:,} runs (estimated break-even).")
    return all(row[-1] == "passed" for row in rows)


def _sweep_arguments(config: Path) -> dict[str, Any]:
    from rescrl_jax.configs.config import load_config  # pydantic is slow to import

    return load_config(config).arguments


def _show_machine(device: jax.Device) -> None:
    say(f"{versions()}, cuda-core {installed_version('cuda-core') or 'not installed'}")
    say(f"Host: {cores()} cores, and a memory limit of {memory_limit() / 1e9:,.1f} GB")
    memory = (device.memory_stats() or {}).get("bytes_limit")
    per_device = f", each with {memory / 1e9:,.0f} GB for JAX" if memory else ""
    say(f"Devices: {jax.local_device_count()} x {device.device_kind}{per_device}")
    say(f"Kernels: {kernel_setting()}")
    if device.platform == "cpu":
        say(f"JAX has found no GPU. {_advice_without_gpu()}")
    elif not trial.has_cuda_core() and (installed := _installed_extras()):
        say(f"Generated kernels need cuda-core: {installed[0].command}")


def _installed_extras() -> list[_Extra]:
    """Those whose JAX plugin is installed, through the extra or not."""
    return [extra for extra in _EXTRAS if installed_version(extra.plugin)]


def _advice_without_gpu() -> str:
    """Which extra suits this machine. An installed plugin that suits it is never replaced."""
    if (found := _driver_and_capability()) is None:
        choices = (f"{extra.command} needs {extra.requirements}." for extra in _EXTRAS)
        return f"For an NVIDIA GPU, install one extra. {' '.join(choices)}"
    driver, capability = found
    machine = f"This machine has NVIDIA driver {driver} and compute capability {capability}."
    suitable = [
        extra for extra in _EXTRAS if driver >= extra.driver and capability >= extra.capability
    ]
    if not suitable:
        return f"{machine} JAX needs {_EXTRAS[-1].requirements}."
    installed = _installed_extras()
    chosen = next((extra for extra in suitable if extra in installed), suitable[0])
    if installed == [chosen]:
        return (
            f"{machine} The installed {chosen.plugin} suits it. Check JAX_PLATFORMS and "
            f"CUDA_VISIBLE_DEVICES, or complete the installation: {chosen.command}"
        )
    removals = [
        f"pip uninstall {extra.plugin} jax-cuda{extra.cuda}-pjrt"
        for extra in installed
        if extra != chosen
    ]
    return f"{machine} Run: {' && '.join([*removals, chosen.command])}"


def _driver_and_capability() -> tuple[int, float] | None:
    """The driver's major version and the oldest GPU's compute capability, from nvidia-smi."""
    command = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=20)
        rows = (line.split(",") for line in output.splitlines())
        return min((int(driver.split(".")[0]), float(capability)) for driver, capability in rows)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _examine(problem: Problem, dtype: str, runs: int, device: jax.Device) -> list[str]:
    """The table's cells for one problem: its kernel's error and speed against the reference."""
    random = np.random.default_rng(0)
    shape = runs, problem.num_states
    with jax.enable_x64(dtype == "float64"), noting_kernels() as generated:
        kernel = on_device(problem.kernel)
        policies = jnp.asarray(random.dirichlet(np.ones(problem.num_actions), shape), float)
        rhs = jnp.asarray(random.normal(size=(*shape, 1 + len(problem.constraint_names))), float)
        options = compiler_options(device.platform)

        def measure(use_reference: bool) -> tuple[np.ndarray, float]:
            solve = functools.partial(_solve_batch, use_reference=use_reference)
            compiled = jax.jit(solve, compiler_options=options)
            return _timed(lambda: compiled(kernel, policies, rhs))

        values, seconds = measure(use_reference=not is_tuned())
        expected, reference_seconds = measure(use_reference=True)
    error = float(np.max(abs(values - expected)) / np.max(abs(expected)))
    return [
        f"{problem.footprint.kind} ({'warp' if generated else 'xla'})",
        f"{error:.0e}",
        f"{1e9 * seconds / runs:,.0f}",
        f"{reference_seconds / seconds:.1f}x",
        "passed" if error <= _ALLOWED_ERROR[dtype] else "FAILED",
    ]


def _solve_batch(kernel: Transitions, policies: Array, rhs: Array, *, use_reference: bool) -> Array:
    def solve(policy: Array, signals: Array) -> Array:
        solver = Reference(kernel) if use_reference else kernel
        return solver.solve(policy, jnp.asarray(0.9, float), signals, guess=None, transpose=False)

    return jax.vmap(solve)(policies, rhs)


def _timed(function: Callable[[], Array]) -> tuple[np.ndarray, float]:
    """The result, and the shortest time of several calls, since the first one compiles."""
    seconds = []
    for _ in range(6):
        began = time.perf_counter()
        result = function().block_until_ready()
        seconds.append(time.perf_counter() - began)
    return np.asarray(result), min(seconds)
