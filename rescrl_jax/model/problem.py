"""A tabular problem's data, and what the solvers read from it."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from rescrl_jax.aliases import AnyArray
from rescrl_jax.batching.switch import is_tuned
from rescrl_jax.batching.widths import Footprint
from rescrl_jax.linalg.reference import Reference
from rescrl_jax.model import checks
from rescrl_jax.model.constrained import (
    Constrained,
)
from rescrl_jax.model.constraints import Rule
from rescrl_jax.model.criteria import choice
from rescrl_jax.model.criteria.discounted import Discounted, largest_discount
from rescrl_jax.model.criteria.horizon import FiniteHorizon, HorizonByRows
from rescrl_jax.model.criteria.undiscounted import Episodic, LongRun
from rescrl_jax.model.labels import Names, action_labels
from rescrl_jax.model.notes import Notes
from rescrl_jax.model.outcomes import Outcomes
from rescrl_jax.model.sampling import Sampler
from rescrl_jax.model.steps import Timed


@dataclass(frozen=True, eq=False, repr=False)
class Problem(Constrained):
    """Its data stays in NumPy float64 until it is traced, so it works in either precision."""

    kernel: Any  # a `Transitions`, or `Layered` ones with a horizon

    _signals: Array  # (state, action, 1 + constraint): r, then each u, negated for `at_most`
    _scales: Array  # (constraint,)
    thresholds: Array  # (constraint,) as the user gave them
    discount: Array  # ()
    initial: Array  # (state,)
    action_mask: Any  # (state, action) or (step, state, action), or None to allow all
    _rules: tuple[Rule, ...] = field(metadata={"static": True})
    criterion: choice.Name = field(default="discounted", metadata={"static": True})
    _timed: Timed | None = None  # with a horizon, unless each (step, state) has a row of its own
    _idle: Array | None = None  # see `Episodic.idle`
    _sampler: Sampler | None = None  # while `Sampled` runs an algorithm on it
    _outcomes: tuple[Outcomes | None, ...] | None = None  # by signal, if any is by transition
    goals: Any = None  # (state,) where an episode must end, if the user has said
    notes: Notes = field(default=Notes(), metadata={"static": True})

    if TYPE_CHECKING:  # defined in `editing.py`, so that a solver need not import every reader

        def replace(self, **changes: Any) -> Self: ...

    @property
    def state_names(self) -> Names:
        return self.notes.state_names

    @property
    def action_names(self) -> Names:
        """One name per action column. See `action_names_in` if the columns differ by state."""
        return self.notes.action_names

    def action_names_in(self, state: int) -> list[Any]:
        """The action of each column in the state with this index, or None for an unused column."""
        state = checks.whole(state, "state", most=self.num_states - 1)
        return action_labels(self.action_names, state, np.arange(self.num_actions)).tolist()

    @property
    def horizon(self) -> int | None:
        return self.kernel.steps if self.criterion == "horizon" else None

    @property
    def long_run(self) -> bool:
        return self.criterion == "long_run"

    @property
    def num_states(self) -> int:
        return self._signals.shape[-3]

    @property
    def num_actions(self) -> int:
        return self._signals.shape[-2]

    @property
    def reward(self) -> Array:
        """r, by (state, action), or by (step, state, action) if it changes."""
        return self._column(0)

    @property
    def final_reward(self) -> Array | None:
        """(state,) with a horizon."""
        return self._timed.final[..., 0] if self._timed else None

    @property
    def utilities(self) -> Array:
        """The constraints' signals in the user's signs, by (constraint, state, action).

        If any of them changes, they are by (constraint, step, state, action).
        """
        xp = checks.array_module(self._signals, self._timed)
        if self._timed is None or all(table is None for table in self._timed.signals[1:]):
            return (
                xp.moveaxis(self._signals[..., 1:], -1, -3) * self.constraints.signs[:, None, None]
            )
        shape = (self.horizon, self.num_states, self.num_actions)
        columns = (rule.sign * self._column(k) for k, rule in enumerate(self._rules, 1))
        return xp.stack([xp.broadcast_to(column, shape) for column in columns])

    def _column(self, index: int) -> Array:
        constant = self._signals[..., index]
        changing = self._timed.signals[index] if self._timed else None
        return constant if changing is None else constant[..., None, :, :] + changing

    def transition_matrix(self, step: int = 0) -> scipy.sparse.csr_array:
        """P as a SciPy (S·A, S) matrix with row s·A + a. `step` matters only if P changes."""
        last = self.horizon - 1 if self.horizon else 2**31 - 1
        return self._step_matrices()(checks.whole(step, "step", most=last))

    def _step_matrices(self) -> Callable[[int], scipy.sparse.csr_array]:
        if self.horizon is None:
            return lambda step: self.kernel.to_scipy()
        return self.kernel.matrix

    def __repr__(self) -> str:
        if not hasattr(self._signals, "shape"):
            return "CMDP(...)"
        criterion = "long_run=True" if self.long_run else f"discount={self.discount}"
        if self.horizon is not None:
            criterion += f", horizon={self.horizon}"
        return (
            f"CMDP(states={self.num_states}, actions={self.num_actions}, "
            f"{criterion}, constraints={self.constraint_names})"
        )

    @property
    def evaluator(self) -> Any:
        """Its `Criterion`. If that `is_compiled`, it can evaluate policies, `by_rows`."""
        kernel = self.kernel
        data = self._signals, self.initial, self.action_mask
        if self.criterion == "discounted":
            kernel = kernel if is_tuned() else Reference(kernel)
            return Discounted(kernel, *data, self.discount, outcomes=self._outcomes)
        if self.criterion == "horizon" and self._timed is None:
            return HorizonByRows(kernel, *data, self.discount, outcomes=self._outcomes)
        if self._timed is not None:
            return FiniteHorizon(kernel, *data, self.discount, self._timed)
        if self.criterion == "episodic":
            return Episodic(kernel, *data, self._idle, self.goals, outcomes=self._outcomes)
        return LongRun(kernel, *data, outcomes=self._outcomes)

    @property
    def structure(self) -> Hashable:
        return self._signals.shape, self._rules, self.criterion, self.horizon

    def _total(self, rate: AnyArray) -> Any:
        return self.evaluator.total(rate)

    def _widest_miss(self) -> Any:
        return self.evaluator.widest_miss(self.constraints.bounds)

    def unlabelled(self, samples: bool = False) -> Self:
        outcomes = self._outcomes if samples or self._sampler else None
        return dataclasses.replace(self, _outcomes=outcomes, notes=Notes())

    @property
    def is_compiled(self) -> bool:
        """Whether its criterion is pure JAX, with no host callback."""
        return self.criterion not in ("episodic", "long_run")

    @property
    def policy_shape(self) -> tuple[int, ...]:
        steps = (self.kernel.steps,) if self._timed else ()
        return *steps, self.num_states, self.num_actions

    @property
    def footprint(self) -> Footprint:
        """The cost of evaluating a policy, for batch planning."""
        kernel = self.evaluator.transitions
        return Footprint(
            kernel.kind, kernel.tile, kernel.workspace, kernel.iterates, self.horizon or 1
        )

    def within_precision(self) -> Self:
        """With a discount that JAX's current precision can distinguish from 1."""
        if self.criterion != "discounted":
            return self
        return self.with_discount(jnp.minimum(self.discount, largest_discount()))

    def with_mask(self, mask: np.ndarray) -> Self:
        return self._changed(action_mask=mask)

    def with_sampler(self, sampler: Sampler | None) -> Self:
        return self._changed(_sampler=sampler)

    def by_rows(self) -> Self:
        """As algorithms see it: with a horizon, each (step, state) is a state."""
        criterion = self.evaluator
        if not isinstance(criterion, FiniteHorizon):
            return self
        signals, initial, mask = criterion.rows()
        rows = dataclasses.replace(self, _signals=signals, initial=initial, action_mask=mask)
        outcomes = self._outcomes and tuple(
            signal
            and dataclasses.replace(signal, final=self.discount * criterion.timed.final[:, k])
            for k, signal in enumerate(self._outcomes)
        )
        notes = dataclasses.replace(self.notes, state_names=None, may_start=None)
        return dataclasses.replace(rows, _timed=None, notes=notes, _outcomes=outcomes)

    @property
    def final_values(self) -> Any:
        """(state, 1 + constraint) in the user's signs, or None without a horizon."""
        # Adding 0 turns −0 into 0.
        return (
            self._timed and self._timed.final * np.append([1], self.constraints.signs)[None] + 0.0
        )

    def signal(self, index: int) -> Any:
        """The reward (0) or a constraint's signal in the user's sign, by step if it changes."""
        return (self._rules[index - 1].sign if index else 1) * self._column(index)

    def outcomes(self) -> dict[int, Outcomes]:
        """The outcomes of the per-transition signals, indexed and signed as in `signal`."""
        signs = [1, *(rule.sign for rule in self._rules)]
        by_signal = enumerate(self._outcomes or ())
        return {k: outcomes.times(signs[k]) for k, outcomes in by_signal if outcomes}

    def matrices(self) -> tuple[list[Any], Any]:
        """The distinct (S·A, S) matrices and, with a horizon, which of them each step has."""
        if self.horizon is None:
            return [self.transition_matrix()], None
        return self.kernel.matrices()

    def shares_model(self, other: Self) -> bool:
        """Whether one was made from the other by changing only its constraints."""
        same = self.kernel is other.kernel and self._signals is other._signals
        same &= self._timed is other._timed and self.goals is other.goals
        same &= self.criterion == other.criterion
        return same and self.initial is other.initial and bool(self.discount == other.discount)

    def with_totals(self, totals: AnyArray) -> Self:
        """With other thresholds, given as totals. Their scales are dropped."""
        rules = tuple(dataclasses.replace(r, per_step=False, relative=False) for r in self._rules)
        return self._changed(thresholds=totals, _rules=rules)

    def with_only(self, kept: np.ndarray, goal: AnyArray | None = None) -> Self:
        """With the constraints for which `kept` is true.

        `goal` holds the new reward's weights on the reward and each signal, where more is better.
        """
        goal = np.eye(1 + len(kept))[0] if goal is None else goal
        xp = checks.array_module(goal, self)
        timed = self._timed
        criterion = self.evaluator
        weights = xp.asarray(goal, self._signals.dtype)

        def kept_columns(signals: AnyArray) -> Any:
            on_last_axis = weights.reshape((1,) * (signals.ndim - 1) + (-1,))
            mixed = (signals * on_last_axis).sum(-1, keepdims=True)
            return xp.concatenate([mixed, signals[..., 1:][..., kept]], axis=-1)

        if timed:
            terms = [
                weights[k] * table for k, table in enumerate(timed.signals) if table is not None
            ]
            reward = sum(terms) if terms else None
            changing = (reward, *itertools.compress(timed.signals[1:], kept))
            timed = Timed(changing, kept_columns(timed.final))
        return dataclasses.replace(
            self,
            _signals=kept_columns(self._signals),
            _scales=self._scales[kept],
            thresholds=self.thresholds[kept],
            _rules=tuple(itertools.compress(self._rules, kept)),
            _timed=timed,
            _outcomes=None,
            # A loop that is non-zero only in a dropped signal still does not end an episode.
            _idle=criterion.resting_pairs() if self.criterion == "episodic" else None,  # type: ignore[attr-defined]
        )


def require_table(problem: object, needed_by: str) -> Problem:
    if not isinstance(problem, Problem):
        raise ValueError(
            f"{needed_by} needs a tabular MDP, so the problem must be a CMDP, not "
            f"{type(problem).__name__}"
        )
    return problem
