"""What the algorithms that run another on rollouts share."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax import Array

from rescrl_jax.core import protocol
from rescrl_jax.core.protocol import Hooks, hooks_of
from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP


class State(NamedTuple):
    inner: Any
    key: Array
    steps: Array
    samples: Any  # what it keeps of its rollouts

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
class Wrapper:
    """A subclass has the static fields `trajectories` and `horizon`."""

    algorithm: Any = field(metadata={"wraps": True})

    @property
    def steps(self) -> int:
        return self.algorithm.steps

    @property
    def window(self) -> int:
        return protocol.window_of(self.algorithm)

    @property
    def tolerance(self) -> Any:
        return getattr(self.algorithm, "tolerance", None)

    def init(self, problem: CMDP, cost: Any, key: Array | None) -> State:
        return self.start_from(problem, cost, key, None)

    def start_from(self, problem: CMDP, cost: Any, key: Array | None, point: Any) -> State:
        raise NotImplementedError

    def _hooks(self, environment_steps: Callable[[State], Array], **own: Any) -> Hooks:
        inner = hooks_of(self.algorithm)
        metrics = {n: lambda state, of=of: of(state.inner) for n, of in inner.metrics.items()}
        return Hooks(
            tolerances=inner.tolerances,
            averaged=lambda state: inner.averaged(state.inner),
            workspace=lambda own, m: own.trajectories * own.horizon * 8 * (10 + 2 * m),
            needs=inner.needs,
            metrics=metrics | {"environment_steps": environment_steps},
            **own,
        )


def key_for_rollouts(key: Array | None) -> Array:
    return jax.random.fold_in(jax.random.PRNGKey(0) if key is None else key, 1)


def checked(wrapper: Any) -> Any:
    inner = protocol.checked_algorithm(wrapper.algorithm)
    if hooks_of(inner).direct or isinstance(inner, Wrapper):
        raise ValueError(
            f"{protocol.name_of(inner)} cannot be run on samples: give an iterative method"
        )
    counts = {n: checks.whole(getattr(wrapper, n), n, least=1) for n in ("trajectories", "horizon")}
    return dataclasses.replace(wrapper, algorithm=inner, **counts)
