"""Discounted totals: step t has weight γᵗ, so a policy's values solve (I − γPπ)v = c."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.aliases import AnyArray, Scalar
from rescrl_jax.batching.lanes import contract
from rescrl_jax.batching.shapes import assert_shape
from rescrl_jax.linalg.transitions import as_table
from rescrl_jax.markov.records import BestResponse, Totals
from rescrl_jax.model.criteria.criterion import Compiled, Improvement
from rescrl_jax.model.policies import entries_of
from rescrl_jax.model.precision import epsilon

_MOST_POLISHES = 30


def largest_discount() -> float:
    """The largest discount that this precision distinguishes from 1. It cannot be certified."""
    return 1 - 8 * epsilon()


@dataclass(frozen=True)
class Discounted(Compiled):
    discount: Array

    def total(self, rate: AnyArray | float) -> Any:
        return rate / (1 - self.discount)

    def rate(self, total: AnyArray | float) -> Any:
        return total * (1 - self.discount)

    def total_error(self) -> Scalar:
        return 0 if jnp.result_type(float) == jnp.float64 else self.total(epsilon() / 4)

    def step_weights(self, steps: int) -> Array:
        return self.discount ** jnp.arange(steps, dtype=float)

    def solve(
        self, policy: Array, rhs: Array, guess: Array | None = None, transpose: bool = False
    ) -> Array:
        """Solve (I − γPπ)x = rhs, or its transpose."""
        assert_shape(policy, self.signals.shape[: policy.ndim])
        assert_shape(rhs, (len(self.signals), rhs.shape[-1]))
        solution = self.transitions.solve(policy, self.discount, rhs, guess, transpose)
        assert_shape(solution, rhs.shape)
        return solution

    def discounted_expectation(self, values: Array, differentiable: bool = False) -> Array:
        """γ·P·values, from (state, k) to (state, action, k)."""
        return self.discount * self.transitions.expect(values, differentiable)

    def state_values(self, policy: Array, guess: Array | None = None) -> Array:
        earned = contract("sa,sak->sk", as_table(policy, self.signals.shape[1]), self.signals)
        return self.solve(policy, earned, guess)

    def bellman_backup(self, signal: Array, values: Array) -> Array:
        return signal + self.discounted_expectation(values[:, None])[..., 0]

    def occupancy(self, policy: Array) -> Array:
        visits = self.solve(policy, self.initial[:, None], transpose=True)
        return jnp.maximum(visits, 0) * as_table(policy, self.signals.shape[1])

    def differentiable_values(self, policy: Array) -> tuple[Array, Array]:
        earned = jnp.sum(policy[..., None] * self.signals, axis=1)
        values = self._solve_with_derivatives(policy, earned, transpose=False)
        return values, self.signals + self.discounted_expectation(values, differentiable=True)

    def differentiable_occupancy(self, policy: Array) -> Array:
        return self._solve_with_derivatives(policy, self.initial[:, None], transpose=True) * policy

    def _solve_with_derivatives(self, policy: Array, rhs: Array, transpose: bool) -> Array:
        def apply(values: Array) -> Array:
            expected = self.transitions.expect(values, differentiable=True)
            return values - self.discount * jnp.sum(policy[..., None] * expected, axis=1)

        def apply_transposed(mass: Array) -> Array:
            return jax.linear_transpose(apply, mass)(mass)[0]

        def solver(transpose: bool) -> Callable[[object, Array], Array]:
            return lambda _, rhs: self.solve(policy, rhs, transpose=transpose)

        product = apply_transposed if transpose else apply
        return lax.custom_linear_solve(product, rhs, solver(transpose), solver(not transpose))

    def checked_totals(self, policy: Array, by_state: Array) -> Totals:
        """Each state's Bellman residual and rounding error are weighted by its occupancy."""
        action_values = self.signals + self.discounted_expectation(by_state)
        backed_up = self.contract("sa,sak->sk", policy, action_values)
        earned = self.contract("sa,sak->sk", policy, abs(self.signals))
        visits = self.solve(policy, self.initial[:, None], transpose=True)[:, 0]
        by_visit = self.xp.concatenate([earned, abs(by_state), abs(backed_up - by_state)], axis=1)
        totals = self.start_values(by_state)
        sizes_and_residuals = self.xp.split(self.contract("s,sk->k", visits, by_visit), 3)
        return Totals.of(totals, *sizes_and_residuals)

    def improve(self, by_state: Array, weights: Array, actions: Array) -> Improvement:
        """An action changes only if another beats it by more than the error, to avoid cycling."""
        values = contract("sk,k->s", by_state, weights)
        q = self.bellman_backup(self.mixed_signal(weights), values)
        best, best_q = self.greedy(q)
        current_q = entries_of(q, actions)
        noise = 4 * epsilon() * contract("sk,k->s", jnp.abs(by_state), weights)
        better = best_q - current_q > noise + jnp.abs(current_q - values)
        shortfall = self.total(jnp.max(jnp.where(better, best_q - values, 0)))
        return Improvement(jnp.where(better, best, actions), jnp.any(better), shortfall)

    def best_response(self, weights: Array, guess: Array, enough: Scalar) -> BestResponse:
        best = _bound_best_value(self, weights, guess, enough)
        certain = self.discount < largest_discount()
        return best._replace(bound=self.xp.where(certain, best.bound, jnp.inf))


class _Mix(NamedTuple):
    """The weighted signal that a best response maximises."""

    signal: Array  # (state, action)
    sizes: Array  # (state, action) the same mix of the signals' absolute values
    enough: Scalar  # how tight the bound must be


class _BoundIterate(NamedTuple):
    values: Array  # (state,)
    lift: Array  # the part of ρ·values that is due to the margins
    actions: Array  # (state,) to evaluate next
    gain: Array  # (state,) what they gain over `values` in one step, with the margin
    margin: Array  # (state,)
    shortfall: Array  # no policy beats `values` by more than this
    polishes: Array  # the number of rounds so far after plain policy iteration ended
    rounds: Array


def _bound_best_value(
    model: Discounted, weights: Array, guess: Array, enough: Scalar
) -> BestResponse:
    """Policy iteration for a mix from the values `guess`, until the bound is tight to `enough`.

    No policy beats values v by more than max(Q − v)/(1−γ). Near γ = 1 that would amplify rounding
    error. So once policy iteration has ended, v is *polished*: it is raised by a margin above each
    state's rounding error, until Q ≤ v is guaranteed. The bound holds however early this stops.
    """
    xp = model.xp
    sizes = model.contract("sak,k->sa", abs(model.signals), abs(weights))
    mix = _Mix(model.mixed_signal(weights), sizes, enough)
    zero, no_rounds = xp.zeros(guess.shape[1:]), xp.zeros(guess.shape[1:], jnp.int32)
    # `_inspected` reads only the actions and the counts of the iterate before the first.
    before = _BoundIterate(
        values=guess,
        lift=zero,
        actions=xp.full(guess.shape, -1, jnp.int32),
        gain=guess,
        margin=guess,
        shortfall=zero,
        polishes=no_rounds,
        rounds=no_rounds,
    )
    first = _inspected(model, mix, guess, zero, before)
    last = model.while_loop(_is_unfinished, _evaluated, mix, first)
    bound = (model.initial * last.values).sum(axis=0) + last.shortfall
    return BestResponse(bound, last.lift, last.actions)


def _inspected(
    model: Discounted, mix: _Mix, values: Array, lift: Array, last: _BoundIterate
) -> _BoundIterate:
    xp = model.xp
    next_values = model.discounted_expectation(xp.stack([values, abs(values)], axis=1))
    advantage = mix.signal + next_values[:, :, 0] - values[:, None]
    noise = epsilon() * (mix.sizes + next_values[:, :, 1])
    # The margin grows with each polish that falls short.
    margins = (2 + xp.minimum(last.polishes, 8).astype(float) / 2) * noise
    best, gain = model.greedy(advantage + margins)
    margin = entries_of(margins, best, xp)
    ended = (gain <= margin / epsilon() ** 0.5).all(axis=0) | (best == last.actions).all(axis=0)
    polishes = xp.where(ended | (last.polishes > 0), last.polishes + 1, 0)
    largest_advantage = model.available(advantage + noise).max(axis=(0, 1), initial=0)
    shortfall = model.total(largest_advantage)
    return _BoundIterate(values, lift, best, gain, margin, shortfall, polishes, last.rounds + 1)


def _evaluated(model: Discounted, mix: _Mix, iterate: _BoundIterate) -> _BoundIterate:
    """A polish solves for a correction, which leaves a residual within rounding of the values.

    The second column finds how much of the result is due to the margins.
    """
    xp, is_polish = model.xp, iterate.polishes > 0
    plain = xp.stack([entries_of(mix.signal, iterate.actions, xp), 0 * iterate.margin], axis=1)
    earned = xp.where(is_polish, xp.stack([iterate.gain, iterate.margin], axis=1), plain)
    base = xp.where(is_polish, iterate.values, 0)
    start = xp.stack([iterate.values - base, 0 * base], axis=1)
    solved = model.solve(iterate.actions, earned, start)
    lift = (model.initial * solved[:, 1]).sum(axis=0)
    return _inspected(model, mix, base + solved[:, 0], lift, iterate)


def _is_unfinished(mix: _Mix, iterate: _BoundIterate) -> Array:
    most_rounds = 100 + 2 * len(iterate.values)
    in_time = (iterate.rounds < most_rounds) & (iterate.polishes < _MOST_POLISHES)
    return (iterate.shortfall > mix.enough) & in_time
