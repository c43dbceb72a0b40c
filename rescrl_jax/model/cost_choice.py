"""Several costs as one, for a batch whose runs share a network but not a cost."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from jax import lax

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.pytrees import pytree

T = TypeVar("T")


@pytree
@dataclass(frozen=True)
class CostChoice(Generic[T]):
    options: tuple[T, ...]
    index: Any = np.int32(0)  # of each run's own


def options_of(cost: T | CostChoice[T]) -> tuple[T, ...]:
    return cost.options if isinstance(cost, CostChoice) else (cost,)


def for_each_option(function: Callable[[Any], Any], cost: object) -> Any:
    """A choice among the function's results, or just its result for a plain cost."""
    if not isinstance(cost, CostChoice):
        return function(cost)
    return CostChoice(tuple(map(function, cost.options)), cost.index)


def for_chosen(function: Callable[[T], PyTree], cost: T | CostChoice[T]) -> PyTree:
    """The function's result for the run's own cost."""
    if not isinstance(cost, CostChoice):
        return function(cost)
    return lax.switch(cost.index, [functools.partial(function, one) for one in cost.options])
