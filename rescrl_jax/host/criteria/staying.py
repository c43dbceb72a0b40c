"""The best average reward in each end component, by policy iteration (Puterman 1994, 8.6).

Every state of a component can reach every other. So some best policy has one closed class in it,
and only such policies are tried: their mean, the *gain*, is the same from all its states.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rescrl_jax.host.iteration import MOST_ITERATIONS, Iteration
from rescrl_jax.markov.chain import Recurrence, best_by
from rescrl_jax.markov.graphs import closed_classes, largest_by, one_in_each_row, reaching
from rescrl_jax.markov.pairs import Pairs
from rescrl_jax.markov.systems import EPSILON, Systems

_TRACE = 1e-30
_QUICK_ITERATIONS = 8  # after which a bound may need a policy that mixes slowly
_WIDE_MARGIN = 1e-4  # of a signal's size, past which value iteration is tried for a bound
_MOST_BACKUPS = 256


class Stay:
    """A choice, and what it earns of some signals."""

    def __init__(self, choice: np.ndarray, chain: Recurrence, earned: np.ndarray) -> None:
        self.choice = choice
        self.chain = chain
        self.earned = earned

    @cached_property
    def gains(self) -> np.ndarray:
        """(component, signal)"""
        return self.chain.by_class(self.chain.stationary * self.earned)

    @cached_property
    def sizes(self) -> np.ndarray:
        """The gains of |signal|."""
        return self.chain.by_class(self.chain.stationary * abs(self.earned))

    @cached_property
    def biases(self) -> np.ndarray:
        """(state, signal)"""
        return self.chain.in_a_cycle(self.earned - self.chain.limit(self.earned))


class BestStay(NamedTuple):
    """By component."""

    bounds: np.ndarray  # rounding aside, no policy earns more
    rounding: np.ndarray
    choice: np.ndarray


class Staying(Iteration):
    """Its states and rows are those of the components, numbered anew."""

    backward_pass = None

    def __init__(self, model: Pairs, component: np.ndarray, inner: np.ndarray) -> None:
        self.is_inside = component >= 0
        self.pairs = np.flatnonzero(inner)
        self.component = component[self.is_inside]
        self.count = int(component.max()) + 1
        self.rows = model.within(self.is_inside, self.pairs)
        self.owner, self.states = self.rows.owner, self.rows.states
        self.transitions = self.rows.moves + one_in_each_row(
            self.owner, self.states, 1 - self.rows.leaving
        )
        self._systems = Systems(self.rows.graph)
        self.row_component = self.component[self.owner]
        self._last: tuple[np.ndarray, Recurrence] | None = None
        self._guess: np.ndarray | None = None

    def first_choice(self, signal: np.ndarray) -> np.ndarray:
        return self._settled(self.best(signal), signal)

    def chain(self, choice: np.ndarray) -> Recurrence:
        if self._last is None or not np.array_equal(choice, self._last[0]):
            steps = self.rows.take(choice)
            self._last = choice, Recurrence(steps, self._systems, self.component, self._guess)
        return self._last[1]

    def evaluate(self, choice: np.ndarray, signals: np.ndarray) -> Stay:
        """`signals` is (row, signal)."""
        return Stay(choice, self.chain(choice), signals[choice])

    def improve(
        self, signal: np.ndarray, weights: np.ndarray, stay: Stay, quick: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """A better choice, `quick` to mix if it can be, and the most that any would gain."""
        settled = self._settled if quick else self._unichain
        choice = stay.choice
        beyond = signal - (stay.gains @ weights)[self.row_component]
        sizes = 2 * (abs(stay.biases) @ weights + (stay.sizes @ weights)[self.component])
        work = 3 * stay.chain.cycle.work
        self._guess = stay.chain.stationary[:, 0]
        found = self.switches(beyond, stay.biases @ weights, sizes, choice, work)
        for better in found.choices if found else ():
            if found and ((better := settled(better, signal, stay)) != choice).any():
                return better, largest_by(self.component, found.leads, self.count)
        return choice, np.zeros(self.count)

    def _settled(
        self, choice: np.ndarray, signal: np.ndarray, old: Stay | None = None
    ) -> np.ndarray:
        """With one closed class in each component and, if it can be had, one metastable set.

        Such a set is almost absorbing, and two make a policy slow to evaluate. So the states that
        would take astronomically long to reach the best one are routed there.
        """
        choice = led = self._unichain(choice, signal, old)
        for _ in range(3):
            if not (chain := self.chain(led)).cycle.is_slow:
                return led
            ones = np.ones((self.states, 1))
            visits = chain.leaky.roughly(ones, transpose=True)[:, 0]
            is_common = (
                visits >= 1e-6 * largest_by(self.component, visits, self.count)[self.component]
            )
            earned, steps = chain.leaky.roughly(np.column_stack([signal[led], ones])).T
            centres = best_by(self.component, np.where(is_common, earned / steps, -np.inf))
            visits = chain.leaky.roughly(np.bincount(centres, minlength=self.states)[:, None])[:, 0]
            routes = self.rows.routes(visits >= 0.999 * visits[centres][self.component])
            led = self._unichain(np.where(routes >= 0, routes, led), signal)
        return choice

    def _unichain(
        self, choice: np.ndarray, signal: np.ndarray, old: Stay | None = None
    ) -> np.ndarray:
        """Keep each component's best closed class, and lead the other states to it.

        A class that only ties with the old one is undone, or the two could take turns for ever.
        """
        chain = self.chain(choice)
        classes = closed_classes(chain.steps.moves)
        closed = chain.is_closed
        if classes.max() + 1 == self.count:
            return choice
        steps = self.rows.within(closed, choice[closed])
        scores = np.full(self.states, -np.inf)
        was_closed = old.chain.is_closed if old else np.zeros(self.states, bool)
        earned = (signal[choice] + 1e-13 * was_closed * abs(signal[choice]))[closed, None]
        scores[closed] = Recurrence(steps, Systems(steps.graph)).limit(earned)[:, 0]
        best = best_by(self.component, scores)
        kept = classes == classes[best][self.component]
        if old:
            stays = was_closed[best][self.component]
            choice = np.where(stays & ~reaching(chain.steps.moves, kept), old.choice, choice)
        return self._led_to(kept, choice, preferred=True)

    def _led_to(
        self, targets: np.ndarray, choice: np.ndarray, preferred: bool | np.ndarray
    ) -> np.ndarray:
        routes = self.rows.routes(reaching(self.rows.moves[choice], targets), preferred=preferred)
        return np.where(routes >= 0, routes, choice)

    def repaired(self, choice: np.ndarray, spare: ArrayLike, mass: np.ndarray) -> np.ndarray:
        """As `Program.repaired`."""
        is_closed = closed_classes(self.rows.moves[choice]) >= 0
        centres = best_by(self.component, mass + _TRACE * is_closed)
        return self._led_to(
            np.bincount(centres, minlength=self.states) > 0, choice, self.among(choice, spare)
        )

    def best_response(
        self, signal: np.ndarray, sizes: np.ndarray, choice: np.ndarray, enough: float = 0
    ) -> BestStay:
        """For one signal by row, whose terms have these sizes. It is tight to `enough`."""
        is_wide = enough > _WIDE_MARGIN * sizes.max()
        if is_wide and (found := self._loosely(signal, sizes, choice, enough)):
            return found
        stay = self._iterate(signal, choice, np.full(self.count, enough / 2))
        gains, biases = stay.gains[:, 0], stay.biases[:, 0]
        if stay.chain.cycle.is_slow:
            of_sizes = self.evaluate(stay.choice, sizes[:, None])
            terms = of_sizes.chain.in_a_cycle(
                of_sizes.earned + of_sizes.chain.limit(of_sizes.earned)
            )[:, 0]
            if self.is_clearly_best(
                signal - gains[self.row_component], biases, terms, of_sizes.choice
            ):
                return BestStay(gains, 64 * EPSILON * of_sizes.gains[:, 0], stay.choice)
        shaped, noise = self.rows.reshaped(signal, sizes, biases, stay.choice)
        shaped -= gains[self.row_component]
        stay = self._iterate(shaped, stay.choice, np.maximum(1e-13 * stay.sizes[:, 0], enough))
        # Whatever the biases are, no policy's mean passes the largest one-step gain over them.
        biases, further = stay.biases[:, 0], stay.gains[:, 0]
        shaped_noise = EPSILON * (abs(shaped) + 2 * self.rows.leaving * abs(biases)[self.owner])
        leads = shaped - further[self.row_component] + self.rows.drift(biases) - 4 * shaped_noise
        # Where rounding blurs a lead by more than this fraction of a gain, it is not tolerated.
        # The policy's own pairs have none: its stationary distribution accounts for them.
        blur = 4 * (noise + 2 * shaped_noise)
        blur[stay.choice] = 0
        leads += blur * (blur > 1e-11 * (sizes + abs(gains[self.row_component])))
        shortfalls = np.maximum(largest_by(self.row_component, leads, self.count), 0)
        noises = stay.chain.stationary[:, 0] * (noise + 4 * shaped_noise)[stay.choice]
        return BestStay(gains + further + shortfalls, stay.chain.by_class(noises), stay.choice)

    def _loosely(
        self, signal: np.ndarray, sizes: np.ndarray, choice: np.ndarray, enough: float
    ) -> BestStay | None:
        """Value iteration's bound (Odoni 1969), if it comes within `enough` of this choice.

        It evaluates no other policy, and those on the way to the best one may mix slowly.
        """
        values = np.zeros(self.states)
        gains = self.evaluate(choice, signal[:, None]).gains[:, 0]
        for _ in range(_MOST_BACKUPS):
            change = self.most(self.backup(values, signal)) - values
            if (change <= gains[self.component] + enough / 2).all():
                shaped, noise = self.rows.reshaped(signal, sizes, values, choice)
                bounds = largest_by(self.row_component, shaped + 8 * noise, self.count)
                return BestStay(bounds, EPSILON * abs(bounds), choice)
            values += change / 2  # half steps settle on a periodic chain too
        return None

    def _iterate(self, signal: np.ndarray, choice: np.ndarray, enough: np.ndarray) -> Stay:
        for done in range(MOST_ITERATIONS):
            stay = self.evaluate(choice, signal[:, None])
            choice, shortfalls = self.improve(
                signal, np.ones(1), stay, quick=done < _QUICK_ITERATIONS
            )
            if (shortfalls <= enough).all():
                break
        return stay
