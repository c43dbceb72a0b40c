"""`Deterministic`, as the loop sees it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from rescrl_jax.algorithms.deterministic.branching import Tree
from rescrl_jax.algorithms.deterministic.candidates import Candidates
from rescrl_jax.algorithms.deterministic.exchanges import exchange
from rescrl_jax.algorithms.settings import with_checked_numbers
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.core.protocol import Hooks
from rescrl_jax.core.solution import MixedSolution, Solution, Status, with_mixture
from rescrl_jax.core.verdict import Verdict, solution_of
from rescrl_jax.host.threads import one_blas_thread
from rescrl_jax.markov.records import Mixture
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.criteria.choice import ASKED_BY
from rescrl_jax.model.endless import explaining_endless
from rescrl_jax.model.interface import is_compiled
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost

# At an effort of 1. Both fall as the model grows, so that the time does not.
_MOST_NODES = 2000
_NODE_WORK = 1.5e6
_MOST_ROUNDS = 45
_ROUND_WORK = 3e6
_NODES_FIRST = 20  # which settle a tiny model before any exchange is tried


def _solve(
    problem: Problem,
    cost: Cost,
    method: "Deterministic",
    dtype: np.dtype,
    watch: Callable[[float], None],
) -> Solution:
    tolerance = 1e-9 if method.tolerance is None else float(method.tolerance)
    with np.errstate(all="ignore"), one_blas_thread():
        with explaining_endless(problem):
            found = Candidates(problem, cost, tolerance)
        tree = Tree(problem, cost, found, watch)
        effort = float(method.effort)
        pairs = np.prod(found.model.shape, dtype=float)
        nodes = int(effort * min(_MOST_NODES, _NODE_WORK / pairs**2))
        tree.grow(min(nodes, _NODES_FIRST) * (pairs < 200))
        if tree.is_open:
            rounds = int(effort * np.clip(_ROUND_WORK / pairs, 8, _MOST_ROUNDS))
            exchange(problem, found, tree.root, rounds, lambda: watch(tree.gap))
        tree.grow(nodes)
    best = found.best
    status = tree.status
    objective = -np.inf if status == Status.INFEASIBLE else best.objective
    gap = tree.gap + np.finfo(dtype).eps * abs(best.objective)
    verdict = Verdict(gap, best.violation, objective, np.int32(status))
    point = found.table(best.actions), best.relaxation, tree.root.multiplier
    solution = solution_of(problem, point, best.followed.totals.values, verdict)
    work: Any = np.int32(tree.evaluations + found.evaluations)
    solution = dataclasses.replace(solution, steps_taken=work)
    mixture = Mixture(np.ones(1), best.actions[None].astype(np.int32))
    if is_compiled(problem):
        return with_mixture(solution, mixture)
    return MixedSolution.of(solution, mixture)


def _checked(method: "Deterministic") -> "Deterministic":
    return with_checked_numbers(method, "effort", "tolerance")


@pytree
@dataclass(frozen=True)
class Deterministic:
    """The best policy that it can find with one action in each state, and its gap to a bound.

    Finding the very best is NP-hard. The status is CONVERGED if the gap is closed, FEASIBLE if the
    hard limits hold but it is open, INFEASIBLE if no deterministic policy can meet them, and
    NOT_CONVERGED if none was found that does. The multipliers are those of `Exact`.

    Args:
        tolerance: the share of the objective's size within which the gap is closed: 1e-9.
        effort: a factor on the limit on its work. That counts steps and not seconds, so the
            answer is the same each time.
    """

    tolerance: Any = None
    effort: Any = 1.0

    name = "Deterministic"
    steps = 0
    hooks = Hooks(
        check=_checked,
        direct=True,
        uses_key=False,
        host=lambda method, problem, runs: _solve,
        criteria=tuple(ASKED_BY),
    )

    def init(self, problem: Problem, cost: Cost | ScaledCost, key: Array | None) -> Any:
        raise ValueError("Deterministic has no steps to loop over: give it to solve or sweep")

    def step(self, problem: Problem, cost: Cost | ScaledCost, state: object) -> Any:
        return self.init(problem, cost, key=None)
