"""Whether a problem's constraints can be met together, and which of them conflict."""

import itertools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rescrl_jax.analysis.values import precisely
from rescrl_jax.core.solution import OPTIMAL, Solution, Status
from rescrl_jax.model import checks
from rescrl_jax.model.endless import EndlessError, require_an_end
from rescrl_jax.model.problem import Problem, require_table
from rescrl_jax.solving import solve

if TYPE_CHECKING:
    import pandas as pd


class Conflicts(NamedTuple):
    """Values are in the user's signs. One that could not be certified is NaN."""

    status: Status  # CONVERGED if the constraints can be met together, and INFEASIBLE if not
    # A minimal conflict: no policy meets all of these, but one meets them with any one dropped.
    # It is empty if all the constraints can be met.
    names: tuple[str, ...]
    reward_value: float  # the best with every constraint met, or −∞
    # By name, the best total of each constraint while all the others are met. It is infinitely bad
    # where the others cannot be met.
    with_others_held: "pd.Series"


def conflicts(problem: Problem) -> Conflicts:
    """Treat every constraint as hard, and find a minimal set of them that cannot be met together.

    If there are several such sets, the constraints' names decide which is given, not their order.
    It solves 1 + m problems, and at most about 2m more if there is a conflict.

    >>> import rescrl_jax as rc
    >>> found = rc.conflicts(rc.problems.three_locations())
    >>> found.status.name, found.names
    ('INFEASIBLE', ('S1', 'S2'))
    """
    import pandas as pd

    if require_table(problem, "conflicts").is_stack or checks.is_traced(problem):
        raise ValueError("conflicts takes one CMDP, outside jax.jit and jax.vmap")
    require_an_end(problem)
    constraints = problem.constraints
    indices = np.arange(len(constraints))
    together = holding(problem, held=indices >= 0)
    totals = [
        sign * best_holding(problem, held=indices != i, goal=np.eye(1 + len(indices))[1 + i])
        for i, sign in enumerate(constraints.signs)
    ]
    best = np.array(totals, float) + 0.0
    labels = pd.Index(problem.constraint_names, name="constraint")
    return Conflicts(
        status=Status.CONVERGED if together.status in OPTIMAL else Status(int(together.status)),
        names=in_conflict(problem, together),
        reward_value=certified_value(together),
        with_others_held=pd.Series(best, labels, name="with_others_held"),
    )


def holding(problem: Problem, held: np.ndarray, goal: np.ndarray | None = None) -> Solution:
    """Maximise the reward, or a weighted sum of signals, with only the `held` constraints, hard."""
    return precisely(solve, problem.with_only(held, goal))


def best_holding(problem: Problem, held: np.ndarray, goal: np.ndarray | None = None) -> float:
    """The value of `holding`. It is infinite if the dropped constraints alone bounded a cycle."""
    try:
        return certified_value(holding(problem, held, goal))
    except EndlessError:
        return np.inf


def certified_value(solution: Solution) -> float:
    known = solution.status in (*OPTIMAL, Status.INFEASIBLE)
    return float(solution.objective) if known else np.nan


def in_conflict(problem: Problem, infeasible: Solution) -> tuple[str, ...]:
    """The `minimal_conflict` behind a run, if that is INFEASIBLE."""
    return minimal_conflict(problem) if infeasible.status == Status.INFEASIBLE else ()


def minimal_conflict(problem: Problem) -> tuple[str, ...]:
    """An irreducible infeasible set of constraints, or none if all can be met together.

    If the hard constraints conflict by themselves it is among them, as no relaxation helps then.
    A deletion filter tries to drop the constraints in the order of their names, in blocks.
    """
    names = problem.constraint_names
    hard = problem.constraints.hard

    def is_infeasible(held: np.ndarray) -> bool:
        no_reward = np.zeros(1 + len(names))
        return bool(held.any()) and best_holding(problem, held, no_reward) == -np.inf

    def filtered(held: np.ndarray, block: list[int]) -> np.ndarray:
        rest = held & ~np.isin(np.arange(len(names)), block)
        if is_infeasible(rest):
            return rest
        if len(block) == 1:
            return held
        half = len(block) // 2
        return filtered(filtered(held, block[:half]), block[half:])

    for start in (hard, np.ones_like(hard)):
        if is_infeasible(start):
            by_name = sorted(np.flatnonzero(start).tolist(), key=names.__getitem__)
            return tuple(itertools.compress(names, filtered(start, by_name)))
    return ()
