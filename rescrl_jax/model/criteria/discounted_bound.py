"""An upper bound on the most that any policy earns under a discount, safe against rounding.

No policy beats values v by more than max(Q − v)/(1−γ). Near γ = 1 that would magnify mere rounding.
So once policy iteration has ended, v is *polished*: it is lifted by a margin over each state's own
rounding, until Q ≤ v for certain. The bound holds however early this stops.
"""

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.aliases import Scalar
from rescrl_jax.batching.lanes import contract
from rescrl_jax.markov.records import BestResponse
from rescrl_jax.model.policies import entries_of
from rescrl_jax.model.precision import epsilon

if TYPE_CHECKING:
    from rescrl_jax.model.criteria.discounted import Discounted

_MOST_POLISHES = 30


class _BoundIterate(NamedTuple):
    values: Array  # (state,)
    lift: Array  # the part of ρ·values that the margins make up
    actions: Array  # (state,) to evaluate next
    gain: Array  # (state,) what they gain over `values` in one step, with the margin
    margin: Array  # (state,)
    shortfall: Array  # no policy beats `values` by more than this
    polishes: Array  # how many of the rounds so far were past plain policy iteration
    rounds: Array


def bound_best_value(
    model: "Discounted", weights: Array, guess: Array, enough: Scalar
) -> BestResponse:
    """Policy iteration for a mix from the values `guess`, until the bound is tight to `enough`."""
    signal = model.mixed_signal(weights)
    sizes = contract("sak,k->sa", jnp.abs(model.signals), jnp.abs(weights))

    def inspect(values: Array, lift: Array, last: _BoundIterate) -> _BoundIterate:
        next_values = model.discounted_expectation(jnp.stack([values, jnp.abs(values)], axis=1))
        advantage = signal + next_values[..., 0] - values[:, None]
        noise = epsilon() * (sizes + next_values[..., 1])
        # The margin grows with each polish that falls short.
        margins = (2 + jnp.minimum(last.polishes, 8).astype(float) / 2) * noise
        best, gain = model.greedy(advantage + margins)
        margin = entries_of(margins, best)
        ended = jnp.all(gain <= margin / epsilon() ** 0.5) | jnp.all(best == last.actions)
        polishes = jnp.where(ended | (last.polishes > 0), last.polishes + 1, 0)
        _, largest_advantage = model.greedy(advantage + noise)
        shortfall = model.total(jnp.max(largest_advantage, initial=0))
        return _BoundIterate(values, lift, best, gain, margin, shortfall, polishes, last.rounds + 1)

    def evaluate(iterate: _BoundIterate) -> _BoundIterate:
        # A polish solves for a correction, which leaves a residual within the values' own rounding.
        # The second column finds how much of the result is due to the margins.
        plain = jnp.stack([entries_of(signal, iterate.actions), 0 * iterate.margin], axis=1)
        earned = jnp.where(
            iterate.polishes > 0, jnp.stack([iterate.gain, iterate.margin], axis=1), plain
        )
        base = jnp.where(iterate.polishes > 0, iterate.values, 0)
        start = jnp.stack([iterate.values - base, 0 * base], axis=1)
        change, lifts = model.solve(iterate.actions, earned, start).T
        return inspect(base + change, jnp.sum(model.initial * lifts), iterate)

    def unfinished(iterate: _BoundIterate) -> Array:
        in_time = (iterate.rounds < 100 + 2 * len(guess)) & (iterate.polishes < _MOST_POLISHES)
        return (iterate.shortfall > enough) & in_time

    zero = jnp.zeros(())
    no_actions = jnp.full(len(guess), -1, jnp.int32)
    no_rounds = jnp.int32(0)
    # `inspect` reads only the actions and the counts of the iterate before the first.
    before = _BoundIterate(
        values=guess,
        lift=zero,
        actions=no_actions,
        gain=guess,
        margin=guess,
        shortfall=zero,
        polishes=no_rounds,
        rounds=no_rounds,
    )
    first = inspect(guess, zero, before)
    last = lax.while_loop(unfinished, evaluate, first)
    bound = jnp.sum(model.initial * last.values) + last.shortfall
    return BestResponse(bound, last.lift, last.actions)
