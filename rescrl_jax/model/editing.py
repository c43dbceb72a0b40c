"""Building and modifying a tabular MDP from arrays, with validation."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from rescrl_jax.aliases import AnyArray, Label, Scalar
from rescrl_jax.model import arrays, checks
from rescrl_jax.model.arrays import TableLike
from rescrl_jax.model.constrained import (
    Thresholds,
    read_limits,
    stack_columns,
    with_columns,
)
from rescrl_jax.model.constraints import Constraint, Rule, checked_constraints
from rescrl_jax.model.criteria import choice
from rescrl_jax.model.labels import Names
from rescrl_jax.model.memory import require_horizon_fits
from rescrl_jax.model.moves import kernels_for, read_moves, replaced_moves, transitions_from
from rescrl_jax.model.notes import Notes, require_restated
from rescrl_jax.model.outcomes import Outcomes
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.starts import Dynamics, uniform_over_live
from rescrl_jax.model.steps import ByStep, Signal, SignalLike, SignalReader, Timed

States = Label | Collection[Label] | AnyArray  # one state, several, or a flag for each
FinalReward = Callable[[Any], float] | Mapping[Any, float]  # by state
# By the constraints' names, or one for each in order.
Signals = Mapping[str, SignalLike] | Sequence[SignalLike] | AnyArray


@dataclass(frozen=True, eq=False, repr=False)
class EditableProblem(Problem):
    """Every problem is an `rc.CMDP`, which adds the readers' constructors to this."""

    @classmethod
    def from_arrays(
        cls,
        transitions: TableLike | ByStep,
        reward: SignalLike,
        discount: float | None = None,
        constraints: Mapping[str, Constraint] | None = None,
        initial: ArrayLike | None = None,
        action_mask: TableLike | ByStep | None = None,
        *,
        action_first: bool = False,
        state_names: Names = None,
        action_names: Names = None,
        horizon: int | None = None,
        final_reward: ArrayLike | None = None,
        long_run: bool = False,
        must_reach: States | None = None,
    ) -> Self:
        """Validate a tabular MDP, and choose the kernel that suits its structure.

        Args:
            transitions: an (S, A, S) array, a SciPy sparse (S·A, S) matrix with row s·A + a, or
                a list of sparse (S, S) matrices, one for each action. Rounded rows are
                renormalised.
            reward: by state (S,), by state and action (S, A), or by transition. Any may be sparse.
            discount: γ, in [0, 1]. With no horizon, 1 gives undiscounted episode totals.
            constraints: a name for each `at_least` or `at_most`.
            initial: the start distribution ρ. The default is uniform, and for an episode or a
                horizon it leaves out terminal states.
            action_mask: (S, A), false where an action is unavailable. Its data is ignored.
            action_first: per-transition arrays are in pymdptoolbox's order, (A, S, S).
            state_names: labels that results and errors use.
            action_names: the same for actions.
            horizon: a finite horizon, with a policy for each step. The discount then defaults to 1,
                and the transitions, the signals and the mask may be given `by_step`.
            final_reward: (S,) the reward in the final state of a finite horizon.
            long_run: use the long-run average per step, with no discount.
            must_reach: the goal states, in one of which an episode must end: indices, names or (S,)
                booleans. From each, it must be possible to stay in this set with all signals 0.
        """
        name, discount, steps = choice.choose(discount, horizon, long_run)
        constraints = checked_constraints(constraints)
        moves = read_moves(
            transitions,
            steps,
            action_mask,
            (state_names, action_names),
            action_first=action_first,
            num_constraints=len(constraints),
        )
        space = moves.space
        read = SignalReader(
            space, steps, moves.at, rows_change=moves.which is not None, action_first=action_first
        )
        signals = [read(reward, "reward")]
        finals = [read.final(final_reward, "final_reward")]
        for label, given in constraints.items():
            signals.append(read(given.signal, f"the signal of {label!r}").times(given.sign))
            finals.append(given.sign * read.final(given.final, f"the final value of {label!r}"))
        rules, thresholds, scales = read_limits(constraints)
        constant, changing, outcomes = zip(*signals, strict=True)
        may_start = np.ones(space.states, bool) if initial is None else None
        problem = cls(
            kernel=transitions_from(kernels_for(moves.matrices, steps), moves.which, steps),
            _signals=stack_columns(constant),
            _scales=scales,
            thresholds=thresholds,
            discount=discount,
            initial=arrays.read_initial(initial, space),
            action_mask=space.mask,
            _rules=_allowed(rules, name),
            criterion=name,
            _timed=Timed(changing, stack_columns(finals)) if steps else None,
            _outcomes=outcomes if any(outcomes) else None,
            notes=Notes(space.state_names, space.action_names, may_start=may_start),
        )
        return problem._reaching(must_reach)._started()

    def replace(  # type: ignore[override]
        self,
        *,
        reward: SignalLike | None = None,
        utilities: Signals | None = None,
        thresholds: Thresholds | None = None,
        discount: Scalar | None = None,
        initial: ArrayLike | None = None,
        final_reward: ArrayLike | None = None,
        horizon: int | EllipsisType | None = ...,
        long_run: bool | None = None,
        transitions: TableLike | ByStep | None = None,
        must_reach: States | None = None,
    ) -> Self:
        """A copy with new values, in the user's sign convention. They may be traced.

        `utilities` and `thresholds` map constraints' names to values, or have one for each.
        `discount`, `horizon` and `long_run` can change the criterion, and `horizon=None` drops one.
        A change to or from the long run needs a new threshold for each constraint that is not
        `per_step`, since a total is not a mean per step.

        `transitions` has any form that `from_arrays` takes, or is a vector that replaces
        `transition_matrix().data`. Traced ones must stay within the current sparsity pattern. A
        per-transition signal keeps its values, so its expectation follows the new probabilities.

        A signal passed back unchanged, as in `utilities=problem.utilities`, stays per-transition.
        A change that would invalidate the running total tracked by `chance_limit` is an error.
        """
        problem = self._with_criterion(discount, horizon, long_run)._reaching(must_reach)
        if problem.long_run != self.long_run:
            require_restated(self._not_per_step(thresholds), problem.long_run, "with thresholds=")
        if transitions is not None:
            problem = problem._with_moves(transitions)
        given = self._changed_signals(reward, utilities)
        if given or final_reward is not None or transitions is not None:
            problem = problem._with_signals(given, final_reward, moved=transitions is not None)
        if thresholds is not None:
            problem = problem.with_thresholds(thresholds)
        if initial is not None and not checks.is_unchanged(initial, self.initial):
            return problem._with_start(initial)
        # The default start depends on these, so it is chosen again if any has changed.
        model_fields = "kernel", "_signals", "_timed", "criterion"
        is_kept = all(getattr(problem, name) is getattr(self, name) for name in model_fields)
        return problem if is_kept or initial is not None else problem._started()

    @property
    def _space(self) -> arrays.Space:
        names = self.state_names, self.action_names
        return arrays.Space(self.num_states, self.num_actions, self.action_mask, *names)

    def _not_per_step(self, restated: Thresholds | None) -> list[str]:
        """The constraints that are not `per_step` and have no new threshold in `restated`."""
        names = self.constraint_names
        given = {} if restated is None else checks.by_constraint(restated, names, "thresholds")
        return [r.name for i, r in enumerate(self._rules) if not r.per_step and i not in given]

    def with_default_start(self, candidates: np.ndarray) -> Self:
        """With a start among these states, as `from_arrays` would choose it."""
        return self.with_notes(may_start=candidates)._started()

    def _started(self) -> Self:
        """With the default start for its present model and criterion, unless one was given."""
        if (candidates := self.notes.may_start) is None:
            return self
        initial: Any = candidates / candidates.sum()
        if self.criterion in ("episodic", "horizon"):
            model = Dynamics(
                self.kernel, self._signals, self._timed, self.action_mask, self.horizon
            )
            initial = uniform_over_live(model, candidates)
        return dataclasses.replace(self, initial=initial)

    def _with_start(self, given: ArrayLike) -> Self:
        initial = arrays.read_initial(given, self._space)
        is_counted = self.notes.chances and not checks.is_traced((initial, self.initial))
        if is_counted and initial[self.initial == 0].any():
            raise self.notes.stale_counter("start")
        return dataclasses.replace(self.with_notes(may_start=None), initial=initial)

    def _with_moves(self, transitions: TableLike | ByStep) -> Self:
        moves = replaced_moves(self.kernel, transitions, self._space, self.horizon)
        problem = dataclasses.replace(self, kernel=moves)
        notes = self.notes
        if checks.is_traced(moves) or not (notes.chances or notes.logged is not None):
            return problem
        is_timed = self.horizon and (moves.which is not None or self.kernel.which is not None)
        for step in range(self.horizon or 1) if is_timed else [0]:
            old, new = self.transition_matrix(step), problem.transition_matrix(step)
            if notes.chances and ((new != 0) > (old != 0)).nnz:
                raise notes.stale_counter("set of possible transitions")
            if (new != old).nnz:  # so they are no longer estimated from a log
                problem = problem.with_notes(logged=None)
        return problem

    def _changed_signals(
        self, reward: SignalLike | None, utilities: Signals | None
    ) -> dict[int, Any]:
        """The signals that differ from the current ones, by column. The reward is column 0."""
        given = {} if reward is None else {0: (reward, self.reward)}
        if utilities is not None:
            named = checks.by_constraint(utilities, self.constraint_names, "utilities")
            tables = self.utilities
            given |= {1 + i: (signal, tables[i]) for i, signal in named.items()}
        return {
            column: _by_step_if_like(signal, present)
            for column, (signal, present) in given.items()
            if not checks.is_unchanged(signal, present)
        }

    def _with_signals(
        self, given: dict[int, SignalLike], final_reward: ArrayLike | None, moved: bool
    ) -> Self:
        """If the transitions have `moved`, signals by transition get new expectations."""
        timed = self._timed
        outcomes = self._outcomes or (None,) * (1 + len(self._rules))
        steps = self.horizon if timed else None
        rows_change = steps is not None and self.kernel.which is not None
        read = SignalReader(self._space, steps, self._step_matrices(), rows_change)
        signals = {
            k: self._under_its_transitions(old) for k, old in enumerate(outcomes) if old and moved
        }
        for column, signal in given.items():
            if column == 0:
                new = read(signal, "reward")
            elif (rule := self._rules[column - 1]).name in self.notes.chances:
                raise self.notes.stale_counter("signal")
            else:
                new = read(signal, f"the signal of {rule.name!r}").times(rule.sign)
            if (old := outcomes[column]) and self._may_be_given_back(column, signal):
                new = _kept_if_equal(new, self._column(column), old, moved=signals.get(column))
            signals[column] = new
        finals = {} if final_reward is None else {0: read.final(final_reward, "final_reward")}
        if timed and (signals or finals):
            changing = (
                signals[k].changing if k in signals else old for k, old in enumerate(timed.signals)
            )
            timed = Timed(tuple(changing), with_columns(timed.final, finals))
        outcomes = tuple(
            signals[k].outcomes if k in signals else old for k, old in enumerate(outcomes)
        )
        constant = with_columns(self._signals, {k: new.constant for k, new in signals.items()})
        # A new reward is no longer the column that was named as the objective.
        is_renamed = 0 in given and not checks.is_traced(signals[0])
        return dataclasses.replace(
            self.with_notes(goal="reward", sign=1) if is_renamed else self,
            _signals=constant,
            _timed=timed,
            _outcomes=outcomes if any(outcomes) else None,
        )

    def _may_be_given_back(self, column: int, signal: SignalLike) -> bool:
        """Whether this may equal the current signal, which is then known only at run time."""
        table = signal.values if isinstance(signal, ByStep) else signal
        present = self.utilities[column - 1] if column else self.reward
        is_by_rows = self.horizon is not None and self._timed is None
        is_like = getattr(table, "shape", None) == present.shape
        return is_like and not is_by_rows and checks.is_traced((table, present))

    def _reaching(self, states: States | None) -> Self:
        if states is not None and self.criterion != "episodic":
            raise ValueError("must_reach needs the episodic criterion (discount=1)")
        space = self._space
        goals = self.goals if states is None else arrays.read_states(states, "must_reach", space)
        return dataclasses.replace(self, goals=goals if self.criterion == "episodic" else None)

    def _under_its_transitions(self, outcomes: Outcomes) -> Signal:
        def expected(step: int) -> Any:
            if checks.is_traced(kernel := self.kernel):
                kernel = kernel.kernel_at(step) if self.horizon else kernel
                return outcomes.expected(step, *kernel.entries())
            matrix = self.transition_matrix(step).tocoo()
            return outcomes.expected(step, matrix.row, matrix.col, matrix.data)

        steps = self.horizon
        if not steps or (outcomes.which is None and self.kernel.which is None):
            return Signal(expected(0), None, outcomes)
        tables = list(map(expected, range(steps)))
        zeros = np.zeros((self.num_states, self.num_actions))
        return Signal(zeros, checks.array_module(tables).stack(tables), outcomes)

    def _with_criterion(
        self, discount: Scalar | None, horizon: int | EllipsisType | None, long_run: bool | None
    ) -> Self:
        """Arguments that are not given keep their values, unless they conflict with the rest."""
        if discount is None and horizon is ... and long_run is None:
            return self
        if isinstance(horizon, EllipsisType):
            horizon = None if long_run else self.horizon
        if horizon is None and long_run is None and discount is None:
            long_run = self.long_run
        if not long_run:
            discount = self.discount if discount is None and not self.long_run else discount
        chosen = choice.choose(discount, horizon, False if long_run is None else long_run)
        present = choice.Chosen(self.criterion, self.discount, self.horizon)
        self.notes.require_criterion_kept(present, chosen)
        steps = chosen.steps
        rules = _allowed(self._rules, chosen.name)
        problem = dataclasses.replace(
            self, criterion=chosen.name, discount=chosen.discount, _rules=rules
        )
        if steps == self.horizon:
            return problem
        kernel = self.kernel
        timed = self._timed
        if timed:
            changing = (kernel.which, *timed.signals)
            if any(table is not None for table in changing) or np.ndim(self.action_mask) == 3:
                raise ValueError(f"the problem has data by_step, so its horizon is {self.horizon}")
            if steps is None and not checks.is_traced(timed) and timed.final.any():
                raise ValueError("the problem has final values, which need a horizon")
            kernel = kernel.kernels
        require_horizon_fits(steps, self.num_states * self.num_actions)
        count = 1 + len(rules)
        timed = timed or Timed((None,) * count, np.zeros((self.num_states, count)))
        kernel = transitions_from([kernel], None, steps)
        return dataclasses.replace(problem, kernel=kernel, _timed=timed if steps else None)


def _allowed(rules: tuple[Rule, ...], criterion: str) -> tuple[Rule, ...]:
    for rule in rules:
        if rule.per_step and criterion == "episodic":
            raise ValueError(
                f"the constraint {rule.name!r} is per step, but with a discount of 1 an episode "
                "has no fixed length. Constrain its total, or use the long-run average with "
                "long_run=True (--long-run)."
            )
    return rules


def _by_step_if_like(given: SignalLike, present: AnyArray) -> SignalLike:
    """A signal that has an axis of steps may be replaced by a bare array of its own shape."""
    is_same = present.ndim == 3 and getattr(given, "shape", None) == present.shape
    return ByStep(given) if is_same else given


def _expectation(signal: Signal) -> Any:
    return signal.constant if signal.changing is None else signal.constant[None] + signal.changing


def _kept_if_equal(
    new: Signal, present: AnyArray, outcomes: Outcomes, moved: Signal | None
) -> Signal:
    """A traced signal, which keeps these outcomes if it equals their `present` expectation.

    `moved` has their expectation under new transitions. Derivatives in `new` are kept either way.
    """
    table = _expectation(new)
    table, present = jnp.broadcast_arrays(table, present)
    is_equal = jnp.all(table == present)
    new = new._replace(outcomes=outcomes.kept_if(is_equal, table, present))
    if moved is None:
        return new
    table, present, expected = jnp.broadcast_arrays(table, present, _expectation(moved))
    shift = jnp.where(is_equal, expected - present, 0)
    if shift.ndim == 2:
        return new._replace(constant=table + shift)
    return new._replace(constant=np.zeros(shift.shape[1:]), changing=table + shift)
