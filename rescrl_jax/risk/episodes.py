"""The distribution of a total over an episode, from the visits to each (total so far, state)."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse

from rescrl_jax.markov import graphs
from rescrl_jax.markov.chain import Chain
from rescrl_jax.markov.pairs import Pairs
from rescrl_jax.markov.systems import Systems
from rescrl_jax.model.memory import require_memory

_LEFT_OUT = 1e-13  # the probability mass that is truncated from the tails
_NEGLIGIBLE = 1e-6 * _LEFT_OUT  # a total reached with a lower probability is dropped
# Factorising a window is cubic in the states, so past these sizes the other methods are faster.
_FEW_STATES = 32
_FEW_STATES_WITH_BOTH_SIGNS = 128
_WINDOW_MOVES = 1_000_000  # past this many transitions, a window stops widening
_BYTES_PER_MOVE = 400
_MOST_SOLVES = 200_000
_MOST_TOTALS = 20_000_000
_REMEDY = "Give the problem a horizon, or use a larger unit if single steps add many units"

Chances = tuple[np.ndarray, np.ndarray]  # totals, which may repeat, and their probabilities


class ChainMoves(NamedTuple):
    """The transitions of a policy's chain. A `target` of −1 means that nothing more is added."""

    source: np.ndarray
    target: np.ndarray
    chance: np.ndarray
    units: np.ndarray  # what the transition adds to the total


def until_the_end(walk: ChainMoves, initial: np.ndarray) -> Iterator[Chances]:
    """The probability of each final total, in parts."""
    count = len(initial)
    graph = scipy.sparse.csr_array((walk.chance, (walk.source, walk.target)), (count, count))
    adds = np.bincount(walk.source[walk.units != 0], minlength=count) > 0
    live = graphs.reached(graph, initial > 0)
    if (live & adds & (graphs.closed_classes(graph) >= 0)).any():
        raise ValueError("under this policy an episode may never end, and its total is unbounded")
    can_add = live & graphs.reaching(graph, adds)
    yield np.zeros(1, int), initial[~can_add].sum(keepdims=True)
    if not can_add.any():
        return
    number = np.where(can_add, np.cumsum(can_add) - 1, -1)
    kept = can_add[walk.source]
    divisor = np.gcd.reduce(walk.units[kept])
    source, target = number[walk.source[kept]], number[walk.target[kept]]
    walk = ChainMoves(source, target, walk.chance[kept], walk.units[kept] // divisor)
    if walk.units.min() < 0 < walk.units.max():
        method = _by_windows if can_add.sum() <= _FEW_STATES_WITH_BOTH_SIGNS else _change_by_change
    else:
        method = _by_windows if can_add.sum() <= _FEW_STATES else _total_by_total
    found = 0
    for solves, (totals, chances) in enumerate(method(walk, initial[can_add])):
        found += len(totals)
        if solves > _MOST_SOLVES or found > _MOST_TOTALS:
            raise ValueError(f"an episode has too many likely totals to list. {_REMEDY}")
        yield totals * divisor, chances


def summed(totals: np.ndarray, chances: np.ndarray) -> Chances:
    """Each total once, in order."""
    distinct, group = np.unique(totals, return_inverse=True)
    return distinct, np.bincount(group.ravel(), chances.ravel(), len(distinct))


def _chain(source: np.ndarray, target: np.ndarray, chance: np.ndarray, count: int) -> Chain:
    """An absorbing chain, which ends on a transition whose target is negative."""
    stays = target >= 0
    moves = scipy.sparse.csr_array((chance[stays], (source[stays], target[stays])), (count, count))
    pairs = Pairs.of(moves, np.arange(count), np.bincount(source, chance * ~stays, count))
    return Chain(pairs, Systems(pairs.graph))


def _visits(chain: Chain, inflow: np.ndarray) -> np.ndarray:
    return chain.solve(inflow.reshape(-1, 1), transpose=True).clip(0).reshape(inflow.shape)


def _total_by_total(walk: ChainMoves, initial: np.ndarray) -> Iterator[Chances]:
    """For a signal of one sign, whose total never returns to a value that it has left."""
    count = len(initial)
    ends = walk.target < 0
    chain = _chain(walk.source, np.where(walk.units == 0, walk.target, -1), walk.chance, count)
    sizes = np.unique(walk.units[~ends & (walk.units != 0)])
    onward = {size: np.flatnonzero(~ends & (walk.units == size)) for size in sizes.tolist()}
    pending = {0: initial}
    while sum(inflow.sum() for inflow in pending.values()) > _LEFT_OUT:
        total = min(pending, key=abs)
        flows = _visits(chain, pending.pop(total))[walk.source] * walk.chance
        yield summed(total + walk.units[ends], flows[ends])
        for size, moves in onward.items():
            inflow = np.bincount(walk.target[moves], flows[moves], count)
            if inflow.sum() > _NEGLIGIBLE:
                pending[total + size] = pending.get(total + size, 0) + inflow


def _change_by_change(walk: ChainMoves, initial: np.ndarray) -> Iterator[Chances]:
    """Follow all totals together, up to the next transition that changes each."""
    count = len(initial)
    is_still = (walk.units == 0) & (walk.target >= 0)
    chain = _chain(walk.source, np.where(is_still, walk.target, -1), walk.chance, count)
    sizes = np.unique(walk.units[~is_still])
    onward = []
    for size in sizes:
        moves = ~is_still & (walk.units == size)
        # The last row takes the transitions that end the episode.
        entries = walk.chance[moves], (walk.target[moves] % (count + 1), walk.source[moves])
        onward.append(scipy.sparse.csr_array(entries, (count + 1, count)))
    totals = np.zeros(1, int)
    inflow = initial[:, None]  # (state, total)
    while inflow.sum() > _LEFT_OUT:
        visits = chain.solve(inflow, transpose=True).clip(0) if is_still.any() else inflow
        after = np.unique(totals + sizes[:, None])
        require_memory(40 * len(after) * count, "the distribution", _REMEDY)
        arriving = np.zeros((len(after), count + 1))
        for size, matrix in zip(sizes, onward, strict=True):
            arriving[np.searchsorted(after, totals + size)] += (matrix @ visits).T
        yield after, arriving[:, -1].copy()
        matters = arriving[:, :-1].sum(axis=1) > _NEGLIGIBLE
        totals, inflow = after[matters], arriving[matters, :-1].T


def _by_windows(walk: ChainMoves, initial: np.ndarray) -> Iterator[Chances]:
    """Solve for a window of totals at once, and continue from the totals at which it is left.

    Each window is twice as wide as the last, so the number of solves does not grow with the
    number of times that a total rises and falls.
    """
    count = len(initial)
    ends = walk.target < 0
    falls, rises = int(walk.units.min() < 0), int(walk.units.max() > 0)
    entered = np.zeros(1, int)  # the totals from which to continue
    inflow = initial[None]  # (total, state)
    radius = 8
    while inflow.sum() > _LEFT_OUT:
        window = _around(entered, below=falls * radius, above=rises * radius)
        size = len(window) * len(walk.source)
        require_memory(_BYTES_PER_MOVE * size, "the distribution", _REMEDY)
        after = window[:, None] + walk.units  # (total, transition)
        position = np.searchsorted(window, after).clip(max=len(window) - 1)
        leaves = (window[position] != after) & ~ends
        source = np.arange(len(window))[:, None] * count + walk.source
        target = np.where(leaves | ends, -1, position * count + walk.target)
        chance = np.tile(walk.chance, len(window))
        chain = _chain(source.ravel(), target.ravel(), chance, len(window) * count)
        start = np.zeros((len(window), count))
        start[np.searchsorted(window, entered)] = inflow
        flows = _visits(chain, start)[:, walk.source] * walk.chance
        yield summed(after[:, ends], flows[:, ends])

        entered, row = np.unique(after[leaves], return_inverse=True)
        inflow = np.zeros((len(entered), count))
        np.add.at(inflow, (row, walk.target[np.nonzero(leaves)[1]]), flows[leaves])
        matters = inflow.sum(axis=1) > _NEGLIGIBLE
        entered, inflow = entered[matters], inflow[matters]
        radius *= 2 if size < _WINDOW_MOVES else 1


def _around(totals: np.ndarray, below: int, above: int) -> np.ndarray:
    """All integers within these distances of the sorted `totals`, in order."""
    lengths = np.append(below + above + 1, np.diff(totals).clip(max=below + above + 1))
    return np.repeat(totals + above + 1 - np.cumsum(lengths), lengths) + np.arange(lengths.sum())
