"""What every kind of problem has: a reward, and constraints on totals."""

import abc
import copy
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, Self, TypeVar

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from rescrl_jax.aliases import AnyArray
from rescrl_jax.model import checks
from rescrl_jax.model.constraints import Constraint, Rule
from rescrl_jax.model.notes import Notes

Thresholds = Mapping[str, ArrayLike] | ArrayLike  # by the constraints' names, or in their order


class Session(Protocol):
    """The part of a problem's state that is outside JAX, for the length of one run."""

    number: np.int32  # by which compiled code knows it

    def check(self) -> None:
        """Raise any exception that has occurred in it."""


class Constrained(abc.ABC):
    """A problem's data, as a pytree. Its `Kind` tells the loop and the sweep how to run it."""

    # `read_limits` gives these three. The rules are static, and the arrays are leaves.
    _rules: tuple[Rule, ...]
    thresholds: Array  # (constraint,) as the user gave them
    _scales: Array  # (constraint,)
    criterion: str  # what a total means, for the results' attributes
    notes: Notes  # which may be `Notes()`

    @property
    @abc.abstractmethod
    def horizon(self) -> int | None:
        """The most steps that count."""

    @property
    @abc.abstractmethod
    def structure(self) -> Hashable:
        """Equal for problems that can be brought into one batch."""

    @property
    def policy_shape(self) -> tuple[int, ...] | None:
        """Of a policy's probabilities, or None if a policy is a function."""
        return None

    @abc.abstractmethod
    def unlabelled(self, samples: bool = False) -> Self:
        """As compiled code takes it: with no labels, and with outcomes only if it `samples`."""

    @property
    def needs_session(self) -> bool:
        """Whether part of its state is outside JAX, so that each run needs a `session`."""
        return False

    def session(self, runs_at_once: int = 1) -> AbstractContextManager[Session | None]:
        """Holds that state. The cores are shared between so many sessions."""
        return nullcontext()

    def within(self, session: Array | np.int32) -> Self:
        """As compiled code takes it in the session of this number."""
        return self

    def by_rows(self) -> Self:
        """As algorithms see it."""
        return self

    def within_precision(self) -> Self:
        """With numbers that JAX's current precision can work with."""
        return self

    def _total(self, rate: AnyArray) -> Any:
        """The total of earning `rate` at every step."""
        return rate * (self.horizon or 1)

    def _widest_miss(self) -> Any:
        """(constraint,) no policy's total is further than this from its bound."""
        return np.full(len(self._rules), np.inf, self.thresholds.dtype)

    @property
    def constraint_names(self) -> tuple[str, ...]:
        return tuple(rule.name for rule in self._rules)

    @property
    def constraints(self) -> "Constraints":
        return Constraints(self)

    @property
    def is_stack(self) -> bool:
        return self.thresholds.ndim != 1

    def with_threshold(self, name: str, threshold: ArrayLike) -> Self:
        """Unchecked, for a sweep, which has checked its values."""
        thresholds = self.constraints.with_named(self.thresholds, name, threshold)
        return self._changed(thresholds=thresholds)

    def with_discount(self, discount: ArrayLike) -> Self:
        return self._changed(discount=discount)

    def with_scale(self, name: str, scale: ArrayLike) -> Self:
        rules = tuple(
            dataclasses.replace(rule, relative=rule.relative and rule.name != name)
            for rule in self._rules
        )
        scales = self.constraints.with_named(self._scales, name, scale)
        return self._changed(_scales=scales, _rules=rules)

    def leaves_of_model(self) -> list[Any]:
        """Its arrays, except for the thresholds and the scales."""
        return jax.tree.leaves(self._changed(thresholds=None, _scales=None))

    def with_notes(self, **changes: Any) -> Self:
        return self._changed(notes=dataclasses.replace(self.notes, **changes))

    def _changed(self, **attributes: object) -> Self:
        changed = copy.copy(self)
        for name, value in attributes.items():
            object.__setattr__(changed, name, value)  # as it may be frozen
        return changed

    def with_thresholds(self, thresholds: Thresholds) -> Self:
        given = checks.by_constraint(thresholds, self.constraint_names, "thresholds")
        checked = {i: _threshold(value, self._rules[i]) for i, value in given.items()}
        for index, value in checked.items():
            if (name := self._rules[index].name) in self.notes.chances:
                is_chance = (value >= 0) & (value <= 1)
                checks.require(
                    is_chance, value, f"the threshold of {name!r}", "a probability in [0, 1]"
                )
        return self._changed(thresholds=with_columns(self.thresholds, checked))


class Constraints:
    """A problem's constraints as the solvers see them. Each array is by constraint."""

    def __init__(self, problem: Constrained) -> None:
        self._problem = problem
        self.rules = problem._rules

    def __len__(self) -> int:
        return len(self.rules)

    @property
    def hard(self) -> np.ndarray:
        return np.array([rule.hard for rule in self.rules], bool)

    @property
    def per_step(self) -> np.ndarray:
        return np.array([rule.per_step for rule in self.rules], bool)

    @property
    def signs(self) -> np.ndarray:
        """+1 for at least, −1 for at most."""
        return np.array([rule.sign for rule in self.rules], self._problem.thresholds.dtype)

    @property
    def totals(self) -> Any:
        """The thresholds as totals, in the user's signs."""
        thresholds = self._problem.thresholds
        totals = self._problem._total(thresholds)
        return checks.array_module(totals).where(self.per_step, totals, thresholds)

    @property
    def bounds(self) -> Any:
        """b: the least that each signal should total, where more is better."""
        return self.signs * self.totals

    @property
    def steps(self) -> Any:
        """What a rate per step is multiplied by, to give its total."""
        return self._problem._total(np.ones((), self._problem.thresholds.dtype))

    @property
    def steps_in_threshold(self) -> Any:
        """`steps` for a threshold that is a rate, and 1 for any other."""
        steps = self.steps if self.per_step.any() else 1.0
        return checks.array_module(steps).where(self.per_step, steps, 1)

    @property
    def units(self) -> Any:
        """The unit in which each relaxation is measured by the cost."""
        relative = np.array([rule.relative for rule in self.rules], bool)
        totals, scales = self.totals, self._problem._scales
        return checks.array_module(totals, scales).where(relative, abs(totals), scales)

    def with_named(self, by_constraint: ArrayLike, name: str, value: ArrayLike) -> Any:
        """One number for each constraint, or one for all, with the named constraint's replaced."""
        is_named = np.array([rule.name == name for rule in self.rules], bool)
        return checks.array_module(by_constraint, value).where(is_named, value, by_constraint)


C = TypeVar("C", bound=Constrained)  # for a function that gives back the class that it was given


def read_limits(constraints: Mapping[str, Constraint]) -> tuple[tuple[Rule, ...], Array, Array]:
    """Their rules, thresholds and scales."""
    rules, thresholds, scales = [], [], []
    for label, given in constraints.items():
        relative = isinstance(given.scale, str) and given.scale == "threshold"
        rules.append(Rule(label, given.sign, given.hard, given.per_step, relative))
        thresholds.append(_threshold(given.threshold, rules[-1]))
        what = f"the scale of {label!r}"
        scales.append(checks.single(checks.positive(1 if relative else given.scale, what), what))
    return (
        tuple(rules),
        checks.as_floats(thresholds, "threshold"),
        checks.as_floats(scales, "scale"),
    )


def _threshold(value: object, rule: Rule) -> Any:
    what = f"the threshold of {rule.name!r}"
    threshold = checks.single(checks.finite(value, what), what)
    if rule.relative and not rule.hard:
        checks.require(threshold != 0, threshold, what, "non-zero to serve as the scale")
    return threshold


def with_columns(array: AnyArray, columns: Mapping[int, AnyArray]) -> Any:
    if not columns:
        return array
    merged = [columns.get(i, array[..., i]) for i in range(array.shape[-1])]
    return stack_columns(merged)


def stack_columns(columns: Sequence[AnyArray]) -> Any:
    return checks.array_module(columns).stack(columns, axis=-1)


def require_problem(problem: object, what: str = "the problem") -> None:
    if not isinstance(problem, Constrained):
        raise ValueError(
            f"{what} is a {type(problem).__name__}, but must be a CMDP or an Environment"
        )
