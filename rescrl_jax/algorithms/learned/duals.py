"""Resilient multipliers for any training loop."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rescrl_jax.algorithms.settings import optax_promotion
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.core.protocol import STATIC
from rescrl_jax.model import checks
from rescrl_jax.model.costs import checked_cost
from rescrl_jax.model.scaled_cost import ScaledCost


class DualState(NamedTuple):
    relaxation: Array  # (constraint,) ξ
    multiplier: Array  # (constraint,) λ
    optimizer_state: Any


@pytree
@dataclass(frozen=True)
class ResilientDuals:
    """Lagrange multipliers that stay bounded when the constraints cannot be met.

    Train on reward + multiplier·utility, and pass each measured slack to `step`. Then

        λ ← max(0, λ + the optimiser's update for the gradient slack − ξ)
        ξ ← prox of h at ξ − relaxation_step·λ

    whose fixed point is the resilient equilibrium, ∇h(ξ) + λ = 0. The optimiser moves λ alone:
    an adaptive one would distort the balance that ξ has to find.

    Args:
        cost: the price of relaxing. `NoRelaxation()` gives the plain Lagrangian method.
        optimizer: an optax optimiser that needs only gradients, so not `optax.lbfgs()`.
        relaxation_step: the size of ξ's proximal step. From about 1/α up, ξ keeps up with λ.

    >>> import rescrl_jax as rc
    >>> duals = rc.ResilientDuals(rc.QuadraticCost(0.5), optax.sgd(0.5), relaxation_step=5.0)
    >>> state = duals.init(1)
    >>> for _ in range(100):
    ...     state = duals.step(state, jnp.array([-2.0]))
    >>> round(float(state.relaxation[0]), 3), round(float(state.multiplier[0]), 3)
    (-2.0, 2.0)
    """

    cost: Any
    optimizer: optax.GradientTransformation = field(metadata=STATIC)
    relaxation_step: Any

    def init(self, num_constraints: int) -> DualState:
        """Start from ξ = λ = 0."""
        count = checks.whole(num_constraints, "num_constraints")
        checks.positive(self.relaxation_step, "relaxation_step")
        self._cost(count)
        zeros = jnp.zeros(count)
        return DualState(zeros, zeros, first_optimizer_state(self.optimizer, zeros))

    def step(self, state: DualState, slack: Any) -> DualState:
        """Move on, given the measured Vg: positive where a constraint is met.

        A slack that is NaN or infinite is an error. Under `jax.jit` or `jax.vmap`, which cannot
        raise one, that constraint keeps its λ, its ξ and its part of the optimiser's state.
        """
        slack = jnp.asarray(slack, state.multiplier.dtype)
        if slack.shape != state.multiplier.shape:
            raise ValueError(f"slack has shape {slack.shape}, but must be {state.multiplier.shape}")
        measured = jnp.isfinite(slack)
        checks.require(measured, slack, "slack", "finite")
        # The optimiser must never see a NaN, which clipping by norm would spread to the others.
        gradient = jnp.where(measured, slack - state.relaxation, 0)
        with optax_promotion():
            updates, optimizer_state = self.optimizer.update(
                gradient, state.optimizer_state, state.multiplier
            )
        multiplier = jnp.maximum(optax.apply_updates(state.multiplier, updates), 0)
        multiplier = jnp.where(measured, multiplier, state.multiplier)
        size = jnp.asarray(self.relaxation_step, slack.dtype)
        relaxation = self._cost(len(slack)).prox(state.relaxation - size * multiplier, size)
        moved = DualState(relaxation.astype(slack.dtype), multiplier, optimizer_state)
        return jax.tree.map(functools.partial(_where_measured, measured), moved, state)

    def _cost(self, count: int) -> Any:
        if isinstance(self.cost, ScaledCost):
            return self.cost
        return checked_cost(self.cost, [str(i) for i in range(count)])


def _where_measured(measured: Array, new: Any, old: Any) -> Array:
    """Keep the old entries of the constraints whose slack was not finite.

    What the constraints share, such as a count of steps, moves on if any slack was finite.
    """
    if jnp.shape(new)[-1:] == measured.shape and jnp.issubdtype(new.dtype, jnp.floating):
        return jnp.where(jnp.broadcast_to(measured, new.shape), new, old)
    return jnp.where(jnp.any(measured), new, old)


def first_optimizer_state(optimizer: Any, parameters: Any) -> Any:
    """`optimizer.init(parameters)`, if it is an optimiser that needs only gradients."""
    if not hasattr(optimizer, "update"):
        raise ValueError("optimizer must be an optax optimiser, such as optax.sgd(0.01)")
    state = optimizer.init(parameters)
    try:
        with optax_promotion():
            jax.eval_shape(lambda: optimizer.update(parameters, state, parameters))
    except TypeError as error:
        if "missing" not in str(error):
            raise
        raise ValueError(
            "the optimizer needs more than gradients, as optax.lbfgs and line searches need the "
            f"loss itself ({error}). Use one such as optax.sgd or optax.adam."
        ) from None
    return state
