"""The exact method in JAX: column generation over deterministic policies.

The problem is a convex program in occupancy measures with only m coupling constraints, so its
optimum mixes at most m + 1 deterministic policies. A *column* is a policy's values. Each round:

1. evaluates one policy, and offers its column to the master problem;
2. lets the master find the best mixture of the columns so far, and its multipliers λ;
3. improves the policy by one step of policy iteration for r + λ·u.

While λ is constant this is policy iteration, so it ends with a better column or with a proof that
there is none. Hard constraints come first: phase one ignores the reward and minimises their
violation. If that cannot reach 0, λ is a certificate of infeasibility.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.algorithms.exact.master import MasterState, optimise, start_master
from rescrl_jax.aliases import AnyArray, Scalar
from rescrl_jax.markov.records import RESOLUTION
from rescrl_jax.model.checks import array_module
from rescrl_jax.model.criteria.criterion import Compiled
from rescrl_jax.model.policies import policy_of, with_reward
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost

_MOST_STALLS = 10


class ColumnSearch(NamedTuple):
    master: MasterState
    policies: Array  # (slot, state) the actions of each column
    last_used: Array  # (slot,) the round in which it was last part of the mixture
    actions: Array  # (state,) to evaluate next
    values: Array  # (state, 1 + m) of the last policy
    rounds: Array
    stalls: Array  # rounds in which rounding kept the master from its optimum
    best: Array  # the least value that the master has reached
    idle: Array  # rounds since then
    done: Array


def generate_columns(problem: Problem, cost: ScaledCost, tolerance: Scalar) -> ColumnSearch:
    criterion = problem.evaluator
    bounds = problem.constraints.bounds
    hard = np.array(cost.hard, bool)
    units = shortfall_units(criterion.signals, bounds)
    # Policy iteration and degenerate pivots both pass rounds with no gain, but not this many.
    patience = 100 + 20 * len(bounds) + 2 * problem.num_states

    def one_round(search: ColumnSearch) -> ColumnSearch:
        by_state = criterion.state_values(search.actions, search.values)
        column = criterion.start_values(by_state)
        size = criterion.start_values(jnp.abs(by_state))
        # If a policy cannot be evaluated, the mixture of those before it is the answer.
        evaluated = jnp.isfinite(jnp.sum(column))
        search = _offer(search, column, size, evaluated, bounds, any_hard=bool(hard.any()))
        master = optimise(search.master, cost, bounds, units)
        prices = with_reward(jnp.maximum(master.duals[1:], 0), ~master.is_phase_one)
        step = criterion.improve(by_state, prices, search.actions)

        # At this λ, no policy beats the mixture by more than `reduced_cost + step.shortfall`.
        reduced_cost = jnp.sum(
            master.weights[:, None] * (column[None] - master.columns) * prices[None]
        )
        missed = jnp.where(hard, -master.relaxation, 0)
        sizes = jnp.maximum(master.mixed_sizes[1:], jnp.abs(bounds))
        relaxation_cost = cost.extended_value(jnp.clip(master.relaxation, -cost.bound, cost.bound))
        shortfall = jnp.sum(missed / units)
        objective = master.mixed_sizes[0] + jnp.abs(relaxation_cost)
        allowed = tolerance * jnp.where(master.is_phase_one, shortfall, objective)
        # A quarter leaves the certificate room for its own errors.
        gap = reduced_cost + step.shortfall
        is_within_tolerance = gap <= (allowed + RESOLUTION * jnp.sum(prices[1:] * sizes)) / 4
        done = master.solved & (is_within_tolerance | ~step.changed)

        feasible = master.is_phase_one & jnp.all(
            missed <= jnp.where(done, tolerance / 8 * sizes, 0)
        )
        stalls = jnp.where(master.solved, search.stalls, search.stalls + 1)
        earned = jnp.sum(master.weights * master.columns[:, 0])
        value = jnp.where(master.is_phase_one, shortfall, relaxation_cost - earned)
        idle = jnp.where(value < search.best, 0, search.idle + 1)
        stuck = (stalls > _MOST_STALLS) | (idle > patience) | ~evaluated
        return search._replace(
            master=master._replace(is_phase_one=master.is_phase_one & ~feasible),
            actions=jnp.where(evaluated, step.actions, search.actions),
            values=by_state,
            rounds=search.rounds + 1,
            stalls=stalls,
            best=jnp.where(feasible, jnp.inf, jnp.minimum(value, search.best)),
            idle=idle,
            done=(done & ~feasible) | stuck,
        )

    limit = 1000 * (1 + len(bounds)) + 2 * problem.num_states
    start = _first_search(criterion, bounds)
    return lax.while_loop(lambda search: ~search.done & (search.rounds < limit), one_round, start)


def _first_search(criterion: Compiled, bounds: Array) -> ColumnSearch:
    # Slots beyond the m + 1 in use remember old columns, which saves generating them again.
    slots = 3 * len(bounds) + 2
    empty = jnp.zeros((slots, 1 + len(bounds)))
    zero = jnp.int32(0)
    actions = criterion.greedy(criterion.signals[..., 0])[0]
    return ColumnSearch(
        master=start_master(empty, empty, zero, bounds, is_phase_one=False),
        policies=jnp.broadcast_to(actions[None], (slots, len(actions))),
        last_used=jnp.zeros(slots, jnp.int32),
        actions=actions,
        values=jnp.zeros_like(criterion.signals[:, 0]),
        rounds=zero,
        stalls=zero,
        best=jnp.full((), jnp.inf, bounds.dtype),
        idle=zero,
        done=jnp.bool_(False),
    )


def _offer(
    search: ColumnSearch,
    column: Array,
    size: Array,
    evaluated: Array,
    bounds: Array,
    *,
    any_hard: bool,
) -> ColumnSearch:
    """Put the column in the slot that has gone unused for longest. The first fills every slot."""
    master = search.master
    first = search.rounds == 0
    in_use = master.split(master.free)[0]
    oldest = jnp.argmin(jnp.where(in_use, search.rounds + 1, search.last_used))
    replaced = (first | (jnp.arange(len(in_use)) == oldest)) & evaluated
    columns = jnp.where(replaced[:, None], column[None], master.columns)
    sizes = jnp.where(replaced[:, None], size[None], master.sizes)
    restarted = start_master(
        columns, sizes, jnp.argmax(master.weights), bounds, is_phase_one=any_hard
    )
    continued = master._replace(columns=columns, sizes=sizes)
    master_state = jax.tree.map(
        lambda fresh, kept: jnp.where(first | master.lost, fresh, kept), restarted, continued
    )
    return search._replace(
        master=master_state,
        policies=jnp.where(replaced[:, None], search.actions[None], search.policies),
        last_used=jnp.where(replaced | in_use, search.rounds, search.last_used),
    )


def shortfall_units(signals: AnyArray, bounds: AnyArray) -> Any:
    """Each threshold or, where that is 0, the geometric mean of its signal's non-zero entries."""
    xp = array_module(signals, bounds)
    sizes: Any = abs(signals[..., 1:])
    logs = xp.log(xp.where(sizes > 0, sizes, 1)).sum(axis=(0, 1))
    typical = xp.exp(logs / xp.maximum((sizes > 0).sum(axis=(0, 1), dtype=logs.dtype), 1))
    return xp.where(bounds == 0, typical, abs(bounds))


def mixed_policy(problem: Problem, search: ColumnSearch) -> Array:
    """The single policy that has the mixture's occupancy measure, and so its values."""

    def add_heaviest(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        visits, remaining = carry
        slot = jnp.argmax(remaining)
        visits += remaining[slot] * problem.evaluator.occupancy(search.policies[slot])
        return visits, jnp.where(jnp.arange(len(remaining)) == slot, 0, remaining)

    start = jnp.zeros_like(problem.reward), search.master.weights
    visits = lax.while_loop(lambda carry: jnp.any(carry[1] > 0), add_heaviest, start)[0]
    return policy_of(visits, search.actions)
