"""Saying so when an axis, an argument or a setting can have no effect on any run."""

import dataclasses
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rescrl_jax.algorithms.registry import is_built_in
from rescrl_jax.core.methods import method_of
from rescrl_jax.core.protocol import Algorithm, name_of
from rescrl_jax.core.settings import layers, numeric_fields, setting_of
from rescrl_jax.model.checks import is_traced
from rescrl_jax.model.constrained import Constrained
from rescrl_jax.model.costs import NoRelaxation

_PRICES = ("alpha", "scale", "cost")
_OF_THE_RELAXATION = ("relaxation_step_size", "relaxation_step", "proximal")
_OF_THE_MULTIPLIER = ("multiplier_", "max_multiplier")
_OF_THE_STEPS = ("record_every", "stop_early", "start", "callback")
_PARTS_OF_THE_STEP_SIZE = ("policy_step_size", "relaxation_step_size", "multiplier_step_size")


class Runs(NamedTuple):
    """Every combination of these is run."""

    problems: Sequence[Constrained]
    costs: Sequence[Any]
    algorithms: Sequence[Any]
    swept: Collection[str] = ()

    def warn_of_unused(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` are those of `solve` or `sweep`, which count unless None or False."""
        given = [
            name for name, value in arguments.items() if value is not None and value is not False
        ]
        if not self._is_unpriced and "alpha" not in self.swept:
            given.append("cost")
        settings = dict.fromkeys(self._settings_given())
        for name in dict.fromkeys([*self.swept, *given, *settings]):
            if name in self.swept and (why := self._why_unused(name) or self._why_no_axis(name)):
                message = f"over[{name!r}] changes nothing, so the runs along it are identical"
                warnings.warn(f"{message}: {why}.", stacklevel=3)
            elif why := self._why_unused(name, arguments.get(name)):
                warnings.warn(f"{name} has no effect: {why}.", stacklevel=3)

    def _settings_given(self) -> Iterator[str]:
        """A user's own algorithm may mean anything by its fields, so it is left out."""
        built_in = filter(is_built_in, self.algorithms)
        for layer in (layer for algorithm in built_in for layer in layers(algorithm)):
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
        if kind.startswith(_OF_THE_MULTIPLIER) and not any(p.constraints for p in self.problems):
            return "there is no constraint"
        methods = list(map(method_of, self.algorithms))
        if name in _OF_THE_STEPS and not any(method.iterates for method in methods):
            return f"{self._names} takes no steps"
        if name == "record_every" and not {"steps", "environment_steps"} & {*self.swept}:
            longest = max(method.steps for method in methods)
            is_empty = value > longest and not any(method.records_last_step for method in methods)
            return f"a run has only {longest:,} steps" if is_empty else None
        if name in ("key", "seed") and not any(method.uses_key for method in methods):
            return f"no algorithm here ({self._names}) uses a seed"
        if name == "horizon" and self.problems[0].policy_shape is None:
            return "an environment's is its own. For several, give a list of environments"
        if name == "horizon" and all(problem.horizon for problem in self.problems):
            return (
                "it is the length of a rollout, and a finite horizon is sampled to its end. For "
                "another finite horizon, use problem.replace(horizon=...)"
            )
        return self._why_overridden(name)

    def _why_overridden(self, name: str) -> str | None:
        def is_set(algorithm: Algorithm, setting: str) -> bool:
            return setting in self.swept or setting_of(algorithm, setting) is not None

        owners = [algorithm for algorithm in self.algorithms if name in numeric_fields(algorithm)]
        if not owners:
            return None
        needed = [dict(method_of(owner).needs).get(name) for owner in owners]
        needs = zip(owners, needed, strict=True)
        if all(setting and not is_set(owner, setting) for owner, setting in needs):
            return f"{name_of(owners[0])} has a {name} only if `{needed[0]}` is set"
        overrides = (is_set(owner, size) for owner in owners for size in _PARTS_OF_THE_STEP_SIZE)
        if name == "step_size" and name in self.swept and all(overrides):
            return "the policy, the relaxation and the multiplier each have their own"
        return None

    def _why_no_axis(self, name: str) -> str | None:
        kind = name.partition(".")[0]
        fields = {field for algorithm in self.algorithms for field in numeric_fields(algorithm)}
        if kind in (*_PRICES, "seed", "discount", "threshold") or {name, kind} & fields:
            return None
        return f"no algorithm of this sweep ({self._names}) has that field"

    def _why_unpriced(self, constraint: str) -> str | None:
        """Why relaxing this constraint, or any if it is "", has no cost in any run."""
        rules = (rule for problem in self.problems for rule in problem.constraints.rules)
        soft = {rule.name for rule in rules if not rule.hard}
        if constraint and constraint not in soft:
            return f"the constraint {constraint!r} is hard"
        if not soft:
            return "there is no constraint that may be relaxed"
        if self._is_unpriced:
            return "under NoRelaxation nothing is relaxed. Pass a cost, such as QuadraticCost(1.0)"
        return None
