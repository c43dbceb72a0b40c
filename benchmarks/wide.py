"""Wide batches in both precisions, against plain JAX on the same device. It is meant for a GPU."""

import itertools

import jax
import numpy as np

import baselines
from common import best_of, table
from speed import cases, our_sweep

RUNS = (11, 256, 4096, 65_536)


def measure(problem, step_size, steps, runs, dtype):
    alphas, few = np.geomspace(0.01, 1, runs), max(steps // 50, 1)
    plain = baselines.plain_jax(problem, step_size, few, dtype)
    options = {"dtype": dtype, "keep": ["gap"], "devices": jax.local_devices()[:1]}
    contenders = {
        "ours": lambda: our_sweep(problem, step_size, steps, alphas, **options),
        "plain": lambda: plain(alphas.astype(dtype)),
    }
    with jax.enable_x64(dtype == "float64"):
        best = best_of(contenders)
    ours, theirs = 1e9 * best["ours"] / steps / runs, 1e9 * best["plain"] / few / runs
    return f"{theirs:,.1f}", f"{ours:,.1f}", f"{theirs / ours:.1f}×", contenders["ours"]().kernel


def main():
    settings = itertools.product(cases().items(), RUNS, ("float64", "float32"))
    table(
        "Wide batches: nanoseconds for one step of one run",
        ["problem", "runs", "dtype", "plain JAX", "`sweep`", "ratio", "kernel"],
        [[name, runs, kind, *measure(*case, runs, kind)] for (name, case), runs, kind in settings],
    )
