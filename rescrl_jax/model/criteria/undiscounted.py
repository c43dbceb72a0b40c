"""Whole episodes and the long run. `chains.py` evaluates policies under them."""

from dataclasses import dataclass
from typing import Any

from jax import Array

from rescrl_jax.aliases import AnyArray
from rescrl_jax.model.criteria.criterion import Criterion

_LONGEST = 1e12  # steps, over which a limit of an episode may be loosened


@dataclass(frozen=True)
class Episodic(Criterion):
    """The expected total of all the steps. One that a policy never stops adding to is infinite."""

    idle: Array | None  # (state, action) where it may rest, if not wherever nothing is earned
    goals: Array | None  # (state,) the only ones in which it may

    def total(self, rate: AnyArray | float) -> Any:
        """No number of steps is set, so this is for a very long episode."""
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
