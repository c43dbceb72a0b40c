"""What an algorithm has to provide."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP

STATIC = {"static": True}
# For counts that only the loop reads. A sweep can change them without compiling again.
LOOP_ONLY = {"static": True, "loop_only": True}
DEFAULT_WINDOW = 100


class Algorithm(Protocol):
    """A method for one run. `solve` and `sweep` add batching, history and certificates.

    Write a frozen dataclass, register it with `jax.tree_util.register_dataclass`, and make `steps`
    a static field. Its numeric fields can be swept. It may also have a `name`, a `tolerance` and
    a static `window`.

    The state is any pytree of arrays with the attributes `policy` (state, action), `relaxation`
    and `multiplier` (constraint,). `cost` comes fitted to the problem: its `value(ξ)`,
    `gradient(ξ)`, `project(ξ)` and `prox(point, step_size)` know the constraints' scales, and
    hold the hard ones at 0.
    """

    @property
    def steps(self) -> int:
        """How many times `step` is applied."""

    def init(self, problem: CMDP, cost: Any, key: Array | None) -> Any:
        """The first state. `key` is None unless the run has a seed."""

    def step(self, problem: CMDP, cost: Any, state: Any) -> Any:
        """The next state."""


def checked_algorithm(algorithm: Any) -> Any:
    """The algorithm with its settings checked, and its numbers as arrays where it asks for that."""
    if isinstance(algorithm, type) or not all(
        hasattr(algorithm, needed) for needed in ("init", "step", "steps")
    ):
        raise ValueError(
            f"the algorithm is {algorithm!r}, but must be an object with `init`, `step` and "
            "`steps`, such as rc.Exact() or rc.ResOPGPD(step_size=0.1, steps=1000)"
        )
    if jax.tree_util.all_leaves([algorithm]):
        raise ValueError(
            f"{type(algorithm).__name__} must be a pytree: make it a frozen dataclass, and "
            "decorate it with @jax.tree_util.register_dataclass"
        )
    checks.whole(algorithm.steps, "steps")
    checks.whole(window_of(algorithm), "window", least=1)
    if getattr(algorithm, "tolerance", None) is not None:
        checks.single(checks.non_negative(algorithm.tolerance, "tolerance"), "tolerance")
    return algorithm._checked() if hasattr(algorithm, "_checked") else algorithm


def with_checked_numbers(algorithm: Any, *names: str) -> Any:
    """A copy in which those of the named fields that are set are single floats, 0 or more."""
    given = {name: getattr(algorithm, name) for name in names}
    return dataclasses.replace(
        algorithm,
        **{
            name: checks.single(checks.non_negative(value, name), name)
            for name, value in given.items()
            if value is not None or name == names[0]
        },
    )


def name_of(algorithm: Any) -> str:
    return str(getattr(algorithm, "name", type(algorithm).__name__))


def window_of(algorithm: Any) -> int:
    return getattr(algorithm, "window", DEFAULT_WINDOW)


def workspace_of(algorithm: Any, constraints: int) -> int:
    """About how many numbers a step's sampled trajectories hold."""
    trajectories = getattr(algorithm, "trajectories", None) or 0
    return trajectories * getattr(algorithm, "horizon", 1) * (10 + 2 * constraints)


def tolerance_of(algorithm: Any) -> Any:
    given = getattr(algorithm, "tolerance", None)
    if given is not None:
        return given
    single, double = getattr(algorithm, "_default_tolerances", (1e-4, 1e-6))
    return double if jnp.result_type(float) == jnp.float64 else single


def first_policy(problem: CMDP, key: Array | None) -> Array:
    """Uniform, or with a key drawn uniformly from each state's simplex."""
    shape = (problem.num_states, problem.num_actions)
    weights = jnp.ones(shape)
    if key is not None:
        # The draw has a fixed dtype, so that a seed means the same start in both precisions.
        weights = -jnp.log(jax.random.uniform(key, shape, jnp.float32, 1e-12).astype(float))
    if problem.action_mask is not None:
        weights = jnp.where(problem.action_mask, weights, 0)
    return weights / jnp.sum(weights, axis=1, keepdims=True)
