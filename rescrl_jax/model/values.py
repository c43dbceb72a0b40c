"""Values of policies, in the fast forms that the algorithms use.

A signal is r + λ·u, or any other mix of a problem's columns. Here an `at_most` constraint is
always negated, so that more is better.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.kernels.lanes import contract
from rescrl_jax.kernels.transitions import as_table
from rescrl_jax.model.cmdp import CMDP

_MOST_POLISHES = 30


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


def within_precision(problem: CMDP) -> CMDP:
    """The problem with a discount that this precision can tell from 1."""
    return dataclasses.replace(problem, discount=jnp.minimum(problem.discount, nearest_to_one()))


def nearest_to_one() -> float:
    """The largest discount that is computed with. Nothing is certified at it."""
    return 1 - 8 * epsilon()


def epsilon() -> float:
    return float(jnp.finfo(jnp.result_type(float)).eps)


class Totals(NamedTuple):
    """What a policy earns from the start distribution, by column."""

    values: Array
    sizes: Array  # the totals of |signal|
    rounding: Array  # how far rounding may have moved `values`
    unsolved: Array  # how much further an inexact solve may have


def checked_totals(problem: CMDP, policy: Array, by_state: Array) -> Totals:
    """The totals of `state_values`, with their errors.

    Each state's Bellman residual counts as often as the policy visits that state.
    """
    q = problem._signals + problem.discount * problem._transitions.expect(by_state)
    residual = jnp.abs(contract("sa,sak->sk", policy, q) - by_state)
    earned = contract("sa,sak->sk", policy, jnp.abs(problem._signals))
    start = problem.initial[:, None]
    visits = problem._transitions.solve(policy, problem.discount, start, None, True)
    by_visit = jnp.concatenate([earned, jnp.abs(by_state), residual], axis=1)
    sizes, held, residual = jnp.split(contract("s,sk->k", visits[:, 0], by_visit), 3)
    noise = epsilon() * (sizes + held)
    within = jnp.minimum(residual, 4 * noise)
    return Totals(start_values(problem, by_state), sizes, noise + within, residual - within)


def greedy(problem: CMDP, values: Array) -> tuple[Array, Array]:
    """The best available action in each state, and its value."""
    if problem.action_mask is not None:
        values = jnp.where(problem.action_mask, values, -jnp.inf)
    return jnp.argmax(values, axis=1).astype(jnp.int32), jnp.max(values, axis=1)


class Improvement(NamedTuple):
    actions: Array  # (state,)
    changed: Array  # whether any action did
    shortfall: Array  # rounding aside, no policy beats the given values by more than this


def improve(problem: CMDP, by_state: Array, weights: Array, actions: Array) -> Improvement:
    """One step of policy improvement, for a mix of the columns of `state_values`.

    An action is kept unless another beats it by more than its own state's error, so iteration ends.
    """
    signal, own = mixed_signal(problem, weights), contract("sk,k->s", by_state, weights)
    q = backup(problem, signal, own)
    best, most = greedy(problem, q)
    current = _chosen(q, actions)
    noise = 4 * epsilon() * contract("sk,k->s", jnp.abs(by_state), weights)
    better = most - current > noise + jnp.abs(current - own)
    shortfall = jnp.max(jnp.where(better, most - own, 0)) / (1 - problem.discount)
    return Improvement(jnp.where(better, best, actions), jnp.any(better), shortfall)


def _chosen(table: Array, actions: Array) -> Array:
    return jnp.take_along_axis(table, actions[:, None], axis=1)[:, 0]


class Bound(NamedTuple):
    value: Array  # no policy earns more
    rounding: Array  # the part of it that allows for rounding
    actions: Array  # (state,) that earn it


class _Bounding(NamedTuple):
    values: Array  # (state,)
    lift: Array  # the part of ρ·values that the margins make up
    actions: Array  # (state,) to evaluate next
    gain: Array  # (state,) what they gain over `values` in one step, with the margin
    margin: Array  # (state,)
    shortfall: Array  # no policy beats `values` by more than this
    polishes: Array  # how many of the rounds so far were past plain policy iteration
    rounds: Array


def best_value(problem: CMDP, weights: Array, guess: Array, enough: Any) -> Bound:
    """An upper bound on the most that any policy earns of a mix of the columns.

    No policy beats values v by more than max(Q − v)/(1−γ). Near γ = 1 that would magnify mere
    rounding. So once policy iteration has ended, v is lifted by a margin over each state's own
    rounding, until Q ≤ v for certain. The bound holds however early this stops. It stops when
    the first term is within `enough`.
    """
    signal = mixed_signal(problem, weights)
    sizes = contract("sak,k->sa", jnp.abs(problem._signals), jnp.abs(weights))

    def inspect(values: Array, lift: Array, last: _Bounding) -> _Bounding:
        both = jnp.stack([values, jnp.abs(values)], axis=1)
        ahead = problem.discount * problem._transitions.expect(both)
        advantage = signal + ahead[..., 0] - values[:, None]
        noise = epsilon() * (sizes + ahead[..., 1])
        margins = (2 + jnp.minimum(last.polishes, 8) / 2) * noise
        best, gain = greedy(problem, advantage + margins)
        margin = _chosen(margins, best)
        ended = jnp.all(gain <= margin / epsilon() ** 0.5) | jnp.all(best == last.actions)
        shortfall = jnp.max(greedy(problem, advantage + noise)[1], initial=0) / (
            1 - problem.discount
        )
        polishes = last.polishes + (ended | (last.polishes > 0))
        return _Bounding(values, lift, best, gain, margin, shortfall, polishes, last.rounds + 1)

    def iterate(now: _Bounding) -> _Bounding:
        # Solving for a correction to the values leaves a residual within their own rounding.
        plain = jnp.stack([_chosen(signal, now.actions), 0 * now.margin], axis=1)
        earned = jnp.where(now.polishes > 0, jnp.stack([now.gain, now.margin], axis=1), plain)
        kept = jnp.where(now.polishes > 0, now.values, 0)
        start = jnp.stack([now.values - kept, 0 * kept], axis=1)
        change, lifts = problem._transitions.solve(
            now.actions, problem.discount, earned, start, False
        ).T
        return inspect(kept + change, jnp.sum(problem.initial * lifts), now)

    def unfinished(now: _Bounding) -> Array:
        in_time = (now.rounds < 100 + 2 * problem.num_states) & (now.polishes < _MOST_POLISHES)
        return (now.shortfall > enough) & in_time

    zero, none, never = jnp.zeros(()), jnp.full(len(guess), -1, jnp.int32), jnp.int32(0)
    first = inspect(guess, zero, _Bounding(guess, zero, none, guess, guess, zero, never, never))
    last = lax.while_loop(unfinished, iterate, first)
    return Bound(jnp.sum(problem.initial * last.values) + last.shortfall, last.lift, last.actions)
