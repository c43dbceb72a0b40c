"""Holding the kernel against XLA's elimination, on the device itself, before it is trusted."""

import functools
import importlib.util
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.batching.placement import devices_of
from rescrl_jax.batching.switch import kernel_setting
from rescrl_jax.linalg.fused.variant import Variant

_DISTINCT_RUNS = 37
_ALLOWED_ERROR = {"float32": 1e-4, "float64": 1e-11}
_REPEATS = 5
_LOCK = threading.RLock()


class Rival(NamedTuple):
    """XLA's way of solving one structure."""

    solve: Callable[..., Array]  # (transpose, *transitions, policy, discount, rhs), on lanes
    example: Callable[[Variant, np.random.Generator], list[Any]]  # one run's transitions


class Verdict(NamedTuple):
    is_used: bool
    reason: str
    speed_up: float = float("nan")


# By variant, the lanes of each argument, and platform.
VERDICTS: dict[tuple[Variant, tuple[int, ...], str], Verdict] = {}


def is_available() -> bool:
    """Whether the kernel is worth trying in this process."""
    has_failed = any(verdict.reason.startswith("failed") for verdict in VERDICTS.values())
    is_wanted = kernel_setting() in ("tuned", "warp")
    return is_wanted and not has_failed and importlib.util.find_spec("warp") is not None


def fused_solve(variant: Variant, *arrays: Array) -> Array:
    from rescrl_jax.linalg.fused import launch  # Warp is optional, and slow to import

    return launch.solve(variant, *arrays)


def verdict_on(variant: Variant, lanes: tuple[int, ...], platform: str, rival: Rival) -> Verdict:
    with _LOCK:
        if (key := (variant, lanes, platform)) in VERDICTS:
            return VERDICTS[key]
        if not is_available():
            return Verdict(False, "not available")
        if not variant.fits:
            return VERDICTS.setdefault(key, Verdict(False, "too large for shared memory"))
        if not (devices := devices_of(platform)):  # the program is being compiled for elsewhere
            return Verdict(False, "no device to try it on")
        try:
            with jax.core.eval_context(), jax.default_device(devices[0]):
                VERDICTS[key] = _tried(variant, lanes, rival)
        except Exception as error:  # whatever a compiler or a driver raises, XLA still works
            cause = str(error).strip().partition("\n")[0][:200]
            VERDICTS[key] = Verdict(False, f"failed: {cause}")
            warnings.warn(
                f"the Warp kernel ({variant}) failed its check, so XLA's slower one runs instead: "
                f"{cause}. The results are not affected. `rescrl doctor` shows more.",
                stacklevel=1,
            )
        return VERDICTS[key]


def _tried(variant: Variant, lanes: tuple[int, ...], rival: Rival) -> Verdict:
    arrays = _example(variant, lanes, rival)
    contenders = (
        functools.partial(fused_solve, variant),
        functools.partial(rival.solve, variant.transpose),
    )
    ours, theirs = (
        functools.partial(jax.jit(functools.partial(_repeated, f)), arrays) for f in contenders
    )
    found, wanted = ours(1), theirs(1)
    error = float(jnp.max(jnp.abs(found - wanted)) / jnp.max(jnp.abs(wanted)))
    if not (error <= _ALLOWED_ERROR[variant.dtype] and jnp.isfinite(found).all()):
        raise ArithmeticError(f"its answer is off by {error:.1e}")
    seconds = np.min([[seconds_of(ours), seconds_of(theirs)] for _ in range(3)], axis=0)
    speed_up = float(seconds[1] / seconds[0])
    return Verdict(speed_up > 1 or kernel_setting() == "warp", "right", speed_up)


def _repeated(solve: Callable[..., Array], arrays: list[Array], times: Any) -> Array:
    """In a loop, as a sweep runs it. Each solution is the next right-hand side."""
    first = jnp.broadcast_to(arrays[-1], (*arrays[-1].shape[:-1], max(x.shape[-1] for x in arrays)))

    def again(_: Array, last: Array) -> Array:
        return solve(*arrays[:-1], last[..., : arrays[-1].shape[-1]])

    return lax.fori_loop(0, times, again, first)


def seconds_of(run: Callable[[int], Array]) -> float:
    began = time.perf_counter()
    run(_REPEATS).block_until_ready()
    return time.perf_counter() - began


def _example(variant: Variant, lanes: tuple[int, ...], rival: Rival) -> list[Array]:
    """Random arguments, which differ between runs wherever the real ones do."""
    random = np.random.default_rng(0)

    def one_run() -> list[Any]:
        policy = random.dirichlet(np.ones(variant.actions), variant.states)
        rhs = random.normal(size=(variant.states, variant.columns))
        return [*rival.example(variant, random), policy, np.array(random.uniform(0.5, 0.95)), rhs]

    runs, arrays = [one_run() for _ in range(min(_DISTINCT_RUNS, max(lanes)))], []
    for count, each in zip(lanes, zip(*runs, strict=True), strict=True):
        dtype = variant.dtype if each[0].dtype.kind == "f" else None
        arrays.append(jnp.asarray(np.stack(each, -1), dtype)[..., np.arange(count) % len(runs)])
    return arrays
