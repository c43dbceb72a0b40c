"""The distribution of a signal's total over one episode, under a given policy."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import scipy.sparse
from jax.typing import ArrayLike

from rescrl_jax.core.runs import fitted_run, is_run
from rescrl_jax.core.solution import Solution, tables_of
from rescrl_jax.io.cmdp import CMDP
from rescrl_jax.markov import graphs
from rescrl_jax.model.constraints import Constraint
from rescrl_jax.model.evaluation import checked_table
from rescrl_jax.model.memory import require_memory
from rescrl_jax.model.problem import Problem, require_table
from rescrl_jax.model.steps import ByStep
from rescrl_jax.risk.episodes import ChainMoves, Chances, summed, until_the_end
from rescrl_jax.risk.moves import StepMoves, amounts_of, in_units, moves_of, unit_of


def distribution(
    problem: Problem, policy: Solution | ArrayLike, name: str, unit: float | None = None
) -> pd.Series:
    """The probability of each total of a signal, over a horizon or a whole episode.

    For a constraint, the result's `attrs` has the threshold as `limit`, and the probability of
    violating it as `broken`.

    Args:
        problem: for one from `chance_limit`, the total is the one under the chance constraint.
        policy: an array of action probabilities, or one run, whose mixture is used if it needs one.
        name: of a constraint, or of the objective.
        unit: the total is counted in multiples of this. The default is the largest exact unit.
            With your own, amounts that are not multiples are rounded pessimistically.
    """
    tables = _tables(require_table(problem, "distribution"), policy)
    problem = _with_total(problem, name)
    unit = unit_of(problem, name, unit)
    notes = problem.notes
    limits = problem.constraints
    layers = moves_of(problem)
    is_goal = name not in problem.constraint_names
    index = 0 if is_goal else 1 + problem.constraint_names.index(name)
    worse = -1 if is_goal else -limits.rules[index - 1].sign
    amounts = [worse * earned for earned in amounts_of(problem, layers, index)]
    *steps, last = in_units(amounts, unit, name)
    initial = np.asarray(problem.initial)
    parts: list[Chances] = []
    for weight, table in tables:
        found: Iterable[Chances]
        if problem.horizon:
            found = [_over_steps(problem, layers, steps, last, table)]
        else:
            found = until_the_end(_walk(layers[0], steps[0], table), initial)
        parts += [(counts, weight * chances) for counts, chances in found]
    counts, chances = summed(*map(np.concatenate, zip(*parts, strict=True)))
    counts = counts * worse * (notes.sign if name == notes.goal and is_goal else 1)
    if unit.is_integer() and unit * abs(counts).max() < 2**62:
        totals = counts * int(unit)
    else:
        totals = np.array([float(f"{total:.14g}") for total in counts * unit])
    series = pd.Series(chances, pd.Index(totals, name=name), name="chance").sort_index()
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


def _tables(problem: Problem, policy: Solution | ArrayLike) -> list[tuple[float, np.ndarray]]:
    """The policies in the mixture, each with its weight. One is sampled at the start."""
    if is_run(policy):
        tables = tables_of(fitted_run(problem, policy))  # type: ignore[arg-type]
        return [(weight, checked_table(problem, table)) for weight, table in tables]
    given = np.asarray(policy)
    if given.dtype.kind == "f" and given.size and np.isnan(given).all():
        raise ValueError(
            "the policy is all NaN, as it is under NEEDS_MIXTURE, where the policy is in "
            "solution.mixture. Pass the solution itself."
        )
    return [(1.0, checked_table(problem, policy))]


def _with_total(problem: Problem, name: str) -> Problem:
    """If `name` is a chance constraint, a problem in which it names the underlying total."""
    notes = problem.notes
    if name in notes.chances - notes.at_risk.keys():
        raise ValueError(f"only the latest chance constraint keeps its total: add {name!r} last")
    if name in notes.at_risk:
        return _with_constraint(problem, name, notes.at_risk[name])
    return problem


def _with_constraint(problem: Problem, name: str, given: Constraint) -> Problem:
    """The same transitions, with this constraint alone."""
    matrices, which = problem.matrices()
    moves = ByStep([matrices[number] for number in which]) if len(matrices) > 1 else matrices[0]
    mask = ByStep(problem.action_mask) if np.ndim(problem.action_mask) > 2 else problem.action_mask
    reward = np.zeros(problem.num_states)
    return CMDP.from_arrays(
        moves, reward, 1, {name: given}, problem.initial, mask, horizon=problem.horizon
    )


def _walk(moves: StepMoves, steps: np.ndarray, table: np.ndarray) -> ChainMoves:
    """The transitions of this policy's Markov chain."""
    chance = moves.chance * table.ravel()[moves.pair]
    made = chance > 0
    return ChainMoves(
        moves.pair[made] // table.shape[1], moves.successor[made], chance[made], steps[made]
    )


def _by_size(walk: ChainMoves, states: int) -> Iterator[tuple[int, scipy.sparse.csr_array]]:
    """For each increment, the (state, successor) probabilities of the transitions that add it."""
    order = np.argsort(walk.units, kind="stable")
    for moves in np.split(order, np.flatnonzero(np.diff(walk.units[order])) + 1):
        entries = walk.chance[moves], (walk.source[moves], walk.target[moves])
        yield int(walk.units[moves[0]]), scipy.sparse.csr_array(entries, (states, states))


def _over_steps(
    problem: Problem,
    layers: list[StepMoves],
    steps: list[np.ndarray],
    last: np.ndarray,
    table: np.ndarray,
) -> Chances:
    """Push the joint distribution of (total so far, state) through the horizon.

    `mass` holds it as a sparse matrix, and `levels` has the total of each row.
    """
    levels = np.zeros(1, int)
    mass = scipy.sparse.csr_array(np.asarray(problem.initial)[None])
    for step, policy in enumerate(table):
        layer = step % len(layers)
        walk = _walk(layers[layer], steps[layer], policy)
        moved = [(levels + size, mass @ moves) for size, moves in _by_size(walk, len(policy))]
        entries = sum(block.nnz for _, block in moved)
        require_memory(60 * entries, "the distribution", "Use a larger unit")
        totals = np.concatenate([shifted for shifted, _ in moved])
        stacked = scipy.sparse.vstack([block for _, block in moved], "coo")
        levels, row = np.unique(totals[stacked.row], return_inverse=True)
        mass = scipy.sparse.csr_array(
            (stacked.data, (row, stacked.col)), (len(levels), mass.shape[1])
        )
    return summed(levels[graphs.rows_of(mass)] + last[mass.indices], mass.data)
