"""Finding the loops that would make the total of an episode infinite."""

import numpy as np

from rescrl_jax.host.graphs import closed_classes, largest_by, reached, reaching
from rescrl_jax.host.pairs import Choices
from rescrl_jax.host.staying import Staying


class Endless(ValueError):
    """A signal can be gained for ever at `state`, or from `start` it cannot be kept from paying."""

    def __init__(self, signal: int, state: int, start: int | None = None) -> None:
        super().__init__(signal, state, start)
        self.signal, self.state, self.start = signal, state, start


def avoiding_gains(pairs: Choices, signals: np.ndarray, initial: np.ndarray) -> np.ndarray:
    """The pairs from which no loop that gains can be reached. No start may reach one."""
    every = np.ones(len(signals), bool)
    if not (signals > 0).any():
        return every
    component, inner = pairs.end_components(every)
    gaining = np.column_stack([_gaining(pairs, component, inner, signal) for signal in signals.T])
    if not gaining.any():
        return every
    graph = pairs.graph()
    if len(found := np.argwhere((gaining & reached(graph, initial > 0)[:, None]).T)):
        raise Endless(*found[0])
    return ~reaching(graph, gaining.any(axis=1))[pairs.owner]


def _gaining(
    pairs: Choices, component: np.ndarray, inner: np.ndarray, signal: np.ndarray
) -> np.ndarray:
    """For each end component that has a loop with a positive mean, some states on one."""
    count, own = component.max() + 1, component[pairs.owner[inner]]
    rises, falls = (largest_by(own, sign * signal[inner], count) > 0 for sign in (1, -1))
    gaining = pairs.having(inner & (signal > 0))
    if not (rises & falls).any():
        return gaining
    staying = Staying(pairs, component, inner)
    signal = signal[staying.pairs]
    first = staying.evaluate(staying.first_choice(signal), signal[:, None])
    best = staying.best_response(signal, abs(signal), first)
    on_loop = (best.stay.chain.classes >= 0) & (signal[best.stay.choice] > 0)
    gains = (best.gains > 64 * best.rounding)[staying.component] & on_loop
    gaining[staying.states] &= gains | ~falls[staying.component]
    return gaining


def require_an_end(
    pairs: Choices, signals: np.ndarray, initial: np.ndarray, ends: np.ndarray
) -> None:
    """`ends` is whether some policy is sure to end from each state."""
    if ends[initial > 0].all():
        return
    start, graph = int(((initial > 0) & ~ends).argmax()), pairs.graph()
    trapped = (
        reached(graph, np.arange(pairs.states) == start) & (closed_classes(graph) >= 0) & ~ends
    )
    pair, signal = np.unravel_index(
        (trapped[pairs.owner, None] * (1 + (signals < 0))).argmax(), signals.shape
    )
    raise Endless(int(signal), int(pairs.owner[pair]), start)
