"""A problem as a list of moves, each with what it earns of every signal."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from rescrl_jax.host.graphs import rows_of
from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.criteria.choice import ASKED_BY
from rescrl_jax.model.interface import matrices_of, notes_of, outcomes_of, signal_of


class Moves(NamedTuple):
    """Those of one step. Signals are in the user's signs."""

    pair: np.ndarray
    successor: np.ndarray
    chance: np.ndarray
    earned: np.ndarray  # (signal, move) the reward, and then each constraint's


def moves_of(problem: CMDP) -> list[Moves]:
    """For each step, or one for all steps if none differs."""
    signals = [np.asarray(signal_of(problem, k)) for k in range(1 + len(problem.constraint_names))]
    outcomes, (matrices, which), mask = (
        outcomes_of(problem),
        matrices_of(problem),
        problem.action_mask,
    )
    changes = len(matrices) > 1 or any(np.ndim(own) > 2 for own in (*signals, mask))

    def at(step: int) -> Moves:
        def now(table: Any) -> np.ndarray:
            return (table[step] if table.ndim > 2 else table).ravel()

        matrix = matrices[0 if which is None else which[step]]
        pair, successor, chance = rows_of(matrix), matrix.indices.astype(int), matrix.data
        kept = (chance > 0) & (True if mask is None else now(mask)[pair])
        pair, successor, chance = pair[kept], successor[kept], chance[kept]
        move, low, high = _split(problem, list(outcomes.values()), step, pair, successor)
        pair, successor = pair[move], successor[move]
        earned = [
            outcomes[k].earned(step, pair, successor, low) if k in outcomes else now(own)[pair]
            for k, own in enumerate(signals)
        ]
        return Moves(pair, successor, chance[move] * (high - low), np.array(earned))

    return list(map(at, range(problem.horizon or 1) if changes else [0]))


def _split(problem: CMDP, outcomes: list[Any], step: int, pair: Any, successor: Any) -> Any:
    """A transition may have several outcomes. Each has a part of [0, 1), as it has in a sample."""
    states, pairs = problem.num_states, problem.num_states * problem.num_actions
    keys = pair * states + successor
    order = np.argsort(keys)
    moves, ends = [np.arange(len(keys))], [np.ones(len(keys))]
    for own in outcomes:
        first = 0 if own.which is None else own.which[step] * pairs
        starts = own.starts[first : first + pairs + 1]
        entries = slice(starts[0], starts[-1])
        listed = np.repeat(np.arange(pairs), np.diff(starts)) * states + own.successors[entries]
        place = order[np.searchsorted(keys, listed, sorter=order).clip(max=len(keys) - 1)]
        moves.append(place[keys[place] == listed])
        ends.append(own.shares[entries][keys[place] == listed])
    move, high = np.concatenate(moves), np.concatenate(ends)
    order = np.lexsort((high, move))
    move, high = move[order], high[order]
    low = np.where(np.diff(move, prepend=-1) > 0, 0, np.roll(high, 1))
    return move[high > low], low[high > low], high[high > low]


def require_totals(problem: Any, name: str, unit: Any) -> float:
    """Give the checked unit, if an episode of this problem has a total of that signal."""
    if not isinstance(problem, CMDP) or checks.is_traced(problem):
        raise ValueError("the problem must be a CMDP, outside jax.jit and jax.vmap")
    if problem.long_run or problem.discount < 1:
        why = (
            "every run that settles has the same mean"
            if problem.long_run
            else ("a discounted total is no whole number of units")
        )
        asked = ASKED_BY["long_run" if problem.long_run else "discounted"]
        raise ValueError(f"the problem has {asked}, and {why}. Use a horizon, or discount=1")
    if name in (notes_of(problem).accruing or ()):
        raise ValueError(f"{name!r} is earned by the unit of time, but only jumps can be counted")
    return float(checks.single(checks.positive(unit, "unit"), "unit"))


def in_units(amounts: list[np.ndarray], unit: float, name: str) -> list[np.ndarray]:
    """Rounded up to whole units. More must be worse."""
    whole = [np.ceil(own / unit - 1e-9 * (1 + abs(own / unit))) for own in amounts]
    pairs = zip(whole, amounts, strict=True)
    if (most := max(np.max(own * unit - exact, initial=0) for own, exact in pairs)) > 1e-7 * unit:
        warnings.warn(
            f"{name!r} is not always a multiple of the unit {unit:g}, so each step is rounded "
            f"against you, by up to {most:.3g}",
            stacklevel=3,
        )
    if max(np.max(abs(own), initial=0) for own in whole) > 2**40:
        raise ValueError(
            f"one step of {name!r} is over 1e12 units: use a larger unit than {unit:g}"
        )
    return [own.astype(int) for own in whole]
