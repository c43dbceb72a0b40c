"""What the host engine asks of a criterion, to find the best mixture of deterministic policies."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

# The share of a constraint's size that float64 data does not pin down.
RESOLUTION = 256 * float(np.finfo(np.float64).eps)


class Totals(NamedTuple):
    """What a policy earns from the start distribution, by signal."""

    values: Any
    sizes: Any  # the totals of |signal|
    rounding: Any  # how far rounding may have moved `values`
    unsolved: Any  # how much further an inexact solve may have

    @classmethod
    def of(cls, values: Any, sizes: Any, held: Any, residual: Any) -> "Totals":
        """`held` and `residual` are |V| and |Bellman residual| by state, summed over the visits."""
        noise = float(np.finfo(values.dtype).eps) * (sizes + held)
        within = residual.clip(None, 4 * noise)
        return cls(values, sizes, noise + within, residual - within)


class BestResponse(NamedTuple):
    bound: Any  # no policy earns more
    rounding: Any  # the part of the bound that allows for rounding
    actions: Any  # (state,) that earn it


class Mixture(NamedTuple):
    """Draw one of k policies at the start, and follow it throughout."""

    weights: np.ndarray  # (k,) the chance of each, largest first
    actions: np.ndarray  # (k, state), or (k, step, state) with a horizon


class HostModel(Protocol):
    """While it searches, a model may number a policy's `actions` in any way that suits it."""

    def first_actions(self) -> np.ndarray: ...

    def evaluate(self, actions: np.ndarray, guess: Any = None, error: float = 0) -> Any:
        """Gives at least what a `Tried` has. `error` is the share that its totals may be off."""

    def improve(
        self, weights: np.ndarray, policy: Any, actions: np.ndarray, floor: Any = None
    ) -> tuple[np.ndarray, float]:
        """Better actions for a mix, or the same array, and about how much the best would gain."""

    def best_response(self, weights: np.ndarray, near: Any, enough: float) -> BestResponse:
        """An upper bound for a mix, from a policy that is nearly best."""

    def visits_of(self, table: np.ndarray) -> np.ndarray:
        """By state, under a table of probabilities, counted as the criterion counts steps."""


@dataclass
class Tried:
    """A deterministic policy of the search."""

    totals: np.ndarray  # (signal,)
    sizes: np.ndarray  # (signal,)
    detail: Any  # the model's own
    values: np.ndarray | None = None  # (state, signal), if the next policies can start from them
    is_sound: bool = True  # whether its totals can be relied on

    is_rough = False

    @property
    def floor(self) -> np.ndarray | None:
        return self.values if self.is_sound else None


class Followed(NamedTuple):
    """Where a table of probabilities leads. Flows have its shape."""

    totals: Totals
    passing: np.ndarray  # the expected visits, where they are finite
    staying: np.ndarray  # the share of all time, in the long run


class Restriction(NamedTuple):
    """A smaller choice of policies, in which a table can match any mixture more often."""

    model: "MixingModel"
    fixed: np.ndarray  # (state, action) the rows of the table that are settled; 0 for the rest


class MixingModel(HostModel, Protocol):
    """A model whose answers come from column generation alone."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a table of probabilities."""

    def actions_of(self, actions: np.ndarray) -> np.ndarray:
        """The user's actions for those of the search."""

    def follow(self, table: np.ndarray) -> Followed: ...

    def flows_to_try(self, mixed: Followed) -> Iterator[np.ndarray]:
        """Flows whose table may earn what a mixture does, the simplest first."""

    def restricted(self, mixed: Followed) -> Restriction | None:
        """Where to look for a table if none of those does."""


def table_of(flows: np.ndarray, elsewhere: np.ndarray) -> np.ndarray:
    """The policy with these flows. Where there are none, it has the rows of `elsewhere`."""
    sums = flows.sum(axis=-1, keepdims=True)
    return np.divide(flows, sums, out=elsewhere.astype(float), where=sums > 0)
