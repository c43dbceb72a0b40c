"""Whether a problem's limits can be met together, and what stands in the way."""

from typing import NamedTuple

import numpy as np

from rescrl_jax.analysis.values import precisely
from rescrl_jax.core.solution import OPTIMAL, Solution, Status
from rescrl_jax.model import checks
from rescrl_jax.model.endless import EndlessError, require_an_end
from rescrl_jax.model.interface import constraints_of, is_stack, with_only
from rescrl_jax.model.problem import Problem, require_table
from rescrl_jax.solving import solve


class Conflicts(NamedTuple):
    """Totals are in the user's signs. One that could not be certified is NaN."""

    status: Status  # CONVERGED if the limits can be met together, and INFEASIBLE if not
    names: tuple[str, ...]  # of limits that no policy meets together; none if all can be met
    reward_value: float  # the best with every limit met, or −∞
    # (constraint,) the best total of each while all the others are met. It is infinitely bad
    # where the others cannot be.
    with_others_held: np.ndarray


def conflicts(problem: Problem) -> Conflicts:
    """Treat every limit as hard, and find which of them conflict. It solves 1 + m problems.

    >>> import rescrl_jax as rc
    >>> found = rc.conflicts(rc.problems.three_locations())
    >>> found.status.name, found.names
    ('INFEASIBLE', ('S1', 'S2'))
    """
    if is_stack(require_table(problem, "conflicts")) or checks.is_traced(problem):
        raise ValueError("conflicts takes one CMDP, outside jax.jit and jax.vmap")
    require_an_end(problem)
    constraints = constraints_of(problem)
    indices = np.arange(len(constraints))
    together = holding(problem, held=indices >= 0)
    best = [
        sign * best_holding(problem, held=indices != i, goal=np.eye(1 + len(indices))[1 + i])
        for i, sign in enumerate(constraints.signs)
    ]
    status = Status.CONVERGED if together.status in OPTIMAL else Status(int(together.status))
    names = in_conflict(problem, together) if status == Status.INFEASIBLE else ()
    return Conflicts(status, names, certified_value(together), np.array(best, float) + 0.0)


def holding(problem: Problem, held: np.ndarray, goal: np.ndarray | None = None) -> Solution:
    """The best reward, or best mix of signals, with some limits hard and the rest left out."""
    return precisely(solve, with_only(problem, held, goal))


def best_holding(problem: Problem, held: np.ndarray, goal: np.ndarray | None = None) -> float:
    """The value of that. In an episode it is infinite if only the others held a loop back."""
    try:
        return certified_value(holding(problem, held, goal))
    except EndlessError:
        return np.inf


def certified_value(solution: Solution) -> float:
    known = solution.status in (*OPTIMAL, Status.INFEASIBLE)
    return float(solution.objective) if known else np.nan


def in_conflict(problem: Problem, infeasible: Solution) -> tuple[str, ...]:
    """The limits that have a part in the proof, unless that part is only rounding."""
    multiplier = np.asarray(infeasible.multiplier)
    sizes = np.maximum(abs(constraints_of(problem).totals), abs(infeasible.constraint_values))
    contributions = multiplier * sizes
    named = (multiplier > 0) & (
        (contributions == 0) | (contributions >= 1e-9 * contributions.max())
    )
    return tuple(name for name, used in zip(problem.constraint_names, named, strict=True) if used)
