"""The improvement step of policy iteration, which all but the finite horizon share."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from rescrl_jax.host.backward import BackwardPass, levels_of
from rescrl_jax.markov.pairs import PairsByState
from rescrl_jax.markov.product import ThreadedProduct
from rescrl_jax.markov.systems import EPSILON

MOST_ITERATIONS = 300
_STATES_FOR_LEVELS = 2000


class Switches(NamedTuple):
    choices: list[np.ndarray]  # after many backups, and after one step of policy iteration
    leads: np.ndarray  # (state,) what the best pair gains in one step, or 0 if that is rounding


class Iteration(PairsByState):
    transitions: csr_array  # (pair, state) times any discount

    @cached_property
    def backup(self) -> ThreadedProduct:
        return ThreadedProduct(self.transitions)

    @cached_property
    def backward_pass(self) -> BackwardPass | None:
        ends = self.states >= _STATES_FOR_LEVELS and (np.diff(self.transitions.indptr) <= 1).any()
        levels = levels_of(self, self.transitions) if ends else None
        return BackwardPass(self, self.transitions, levels) if levels else None

    def switches(
        self,
        signal: np.ndarray,
        values: np.ndarray,
        sizes: np.ndarray,
        choice: np.ndarray,
        work: float,
        floor: np.ndarray | None = None,
    ) -> Switches | None:
        """Better choices than one with these values (Howard 1960), or None if there are none.

        A pair is kept unless another beats it by more than its state's error. So a tie never starts
        a loop. Backups then continue for about `work` nanoseconds, from `floor` where some
        policy is known to reach that. These extra Bellman backups spread values faster (modified
        policy iteration).
        """
        q = self.backup(values, signal)
        most = self.most(q)
        current = q[choice]
        noise = 4 * EPSILON * sizes + abs(current - values)
        if not (better := most - current > noise).any():
            return None
        greedy = np.where(better, self.best(q, most), choice)
        leads = better * (most - values)

        further = greedy
        values = most if floor is None else np.maximum(most, floor)
        pass_work = getattr(self.backward_pass, "work", 0)
        backup_work = 8e3 + self.transitions.nnz + 3 * len(signal) + pass_work
        budget = max(work / backup_work, 2 * bool(self.backward_pass))
        backups = 2  # doubled for as long as the choice keeps changing
        while budget >= backups:
            for _ in range(backups):
                if self.backward_pass:
                    values = self.backward_pass(values, signal)
                q = self.backup(values, signal)
                values = self.most(q)
            changed = values - q[further] > noise + 8 * EPSILON * abs(values)
            if not changed.any():
                break
            further = np.where(changed, self.best(q, values), further)
            budget -= backups
            backups *= 2
        return Switches([new for new in (further, greedy) if (new != choice).any()], leads)

    def is_clearly_best(
        self, signal: np.ndarray, values: np.ndarray, sizes: np.ndarray, choice: np.ndarray
    ) -> bool:
        """Whether every other pair is worse, by more than the rounding of values of these sizes."""
        errors = 256 * EPSILON * sizes
        gains = self.backup(values + errors, signal) - (values - errors)[self.owner]
        return bool((np.delete(gains, choice) < 0).all())
