"""The best mean per step inside each end component, by policy iteration.

Every state of a component can reach every other. So some best policy has one closed class in it,
and only such policies are tried: their mean, the *gain*, is the same from all its states.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from rescrl_jax.host.chain import Chain, Systems
from rescrl_jax.host.graphs import closed_classes, largest_by, reaching
from rescrl_jax.host.improvement import MOST_ITERATIONS, reshaped, switches
from rescrl_jax.host.pairs import Choices
from rescrl_jax.host.product import Product
from rescrl_jax.host.systems import EPSILON

_EVALUATION = 3  # what finding a policy's gain and bias costs, in factorisations
_SLOW = 1e9  # steps' worth of bias


class Stay(NamedTuple):
    choice: np.ndarray  # (state,)
    chain: Chain
    gains: np.ndarray  # (component, signal)
    sizes: np.ndarray  # (component, signal) the gains of |signal|
    is_solved: np.ndarray  # (component,) whether it mixes quickly enough for them to be known
    biases: np.ndarray  # (state, signal)


class BestStay(NamedTuple):
    """By component."""

    gains: np.ndarray  # that the policy earns
    shortfalls: np.ndarray  # rounding aside, no policy earns more than this beyond them
    rounding: np.ndarray
    stay: Stay


class Staying:
    """Its states and rows are those of the components, numbered anew."""

    def __init__(self, model: Choices, component: np.ndarray, inner: np.ndarray) -> None:
        self.states, self.pairs = np.flatnonzero(component >= 0), np.flatnonzero(inner)
        self.component, self.count = component[self.states], int(component.max()) + 1
        number, moves = np.cumsum(component >= 0) - 1, model.moves[self.pairs]
        shape, owner = (len(self.pairs), len(self.states)), number[model.owner[self.pairs]]
        moves = scipy.sparse.csr_array((moves.data, number[moves.indices], moves.indptr), shape)
        self.rows = Choices(moves, owner, np.zeros(len(owner)))
        parts = 1 - self.rows.leaving, owner, np.arange(len(owner) + 1)
        self._ahead = Product(moves + scipy.sparse.csr_array(parts, shape))
        self._systems, self._row_component = Systems(self.rows), self.component[owner]
        self._split: set[int] = set()

    def first_choice(self, signal: np.ndarray) -> np.ndarray:
        return self._with_one_class(self.rows.best(signal), signal)

    def evaluate(self, choice: np.ndarray, signals: np.ndarray, near: Stay | None = None) -> Stay:
        """`signals` is (row, signal)."""
        if near is not None and np.array_equal(choice, near.choice):
            chain = near.chain
        else:
            chain = Chain(self.rows.take(choice), self._systems, self.component)
        biases = chain.deviation(earned := signals[choice])
        gains, sizes, errors = class_means(chain, earned, biases)
        is_solved: Any = ~too_slow(errors, sizes, earned).any(axis=1)
        return Stay(choice, chain, gains, sizes, is_solved, biases)

    def improve(
        self, signal: np.ndarray, weights: np.ndarray, stay: Stay
    ) -> tuple[np.ndarray, np.ndarray]:
        """A better choice, and by component the most that any choice would gain."""
        choice, beyond = stay.choice, signal - (stay.gains @ weights)[self._row_component]
        sizes = abs(stay.biases) @ weights + (stay.sizes @ weights)[self.component]
        values, work = stay.biases @ weights, _EVALUATION * stay.chain.system.work
        found = switches(self.rows, self._ahead, beyond, values, sizes, choice, work)
        is_slow = len(weights) > 1 and (abs(stay.biases) > _SLOW * stay.sizes[self.component]).any()
        is_split = not stay.is_solved.all() or (is_slow and not found)
        if is_split and ((apart := self._with_one_well(stay, values, signal)) != choice).any():
            return apart, np.full(self.count, np.inf)
        if not found:
            return choice, np.zeros(self.count)
        for better in (found.further, found.first):
            if ((better := self._with_one_class(better, signal, stay)) != choice).any():
                return better, largest_by(self.component, found.leads, self.count)
        return choice, np.zeros(self.count)

    def _best_by_component(self, scores: np.ndarray) -> np.ndarray:
        """A state with the highest score in each."""
        is_best = scores == largest_by(self.component, scores, self.count)[self.component]
        best = np.zeros(self.count, int)
        best[self.component[is_best]] = np.flatnonzero(is_best)
        return best

    def _with_one_well(self, stay: Stay, values: np.ndarray, signal: np.ndarray) -> np.ndarray:
        """Lead to the best region the states that would take astronomically long to get there.

        Two regions can each hold a policy for ever, in all but name. Its totals then cannot be
        found, but those of a policy for one region can. This is tried once for each policy and mix.
        """
        if (key := hash((stay.choice.tobytes(), signal.tobytes()))) in self._split:
            return stay.choice
        self._split.add(key)
        law = stay.chain.stationary[:, 0]
        is_common = law >= 1e-6 * largest_by(self.component, law, self.count)[self.component]
        centres = self._best_by_component(np.where(is_common, values, -np.inf))
        visits = stay.chain.visits_in_time(centres)
        routes = self.rows.routes(visits >= 0.999 * visits[centres][self.component])
        return self._with_one_class(np.where(routes >= 0, routes, stay.choice), signal)

    def _with_one_class(
        self, choice: np.ndarray, signal: np.ndarray, old: Stay | None = None
    ) -> np.ndarray:
        """Keep each component's best closed class, and lead the other states to it.

        A class that only ties with the old one is undone, or the two could take turns for ever.
        """
        steps = self.rows.take(choice)
        classes = closed_classes(steps.moves)
        if classes.max() + 1 == self.count:
            return choice
        closed = Chain(steps.only_from(classes >= 0), self._systems)
        law, earned = closed.stationary[:, 0], signal[choice]
        gains, sizes = (closed.by_class(law * own)[closed.classes] for own in (earned, abs(earned)))
        was_closed = old.chain.classes >= 0 if old else np.zeros(len(choice), bool)
        margins = 1e-13 * sizes
        best = self._best_by_component(
            np.where(classes >= 0, gains + was_closed * margins, -np.inf)
        )
        kept = classes == classes[best][self.component]
        if old:
            stays = was_closed[best][self.component]
            choice = np.where(stays & ~reaching(steps.moves, kept), old.choice, choice)
        routes = self.rows.routes(reaching(self.rows.moves[choice], kept))
        return np.where(routes >= 0, routes, choice)

    def best_response(
        self, signal: np.ndarray, sizes: np.ndarray, near: Stay, enough: float = 0
    ) -> BestStay:
        """For one signal by row, whose terms have these sizes. It is tight to `enough`."""
        stay = self._iterate(signal, near, np.full(self.count, enough / 2))
        gains = stay.gains[:, 0]
        shaped, noise = reshaped(self.rows, signal, sizes, stay.biases[:, 0], stay.choice)
        shaped -= gains[self._row_component]
        stay = self._iterate(shaped, stay, np.maximum(1e-13 * stay.sizes[:, 0], enough))
        # Whatever the biases are, no policy's mean passes the largest one-step gain over them.
        biases, further = stay.biases[:, 0], stay.gains[self._row_component, 0]
        own_noise = EPSILON * (abs(shaped) + 2 * self.rows.leaving * abs(biases)[self.rows.owner])
        leads = shaped - further + self.rows.drift(biases) - 4 * own_noise
        shortfalls = np.maximum(largest_by(self._row_component, leads, self.count), 0)
        noises = stay.chain.stationary[:, 0] * (noise + 4 * own_noise)[stay.choice]
        return BestStay(gains + stay.gains[:, 0], shortfalls, stay.chain.by_class(noises), stay)

    def _iterate(self, signal: np.ndarray, stay: Stay, enough: np.ndarray) -> Stay:
        stay = self.evaluate(stay.choice, signal[:, None], stay)
        for _ in range(MOST_ITERATIONS):
            choice, shortfalls = self.improve(signal, np.ones(1), stay)
            if (shortfalls <= enough).all():
                break
            stay = self.evaluate(choice, signal[:, None])
        return stay


def too_slow(errors: np.ndarray, sizes: np.ndarray, earned: np.ndarray) -> np.ndarray:
    """Whether a mean residual shows a class that mixes too slowly to be solved."""
    return errors > 1e-6 * sizes + 1e-18 * abs(earned).max(axis=0)


def class_means(chain: Chain, earned: np.ndarray, biases: np.ndarray) -> tuple[np.ndarray, ...]:
    """By closed class, the means of what is earned, of its size, and of the equations' residual."""
    law = chain.stationary
    gains = chain.by_class(law * earned)
    residual = earned - gains[chain.classes] + chain.steps.drift(biases)
    means = chain.by_class(law * np.hstack([residual, abs(earned), abs(residual)]))
    corrections, sizes, errors = np.hsplit(means, 3)
    return gains + np.where(sizes > 0, corrections, 0), sizes, errors
