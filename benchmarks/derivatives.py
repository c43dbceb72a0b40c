"""Gradients through ResOPG-PD's steps: their error, their time and their memory."""

import os
from unittest import mock

import jax
import numpy as np

import rescrl_jax as rc
from common import best_of, in_new_process, table

# By kernel: the problem, the step size and the steps.
CASES = {
    "tiny": (rc.problems.three_locations, 0.005, 2000),
    "dense": (rc.problems.random_cmdp, 0.02, 200),
    "banded": (rc.problems.monitoring_grid, 0.01, 200),
    "large dense": (lambda: rc.problems.random_cmdp(states=128), 0.02, 100),
    "sparse": (lambda: rc.problems.garnet(200), 0.02, 100),
}


def objective_of(kernel, steps=None):
    """As a function of the step size and α, and where to take it."""
    jax.config.update("jax_enable_x64", True)
    make, step_size, usual_steps = CASES[kernel]
    problem = make()

    def objective(point):
        method = rc.ResOPGPD(point[0], steps or usual_steps)
        return rc.solve(problem, rc.QuadraticCost(point[1]), method).objective

    return jax.jit(objective), np.array([step_size, 0.1])


def runs():
    functions = {kernel: objective_of(kernel) for kernel in CASES}
    return best_of({kernel: lambda f=f, x=x: f(x) for kernel, (f, x) in functions.items()}, 6)


def long_gradient():
    objective, point = objective_of("tiny", 100_000)
    return jax.grad(objective)(point).tolist()


def main():
    with mock.patch.dict(os.environ, RESCRL_KERNELS="reference"):
        reference, _ = in_new_process("derivatives", "runs")
    rows = []
    for kernel in CASES:
        objective, point = objective_of(kernel)
        gradient = jax.jit(jax.grad(objective))
        nudges = 1e-7 * np.diag(point)
        slopes = [(objective(point + h) - objective(point - h)) / (2 * h.sum()) for h in nudges]
        error = abs(gradient(point) - np.array(slopes)).max() / abs(np.array(slopes)).max()
        (time,) = best_of({kernel: lambda g=gradient, x=point: g(x)}, 6).values()
        rows.append([kernel, f"{error:.0e}", f"{time / reference[kernel]:.1f}"])
    header = [
        "kernel",
        "relative error against finite differences",
        "time, in runs of the reference",
    ]
    table("A gradient in the step size and α", header, rows)
    _, peak = in_new_process("derivatives", "long_gradient")
    print(f"\nA gradient through 100,000 steps on three locations peaks at {peak:.2f} GB.")
