"""A criterion as the user sees it: the evaluation of a stochastic policy."""

import abc
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rescrl_jax.host.program import Policy, Program
from rescrl_jax.markov.records import Totals

if TYPE_CHECKING:
    from rescrl_jax.host.vertex import Optimum


class Followed(NamedTuple):
    """A policy's totals and its occupancy measure by state."""

    totals: Totals
    passing: Any  # the expected visits, where they are finite
    staying: Any = 0.0  # the long-run fraction of time
    policy: Policy | None = None  # the policy, if a best response can start from it


class Flows(NamedTuple):
    """The same by (state, action), for a mixture and for each of its members."""

    totals: Totals
    passing: np.ndarray
    staying: np.ndarray


class Model(abc.ABC):
    shape: tuple[int, ...]  # of a policy array
    program: Program  # of the states that can be reached
    may_need_mixture = False  # whether there are optima that no single stationary policy attains

    @abc.abstractmethod
    def follow(
        self, table: np.ndarray, near: Policy | None = None, patient: bool = True
    ) -> Followed:
        """Unless `patient`, a policy that mixes too slowly to be factorised gets NaN totals."""

    def visits_of(self, table: np.ndarray) -> np.ndarray:
        """By state, counted as the criterion counts steps."""
        return self.follow(table).passing

    def elsewhere(self, weights: np.ndarray) -> tuple[np.ndarray, Program] | None:
        """The states that `program` has dropped, and one for a mix that starts from them."""
        return None

    def flows_to_try(
        self, members: list[Flows], mixed: Flows, optimum: "Optimum"
    ) -> Iterator[np.ndarray]:
        """Occupancy measures whose policy may attain the mixture's totals, simplest first."""
        yield from ()

    def restricted(self, mixed: Flows) -> tuple["Model", np.ndarray] | None:
        """Where to look if none does: a smaller choice of policies, and the rows that are fixed."""
        return None


def table_of(flows: np.ndarray, elsewhere: np.ndarray) -> np.ndarray:
    """The policy with these flows. Where there are none, it has the rows of `elsewhere`."""
    sums = flows.sum(axis=-1, keepdims=True)
    return np.divide(flows, sums, out=elsewhere.astype(float), where=sums > 0)


def available_flat_indices(shape: tuple[int, ...], mask: np.ndarray | None) -> np.ndarray:
    """state·A + action, with all the first actions first, which `PairsByState` finds quick."""
    flat_indices = np.arange(shape[0] * shape[1]).reshape(shape[:2]).T
    return flat_indices.ravel() if mask is None else flat_indices[mask.T]
