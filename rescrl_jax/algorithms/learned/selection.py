"""Choosing the policy that training returns, so that a late collapse is not the answer.

Training is cut into equal stages. The *fallback* is the mean of the parameters over the best stage,
as that stage's episodes judge it. At the end, if a constraint is hard or the last stage looks worse
than the fallback, the last policy plays validation episodes. Unless it passes, so do policies on
the line from it to the fallback, and the best of them is returned.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.algorithms.learned.policy import Parameters
from rescrl_jax.algorithms.learned.ppo import PPO, State
from rescrl_jax.algorithms.learned.rollouts import SimulatedMDP, World
from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.lanes import any_run
from rescrl_jax.model.playing import play
from rescrl_jax.model.scaled_cost import ScaledCost
from rescrl_jax.model.tallies import Tally

_STAGES = 16
_FRACTIONS = np.array([0, 0.25, 0.5, 1])  # of the way from the last policy to the fallback
# In standard errors: the slack that a stage and a validated policy need in a hard constraint, and
# the lead by which the fallback shows a collapse.
_STAGE_SLACK, _VALIDATED_SLACK, _COLLAPSE = 2.0, 1.5, 2.0
_VALIDATION_SHARE = 10  # a policy's validation takes at most about a tenth of the budget
_TABULAR_EPISODES = 1024


class _Stage(NamedTuple):
    """Means over its updates."""

    parameters: Parameters
    multiplier: Array
    totals: Array  # (signal,)
    errors: Array  # (signal,) the standard errors of a whole stage's totals


class _Merit(NamedTuple):
    shortfall: Array  # in the slack of the hard constraints, in standard errors
    objective: Array
    error: Array  # the standard error of the objective

    def beats(self, other: "_Merit") -> Array:
        is_level = self.shortfall == other.shortfall
        return jnp.where(
            is_level, self.objective > other.objective, self.shortfall < other.shortfall
        )


class Stages(NamedTuple):
    current: _Stage
    fallback: _Stage
    has_fallback: Array

    @classmethod
    def first(cls, state: State) -> "Stages":
        zeros = state.learner.statistics.totals
        blank = _Stage(state.parameters, state.multiplier, zeros, zeros)
        return cls(blank, blank, has_fallback=jnp.bool_(False))


class _Validation(NamedTuple):
    tried: Array
    fraction: Array  # of the best so far
    merit: _Merit
    steps: Array  # of the environment


@dataclass(frozen=True)
class Selection:
    method: PPO
    world: World
    cost: ScaledCost
    is_on: Array | bool = True  # or else the last policy is returned, whatever it earns

    def after_update(self, state: State) -> State:
        left = self.method._updates - state.learner.updates
        state = state._replace(stages=self._next_stages(state, left))
        return lax.cond(any_run(left == 0), self._chosen, lambda same: same, state)

    def _next_stages(self, state: State, left: Array) -> Stages:
        """Stages are counted back from the end, so only the first may be short."""
        (current, fallback, has_fallback), statistics = state.stages, state.learner.statistics
        length = max(1, -(-self.method._updates // _STAGES))
        episodes = length * self.method._samples / statistics.length(self.world)
        errors = statistics.episode_spread / jnp.sqrt(episodes)
        newest = _Stage(state.parameters, state.duals.applied, statistics.totals, errors)
        seen = jnp.minimum(length - left % length, state.learner.updates)
        current = _between(current, newest, 1 / seen)

        now, before = (self._merit(s.totals, s.errors, _STAGE_SLACK) for s in (current, fallback))
        is_judged = (left % length == 0) & (left > 0) & (statistics.episodes > 1)
        is_kept = is_judged & (~has_fallback | now.beats(before))
        return Stages(current, _where(is_kept, current, fallback), has_fallback | is_kept)

    def _chosen(self, state: State) -> State:
        """λ is reported as its mean over the stage, which has less noise than its last value."""
        last, fallback, has_fallback = state.stages
        now, before = (self._merit(s.totals, s.errors, _STAGE_SLACK) for s in (last, fallback))
        lead = before.objective - now.objective
        has_collapsed = lead > _COLLAPSE * jnp.hypot(now.error, before.error)
        last = last._replace(parameters=state.parameters)

        def goes_on(found: _Validation) -> Array:
            is_needed = has_collapsed | (any(self.cost.hard) & (found.merit.shortfall > 0))
            return has_fallback & is_needed & (found.tried < len(_FRACTIONS)) & self.is_on

        def try_next(found: _Validation) -> _Validation:
            fraction = jnp.asarray(_FRACTIONS, float)[found.tried]
            parameters = _between(last.parameters, fallback.parameters, fraction)
            tally, steps = self._validated(parameters, state.learner.key)
            merit = self._merit(tally.mean, tally.standard_error, _VALIDATED_SLACK)
            best = _where(merit.beats(found.merit), (fraction, merit), found[1:3])
            return _Validation(found.tried + 1, *best, found.steps + steps)

        zero = jnp.zeros(())
        untried = _Merit(zero + jnp.inf, zero, zero)
        first = _Validation(jnp.int32(0), zero, untried, state.learner.environment_steps)
        found = lax.while_loop(goes_on, try_next, first)
        chosen = _between(last, fallback, found.fraction)
        learner = state.learner._replace(
            parameters=chosen.parameters, environment_steps=found.steps
        )
        duals = state.duals._replace(multiplier=chosen.multiplier)
        return state._replace(learner=learner, duals=duals)

    def _validated(self, parameters: Parameters, key: Array) -> tuple[Tally, Array]:
        """The totals of new episodes, and how many steps they took."""
        world = self.world
        act = jax.vmap(lambda *seen: self.method.act(parameters, *seen))
        if isinstance(world, SimulatedMDP):
            width = _TABULAR_EPISODES
            _, (totals, lengths), steps = play(world, act, key, width, refills=False, kept=width)
            totals = world.steadied(totals, lengths, rates=totals.sum(axis=0) / steps)
            return Tally.of(totals, jnp.ones(width, bool)), steps
        affordable = int(self.method.environment_steps) // (_VALIDATION_SHARE * world.horizon)
        width = min(max(affordable, 8), world.evaluation_episodes)
        played = play(world, act, key, width, refills=True)
        return played.tally, played.steps

    def _merit(self, totals: Array, errors: Array, needed: float) -> _Merit:
        cost, bounds = self.cost, self.world.constraints.bounds
        slack, slack_errors = totals[1:] - bounds, errors[1:]
        # A total that never varies passes if it meets its threshold, to within rounding.
        least_error = 1e-6 * abs(bounds) + jnp.finfo(bounds.dtype).tiny
        shortfalls = (needed * slack_errors - slack) / jnp.maximum(slack_errors, least_error)

        def price(slack: Array) -> Array:
            return cost.value(cost.best_relaxation(slack))

        return _Merit(
            shortfall=jnp.max(shortfalls, where=np.array(cost.hard, bool), initial=0),
            objective=totals[0] - price(slack),
            error=jnp.hypot(errors[0], price(slack - slack_errors) - price(slack)),
        )


def _between(start: PyTree, end: PyTree, fraction: Array) -> PyTree:
    def mixed(old: Array, new: Array) -> Array:
        """An infinite bound of the actions stays infinite."""
        moved = old + fraction.astype(old.dtype) * (new - old)
        return jnp.where((fraction == 0) | (new == old), old, jnp.where(fraction == 1, new, moved))

    return jax.tree.map(mixed, start, end)


def _where(flag: Array, chosen: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.where(flag, *leaves), chosen, other)
