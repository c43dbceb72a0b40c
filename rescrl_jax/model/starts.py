"""The default initial distribution for episodic and finite-horizon problems."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from rescrl_jax.aliases import AnyArray
from rescrl_jax.model import checks
from rescrl_jax.model.steps import Timed


class Dynamics(NamedTuple):
    """The parts of a problem that determine which states are terminal."""

    transitions: Any  # a `Transitions`, or `Layered` ones with a horizon
    signals: AnyArray  # (state, action, 1 + constraint)
    timed: Timed | None
    mask: AnyArray | None
    horizon: int | None


def uniform_over_live(model: Dynamics, candidates: np.ndarray) -> AnyArray:
    """Uniform over the non-terminal candidates, or over all of them if all are terminal.

    A terminal initial state earns nothing, so it would dilute every constraint's total.
    """
    live = candidates & ~_has_ended(model)
    chosen = checks.array_module(live).where(live.any(), live, candidates).astype(float)
    return chosen / chosen.sum()


def _has_ended(model: Dynamics) -> AnyArray:
    """By state, whether it is in a closed class in which no action earns anything."""
    pair, successor, is_possible = _moves(model)
    count, actions = model.signals.shape[:2]
    state = pair // actions
    classes = np.arange(count)  # no graph search on traced transitions: one class per state
    if not checks.is_traced(is_possible):
        from scipy.sparse.csgraph import connected_components  # a large import

        edges = state[is_possible], successor[is_possible]
        graph = scipy.sparse.csr_array((np.ones(len(edges[0]), bool), edges), (count, count))
        classes = connected_components(graph, connection="strong")[1]
    xp = checks.array_module(is_possible, model.signals, model.timed)
    classes = xp.asarray(classes)
    earns = (model.signals != 0).any(axis=-1)
    # A transition matters if it leaves its class, or changes the final values.
    matters = classes[state] != classes[successor]
    if timed := model.timed:
        final = xp.asarray(timed.final)
        matters = matters | (final[state] != final[successor]).any(axis=-1)
        for by_step in timed.signals:
            earns = earns if by_step is None else earns | (by_step != 0).any(axis=0)
    is_busy = is_possible & (matters | xp.ravel(earns)[pair])
    size = {"minlength" if xp is np else "length": count}
    return xp.bincount(classes[state], xp.where(is_busy, 1.0, 0.0), **size)[classes] == 0


def _moves(model: Dynamics) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The pair and the successor of each entry of any step, and whether it can be taken."""
    kernel = model.transitions
    steps = model.horizon
    if not checks.is_traced(kernel):
        entries = scipy.sparse.coo_array(sum(kernel.matrices()[0]) if steps else kernel.to_scipy())
        triplets = [(entries.row, entries.col, entries.data)]
    elif steps:
        distinct = 1 if kernel.which is None else steps
        triplets = [kernel.kernel_at(step).entries() for step in range(distinct)]
    else:
        triplets = [kernel.entries()]
    mask = model.mask
    xp = checks.array_module(triplets, mask)
    pair, successor, chance = map(xp.concatenate, zip(*triplets, strict=True))
    if mask is None:
        return pair, successor, chance > 0
    is_available = xp.reshape(mask, (-1, model.signals[..., 0].size)).any(axis=0)
    return pair, successor, (chance > 0) & is_available[pair]
