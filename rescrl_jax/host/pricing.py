"""Choosing the actions that a round of the simplex method may switch to."""

from dataclasses import dataclass

import numpy as np

from rescrl_jax.host.discounted import DiscountedOnHost, Evaluated
from rescrl_jax.host.master import Master
from rescrl_jax.host.tableau import Tableau

_SMALL_EFFECT = 1e-3  # as a share of the rivals' own, so that the next tableau can correct it


@dataclass
class Vertex:
    """A policy that takes `actions`, but for the chances of a few other pairs."""

    actions: np.ndarray  # (state,)
    pairs: np.ndarray
    chances: np.ndarray
    prices: np.ndarray  # (1, λ), at which it is about the best
    relaxation: np.ndarray

    @classmethod
    def of(cls, flows: np.ndarray, prices: np.ndarray, relaxation: np.ndarray) -> "Vertex":
        """From (action, state) flows, which are not all 0 in any state."""
        actions, chances = flows.argmax(axis=0), flows / flows.sum(axis=0)
        chances[actions, np.arange(len(actions))] = 0
        pairs = np.flatnonzero(chances > 1e-6)
        return cls(actions, pairs, chances.ravel()[pairs], prices, relaxation)

    def moved_to(self, master: Master) -> "Vertex":
        """With the flows of the master's tableau in the states that it covers."""
        tableau, used = master.tableau, master.tableau.point > 0
        pairs = np.concatenate([tableau.basic_names, tableau.names[used]])
        flows = np.concatenate([tableau.values()[0], tableau.point[used]])
        # A state with no flow takes its basic action, which is the best there at these prices.
        order = np.argsort(-flows, kind="stable")
        pairs, flows, actions = pairs[order], flows[order], self.actions.copy()
        action, state = np.divmod(pairs, len(actions))
        _, main, group = np.unique(state, return_index=True, return_inverse=True)
        actions[state[main]] = action[main]
        others = flows > 0
        others[main] = False
        chances = flows[others] / np.bincount(group, flows)[group[others]]
        return Vertex(actions, pairs[others], chances, master.prices, master.relaxation)

    def table(self, actions: int) -> np.ndarray:
        table = np.zeros((len(self.actions), actions))
        action, state = np.divmod(self.pairs, len(self.actions))
        table[np.arange(len(table)), self.actions] = 1
        table[state, action] = self.chances
        np.subtract.at(table, (state, self.actions[state]), self.chances)
        return table


def capacity(model: DiscountedOnHost, policy: Evaluated) -> int:
    """How many new rivals a round takes: what can be solved for in a factorisation's time."""
    if policy.system.iterates:
        return 5 * model.num_signals
    return model.num_signals + min(int(policy.system.work / policy.system.solve_work), 64)


class Rivals:
    """The actions that a vertex does not take, seen from a policy at or near it."""

    def __init__(self, model: DiscountedOnHost, policy: Evaluated, vertex: Vertex) -> None:
        self._model, self._policy, self._vertex = model, policy, vertex
        # An action in a state that is not visited now may yet be needed.
        self._visits = policy.visits + 1e-9 * policy.visits.mean()
        # A limit with no price now may yet bind.
        prices, sizes = vertex.prices, policy.sizes
        self._limit_prices = (
            prices[1:] + 1e-3 * (prices @ sizes) / np.where(sizes > 0, sizes, np.inf)[1:]
        )

    def _effects(self, pairs: np.ndarray) -> np.ndarray:
        """How much a unit of flow through each pair moves the constraints, at their prices."""
        return abs(self._model.advantages(self._policy, pairs)[:, 1:]) @ self._limit_prices

    def _total_effects(self, pairs: np.ndarray) -> np.ndarray:
        return self._visits[pairs % self._model.states] * self._effects(pairs)

    def _promising(self, count: int) -> np.ndarray:
        """Of each state's next best action, those that would matter most if prices moved a bit."""
        model, vertex = self._model, self._vertex
        own = self._policy.values @ vertex.prices
        gains = (model.bellman_backup(model.mixed_signal(vertex.prices), own) - own).ravel()
        gains[model.pairs(vertex.actions)] = gains[vertex.pairs] = -np.inf
        pairs = model.pairs(gains.reshape(model.actions, -1).argmax(axis=0))
        pairs = pairs[np.isfinite(gains[pairs])]
        if not len(pairs):
            return pairs
        gain, effect = gains[pairs], self._effects(pairs)
        visits = self._visits[pairs % model.states]
        better = np.argsort(-visits * gain)[: min(count, np.count_nonzero(gain > 0))]
        # Rank the rest by their effect, discounted by how far prices must move to make them best.
        distance = np.maximum(-gain, 0) / np.maximum(effect, 1e-300)
        nearest = np.sort(distance[(visits > 1e-3 * visits.mean()) & (gain < 0)])[:count]
        near = np.clip(nearest.max(initial=0) / 10, 1e-12, 1)
        score = visits * effect / (1 + distance / near) ** 2
        score[better] = np.inf
        return pairs[np.argsort(-score)[: count + len(better) // 2]]

    def tableau(self, count: int) -> Tableau:
        """For the pairs in use and `count` more, at the vertex."""
        model, policy, vertex = self._model, self._policy, self._vertex
        used = np.argsort(-vertex.chances * self._total_effects(vertex.pairs))
        used = used[: 2 * (count + model.num_signals)]
        pairs, chances = np.append(vertex.pairs[used], self._promising(count)), vertex.chances[used]
        states, row_of = np.unique(pairs % model.states, return_inverse=True)
        diverted, visits = model.diverted(policy, pairs, states), policy.visits[states]
        tableau = Tableau(
            np.column_stack(
                [
                    np.vstack([diverted, model.advantages(policy, pairs).T]),
                    np.append(visits, policy.totals),
                ]
            ),
            sizes=abs(model.signals[pairs]) + 2 * abs(policy.values[pairs % model.states]),
            start_sizes=policy.sizes,
            reach=self._visits[pairs % model.states],
            names=pairs,
            basic_names=model.pairs(vertex.actions)[states],
        )
        # A pair's flow is its chance times all the flow through its state.
        rows = row_of[: len(chances)]
        through = chances[:, None] * (diverted[rows, : len(rows)] + (rows[:, None] == rows))
        flows = np.linalg.solve(np.eye(len(rows)) - through, chances * visits[rows])
        tableau.point[: len(rows)] = np.maximum(flows, 0)
        return tableau

    def _changes(self, better: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The states that would switch, and the pairs that they would switch to."""
        differs = better != self._vertex.actions
        differs[self._vertex.pairs % self._model.states] = False
        return differs.nonzero()[0], self._model.pairs(better)[differs]

    def take_unnoticed(self, better: np.ndarray) -> bool:
        """Switch to all the better actions if no total would notice, as in unvisited states."""
        states, pairs = self._changes(better)
        shifts = self._policy.visits[states] @ abs(self._model.advantages(self._policy, pairs))
        unnoticed = len(states) > 0 and bool((shifts <= 1e-14 * self._policy.sizes).all())
        if unnoticed:
            self._vertex.actions[states] = better[states]
        return unnoticed

    def take_small(self, better: np.ndarray, master: Master) -> None:
        """Switch to the better actions of least effect, as far as the next tableau can correct."""
        states, pairs = self._changes(better)
        effects, room = self._total_effects(pairs), self._total_effects(master.tableau.names).sum()
        order = np.argsort(effects)
        small = states[
            order[np.cumsum(effects[order]) <= _SMALL_EFFECT * room / self._model.num_signals**2]
        ]
        self._vertex.actions[small] = better[small]
