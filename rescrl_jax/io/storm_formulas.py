"""From Storm's formulas to what each asks of the model. Anything else is refused by name."""

import re
from typing import Any

import numpy as np

from rescrl_jax.io.queries import Objective
from rescrl_jax.model import checks

_SUPPORTED = (
    "A query is P over F, U or G, with or without a step bound; R over F, C, C<=k, LRA or S; LRA "
    "or S of some states; or multi(...) of them."
)
_ALWAYS = re.compile(r"\[\s*G\s*(?=<)")


def parse_query(storm: Any, text: str, program: Any) -> tuple[Any, bool]:
    """And whether it has a bounded G. Storm parses none, so "false U" stands in for it."""
    try:
        return storm.parse_property(_ALWAYS.sub("[false U", text), program), bool(
            _ALWAYS.search(text)
        )
    except RuntimeError as error:
        raise ValueError(
            f"the query {text!r} cannot be parsed. Check its variables and labels. {_SUPPORTED}"
        ) from error


def read_objectives(
    storm: Any, model: Any, query: Any, has_always: bool, owner: np.ndarray
) -> list[Objective]:
    """The one to optimise, and then the bounded ones."""
    if '"init"' not in str(query).partition("described by")[0]:
        raise ValueError("a filter over other states than the initial one is not supported")
    whole = query.get_raw_formula()
    formulas = whole.subformulas if whole.is_multi_objective_formula else [whole]
    reader = _Reader(storm, model, has_always, owner)
    found = sorted(map(reader.objective, formulas), key=lambda own: own.threshold is not None)
    if (count := sum(own.threshold is None for own in found)) != 1:
        raise ValueError(f"{whole} must have one objective, with min=? or max=?, but has {count}")
    return found


class _Reader:
    def __init__(self, storm: Any, model: Any, has_always: bool, owner: np.ndarray) -> None:
        self._storm, self._model, self._has_always, self._owner = storm, model, has_always, owner

    def objective(self, formula: Any) -> Objective:
        kind, path = _kind(formula), getattr(formula, "subformula", None)
        asked: dict[str, Any] | None = None
        if kind == "ProbabilityOperator":
            asked = self._probability(path)
        elif kind == "RewardOperator":
            asked = self._reward(formula, path)
        elif kind == "LongRunAverageOperator":
            earned = 1.0 * self._states(path)[self._owner]
            asked = {"name": f"LRA[{path}]", "criterion": "long_run", "earned": earned}
        if asked is None:
            raise ValueError(f"{formula} is not supported. {_SUPPORTED}")
        return Objective(str(formula), *self._direction(formula), **asked)

    def _direction(self, formula: Any) -> tuple[int, float | None]:
        if formula.has_bound:
            if formula.comparison_type.name not in ("GEQ", "LEQ"):
                raise ValueError(
                    f"{formula} has a strict bound, which no optimum meets: use <= or >="
                )
            sign = 1 if formula.comparison_type.name == "GEQ" else -1
            return sign, formula.threshold_expr.evaluate_as_double()
        if formula.has_optimality_type:
            return 1 if formula.optimality_type.name == "MAXIMIZE" else -1, None
        if len(self._owner) > self._model.nr_states:
            raise ValueError(f"{formula} must say min or max, since the model has choices")
        return 1, None

    def _probability(self, path: Any) -> dict[str, Any] | None:
        kind, steps, name = _kind(path), None, str(path).replace("true U", "F")
        if kind == "BoundedUntil" and (steps := self._steps(path)) is None:
            return None
        if kind in ("Eventually", "Globally"):
            target, is_always = self._states(path.subformula), kind == "Globally"
            allowed = np.ones_like(target)
        elif kind in ("Until", "BoundedUntil"):
            allowed, target = map(self._states, (path.left_subformula, path.right_subformula))
            is_always = self._has_always and str(path.left_subformula) == "false"
        else:
            return None
        if is_always:
            target, allowed, name = ~target, np.ones_like(target), name.replace("false U", "G")
        asked = {"name": f"P[{name}]", "criterion": "episodic" if steps is None else "horizon"}
        return asked | {
            "steps": steps,
            "target": target,
            "decided": target | ~allowed,
            "is_always": is_always,
        }

    def _reward(self, formula: Any, path: Any) -> dict[str, Any] | None:
        models = self._model.reward_models
        name = formula.reward_name if formula.has_reward_model_name() else None
        name = next(iter(models)) if name is None and len(models) == 1 else name or ""
        if name not in models:
            raise checks.unknown("reward structure", name, models)
        rewards, earned = models[name], np.zeros(len(self._owner))
        earned += np.array(rewards.state_rewards)[self._owner] if rewards.has_state_rewards else 0
        earned += rewards.state_action_rewards if rewards.has_state_action_rewards else 0
        asked = {"name": name or "reward", "earned": earned, "criterion": "episodic"}
        if _kind(path) == "Eventually":
            return asked | {"decided": self._states(path.subformula)}
        if _kind(path) == "LongRunAverageReward":
            return asked | {"criterion": "long_run"}
        if str(path).startswith("C<"):  # whose bound Storm does not show
            same = self._storm.parse_property(f"P=? [F{str(path)[1:]} true]").get_raw_formula()
            return asked | {"criterion": "horizon", "steps": self._steps(same.subformula)}
        return asked if str(path) == "C" else None

    def _steps(self, until: Any) -> int | None:
        """None unless its only bound is an upper one on the steps."""
        bound = str(until).removeprefix(f"{until.left_subformula} U")
        if until.is_multi_dimensional or not bound.removeprefix("steps").startswith("<"):
            return None
        steps = until.upper_bound_expression.evaluate_as_int() - ("<=" not in bound[:7])
        return checks.whole(steps, f"the step bound of {until}")

    def _states(self, formula: Any) -> np.ndarray:
        if "[" in re.sub(r'"[^"]*"', "", str(formula)):
            raise ValueError(f"the nested formula {formula} is not supported. {_SUPPORTED}")
        holds = self._storm.model_checking(self._model, formula).get_truth_values_vector()
        return np.bincount(np.fromiter(holds, int), minlength=self._model.nr_states) > 0


def _kind(formula: Any) -> str:
    return type(formula).__name__.removesuffix("Formula")
