"""Discounted totals: step t counts γᵗ, so a policy's values solve (I − γPπ)v = c."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.aliases import AnyArray, Scalar
from rescrl_jax.batching.lanes import contract
from rescrl_jax.batching.shapes import assert_shape
from rescrl_jax.linalg.transitions import as_table
from rescrl_jax.markov.records import BestResponse, Totals
from rescrl_jax.model.criteria.criterion import Compiled, Improvement
from rescrl_jax.model.criteria.discounted_bound import bound_best_value
from rescrl_jax.model.policies import entries_of
from rescrl_jax.model.precision import epsilon

if TYPE_CHECKING:
    from rescrl_jax.host.model import Model


def largest_discount() -> float:
    """The largest that this precision can tell from 1. Nothing is certified at it."""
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

    def on_host(self) -> "Model":
        from rescrl_jax.host.criteria.discounted import Discounted as DiscountedOnHost

        matrix = self.transitions.to_scipy()
        return DiscountedOnHost(matrix, *self._host_data(), float(self.discount))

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
        """Each state's Bellman residual, and its rounding, counts as often as it is visited."""
        action_values = self.signals + self.discounted_expectation(by_state)
        backed_up = contract("sa,sak->sk", policy, action_values)
        earned = contract("sa,sak->sk", policy, jnp.abs(self.signals))
        visits = self.solve(policy, self.initial[:, None], transpose=True)[:, 0]
        by_visit = jnp.concatenate([earned, jnp.abs(by_state), jnp.abs(backed_up - by_state)], 1)
        totals = self.start_values(by_state)
        sizes_and_residuals = jnp.split(contract("s,sk->k", visits, by_visit), 3)
        return Totals.of(totals, *sizes_and_residuals)

    def improve(self, by_state: Array, weights: Array, actions: Array) -> Improvement:
        """An action is kept unless another beats it by more than its state's error, so ties end."""
        values = contract("sk,k->s", by_state, weights)
        q = self.bellman_backup(self.mixed_signal(weights), values)
        best, best_q = self.greedy(q)
        current_q = entries_of(q, actions)
        noise = 4 * epsilon() * contract("sk,k->s", jnp.abs(by_state), weights)
        better = best_q - current_q > noise + jnp.abs(current_q - values)
        shortfall = self.total(jnp.max(jnp.where(better, best_q - values, 0)))
        return Improvement(jnp.where(better, best, actions), jnp.any(better), shortfall)

    def best_response(self, weights: Array, guess: Array, enough: Scalar) -> BestResponse:
        best = bound_best_value(self, weights, guess, enough)
        certain = self.discount < largest_discount()
        return best._replace(bound=jnp.where(certain, best.bound, jnp.inf))
