"""How far float32 ends from float64."""

import numpy as np

import rescrl_jax as rc
from common import table
from speed import cases


def measure(problem, algorithm):
    over = {"alpha": np.geomspace(0.01, 1, 256)}
    double, single = (
        rc.sweep(problem, rc.QuadraticCost(1.0), algorithm, over=over, dtype=dtype)
        for dtype in ("float64", "float32")
    )
    settled = double.status == "CONVERGED"
    errors = abs(single[["objective", "relaxation"]] - double[["objective", "relaxation"]])
    return [
        *(f"{float(error.where(settled).max()):.0e}" for error in errors.values()),
        f"{int((single.status == 'CONVERGED').where(settled).sum())} of {int(settled.sum())}",
    ]


def main():
    table(
        "float32 against float64, over the α from 0.01 to 1 that converge in float64",
        ["problem", "algorithm", "largest error of the objective", "of ξ", "converged in float32"],
        [
            [name, algorithm.name, *measure(problem, algorithm)]
            for name, (problem, step_size, steps) in cases().items()
            for algorithm in (rc.Exact(engine="jax"), rc.ResOPGPD(step_size, 2 * steps))
        ],
    )
