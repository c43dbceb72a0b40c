"""Constraints as users state them."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from rescrl_jax.model.steps import SignalLike

Scale = float | Literal["threshold"]


@dataclass(frozen=True, eq=False)
class Constraint:
    """A bound on the total of a signal. Make one with `at_least` or `at_most`."""

    signal: Any
    threshold: Any
    sign: int  # +1 for at least, −1 for at most
    hard: bool
    scale: Any
    per_step: bool
    final: Any = None


def at_least(
    signal: "SignalLike | Callable[..., float]",
    threshold: float,
    *,
    hard: bool = False,
    scale: Scale = 1.0,
    per_step: bool = False,
    final: ArrayLike | None = None,
) -> Constraint:
    """Require that the total of `signal` (uᵢ) be at least `threshold` (bᵢ).

    Args:
        signal: by state (S,), by state and action (S, A), or by transition, in any form that
            the transitions may take. With a horizon it may be given `by_step`.
        threshold: a total under the problem's criterion, or with `per_step` a rate.
        hard: never relax this constraint.
        scale: the unit in which the relaxation is measured, so that its cost is h(ξ/scale).
            "threshold" measures it as a fraction of the constraint's own threshold.
        per_step: the bound is the total from earning `threshold` at every step.
        final: (S,) the value added to the total in the final state of a finite horizon.
    """
    return _checked(Constraint(signal, threshold, 1, bool(hard), scale, bool(per_step), final))


def at_most(
    signal: "SignalLike | Callable[..., float]",
    threshold: float,
    *,
    hard: bool = False,
    scale: Scale = 1.0,
    per_step: bool = False,
    final: ArrayLike | None = None,
) -> Constraint:
    """Require that the total of `signal` be at most `threshold`. See `at_least`."""
    return _checked(Constraint(signal, threshold, -1, bool(hard), scale, bool(per_step), final))


def _checked(constraint: Constraint) -> Constraint:
    scale = constraint.scale
    if constraint.hard and isinstance(scale, int | float | str) and scale != 1:
        warnings.warn("scale has no effect: a hard constraint is never relaxed.", stacklevel=3)
    return constraint


@dataclass(frozen=True)
class Rule:
    """The static, non-numeric part of a constraint."""

    name: str
    sign: int
    hard: bool
    per_step: bool
    relative: bool  # its scale is its threshold


def checked_constraints(constraints: Mapping[str, Constraint] | None) -> Mapping[str, Constraint]:
    constraints = {} if constraints is None else constraints
    if not isinstance(constraints, Mapping) or not all(
        isinstance(name, str) and isinstance(given, Constraint)
        for name, given in constraints.items()
    ):
        raise ValueError(
            "constraints must map names to constraints, as in {'cost': rc.at_most(cost, 3.0)}"
        )
    return constraints
