"""The settings, initialisation and update steps that the baselines share."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

import rescrl_jax as rc

STATIC = {"static": True}
BY_CONSTRAINT = {"by_constraint": True}
_ByConstraint = float | Sequence[float] | Mapping[str, float] | Array
_SIZES = "step_size", "relaxation_step_size", "multiplier_step_size"


class PointLike(Protocol):
    """(π, ξ, λ), from a state or from a user's start."""

    @property
    def policy(self) -> Array: ...

    @property
    def relaxation(self) -> Array: ...

    @property
    def multiplier(self) -> Array: ...


class State(NamedTuple):
    policy: Array
    relaxation: Array
    multiplier: Array
    memory: Any  # whatever else the method carries from step to step
    steps: Any = None  # taken so far, if a schedule needs them


def _checked(method: "Baseline") -> "Baseline":
    if not isinstance(method.schedule, rc.Schedule | None):
        if not callable(method.schedule):
            raise ValueError(
                f"schedule is {method.schedule!r}, but must be an optax schedule or an rc.Schedule"
            )
        method = dataclasses.replace(method, schedule=rc.Schedule(method.schedule))
    for setting in dataclasses.fields(method):
        value = getattr(method, setting.name)
        is_exempt = setting.metadata or isinstance(value, jax.core.Tracer | rc.Schedule)
        if is_exempt or value is setting.default:
            continue
        is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
        if not (is_number and 0 <= value < float("inf")):
            raise ValueError(f"{setting.name} is {value!r}, but must be one number, 0 or more")
        as_float: dict[str, Any] = {setting.name: float(value)}
        method = dataclasses.replace(method, **as_float)
    return method


@dataclass(frozen=True)
class Baseline(rc.Algorithm):
    """A subclass gives `_update`, and `_memory` if it has one."""

    step_size: float | Array
    steps: int = field(metadata=STATIC)
    _: KW_ONLY
    tolerance: float | Array | None = None
    window: int = field(default=100, metadata=STATIC)
    schedule: Callable[[Array], Any] | None = None

    hooks = rc.Hooks(check=_checked)

    def init(self, problem: rc.CMDP, cost: rc.ScaledCost, key: Array | None) -> State:
        zeros = jnp.zeros(len(problem.constraint_names))
        first = State(rc.first_policy(problem, key), zeros, zeros, memory=None)
        return self.start_from(problem, cost, key, first)

    def start_from(
        self, problem: rc.CMDP, cost: rc.ScaledCost, key: Array | None, point: PointLike
    ) -> State:
        memory = self._memory(problem, point)
        steps = None if self.schedule is None else jnp.int32(0)
        return State(point.policy, point.relaxation, point.multiplier, memory, steps)

    def step(self, problem: rc.CMDP, cost: rc.ScaledCost, state: State) -> State:
        if self.schedule is None:
            return self._update(problem, cost, state)
        factor = self.schedule(state.steps)
        given = {name: getattr(self, name, None) for name in _SIZES}
        sizes = {name: factor * size for name, size in given.items() if size is not None}
        after = dataclasses.replace(self, **sizes)._update(problem, cost, state)
        return after._replace(steps=state.steps + 1)

    def _memory(self, problem: rc.CMDP, point: PointLike) -> Any:
        return None

    def _update(self, problem: rc.CMDP, cost: rc.ScaledCost, state: State) -> State:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Lagrangian(Baseline):
    """A baseline with λ and ξ, whose steps may have sizes of their own for each constraint."""

    relaxation_step_size: _ByConstraint | None = field(default=None, metadata=BY_CONSTRAINT)
    multiplier_step_size: _ByConstraint | None = field(default=None, metadata=BY_CONSTRAINT)
    max_multiplier: float | Array | None = None

    @property
    def _dual_step_size(self) -> Any:
        return self.step_size if self.multiplier_step_size is None else self.multiplier_step_size

    def _dual_step(self, multiplier: Array, miss: Array) -> Array:
        """(λ + η·e)₊"""
        return self._project_multiplier(multiplier + self._dual_step_size * miss)

    def _project_multiplier(self, multiplier: Array) -> Array:
        """Onto 0 ≤ λ ≤ `max_multiplier`."""
        multiplier = jnp.maximum(multiplier, 0)
        if self.max_multiplier is None:
            return multiplier
        return jnp.minimum(multiplier, self.max_multiplier)

    def _relaxation_step(self, cost: rc.ScaledCost, relaxation: Array, multiplier: Array) -> Array:
        """prox of ηh at ξ − η·λ."""
        given = self.relaxation_step_size
        size = jnp.asarray(self.step_size if given is None else given)
        return cost.prox(relaxation - size * multiplier, size)


def logits_of(policy: Array) -> Array:
    """Multiplicative methods keep log π, as a probability that underflows never recovers.

    For that reason an action that a warm start never takes is given a small probability.
    """
    return jnp.log(jnp.where(policy > 0, policy, 1e-6))


def softmax(problem: rc.CMDP, logits: Array) -> tuple[Array, Array]:
    """π ∝ exp(logits) over the available actions, and log π. That is 0 for the others."""
    columns = list(logits.T)
    mask = problem.action_mask
    if mask is not None:
        columns = [
            jnp.where(mask[:, action], column, -jnp.inf) for action, column in enumerate(columns)
        ]
    # With so few actions, a chain of operations on columns is far faster than a reduction.
    largest = functools.reduce(jnp.maximum, columns)
    weights = [jnp.exp(column - largest) for column in columns]
    total = sum(weights[1:], weights[0])
    log_policy = logits - (largest + jnp.log(total))[:, None]
    policy = jnp.stack(weights, axis=1) / total[:, None]
    if mask is not None:
        log_policy = jnp.where(mask, log_policy, 0)
    return policy, log_policy
