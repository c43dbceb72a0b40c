"""The runs behind the paper's figures. Each is made once, however many figures show it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xarray

from rescrl_jax import problems
from rescrl_jax.algorithms.resopg import ResOPGPD
from rescrl_jax.algorithms.respg import ResPGPD
from rescrl_jax.model.costs import NoRelaxation, QuadraticCost
from rescrl_jax.model.problem import Problem
from rescrl_jax.sweeps.sweep import sweep
from rescrl_jax.sweeps.variables import choose_variables


@dataclass
class Experiment:
    name: str
    make: Callable[[], Problem]
    alphas: list[float]  # of the sweep
    shown: list[float]  # those whose histories are drawn
    algorithms: tuple[ResPGPD, ResOPGPD]
    record_every: int  # odd, so that a period-2 oscillation cannot look converged

    @functools.cached_property
    def problem(self) -> Problem:
        return self.make()

    @functools.cached_property
    def runs(self) -> xarray.Dataset:
        return sweep(
            self.problem,
            QuadraticCost(1.0),
            self.algorithms,
            over={"alpha": self.alphas},
            record_every=self.record_every,
            keep=[*choose_variables(None, history=True, average=False), "history_policy"],
        )

    @functools.cached_property
    def exact(self) -> xarray.Dataset:
        """The optimum at the sweep's α, and between them."""
        between = np.geomspace(min(self.alphas), max(self.alphas), 150)
        alphas = np.union1d(self.alphas, between)
        return sweep(self.problem, QuadraticCost(1.0), over={"alpha": alphas})

    @functools.cached_property
    def unrelaxed(self) -> xarray.Dataset:
        return sweep(
            self.problem, NoRelaxation(), self.algorithms[1], record_every=self.record_every
        )


def experiments() -> dict[str, Experiment]:
    return {
        "random": Experiment(
            "Random problem",
            problems.random_cmdp,
            [0.002, 0.005, 0.01, 0.015, 0.03, 0.05, 0.1, 0.2, 0.5, 1.0],
            [0.03, 0.2, 1.0],
            (ResPGPD(0.2, 2000, window=500), ResOPGPD(0.2, 2000)),
            record_every=1,
        ),
        "three": Experiment(
            "Three locations",
            problems.three_locations,
            [hundredths / 100 for hundredths in range(8, 19)],
            [0.1],
            (ResPGPD(0.005, 100_000, window=5000), ResOPGPD(0.005, 100_000)),
            record_every=25,
        ),
        "grid": Experiment(
            "Monitoring grid",
            problems.monitoring_grid,
            [hundredths / 100 for hundredths in range(3, 18)],
            [0.08],
            (ResPGPD(0.01, 5000, window=2000), ResOPGPD(0.05, 2000)),
            record_every=5,
        ),
    }
