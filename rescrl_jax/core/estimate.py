"""Judging a policy on an environment, by fresh episodes. There is no certificate.

The burden of proof is on the policy. It is FEASIBLE if every hard constraint's pessimistic bound
meets its threshold, NOT_CONVERGED if some optimistic bound misses it, and otherwise INCONCLUSIVE.
"""

import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.core.solution import Solution, Status
from rescrl_jax.model.constrained import Constrained
from rescrl_jax.model.environment import Environment
from rescrl_jax.model.playing import Act, play
from rescrl_jax.model.scaled_cost import ScaledCost
from rescrl_jax.model.tallies import Tally

# Shared equally between the hard constraints and the looks. The rest of the 5% is kept back, as the
# bounds are approximate.
_RISK = 0.04
_LOOKS = (1, 4, 16)  # the rounds of episodes after which the bounds are tested
_FEWEST_EPISODES = 30  # with fewer, the bounds' approximation is too rough to decide anything
_JUST_MET = 0.1  # a slack, as a fraction of the threshold
_RECORD_SHARE = 8  # a record plays so many times fewer episodes than the answer


def estimate(
    environment: Environment,
    cost: ScaledCost,
    act: Act,
    *,
    key: Array,
    is_answer: bool,
    worst_in_training: Array | float = jnp.inf,
) -> Solution:
    """λ is left at 0."""
    constraints = environment.constraints
    test = _Test(constraints.bounds, np.array(cost.hard, bool), worst_in_training)
    width = environment.evaluation_episodes
    width = width if is_answer else max(2, width // _RECORD_SHARE)

    def played(number: Array | int) -> Tally:
        round_key = jax.random.fold_in(key, number)
        return play(environment, jax.vmap(act), round_key, width, refills=True).tally

    tally = test.until_decided(played) if is_answer and any(cost.hard) else played(0)
    solution = uncertified(environment, cost, tally.mean[0], constraints.signs * tally.mean[1:])
    is_finite = solution.status != Status.NONFINITE.value
    return solution.replace(
        status=jnp.where(is_finite, test.status(tally), Status.NONFINITE.value).astype(jnp.int32),
        reward_error=tally.standard_error[0],
        constraint_errors=tally.standard_error[1:],
        constraint_bounds=constraints.signs * test.pessimistic(tally) + 0.0,
        episodes=tally.episodes,
    )


def reconciled(
    environment: Environment, cost: ScaledCost, solution: Solution, multiplier: Array
) -> Array:
    """The nearest λ that is a marginal cost −∇h(ξ), for a ξ within one standard error.

    Where the evaluation is precise that is −∇h(ξ) itself, and otherwise training's estimate counts.
    A hard constraint has no such cost, so its λ stays. So does that of a constraint that is only
    just met, which may well bind at the optimum.
    """
    constraints = environment.constraints
    slack = constraints.signs * solution.constraint_values - constraints.bounds

    def marginal_cost(slack: Array) -> Array:
        relaxation = cost.best_relaxation(slack)
        return jnp.where(relaxation < slack, 0, jnp.maximum(-cost.gradient(relaxation), 0))

    assert solution.constraint_errors is not None
    ends = jnp.stack([marginal_cost(slack + side * solution.constraint_errors) for side in (1, -1)])
    nearest = jnp.clip(multiplier, ends.min(axis=0), ends.max(axis=0))
    is_just_met = (slack > 0) & (slack < _JUST_MET * abs(constraints.bounds))
    stays = np.array(cost.hard, bool) | is_just_met | ~jnp.isfinite(nearest)
    return jnp.where(stays, multiplier, nearest)


def uncertified(problem: Constrained, cost: ScaledCost, reward: Array, totals: Array) -> Solution:
    """From totals in the user's signs. ξ is what they need, so that the objective is earned."""
    constraints = problem.constraints
    slack = constraints.signs * totals - constraints.bounds
    relaxation = cost.best_relaxation(slack)
    violation = jnp.max(-slack, where=np.array(cost.hard, bool), initial=0)
    status = jnp.where(violation > 0, Status.NOT_CONVERGED.value, Status.FEASIBLE.value)
    is_finite = jnp.isfinite(reward) & jnp.isfinite(totals).all()
    return Solution(
        policy=None,
        relaxation=relaxation,
        multiplier=jnp.zeros_like(slack),
        reward_value=reward,
        objective=reward - cost.value(relaxation),
        constraint_values=totals + 0.0,
        relaxed_thresholds=constraints.signs * (constraints.bounds + relaxation) + 0.0,
        gap=jnp.full((), jnp.nan, float),
        violation=violation,
        status=jnp.where(is_finite, status, Status.NONFINITE.value).astype(jnp.int32),
        relaxation_min=relaxation,
        relaxation_max=relaxation,
        steps_taken=jnp.int32(0),
    )


class _Test:
    """Whether the hard constraints hold. Totals are signed so that more is better."""

    def __init__(self, bounds: Array, hard: np.ndarray, worst_in_training: Array | float) -> None:
        self.hard = hard
        self._least = bounds - 64 * jnp.finfo(bounds.dtype).eps * abs(bounds)
        self._worst_in_training = worst_in_training
        risk = _RISK / (len(_LOOKS) * max(1, hard.sum()))
        self._quantile = statistics.NormalDist().inv_cdf(1 - risk)

    def pessimistic(self, tally: Tally) -> Array:
        return tally.lower_bound(self._quantile, self._worst_in_training)[1:]

    def status(self, tally: Tally) -> Array:
        counts = self.hard & (tally.episodes >= _FEWEST_EPISODES)
        holds = jnp.all(counts & (self.pessimistic(tally) >= self._least), where=self.hard)
        fails = jnp.any(counts & (tally.upper_bound(self._quantile)[1:] < self._least))
        undecided = jnp.where(fails, Status.NOT_CONVERGED.value, Status.INCONCLUSIVE.value)
        return jnp.where(holds, Status.FEASIBLE.value, undecided)

    def until_decided(self, played: Callable[[Array], Tally]) -> Tally:
        """Play rounds of episodes until a look decides, or the last one has been taken."""

        def needs_more(progress: tuple[Array, Tally]) -> Array:
            rounds, tally = progress
            is_open = (self.status(tally) == Status.INCONCLUSIVE.value) & (rounds < _LOOKS[-1])
            return ~jnp.any(rounds == np.array(_LOOKS, np.int32)) | is_open

        def one_more(progress: tuple[Array, Tally]) -> tuple[Array, Tally]:
            rounds, tally = progress
            return rounds + 1, tally.merged(played(rounds))

        first = jnp.int32(0), Tally.empty(1 + len(self.hard))
        return lax.while_loop(needs_more, one_more, first)[1]
