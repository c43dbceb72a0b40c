"""Data that changes from step to step of a finite horizon."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from rescrl_jax.aliases import AnyArray
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.model import arrays, checks
from rescrl_jax.model.arrays import Rows
from rescrl_jax.model.outcomes import Listed, Outcomes


@dataclass(frozen=True, eq=False)
class ByStep:
    values: Any


# Every form in which a signal may be given.
SignalLike: TypeAlias = arrays.TableLike | ByStep | Listed


def by_step(values: Sequence[object] | AnyArray) -> ByStep:
    """Mark transitions, a reward, a signal or an action mask as having one entry for each step.

    `values` is a list or an array whose length is the horizon. A transition matrix that occurs
    several times in a list is stored once.
    """
    return ByStep(values)


@pytree
@dataclass(frozen=True)
class Timed:
    """What a finite horizon adds to a problem's constant signals, in the same signs."""

    signals: tuple[Any, ...]  # (step, state, action) for each signal that changes, or else None
    final: Any  # (state, signal) earned in the state that the last step leads to


def each_step(given: ByStep, what: str, steps: int | None) -> list[Any]:
    if steps is None:
        raise ValueError(f"{what} is given by_step, which needs a horizon")
    values = given.values
    if scipy.sparse.issparse(values) or not (isinstance(values, list | tuple) or np.ndim(values)):
        raise ValueError(f"{what} is given by_step, so it must be a list or an array of steps")
    if len(values) != steps:
        raise ValueError(f"{what} has {len(values):,} steps, but the horizon is {steps:,}")
    return list(values)


def first_occurrences(tables: Sequence[object]) -> tuple[list[int], np.ndarray]:
    """The steps at which an array first occurs, and for each step the first with the same array.

    Arrays are compared by identity, so one that is listed many times is read and stored once.
    """
    firsts: dict[int, int] = {}
    which = np.array([firsts.setdefault(id(table), step) for step, table in enumerate(tables)])
    return list(firsts.values()), which


@contextlib.contextmanager
def at_step(step: int | None) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if step is None:
            raise
        raise ValueError(f"step {step}: {error}") from None


def read_masks(
    given: arrays.TableLike | ByStep | None,
    steps: int | None,
    read_space: Callable[[Any], arrays.Space],
) -> Any:
    """An action mask as (state, action), (step, state, action) or None."""
    if not isinstance(given, ByStep):
        return read_space(given).mask
    masks = []
    for step, mask in enumerate(each_step(given, "action_mask", steps)):
        with at_step(step):
            space = read_space(mask)
        masks.append(
            np.ones((space.states, space.actions), bool) if space.mask is None else space.mask
        )
    stacked = checks.array_module(masks).stack(masks)
    if checks.is_traced(stacked) or (stacked != stacked[0]).any():
        return stacked
    return read_space(stacked[0]).mask


def during(space: arrays.Space, steps: slice | np.ndarray) -> arrays.Space:
    """The space with the actions that are available at any of these steps."""
    if np.ndim(space.mask) < 3:
        return space
    return dataclasses.replace(space, mask=space.mask[steps].any(axis=0))


class Signal(NamedTuple):
    constant: Any  # (state, action) the part of its expectation that is the same at every step
    changing: Any  # (step, state, action) the rest, or None
    outcomes: Outcomes | None

    def times(self, sign: int) -> "Signal":
        changing = self.changing if self.changing is None or sign == 1 else -self.changing
        return Signal(sign * self.constant, changing, self.outcomes and self.outcomes.times(sign))


@dataclass(frozen=True)
class SignalReader:
    space: arrays.Space  # whose mask may have a leading axis of steps
    steps: int | None
    rows: Callable[[int], Any]  # each step's (S·A, S) probabilities
    rows_change: bool
    action_first: bool = False

    def __call__(self, value: SignalLike, what: str) -> Signal:
        expected = value.expected if isinstance(value, Listed) else value
        constant, changing = self._expected(expected, what)
        if isinstance(value, ByStep):
            return Signal(constant, changing, self._outcomes_by_step(value.values, changing))
        always = during(self.space, slice(None))
        return Signal(constant, changing, arrays.read_outcomes(value, always, self.action_first))

    def _outcomes_by_step(self, values: Any, expected: AnyArray) -> Outcomes | None:
        if getattr(values, "dtype", object) != np.dtype(object) and values.ndim < 4:
            return None
        tables = list(values)
        distinct, which = first_occurrences(tables)
        layers = [
            arrays.read_outcomes(tables[step], during(self.space, which == step), self.action_first)
            for step in distinct
        ]
        if not any(layers):
            return None
        filled = [
            layer or Outcomes.of_pairs(expected[step])
            for layer, step in zip(layers, distinct, strict=True)
        ]
        return Outcomes.in_layers(filled, np.searchsorted(distinct, which))

    def _expected(self, value: SignalLike, what: str) -> tuple[Any, Any]:
        zeros = np.zeros((self.space.states, self.space.actions))
        if isinstance(value, ByStep):
            return zeros, self._by_step(value, what)
        is_by_transition = False

        def first_rows() -> Rows:
            nonlocal is_by_transition
            is_by_transition = True  # no other kind of signal needs the probabilities
            return self.rows(0)

        try:
            always = during(self.space, slice(None))
            constant = arrays.read_signal(value, what, always, first_rows, self.action_first)
        except ValueError as error:
            if getattr(value, "shape", ())[:2] != (self.steps, self.space.states):
                raise
            raise ValueError(
                f"{str(error).rstrip('.')}. If its first axis is the step, wrap it in by_step."
            ) from None
        # A per-transition signal's expectation changes if the transition probabilities do.
        if is_by_transition and self.rows_change:
            return zeros, self._by_step(ByStep([value] * (self.steps or 0)), what)
        return constant, None

    def _by_step(self, given: ByStep, what: str) -> Any:
        def read(step: int, value: SignalLike) -> Any:
            with at_step(step):
                space = during(self.space, slice(step, step + 1))
                return arrays.read_signal(
                    value, what, space, lambda: self.rows(step), self.action_first
                )

        values = given.values
        shape = (self.steps, self.space.states, self.space.actions)
        is_uniform = np.ndim(self.space.mask) < 3 and not self.rows_change
        if isinstance(values, jax.core.Tracer) and is_uniform and values.shape[:1] == (self.steps,):
            return jax.vmap(lambda value: read(0, value))(values)
        is_whole = isinstance(values, np.ndarray) and values.shape == shape
        if is_whole and values.dtype.kind in "fiub" and np.isfinite(values).all():
            mask = self.space.mask
            return values.astype(float) if mask is None else values * (1.0 * mask)
        listed = each_step(given, what, self.steps)
        tables = [read(step, value) for step, value in enumerate(listed)]
        return checks.array_module(tables).stack(tables)

    def final(self, value: ArrayLike | None, what: str) -> Any:
        """(state,)"""
        if value is None:
            return np.zeros(self.space.states)
        if self.steps is None:
            raise ValueError(f"{what} is earned after the last step, so it needs a horizon")
        final = checks.finite(checks.dense_if(value, (self.space.states,)), what)
        if final.shape != (self.space.states,):
            raise ValueError(
                f"{what} has shape {final.shape}, but must be {(self.space.states,)} by state"
            )
        return final
