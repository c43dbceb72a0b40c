"""What the constraints allow, as `solve` and `inspect` report it."""

from collections.abc import Sequence

import numpy as np

from rescrl_jax.analysis.values import PrimalValue, attainable_range, primal_value
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.interface import constraints_of


class Reach:
    def __init__(self, problem: CMDP) -> None:
        self.problem = problem
        self.lowest, self.highest = attainable_range(problem)
        at_least = constraints_of(problem).signs > 0
        self.best = np.where(at_least, self.highest, self.lowest)
        # A relaxation that every policy meets, which takes a constraint out of play.
        worst = constraints_of(problem).signs * np.where(at_least, self.lowest, self.highest)
        self._dropped = (
            worst - constraints_of(problem).bounds - (self.highest - self.lowest) - np.abs(worst)
        )

    def holding(self, held: Sequence[np.ndarray], reward: np.ndarray | None = None) -> PrimalValue:
        """The best reward, or best other signal, under each of several sets of constraints."""
        problem = self.problem if reward is None else self.problem.replace(reward=reward)
        return primal_value(problem, np.where(held, 0, self._dropped))

    def conflicting(self, multiplier: np.ndarray) -> str:
        weights = multiplier * np.maximum(
            np.abs(constraints_of(self.problem).totals), np.abs(self.best)
        )
        names = np.array(self.problem.constraint_names)
        faint = (weights > 0) & (weights < 1e-9 * weights.max())
        return ", ".join(names[(multiplier > 0) & ~faint])


def limit_text(problem: CMDP, index: int) -> str:
    rule = constraints_of(problem).rules[index]
    return f"{rule.name} {'>=' if rule.sign > 0 else '<='}"
