"""The base of the algorithms that run another algorithm on rollouts."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax import Array

from rescrl_jax.aliases import PyTree, Scalar
from rescrl_jax.core.methods import checked_algorithm, method_of
from rescrl_jax.core.protocol import DEFAULT_WINDOW, Algorithm, Hooks, name_of
from rescrl_jax.core.solution import Start
from rescrl_jax.model import checks
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost


class State(NamedTuple):
    inner: PyTree
    key: Array
    steps: Array
    samples: PyTree  # what it keeps of its rollouts

    @property
    def policy(self) -> Array:
        return self.inner.policy

    @property
    def relaxation(self) -> Array:
        return self.inner.relaxation

    @property
    def multiplier(self) -> Array:
        return self.inner.multiplier


@dataclass(frozen=True)
class Wrapper(Algorithm):
    """A subclass has the static fields `trajectories` and `horizon`."""

    algorithm: Algorithm = field(metadata={"wraps": True})

    @property
    def steps(self) -> int:
        return self.algorithm.steps

    @property
    def window(self) -> int:
        return getattr(self.algorithm, "window", DEFAULT_WINDOW)

    @property
    def tolerance(self) -> Scalar | None:
        return getattr(self.algorithm, "tolerance", None)

    @property
    def check_start(self) -> Callable[..., None] | None:
        return getattr(self.algorithm, "check_start", None)

    def init(self, problem: Problem, cost: Cost | ScaledCost, key: Array | None) -> State:
        return self.start_from(problem, cost, key, point=None)

    def start_from(
        self, problem: Problem, cost: Cost | ScaledCost, key: Array | None, point: Start | None
    ) -> State:
        raise NotImplementedError

    def _hooks(self, environment_steps: Callable[[State], Array], **more_hooks: Any) -> Hooks:
        """The inner algorithm's hooks, applied to the inner state."""
        inner = method_of(self.algorithm)
        metrics = {
            name: lambda state, metric=metric: metric(state.inner)
            for name, metric in inner.metrics.items()
        }
        return Hooks(
            tolerances=inner.tolerances,
            averaged=lambda state: inner.averaged(state.inner),
            workspace=lambda wrapper, m: wrapper.trajectories * wrapper.horizon * 8 * (10 + 2 * m),
            needs=inner.needs,
            metrics=metrics | {"environment_steps": environment_steps},
            parameters=(lambda state: inner.parameters(state.inner)) if inner.may_learn else None,
            differentiable=lambda wrapper: False,
            **more_hooks,
        )


def key_for_rollouts(key: Array | None) -> Array:
    return jax.random.fold_in(jax.random.PRNGKey(0) if key is None else key, 1)


def checked(wrapper: Wrapper) -> Wrapper:
    inner = checked_algorithm(wrapper.algorithm)
    if not method_of(inner).iterates or isinstance(inner, Wrapper):
        raise ValueError(f"{name_of(inner)} cannot be run on samples: give an iterative method")
    counts = {
        name: checks.whole(getattr(wrapper, name), name, least=1)
        for name in ("trajectories", "horizon")
    }
    return dataclasses.replace(wrapper, algorithm=inner, **counts)
