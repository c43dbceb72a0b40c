"""A stochastic policy, as a choice and the flows in the few states that depart from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rescrl_jax.host.master import Master
from rescrl_jax.host.program import Policy, Program

Members = list[tuple[float, np.ndarray]]  # a mixture's weights and choices


@dataclass
class Vertex:
    """In the states that own some of `pairs`, they have all the flow. Others follow `choice`.

    It is not always a vertex of the linear program, as a curved cost can stop inside a face.
    """

    program: Program
    choice: np.ndarray
    pairs: np.ndarray
    flows: np.ndarray

    @classmethod
    def of(
        cls, program: Program, choice: np.ndarray, pairs: np.ndarray, flows: np.ndarray
    ) -> "Vertex":
        """Pairs may repeat. Each state's choice becomes its first pair with the most flow."""
        pairs, first, group = np.unique(pairs, return_index=True, return_inverse=True)
        flows = np.bincount(group, flows, len(pairs))
        choice = choice.copy()
        order = np.lexsort((-first, flows))
        choice[program.owner_of(pairs[order])] = pairs[order]
        return cls(program, choice, pairs[flows > 0], flows[flows > 0])

    def as_basis(self, spare: ArrayLike, visits: Callable[[], np.ndarray]) -> "Vertex":
        """With a choice that can be evaluated. `visits()` are needed if others have to change."""
        listed = self.program.owner_of(self.pairs)
        mass = np.bincount(listed, self.flows, len(self.choice))
        choice = self.program.repaired(self.choice, np.append(self.pairs, spare), mass)
        changed = np.setdiff1d(np.flatnonzero(choice != self.choice), listed)
        pairs = np.append(self.pairs, self.choice[changed])
        flows = np.append(self.flows, visits()[changed] if len(changed) else ())
        kept = flows > 1e-14 * np.isin(pairs, self.choice[changed]) * flows.max(initial=0)
        return Vertex(self.program, choice, pairs[kept], flows[kept])

    def departures(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The pairs that are not of the choice, with their flows and their shares of a state's."""
        owner = self.program.owner_of(self.pairs)
        shares = self.flows / np.bincount(owner, self.flows)[owner]
        others = self.choice[owner] != self.pairs
        return self.pairs[others], self.flows[others], shares[others]

    def visits(self, policy: Policy) -> np.ndarray:
        """By state, where `policy` is the choice."""
        pairs, flows, _ = self.departures()
        if not len(pairs):
            return policy.visits
        inflow = policy.initial + flows @ self.program.inflows(pairs)
        departing = np.bincount(self.program.owner_of(pairs), flows, len(self.choice))
        return policy.flows(inflow[:, None], error=1e-6)[:, 0].clip(0) + departing

    def peeled(self) -> Members | None:
        """The same flows as a mixture of choices (Feinberg and Rothblum 2012), if there is one.

        Each choice takes a departure wherever one is left, and as much weight as uses one up.
        """
        program = self.program
        pairs, flows, _ = self.departures()
        members: Members = []
        left = 1.0  # of the weight
        while len(pairs) and left > 1e-14:
            choice = self.choice.copy()
            owner = program.owner_of(pairs)
            choice[owner] = pairs
            choice = program.repaired(
                choice, spare=self.choice[owner], mass=1e-40 * (choice != self.choice)
            )
            visits = program.evaluate(choice).visits[owner] * (choice[owner] == pairs)
            if not visits.any():  # they are a loop, unless they are only rounding
                if flows.max() > 1e-9 * self.flows.max():
                    return None
                break
            shares = np.divide(flows, visits, out=np.full(len(pairs), np.inf), where=visits > 0)
            weight = min(shares.min(), left)
            members.append((weight, choice))
            left = left - weight
            kept = shares > weight * (1 + 1e-13)
            pairs, flows = pairs[kept], (flows - weight * visits)[kept]
        return [*members, (left, self.choice)] if left > 1e-14 else members


class Optimum(NamedTuple):
    """What a search ends with."""

    vertex: Vertex
    policy: Policy  # a best response to its multipliers
    totals: np.ndarray
    sizes: np.ndarray
    prices: np.ndarray  # (1, λ), or (0, λ) if the hard constraints cannot be met
    relaxation: np.ndarray
    is_tight: np.ndarray  # (constraint,)
    members: Callable[[], Members | None]  # a mixture with the same totals, if there is one

    @classmethod
    def of(
        cls, vertex: Vertex, policy: Policy, master: Master, members: Callable[[], Members | None]
    ) -> "Optimum":
        return cls(
            vertex=vertex,
            policy=policy,
            totals=master.totals,
            sizes=master.tableau.total_sizes(),
            prices=master.prices,
            relaxation=master.relaxation,
            is_tight=master.is_tight,
            members=members,
        )
