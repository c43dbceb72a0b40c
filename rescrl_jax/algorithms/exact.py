"""The exact method: column generation over deterministic policies.

The problem is a convex program in occupancy measures with only m coupling constraints, so its
optimum mixes at most m + 1 deterministic policies. Each round evaluates one policy, offers its
values to the master problem, and improves the policy once for the master's λ. When the master
stands still this is policy iteration, so it ends with a better column or with a proof.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rescrl_jax.algorithms.certificate import rounding_error
from rescrl_jax.algorithms.master import Master, first_master, optimise
from rescrl_jax.algorithms.protocol import tolerance_of, with_checked_numbers
from rescrl_jax.model import values
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.costs import CustomCost
from rescrl_jax.model.price import Price

_MOST_STALLS = 10


class _State(NamedTuple):
    policy: Array
    relaxation: Array
    multiplier: Array
    warm_start: Array
    evaluations: Array


class _Search(NamedTuple):
    master: Master
    policies: Array  # (slot, state) the actions of each column
    last_used: Array  # (slot,) the round in which it last had weight
    actions: Array  # (state,) to evaluate next
    values: Array  # (state, 1 + m) of the last policy
    rounds: Array
    stalls: Array  # rounds in which rounding kept the master from its optimum
    done: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Exact:
    """Solve to the optimum, with nothing to tune.

    If the hard constraints cannot be met, the status is INFEASIBLE, the policy has the least total
    shortfall (each as a share of its constraint's range), and the constraints that conflict have
    positive multipliers. `jax.grad` of the objective works, by the envelope theorem.

    Args:
        tolerance: of the certificate. The default is 1e-9 in float64 and 1e-4 in float32.
    """

    tolerance: Any = None

    name = "Exact"
    steps = 0  # `init` does all the work
    _default_tolerances = (1e-4, 1e-9)

    def _checked(self) -> Self:
        return self if self.tolerance is None else with_checked_numbers(self, "tolerance")

    def init(self, problem: CMDP, cost: Price, key: Array | None) -> _State:
        ranges = values.largest_total(problem, problem._signals[..., 1:])
        ranges = jnp.where(ranges > 0, ranges, jnp.abs(problem._bounds))
        ranges = jnp.where(ranges > 0, ranges, 1)
        search = _generate_columns(problem, cost, ranges, tolerance_of(self))
        master = search.master
        relaxation = master.relaxation
        if not isinstance(cost.cost, CustomCost):
            # Tightening gains nothing, though at α = 0 it also costs nothing.
            relaxation = jnp.minimum(relaxation, 0)
        return _State(
            values.policy_of(_mixed_occupancy(problem, search), search.actions),
            cost.project(ranges * relaxation),
            jnp.maximum(master.duals[1:], 0) / ranges,
            search.values,
            search.rounds,
        )

    def step(self, problem: CMDP, cost: Price, state: _State) -> _State:
        return state


def _generate_columns(problem: CMDP, price: Price, ranges: Array, tolerance: Any) -> _Search:
    # Slots beyond the m + 1 in use remember old columns, which saves generating them again.
    slots = 3 * len(ranges) + 2
    hard, units = np.array(price.hard, bool), values.with_reward(ranges)
    limit = 1000 * (1 + len(ranges)) + 2 * problem.num_states

    def new_master(column: Array) -> Master:
        return first_master(column, problem._bounds / ranges, slots, bool(hard.any()))

    def one_round(search: _Search) -> _Search:
        by_state = values.state_values(problem, search.actions, search.values)
        column = values.start_values(problem, by_state) / units
        first = search.rounds == 0
        oldest = jnp.argmin(jnp.where(search.master.free[:slots], limit, search.last_used))
        replaced = first | (jnp.arange(slots) == oldest)
        master = search.master
        master = master._replace(columns=jnp.where(replaced[:, None], column[None], master.columns))
        master = jax.tree.map(lambda a, b: jnp.where(first, a, b), new_master(column), master)
        master = optimise(master, price, ranges)

        mix = values.with_reward(jnp.maximum(master.duals[1:], 0), ~master.seeking)
        signal = values.mixed_signal(problem, mix / units)
        own = jnp.sum(by_state * (mix / units)[None], axis=1)
        step = values.improve(problem, signal, own, search.actions)
        lead = jnp.sum(master.weights[:, None] * (column[None] - master.columns) * mix[None])
        allowed = tolerance * values.largest_total(problem, signal)
        allowed += rounding_error(problem, mix[1:])
        close = lead + step.shortfall <= allowed / 4
        stalls = search.stalls + ~master.solved
        done = (master.solved & (close | ~step.changed)) | (stalls > _MOST_STALLS)

        shortfall = jnp.max(jnp.where(hard, -master.relaxation, 0), initial=0)
        feasible = master.seeking & (shortfall <= jnp.where(done, tolerance / 2, 0))
        return _Search(
            master._replace(seeking=master.seeking & ~feasible),
            jnp.where(replaced[:, None], search.actions[None], search.policies),
            jnp.where(replaced | master.free[:slots], search.rounds, search.last_used),
            step.actions,
            by_state,
            search.rounds + 1,
            stalls,
            (done & ~feasible) | ~jnp.isfinite(jnp.sum(column)),
        )

    start = _Search(
        new_master(units),
        jnp.zeros((slots, problem.num_states), jnp.int32),
        jnp.zeros(slots, jnp.int32),
        values.greedy(problem, problem.reward)[0],
        jnp.zeros_like(problem._signals[:, 0]),
        jnp.int32(0),
        jnp.int32(0),
        jnp.bool_(False),
    )
    return lax.while_loop(lambda s: ~s.done & (s.rounds < limit), one_round, start)


def _mixed_occupancy(problem: CMDP, search: _Search) -> Array:
    def add_heaviest(mixing: tuple[Array, Array]) -> tuple[Array, Array]:
        visits, left = mixing
        slot = jnp.argmax(left)
        visits += left[slot] * values.occupancy(problem, search.policies[slot])
        return visits, jnp.where(jnp.arange(len(left)) == slot, 0, left)

    start = jnp.zeros_like(problem.reward), search.master.weights
    return lax.while_loop(lambda mixing: jnp.any(mixing[1] > 0), add_heaviest, start)[0]
