"""Playing whole episodes of an environment side by side, to evaluate a policy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.lanes import any_run
from rescrl_jax.model.tallies import Tally

Act = Callable[[Array, PyTree, Array], Array]  # (key, observation, step) -> action
# Training episodes stay under way while a policy is evaluated on others.
Purpose = Literal["training", "evaluation"]


class EpisodeBatch(Protocol):
    """Episodes side by side. Every array has a leading axis over them."""

    def reset(self, key: Array, count: int, purpose: Purpose) -> tuple[PyTree, PyTree]:
        """The first observations and states."""

    def reset_where(
        self, key: Array, flags: Array, observations: PyTree, states: PyTree
    ) -> tuple[PyTree, PyTree]: ...

    def step(
        self, keys: Array, states: PyTree, actions: Array, is_live: Array
    ) -> tuple[PyTree, PyTree, Array, Array]:
        """The observations, states, signals and ends. They are ignored where it is not live."""

    def has_lost(self, states: PyTree) -> Array | None:
        """Whether these episodes can no longer be continued. None if that cannot happen."""


@dataclass(frozen=True)
class Vectorised:
    """A `EpisodeBatch` from JAX functions for one episode."""

    reset_one: Callable[[Array], tuple[PyTree, PyTree]]
    step_one: Callable[[Array, PyTree, Array], tuple[PyTree, PyTree, Array, Array]]

    def reset(self, key: Array, count: int, purpose: Purpose) -> tuple[PyTree, PyTree]:
        return jax.vmap(self.reset_one)(jax.random.split(key, count))

    def reset_where(
        self, key: Array, flags: Array, observations: PyTree, states: PyTree
    ) -> tuple[PyTree, PyTree]:
        fresh = jax.vmap(self.reset_one)(jax.random.split(key, len(flags)))
        return replaced_where(flags, fresh, (observations, states))

    def step(
        self, keys: Array, states: PyTree, actions: Array, is_live: Array
    ) -> tuple[PyTree, PyTree, Array, Array]:
        return jax.vmap(self.step_one)(keys, states, actions)

    def has_lost(self, states: PyTree) -> None:
        return None


class Playable(Protocol):
    @property
    def horizon(self) -> int | None: ...

    @property
    def constraint_names(self) -> tuple[str, ...]: ...

    @property
    def batch(self) -> EpisodeBatch: ...


class EpisodeTotals(NamedTuple):
    """Whole episodes. Unused rows are NaN."""

    totals: Array  # (episode, signal)
    lengths: Array  # (episode,)


class Played(NamedTuple):
    tally: Tally
    outcomes: EpisodeTotals
    steps: Array  # in all the episodes


class _Players(NamedTuple):
    """Each field has a leading axis over the episodes under way."""

    observations: PyTree
    states: PyTree
    steps: Array
    totals: Array  # (episode, signal)
    rounding: Array  # of the totals, for Kahan's summation


class _Play(NamedTuple):
    step: Array
    episodes: _Players
    is_live: Array
    tally: Tally
    outcomes: EpisodeTotals
    steps: Array


def play(
    environment: Playable, act_all: Act, key: Array, width: int, *, refills: bool, kept: int = 0
) -> Played:
    """The totals of `width` episodes, played side by side. `act_all` takes the whole batch.

    With `refills`, an episode that ends before the horizon is followed by another, so that at least
    `width` × horizon steps are played. Every episode that starts is played to its end, because
    cutting one off would favour the short ones.

    The outcomes have `kept` rows: in the order of ending with `refills`, or else of the batch.
    """
    reset_key, play_key = jax.random.split(key)
    signals = 1 + len(environment.constraint_names)

    def close(play: _Play, ends: Array) -> _Play:
        tally = play.tally.merged(Tally.of(play.episodes.totals, ends))
        outcomes = _with_ended(play, ends, in_order_of_ending=refills) if kept else play.outcomes
        steps = play.steps + jnp.sum(play.episodes.steps, where=ends, dtype=float)
        play = play._replace(tally=tally, outcomes=outcomes, steps=steps)
        if not refills:
            return play._replace(is_live=play.is_live & ~ends)
        is_live = play.is_live & ~(ends & (play.step >= (environment.horizon or 0)))
        key = jax.random.fold_in(reset_key, width + play.step)
        episodes = _restarted(environment, key, ends & is_live, play.episodes)
        return play._replace(episodes=episodes, is_live=is_live)

    def advance(play: _Play) -> _Play:
        key = jax.random.fold_in(play_key, play.step)
        episodes, ends = _stepped(environment, act_all, key, play)
        play = play._replace(step=play.step + 1, episodes=episodes)
        return lax.cond(any_run(ends.any()), close, lambda same, _: same, play, ends)

    with jax.default_matmul_precision("highest"):
        observations, states = environment.batch.reset(reset_key, width, "evaluation")
        zeros = jnp.zeros((width, signals))
        first = _Play(
            step=jnp.int32(0),
            episodes=_Players(observations, states, jnp.zeros(width, jnp.int32), zeros, zeros),
            is_live=jnp.ones(width, bool),
            tally=Tally.empty(signals),
            outcomes=EpisodeTotals(jnp.full((kept, signals), jnp.nan), jnp.full(kept, jnp.nan)),
            steps=jnp.zeros(()),
        )
        last = lax.while_loop(lambda play: any_run(play.is_live.any()), advance, first)
    return Played(last.tally, last.outcomes, last.steps)


def replaced_where(flags: Array, new: PyTree, old: PyTree) -> PyTree:
    """Each leaf has a leading axis like that of the flags."""
    return jax.tree.map(lambda *leaves: jax.vmap(lax.select)(flags, *leaves), new, old)


def like(new: PyTree, old: PyTree) -> PyTree:
    """`new` in the dtypes of `old`."""
    return jax.tree.map(lambda leaf, model: leaf.astype(model.dtype), new, old)


def _with_ended(play: _Play, ends: Array, in_order_of_ending: bool) -> EpisodeTotals:
    rows = jnp.arange(len(ends), dtype=jnp.int32)
    if in_order_of_ending:
        rows = play.tally.episodes.astype(jnp.int32) + jnp.cumsum(ends, dtype=jnp.int32) - 1
    rows = jnp.where(ends, rows, len(play.outcomes.lengths))
    ended = EpisodeTotals(play.episodes.totals, play.episodes.steps.astype(float))
    return jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), play.outcomes, ended)


def _restarted(environment: Playable, key: Array, flags: Array, episodes: _Players) -> _Players:
    started = environment.batch.reset_where(key, flags, episodes.observations, episodes.states)
    counters = episodes.steps, episodes.totals, episodes.rounding
    zeros = jax.tree.map(jnp.zeros_like, counters)
    return _Players(*started, *replaced_where(flags, zeros, counters))


def _stepped(
    environment: Playable, act_all: Act, key: Array, play: _Play
) -> tuple[_Players, Array]:
    """The episodes one step later, and which of them end there."""
    episodes, horizon = play.episodes, environment.horizon
    act_keys, step_keys = jax.random.split(key, (2, len(episodes.steps)))
    # An episode that has ended is still stepped with the rest, but its clock stops.
    clocks = jnp.minimum(episodes.steps, horizon - 1) if horizon else episodes.steps
    actions = act_all(act_keys, episodes.observations, clocks)
    observations, states, signals, ends = environment.batch.step(
        step_keys, episodes.states, actions, play.is_live
    )
    if horizon:
        ends |= episodes.steps + 1 >= horizon
    added = signals - episodes.rounding
    totals = episodes.totals + added
    after = _Players(
        like(observations, episodes.observations),
        states,
        episodes.steps + 1,
        totals,
        rounding=(totals - episodes.totals) - added,
    )
    return after, ends & play.is_live
