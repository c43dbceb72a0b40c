"""Policy improvement over a list of pairs, for the criteria that have no discount."""

from typing import Any, NamedTuple

import numpy as np

from rescrl_jax.host.pairs import Choices
from rescrl_jax.host.systems import EPSILON

MOST_ITERATIONS = 300


class Switches(NamedTuple):
    first: np.ndarray  # (state,) the pairs of one step of policy iteration
    further: np.ndarray  # (state,) those after more backups
    leads: np.ndarray  # (state,) what the best pair gains in one step, or 0 if that is rounding


def switches(
    choices: Choices,
    ahead: Any,
    signal: np.ndarray,
    values: np.ndarray,
    sizes: np.ndarray,
    choice: np.ndarray,
    work: float,
    floor: np.ndarray | None = None,
) -> Switches | None:
    """Better pairs than `choice`, whose values are given, or None if there are none.

    A pair is kept unless another beats it by more than its state's error. So a tie never starts a
    loop that puts off the end for ever. Backups then go on for about `work` nanoseconds, from
    `floor` where some policy is known to reach that.
    """
    q = ahead(values, signal)
    most, current = choices.most(q), q[choice]
    noise = 8 * EPSILON * sizes + abs(current - values)
    better = most - current > noise
    if not better.any():
        return None
    first, leads = np.where(better, choices.best(q, most), choice), better * (most - values)
    further, values = first, most if floor is None else np.maximum(most, floor)
    budget, stretch = int(work / (1e4 + choices.moves.nnz + 4 * len(signal))), 2
    while budget >= stretch:
        for _ in range(stretch):
            q = ahead(values, signal)
            values = choices.most(q)
        changed = values - q[further] > noise + 8 * EPSILON * abs(values)
        if not changed.any():
            break
        further = np.where(changed, choices.best(q, values), further)
        budget, stretch = budget - stretch, 2 * stretch
    return Switches(first, further, leads)


def reshaped(
    choices: Choices, signal: np.ndarray, sizes: np.ndarray, values: np.ndarray, choice: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's advantage over `values`, as a signal with the same best policy, and its rounding.

    Its own values are tiny, so policy iteration on it finds gains that the rounding of large values
    would hide, such as a rare exit from a long loop. A gain within its pair's rounding counts as 0.
    """
    noise = EPSILON * (sizes + choices.spread(values))
    margins = 4 * noise
    margins[choice] = 0
    return signal + choices.drift(values) - margins, noise
