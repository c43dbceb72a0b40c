"""Holding a kernel against XLA, on the device itself, before it is trusted.

A kernel that passes is not tried again, in this process or a later one. Its verdict is a JSON file
with `format_version` and `speed_up`, whose name is a digest of all that the verdict depends on.
"""

import contextlib
import importlib.util
import json
import math
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from rescrl_jax.batching.switch import kernel_setting
from rescrl_jax.codegen.cache import cached
from rescrl_jax.codegen.launch import launcher

FORMAT_VERSION = 1
_ROUNDING = {"float32": 1e-4, "float64": 1e-11}
_LARGEST_ERROR = 0.05
_CHECKED_STEPS, _TIMED_STEPS = 3, 25
_LOCK = threading.RLock()

Contender = Callable[[Any, int], Any]  # from inputs and a count of steps to results by run


class Outcome(NamedTuple):
    failure: str | None
    speed_up: float = math.nan  # against XLA. An emulated kernel is not timed

    @property
    def is_used(self) -> bool:
        return not self.failure and (self.speed_up > 1 or kernel_setting() != "tuned")


OUTCOMES: dict[tuple[str, Path | None], Outcome] = {}  # of this process, by name and file


def is_available(platform: str) -> bool:
    """Whether a kernel is worth trying. After one has failed, no other is."""
    if any(outcome.failure for outcome in OUTCOMES.values()):
        return False
    setting = kernel_setting()
    on_a_card = setting in ("tuned", "warp") and platform != "cpu"
    return setting == "generated" or on_a_card and importlib.util.find_spec("warp") is not None


def passes(
    name: str,
    source: str,
    sizes: object,
    device: Any,
    contenders: Callable[[], tuple[Contender, Contender, Any]],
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
        path = cached(
            ".json", device.device_kind, tools.toolchain(), jax.__version__, source, sizes
        )
        if (name, path) not in OUTCOMES:
            OUTCOMES[name, path] = _recalled(path) or _kept(path, _tried(*contenders(), device))
        return OUTCOMES[name, path].is_used
    return False


@contextlib.contextmanager
def guarded(name: str) -> Iterator[None]:
    """Whatever a compiler or a driver raises within, XLA still works. So it is only a warning."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2][:200] or type(error).__name__
        OUTCOMES[name, None] = Outcome(cause)
        warnings.warn(
            f"the generated kernel for {name} failed its check, so XLA runs instead: {cause}. The "
            "results are not affected. `rescrl doctor` shows more.",
            stacklevel=1,
        )


def _recalled(path: Path) -> Outcome | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if (stored := json.loads(path.read_text()))["format_version"] == FORMAT_VERSION:
            return Outcome(None, float(stored["speed_up"]))
    return None


def _kept(path: Path, outcome: Outcome) -> Outcome:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            json.dumps({"format_version": FORMAT_VERSION, "speed_up": outcome.speed_up})
        )
    return outcome


def _tried(ours: Contender, theirs: Contender, inputs: Any, device: Any) -> Outcome:
    """A discount near 1 magnifies rounding. So XLA shows how much, on inputs that are nudged."""
    random = np.random.default_rng(0)

    def nudged(x: Any) -> Any:
        if x.dtype.name not in _ROUNDING:
            return x
        return (np.asarray(x) * (1 - np.finfo(x.dtype).eps * random.uniform(1, 8, x.shape))).astype(
            x.dtype
        )

    runs = (ours, inputs), (theirs, inputs), (theirs, jax.tree.map(nudged, inputs))
    results = (jax.tree.leaves(contender(own, _CHECKED_STEPS)) for contender, own in runs)
    for found, wanted, nearby in zip(*results, strict=True):
        allowed = _ROUNDING.get(wanted.dtype.name, 0) + 16 * _distance(nearby, wanted)
        if (error := _distance(found, wanted)) > min(allowed, _LARGEST_ERROR):
            raise ArithmeticError(f"its answer is off by {error:.1e}")
    return Outcome(None, speed_up(ours, theirs, inputs, device.platform))


def _distance(found: Any, wanted: Any) -> float:
    """The largest, as a share of each run's own size. A NaN is far from any number."""
    if jax.numpy.issubdtype(wanted.dtype, jax.dtypes.prng_key):
        found, wanted = map(jax.random.key_data, (found, wanted))
    found, wanted = (np.asarray(x, float).reshape(len(x), -1) for x in (found, wanted))
    is_finite = np.isfinite(wanted)
    if (is_finite != np.isfinite(found)).any():
        return math.inf
    found, wanted = (np.where(is_finite, x, 0) for x in (found, wanted))
    sizes = np.abs(wanted).max(axis=1, keepdims=True, initial=1)
    return float((np.abs(found - wanted) / sizes).max(initial=0))


def speed_up(ours: Contender, theirs: Contender, inputs: Any, platform: str) -> float:
    if platform == "cpu":
        return math.nan

    def seconds_of(contender: Contender) -> float:
        began = time.perf_counter()
        jax.block_until_ready(contender(inputs, _TIMED_STEPS))
        return time.perf_counter() - began

    least = np.min([[seconds_of(ours), seconds_of(theirs)] for _ in range(3)], axis=0)
    return float(least[1] / least[0])
