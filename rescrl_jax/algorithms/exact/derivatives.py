"""The sensitivity of the optimum to the problem's parameters, by implicit differentiation.

Near an optimum, the same constraints stay tight and the same alternatives stay tied. An
*alternative* is an action of a state that randomises, or a policy of a mixture. With w = (1, λ):

    w·(the advantage of each alternative) = 0
    Vg = ξ where a constraint is tight, and λ = 0 where it is not
    ∇h(ξ) + λ = 0, or ξ = 0 where it is fixed there

These are differentiated, and solved for the changes in λ, ξ and the alternatives' probabilities.
The objective needs none of that: by the envelope theorem, the saddle point can be held fixed.

Each test for tightness or a tie is relative to the magnitude of its own terms. Where the solution
is not optimal, or the precision cannot decide such a test, the derivative is NaN.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.aliases import AnyArray
from rescrl_jax.core.solution import Average, Solution
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.evaluation import evaluate_policy, occupancy_measure
from rescrl_jax.model.policies import with_reward
from rescrl_jax.model.precision import epsilon
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost


class _Held(NamedTuple):
    """What depends on the problem's parameters while the solution is held fixed."""

    totals: Array  # (signal,)
    alternatives: Array  # (choice, alternative, signal) the value of each
    bounds: Array  # (constraint,)
    cost: Array  # () h(ξ)
    slopes: Array  # (constraint,) ∇h(ξ)


def _held(solution: Solution, problem: Problem, cost: Cost) -> _Held:
    def evaluate(policy: Array) -> tuple[Array, Array]:
        found = evaluate_policy(problem, policy)
        signed = problem.constraints.signs * found.constraint_values
        return jnp.append(found.reward_value, signed), found.action_values

    if solution.mixture:
        tables = jax.nn.one_hot(solution.mixture.actions, problem.num_actions, dtype=float)
        by_policy = jax.vmap(evaluate)(tables)[0]
        totals = solution.mixture.weights @ by_policy
        alternatives = by_policy[None]
    else:
        totals, values = evaluate(jnp.asarray(solution.policy))
        alternatives = values.reshape(-1, *values.shape[-2:])
    scaled = ScaledCost.of(problem, cost)
    relaxation = solution.relaxation
    bounds = jnp.asarray(problem.constraints.bounds)
    return _Held(
        totals, alternatives, bounds, scaled.value(relaxation), scaled.gradient(relaxation)
    )


def _in_use(solution: Solution, problem: Problem) -> tuple[Array, Array]:
    """The probabilities by (choice, alternative), and each choice's occupancy."""
    if solution.mixture:
        return jnp.asarray(solution.mixture.weights)[None], jnp.ones((1, 1))
    visits = occupancy_measure(problem, solution.policy).reshape(-1, problem.num_actions)
    return jnp.asarray(solution.policy).reshape(visits.shape), jnp.sum(
        visits, axis=1, keepdims=True
    )


def tangent_of(
    solution: Solution, inputs: tuple[Problem, Cost], changes: tuple[Problem, Cost]
) -> Solution:
    """The solution's derivative along `changes` of the problem and the cost."""
    with jax.default_matmul_precision("highest"):
        held, tangents = jax.jvp(
            lambda problem, cost: _held(solution, problem, cost), inputs, changes
        )
        active = _active(solution, inputs[0], held)
        shift, multiplier, relaxation, probabilities = _response(solution, inputs, active, tangents)
        objective = with_reward(solution.multiplier) @ tangents.totals - tangents.cost
        objective -= solution.multiplier @ tangents.bounds
        cost_tangent = tangents.cost + held.slopes @ relaxation
        reward = tangents.totals[0] - solution.multiplier @ shift
    signs = inputs[0].constraints.signs
    fields = {
        "objective": objective,
        "reward_value": reward,
        "constraint_values": signs * (tangents.totals[1:] + shift),
        "relaxed_thresholds": signs * (tangents.bounds + relaxation),
        "multiplier": multiplier,
        **dict.fromkeys(("relaxation", "relaxation_min", "relaxation_max"), relaxation),
    }
    defined = jnp.where(solution.is_optimal & active.is_clear, 1.0, jnp.nan)
    fields, probabilities = jax.tree.map(lambda value: defined * value, (fields, probabilities))
    zero = jax.tree.map(_zero_tangent, solution)
    if zero.mixture:
        fields["mixture"] = zero.mixture._replace(weights=probabilities[0])
    else:
        fields["policy"] = probabilities.reshape(inputs[0].policy_shape)
    if solution.average:
        shared = {field.name for field in dataclasses.fields(Average)} & fields.keys()
        averaged = {name: fields[name] for name in shared}
        fields["average"] = dataclasses.replace(zero.average, cost=cost_tangent, **averaged)
    return zero.replace(**fields)


def _zero_tangent(leaf: Array) -> AnyArray:
    is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
    return jnp.zeros_like(leaf) if is_float else np.zeros(leaf.shape, jax.dtypes.float0)


class _Active(NamedTuple):
    """Which of the optimality conditions hold with equality."""

    used: Array  # (choice, alternative) tied with the likeliest one, and of positive probability
    rare: Array  # (choice, alternative) of negligible probability
    likeliest: Array  # (choice, alternative)
    visits: Array  # (choice, 1)
    effects: Array  # (choice, alternative, constraint) of each that is used, over the likeliest
    tight: Array  # (constraint,)
    loosened: Array  # (constraint,)
    sizes: Array  # (signal,) of the objective and each total
    is_clear: Array  # () whether the precision can tell all this


def _advantage_over(likeliest: Array, values: Array) -> Array:
    return values - jnp.sum(jnp.where(likeliest[..., None], values, 0), axis=1, keepdims=True)


def _active(solution: Solution, problem: Problem, held: _Held) -> _Active:
    probabilities, visits = _in_use(solution, problem)
    eps = epsilon()
    multiplier = solution.multiplier
    weights = with_reward(solution.multiplier)
    sizes = jnp.maximum(abs(held.totals[1:]), abs(held.bounds))
    size = abs(held.totals[0]) + abs(held.cost) + multiplier @ sizes

    taken = (probabilities > 0) & (visits > 0)
    likeliest = jax.nn.one_hot(probabilities.argmax(axis=1), probabilities.shape[1], dtype=bool)
    advantages = jnp.where(taken[..., None], _advantage_over(likeliest, held.alternatives), 0)
    noise = 32 * eps * (abs(held.alternatives) + abs(held.alternatives - advantages))
    advantages = jnp.where(abs(advantages) > noise, advantages, 0)
    loss = abs(advantages @ weights)
    terms = abs(advantages) @ weights
    used = taken & ~likeliest & (loss <= eps**0.4 * terms + noise @ weights)
    effects = jnp.where(used[..., None], advantages[..., 1:], 0)

    loosened = abs(solution.relaxation) > 16 * eps * sizes
    has_room = held.totals[1:] - held.bounds - solution.relaxation > eps**0.4 * sizes
    tight = loosened | ((multiplier > 0) & ~has_room)
    # A positive λ on a slack constraint is harmless only if it changes no action's value.
    stray = abs(held.alternatives[..., 1:]) @ jnp.where(has_room, multiplier, 0)
    is_priced = (stray > eps**0.4 * (abs(held.alternatives) @ weights + size)) & (visits > 0)
    rare = probabilities <= eps**0.5
    is_lossy = taken & ~likeliest & ~used & ~rare
    is_unresolved = used & (terms > 0) & (noise @ weights > terms / 8)
    is_clear = ~jnp.any(is_priced | is_lossy | is_unresolved)
    sizes = jnp.append(size, sizes)
    return _Active(used, rare, likeliest, visits, effects, tight, loosened, sizes, is_clear)


def _or_one(size: Array) -> Array:
    return jax.lax.stop_gradient(jnp.where(size > 0, size, 1))


def _response(
    solution: Solution, inputs: tuple[Problem, Cost], active: _Active, tangents: _Held
) -> tuple[Array, Array, Array, Array]:
    """The changes in the constraint values due to the alternatives, and in λ, ξ and the policy."""
    count = len(tangents.bounds)
    used = active.used
    if not count:
        return tangents.bounds, tangents.bounds, tangents.bounds, jnp.zeros(used.shape)
    # Totals are scaled by the largest effect of an alternative, and λ by the objective's size.
    effects = active.effects.reshape(-1, count)
    most = abs(effects).max(axis=0)
    units = _or_one(jnp.where(most > 0, most, active.sizes[1:]))
    prices = _or_one(jnp.maximum(active.sizes[0], solution.multiplier @ units)) / units
    row_norms = _or_one(abs(effects / units[None]).max(axis=1))
    # Where a change cannot keep every tie, those of rare alternatives are the ones to break.
    row_norms /= jnp.where(active.rare.ravel(), epsilon() ** 0.25, 1)
    effects = effects / units[None] / row_norms[:, None]
    # Unlike an SVD, the pseudo-inverse has a derivative, which second derivatives need.
    inverse = jnp.linalg.pinv(effects, rtol=4 * epsilon() ** 0.5)
    spanned = inverse @ effects
    eye = jnp.eye(count)
    advantage_tangents = _advantage_over(active.likeliest, tangents.alternatives)
    untied = advantage_tangents @ with_reward(solution.multiplier)
    untied = jnp.where(used, untied, 0).ravel() / row_norms

    scaled = ScaledCost.of(*inputs)
    tight = active.tight.astype(float)
    pinned = np.array(scaled.hard) | (scaled.has_kink & ~active.loosened)
    free = 1 - jnp.asarray(pinned, float)
    hessian = jax.hessian(scaled.value)(solution.relaxation) * units[None] / prices[:, None]
    # If relaxation costs nothing, a slack constraint leaves ξ undetermined. It then stays at 0.
    free *= jnp.maximum(tight, jnp.any(hessian != 0, axis=1).astype(float))
    matrix = jnp.block(
        [
            [eye - spanned, spanned, 0 * eye],
            [jnp.diag(tight), jnp.diag(1 - tight), -jnp.diag(tight)],
            [0 * eye, jnp.diag(free), free[:, None] * hessian + jnp.diag(1 - free)],
        ]
    )
    rhs = [
        -(inverse @ untied) / (prices * units),
        tight * (tangents.bounds - tangents.totals[1:]) / units,
        -free * tangents.slopes / prices,
    ]
    rows = jnp.maximum(jnp.max(abs(matrix), axis=1), 1)
    solver = jnp.linalg.pinv(matrix / rows[:, None], rtol=1e3 * epsilon())
    shift, multiplier, relaxation = jnp.split(solver @ (jnp.concatenate(rhs) / rows), 3)
    uses = jnp.where(used, (shift @ inverse / row_norms).reshape(used.shape), 0)
    uses -= jnp.where(active.likeliest, uses.sum(axis=1, keepdims=True), 0)
    probabilities = uses / jnp.where(active.visits > 0, active.visits, 1)
    return shift * units, multiplier * prices, relaxation * units, probabilities
