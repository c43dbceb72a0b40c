"""A run's policy as a function."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.aliases import PyTree
from rescrl_jax.core.parameters import parameters_in
from rescrl_jax.core.protocol import Algorithm
from rescrl_jax.core.solution import Solution, Status
from rescrl_jax.model import checks
from rescrl_jax.model.evaluation import checked_table
from rescrl_jax.model.playing import Act
from rescrl_jax.model.precision import on_device
from rescrl_jax.model.problem import Problem

if TYPE_CHECKING:
    import xarray


def actor(
    run: "Solution | xarray.Dataset",
    algorithm: Algorithm | None = None,
    *,
    problem: Problem | None = None,
    deterministic: bool = False,
) -> Act:
    """The policy of one run, as a pure function `act(key, observation, step)` that draws an action.

    On a tabular MDP, the observation is a state's number, and the action is an action's.

    Args:
        run: from `solve`, or one run of a sweep, as in `results.sel(alpha=0.1, seed=0)`.
        algorithm: the one that ran, if its network or its `act` is your own. Results hold no code.
        problem: the tabular problem whose numbering of states and actions is meant. The default is
            the run's own: that of the problem solved, or of a Dataset's `state` and `action`.
        deterministic: take the mode of the action's distribution, and ignore the key. That is
            another policy than the one that was evaluated, so evaluate it before relying on it.
    """
    if not hasattr(run, "multiplier") or np.ndim(run.multiplier) != 1:
        raise ValueError("give a Solution, or one run of a sweep, chosen with .sel or .isel")
    status = getattr(run, "status", None)
    if not checks.is_traced(status) and np.asarray(status).item() in (
        Status.NONFINITE,
        "NONFINITE",
    ):
        raise ValueError(f"there is no policy. {Status.NONFINITE.advice}")
    table = getattr(run, "policy", None)
    has_table = table is not None and (checks.is_traced(table) or not np.isnan(table).all())
    parameters = None if has_table else parameters_in(run)
    if parameters is None:
        if table is None:
            raise ValueError("the run has neither a policy nor parameters: keep one of them")
        checks.refuse_missing_table(table)
        if isinstance(problem, Problem):
            table = checked_table(problem, run)
        elif hasattr(table, "dims"):
            table = table.transpose(..., "state", "action")
        return functools.partial(
            _draw_from, deterministic, jnp.nan_to_num(jnp.asarray(_values(table)))
        )
    if algorithm is None:
        algorithm = _built_in_learner(parameters)
    if deterministic and not hasattr(algorithm, "mode"):
        raise ValueError(
            "deterministic=True needs the algorithm to have mode(parameters, observation, step)"
        )
    return functools.partial(_act, algorithm, deterministic, parameters)


def _act(
    algorithm: Any,
    deterministic: bool,
    parameters: PyTree,
    key: Array,
    observation: PyTree,
    step: Array,
) -> Array:
    """In JAX's current precision, whatever that of the run was."""
    with jax.default_matmul_precision("highest"):
        if deterministic:
            return algorithm.mode(on_device(parameters), observation, step)
        return algorithm.act(on_device(parameters), key, observation, step)


def _values(table: "Array | xarray.DataArray") -> "Array | np.ndarray":
    return table if isinstance(table, Array) else np.asarray(table)


def _draw_from(deterministic: bool, table: Array, key: Array, state: Array, step: Array) -> Array:
    probabilities = table[step, state] if table.ndim == 3 else table[state]
    if deterministic:
        return jnp.argmax(probabilities)
    return jax.random.categorical(key, jnp.log(probabilities))


def _built_in_learner(parameters: object) -> Algorithm:
    from rescrl_jax.algorithms.learned.resilient import ResPPO  # optax is slow to import

    weights = parameters.get("actor") if isinstance(parameters, Mapping) else None
    if not (isinstance(weights, Mapping) and list(weights) == ["mlp"]):
        raise ValueError(
            "these parameters are for your own network or algorithm, and results hold no code. "
            "Pass the algorithm too: rc.actor(run, algorithm)"
        )
    return ResPPO()
