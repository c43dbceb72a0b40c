"""Resilient constrained reinforcement learning: find a policy and how far to loosen its limits."""

import importlib.metadata
from typing import TYPE_CHECKING, Any

from rescrl_jax import problems
from rescrl_jax.algorithms import registry as _registry
from rescrl_jax.algorithms.settings import first_policy
from rescrl_jax.analysis.comparison import compare
from rescrl_jax.analysis.conflicts import conflicts
from rescrl_jax.analysis.regrets import regrets
from rescrl_jax.analysis.settling import settling_step
from rescrl_jax.analysis.values import attainable_range, primal_value
from rescrl_jax.batching.cache import use_compilation_cache
from rescrl_jax.core.protocol import Algorithm, Hooks
from rescrl_jax.core.schedule import Schedule
from rescrl_jax.core.solution import Solution, Status
from rescrl_jax.linalg.simplex import project_simplex
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.constraints import at_least, at_most
from rescrl_jax.model.costs import CustomCost, LinearCost, NoRelaxation, QuadraticCost
from rescrl_jax.model.evaluation import evaluate_policy, occupancy_measure
from rescrl_jax.model.stacking import stack
from rescrl_jax.model.steps import by_step
from rescrl_jax.model.trajectories import sample_trajectories
from rescrl_jax.solve import solve
from rescrl_jax.sweeps.sweep import sweep

if TYPE_CHECKING:
    from rescrl_jax import baselines, plots
    from rescrl_jax.algorithms.learned.duals import ResilientDuals
    from rescrl_jax.algorithms.learned.parametric import FeaturePolicy
    from rescrl_jax.algorithms.registry import *  # noqa: F403
    from rescrl_jax.io.problems import load_problem, save_problem
    from rescrl_jax.io.results import load_results, save_results
    from rescrl_jax.promises.promise import promise
    from rescrl_jax.reports.report import report
    from rescrl_jax.risk.chance_limits import chance_limit
    from rescrl_jax.risk.distributions import distribution

__all__ = [
    "CMDP",
    "Algorithm",
    "CustomCost",
    "FeaturePolicy",
    "Hooks",
    "LinearCost",
    "NoRelaxation",
    "QuadraticCost",
    "ResilientDuals",
    "Schedule",
    "Solution",
    "Status",
    "at_least",
    "at_most",
    "attainable_range",
    "baselines",
    "by_step",
    "chance_limit",
    "compare",
    "conflicts",
    "distribution",
    "evaluate_policy",
    "first_policy",
    "load_problem",
    "load_results",
    "occupancy_measure",
    "plots",
    "primal_value",
    "problems",
    "project_simplex",
    "promise",
    "regrets",
    "report",
    "sample_trajectories",
    "save_problem",
    "save_results",
    "settling_step",
    "solve",
    "stack",
    "sweep",
    "use_compilation_cache",
]
_ALGORITHMS = {e.class_name: e.module for e in _registry.ALGORITHMS if e.module != "baselines"}
__all__ += list(_ALGORITHMS)
__version__ = importlib.metadata.version("rescrl-jax")

# What needs optax, pandas, xarray or matplotlib is imported only when it is used.
_LAZY = {
    "FeaturePolicy": "algorithms.learned.parametric",
    "ResilientDuals": "algorithms.learned.duals",
    "chance_limit": "risk.chance_limits",
    "distribution": "risk.distributions",
    "promise": "promises.promise",
    "report": "reports.report",
    "load_problem": "io.problems",
    "save_problem": "io.problems",
    "load_results": "io.results",
    "save_results": "io.results",
} | _ALGORITHMS


def __getattr__(name: str) -> Any:
    if name in ("baselines", "plots"):
        return importlib.import_module(f"rescrl_jax.{name}")
    if name in _LAZY:
        return getattr(importlib.import_module(f"rescrl_jax.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
