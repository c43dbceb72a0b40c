"""Resilient multipliers for any training loop."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from rescrl_jax.algorithms.settings import optax_promotion
from rescrl_jax.aliases import AnyArray, PyTree, Scalar
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.core.protocol import STATIC
from rescrl_jax.model import checks
from rescrl_jax.model.costs import checked_cost
from rescrl_jax.model.scaled_cost import ScaledCost


class DualState(NamedTuple):
    relaxation: Array  # (constraint,) ξ
    multiplier: Array  # (constraint,) λ
    optimizer_state: PyTree  # with a proportional or an optimistic term, a `_Memory`


class _Memory(NamedTuple):
    optimizer_state: PyTree
    integral: Array  # λ without its proportional term
    gradient: Array  # the last one
    has_gradient: Array  # 1 once there is one


@pytree
@dataclass(frozen=True)
class ResilientDuals:
    """Lagrange multipliers that stay bounded when the constraints are infeasible.

    Train on reward + λ·utility, and pass each measured constraint slack Vg to `step`. It computes

        g = Vg − ξ
        λ ← (λ + the optimiser's update for the gradient g)₊
        ξ ← prox_ηh(ξ − η·λ)

    where ξ is the relaxation, h its cost and η is `relaxation_step`. The fixed point is the
    resilient equilibrium, ∇h(ξ) + λ = 0. The optimiser updates λ only: applied to ξ, an adaptive
    one would distort that balance.

    Args:
        cost: the relaxation cost h. `NoRelaxation()` gives the ordinary Lagrangian method.
        optimizer: an optax optimiser that needs only gradients, so not `optax.lbfgs()`.
        relaxation_step: η. From about 1/α up, where α is the cost weight, ξ keeps up with λ.
        proportional: a gain K that damps oscillation. The optimiser then updates an integral
            term I in place of λ, and λ = (I − K·g)₊.
        optimistic: a weight β that also damps oscillation. The optimiser receives
            g + β·(g − g_old) in place of g. Try 1 or more.
        hard: the constraints that are never relaxed, by name or index, or a flag for each.
        max_multiplier: an upper bound on λ. A dict may omit the constraints that have none.
        names: the constraints' names. The slack, `alpha` and the numeric settings above may then
            be dicts. Each such setting is one number for all constraints, or one for each.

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
    relaxation_step: Scalar
    _: KW_ONLY
    proportional: Scalar | None = None
    optimistic: Scalar | None = None
    hard: Sequence[str | int] = field(default=(), metadata=STATIC)
    max_multiplier: Scalar | None = None
    names: Sequence[str] | None = field(default=None, metadata=STATIC)

    def __post_init__(self) -> None:
        """Static fields must be hashable."""
        for name in ("hard", "names"):
            if (value := getattr(self, name)) is not None:
                listed = (value,) if isinstance(value, str | int) else tuple(value)
                object.__setattr__(self, name, listed)

    def init(self, num_constraints: int | None = None) -> DualState:
        """Start from ξ = λ = 0. `num_constraints` may be omitted if `names` is given."""
        if num_constraints is None and self.names is not None:
            num_constraints = len(self.names)
        count = checks.whole(num_constraints, "num_constraints")
        if self.names is not None and len(set(self.names)) != count:
            raise ValueError(f"names is {self.names}, but must be {count} different names")
        checks.positive(self._by_constraint("relaxation_step", count), "relaxation_step")
        for name in ("proportional", "optimistic", "max_multiplier"):
            self._by_constraint(name, count)
        self._cost(count)
        self._is_hard(count)
        zeros = jnp.zeros(count)
        state = first_optimizer_state(self.optimizer, zeros)
        if self._has_memory:
            return DualState(zeros, zeros, _Memory(state, zeros, zeros, zeros))
        return DualState(zeros, zeros, state)

    def named(self, values: AnyArray) -> dict[str, float]:
        """One of the state's arrays as a dict of floats by constraint name, for logging."""
        return dict(zip(self._names(len(values)), np.asarray(values).tolist(), strict=True))

    def step(
        self, state: DualState, slack: ArrayLike | Sequence[ArrayLike] | Mapping[str, ArrayLike]
    ) -> DualState:
        """Update λ and ξ from the measured slack Vg, which is positive where a constraint is met.

        A NaN or infinite slack raises an error. Under `jax.jit` or `jax.vmap`, where that is not
        possible, the constraint keeps its λ, its ξ and its part of the optimiser's state.
        """
        count = len(state.multiplier)
        if isinstance(slack, Mapping):
            names = self._names(count)
            given = checks.by_constraint(slack, names, "slack")
            if len(given) < count:
                raise ValueError(f"slack has no value for {min(set(names) - set(slack))!r}")
            slack = [given[i] for i in range(count)]
        slack = jnp.asarray(slack, state.multiplier.dtype)
        if slack.shape != state.multiplier.shape:
            raise ValueError(f"slack has shape {slack.shape}, but must be {state.multiplier.shape}")
        measured = jnp.isfinite(slack)
        checks.require(measured, slack, "slack", "finite")
        # The optimiser must never see a NaN, which clipping by norm would spread to the others.
        gradient = jnp.where(measured, slack - state.relaxation, 0)
        multiplier, memory = self._multiplier_step(state, gradient)
        multiplier = jnp.where(measured, multiplier, state.multiplier)
        size = jnp.asarray(self._by_constraint("relaxation_step", count), slack.dtype)
        # A hard constraint's box is a point, which a cost that couples the constraints must know.
        bound = np.where(self._is_hard(count), 0, np.inf).astype(slack.dtype)
        box = (bound,) if self.hard else ()
        relaxation = self._cost(count).prox(state.relaxation - size * multiplier, size, *box)
        moved = DualState(relaxation.astype(slack.dtype), multiplier, memory)
        return jax.tree.map(functools.partial(_where_measured, measured), moved, state)

    def _multiplier_step(self, state: DualState, gradient: Array) -> tuple[Array, Any]:
        """The next λ, and the next `optimizer_state`."""
        zeros = jnp.zeros_like(gradient)
        memory = state.optimizer_state
        if not self._has_memory:
            memory = _Memory(memory, state.multiplier, zeros, zeros)

        def setting(name: str, default: float) -> Array:
            value = self._by_constraint(name, len(zeros))
            return jnp.asarray(default if value is None else value, zeros.dtype)

        gain = setting("proportional", default=0)
        optimism = setting("optimistic", default=0)
        cap = setting("max_multiplier", default=np.inf)
        extrapolated = gradient + optimism * memory.has_gradient * (gradient - memory.gradient)
        with optax_promotion():
            updates, inner = self.optimizer.update(
                extrapolated, memory.optimizer_state, memory.integral
            )
        integral = jnp.clip(optax.apply_updates(memory.integral, updates), 0, cap)
        if not self._has_memory:
            return integral, inner
        multiplier = jnp.clip(integral - gain * gradient, 0, cap)
        return multiplier, _Memory(inner, integral, gradient, zeros + 1)

    @property
    def _has_memory(self) -> bool:
        return self.proportional is not None or self.optimistic is not None

    def _names(self, count: int) -> Sequence[str]:
        return self.names or [str(i) for i in range(count)]

    def _by_constraint(self, name: str, count: int) -> Any:
        value = getattr(self, name)
        if name == "max_multiplier" and isinstance(value, Mapping):
            value = dict.fromkeys(self._names(count), np.finfo(np.float32).max) | dict(value)
        return None if value is None else checks.for_each(value, self._names(count), name)

    def _is_hard(self, count: int) -> np.ndarray:
        names = self._names(count)
        if self.hard and all(isinstance(flag, bool | np.bool_) for flag in self.hard):
            return np.array(list(checks.by_constraint(self.hard, names, "hard").values()))
        for constraint in self.hard:
            is_index = not isinstance(constraint, bool | np.bool_) and constraint in range(count)
            if constraint not in names and not is_index:
                raise checks.unknown("constraint in hard:", constraint, names)
        return np.array([name in self.hard or i in self.hard for i, name in enumerate(names)], bool)

    def _cost(self, count: int) -> Any:
        if isinstance(self.cost, ScaledCost):
            return self.cost
        return checked_cost(self.cost, self._names(count))


def _where_measured(measured: Array, new: Array, old: Array) -> Array:
    """Keep the old entries of the constraints whose slack was not finite.

    State that the constraints share, such as a step count, is updated if any slack was finite.
    """
    if jnp.shape(new)[-1:] == measured.shape and jnp.issubdtype(new.dtype, jnp.floating):
        return jnp.where(jnp.broadcast_to(measured, new.shape), new, old)
    return jnp.where(jnp.any(measured), new, old)


def first_optimizer_state(
    optimizer: optax.GradientTransformation, parameters: PyTree
) -> optax.OptState:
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
