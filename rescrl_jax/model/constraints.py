"""Constraints as users state them."""

from dataclasses import dataclass
from typing import Any, Literal

Scale = float | Literal["threshold"]


@dataclass(frozen=True, eq=False)
class Constraint:
    """A bound on the discounted total of a signal. Make one with `at_least` or `at_most`."""

    signal: Any
    threshold: Any
    sign: int  # +1 for at least, −1 for at most
    hard: bool
    scale: Any
    per_step: bool


def at_least(
    signal: Any, threshold: float, *, hard: bool = False, scale: Scale = 1.0, per_step: bool = False
) -> Constraint:
    """Ask that the discounted total of `signal` (uᵢ) be at least `threshold` (bᵢ).

    Args:
        signal: by state (S,), by state and action (S, A), or by transition, in any form that
            the transitions may take.
        threshold: a discounted total, or with `per_step` a rate, which is divided by 1−γ.
        hard: never relax this constraint.
        scale: the unit of the total in which loosening is priced, as h(ξ/scale).
            "threshold" prices it as a share of the constraint's own threshold.
        per_step: read `threshold` as a rate.
    """
    return Constraint(signal, threshold, 1, bool(hard), scale, bool(per_step))


def at_most(
    signal: Any, threshold: float, *, hard: bool = False, scale: Scale = 1.0, per_step: bool = False
) -> Constraint:
    """Ask that the discounted total of `signal` be at most `threshold`. See `at_least`."""
    return Constraint(signal, threshold, -1, bool(hard), scale, bool(per_step))


@dataclass(frozen=True)
class Rule:
    """The part of a constraint that is structure, not numbers."""

    name: str
    sign: int
    hard: bool
    per_step: bool
    relative: bool  # its scale is its threshold
