"""The interface that every optimality criterion implements.

A *signal* is a quantity that is accumulated: the reward, then each constraint's utility. Here an
`at_most` one is negated, so that more is always better. A *mix* is a weighted sum of the
signals, such as r + λ·u. A policy is a (state, action) array, or one action for each state.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.aliases import AnyArray, PyTree, Scalar
from rescrl_jax.batching.lanes import contract
from rescrl_jax.markov.records import BestResponse, Totals
from rescrl_jax.model.checks import array_module


class Improvement(NamedTuple):
    actions: Array  # (state,)
    changed: Array  # whether any action did
    shortfall: Array  # rounding aside, no policy beats the given values by more than this


@dataclass(frozen=True)
class Criterion(abc.ABC):
    """A problem's data, with a rule for accumulating a policy's signals."""

    transitions: Any  # a `Transitions`, or `Layered` ones with a horizon
    signals: Array  # (state, action, signal)
    initial: Array  # (state,)
    mask: Array | None  # (state, action) the available actions, or None for all
    outcomes: Any = field(default=None, kw_only=True)  # by signal, for samples: see `Outcomes`

    @abc.abstractmethod
    def total(self, rate: AnyArray | float) -> Any:
        """The total of earning `rate` at every step."""

    @abc.abstractmethod
    def rate(self, total: AnyArray | float) -> Any:
        """The inverse of `total`."""

    def widest_miss(self, bounds: AnyArray) -> Any:
        """No policy's total is further than this from each constraint's bound."""
        xp = array_module(self.signals, bounds)
        surplus = abs(self.signals[..., 1:] - self.rate(bounds)[None, None])
        if self.mask is not None:
            surplus = xp.where(self.mask[..., None], surplus, 0)
        return self.total(xp.max(surplus, axis=(0, 1), initial=1))


@dataclass(frozen=True)
class Differentiable(Criterion):
    """A criterion whose policies are (state, action) arrays, which JAX can evaluate."""

    @abc.abstractmethod
    def differentiable_values(self, policy: Array) -> tuple[Array, Array]:
        """V and Q of every signal, with derivatives."""

    @abc.abstractmethod
    def differentiable_occupancy(self, policy: Array) -> Array:
        """The occupancy measure. Its inner product with a signal is that signal's total."""


@dataclass(frozen=True)
class Compiled(Differentiable):
    """A criterion that is pure JAX, so that every algorithm supports it.

    `lanes.py` runs the certificate's methods in NumPy too, on arrays with a last axis of runs. So
    those compute through the four members below, and never count axes from the end.
    """

    xp: ClassVar[ModuleType] = jnp
    contract = staticmethod(contract)

    def for_each(self, function: Callable[[Array], PyTree], rows: Array) -> PyTree:
        """`function` of each row, stacked."""
        return lax.map(function, rows)

    def while_loop(
        self,
        condition: Callable[[PyTree, PyTree], Array],
        body: Callable[[Self, PyTree, PyTree], PyTree],
        constants: PyTree,
        state: PyTree,
    ) -> PyTree:
        """`state = body(self, constants, state)` while `condition(constants, state)`."""
        return lax.while_loop(partial(condition, constants), partial(body, self, constants), state)

    @abc.abstractmethod
    def total_error(self) -> Scalar:
        """The relative error of `total` from rounding its data to the current precision."""

    @abc.abstractmethod
    def step_weights(self, steps: int) -> Array:
        """The weight of each of a trajectory's first `steps` steps."""

    @abc.abstractmethod
    def state_values(self, policy: Array, guess: Array | None = None) -> Array:
        """V of every signal, (state, signal). An iterative kernel starts from `guess`."""

    @abc.abstractmethod
    def bellman_backup(self, signal: Array, values: Array) -> Array:
        """Q by (state, action), from one signal and its V."""

    @abc.abstractmethod
    def occupancy(self, policy: Array) -> Array:
        """`differentiable_occupancy`, in a faster form."""

    @abc.abstractmethod
    def checked_totals(self, policy: Array, by_state: Array) -> Totals:
        """The totals of `state_values`, with their magnitudes and errors."""

    @abc.abstractmethod
    def improve(self, by_state: Array, weights: Array, actions: Array) -> Improvement:
        """One step of policy improvement for a mix, from the `state_values` of `actions`."""

    @abc.abstractmethod
    def best_response(self, weights: Array, guess: Array, enough: Scalar) -> BestResponse:
        """The best policy for a mix, from a guess at its V. The bound is tight to `enough`."""

    def trajectory_length(self, wanted: int) -> int:
        """How many steps to sample, given the requested length."""
        return wanted

    def still_counting(self, states: Array) -> Array:
        """1 at the (step, rollout) of sampled `states` that come before the end, and else 0."""
        return jnp.ones((1, 1))

    def start_values(self, by_state: Array) -> Array:
        """V(ρ) of every signal."""
        return self.contract("s,sk->k", self.initial, by_state)

    def mixed_signal(self, weights: Array) -> Array:
        return self.contract("sak,k->sa", self.signals, weights)

    def action_values(self, by_state: Array, weights: Array) -> Array:
        """Q of a mix, from `state_values`."""
        values = contract("sk,k->s", by_state, weights)
        return self.bellman_backup(self.mixed_signal(weights), values)

    def available(self, table: Array) -> Array:
        """`table` with −∞ for unavailable actions."""
        return table if self.mask is None else self.xp.where(self.mask, table, -jnp.inf)

    def greedy(self, table: Array) -> tuple[Array, Array]:
        """The available action with the largest entry in each state, and that entry."""
        table = self.available(table)
        return table.argmax(axis=1).astype(jnp.int32), table.max(axis=1)
