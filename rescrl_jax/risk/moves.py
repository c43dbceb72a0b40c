"""A problem as a list of transitions, each with its value of every signal."""

import math
import warnings
from typing import NamedTuple

import numpy as np

from rescrl_jax.markov.graphs import rows_of
from rescrl_jax.model import checks
from rescrl_jax.model.criteria.choice import ASKED_BY
from rescrl_jax.model.outcomes import Outcomes
from rescrl_jax.model.problem import Problem, require_table

_MOST_UNITS = 2**40  # in one step, so that totals stay exact
_MOST_DIGITS = 9  # from the largest amount down to a decimal unit
_MOST_PARTS = 1000  # of the smallest amount, in a unit such as a third


class StepMoves(NamedTuple):
    """The possible transitions at one step. Signals are in the user's signs."""

    pair: np.ndarray
    successor: np.ndarray
    chance: np.ndarray
    earned: np.ndarray  # (signal, transition) the reward, and then each constraint's


def moves_of(problem: Problem) -> list[StepMoves]:
    """For each step, or one for all steps if none differs."""
    signals = [np.asarray(problem.signal(k)) for k in range(1 + len(problem.constraint_names))]
    outcomes = problem.outcomes()
    matrices, which = problem.matrices()
    mask = problem.action_mask
    changes = len(matrices) > 1 or any(np.ndim(table) > 2 for table in (*signals, mask))

    def at(step: int) -> StepMoves:
        def now(table: np.ndarray) -> np.ndarray:
            return (table[step] if table.ndim > 2 else table).ravel()

        matrix = matrices[0 if which is None else which[step]]
        pair, successor, chance = rows_of(matrix), matrix.indices.astype(int), matrix.data
        kept = (chance > 0) & (True if mask is None else now(mask)[pair])
        pair, successor, chance = pair[kept], successor[kept], chance[kept]
        move, low, high = _split(problem, list(outcomes.values()), step, pair, successor)
        pair, successor = pair[move], successor[move]
        earned = [
            outcomes[k].earned(step, pair, successor, low) if k in outcomes else now(signal)[pair]
            for k, signal in enumerate(signals)
        ]
        return StepMoves(pair, successor, chance[move] * (high - low), np.array(earned))

    return list(map(at, range(problem.horizon or 1) if changes else [0]))


def _split(
    problem: Problem, outcomes: list[Outcomes], step: int, pair: np.ndarray, successor: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split each transition into intervals of [0, 1) on which every signal has one outcome.

    Sampling picks all outcomes by one uniform draw, so this keeps their joint distribution.
    Returns each interval's transition, low end and high end.
    """
    states = problem.num_states
    pairs = states * problem.num_actions
    keys = pair * states + successor
    order = np.argsort(keys)
    moves = [np.arange(len(keys))]
    ends = [np.ones(len(keys))]
    for signal in outcomes:
        first = 0 if signal.which is None else signal.which[step] * pairs
        starts = signal.starts[first : first + pairs + 1]
        entries = slice(starts[0], starts[-1])
        listed = np.repeat(np.arange(pairs), np.diff(starts)) * states + signal.successors[entries]
        nearest = order[np.searchsorted(keys, listed, sorter=order).clip(max=len(keys) - 1)]
        is_found = keys[nearest] == listed
        moves.append(nearest[is_found])
        ends.append(signal.shares[entries][is_found])
    move, high = np.concatenate(moves), np.concatenate(ends)
    order = np.lexsort((high, move))
    move, high = move[order], high[order]
    low = np.where(np.diff(move, prepend=-1) > 0, 0, np.roll(high, 1))
    return move[high > low], low[high > low], high[high > low]


def amounts_of(problem: Problem, layers: list[StepMoves], index: int) -> list[np.ndarray]:
    """The reward (0) or a constraint's signal by layer and transition, then its final values."""
    final = problem.final_values[:, index] if problem.horizon else np.zeros(problem.num_states)
    return [*(layer.earned[index] for layer in layers), final]


def unit_of(problem: Problem, name: str, unit: float | None) -> float:
    """The unit in which to count an episode's total of a constraint, or of the objective.

    Unless one is given, it is the largest of which every amount is a multiple.
    """
    _require_totals(problem, name)
    if unit is not None:
        return float(checks.single(checks.positive(unit, "unit"), "unit"))
    names = problem.constraint_names
    index = 1 + names.index(name) if name in names else 0
    sizes = np.unique(abs(np.concatenate(amounts_of(problem, moves_of(problem), index))))
    sizes = sizes[sizes > 1e-15 * sizes[-1]]  # the rest is what rounding leaves of a 0
    if not len(sizes):
        return 1.0
    leading = math.floor(math.log10(sizes[-1]))
    decimals = [10.0**power for power in range(leading, min(leading - _MOST_DIGITS, 0) - 1, -1)]
    parts = sizes[0] / np.arange(1, _MOST_PARTS + 1)
    for candidate in (*decimals, *parts.tolist()):
        # A few amounts rule out nearly every candidate.
        if _divides(candidate, sizes[:16]) and _divides(candidate, sizes):
            common = np.gcd.reduce(np.round(sizes / candidate).astype(int))
            return float(f"{common * candidate:.15g}")
    raise ValueError(
        f"the amounts of {name!r}, from {sizes[0]:.12g} to {sizes[-1]:.12g}, are not multiples of "
        f"any one unit. Give one, such as unit={10.0 ** (leading - 2):g}: each step is then "
        "rounded to it pessimistically."
    )


def _require_totals(problem: Problem, name: str) -> None:
    if checks.is_traced(require_table(problem, "a total's distribution")):
        raise ValueError("the problem must be a CMDP, outside jax.jit and jax.vmap")
    if problem.long_run or problem.discount < 1:
        why = (
            "trajectories in one recurrent class all have the same average"
            if problem.long_run
            else "a discounted total is not a multiple of any unit"
        )
        asked = ASKED_BY["long_run" if problem.long_run else "discounted"]
        raise ValueError(f"the problem has {asked}, and {why}. Use a horizon, or discount=1")
    notes = problem.notes
    names = problem.constraint_names
    if name not in (*names, "reward", notes.goal):
        raise checks.unknown("signal", name, [notes.goal, *names])
    if (name if name in names else "reward") in (notes.accruing or ()):
        raise ValueError(
            f"{name!r} accrues per unit of time, but only amounts at jumps can be counted"
        )


def _is_multiple(amounts: np.ndarray, unit: float) -> np.ndarray:
    """To within rounding, which is float32's for an amount that may have been held in one."""
    counts = abs(amounts) / unit
    with np.errstate(over="ignore"):
        is_float32 = amounts.astype(np.float32) == amounts
    rounding = np.where(is_float32, 2e-7, 1e-12) * counts
    return abs(counts - np.round(counts)) <= np.clip(rounding, 1e-9, 1e-4)


def _divides(unit: float, sizes: np.ndarray) -> bool:
    """Whether all `sizes`, which are positive and sorted, are multiples of the unit."""
    is_in_range = sizes[0] > unit / 2 and sizes[-1] <= _MOST_UNITS * unit
    return bool(is_in_range and _is_multiple(sizes, unit).all())


def in_units(amounts: list[np.ndarray], unit: float, name: str) -> list[np.ndarray]:
    """The amounts, rounded up to whole units. They must be signed so that more is worse."""
    if max(np.max(abs(layer), initial=0) for layer in amounts) > _MOST_UNITS * unit:
        raise ValueError(
            f"one step of {name!r} is over 1e12 units: use a larger unit than {unit:g}"
        )
    counts = []
    most_added = 0.0
    for layer in amounts:
        is_exact = _is_multiple(layer, unit)
        counts.append(np.where(is_exact, np.round(layer / unit), np.ceil(layer / unit)).astype(int))
        most_added = np.max((counts[-1] * unit - layer)[~is_exact], initial=most_added)
    if most_added:
        warnings.warn(
            f"{name!r} is not always a multiple of the unit {unit:g}, so each step is rounded "
            f"pessimistically, by up to {most_added:.3g}",
            stacklevel=3,
        )
    return counts
