"""Validation and conversion of users' arrays. Sparse transitions are never made dense."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from rescrl_jax.aliases import AnyArray
from rescrl_jax.model import checks
from rescrl_jax.model.labels import Names, action_labels, are_values, numbers_of, several
from rescrl_jax.model.memory import require_problem_fits
from rescrl_jax.model.outcomes import Listed, Outcomes

# An array as a user may give it: dense, sparse, or one sparse matrix for each action.
TableLike: TypeAlias = ArrayLike | scipy.sparse.sparray | Sequence[scipy.sparse.sparray]
Rows: TypeAlias = AnyArray | scipy.sparse.sparray  # (S·A, S), with row s·A + a


@dataclass(frozen=True)
class Space:
    """The states and actions, which set array shapes and name the location of an error."""

    states: int
    actions: int
    mask: Any = None  # (state, action)
    state_names: Names = None
    action_names: Names = None

    def state(self, index: int) -> str:
        return f"state {self.state_names[index]!r}" if self.state_names else f"state {index}"

    def pair(self, row: int | np.integer) -> str:
        state, action = divmod(int(row), self.actions)
        (name,) = action_labels(self.action_names, state, action).tolist()
        return f"{self.state(state)}, action {name!r}"


def is_sparse(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object)
    return scipy.sparse.issparse(value) or (is_list and any(map(scipy.sparse.issparse, value)))


def read_rows(value: Any, what: str, action_first: bool) -> Any:
    """A per-transition array as (S·A, S), sparse if it was given as sparse."""
    if scipy.sparse.issparse(value):
        if value.ndim != 2 or 0 in value.shape or value.shape[0] % value.shape[1]:
            raise ValueError(f"{what} has shape {value.shape}, but a sparse one must be (S·A, S)")
        if not action_first:
            return value
        pairs, states = value.shape
        return value.tocsr()[np.arange(pairs).reshape(-1, states).T.ravel()]
    if is_sparse(value):
        shapes = sorted({np.shape(matrix) for matrix in value})
        if len(shapes) > 1 or len(shapes[0]) != 2 or shapes[0][0] != shapes[0][1]:
            raise ValueError(f"{what} needs one (S, S) matrix for each action, but has {shapes}")
        entries = sum(matrix.size for matrix in value)
        require_problem_fits(shapes[0][0], len(value), entries, constraints=0)
        stacked = scipy.sparse.vstack(list(map(scipy.sparse.csr_array, value)))
        return read_rows(stacked, what, action_first=True)
    array = checks.as_floats(value, what)
    shape = array.shape
    if array.ndim != 3 or 0 in shape or shape[int(action_first)] != shape[2]:
        hint = ""
        if array.ndim == 3 and shape[int(not action_first)] == shape[2]:
            other = "(S, A, S)" if action_first else "(A, S, S)"
            hint = f" If it is in the order {other}, pass action_first={not action_first}."
        wanted = "(A, S, S)" if action_first else "(S, A, S)"
        raise ValueError(f"{what} has shape {shape}, but must have shape {wanted}.{hint}")
    return (array.swapaxes(0, 1) if action_first else array).reshape(-1, shape[2])


def read_space(
    shape: tuple[int, int], mask: TableLike | None, state_names: Names, action_names: Names
) -> Space:
    states, actions = shape[1], shape[0] // shape[1]
    names = _names(state_names, states, "state"), _names(action_names, actions, "action")
    if mask is None:
        return Space(states, actions, None, *names)
    flags = checks.as_floats(checks.dense_if(mask, (states, actions)), "action_mask")
    if flags.shape != (states, actions):
        raise ValueError(f"action_mask has shape {flags.shape}, but must be {(states, actions)}")
    checks.require((flags == 0) | (flags == 1), flags, "action_mask", "true or false")
    space = Space(states, actions, flags == 1, *names)
    if checks.is_traced(flags):
        return space
    if not flags.any(axis=1).all():
        raise ValueError(f"action_mask allows no action in {space.state(flags.any(1).argmin())}")
    return Space(states, actions, None, *names) if flags.all() else space


def _names(names: Sequence[Any] | None, count: int, kind: str) -> Names:
    if names is None or are_values(names):
        return names
    labels = tuple(map(str, names))
    if len(labels) != count:
        raise ValueError(f"{kind}_names has {len(labels)} names, but there are {count} {kind}s")
    if len(set(labels)) < count:
        unique, counts = np.unique(labels, return_counts=True)
        raise ValueError(f"{kind}_names has {str(unique[counts.argmax()])!r} more than once")
    return labels


def _available(rows: Rows, space: Space) -> scipy.sparse.csr_array:
    """A copy of `rows`, without the entries of unavailable actions."""
    matrix = scipy.sparse.csr_array(rows, dtype=np.float64, copy=True)
    if space.mask is not None and not checks.is_traced(space.mask):
        matrix.data[np.repeat(~space.mask.ravel(), np.diff(matrix.indptr))] = 0
    matrix.eliminate_zeros()
    return matrix


def _finite_rule(signal: np.ndarray) -> str:
    """An infinite signal is usually meant to forbid an action."""
    hint = ". To forbid an action, set it to False in the problem's action_mask."
    return "finite" + (hint if np.isinf(signal).any() else "")


def _require_entries(
    holds: np.ndarray, matrix: scipy.sparse.csr_array, space: Space, what: str, rule: str
) -> None:
    if not holds.all():
        entry = holds.argmin()
        pair = space.pair(np.searchsorted(matrix.indptr, entry, side="right") - 1)
        raise ValueError(
            f"{what} from {pair} to {space.state(matrix.indices[entry])} is "
            f"{matrix.data[entry]:g}, but must be {rule}"
        )


def read_probabilities(rows: Rows, space: Space) -> scipy.sparse.csr_array:
    what = "transitions: the probability"
    matrix = _available(rows, space)
    _require_entries(np.isfinite(matrix.data), matrix, space, what, "finite")
    matrix.data = checks.without_negative_dust(matrix.data)
    matrix.eliminate_zeros()
    _require_entries(matrix.data >= 0, matrix, space, what, "0 or more")
    matrix.sum_duplicates()
    sums = matrix @ np.ones(space.states)
    wrong = abs(sums - 1) > checks.ROUNDING
    if space.mask is not None:
        wrong &= sums > 0 if checks.is_traced(space.mask) else space.mask.ravel()
    if wrong.any():
        row = wrong.argmax()
        hint = ""
        if sums[row] == 0:
            hint = " If the action is unavailable there, set it to False in action_mask."
        raise ValueError(
            f"transitions: the probabilities from {space.pair(row)} sum to {sums[row]:.9g}, "
            f"but must sum to 1 (within {checks.ROUNDING:.0e}).{hint}"
        )
    matrix.data /= np.repeat(checks.renormaliser(sums), np.diff(matrix.indptr))
    return matrix


def read_signal(
    value: Any, what: str, space: Space, rows: Callable[[], Rows], action_first: bool = False
) -> Any:
    """A signal's expectation by (state, action). `rows()` gives the (S·A, S) probabilities."""
    shape = (space.states, space.actions)
    value = value.expected if isinstance(value, Listed) else value
    by_transition = (space.states * space.actions, space.states)
    # These equal the per-transition shape only with one state and action, where all forms agree.
    value = checks.dense_if(value, shape, shape[:1])
    if scipy.sparse.issparse(value) and value.shape != by_transition:
        raise ValueError(
            f"{what} has shape {value.shape}, but a sparse one must be {shape} by state and "
            f"action, or {by_transition} by transition"
        )
    if not is_sparse(value):
        value = checks.as_floats(value, what)
    if is_sparse(value) or value.ndim == 3:
        value = _expected(read_rows(value, what, action_first), what, space, rows())
    elif value.shape == shape[:1]:
        if not checks.is_traced(value):
            checks.require(np.isfinite(value), value, what, _finite_rule(value))
        value = value[:, None].repeat(space.actions, axis=1)
    elif value.shape != shape:
        raise ValueError(
            f"{what} has shape {value.shape}, but must be {shape[:1]} by state, {shape} by state "
            "and action, or shaped like the transitions"
        )
    if space.mask is not None:
        value = checks.array_module(value, space.mask).where(space.mask, value, 0)
    if not checks.is_traced(value) and not np.isfinite(value).all():
        row = np.isfinite(value).argmin()
        raise ValueError(
            f"{what} at {space.pair(row)} is {value.flatten()[row]:g}, but must be "
            f"{_finite_rule(value)}"
        )
    return value


def read_outcomes(value: TableLike | Listed, space: Space, action_first: bool) -> Outcomes | None:
    """The outcomes of a signal checked by `read_signal`, if it depends on the next state."""
    if isinstance(value, Listed):
        return value.outcomes
    value = checks.dense_if(value, (space.states, space.actions), (space.states,))
    if not is_sparse(value) and checks.as_floats(value, "").ndim < 3:
        return None
    rows = read_rows(value, "", action_first)
    return Outcomes.of_table(rows if checks.is_traced(rows) else _available(rows, space))


def _expected(table: Any, what: str, space: Space, probabilities: Any) -> Any:
    if table.shape != probabilities.shape:
        states, actions = table.shape[1], table.shape[0] // table.shape[1]
        raise ValueError(
            f"{what} is for {states} states and {actions} actions, but the transitions have "
            f"{space.states} and {space.actions}"
        )
    if checks.is_traced((table, probabilities)):
        table, probabilities = (
            rows.toarray() if is_sparse(rows) else rows for rows in (table, probabilities)
        )
    else:
        table = _available(table, space)
        _require_entries(np.isfinite(table.data), table, space, what, _finite_rule(table.data))
    return (table * probabilities).sum(axis=1).reshape(space.states, space.actions)


def read_initial(initial: ArrayLike | None, space: Space) -> Any:
    if initial is None:
        return np.full(space.states, 1 / space.states)
    return checks.distribution(initial, "initial", (space.states,))


def read_states(given: Any, what: str, space: Space) -> np.ndarray:
    """A (state,) boolean mask, from a mask or from state indices or names."""
    has_values = are_values(space.state_names)
    could_be_flags = not has_values or getattr(given, "dtype", None) == np.dtype(bool)
    if could_be_flags and np.asarray(given).dtype == bool and np.shape(given) == (space.states,):
        return np.array(given)
    chosen = np.zeros(space.states, bool)
    if has_values:
        chosen[numbers_of(space.state_names, several(given), f"state in {what}:")] = True
        return chosen
    numbers = {str(name): i for i, name in enumerate(space.state_names or ())}
    for state in [given] if np.ndim(given) == 0 else given:
        if isinstance(state, str) and state not in numbers:
            raise checks.unknown(f"state in {what}:", state, numbers)
        number = numbers[state] if isinstance(state, str) else state
        chosen[checks.whole(number, f"a state in {what}", most=space.states - 1)] = True
    return chosen
