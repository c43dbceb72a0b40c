"""Converting Storm's formulas to objectives. An unsupported one raises an error that names it."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from rescrl_jax.io.queries import Objective
from rescrl_jax.io.storm_parsing import (
    BOUNDED_ALWAYS,
    DEFAULT_REWARD,
    SUPPORTED,
    Parsed,
    as_typed,
    operators_of,
    query_tree,
    unsupported,
)
from rescrl_jax.io.storm_syntax import Tree, is_temporal, value_of
from rescrl_jax.model import checks

if TYPE_CHECKING:
    from stormpy.logic import Formula, OperatorFormula
    from stormpy.models import SparseModel


def read_objectives(model: "SparseModel", parsed: Parsed, owner: np.ndarray) -> list[Objective]:
    """The one to optimise, and then the bounded ones. `owner` is each choice's state."""
    whole = parsed.query.get_raw_formula()
    trees = [query_tree(parsed)]
    if whole.is_multi_objective_formula:
        if trees[0]["type"] != "tradeoff":
            raise unsupported(whole)
        trees = [entry["exp"] for entry in trees[0]["properties"]]
    found = list(map(_Reader(model, owner).objective, operators_of(whole), trees))
    goals = [objective for objective in found if objective.threshold is None]
    if len(goals) != 1:
        raise ValueError(
            f"{as_typed(whole)} must have one objective, with min=? or max=?, but has {len(goals)}"
        )
    bounded = {entry.text: entry for entry in found if entry.threshold is not None}
    return [*goals, *bounded.values()]


class _Reader:
    """Each method takes a formula both as Storm's object and as its syntax tree."""

    def __init__(self, model: "SparseModel", owner: np.ndarray) -> None:
        self._model, self._owner = model, owner

    def objective(self, operator: "OperatorFormula", tree: Tree) -> Objective:
        from stormpy import logic

        read = {
            logic.ProbabilityOperatorFormula: self._probability,
            logic.RewardOperatorFormula: self._reward,
            logic.TimeOperatorFormula: self._time,
            logic.LongRunAverageOperatorFormula: self._share_of_time,
        }[type(operator)]
        objective = read(operator, tree["left"] if operator.has_bound else tree)
        sign, threshold = self._direction(operator)
        return dataclasses.replace(
            objective, text=as_typed(operator), sign=sign, threshold=threshold
        )

    def _direction(self, operator: "OperatorFormula") -> tuple[int, float | None]:
        text = as_typed(operator)
        if operator.has_bound:
            if operator.comparison_type.name not in ("GEQ", "LEQ"):
                raise ValueError(f"{text} has a strict bound, which no optimum meets: use <= or >=")
            sign = 1 if operator.comparison_type.name == "GEQ" else -1
            return sign, operator.threshold_expr.evaluate_as_double()
        if operator.has_optimality_type:
            sign = 1 if operator.optimality_type.name == "MAXIMIZE" else -1
            return sign, None
        if len(self._owner) > self._model.nr_states:
            raise ValueError(f"{text} must say min or max, since the model has choices")
        return 1, None

    def _probability(self, operator: "OperatorFormula", tree: Tree) -> Objective:
        from stormpy import logic

        path = operator.subformula
        tree = tree["exp"]
        steps = None
        is_always = False
        if path.is_bounded_until_formula:
            if path.is_multi_dimensional or "step-bounds" not in tree:
                raise unsupported(operator)
            steps = _last_step(operator, tree["step-bounds"])
        if isinstance(path, logic.GloballyFormula):
            decided = target = ~self._states(path.subformula, tree["exp"])
            is_always = True
        elif path.is_eventually_formula:
            decided = target = self._states(path.subformula, tree["right"])
        elif not (path.is_until_formula or path.is_bounded_until_formula):
            raise unsupported(operator)
        elif tree["left"] == BOUNDED_ALWAYS:
            decided = target = ~self._states(path.right_subformula, tree["right"])
            is_always = True
        else:
            target = self._states(path.right_subformula, tree["right"])
            decided = target | ~self._states(path.left_subformula, tree["left"])
        return Objective(
            name=f"P[{as_typed(path)}]",
            criterion="episodic" if steps is None else "horizon",
            steps=steps,
            target=target,
            decided=decided,
            is_always=is_always,
        )

    def _reward(self, operator: "OperatorFormula", tree: Tree) -> Objective:
        from stormpy import logic

        path = operator.subformula
        if "accumulate" not in tree:  # a reward at one instant
            raise unsupported(operator)
        if not tree["accumulate"]:
            raise ValueError(f'{as_typed(operator)} must accumulate "steps", "exit" or both')
        structure = self._structure(operator.reward_name)
        name = structure or "reward"
        earned = self._earned(structure, tree["accumulate"])
        limits = tree.keys() - {"op", "exp", "accumulate"}
        if isinstance(path, logic.LongRunAverageRewardFormula):
            return Objective(name, "long_run", earned=earned)
        if limits == {"reach"} and path.is_eventually_formula:
            decided = self._states(path.subformula, tree["reach"])
            return Objective(name, "episodic", earned=earned, decided=decided)
        if limits == {"step-instant"}:
            steps = _last_step(operator, {"upper": tree["step-instant"]})
            return Objective(name, "horizon", earned=earned, steps=steps)
        if limits:
            raise unsupported(operator)
        return Objective(name, "episodic", earned=earned)

    def _time(self, operator: "OperatorFormula", tree: Tree) -> Objective:
        if tree.get("accumulate") != ["steps"] or "reach" not in tree:
            raise unsupported(operator)
        decided = self._states(operator.subformula.subformula, tree["reach"])
        return Objective("steps", "episodic", earned=np.ones(len(self._owner)), decided=decided)

    def _share_of_time(self, operator: "OperatorFormula", tree: Tree) -> Objective:
        inside = self._states(operator.subformula, tree["exp"])
        name = f"LRA[{as_typed(operator.subformula)}]"
        return Objective(name, "long_run", earned=inside[self._owner].astype(float))

    def _structure(self, name: str) -> str:
        """The reward structure that a name stands for."""
        structures = sorted(self._model.reward_models)
        if name in structures:
            return name
        if name != DEFAULT_REWARD:
            raise checks.unknown("reward structure", name, structures)
        if not structures:
            raise ValueError("the query asks for a reward, but the model has none")
        if len(structures) > 1 and "" not in structures:
            raise ValueError(f'name a reward structure, as in R{{"{structures[0]}"}}')
        return structures[0]  # the unnamed one sorts first

    def _earned(self, structure: str, accumulate: list[str]) -> np.ndarray:
        """By choice. A state's reward is earned on its "exit", and an action's by "steps"."""
        rewards = self._model.reward_models[structure]
        earned = np.zeros(len(self._owner))
        if "exit" in accumulate and rewards.has_state_rewards:
            earned += np.array(rewards.state_rewards)[self._owner]
        if "steps" in accumulate and rewards.has_state_action_rewards:
            earned += rewards.state_action_rewards
        return earned

    def _states(self, formula: "Formula", tree: Tree) -> np.ndarray:
        import stormpy

        if is_temporal(tree):
            raise ValueError(
                f"the nested formula {as_typed(formula)} is not supported. {SUPPORTED}"
            )
        holds = stormpy.model_checking(self._model, formula).get_truth_values_vector()
        return np.bincount(np.fromiter(holds, int), minlength=self._model.nr_states) > 0


def _last_step(operator: "OperatorFormula", interval: Tree) -> int:
    """Of an interval of steps that starts at 0."""
    what = f"the step bound of {as_typed(operator)}"
    try:
        first = value_of(interval.get("lower", 0)) + interval.get("lower-exclusive", False)
        if first != 0 or "upper" not in interval:
            raise unsupported(operator)
        last = value_of(interval["upper"]) - interval.get("upper-exclusive", False)
    except RuntimeError:
        raise ValueError(f"{what} must be a constant") from None
    return checks.whole(last, what)
