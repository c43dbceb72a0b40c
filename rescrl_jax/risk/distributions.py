"""The chance of each total that a policy can earn in one episode."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from rescrl_jax.core.solution import Solution, tables_of
from rescrl_jax.host import graphs
from rescrl_jax.host.chain import Chain
from rescrl_jax.host.pairs import Pairs
from rescrl_jax.host.systems import Systems
from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.constraints import Constraint
from rescrl_jax.model.evaluation import checked_table
from rescrl_jax.model.interface import (
    constraints_of,
    final_values,
    matrices_of,
    notes_of,
)
from rescrl_jax.model.memory import require_memory
from rescrl_jax.model.steps import ByStep
from rescrl_jax.risk.moves import Moves, in_units, moves_of, require_totals

_LEFT_OUT = 1e-13  # the chance of an episode's furthest totals
_MOST_SOLVES = 200_000


def distribution(problem: CMDP, policy: Any, name: str, unit: float = 1) -> pd.Series:
    """The chance of each total of a signal, over a horizon or a whole episode.

    Its `attrs` has the `limit` on that total, if there is one, and the chance that it is `broken`.

    Args:
        problem: for one from `chance_limit`, it is the total whose chance is limited.
        policy: a table of probabilities, or a `Solution`, whose mixture counts if it needs one.
        name: of a constraint, or of the goal.
        unit: the total is counted in whole ones. Any other amount is rounded against you.
    """
    is_goal = isinstance(problem, CMDP) and name not in problem.constraint_names
    unit = require_totals(problem, "reward" if is_goal else name, unit)
    notes = notes_of(problem)
    if name in notes.chances - notes.at_risk.keys():
        raise ValueError(f"only the latest chance limit keeps its total: put that on {name!r} last")
    problem = (
        _with_constraint(problem, name, notes.at_risk[name]) if name in notes.at_risk else problem
    )
    if is_goal and name not in ("reward", notes.goal):
        raise checks.unknown("signal", name, [notes.goal, *problem.constraint_names])
    index, limits = (
        0 if is_goal else 1 + problem.constraint_names.index(name),
        constraints_of(problem),
    )
    layers, worse = moves_of(problem), -1 if is_goal else -limits.rules[index - 1].sign
    final = final_values(problem)[:, index] if problem.horizon else np.zeros(1)
    amounts = [worse * own for own in (*(own.earned[index] for own in layers), final)]
    *steps, last = in_units(amounts, unit, name)
    chances: dict[int, float] = collections.defaultdict(float)
    for weight, table in tables_of(policy) if isinstance(policy, Solution) else [(1, policy)]:
        table = checked_table(problem, table)
        found = (
            _over_steps(problem, layers, steps, last, table)
            if problem.horizon
            else _until_the_end(problem, layers[0], steps[0], table)
        )
        for level, chance in found:
            chances[level] += weight * chance
    sign = worse * (notes.sign if name == notes.goal and is_goal else 1)
    totals = sign * np.array(list(chances)) * (int(unit) if unit.is_integer() else unit) + 0
    totals = totals if unit.is_integer() else np.array([float(f"{own:.14g}") for own in totals])
    series = pd.Series(
        list(chances.values()), pd.Index(totals, name=name), name="chance"
    ).sort_index()
    series = series[series > 0]
    if not is_goal:
        limit = float(limits.totals[index - 1])
        is_broken = worse * (series.index - limit) > 1e-9 * (unit + abs(limit))
        series.attrs = {
            "limit": limit,
            "at_most": worse > 0,
            "broken": float(series[is_broken].sum()),
        }
    return series


def _with_constraint(problem: CMDP, name: str, given: Constraint) -> CMDP:
    """The same moves, with this constraint alone."""
    matrices, which = matrices_of(problem)
    moves = ByStep([matrices[own] for own in which]) if len(matrices) > 1 else matrices[0]
    mask = ByStep(problem.action_mask) if np.ndim(problem.action_mask) > 2 else problem.action_mask
    reward = np.zeros(problem.num_states)
    return CMDP.from_arrays(
        moves, reward, 1, {name: given}, problem.initial, mask, horizon=problem.horizon
    )


def _by_size(moves: Moves, steps: np.ndarray, table: np.ndarray) -> Iterator[tuple[int, Any]]:
    """For each number of units, the (state, successor) chances of a move that adds so many."""
    chance, (states, actions) = moves.chance * table.ravel()[moves.pair], table.shape
    used = np.flatnonzero(chance)
    used = used[np.argsort(steps[used], kind="stable")]
    for own in np.split(used, np.flatnonzero(np.diff(steps[used])) + 1):
        where = moves.pair[own] // actions, moves.successor[own]
        yield int(steps[own[0]]), scipy.sparse.csr_array((chance[own], where), (states, states))


def _over_steps(
    problem: CMDP, layers: list[Moves], steps: list[Any], last: np.ndarray, table: np.ndarray
) -> Iterator[tuple[int, float]]:
    """`mass` is sparse, by (total so far, state), and its totals are `levels`."""
    levels, mass = np.zeros(1, int), scipy.sparse.csr_array(np.asarray(problem.initial)[None])
    for step, own in enumerate(table):
        layer = step % len(layers)
        moved = [
            (levels + size, mass @ moves)
            for size, moves in _by_size(layers[layer], steps[layer], own)
        ]
        require_memory(60 * sum(x.nnz for _, x in moved), "the distribution", "Use a larger unit")
        totals, stacked = (
            np.concatenate([x for x, _ in moved]),
            scipy.sparse.vstack([x for _, x in moved], "coo"),
        )
        levels, row = np.unique(totals[stacked.row], return_inverse=True)
        mass = scipy.sparse.csr_array(
            (stacked.data, (row, stacked.col)), (len(levels), mass.shape[1])
        )
    totals, group = np.unique(
        levels[graphs.rows_of(mass)] + last[mass.indices], return_inverse=True
    )
    return zip(totals.tolist(), np.bincount(group, mass.data), strict=True)


def _until_the_end(
    problem: CMDP, moves: Moves, steps: np.ndarray, table: np.ndarray
) -> Iterator[tuple[int, float]]:
    """One total at a time: a solve finds the visits made while it stays as it is."""
    by_size, count = dict(_by_size(moves, steps, table)), problem.num_states
    still = by_size.pop(0, scipy.sparse.csr_array((count, count)))
    graph, adding = sum(by_size.values(), still), sum(by_size.values(), 0 * still) @ np.ones(count)
    live = graphs.reached(graph, np.asarray(problem.initial) > 0)
    if (live & (adding > 0) & (graphs.closed_classes(graph) >= 0)).any():
        raise ValueError("under this policy an episode may never end, and its total has no limit")
    # Once nothing more can be added, the total is final.
    going = np.flatnonzero(live & graphs.reaching(graph, adding > 0))
    is_final = ~np.isin(np.arange(count), going)
    yield 0, np.asarray(problem.initial) @ is_final
    if not len(going):
        return
    ending = {size: own[going] @ is_final for size, own in (by_size | {0: still}).items()}
    onward = {size: own[going][:, going].T.tocsr() for size, own in by_size.items()}
    pairs = Pairs.of(still[going][:, going], np.arange(len(going)), adding[going] + ending[0])
    chain, pending = Chain(pairs, Systems(pairs.graph)), {0: np.asarray(problem.initial)[going]}
    solves, is_rising = 0, max(by_size) > 0
    while sum(own.sum() for own in pending.values()) > _LEFT_OUT:
        for level in sorted(pending, reverse=not is_rising)[
            : None if is_rising and min(by_size) < 0 else 1
        ]:
            if (solves := solves + 1) > _MOST_SOLVES:
                raise ValueError("the totals spread over too many units: use a larger unit")
            visits = chain.solve(pending.pop(level)[:, None], None, True)[:, 0].clip(0)
            yield from ((level + size, visits @ own) for size, own in ending.items())
            for size, own in onward.items():
                if (arriving := own @ visits).sum() > 1e-6 * _LEFT_OUT:
                    pending[level + size] = pending.get(level + size, 0) + arriving
