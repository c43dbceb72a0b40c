"""What the rest of the package may know of a problem. Only `model/` reads its private fields."""

import dataclasses
import itertools
from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np

from rescrl_jax.batching.widths import Footprint
from rescrl_jax.model.checks import array_module
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.constraints import Rule
from rescrl_jax.model.criteria.criterion import Criterion
from rescrl_jax.model.criteria.discounted import largest_discount


def criterion_of(problem: CMDP) -> Criterion:
    """The problem's values: evaluation, occupancies and best responses."""
    return problem._criterion


@dataclasses.dataclass(frozen=True)
class constraints_of:
    """The problem's constraints as the solvers see them. Each array is by constraint."""

    _problem: CMDP

    def __len__(self) -> int:
        return len(self.rules)

    @property
    def rules(self) -> tuple[Rule, ...]:
        return self._problem._rules

    @property
    def hard(self) -> np.ndarray:
        return np.array([rule.hard for rule in self.rules], bool)

    @property
    def per_step(self) -> np.ndarray:
        return np.array([rule.per_step for rule in self.rules], bool)

    @property
    def signs(self) -> np.ndarray:
        """+1 for at least, −1 for at most."""
        return self._problem._signs

    @property
    def totals(self) -> Any:
        """The thresholds as totals, in the user's signs."""
        return self._problem._totals

    @property
    def bounds(self) -> Any:
        """b: the least that each column should total, where more is better."""
        return self._problem._bounds

    @property
    def units(self) -> Any:
        """The unit in which each loosening is priced."""
        return self._problem._units


def footprint_of(problem: CMDP) -> Footprint:
    """What evaluating a policy costs, for those who plan batches."""
    kernel = criterion_of(problem).transitions
    return Footprint(kernel.kind, kernel.tile, kernel.workspace, kernel.iterates)


def transitions_of(problem: CMDP) -> Any:
    """The stored transitions, as a pytree."""
    return problem._transitions


def structure_of(problem: CMDP) -> Hashable:
    """Problems with equal structures can be brought into one batch."""
    return problem._signals.shape, problem._rules


def shares_model(problem: CMDP, other: CMDP) -> bool:
    """Whether one was made from the other by changing only its limits."""
    same = problem._transitions is other._transitions and problem._signals is other._signals
    return same and problem.initial is other.initial and bool(problem.discount == other.discount)


def is_stack(problem: CMDP) -> bool:
    return problem._signals.ndim != 3


def unlabelled(problem: CMDP) -> CMDP:
    """Labels are static, so compiled code is shared only by problems without them."""
    return problem._unlabelled()


def within_precision(problem: CMDP) -> CMDP:
    """The problem with a discount that JAX's current precision can tell from 1."""
    return dataclasses.replace(problem, discount=jnp.minimum(problem.discount, largest_discount()))


def with_scale(problem: CMDP, name: str, scale: Any) -> CMDP:
    """The problem with one constraint's loosening priced in another unit."""
    rules = tuple(
        dataclasses.replace(rule, relative=rule.relative and rule.name != name)
        for rule in problem._rules
    )
    scales = replace_named(problem, problem._scales, name, scale)
    return dataclasses.replace(problem, _scales=scales, _rules=rules)


def replace_named(problem: CMDP, by_constraint: Any, name: str, value: Any) -> Any:
    """One number for each constraint, or one for all, with the named constraint's replaced."""
    xp = array_module(by_constraint, value)
    return xp.where(np.array(problem.constraint_names) == name, value, by_constraint)


def with_totals(problem: CMDP, totals: Any) -> CMDP:
    """The problem with other thresholds, given as totals. Their scales are dropped."""
    rules = tuple(dataclasses.replace(r, per_step=False, relative=False) for r in problem._rules)
    return dataclasses.replace(problem, thresholds=totals, _rules=rules)


def with_only(problem: CMDP, kept: np.ndarray) -> CMDP:
    """The problem with the constraints for which `kept` is true."""
    return dataclasses.replace(
        problem,
        _signals=problem._signals[..., np.append(True, kept)],
        _scales=problem._scales[kept],
        thresholds=problem.thresholds[kept],
        _rules=tuple(itertools.compress(problem._rules, kept)),
    )


def unconstrained(problem: CMDP, reward: Any) -> CMDP:
    """The same transitions, with this (state, action) reward and no constraints."""
    none = problem.thresholds[:0]
    return dataclasses.replace(
        problem, _signals=reward[..., None], _scales=none, thresholds=none, _rules=()
    )
