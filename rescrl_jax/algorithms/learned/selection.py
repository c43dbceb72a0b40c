"""Choosing the policy that training returns, so that a late collapse is not the answer.

Training is cut into equal stages. The *fallback* is the mean of the parameters over the best stage,
as that stage's episodes judge it. If every constraint may relax, it is returned when the last stage
is clearly worse. With a hard constraint the last policy plays validation episodes. Unless it
passes, so do policies on the line from it to the fallback, and the best of them is returned.
"""

from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.algorithms.learned.policy import Parameters
from rescrl_jax.algorithms.learned.ppo import PPO, State
from rescrl_jax.algorithms.learned.rollouts import SimulatedMDP, World
from rescrl_jax.algorithms.learned.statistics import or_one
from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.lanes import any_run
from rescrl_jax.core.parameters import flattened, unflattened
from rescrl_jax.model.playing import play
from rescrl_jax.model.scaled_cost import ScaledCost
from rescrl_jax.model.tallies import Tally

_STAGES = 16
_FRACTIONS = np.array([0, 0.25, 0.5, 1])  # of the way from the last policy to the fallback
# In standard errors: the slack that a stage and a validated policy need in a hard constraint,
_STAGE_SLACK, _VALIDATED_SLACK = 1.5, 1.2
# and the lead over the last stage at which the fallback is validated, or is returned without that.
_DOUBT, _COLLAPSE = 0.0, 3.0
_VALIDATION_SHARE = 10  # a policy's validation takes at most about a tenth of the budget
_TABULAR_EPISODES = 1024


class _Stage(NamedTuple):
    """Means over its updates."""

    parameters: Array  # as one vector, which compiles in far less time than their many arrays
    multiplier: Array
    totals: Array  # (signal,) from the rollouts' steps
    ended: Array  # () whole episodes
    ended_totals: Array  # (signal,)
    errors: Array  # (signal,) the standard errors of a whole stage's totals


class _Score(NamedTuple):
    shortfall: Array  # in the slack of the hard constraints, in standard errors
    objective: Array
    error: Array  # the standard error of the objective

    def beats(self, other: "_Score") -> Array:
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
        blank = _Stage(_vector(state), state.multiplier, zeros, jnp.zeros(()), zeros, zeros)
        return cls(blank, blank, has_fallback=jnp.bool_(False))


class _Validation(NamedTuple):
    tried: Array
    fraction: Array  # of the best so far
    merit: _Score
    steps: Array  # of the environment


@dataclass(frozen=True)
class Selection:
    method: PPO
    world: World
    cost: ScaledCost
    is_on: Array | bool = True  # or else the last policy is returned, whatever it earns

    def after_update(self, state: State) -> State:
        left = self.method._updates - state.learner.updates
        stages = self._next_stages(state, left)
        latest = _vector(state), state.multiplier, state.learner.environment_steps
        vector, multiplier, steps = lax.cond(
            any_run(left == 0), lambda: self._chosen(state, stages), lambda: latest
        )
        parameters = unflattened(vector, state.parameters)
        learner = state.learner._replace(parameters=parameters, environment_steps=steps)
        duals = state.duals._replace(multiplier=multiplier)
        return state._replace(learner=learner, duals=duals, stages=stages)

    @property
    def _stage_length(self) -> int:
        return max(1, -(-self.method._updates // _STAGES))

    def _next_stages(self, state: State, left: Array) -> Stages:
        """Stages are counted back from the end, so only the first may be short."""
        (current, fallback, has_fallback), statistics = state.stages, state.learner.statistics
        length = self._stage_length
        episodes = length * self.method._samples / statistics.length(self.world)
        errors = statistics.episode_spread / jnp.sqrt(episodes)
        newest = _Stage(
            _vector(state),
            state.duals.applied,
            statistics.totals,
            statistics.ended,
            statistics.ended_totals,
            errors,
        )
        seen = jnp.minimum(length - left % length, state.learner.updates)
        current = _between(current, newest, 1 / seen)

        now, before = map(self._merit_of, (current, fallback))
        is_judged = (left % length == 0) & (left > 0) & (statistics.episodes > 1)
        is_kept = is_judged & (~has_fallback | now.beats(before))
        return Stages(current, _where(is_kept, current, fallback), has_fallback | is_kept)

    def _chosen(self, state: State, stages: Stages) -> tuple[Array, Array, Array]:
        """Its parameters, its λ as a mean over the stage, and the environment's steps in all."""
        last, fallback, has_fallback = stages
        now, before = map(self._merit_of, (last, fallback))
        lead = before.objective - now.objective
        lead /= or_one(jnp.hypot(now.error, before.error))
        last = last._replace(parameters=_vector(state))

        has_fallback &= self.is_on
        if any(self.cost.hard):
            fraction, steps = self._best_fraction(state, fallback, has_fallback, lead > _DOUBT)
        else:  # validation would add a third to the time that compiling takes
            fraction, steps = (has_fallback & (lead > _COLLAPSE)).astype(float), jnp.zeros(())
        chosen = _between(last, fallback, fraction)
        return chosen.parameters, chosen.multiplier, state.learner.environment_steps + steps

    def _best_fraction(
        self, state: State, fallback: _Stage, has_fallback: Array, is_in_doubt: Array
    ) -> tuple[Array, Array]:
        """And the steps that validation took."""

        def goes_on(found: _Validation) -> Array:
            is_needed = is_in_doubt | (found.merit.shortfall > 0)
            return has_fallback & is_needed & (found.tried < len(_FRACTIONS))

        def try_next(found: _Validation) -> _Validation:
            fraction = jnp.asarray(_FRACTIONS, float)[found.tried]
            vector = _between(_vector(state), fallback.parameters, fraction)
            parameters = unflattened(vector, state.parameters)
            tally, steps = self._validated(parameters, state.learner.key)
            merit = self._merit(tally.mean, tally.standard_error, _VALIDATED_SLACK)
            fraction, merit = _where(merit.beats(found.merit), (fraction, merit), found[1:3])
            return _Validation(found.tried + 1, fraction, merit, found.steps + steps)

        zero = jnp.zeros(())
        untried = _Score(zero + jnp.inf, zero, zero)
        found = lax.while_loop(goes_on, try_next, _Validation(jnp.int32(0), zero, untried, zero))
        return found.fraction, found.steps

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

    def _merit_of(self, stage: _Stage) -> _Score:
        """Whole episodes judge it best, unless so few fit in it that most began before it."""
        has_enough = stage.ended * self._stage_length >= 2 * self.method.environments
        totals = jnp.where(has_enough, stage.ended_totals / or_one(stage.ended), stage.totals)
        return self._merit(totals, stage.errors, _STAGE_SLACK)

    def _merit(self, totals: Array, errors: Array, needed: float) -> _Score:
        cost, bounds = self.cost, self.world.constraints.bounds
        slack, slack_errors = totals[1:] - bounds, errors[1:]
        # A total that never varies passes if it meets its threshold, to within rounding.
        least_error = 1e-6 * abs(bounds) + jnp.finfo(bounds.dtype).tiny
        shortfalls = (needed * slack_errors - slack) / jnp.maximum(slack_errors, least_error)

        def price(slack: Array) -> Array:
            return cost.value(cost.best_relaxation(slack))

        return _Score(
            shortfall=jnp.max(shortfalls, where=np.array(cost.hard, bool), initial=0),
            objective=totals[0] - price(slack),
            error=jnp.hypot(errors[0], price(slack - slack_errors) - price(slack)),
        )


def _vector(state: State) -> Array:
    return cast(Array, flattened(state.parameters))


def _between(start: PyTree, end: PyTree, fraction: Array) -> PyTree:
    def mixed(old: Array, new: Array) -> Array:
        """An infinite bound of the actions stays infinite."""
        moved = old + fraction.astype(old.dtype) * (new - old)
        return jnp.where((fraction == 0) | (new == old), old, jnp.where(fraction == 1, new, moved))

    return jax.tree.map(mixed, start, end)


def _where(flag: Array, chosen: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.where(flag, *leaves), chosen, other)
