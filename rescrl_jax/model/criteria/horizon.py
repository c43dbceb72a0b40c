"""Totals over steps 0 to T−1, with weight γᵗ on step t, and γᵀ on the final values."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.aliases import AnyArray, Scalar
from rescrl_jax.linalg.layered import Layered
from rescrl_jax.linalg.transitions import Transitions
from rescrl_jax.markov.records import BestResponse
from rescrl_jax.model.checks import array_module
from rescrl_jax.model.criteria.criterion import Criterion, Improvement
from rescrl_jax.model.criteria.discounted import Discounted
from rescrl_jax.model.policies import entries_of
from rescrl_jax.model.precision import epsilon
from rescrl_jax.model.steps import Timed


class _OverSteps:
    transitions: Any
    discount: Any

    @property
    def _length(self) -> Any:
        """Σ γᵗ over the steps, for a discount of any shape."""
        xp = array_module(self.discount)
        powers = xp.arange(self.transitions.steps, dtype=self.discount.dtype)
        on_last_axis = (1,) * self.discount.ndim + (-1,)
        return (self.discount[..., None] ** powers.reshape(on_last_axis)).sum(-1)

    def total(self, rate: AnyArray | float) -> Any:
        return rate * self._length

    def rate(self, total: AnyArray | float) -> Any:
        return total / self._length

    def total_error(self) -> Scalar:
        return jnp.where(self.discount == 1, 0, self.total(epsilon() / 4))


@dataclass(frozen=True)
class FiniteHorizon(_OverSteps, Criterion):
    """The data as it is stored. `mask` may have a leading axis of steps."""

    discount: Array
    timed: Timed

    def widest_miss(self, bounds: AnyArray) -> Any:
        xp = array_module(self.signals, self.timed, bounds)
        changing = [
            0 if table is None else xp.maximum(table.max(), -table.min())
            for table in self.timed.signals
        ]
        largest = abs(self.signals).max(axis=(0, 1)) + xp.asarray(changing, self.signals.dtype)
        return (self.total(largest) + abs(self.timed.final).max(axis=0))[1:] + abs(bounds) + 1

    def rows(self) -> tuple[Array, Array, Array | None]:
        """The signals, the start and the mask, with a row for each (step, state).

        The expected final values are added to the last step's signals.
        """
        layered: Layered = self.transitions
        shape = (layered.steps, *self.signals.shape[:2])
        columns = [
            jnp.broadcast_to(self.signals[..., k], shape) + (0 if changing is None else changing)
            for k, changing in enumerate(self.timed.signals)
        ]
        final = layered.at(layered.steps - 1).expect(
            jnp.asarray(self.timed.final), differentiable=True
        )
        signals = jnp.stack(columns, axis=-1).at[-1].add(self.discount * final)
        initial = jnp.pad(self.initial, (0, layered.shape[0] - shape[1]))
        mask = None
        if self.mask is not None:
            mask = jnp.broadcast_to(self.mask, shape).reshape(layered.shape)
        return signals.reshape(*layered.shape, -1), initial, mask


@dataclass(frozen=True)
class HorizonByRows(_OverSteps, Discounted):
    """The same with a row for each (step, state), as algorithms see it."""

    def step_weights(self, steps: int) -> Array:
        return jnp.where(np.arange(steps) < self.transitions.steps, super().step_weights(steps), 0)

    def trajectory_length(self, wanted: int) -> int:
        return self.transitions.steps

    def still_counting(self, states: Array) -> Array:
        steps = self.transitions.steps
        first = states[:1] // (len(self.signals) // steps)
        return (first + jnp.arange(len(states), dtype=first.dtype)[:, None] < steps).astype(float)

    def improve(self, by_state: Array, weights: Array, actions: Array) -> Improvement:
        best = self._induct(weights, margin=0)
        current = self.start_values(by_state) @ weights
        noise = self.total(4 * epsilon()) * (self.start_values(jnp.abs(by_state)) @ weights)
        shortfall = jnp.maximum(best.bound - current, 0)
        changed = (shortfall > noise / 16) & jnp.any(best.actions != actions)
        return Improvement(best.actions, changed, shortfall)

    def best_response(self, weights: Array, guess: Array, enough: Scalar) -> BestResponse:
        return self._induct(weights, margin=epsilon())

    def _induct(self, weights: Array, margin: float) -> BestResponse:
        """Backward induction, raising each backup by the fraction `margin` of its terms."""
        signal = self.mixed_signal(weights)
        if self.mask is not None:
            signal = jnp.where(self.mask, signal, -jnp.inf)
        sizes = jnp.sum(jnp.abs(self.signals * weights[None, None]), axis=-1)

        # The columns are V, its magnitude, and the part of V that is due to the margins.
        def backup(
            kernel: Transitions, later: Array, tables: tuple[Array, Array]
        ) -> tuple[Array, tuple[Array, Array]]:
            step_signal, step_sizes = tables
            expected = self.discount * kernel.expect(later)
            margins = margin * (step_sizes + expected[..., 1])
            q = step_signal + expected[..., 0] + margins
            best = jnp.argmax(q, axis=1).astype(jnp.int32)
            values = entries_of(q, best)
            lifts = entries_of(margins + expected[..., 2], best)
            columns = jnp.stack([values, jnp.abs(values), lifts], axis=1)
            return columns, (columns, best)

        terminal = jnp.zeros((len(signal) // self.transitions.steps, 3), signal.dtype)
        columns, actions = self.transitions.over_steps(
            backup, terminal, (signal, sizes), reverse=True
        )
        bound, _, lift = self.start_values(columns)
        return BestResponse(bound, lift, actions)
