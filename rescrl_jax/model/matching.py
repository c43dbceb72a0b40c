"""Aligning a run's arrays with a problem whose states, actions or constraints may be reordered.

A `Solution`, a Dataset, a DataArray and a DataFrame have labels, and are matched by them. A bare
array, or a side whose states or actions have no labels, is matched by position.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rescrl_jax.aliases import AnyArray
from rescrl_jax.model import checks
from rescrl_jax.model.labels import Labels, Names, Slots, action_labels, are_same, positions_of
from rescrl_jax.model.problem import Problem

PolicyLike = Any  # an array, a DataArray, a DataFrame, a `Solution` or one run of a Dataset
_POLICY_AXES = "time", "state", "action"


def labels_of(source: PolicyLike) -> Labels:
    if hasattr(source, "coords"):
        states, actions, constraints = (
            source[axis].values.tolist() if axis in source.indexes else None
            for axis in ("state", "action", "constraint")
        )
        if "action_name" in source.coords and source["action_name"].ndim == 2:
            texts = source["action_name"].transpose("state", "action").values.astype(str)
            names, table = np.unique(texts, return_inverse=True)
            actions = Slots(names.tolist(), np.where(texts == "", -1, table.reshape(texts.shape)))
        return Labels(states, actions, constraints)
    if hasattr(source, "columns"):
        axes = source.index, source.columns
        states, actions = (None if checks.is_default_index(axis) else list(axis) for axis in axes)
        return Labels(states, actions)
    labels = getattr(source, "labels", None)
    return labels if isinstance(labels, Labels) else Labels()


def fitted_policy(problem: Problem, source: PolicyLike) -> Any:
    """The policy of one run, or a policy itself, in the problem's order. It is not yet checked."""
    policy: Any = getattr(source, "policy", source) if hasattr(source, "multiplier") else source
    if hasattr(policy, "coords") and {"state", "action"} <= set(policy.dims):
        runs = [axis for axis in policy.dims if axis not in _POLICY_AXES]
        if any(policy.sizes[axis] > 1 for axis in runs):
            raise ValueError(f"the policy has the axes {runs}: choose one run with .sel or .isel")
        policy = policy.squeeze(runs).transpose(*_POLICY_AXES, missing_dims="ignore")
    labels = labels_of(source)
    if labels.states is None and labels.actions is None and not hasattr(policy, "coords"):
        return policy
    policy = checks.as_floats(policy, "policy")
    if policy.ndim not in (2, 3):
        return policy
    return fitted_policies(problem, labels, policy if policy.ndim == 3 else policy[None])


def fitted_policies(problem: Problem, labels: Labels, tables: AnyArray) -> Any:
    """From (..., time, state, action) to the problem's own shape. NaN policies stay NaN."""
    xp = checks.array_module(tables)
    shape = problem.policy_shape
    if isinstance(tables, np.ndarray):
        if np.isnan(tables).all():
            return np.full((*tables.shape[:-3], *shape), np.nan)
        tables, labels = _without_padding(tables, labels)
    states = _state_positions(problem, labels.states, tables.shape[-2])
    columns = _action_positions(problem, labels.actions, states, tables.shape[-1])
    fits = len(states) == problem.num_states and columns.shape[1] == problem.num_actions
    if not fits or tables.shape[-3] not in (1, problem.horizon):
        found = tables.shape[-3 if tables.shape[-3] > 1 else -2 :]
        raise ValueError(f"the policy has shape {found}, but must have shape {shape}")
    if isinstance(tables, np.ndarray):
        _require_actions_kept(labels.actions, tables, states, columns)
    is_known = (columns >= 0).reshape((1,) * (tables.ndim - 2) + columns.shape)
    tables = xp.where(is_known, tables[..., states[:, None], columns], 0)
    steps = problem.horizon or 1
    tables = xp.broadcast_to(tables, (*tables.shape[:-3], steps, *shape[-2:]))
    return tables.reshape(*tables.shape[:-3], *shape)


def fitted_by_constraint(names: Sequence[str], labels: Labels, values: AnyArray) -> Any:
    """From (..., constraint) to the order of these names. It is NaN where the run has none."""
    if labels.constraints is None or tuple(labels.constraints) == tuple(names):
        return values
    positions = positions_of(labels.constraints, names)
    xp = checks.array_module(values)
    padded = xp.concatenate([values, xp.full((*values.shape[:-1], 1), np.nan, values.dtype)], -1)
    return padded[..., positions]


def has_constraints(names: Sequence[str], labels: Labels, relaxation: AnyArray) -> bool:
    """Whether the run has exactly these constraints, ignoring a sweep's NaN padding."""
    if labels.constraints is None:
        return relaxation.shape[-1:] == (len(names),)
    others = [i for i, name in enumerate(labels.constraints) if name not in names]
    is_padding = not others or (
        not checks.is_traced(relaxation) and np.isnan(np.asarray(relaxation)[..., others]).all()
    )
    return bool(is_padding) and set(names) <= set(labels.constraints)


def _without_padding(tables: np.ndarray, labels: Labels) -> tuple[np.ndarray, Labels]:
    """Undo the padding in a sweep of several problems: NaN, and repeats of a stationary policy."""
    is_known = ~np.isnan(tables).reshape(-1, *tables.shape[-3:]).all(axis=0)
    steps, states, actions = (
        np.flatnonzero(is_known.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))
    )
    if not is_known.all():
        tables = tables[(..., *np.ix_(steps, states, actions))]
        action_names = labels.actions
        if isinstance(action_names, Slots):
            action_names = Slots(action_names.names, action_names.table[np.ix_(states, actions)])
        elif action_names is not None:
            action_names = [action_names[i] for i in actions.tolist()]
        labels = Labels(labels.states and [labels.states[i] for i in states.tolist()], action_names)
    first = tables[..., :1, :, :]
    is_stationary = np.array_equal(tables, np.broadcast_to(first, tables.shape), equal_nan=True)
    return (first if is_stationary else tables), labels


def _by_label(theirs: Names, ours: Names) -> np.ndarray | None:
    """The index of each of our labels in theirs, or −1. None means match by position."""
    if theirs is None or ours is None or are_same(theirs, ours):
        return None
    positions = positions_of(theirs, ours)
    # A Dataset numbers the states and the actions of a problem that has no labels.
    is_numbered = len(theirs) == len(ours) and list(theirs) == list(range(len(theirs)))
    return None if is_numbered and (positions < 0).any() else positions


def _state_positions(problem: Problem, theirs: Names, count: int) -> np.ndarray:
    names = problem.state_names
    positions = _by_label(theirs, names)
    if positions is None or names is None:
        return np.arange(count)
    if (positions < 0).any():
        raise ValueError(f"the policy has no state {names[int(positions.argmin())]!r}")
    return positions


def _action_positions(
    problem: Problem, theirs: Names, states: np.ndarray, count: int
) -> np.ndarray:
    """For each of the problem's (state, action), the policy's column, or −1."""
    ours = problem.action_names
    if theirs is None or ours is None or Slots not in (type(theirs), type(ours)):
        positions = _by_label(theirs, ours)
        positions = np.arange(count) if positions is None else positions
        return np.broadcast_to(positions, (len(states), len(positions)))
    if not isinstance(theirs, Slots):
        theirs = Slots(theirs, np.broadcast_to(np.arange(count), (states.max() + 1, count)))
    if not isinstance(ours, Slots):
        ours = Slots(ours, np.broadcast_to(np.arange(len(ours)), (len(states), len(ours))))
    wanted = np.append(positions_of(theirs.names, ours.names), -1)[ours.table]
    columns = np.full(wanted.shape, -1)
    for column, held in enumerate(theirs.table[states].T):
        columns[(wanted == held[:, None]) & (wanted >= 0)] = column
    return columns


def _require_actions_kept(
    names: Names, tables: np.ndarray, states: np.ndarray, columns: np.ndarray
) -> None:
    is_lost = (tables > 0).reshape(-1, *tables.shape[-2:]).any(axis=0)[states]
    rows, _ = np.nonzero(columns >= 0)
    is_lost[rows, columns[columns >= 0]] = False
    if is_lost.any():
        row, column = np.argwhere(is_lost)[0]
        (action,) = action_labels(names, states[row], column)
        raise ValueError(f"the policy takes the action {action!r}, which the problem lacks")
