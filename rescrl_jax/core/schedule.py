"""A schedule whose parameters are traced, so that a sweep can change them without recompiling."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rescrl_jax.aliases import Scalar
from rescrl_jax.batching.pytrees import Traced
from rescrl_jax.model import checks


def _linear(step: Array, steps: Scalar, end: Scalar) -> Array:
    return 1 + (end - 1) * jnp.minimum(step / steps, 1)


def _cosine(step: Array, steps: Scalar, end: Scalar) -> Array:
    return end + (1 - end) * (1 + jnp.cos(jnp.pi * jnp.minimum(step / steps, 1))) / 2


def _exponential(step: Array, steps: Scalar, rate: Scalar) -> Array:
    return rate ** (step / steps)


def _inverse(step: Array, steps: Scalar, power: Scalar) -> Array:
    return (1 + step / steps) ** -power


SHAPES = {"linear": _linear, "cosine": _cosine, "exponential": _exponential, "inverse": _inverse}


@jax.tree_util.register_pytree_node_class
class Schedule(Traced):
    """A factor on the step sizes at step t. Sweep its parameters as "schedule.NAME".

    | shape | parameters | factor |
    |---|---|---|
    | "linear", "cosine" | `steps`, `end` | from 1 to `end` over `steps` steps, and then `end` |
    | "exponential" | `steps`, `rate` | rate^(t/steps) |
    | "inverse" | `steps`, `power` | (1 + t/steps)^−power |
    | a JAX function | any | `shape(t, **numbers)` |

    >>> float(Schedule("inverse", steps=100, power=0.5)(300))
    0.5
    """

    def __init__(self, shape: str | Callable[..., Any], **numbers: ArrayLike) -> None:
        if not callable(shape) and shape not in SHAPES:
            raise checks.unknown("schedule", shape, SHAPES)
        self.shape = shape
        self.numbers = {}
        try:
            inspect.signature(self._function).bind(0, **numbers)
        except TypeError as error:
            raise ValueError(f"the schedule's parameters do not fit its shape: {error}") from None
        for name, value in numbers.items():
            if callable(shape):
                check = checks.finite
            else:
                check = checks.positive if name == "steps" else checks.non_negative
            what = f"schedule.{name}"
            self.numbers[name] = checks.single(check(value, what), what)

    @property
    def _function(self) -> Any:
        return self.shape if callable(self.shape) else SHAPES[self.shape]

    def __call__(self, step: ArrayLike) -> Array:
        with jax.numpy_dtype_promotion("standard"):  # an optax schedule mixes integers and floats
            return self._function(jnp.asarray(step, float), **self.numbers)

    def __repr__(self) -> str:
        return f"Schedule({self.shape!r}, {', '.join(f'{k}={v}' for k, v in self.numbers.items())})"

    def _with(self, name: str, value: Scalar) -> "Schedule":
        return Schedule(self.shape, **self.numbers | {name: value})

    def tree_flatten(self) -> tuple[tuple[Any], Any]:
        return (self.numbers,), self.shape

    @classmethod
    def tree_unflatten(cls, shape: str | Callable[..., Any], children: tuple[Any]) -> "Schedule":
        schedule = object.__new__(cls)
        schedule.shape = shape
        (schedule.numbers,) = children
        return schedule
