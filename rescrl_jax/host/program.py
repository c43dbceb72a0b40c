"""A criterion as the search sees it: the occupancy-measure LP (Manne 1960).

    maximise  Σ flow·signal   subject to   outflow − inflow = initial   in every state

A *flow* is the occupancy measure of a state–action *pair*. A *choice* is a deterministic policy, as
one pair for each state. It is a basis of that program. A *signal* is the reward or a constraint's
utility, and its *total* is its value from the initial distribution. A *mix* is a weighted sum of
signals, with weights such as (1, λ), which the code calls `prices`.
"""

import abc
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from rescrl_jax.host.iteration import Iteration
from rescrl_jax.markov.graphs import one_in_each_row
from rescrl_jax.markov.records import BestResponse

_BLOCK = 2**22  # numbers in one set of right-hand sides


class Policy:
    """A choice with its equations, which are solved when they are first asked for."""

    is_rough = False  # whether iteration stops early, so that this serves only to guide the search
    is_slow = False  # see `Program.is_slow`

    def __init__(self, choice: np.ndarray, system: Any, earned: np.ndarray, initial: np.ndarray):
        self.choice = choice
        self.system = system
        self.earned = earned  # (state, signal) in one step
        self.initial = initial
        self.guess: np.ndarray | None = None
        self.error = 0.0

    @cached_property
    def values(self) -> np.ndarray:
        """(state, signal)"""
        return self.system.solve(self.earned, guess=self.guess, error=self.error)

    @cached_property
    def totals(self) -> np.ndarray:
        return self.initial @ self.values

    @cached_property
    def sizes(self) -> np.ndarray:
        return self.initial @ abs(self.values)

    @property
    def floor(self) -> np.ndarray | None:
        """Values for later backups to start from, unless the chain mixes too quickly to gain."""
        return None if self.system.iterates else self.values

    @property
    def capacity(self) -> int:
        """How many candidates the simplex method can solve for in a factorisation's time."""
        signals = len(self.totals)
        system = self.system
        ratio = 4 * signals if system.iterates else min(system.work / system.solve_work, 64)
        return signals + int(ratio)

    def flows(self, inflow: np.ndarray, error: float = 0) -> np.ndarray:
        """(state, k): the flows through its pairs that come of this inflow."""
        return self.system.solve(inflow, transpose=True, error=error)

    def diverted(self, inflows: scipy.sparse.csr_array, states: np.ndarray) -> np.ndarray:
        """The same in these states alone, for a sparse (k, state) inflow."""
        parts = [np.zeros((len(states), 0))]
        width = max(1, _BLOCK // inflows.shape[1])
        # An error here counts only as much as these states do.
        error = min(1e-13 * self.visits.sum() / (self.visits[states].sum() + 1e-300), 1e-6)
        for first in range(0, inflows.shape[0], width):
            parts.append(self.flows(inflows[first : first + width].toarray().T, error)[states])
        return np.hstack(parts)

    @cached_property
    def visits(self) -> np.ndarray:
        """(state,)"""
        return np.maximum(self.flows(self.initial[:, None])[:, 0], 0)


class Column(NamedTuple):
    """One policy of a mixture. Or, if it has `flows`, a loop that is gone round very many times."""

    choice: np.ndarray
    totals: np.ndarray
    sizes: np.ndarray
    flows: np.ndarray | None = None  # (pair,)


class ImprovedChoice(NamedTuple):
    choice: np.ndarray
    shortfall: float  # about how much the best policy gains; 0 if it is this one
    loop: Column | None = None  # that gains for ever


class Program(Iteration, abc.ABC):
    """A criterion supplies its evaluation, its improvement and its bound. `weights` are (1, λ)."""

    signals: np.ndarray  # (pair, signal)
    initial: np.ndarray
    flat_indices: np.ndarray  # (pair,) in the user's flattened policy array, or −1 if it has none
    improves_to_best = False  # whether `improve` always gives the very best policy

    @abc.abstractmethod
    def evaluate(
        self, choice: np.ndarray, guess: np.ndarray | None = None, error: float = 0
    ) -> Policy:
        """`error` is the relative error allowed in its totals."""

    @abc.abstractmethod
    def improve(
        self, weights: np.ndarray, policy: Any, floor: np.ndarray | None = None
    ) -> ImprovedChoice: ...

    @abc.abstractmethod
    def best_response(self, weights: np.ndarray, near: Policy, enough: float) -> BestResponse:
        """An upper bound that is tight to `enough`, from a policy that is nearly best."""

    @abc.abstractmethod
    def flat_indices_of(self, choice: np.ndarray) -> np.ndarray:
        """For each of the user's states, the index of its action in the flattened policy."""

    def first_choice(self) -> np.ndarray:
        reward = self.signals[:, 0]
        values = np.zeros(self.transitions.shape[1])
        for _ in range(3 if self.backward_pass else 0):
            values = self.backward_pass(values, reward)  # type: ignore[misc]
        return self.repaired(self.best(self.backup(values, reward)))

    def repaired(
        self, choice: np.ndarray, spare: ArrayLike = (), mass: float | np.ndarray = 0.0
    ) -> np.ndarray:
        """A choice that can be evaluated, by `spare` pairs if they suffice.

        In the long run the state with the most `mass` recurs. A mass under 1e-30 only says which
        closed class to keep.
        """
        return choice

    def is_slow(self, choice: np.ndarray) -> bool:
        """Whether its chain mixes too slowly to be factorised accurately."""
        return False

    def available(self) -> tuple[np.ndarray, np.ndarray | slice]:
        """The pairs, and the states whose equations are independent."""
        return np.arange(len(self.owner)), slice(None)

    def owner_of(self, pairs: np.ndarray) -> np.ndarray:
        return self.owner[pairs]

    def signals_of(self, pairs: np.ndarray) -> np.ndarray:
        return self.signals.take(pairs, axis=0)

    def steps_of(self, pairs: np.ndarray, flows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their indices in the flattened policy, and these flows counted in the user's steps."""
        return self.flat_indices[pairs], flows

    def inflows(self, pairs: np.ndarray) -> scipy.sparse.csr_array:
        """(pair, state): what a unit of flow through each brings, less what it takes."""
        return self.transitions[pairs] - one_in_each_row(
            self.owner[pairs], self.transitions.shape[1]
        )

    def gains(self, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Each pair's advantage over these values of a mix."""
        return self.backup(values, self.signals.dot(weights)) - values[self.owner]
