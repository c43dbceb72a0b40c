"""`Deterministic`: the order in which its searches are tried, and their budgets."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from rescrl_jax.algorithms.deterministic.branching import Tree
from rescrl_jax.algorithms.deterministic.candidates import Candidates
from rescrl_jax.algorithms.deterministic.exchanges import exchange
from rescrl_jax.algorithms.settings import with_checked_numbers
from rescrl_jax.aliases import Scalar
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.core.methods import DirectSolver, SolveOnHost
from rescrl_jax.core.solution import Deferred, Solution, Status, padded_mixture
from rescrl_jax.core.verdict import Verdict, solution_of
from rescrl_jax.host.threads import one_blas_thread
from rescrl_jax.markov.records import Mixture
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.endless import explaining_endless
from rescrl_jax.model.problem import Problem

# Budgets at effort=1. Both shrink as the model grows, to bound the running time.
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
    mixture = Mixture(np.ones(1), best.actions[None].astype(np.int32))
    held: object = padded_mixture(mixture, len(problem.constraints))
    if problem.is_compiled:
        held = Deferred(functools.partial(Mixture, *mixture))
    return solution.replace(
        steps_taken=np.int32(tree.evaluations + found.evaluations), mixture=held
    )


@pytree
@dataclass(frozen=True)
class Deterministic(DirectSolver):
    """Search for the best deterministic policy, and report its gap to an upper bound.

    The problem is that of `Exact`, restricted to deterministic policies, which makes it NP-hard.
    The method is branch and bound, with bounds from `Exact`, plus a local search for incumbents.

    The status is CONVERGED if the gap is closed, FEASIBLE if the hard constraints hold but the gap
    is open, INFEASIBLE if no deterministic policy can satisfy them, and NOT_CONVERGED if none was
    found that does. The Lagrange multipliers are those of `Exact`.

    Args:
        tolerance: the gap, relative to the objective's magnitude, that counts as closed. The
            default is 1e-9.
        effort: scales the search budget. The budget counts nodes and rounds, not seconds, so the
            result is reproducible.
    """

    tolerance: Scalar | None = None
    effort: Scalar = 1.0

    name = "Deterministic"

    def checked(self) -> Self:
        return with_checked_numbers(self, "effort", "tolerance")

    def host_solver(self, problem: Problem, runs: int | None) -> SolveOnHost:
        return _solve
