"""Choosing how to move until a stop, in a model whose end components are each one node.

Inside an end component a policy can get anywhere for nothing. So all that matters is by which pair
it leaves, or that it stops there. Here a *choice* is one row for each node: a pair, or its stop.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from rescrl_jax.host.chain import LONGEST, Chain, Systems
from rescrl_jax.host.graphs import reached, reaching
from rescrl_jax.host.improvement import MOST_ITERATIONS, reshaped, switches
from rescrl_jax.host.model import BestResponse
from rescrl_jax.host.pairs import Choices
from rescrl_jax.host.product import Product
from rescrl_jax.host.systems import EPSILON


class Route(NamedTuple):
    choice: np.ndarray  # (node,)
    chain: Chain
    values: np.ndarray  # (node, signal)
    moves: np.ndarray  # (node,) expected before the stop


class Stopping:
    """Args:
    model: the pairs of the original states.
    component: (state,) its component, in which a policy may stop, or −1.
    inner: (pair,) whether it stays inside its component.
    usable: (pair,) whether it may be taken otherwise. Each state needs a way to a stop.
    initial: (state,)
    """

    def __init__(
        self,
        model: Choices,
        component: np.ndarray,
        inner: np.ndarray,
        usable: np.ndarray,
        initial: np.ndarray,
    ) -> None:
        self._model, self._inner, self.stops = model, inner, int(component.max()) + 1
        # The components come first, so that each one's node has its number.
        self.node = np.where(component < 0, self.stops + np.cumsum(component < 0) - 1, component)
        nodes, pairs = int(self.node.max()) + 1, np.flatnonzero(usable & ~inner)
        moves = model.moves[pairs]
        parts = moves.data, self.node[moves.indices], np.pad(moves.indptr, (self.stops, 0))
        merged = scipy.sparse.csr_array(parts, (self.stops + len(pairs), nodes))
        merged.sum_duplicates()
        owner = np.append(np.arange(self.stops), self.node[model.owner[pairs]])
        every = Choices.of(merged, owner, 1.0 * (np.arange(len(owner)) < self.stops))
        order = np.argsort(owner, kind="stable")
        order = order[every.leaving[order] > 0]
        # A row is repeated until it leaves its node, so it stands for this many steps.
        self._repeats = 1 / every.leaving[order]
        moves = scipy.sparse.diags_array(self._repeats, format="csr") @ every.moves[order]
        self.rows = Choices(moves, owner[order], every.ending[order])
        self._pair = np.append(np.full(self.stops, -1), pairs)[order]  # −1 for a stop
        self._stop_rows = np.flatnonzero(self._pair < 0)
        self.initial = np.bincount(self.node, initial, nodes)
        self.is_reached = reached(self.rows.graph(), self.initial > 0)
        self._systems, self._ahead = Systems(self.rows), Product(moves)

    def while_moving(self, by_pair: np.ndarray) -> np.ndarray:
        """By row, what the pairs earn. A stop earns nothing."""
        return (by_pair[self._pair].T * np.where(self._pair < 0, 0, self._repeats)).T

    def on_stopping(self, by_component: np.ndarray) -> np.ndarray:
        """By row, what the stops earn. A pair earns nothing."""
        earned = np.zeros((len(self._pair), *by_component.shape[1:]))
        earned[self._stop_rows] = by_component
        return earned

    def first_choice(self) -> np.ndarray:
        choice = self.rows.routes(np.arange(self.rows.states) < self.stops)
        choice[: self.stops] = self._stop_rows
        return choice

    def evaluate(self, choice: np.ndarray, signals: np.ndarray, near: Route | None = None) -> Route:
        """`signals` is (row, signal)."""
        is_same = near is not None and np.array_equal(choice, near.choice)
        chain = near.chain if near and is_same else Chain(self.rows.take(choice), self._systems)
        found = chain.solve(np.column_stack([signals[choice], np.ones(len(choice))]))
        return Route(choice, chain, found[:, :-1], found[:, -1])

    def is_sound(self, route: Route) -> bool:
        """Whether it ends soon enough for its values to be known."""
        return bool(0 < self.initial @ route.moves < LONGEST)

    def improve(
        self, signal: np.ndarray, weights: np.ndarray, route: Route, floor: np.ndarray | None = None
    ) -> tuple[np.ndarray, float]:
        """A better choice that is sure to stop, and about how much the best one would gain."""
        values, sizes, choice = route.values @ weights, abs(route.values) @ weights, route.choice
        work = route.chain.system.work
        found = switches(self.rows, self._ahead, signal, values, sizes, choice, work, floor)
        if found is None:
            return choice, 0.0
        shortfall = found.leads[self.is_reached].max() * route.moves[self.is_reached].max()
        for better in (found.further, found.first):
            # Where the new choice would never stop, the old one is kept.
            stops = reaching(self.rows.moves[better], self._pair[better] < 0)
            if (stops & (better != choice)).any():
                return np.where(stops, better, choice), shortfall
        return choice, 0.0

    def best_response(self, signal: np.ndarray, sizes: np.ndarray, near: Route) -> BestResponse:
        """For one signal by row, whose terms have these sizes."""
        one, route = np.ones(1), self.evaluate(near.choice, signal[:, None], near)
        for _ in range(MOST_ITERATIONS):
            if (choice := self.improve(signal, one, route)[0]) is route.choice:
                break
            route = self.evaluate(choice, signal[:, None])
        values, is_sound = route.values[:, 0], self.is_sound(route)
        shaped, noise = reshaped(self.rows, signal, sizes, values, route.choice)
        both, first = np.column_stack([shaped, noise]), np.eye(2)[0]
        best = route = self.evaluate(route.choice, both, route)
        lifts, quiet = route.values[:, 1] + EPSILON * abs(values), 0
        for _ in range(MOST_ITERATIONS):
            # Ties can go on changing for long. Two rounds that gain only rounding end it.
            if quiet == 2 or (choice := self.improve(shaped, first, route)[0]) is route.choice:
                break
            last, route = route, self.evaluate(choice, both)
            gains = (route.values - last.values)[:, 0] - 16 * lifts
            if (gains[self.is_reached] > 1e-18 * abs(values[self.is_reached]).max()).any():
                best, quiet = route, -1
            quiet += 1
        else:
            is_sound = False
        lift = 2 * self.initial @ np.maximum(lifts, best.values[:, 1])
        most = self.initial @ (values + np.maximum(route.values, best.values)[:, 0]) + lift
        return BestResponse(most if is_sound else np.inf, lift, best.choice)

    def pairs_of(self, choice: np.ndarray, staying: np.ndarray) -> np.ndarray:
        """A pair for each original state. Where the choice stops, it is that of `staying`."""
        model, taken = self._model, self._pair[choice]
        pairs, exits = staying.copy(), taken[taken >= 0]
        pairs[model.owner[exits]] = exits
        left = self._inner & (taken[self.node] >= 0)[model.owner]
        routes = model.routes(model.having(exits), left)
        return np.where(routes >= 0, routes, pairs)
