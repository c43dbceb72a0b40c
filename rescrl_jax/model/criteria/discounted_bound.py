"""An upper bound on the most that any policy earns under a discount, safe against rounding.

No policy beats values v by more than max(Q − v)/(1−γ). Near γ = 1 that would magnify mere rounding.
So once policy iteration has ended, v is *polished*: it is lifted by a margin over each state's own
rounding, until Q ≤ v for certain. The bound holds however early this stops.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.batching.lanes import contract
from rescrl_jax.host.records import BestResponse
from rescrl_jax.model.policies import entries_of
from rescrl_jax.model.precision import epsilon

_MOST_POLISHES = 30


class _Search(NamedTuple):
    values: Array  # (state,)
    lift: Array  # the part of ρ·values that the margins make up
    actions: Array  # (state,) to evaluate next
    gain: Array  # (state,) what they gain over `values` in one step, with the margin
    margin: Array  # (state,)
    shortfall: Array  # no policy beats `values` by more than this
    polishes: Array  # how many of the rounds so far were past plain policy iteration
    rounds: Array


def bound_best_value(model: Any, weights: Array, guess: Array, enough: Any) -> BestResponse:
    """`model` is a `Discounted`."""
    signal = model.mixed_signal(weights)
    sizes = contract("sak,k->sa", jnp.abs(model.signals), jnp.abs(weights))

    def inspect(values: Array, lift: Array, last: _Search) -> _Search:
        ahead = model.ahead(jnp.stack([values, jnp.abs(values)], axis=1))
        advantage = signal + ahead[..., 0] - values[:, None]
        noise = epsilon() * (sizes + ahead[..., 1])
        # The margin grows with each polish that falls short.
        margins = (2 + jnp.minimum(last.polishes, 8).astype(float) / 2) * noise
        best, gain = model.greedy(advantage + margins)
        margin = entries_of(margins, best)
        ended = jnp.all(gain <= margin / epsilon() ** 0.5) | jnp.all(best == last.actions)
        polishes = jnp.where(ended | (last.polishes > 0), last.polishes + 1, 0)
        shortfall = model.total(jnp.max(model.greedy(advantage + noise)[1], initial=0))
        return _Search(values, lift, best, gain, margin, shortfall, polishes, last.rounds + 1)

    def evaluate(now: _Search) -> _Search:
        # A polish solves for a correction, which leaves a residual within the values' own rounding.
        # The second column finds how much of the result is due to the margins.
        plain = jnp.stack([entries_of(signal, now.actions), 0 * now.margin], axis=1)
        earned = jnp.where(now.polishes > 0, jnp.stack([now.gain, now.margin], axis=1), plain)
        kept = jnp.where(now.polishes > 0, now.values, 0)
        start = jnp.stack([now.values - kept, 0 * kept], axis=1)
        change, lifts = model.solve(now.actions, earned, start, False).T
        return inspect(kept + change, jnp.sum(model.initial * lifts), now)

    def unfinished(now: _Search) -> Array:
        in_time = (now.rounds < 100 + 2 * len(guess)) & (now.polishes < _MOST_POLISHES)
        return (now.shortfall > enough) & in_time

    zero, none, never = jnp.zeros(()), jnp.full(len(guess), -1, jnp.int32), jnp.int32(0)
    first = inspect(guess, zero, _Search(guess, zero, none, guess, guess, zero, never, never))
    last = lax.while_loop(unfinished, evaluate, first)
    bound = jnp.sum(model.initial * last.values) + last.shortfall
    return BestResponse(bound, last.lift, last.actions)
