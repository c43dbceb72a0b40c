"""Resilient constrained reinforcement learning: find a policy and how far to loosen its limits."""

import importlib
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
from rescrl_jax.sweeps.sweep import sweep
