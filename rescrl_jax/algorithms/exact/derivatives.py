"""How the optimum moves with the problem's numbers, by implicit differentiation.

Near an optimum, the same limits stay tight and the same alternatives stay tied. An *alternative* is
an action of a state that randomises, or a policy of a mixture. So with w = (1, λ):

    w·(the advantage of each alternative) = 0
    Vg = ξ where a limit is tight, and λ = 0 where it is not
    ∇h(ξ) + λ = 0, or ξ = 0 where it is held there

These are differentiated, and solved for the changes in λ, in ξ and in the use of the alternatives.
The objective needs none of that: by the envelope theorem, the saddle point can be held still.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from rescrl_jax.core.solution import Average, MixedSolution, Solution, Status
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.costs import Cost, LinearCost
from rescrl_jax.model.evaluation import evaluate_policy, occupancy_measure
from rescrl_jax.model.interface import constraints_of
from rescrl_jax.model.policies import with_reward
from rescrl_jax.model.precision import epsilon
from rescrl_jax.model.scaled_cost import ScaledCost


class _Held(NamedTuple):
    """What depends on the problem's numbers while the solution is held still."""

    totals: Array  # (signal,)
    alternatives: Array  # (choice, alternative, signal) the value of each
    bounds: Array  # (constraint,)
    cost: Array  # () h(ξ)
    slopes: Array  # (constraint,) ∇h(ξ)


def _held(solution: Solution, problem: CMDP, cost: Cost) -> _Held:
    def evaluate(policy: Array) -> tuple[Array, Array]:
        found = evaluate_policy(problem, policy)
        signed = constraints_of(problem).signs * found.constraint_values
        return jnp.append(found.reward_value, signed), found.action_values

    if isinstance(solution, MixedSolution) and solution.mixture:
        tables = jax.nn.one_hot(solution.mixture.actions, problem.num_actions, dtype=float)
        each = jax.vmap(evaluate)(tables)[0]
        totals, alternatives = solution.mixture.weights @ each, each[None]
    else:
        totals, values = evaluate(solution.policy)
        alternatives = values.reshape(-1, *values.shape[-2:])
    scaled, at = ScaledCost.of(problem, cost), solution.relaxation
    bounds = jnp.asarray(constraints_of(problem).bounds)
    return _Held(totals, alternatives, bounds, scaled.value(at), scaled.gradient(at))


def _in_use(solution: Solution, problem: CMDP) -> tuple[Array, Array]:
    """The chances by (choice, alternative), and how often each choice is met."""
    if isinstance(solution, MixedSolution) and solution.mixture:
        return jnp.asarray(solution.mixture.weights)[None], jnp.ones((1, 1))
    visits = occupancy_measure(problem, solution.policy).reshape(-1, problem.num_actions)
    return solution.policy.reshape(visits.shape), jnp.sum(visits, axis=1, keepdims=True)


def tangent_of(solution: Solution, inputs: tuple[CMDP, Cost], changes: tuple[Any, Any]) -> Solution:
    """The solution's derivative along `changes` of the problem and the cost."""
    with jax.default_matmul_precision("highest"):
        held, moved = jax.jvp(lambda *at: _held(solution, *at), inputs, changes)
        shift, multiplier, relaxation, chances = _response(solution, inputs, held, moved)
        objective = with_reward(solution.multiplier) @ moved.totals - moved.cost
        objective -= solution.multiplier @ moved.bounds
        paid = moved.cost + held.slopes @ relaxation
        reward = moved.totals[0] - solution.multiplier @ shift
    signs = constraints_of(inputs[0]).signs
    fields = {
        "objective": objective,
        "reward_value": reward,
        "constraint_values": signs * (moved.totals[1:] + shift),
        "relaxed_thresholds": signs * (moved.bounds + relaxation),
        "multiplier": multiplier,
        **dict.fromkeys(("relaxation", "relaxation_min", "relaxation_max"), relaxation),
    }
    defined = jnp.where(solution.status == Status.INFEASIBLE.value, jnp.nan, 1.0)
    fields = {name: defined * value for name, value in fields.items()}
    zero = jax.tree.map(_zero_tangent, solution)
    if isinstance(solution, MixedSolution):
        fields["mixture"] = zero.mixture._replace(weights=chances[0])
    else:
        fields["policy"] = chances.reshape(solution.policy.shape)
    if solution.average:
        shared = {f.name for f in dataclasses.fields(Average)} & fields.keys()
        own = {name: fields[name] for name in shared}
        fields["average"] = dataclasses.replace(zero.average, cost=paid, **own)
    return dataclasses.replace(zero, **fields)


def _zero_tangent(leaf: Array) -> Any:
    is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
    return jnp.zeros_like(leaf) if is_float else np.zeros(leaf.shape, jax.dtypes.float0)


def _response(
    solution: Solution, inputs: tuple[CMDP, Cost], held: _Held, moved: _Held
) -> tuple[Array, Array, Array, Array]:
    """The changes in the limits' totals that the alternatives make, in λ, ξ and the chances."""
    (chances, visits), count = _in_use(solution, inputs[0]), len(held.bounds)
    if not count:
        return moved.bounds, moved.bounds, moved.bounds, jnp.zeros_like(chances)
    # Each total is in units of its own size, and each price in those of the objective's.
    faint, units = 4 * epsilon() ** 0.5, jnp.maximum(abs(held.totals[1:]), abs(held.bounds))
    units = jnp.where(units > 0, units, 1)
    size = abs(held.totals[0]) + abs(held.cost) + solution.multiplier @ units
    prices = jnp.where(size > 0, size, 1) / units

    used = ((chances > faint / 4) & (visits > 0)).astype(float)
    share = used / jnp.maximum(used.sum(axis=1, keepdims=True), 1)

    def advantages(values: Array) -> Array:
        """(alternative, signal) over its choice's mean, weighted so that one never met has none."""
        values = values * used[..., None]
        centred = values - jnp.sum(share[..., None] * values, axis=1, keepdims=True)
        return ((used * visits)[..., None] * centred).reshape(-1, 1 + count)

    effects = advantages(held.alternatives)[:, 1:] / units[None]
    # Unlike an SVD, the pseudo-inverse has a derivative, which second derivatives need. The 1 in
    # the corner keeps effects that are all mere rounding from counting against one another.
    inverse = jnp.linalg.pinv(block_diag(effects, 1.0), rtol=faint)[:-1, :-1]
    spanned, eye = inverse @ effects, jnp.eye(count)
    untied = advantages(moved.alternatives) @ with_reward(solution.multiplier)

    scaled, relaxation = ScaledCost.of(*inputs), solution.relaxation
    loosened = abs(relaxation) > 16 * epsilon() * units
    tight = ((solution.multiplier > 16 * epsilon() * prices) | loosened).astype(float)
    pinned = np.array(scaled.hard) | (isinstance(inputs[1], LinearCost) & ~loosened)
    gives = 1 - jnp.asarray(pinned, float)
    bends = jax.hessian(scaled.value)(relaxation) * units[None] / prices[:, None]
    # With no price on loosening, a limit with room to spare leaves ξ free. It then stays at 0.
    gives *= jnp.maximum(tight, jnp.any(bends != 0, axis=1).astype(float))
    matrix = jnp.block(
        [
            [eye - spanned, spanned, 0 * eye],
            [jnp.diag(tight), jnp.diag(1 - tight), -jnp.diag(tight)],
            [0 * eye, jnp.diag(gives), gives[:, None] * bends + jnp.diag(1 - gives)],
        ]
    )
    rhs = [
        -(inverse @ untied) / (prices * units),
        tight * (moved.bounds - moved.totals[1:]) / units,
        -gives * moved.slopes / prices,
    ]
    rows = jnp.maximum(jnp.max(abs(matrix), axis=1), 1)
    solver = jnp.linalg.pinv(matrix / rows[:, None], rtol=1e3 * epsilon())
    shift, multiplier, relaxation = jnp.split(solver @ (jnp.concatenate(rhs) / rows), 3)
    chances = used * (shift @ inverse).reshape(used.shape)
    return shift * units, multiplier * prices, relaxation * units, chances
