"""A randomised policy, as a choice and the flows in the few states that depart from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rescrl_jax.host.master import Master
from rescrl_jax.host.program import Policy, Program


@dataclass
class Vertex:
    """In the states that own some of `pairs`, they have all the flow. Others follow `choice`."""

    program: Program
    choice: np.ndarray
    pairs: np.ndarray
    flows: np.ndarray

    @classmethod
    def of(cls, program: Program, choice: np.ndarray, pairs: np.ndarray, flows: Any) -> "Vertex":
        """Pairs may repeat. Each state's choice becomes its first pair with the most flow."""
        pairs, first, group = np.unique(pairs, return_index=True, return_inverse=True)
        flows, choice = np.bincount(group, flows, len(pairs)), choice.copy()
        order = np.lexsort((-first, flows))
        choice[program.owner_of(pairs[order])] = pairs[order]
        return cls(program, choice, pairs[flows > 0], flows[flows > 0])

    def as_basis(self, spare: Any, visits: Callable[[], np.ndarray]) -> "Vertex":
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
        shares, others = (
            self.flows / np.bincount(owner, self.flows)[owner],
            self.choice[owner] != self.pairs,
        )
        return self.pairs[others], self.flows[others], shares[others]

    def visits(self, policy: Policy) -> np.ndarray:
        """By state, where `policy` is the choice."""
        pairs, flows, _ = self.departures()
        if not len(pairs):
            return policy.visits
        inflow = policy.initial + flows @ self.program.inflows(pairs)
        own = np.bincount(self.program.owner_of(pairs), flows, len(self.choice))
        return policy.flows(inflow[:, None], 1e-6)[:, 0].clip(0) + own

    def peeled(self) -> list[tuple[float, np.ndarray]] | None:
        """The same flows as a mixture of choices (Feinberg and Rothblum 2012), if there is one.

        Each choice takes a departure wherever one is left, and as much weight as uses one up.
        """
        program, (pairs, flows, _), members, left = self.program, self.departures(), [], 1.0
        while len(pairs) and left > 1e-14:
            choice, owner = self.choice.copy(), program.owner_of(pairs)
            choice[owner] = pairs
            choice = program.repaired(choice, self.choice[owner], 1e-40 * (choice != self.choice))
            visits = program.evaluate(choice).visits[owner] * (choice[owner] == pairs)
            if not visits.any():  # they are a loop, unless they are only rounding
                if flows.max() > 1e-9 * self.flows.max():
                    return None
                break
            shares = np.divide(flows, visits, out=np.full(len(pairs), np.inf), where=visits > 0)
            members.append((weight := min(shares.min(), left), choice))
            kept, left = shares > weight * (1 + 1e-13), left - weight
            pairs, flows = pairs[kept], (flows - weight * visits)[kept]
        return [*members, (left, self.choice)] if left > 1e-14 else members


class Optimum(NamedTuple):
    """What a search ends with."""

    vertex: Vertex
    policy: Policy  # that is best at its prices
    totals: np.ndarray
    sizes: np.ndarray
    prices: np.ndarray  # (1, λ), or (0, λ) if the hard limits cannot be met
    relaxation: np.ndarray
    is_tight: np.ndarray  # (constraint,)
    members: Any  # a function that gives weights and choices with the same totals, or None

    @classmethod
    def of(cls, vertex: Vertex, policy: Policy, master: Master, members: Any) -> "Optimum":
        point = master.prices, master.relaxation, master.is_tight
        return cls(vertex, policy, master.totals, master.tableau.total_sizes(), *point, members)
