"""Checking a kernel against XLA, on the device itself, before it is trusted.

The result for a kernel that is correct and faster is cached under a digest of all its dependencies,
and a later process checks only that it still launches. A kernel that failed or was slower is
retried by each process, since a busy GPU can make a good kernel look bad.
"""

import contextlib
import importlib.util
import math
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from rescrl_jax.aliases import AnyArray, PyTree
from rescrl_jax.batching.cache import digest, read_entry, write_entry
from rescrl_jax.batching.switch import kernel_setting
from rescrl_jax.codegen.launch import launcher

_ROUNDING = {"float32": 1e-4, "float64": 1e-11}
_LARGEST_ERROR = 0.05
_CHECKED_STEPS = 3
_TIMED_SECONDS = 0.05
_MOST_TIMED_STEPS = 4**8
_LOCK = threading.RLock()

Contender = Callable[[PyTree, int], PyTree]  # from inputs and a count of steps to results by run


class Outcome(NamedTuple):
    failure: str | None
    speed_up: float = math.nan  # against XLA. An emulated kernel is not timed

    @property
    def is_used(self) -> bool:
        return not self.failure and (self.speed_up > 1 or kernel_setting() != "tuned")


OUTCOMES: dict[tuple[str, str | None], Outcome] = {}  # of this process, by name and key


def is_available(platform: str) -> bool:
    """Whether a kernel is worth trying. After one has failed, no other is."""
    return is_enabled(platform) and not any(outcome.failure for outcome in OUTCOMES.values())


def is_enabled(platform: str) -> bool:
    """Whether the setting and the installed packages allow generated kernels."""
    setting = kernel_setting()
    on_a_card = setting in ("tuned", "warp") and platform != "cpu"
    return setting == "generated" or on_a_card and has_cuda_core()


def has_cuda_core() -> bool:
    return all(importlib.util.find_spec(name) for name in ("cuda", "cuda.core"))


def passes(
    name: str,
    source: str,
    sizes: object,
    device: jax.Device,
    contenders: Callable[[], tuple[Contender, Contender, PyTree]],
) -> bool:
    """Whether to use the kernel, which is then loaded.

    `contenders` gives it, XLA's path and their inputs. `sizes` is whatever else their speeds
    depend on.
    """
    with _LOCK, guarded(name):
        if not is_available(device.platform):
            return False
        tools = launcher(device.platform)
        tools.load(source)
        software = tools.toolchain(), jax.__version__, device.client.platform_version
        key = digest(device.device_kind, software, source, sizes) + "-verdict"
        if (name, key) not in OUTCOMES:
            generated, xla, inputs = contenders()
            # Whatever the cache says, a launch that fails must do so here, where XLA can take over.
            jax.block_until_ready(generated(inputs, 1))
            OUTCOMES[name, key] = _cached_outcome(key) or _cache_unless_slower(
                key, _run_trial(generated, xla, inputs, device)
            )
        return OUTCOMES[name, key].is_used
    return False


@contextlib.contextmanager
def guarded(name: str) -> Iterator[None]:
    """Whatever a compiler or a driver raises within, XLA still works. So it is only a warning."""
    try:
        yield
    except Exception as error:
        message = str(error).strip() or type(error).__name__
        OUTCOMES[name, None] = Outcome(message)
        headline, *details = message.splitlines()
        error_lines = [line for line in details if "error" in line.lower()]
        cause = " ".join([headline, *error_lines[:1]])
        warnings.warn(
            f"the generated kernel for {name} failed its check, so XLA runs instead: {cause}. The "
            "results are not affected. `rescrl doctor` shows the whole error.",
            stacklevel=1,
        )


def _cached_outcome(key: str) -> Outcome | None:
    return None if (entry := read_entry(key)) is None else Outcome(None, float(entry))


def _cache_unless_slower(key: str, outcome: Outcome) -> Outcome:
    if not outcome.speed_up <= 1:
        write_entry(key, str(outcome.speed_up).encode())
    return outcome


def _run_trial(generated: Contender, xla: Contender, inputs: PyTree, device: jax.Device) -> Outcome:
    """A discount near 1 magnifies rounding. So XLA shows how much, on inputs that are perturbed."""
    random = np.random.default_rng(0)

    def perturbed(leaf: AnyArray) -> AnyArray:
        if leaf.dtype.name not in _ROUNDING:
            return leaf
        factors = 1 - np.finfo(leaf.dtype).eps * random.uniform(1, 8, leaf.shape)
        return (np.asarray(leaf) * factors).astype(leaf.dtype)

    runs = (generated, inputs), (xla, inputs), (xla, jax.tree.map(perturbed, inputs))
    results = (
        jax.tree.leaves(contender(arguments, _CHECKED_STEPS)) for contender, arguments in runs
    )
    for actual, expected, nearby in zip(*results, strict=True):
        allowed = _ROUNDING.get(expected.dtype.name, 0) + 16 * _distance(nearby, expected)
        if (error := _distance(actual, expected)) > min(allowed, _LARGEST_ERROR):
            raise ArithmeticError(f"its answer is off by {error:.1e}")
    return Outcome(None, speed_up(generated, xla, inputs, device.platform))


def _distance(actual: AnyArray, expected: AnyArray) -> float:
    """The largest difference, relative to each run's magnitude. A NaN is far from any number."""
    if jax.numpy.issubdtype(expected.dtype, jax.dtypes.prng_key):
        actual, expected = map(jax.random.key_data, (actual, expected))
    actual, expected = (np.asarray(x, float).reshape(len(x), -1) for x in (actual, expected))
    is_finite = np.isfinite(expected)
    if (is_finite != np.isfinite(actual)).any():
        return math.inf
    actual, expected = (np.where(is_finite, x, 0) for x in (actual, expected))
    sizes = np.abs(expected).max(axis=1, keepdims=True, initial=1)
    return float((np.abs(actual - expected) / sizes).max(initial=0))


def speed_up(generated: Contender, xla: Contender, inputs: PyTree, platform: str) -> float:
    if platform == "cpu":
        return math.nan

    return _seconds_for_a_step(xla, inputs) / _seconds_for_a_step(generated, inputs)


def _seconds_for_a_step(contender: Contender, inputs: PyTree) -> float:
    """What further steps add, over enough of them to outweigh the noise in a call's fixed cost."""

    def seconds_of(steps: int) -> float:
        began = time.perf_counter()
        jax.block_until_ready(contender(inputs, steps))
        return time.perf_counter() - began

    fixed = min(seconds_of(1) for _ in range(3))
    steps = 16
    while (seconds := seconds_of(steps)) < 2 * fixed + _TIMED_SECONDS and steps < _MOST_TIMED_STEPS:
        steps *= 4
    return max(min(seconds, seconds_of(steps)) - fixed, 1e-9) / (steps - 1)
