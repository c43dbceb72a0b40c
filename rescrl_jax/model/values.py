"""Values of policies, in the fast forms that the algorithms use.

A signal is r + λ·u, or any other mix of a problem's columns. Here an `at_most` constraint is
always negated, so that more is better.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.kernels.lanes import contract
from rescrl_jax.kernels.transitions import as_table
from rescrl_jax.model.cmdp import CMDP


def on_device(tree: Any) -> Any:
    """The pytree as JAX arrays, with floats in JAX's current precision."""

    def convert(leaf: Any) -> Array:
        is_float = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.asarray(leaf, float if is_float else None)

    return jax.tree.map(convert, tree)


def with_reward(multiplier: Array, weight: Any = 1) -> Array:
    """The weights of the columns in weight·r + λ·u."""
    return jnp.concatenate([jnp.full(1, weight, multiplier.dtype), multiplier])


def state_values(problem: CMDP, policy: Array, guess: Array | None = None) -> Array:
    """V of every column, (state, 1 + constraint). `policy` is a table, or an action a state."""
    earned = contract("sa,sak->sk", as_table(policy, problem.num_actions), problem._signals)
    return problem._transitions.solve(policy, problem.discount, earned, guess, False)


def start_values(problem: CMDP, values: Array) -> Array:
    """V(ρ) of every column."""
    return contract("s,sk->k", problem.initial, values)


def mixed_signal(problem: CMDP, weights: Array) -> Array:
    return contract("sak,k->sa", problem._signals, weights)


def backup(problem: CMDP, signal: Array, values: Array) -> Array:
    """Q = signal + γ·P·V, for one signal (state, action) and its values (state,)."""
    return signal + problem.discount * problem._transitions.expect(values[:, None])[..., 0]


def action_values(problem: CMDP, values: Array, weights: Array) -> Array:
    """Q of a mix of the columns, from `state_values`."""
    return backup(problem, mixed_signal(problem, weights), contract("sk,k->s", values, weights))


def occupancy(problem: CMDP, policy: Array) -> Array:
    """Discounted visits to each (state, action)."""
    start = problem.initial[:, None]
    visits = problem._transitions.solve(policy, problem.discount, start, None, True)
    return jnp.maximum(visits, 0) * as_table(policy, problem.num_actions)


def policy_of(visits: Array, elsewhere: Array) -> Array:
    """The policy with this occupancy measure. It takes the actions `elsewhere` where that is 0."""
    total = jnp.sum(visits, axis=1, keepdims=True)
    return jnp.where(total == 0, as_table(elsewhere, visits.shape[1]), visits / total)


def largest_total(problem: CMDP, signal: Array) -> Array:
    """max|signal|/(1−γ), the scale against which errors are judged."""
    return jnp.max(jnp.abs(signal), axis=(0, 1)) / (1 - problem.discount)


def greedy(problem: CMDP, values: Array) -> tuple[Array, Array]:
    """The best available action in each state, and its value."""
    if problem.action_mask is not None:
        values = jnp.where(problem.action_mask, values, -jnp.inf)
    return jnp.argmax(values, axis=1).astype(jnp.int32), jnp.max(values, axis=1)


class Improvement(NamedTuple):
    actions: Array  # (state,)
    changed: Array  # whether any action did
    shortfall: Array  # no policy beats the values that were given by more than this


def improve(problem: CMDP, signal: Array, values: Array, actions: Array) -> Improvement:
    """One step of policy improvement. Ties keep their action, so that iteration ends."""
    q = backup(problem, signal, values)
    best, most = greedy(problem, q)
    noise = 4 * jnp.finfo(values.dtype).eps * jnp.max(jnp.abs(values))
    better = most > jnp.take_along_axis(q, actions[:, None], axis=1)[:, 0] + noise
    shortfall = jnp.max(most - values, initial=0) / (1 - problem.discount)
    return Improvement(jnp.where(better, best, actions), jnp.any(better), shortfall)


def best_value(problem: CMDP, signal: Array, guess: Array, tolerance: Any) -> tuple[Array, Array]:
    """An upper bound on the most that any policy earns, and actions that earn it.

    Policy iteration starts from the values `guess`. The bound holds however early it stops, and
    is tight to a thousandth of `tolerance`.
    """
    enough = 1e-3 * tolerance * largest_total(problem, signal)

    def unfinished(search: tuple[Array, Improvement, Array]) -> Array:
        _, step, count = search
        return step.changed & (step.shortfall > enough) & (count < 100 + 2 * problem.num_states)

    def iterate(search: tuple[Array, Improvement, Array]) -> tuple[Array, Improvement, Array]:
        values, (actions, _, _), count = search
        earned = jnp.take_along_axis(signal, actions[:, None], axis=1)
        solve = problem._transitions.solve
        values = solve(actions, problem.discount, earned, values[:, None], False)[:, 0]
        return values, improve(problem, signal, values, actions), count + 1

    actions, _ = greedy(problem, backup(problem, signal, guess))
    first = Improvement(actions, jnp.bool_(True), jnp.full((), jnp.inf, guess.dtype))
    values, last, _ = lax.while_loop(unfinished, iterate, (guess, first, jnp.int32(0)))
    return jnp.sum(problem.initial * values) + last.shortfall, last.actions
