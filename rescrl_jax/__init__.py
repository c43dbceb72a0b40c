"""Resilient constrained reinforcement learning: find a policy and how far to loosen its limits."""

import importlib.metadata
from typing import TYPE_CHECKING, Any

from rescrl_jax import problems
from rescrl_jax.algorithms.analysis import attainable_range, primal_value, regrets
from rescrl_jax.algorithms.duals import ResilientDuals
from rescrl_jax.algorithms.exact import Exact
from rescrl_jax.algorithms.parametric import FeaturePolicy, ParametricPD
from rescrl_jax.algorithms.protocol import Algorithm
from rescrl_jax.algorithms.resopg import ResOPGPD
from rescrl_jax.algorithms.respg import ResPGPD
from rescrl_jax.algorithms.solution import Solution, Status
from rescrl_jax.algorithms.solve import solve
from rescrl_jax.kernels.simplex import project_simplex
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.constraints import at_least, at_most
from rescrl_jax.model.costs import CustomCost, LinearCost, NoRelaxation, QuadraticCost
from rescrl_jax.model.evaluation import evaluate_policy, occupancy_measure
from rescrl_jax.model.stacking import stack
from rescrl_jax.sweeps.settling import settling_step
from rescrl_jax.sweeps.sweep import sweep

if TYPE_CHECKING:
    from rescrl_jax import plots
    from rescrl_jax.io.problems import load_problem, save_problem
    from rescrl_jax.io.results import load_results, save_results

__all__ = [
    "CMDP",
    "Algorithm",
    "CustomCost",
    "Exact",
    "FeaturePolicy",
    "LinearCost",
    "NoRelaxation",
    "ParametricPD",
    "QuadraticCost",
    "ResOPGPD",
    "ResPGPD",
    "ResilientDuals",
    "Solution",
    "Status",
    "at_least",
    "at_most",
    "attainable_range",
    "evaluate_policy",
    "load_problem",
    "load_results",
    "occupancy_measure",
    "plots",
    "primal_value",
    "problems",
    "project_simplex",
    "regrets",
    "save_problem",
    "save_results",
    "settling_step",
    "solve",
    "stack",
    "sweep",
]
__version__ = importlib.metadata.version("rescrl-jax")


def __getattr__(name: str) -> Any:
    """Import what needs pandas, xarray or matplotlib only when it is used."""
    if name == "plots":
        return importlib.import_module("rescrl_jax.plots")
    if name in ("load_problem", "save_problem"):
        return getattr(importlib.import_module("rescrl_jax.io.problems"), name)
    if name in ("load_results", "save_results"):
        return getattr(importlib.import_module("rescrl_jax.io.results"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
