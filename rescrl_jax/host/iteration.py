"""The improvement step of policy iteration, which all but the finite horizon share."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rescrl_jax.host.backward import BackwardPass, levels_of
from rescrl_jax.host.pairs import Choices
from rescrl_jax.host.product import Product
from rescrl_jax.host.systems import EPSILON

MOST_ITERATIONS = 300
_STATES_FOR_LEVELS = 2000


class Switches(NamedTuple):
    choices: list[np.ndarray]  # after many backups, and after one step of policy iteration
    leads: np.ndarray  # (state,) what the best pair gains in one step, or 0 if that is rounding


class Iteration(Choices):
    ahead: Any  # (pair, state) what a unit of flow through it brings to each

    @cached_property
    def backup(self) -> Product:
        return Product(self.ahead)

    @cached_property
    def backward_pass(self) -> BackwardPass | None:
        ends = self.states >= _STATES_FOR_LEVELS and (np.diff(self.ahead.indptr) <= 1).any()
        levels = levels_of(self, self.ahead) if ends else None
        return BackwardPass(self, self.ahead, levels) if levels else None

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
        a loop. Backups then go on for about `work` nanoseconds, from `floor` where some
        policy is known to reach that. They carry news across many states, where a switch carries
        it across one.
        """
        q = self.backup(values, signal)
        most, current = self.most(q), q[choice]
        noise = 4 * EPSILON * sizes + abs(current - values)
        if not (better := most - current > noise).any():
            return None
        first, leads = np.where(better, self.best(q, most), choice), better * (most - values)
        further, values = first, most if floor is None else np.maximum(most, floor)
        each = 8e3 + self.ahead.nnz + 3 * len(signal) + getattr(self.backward_pass, "work", 0)
        budget, stretch = max(work / each, 2 * bool(self.backward_pass)), 2
        while budget >= stretch:
            for _ in range(stretch):
                values = self.backward_pass(values, signal) if self.backward_pass else values
                values = self.most(q := self.backup(values, signal))
            if not (changed := values - q[further] > noise + 8 * EPSILON * abs(values)).any():
                break
            further = np.where(changed, self.best(q, values), further)
            budget, stretch = budget - stretch, 2 * stretch
        return Switches([own for own in (further, first) if (own != choice).any()], leads)

    def is_clearly_best(self, signal: Any, values: Any, sizes: Any, choice: np.ndarray) -> bool:
        """Whether every other pair is worse, by more than the rounding of values of these sizes."""
        errors = 256 * EPSILON * sizes
        gains = self.backup(values + errors, signal) - (values - errors)[self.owner]
        return bool((np.delete(gains, choice) < 0).all())
