"""Helpers that build the transitions and constraints of the operations research models."""

from collections.abc import Iterable, Mapping

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from rescrl_jax.model import checks
from rescrl_jax.model.constraints import Constraint, at_most

# Which constraints are never relaxed: all, none, or those named.
Hard = bool | str | Iterable[str]


def transitions_of(
    outcomes: Iterable[tuple[ArrayLike, ArrayLike]], states: int, actions: int
) -> scipy.sparse.csr_array:
    """Each outcome is a next state and its probability. Both broadcast to (state, action)."""
    successors, chances = (
        np.stack([np.broadcast_to(part, (states, actions)) for part in parts], axis=-1)
        for parts in zip(*outcomes, strict=True)
    )
    starts = np.arange(states * actions + 1) * chances.shape[-1]
    matrix = scipy.sparse.csr_array(
        (chances.ravel(), successors.ravel(), starts), (states * actions, states)
    )
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def limits_of(rates: Mapping[str, tuple[np.ndarray, float]], hard: Hard) -> dict[str, Constraint]:
    """An upper bound per step on each signal. Relaxations are measured relative to thresholds."""
    never_relaxed = _named(hard, list(rates))
    return {
        name: at_most(signal, rate, per_step=True, hard=True)
        if name in never_relaxed
        else at_most(signal, rate, per_step=True, scale="threshold")
        for name, (signal, rate) in rates.items()
    }


def _named(hard: Hard, names: list[str]) -> list[str]:
    if isinstance(hard, bool | np.bool_):
        return names if hard else []
    if not isinstance(hard, Iterable):
        raise ValueError(f"hard is {hard!r}, but must be True, False or names of constraints")
    chosen = [hard] if isinstance(hard, str) else list(hard)
    for name in chosen:
        if name not in names:
            raise checks.unknown("constraint in hard:", name, names)
    return chosen


def starting_in(state: int, states: int) -> np.ndarray:
    return (np.arange(states) == state).astype(float)


def amount(value: ArrayLike, what: str) -> float:
    """One number, 0 or more."""
    return float(checks.single(checks.non_negative(value, what), what))


def chance(value: ArrayLike, what: str) -> float:
    """One probability."""
    number = amount(value, what)
    checks.require(number <= 1, number, what, "at most 1")
    return number


def listed(values: ArrayLike, what: str, most: float = np.inf) -> np.ndarray:
    """One or more numbers in a row, each from 0 to `most`."""
    array = checks.non_negative(values, what)
    if array.ndim != 1 or not array.size:
        raise ValueError(f"{what} must be a list of numbers, but has shape {array.shape}")
    checks.require(array <= most, array, what, f"at most {most:g}")
    return array
