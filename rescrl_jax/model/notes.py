"""A problem's metadata, which solvers do not read."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from rescrl_jax.model import checks
from rescrl_jax.model.constraints import Constraint
from rescrl_jax.model.criteria.choice import Chosen
from rescrl_jax.model.labels import Names


@dataclass(frozen=True, eq=False)
class Notes:
    """`replace` and saved files preserve it as a whole. Compiled code never sees it."""

    state_names: Names = None
    action_names: Names = None
    goal: str = "reward"
    sign: int = 1  # −1 if the reward is the negated objective
    # In continuous time, the constraints (and "reward") whose signals accrue per unit of time.
    accruing: frozenset[str] | None = None
    logged: np.ndarray | None = None  # (state, action) the number of logged steps
    # (state,) the candidate initial states, if no start was given. See `with_default_start`.
    may_start: np.ndarray | None = None
    chances: frozenset[str] = frozenset()  # the chance constraints made by `chance_limit`
    # The constraint that the latest chance constraint replaced, keyed by name.
    at_risk: Mapping[str, Constraint] = field(default_factory=dict)

    def __eq__(self, other: object) -> bool:
        """JAX compares notes to find a compiled program, which may give them back."""
        if not isinstance(other, Notes):
            return NotImplemented
        return self is other or all(
            _is_same(getattr(self, part.name), getattr(other, part.name))
            for part in dataclasses.fields(self)
        )

    def __hash__(self) -> int:
        return hash((self.goal, self.sign, self.accruing, self.chances))

    def require_criterion_kept(self, old: Chosen, new: Chosen) -> None:
        """Uniformised rates and chance constraints' counters are valid for only one criterion."""
        if self.accruing is not None and new.name != old.name:
            raise ValueError("the problem was built from rates for one criterion: build it again")
        if self.chances and (new.name, new.steps) != (old.name, old.steps):
            raise self.stale_counter("criterion or horizon")
        if self.chances and not checks.is_unchanged(new.discount, 1):
            raise self.stale_counter("discount")

    def stale_counter(self, changed: str) -> ValueError:
        return ValueError(
            f"the chance constraint on {min(self.chances)!r} tracks a running total in the state, "
            f"which would be wrong with another {changed}. Make the change first, and then call "
            "chance_limit."
        )


def require_restated(stale: Collection[str], to_long_run: bool, how: str) -> None:
    """Reject thresholds that would change their units along with the criterion."""
    if stale:
        total, rate = "a total", "a long-run average per step"
        old, new = (total, rate) if to_long_run else (rate, total)
        raise ValueError(
            f"the threshold of {', '.join(map(repr, stale))} is {old}, and would be read as {new}. "
            f"Give a new threshold for each, {how}. Only per_step constraints carry over."
        )


def _is_same(first: object, second: object) -> bool:
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.array_equal(np.asarray(first), np.asarray(second))
    return first is second or first == second
