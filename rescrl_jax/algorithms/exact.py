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

from rescrl_jax.algorithms.master import Master, optimise, start_master
from rescrl_jax.algorithms.protocol import tolerance_of, with_checked_numbers
from rescrl_jax.algorithms.verdict import RESOLUTION
from rescrl_jax.kernels.pytrees import pytree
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


@pytree
@dataclass(frozen=True)
class Exact:
    """Solve to the optimum, with nothing to tune.

    If the hard constraints cannot be met, the status is INFEASIBLE, the policy has the least total
    shortfall (each as a share of its threshold), and the constraints that conflict have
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
        search = _generate_columns(problem, cost, tolerance_of(self))
        master = search.master
        relaxation = master.relaxation
        if not isinstance(cost.cost, CustomCost):
            # Tightening gains nothing, though at α = 0 it also costs nothing.
            relaxation = jnp.minimum(relaxation, 0)
        return _State(
            values.policy_of(_mixed_occupancy(problem, search), search.actions),
            cost.project(relaxation),
            jnp.maximum(master.duals[1:], 0),
            search.values,
            search.rounds,
        )

    def step(self, problem: CMDP, cost: Price, state: _State) -> _State:
        return state


def _generate_columns(problem: CMDP, price: Price, tolerance: Any) -> _Search:
    bounds, hard = problem._bounds, np.array(price.hard, bool)
    # Slots beyond the m + 1 in use remember old columns, which saves generating them again.
    slots = 3 * len(bounds) + 2
    limit = 1000 * (1 + len(bounds)) + 2 * problem.num_states
    units = _shortfall_units(problem)

    def offer(search: _Search, by_state: Array, evaluated: Array) -> _Search:
        """Put the policy's column in the slot that has gone unused for longest."""
        master, first = search.master, search.rounds == 0
        in_use = master.split(master.free)[0]
        oldest = jnp.argmin(jnp.where(in_use, limit, search.last_used))
        replaced = (first | (jnp.arange(slots) == oldest)) & evaluated
        columns, sizes = (
            jnp.where(replaced[:, None], values.start_values(problem, new)[None], old)
            for new, old in ((by_state, master.columns), (jnp.abs(by_state), master.sizes))
        )
        afresh = start_master(columns, sizes, jnp.argmax(master.weights), bounds, bool(hard.any()))
        return search._replace(
            master=_where(
                first | master.lost, afresh, master._replace(columns=columns, sizes=sizes)
            ),
            policies=jnp.where(replaced[:, None], search.actions[None], search.policies),
            last_used=jnp.where(replaced | in_use, search.rounds, search.last_used),
        )

    def one_round(before: _Search) -> _Search:
        by_state = values.state_values(problem, before.actions, before.values)
        # If a policy cannot be evaluated, the mixture of those before it is the answer.
        evaluated = jnp.isfinite(jnp.sum(values.start_values(problem, by_state)))
        search = offer(before, by_state, evaluated)
        master = optimise(search.master, price, bounds, units)
        mix = values.with_reward(jnp.maximum(master.duals[1:], 0), ~master.seeking)
        step = values.improve(problem, by_state, mix, search.actions)

        # No policy beats the mixture, at these prices, by more than `lead + step.shortfall`.
        column, missed = (
            values.start_values(problem, by_state),
            jnp.where(hard, -master.relaxation, 0),
        )
        lead = jnp.sum(master.weights[:, None] * (column[None] - master.columns) * mix[None])
        sizes = jnp.maximum(master.mixed_sizes[1:], jnp.abs(bounds))
        size = master.mixed_sizes[0] + jnp.abs(price.value(price.project(master.relaxation)))
        allowed = tolerance * jnp.where(master.seeking, jnp.sum(missed / units), size)
        close = lead + step.shortfall <= (allowed + RESOLUTION * jnp.sum(mix[1:] * sizes)) / 4
        stalls = search.stalls + ~master.solved
        done = master.solved & (close | ~step.changed)

        feasible = master.seeking & jnp.all(missed <= jnp.where(done, tolerance / 8 * sizes, 0))
        return search._replace(
            master=master._replace(seeking=master.seeking & ~feasible),
            actions=jnp.where(evaluated, step.actions, search.actions),
            values=by_state,
            rounds=search.rounds + 1,
            stalls=stalls,
            done=(done & ~feasible) | (stalls > _MOST_STALLS) | ~evaluated,
        )

    empty = jnp.zeros((slots, 1 + len(bounds)))
    actions = values.greedy(problem, problem.reward)[0]
    start = _Search(
        start_master(empty, empty, jnp.int32(0), bounds, False),
        jnp.broadcast_to(actions[None], (slots, problem.num_states)),
        jnp.zeros(slots, jnp.int32),
        actions,
        jnp.zeros_like(problem._signals[:, 0]),
        jnp.int32(0),
        jnp.int32(0),
        jnp.bool_(False),
    )
    return lax.while_loop(lambda s: ~s.done & (s.rounds < limit), one_round, start)


def _where(condition: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def _shortfall_units(problem: CMDP) -> Array:
    """Each threshold or, where that is 0, the geometric mean of its signal's non-zero entries."""
    sizes = jnp.abs(problem._signals[..., 1:])
    logs = jnp.sum(jnp.log(jnp.where(sizes > 0, sizes, 1)), axis=(0, 1))
    typical = jnp.exp(logs / jnp.maximum(jnp.sum(sizes > 0, axis=(0, 1), dtype=logs.dtype), 1))
    return jnp.where(problem._bounds == 0, typical, jnp.abs(problem._bounds))


def _mixed_occupancy(problem: CMDP, search: _Search) -> Array:
    def add_heaviest(mixing: tuple[Array, Array]) -> tuple[Array, Array]:
        visits, left = mixing
        slot = jnp.argmax(left)
        visits += left[slot] * values.occupancy(problem, search.policies[slot])
        return visits, jnp.where(jnp.arange(len(left)) == slot, 0, left)

    start = jnp.zeros_like(problem.reward), search.master.weights
    return lax.while_loop(lambda mixing: jnp.any(mixing[1] > 0), add_heaviest, start)[0]
