"""The settings, the start and the small steps that the baselines share."""

import dataclasses
import functools
import numbers
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import rescrl_jax as rc

STATIC, BY_CONSTRAINT = {"static": True}, {"by_constraint": True}
_SIZES = "step_size", "relaxation_step_size", "multiplier_step_size"


class State(NamedTuple):
    policy: Array
    relaxation: Array
    multiplier: Array
    memory: Any  # each method's own
    steps: Any = None  # taken so far, if a schedule needs them


def _checked(method: Any) -> Any:
    if not isinstance(method.schedule, rc.Schedule | None):
        if not callable(method.schedule):
            raise ValueError(
                f"schedule is {method.schedule!r}, but must be an optax schedule or an rc.Schedule"
            )
        method = dataclasses.replace(method, schedule=rc.Schedule(method.schedule))
    for own in dataclasses.fields(method):
        value = getattr(method, own.name)
        if own.metadata or isinstance(value, jax.core.Tracer | rc.Schedule) or value is own.default:
            continue
        is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
        if not (is_number and 0 <= value < float("inf")):
            raise ValueError(f"{own.name} is {value!r}, but must be one number, 0 or more")
        method = dataclasses.replace(method, **{own.name: float(value)})
    return method


@dataclass(frozen=True)
class Baseline:
    """A subclass gives `_update`, and `_memory` if it has one."""

    step_size: Any
    steps: int = field(metadata=STATIC)
    _: KW_ONLY
    tolerance: Any = None
    window: int = field(default=100, metadata=STATIC)
    schedule: Any = None

    hooks = rc.Hooks(check=_checked)

    def init(self, problem: rc.CMDP, cost: Any, key: Array | None) -> State:
        zeros = jnp.zeros(len(problem.constraint_names))
        first = State(rc.first_policy(problem, key), zeros, zeros, None)
        return self.start_from(problem, cost, key, first)

    def start_from(self, problem: rc.CMDP, cost: Any, key: Array | None, point: Any) -> State:
        memory, steps = (
            self._memory(problem, point),
            None if self.schedule is None else jnp.int32(0),
        )
        return State(point.policy, point.relaxation, point.multiplier, memory, steps)

    def step(self, problem: rc.CMDP, cost: Any, state: State) -> State:
        if self.schedule is None:
            return self._update(problem, cost, state)
        factor, given = self.schedule(state.steps), {n: getattr(self, n, None) for n in _SIZES}
        sizes = {name: factor * size for name, size in given.items() if size is not None}
        after = dataclasses.replace(self, **sizes)._update(problem, cost, state)
        return after._replace(steps=state.steps + 1)

    def _memory(self, problem: rc.CMDP, point: Any) -> Any:
        return None

    def _update(self, problem: rc.CMDP, cost: Any, state: State) -> State:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Lagrangian(Baseline):
    """A baseline with λ and ξ, whose steps may have sizes of their own for each constraint."""

    relaxation_step_size: Any = field(default=None, metadata=BY_CONSTRAINT)
    multiplier_step_size: Any = field(default=None, metadata=BY_CONSTRAINT)
    max_multiplier: Any = None

    @property
    def _dual_size(self) -> Any:
        return self.step_size if self.multiplier_step_size is None else self.multiplier_step_size

    def _raised(self, multiplier: Array, miss: Array) -> Array:
        """(λ + η·e)₊"""
        return self._held(multiplier + self._dual_size * miss)

    def _held(self, multiplier: Array) -> Array:
        multiplier, most = jnp.maximum(multiplier, 0), self.max_multiplier
        return multiplier if most is None else jnp.minimum(multiplier, most)

    def _relaxed(self, cost: Any, relaxation: Array, price: Array) -> Array:
        """prox of ηh at ξ − η·λ."""
        size = self.step_size if self.relaxation_step_size is None else self.relaxation_step_size
        return cost.prox(relaxation - size * price, size)


def logits_of(policy: Array) -> Array:
    """Multiplicative methods keep log π, because a chance that underflows could never recover."""
    return jnp.log(jnp.maximum(policy, jnp.finfo(policy.dtype).tiny))


def softmax(problem: rc.CMDP, logits: Array) -> tuple[Array, Array]:
    """π ∝ exp(logits) over the available actions, and log π. That is 0 for the others."""
    columns, mask = list(logits.T), problem.action_mask
    if mask is not None:
        columns = [jnp.where(mask[:, a], own, -jnp.inf) for a, own in enumerate(columns)]
    # With so few actions, a chain of operations on columns is far faster than a reduction.
    largest = functools.reduce(jnp.maximum, columns)
    weights = [jnp.exp(own - largest) for own in columns]
    total = sum(weights[1:], weights[0])
    logs = logits - (largest + jnp.log(total))[:, None]
    return jnp.stack(weights, 1) / total[:, None], logs if mask is None else jnp.where(
        mask, logs, 0
    )
