"""Saying so when an axis, an argument or a setting can have no effect on any run."""

import dataclasses
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rescrl_jax.algorithms.registry import is_built_in
from rescrl_jax.core.protocol import hooks_of, name_of, steps_of
from rescrl_jax.core.settings import layers, numeric_fields, setting_of
from rescrl_jax.model.checks import is_traced
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.costs import NoRelaxation
from rescrl_jax.model.interface import constraints_of

_PRICES = ("alpha", "scale", "cost")
_OF_THE_RELAXATION = ("relaxation_step_size", "relaxation_step", "proximal")
_OF_THE_MULTIPLIER = ("multiplier_", "max_multiplier")
_OF_THE_STEPS = ("record_every", "stop_early", "start")
_PARTS_OF_THE_STEP_SIZE = ("policy_step_size", "relaxation_step_size", "multiplier_step_size")


class Runs(NamedTuple):
    """Every combination of these is run."""

    problems: Sequence[CMDP]
    costs: Sequence[Any]
    algorithms: Sequence[Any]
    swept: Collection[str] = ()

    def warn_of_unused(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` are those of `solve` or `sweep`, which count unless None or False."""
        given = [name for name, own in arguments.items() if own is not None and own is not False]
        given += ["cost"] * (not self._is_unpriced and "alpha" not in self.swept)
        settings = dict.fromkeys(self._settings_given())
        for name in dict.fromkeys([*self.swept, *given, *settings]):
            if name in self.swept and (why := self._why_unused(name) or self._why_no_axis(name)):
                message = f"over[{name!r}] changes nothing, so the runs along it are identical"
                warnings.warn(f"{message}: {why}.", stacklevel=3)
            elif why := self._why_unused(name, arguments.get(name)):
                warnings.warn(f"{name} has no effect: {why}.", stacklevel=3)

    def _settings_given(self) -> Iterator[str]:
        """A user's own algorithm may mean anything by its fields, so it is left out."""
        for layer in (own for each in filter(is_built_in, self.algorithms) for own in layers(each)):
            for field in dataclasses.fields(layer):
                value = getattr(layer, field.name)
                if not is_traced(value) and not np.array_equal(value, field.default):  # type: ignore[arg-type]
                    yield field.name

    @property
    def _is_unpriced(self) -> bool:
        return all(isinstance(cost, NoRelaxation) for cost in self.costs)

    @property
    def _names(self) -> str:
        return ", ".join(dict.fromkeys(map(name_of, self.algorithms)))

    def _why_unused(self, name: str, value: Any = None) -> str | None:
        kind, _, constraint = name.partition(".")
        if kind in (*_PRICES, *_OF_THE_RELAXATION):
            return self._why_unpriced(constraint)
        if kind.startswith(_OF_THE_MULTIPLIER) and not any(map(constraints_of, self.problems)):
            return "there is no constraint"
        if name in _OF_THE_STEPS and all(hooks_of(own).direct for own in self.algorithms):
            return f"{self._names} takes no steps"
        if name == "record_every" and "steps" not in self.swept:
            longest = max(map(steps_of, self.algorithms))
            return f"a run has only {longest:,} steps" if value > longest else None
        if name in ("key", "seed") and not any(hooks_of(own).uses_key for own in self.algorithms):
            return f"no algorithm here ({self._names}) uses a seed"
        if name == "horizon" and all(problem.horizon for problem in self.problems):
            return (
                "it is the length of a rollout, and a finite horizon is sampled to its end. For "
                "another finite horizon, use problem.replace(horizon=...)"
            )
        return self._why_overridden(name)

    def _why_overridden(self, name: str) -> str | None:
        def is_set(algorithm: Any, other: str) -> bool:
            return other in self.swept or setting_of(algorithm, other) is not None

        if not (users := [own for own in self.algorithms if name in numeric_fields(own)]):
            return None
        needed = [dict(hooks_of(own).needs).get(name) for own in users]
        if all(other and not is_set(own, other) for own, other in zip(users, needed, strict=True)):
            return f"{name_of(users[0])} has a {name} only if `{needed[0]}` is set"
        parts = (is_set(own, part) for own in users for part in _PARTS_OF_THE_STEP_SIZE)
        if name == "step_size" and name in self.swept and all(parts):
            return "the policy, the relaxation and the multiplier each have their own"
        return None

    def _why_no_axis(self, name: str) -> str | None:
        kind = name.partition(".")[0]
        fields = {field for own in self.algorithms for field in numeric_fields(own)}
        if kind in (*_PRICES, "seed", "discount", "threshold") or {name, kind} & fields:
            return None
        return f"no algorithm of this sweep ({self._names}) has that field"

    def _why_unpriced(self, constraint: str) -> str | None:
        """Why relaxing this constraint, or any if it is "", has no price in any run."""
        rules = (rule for problem in self.problems for rule in constraints_of(problem).rules)
        soft = {rule.name for rule in rules if not rule.hard}
        if constraint and constraint not in soft:
            return f"the constraint {constraint!r} is hard"
        if not soft:
            return "there is no constraint that may be relaxed"
        if self._is_unpriced:
            return "under NoRelaxation nothing has a price. Pass a cost, such as QuadraticCost(1.0)"
        return None
