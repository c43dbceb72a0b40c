"""Policy evaluation in JAX for the episodic and long-run average criteria.

Both depend on the policy's recurrent classes, which are found by a graph search. So their
equations are stated here, for the derivatives, and are solved on the host.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.batching.callback import call_host
from rescrl_jax.linalg.transitions import Transitions
from rescrl_jax.markov.chain import Recurrence, chain_of
from rescrl_jax.markov.graphs import reaching
from rescrl_jax.markov.pairs import Pairs
from rescrl_jax.model.criteria.criterion import Differentiable
from rescrl_jax.model.criteria.undiscounted import Episodic, LongRun


@dataclass(frozen=True)
class _SolvedOnHost(Differentiable):
    """A criterion whose linear systems are stated in JAX and solved by a callback."""

    def _query_chain(
        self,
        question: Callable[..., Any],
        shapes: jax.ShapeDtypeStruct | tuple[jax.ShapeDtypeStruct, ...],
        policy: Array,
        given: Array,
    ) -> Any:
        """`question(the policy's Recurrence, given)`, on the host."""

        def answer(transitions: Transitions, policy: np.ndarray, given: np.ndarray) -> Any:
            owner = np.arange(policy.size) // policy.shape[1]
            pairs = Pairs.of(transitions.to_scipy().astype(float), owner)
            with np.errstate(all="ignore"):
                return question(chain_of(pairs, policy.ravel().astype(float)), given.astype(float))

        return call_host(answer, shapes, *lax.stop_gradient((self.transitions, policy)), given)

    def _step(self, policy: Array, values: Array) -> Array:
        """Pπ·values."""
        expected = self.transitions.expect(values, differentiable=True)
        return jnp.sum(policy[..., None] * expected, axis=1)

    def _solve(
        self,
        product: Callable[[Array], Array],
        inverse: Callable[[bool, Recurrence, np.ndarray], np.ndarray],
        policy: Array,
        rhs: Array,
        transpose: bool,
    ) -> Array:
        """Solve product(x) = rhs, or its transpose, by `inverse(transpose, chain, rhs)`."""

        def solver(transpose: bool) -> Callable[[object, Array], Array]:
            return lambda _, rhs: self._query_chain(partial(inverse, transpose), shape, policy, rhs)

        def transposed(mass: Array) -> Array:
            return jax.linear_transpose(product, mass)(mass)[0]

        shape = jax.ShapeDtypeStruct(rhs.shape, rhs.dtype)
        solvers = solver(transpose), solver(not transpose)
        return lax.custom_linear_solve(transposed if transpose else product, rhs, *solvers)

    def _earned(self, policy: Array) -> Array:
        return jnp.sum(policy[..., None] * self.signals, axis=1)


@dataclass(frozen=True)
class EpisodicChain(Episodic, _SolvedOnHost):
    def _until_closed(self, policy: Array, rhs: Array, transpose: bool) -> tuple[Array, Array]:
        """The solution of the chain that ends on entering a closed class, and those classes."""
        flags = jax.ShapeDtypeStruct((len(policy), 1), bool)
        closed = self._query_chain(
            lambda chain, _: chain.classes[:, None] >= 0, flags, policy, jnp.zeros(())
        )

        def product(values: Array) -> Array:
            return values - jnp.where(closed, 0, self._step(policy, values))

        def inverse(transpose: bool, chain: Recurrence, rhs: np.ndarray) -> np.ndarray:
            return chain.passing.solve(rhs, None, transpose)

        rhs = rhs if transpose else jnp.where(closed, 0, rhs)
        return self._solve(product, inverse, policy, rhs, transpose), closed

    def differentiable_values(self, policy: Array) -> tuple[Array, Array]:
        earned = self._earned(policy)
        values = self._until_closed(policy, earned, transpose=False)[0]
        shapes = (jax.ShapeDtypeStruct(earned.shape, earned.dtype),) * 2
        trends = self._query_chain(_trends, shapes, policy, lax.stop_gradient(earned))

        def endless(rises: Array, falls: Array) -> Array:
            return jnp.where(rises > 0, jnp.inf, 0) + jnp.where(falls > 0, -jnp.inf, 0)

        next_trends = [
            lax.stop_gradient(self.transitions.expect(trend, differentiable=True))
            for trend in trends
        ]
        by_action = self.signals + self.transitions.expect(values, differentiable=True)
        return values + endless(*trends), by_action + endless(*next_trends)

    def differentiable_occupancy(self, policy: Array) -> Array:
        """The steps after an episode has ended are not counted."""
        visits, closed = self._until_closed(policy, self.initial[:, None], transpose=True)
        busy = jnp.any((policy > 0) & ~self.resting_pairs(), axis=1, keepdims=True)
        given = lax.stop_gradient(jnp.hstack([self.initial[:, None], busy.astype(policy.dtype)]))
        never_ends = self._query_chain(
            _never_ends, jax.ShapeDtypeStruct(closed.shape, bool), policy, given
        )
        return jnp.where(never_ends & (policy > 0), jnp.inf, jnp.where(closed, 0, visits) * policy)


def _trends(chain: Recurrence, earned: np.ndarray) -> tuple[np.ndarray, ...]:
    """Whether each total may diverge to +∞, and to −∞. One that oscillates counts as both."""
    means = chain.by_class(chain.stationary * earned)
    sizes = chain.by_class(chain.stationary * abs(earned))
    trends = ((sizes > 0) & (sign * means >= -1e-12 * sizes) for sign in (1, -1))
    at_states = (trend[chain.classes] & (chain.classes[:, None] >= 0) for trend in trends)
    return tuple(
        np.column_stack([reaching(chain.steps.moves, column) for column in trend.T])
        for trend in at_states
    )


def _never_ends(chain: Recurrence, start_and_busy: np.ndarray) -> np.ndarray:
    """The states of the closed classes that are reachable from the start and are not idle."""
    entered = chain.absorbed(start_and_busy[:, :1])
    busy = chain.by_class(start_and_busy[:, 1:])
    return ((entered > 0) & (busy > 0))[chain.classes] & (chain.classes[:, None] >= 0)


@dataclass(frozen=True)
class LongRunChain(LongRun, _SolvedOnHost):
    """The gain g and the bias h solve (I − P)g = 0, g + (I − P)h = c and h + (I − P)w = 0.

    See Puterman (1994), section 8.2. An action's value is c + P·h − h, whose mean under the policy
    is g.
    """

    def _gain_and_bias(self, policy: Array, rhs: list[Array], transpose: bool) -> Array:
        """g, h and w on a leading axis, from the right-hand sides of their three equations."""

        def product(unknowns: Array) -> Array:
            moved = jnp.stack([unknown - self._step(policy, unknown) for unknown in unknowns])
            return moved + jnp.pad(unknowns[:-1], ((1, 0), (0, 0), (0, 0)))

        return self._solve(product, _solve_gain_and_bias, policy, jnp.stack(rhs), transpose)

    def differentiable_values(self, policy: Array) -> tuple[Array, Array]:
        earned = self._earned(policy)
        rhs = [0 * earned, earned, 0 * earned]
        gains, biases, _ = self._gain_and_bias(policy, rhs, transpose=False)
        next_biases = self.transitions.expect(biases, differentiable=True)
        by_action = self.signals + next_biases - biases[:, None]
        # The biases of a slowly mixing chain are too large to subtract accurately.
        sizes = abs(by_action) + abs(self.signals).max(axis=(0, 1), keepdims=True)
        is_lost = jnp.finfo(biases.dtype).eps ** 0.6 * abs(biases[:, None]) > sizes
        return gains, jnp.where(is_lost, jnp.nan, by_action)

    def differentiable_occupancy(self, policy: Array) -> Array:
        start = self.initial[:, None]
        rhs = [start, 0 * start, 0 * start]
        return self._gain_and_bias(policy, rhs, transpose=True)[1] * policy


def _solve_gain_and_bias(transpose: bool, chain: Recurrence, rhs: np.ndarray) -> np.ndarray:
    """The transposed equations are the same ones, from last to first."""
    order = slice(None, None, -1 if transpose else 1)
    sides = [*rhs[order], 0 * rhs[0]]
    solved = [0 * rhs[0]]
    for side, next_side in itertools.pairwise(sides):
        deviation = chain.deviation(side - solved[-1], transpose)
        solved.append(deviation + chain.limit(next_side, transpose))
    return np.stack(solved[1:])[order]
