"""The parts of the dual updates of PPO, in forms that have no units."""

import jax.numpy as jnp
from jax import Array

from rescrl_jax.algorithms.learned.statistics import Statistics, or_one
from rescrl_jax.model.policies import with_reward
from rescrl_jax.model.scaled_cost import ScaledCost

_MOST_GROWTH = 1000  # λ's step grows with λ, until the constraints outweigh the reward so much
_MARGIN_ERRORS = 2.0  # standard errors
_LEAST_MARGIN = 0.005  # of a threshold, for totals that hardly vary between episodes


def signal_sizes(statistics: Statistics, bounds: Array) -> Array:
    """(signal,) the scale of each total. A constraint's is at least that of its threshold."""
    return or_one(jnp.maximum(statistics.sizes, with_reward(abs(bounds), weight=0)))


def signal_weights(multiplier: Array, sizes: Array) -> Array:
    """(1, λ) for signals that are measured in their sizes, scaled to sum to 1."""
    weights = with_reward(multiplier) * (sizes / sizes[0])
    return weights / weights.sum()


def unit_step(multiplier: Array, sizes: Array, spreads: Array | None = None) -> Array:
    """(constraint,) the natural scale of the dual step size.

    With it, a violation of a signal's whole size doubles the scale of the Lagrangian's advantages.
    `spreads` are those of the signals' advantages. A constant in the reward changes its size, and
    not its spread, so the sizes only bound the ratios.
    """
    ratios = sizes[1:] / sizes[0]
    if spreads is not None:
        ratios = jnp.clip(spreads[1:] / or_one(spreads[0]), ratios, _MOST_GROWTH * ratios)
    return (1 + jnp.minimum(multiplier @ ratios, _MOST_GROWTH)) / ratios / sizes[1:]


def dual_step(
    cost: ScaledCost, multiplier: Array, slack: Array, step_size: Array
) -> tuple[Array, Array]:
    """`cost.multiplier_step`, for a step size that may be 0."""
    moves = step_size > 0
    moved, relaxation = cost.multiplier_step(multiplier, slack, jnp.where(moves, step_size, 1))
    relaxation = jnp.where(moves, relaxation, cost.best_relaxation(slack))
    return jnp.where(moves, moved, multiplier), relaxation


def safety_margin(spread: Array, episodes: Array | float, bounds: Array) -> Array:
    """How far inside a hard threshold to aim, so that so many episodes can show that it holds."""
    return _MARGIN_ERRORS * spread / jnp.sqrt(jnp.maximum(episodes, 1)) + _LEAST_MARGIN * abs(
        bounds
    )
