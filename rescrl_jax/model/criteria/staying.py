"""The best mean per step inside each end component, by policy iteration.

Every state of a component can reach every other. So some best policy has one closed class in it,
and only such policies are tried: their mean, the *gain*, is the same from all its states.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from rescrl_jax.linalg.graphs import closed_classes, largest_by, reaching
from rescrl_jax.linalg.host import EPSILON
from rescrl_jax.linalg.host_chain import Chain, Systems
from rescrl_jax.linalg.host_choices import Choices
from rescrl_jax.linalg.host_product import Product
from rescrl_jax.model.criteria.improvement import MOST_ITERATIONS, reshaped, switches


class Stay(NamedTuple):
    choice: np.ndarray  # (state,)
    chain: Chain
    gains: np.ndarray  # (component, signal)
    sizes: np.ndarray  # (component, signal) the gains of |signal|
    errors: np.ndarray  # (component, signal) the mean residual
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

    def first_choice(self, signal: np.ndarray) -> np.ndarray:
        return self._with_one_class(self.rows.best(signal), self.rows.most(signal))

    def evaluate(self, choice: np.ndarray, signals: np.ndarray, near: Stay | None = None) -> Stay:
        """`signals` is (row, signal)."""
        if near is not None and np.array_equal(choice, near.choice):
            chain = near.chain
        else:
            chain = Chain(self.rows.take(choice), self._systems, self.component)
        biases = chain.deviation(earned := signals[choice])
        gains, sizes, errors = class_means(chain, earned, biases)
        return Stay(choice, chain, gains, sizes, errors, biases)

    def improve(
        self, signal: np.ndarray, weights: np.ndarray, stay: Stay
    ) -> tuple[np.ndarray, np.ndarray]:
        """A better choice, and by component the most that any choice would gain."""
        signal, choice = signal - (stay.gains @ weights)[self._row_component], stay.choice
        sizes = abs(stay.biases) @ weights + (stay.sizes @ weights)[self.component]
        values, work = stay.biases @ weights, stay.chain.system.work
        if found := switches(self.rows, self._ahead, signal, values, sizes, choice, work):
            shortfalls = largest_by(self.component, found.leads, self.count)
            for better, growth in ((found.further, found.growth), (found.first, found.leads)):
                if ((better := self._with_one_class(better, growth)) != choice).any():
                    return better, shortfalls
        return choice, np.zeros(self.count)

    def _with_one_class(self, choice: np.ndarray, growth: np.ndarray) -> np.ndarray:
        """Keep each component's closed class whose values grow fastest, and lead the rest to it."""
        moves = self.rows.moves[choice]
        classes = closed_classes(moves)
        if classes.max() + 1 == self.count:
            return choice
        members = np.flatnonzero(classes >= 0)
        means = np.bincount(classes[members], growth[members]) / np.bincount(classes[members])
        members = members[np.argsort(means[classes[members]], kind="stable")]
        kept = np.zeros(self.count, int)
        kept[self.component[members]] = classes[members]
        routes = self.rows.routes(reaching(moves, classes == kept[self.component]))
        return np.where(routes >= 0, routes, choice)

    def best_response(self, signal: np.ndarray, sizes: np.ndarray, near: Stay) -> BestStay:
        """For one signal by row, whose terms have these sizes."""
        stay = self._iterate(signal, near, np.zeros(self.count))
        gains, enough = stay.gains[:, 0], 1e-13 * stay.sizes[:, 0]
        shaped, noise = reshaped(self.rows, signal, sizes, stay.biases[:, 0], stay.choice)
        shaped -= gains[self._row_component]
        stay = self._iterate(shaped, stay, enough)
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


def class_means(chain: Chain, earned: np.ndarray, biases: np.ndarray) -> tuple[np.ndarray, ...]:
    """By closed class, the means of what is earned, of its size, and of the equations' residual."""
    law = chain.stationary
    gains = chain.by_class(law * earned)
    residual = earned - gains[chain.classes] + chain.steps.drift(biases)
    means = chain.by_class(law * np.hstack([residual, abs(earned), abs(residual)]))
    corrections, sizes, errors = np.hsplit(means, 3)
    return gains + np.where(sizes > 0, corrections, 0), sizes, errors
