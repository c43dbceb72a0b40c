"""A reader's output, and building a problem from it with a criterion and constraints."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rescrl_jax.aliases import Label
from rescrl_jax.io.text import clean_label
from rescrl_jax.model import checks
from rescrl_jax.model.constraints import Constraint
from rescrl_jax.model.criteria.choice import Chosen, choose
from rescrl_jax.model.editing import EditableProblem
from rescrl_jax.model.labels import are_values, numbers_of, several
from rescrl_jax.model.limit_text import read_constraints
from rescrl_jax.model.notes import Notes, require_restated
from rescrl_jax.model.outcomes import Listed
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.steps import ByStep
from rescrl_jax.parsing import column_key

P = TypeVar("P", bound=EditableProblem)  # for a function that gives back the class it was given


class Reading(NamedTuple):
    """A reader's options, named as in `load_problem`."""

    terminal: Any = None
    decimal: str | None = None
    horizon: int | None = None
    query: str | None = None
    constants: Any = None
    soft: bool = False
    is_log: bool = False
    long_run: bool = False
    columns: Mapping[str, str] | None = None
    drop_unlogged: bool = False


class Saved(NamedTuple):
    """What `save_problem` wrote, besides a model."""

    notes: Notes
    reward: Any  # as the solvers see it
    finals: Mapping[str, np.ndarray]  # by signal, with a horizon


@dataclass(frozen=True)
class ModelFile:
    arguments: dict[str, Any]  # of CMDP.from_arrays, except the reward and the constraints
    signal_names: list[str]
    signal: Callable[[str], Any]  # by name; it raises ValueError for a missing or bad one
    constraints: Mapping[str, Constraint] = field(default_factory=dict)
    absent: Sequence[str] = ()  # the states that have no rows for the first step
    has_free_order: bool = False  # whether its per-transition arrays may be (A, S, S)
    goal: tuple[str, int] | None = None  # a query's signal to optimise, and −1 to minimise it
    accruing: frozenset[str] | None = None  # in continuous time, the signals that accrue over time
    logged: Any = None  # (state, action) the number of logged steps
    has_start: bool = False  # whether it says where to start, as a query and a log also do
    needs_start: bool = False  # it is a log that does not show where its episodes start
    saved: Saved | None = None


class Asked(NamedTuple):
    """The user's arguments for the criterion."""

    discount: float | None
    horizon: int | None
    long_run: bool
    final_reward: Any = None
    must_reach: Any = None

    def over(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Merge these into a file's arguments. Stored ones are kept unless they conflict."""
        clashing = set()
        if self.discount is not None or self.horizon is not None:
            clashing.add("long_run")
        if self.long_run:
            clashing |= {"discount", "horizon"}
        if self.discount not in (None, 1) or self.horizon or self.long_run:
            clashing.add("must_reach")
        arguments = {name: value for name, value in stored.items() if name not in clashing}
        given = self._asdict() | {"long_run": self.long_run or None, "must_reach": None}
        arguments |= {name: value for name, value in given.items() if value is not None}
        if not arguments.keys() & {"discount", "horizon", "long_run"}:
            raise ValueError(
                "it has no discount: give one with --discount or discount=. For undiscounted "
                "totals use --discount 1 or --finite-horizon (horizon=); for averages, --long-run."
            )
        return arguments


def build_problem(
    kind: type[P],
    model: ModelFile,
    asked: Asked,
    constraints: Mapping[str, Constraint] | Sequence[str] | None,
    start: object,
    minimize: str | None,
    maximize: str | None,
    action_first: bool = False,
) -> P:
    """`kind` is `rc.CMDP`, whose constructors call this."""
    if model.goal and (
        any(option not in (None, False) for option in asked) or start or minimize or maximize
    ):
        raise ValueError("the query sets the criterion, the objective and the start, so omit those")
    arguments = asked.over(model.arguments)
    if action_first and not model.has_free_order:
        raise ValueError(
            "--action-first (action_first=) is for an .npz of your own (A, S, S) arrays. The order "
            "of this file is known, so leave it out."
        )
    is_by_label = isinstance(asked.final_reward, Mapping) or callable(asked.final_reward)
    # Labels can be looked up only once the problem is built.
    final = arguments.pop("final_reward") if is_by_label else None
    if minimize and maximize:
        raise ValueError("give a column to minimize or one to maximize, not both")
    limits = read_constraints(constraints)
    notes = _notes_for(model, limits, minimize, maximize)
    if model.saved and (notes.chances or notes.accruing is not None):
        notes.require_criterion_kept(_criterion(model.arguments), _criterion(arguments))
    if model.saved:
        _require_units_kept(model, limits, to_long_run=_criterion(arguments).name == "long_run")
    if model.saved and not (minimize or maximize):
        reward = model.saved.reward
    else:
        reward = _reward(model, notes.goal, is_named=bool(minimize or maximize))
        reward = negated(reward, notes.goal) if notes.sign < 0 else reward
        if model.saved and asked.final_reward is None and notes.goal in model.saved.finals:
            arguments["final_reward"] = notes.sign * model.saved.finals[notes.goal]
    resolved = {name: _resolved(model, limit) for name, limit in limits.items()}
    problem = kind.from_arrays(
        reward=reward,
        constraints={**model.constraints, **resolved},
        action_first=action_first,
        **arguments,
    )
    labels = {"state_names": problem.state_names, "action_names": problem.action_names}
    problem = problem.with_notes(**vars(notes) | labels)
    if final is not None:
        problem = problem.replace(final_reward=_by_state(problem, final))
    if (goals := _state_mask(problem, asked.must_reach, "goal state")) is not None:
        problem = problem.replace(must_reach=goals)
    return _with_start(problem, model, start)


def _criterion(arguments: Mapping[str, Any]) -> Chosen:
    long_run = arguments.get("long_run", False)
    return choose(arguments.get("discount"), arguments.get("horizon"), long_run)


def _require_units_kept(
    model: ModelFile, limits: Mapping[str, Constraint], to_long_run: bool
) -> None:
    """A saved threshold that is a total cannot become a long-run mean, nor the reverse."""
    if to_long_run == bool(model.arguments.get("long_run")):
        return
    # An option such as --hard passes a saved constraint on, with its own signal and threshold.
    stale = [
        name
        for name, saved in model.constraints.items()
        if not saved.per_step and getattr(limits.get(name, saved), "signal", None) is saved.signal
    ]
    require_restated(stale, to_long_run, "with --constraint (constraints=)")


def _notes_for(
    model: ModelFile, limits: Mapping[str, Constraint], minimize: str | None, maximize: str | None
) -> Notes:
    """The notes, except labels, for this objective and these additional constraints."""
    notes = model.saved.notes if model.saved else Notes(logged=model.logged)
    column = minimize or maximize
    asked = (column, -1 if minimize else 1) if column else (notes.goal, notes.sign)
    goal, sign = model.goal or asked
    columns = {name: _column_of(limit) for name, limit in limits.items()}
    if restated := notes.chances & {column, *columns, *columns.values()}:
        raise ValueError(
            f"{min(restated)!r} is a chance constraint, and no longer a signal: change its "
            "threshold with replace(thresholds=), or in a sweep"
        )
    if model.accruing is None:
        return dataclasses.replace(notes, goal=goal, sign=sign)
    uses = [*columns.items(), ("reward", goal)]
    kept = (notes.accruing or frozenset()) & model.constraints.keys() - columns.keys()
    accruing = frozenset(kept).union(name for name, used in uses if used in model.accruing)
    return dataclasses.replace(notes, goal=goal, sign=sign, accruing=accruing)


def _column_of(limit: Constraint) -> str | None:
    signal = getattr(limit, "signal", None)
    return signal if isinstance(signal, str) else None


def _resolved(model: ModelFile, limit: Constraint) -> Constraint:
    """The constraint with its column name resolved to a signal, and any saved final values."""
    if (column := _column_of(limit)) is None:
        return limit
    final = model.saved.finals.get(column) if model.saved and limit.final is None else limit.final
    return dataclasses.replace(limit, signal=model.signal(column), final=final)


def _with_start(problem: P, model: ModelFile, start: object) -> P:
    """With the user's start, or else the file's, or else the default one."""
    if (starts := _state_mask(problem, start, "start state")) is not None:
        if model.absent and (absent := set(label_texts(start)) & set(model.absent)):
            raise ValueError(f"the start state {min(absent)!r} has no rows for step 0")
        return problem.replace(initial=starts / starts.sum()).with_notes(may_start=None)
    if model.needs_start and not problem.long_run:
        raise ValueError(
            "the order of its rows does not show where episodes start. Give the start with start= "
            "(--start), or add the columns `episode` and `step`."
        )
    if model.has_start or model.goal or model.logged is not None:
        return problem
    may_start = problem.notes.may_start
    if may_start is None:
        may_start = np.broadcast_to(model.arguments.get("initial", 1), problem.num_states) > 0
    return problem.with_default_start(may_start)


def label_texts(given: Any) -> list[str]:
    """One label or several as strings, normalised like CSV cells."""
    if given is None:
        return []
    is_single = np.ndim(np.array(given, object)) == 0
    return [clean_label(label) for label in ([given] if is_single else given)]


def _state_indices(problem: Problem, given: object, what: str) -> list[int]:
    names = problem.state_names or range(problem.num_states)
    return numbers_of(names, several(given) if are_values(names) else label_texts(given), what)


def _state_mask(problem: Problem, given: object, what: str) -> np.ndarray | None:
    """A state mask, from labels or a predicate on labels. None if none is given."""
    if callable(given):
        return _by_state(problem, lambda state: bool(given(state))) > 0
    chosen = _state_indices(problem, given, what)
    return np.isin(np.arange(problem.num_states), chosen) if chosen else None


def _by_state(
    problem: Problem, given: Callable[[Label], float] | Mapping[Label, float]
) -> np.ndarray:
    """From a function of the label, or a dict in which a state that is left out has 0."""
    if callable(given):
        labels = problem.state_names or range(problem.num_states)
        return checks.finite(list(map(given, labels)), "final_reward")
    values = np.zeros(problem.num_states)
    indices = _state_indices(problem, list(given), "state in final_reward:")
    values[indices] = checks.finite(list(given.values()), "final_reward")
    return values


def negated(signal: object, what: str) -> Any:
    if isinstance(signal, ByStep):
        return ByStep([negated(table, what) for table in signal.values])
    if isinstance(signal, Listed):
        return Listed(negated(signal.expected, what), signal.outcomes and signal.outcomes.times(-1))
    return 0.0 - checks.as_floats(signal, what)


def _reward(model: ModelFile, goal: str, is_named: bool) -> Any:
    try:
        return model.signal(goal)
    except ValueError as error:
        if is_named or "reward" in map(column_key, map(str, model.signal_names)):
            raise
        raise ValueError(
            f"{error}. Name the one to optimise, with --minimize or --maximize (or minimize=)."
        ) from None
