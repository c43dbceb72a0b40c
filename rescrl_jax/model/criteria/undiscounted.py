"""The episodic and long-run average criteria. `chains.py` evaluates policies under them."""

from dataclasses import dataclass
from typing import Any

from jax import Array

from rescrl_jax.aliases import AnyArray
from rescrl_jax.model.criteria.criterion import Criterion

_LONGEST = 1e12  # the episode length, in steps, that bounds an episodic constraint's relaxation


@dataclass(frozen=True)
class Episodic(Criterion):
    """The expected undiscounted total. It is infinite if the policy accumulates it for ever."""

    idle: Array | None  # (state, action) where a policy may stay; None: where all signals are 0
    goals: Array | None  # (state,) if given, the only states in which it may stay

    def total(self, rate: AnyArray | float) -> Any:
        """Episodes have no fixed length, so this assumes a very long episode."""
        return rate * _LONGEST

    def rate(self, total: AnyArray | float) -> Any:
        return total / _LONGEST

    def resting_pairs(self) -> Any:
        idle = (self.signals == 0).all(axis=-1) if self.idle is None else self.idle
        return idle if self.goals is None else idle & self.goals[:, None]


@dataclass(frozen=True)
class LongRun(Criterion):
    """The limit of the mean per step."""

    def total(self, rate: AnyArray | float) -> Any:
        return rate

    def rate(self, total: AnyArray | float) -> Any:
        return total
