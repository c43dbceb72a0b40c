"""A policy as a DataFrame in the user's labels."""

import contextlib
from typing import Any

import numpy as np
import pandas as pd

from rescrl_jax.aliases import Label
from rescrl_jax.core.solution import Solution, Status, tables_of
from rescrl_jax.markov.graphs import reached
from rescrl_jax.markov.pairs import Pairs
from rescrl_jax.model.labels import Names, action_labels, labels_at, parts_of
from rescrl_jax.model.on_host import host_model
from rescrl_jax.model.problem import Problem

_FIXED_COLUMNS = "draw", "weight", "step", "state", "action", "chance", "share", "logged"


def visited_table(problem: Problem, run: Solution) -> pd.DataFrame:
    """One row per visited state–action pair, with its share of the total occupancy."""
    model = host_model(problem)
    logged = problem.notes.logged
    is_terminal = _terminal_states(problem)
    frames = []
    for draw, (weight, table) in enumerate(tables_of(run), 1):
        visits = model.visits_of(table)
        shown = (visits > 0 if problem.horizon else _reached(problem, table)) & ~is_terminal
        taken = np.nonzero(table * shown[..., None])
        order = np.lexsort((_ranks(problem.state_names, taken[-2]), *taken[:-2]))
        taken = tuple(indices[order] for indices in taken)
        *step, state, action = taken
        columns: dict[str, Any] = {}
        columns |= {"draw": draw, "weight": weight} if run.status == Status.NEEDS_MIXTURE else {}
        columns |= {"step": step[0]} if step else {}
        columns |= _with_parts("state", labels_at(problem.state_names, state), columns)
        columns |= _with_parts(
            "action", action_labels(problem.action_names, state, action), columns
        )
        columns |= {"chance": table[taken], "share": weight * visits[taken[:-1]] * table[taken]}
        columns |= {} if logged is None else {"logged": logged[state, action]}
        frames.append(pd.DataFrame(columns))
    frame = pd.concat(frames, ignore_index=True)
    return frame.assign(share=frame["share"] / (frame["share"].sum() or 1))


def _ranks(names: Names, states: np.ndarray) -> np.ndarray:
    """Sort keys for states. Values are sorted if they can be. Text keeps the model's order."""
    distinct, inverse = np.unique(states, return_inverse=True)
    labels = labels_at(names, distinct)
    with contextlib.suppress(TypeError):
        if not any(isinstance(label, str) for label in labels):
            return np.argsort(np.argsort(labels, kind="stable"))[inverse]
    return states


def _reached(problem: Problem, table: np.ndarray) -> np.ndarray:
    pairs = Pairs(problem.transition_matrix(), np.arange(table.size) // problem.num_actions)
    return reached(pairs.graph(table.ravel()), np.asarray(problem.initial) > 0)


def _terminal_states(problem: Problem) -> np.ndarray:
    """The absorbing states that have a single action, zero reward and zero utilities."""
    mask = problem.action_mask
    if mask is None:
        mask = np.ones((problem.num_states, problem.num_actions), bool)
    if mask.ndim > 2 or np.ndim(problem.utilities) > 3 or problem.reward.ndim > 2:
        return np.zeros(problem.num_states, bool)
    pairs = Pairs.of(
        problem.transition_matrix().copy(), np.arange(mask.size) // problem.num_actions
    )
    has_effect = (
        (pairs.leaving > 0).reshape(mask.shape) | (problem.reward != 0) | problem.utilities.any(0)
    )
    return (mask.sum(axis=1) == 1) & ~(has_effect & mask).any(axis=1)


def _with_parts(name: str, labels: np.ndarray, existing: dict[str, Any]) -> dict[str, Any]:
    """A column of labels, and one for each of their parts."""
    if labels.dtype != object:
        return {name: labels}
    numbers: dict[Label, int] = {}
    inverse = [numbers.setdefault(label, len(numbers)) for label in labels]
    rows = [{name: label} | parts_of(label, name) for label in numbers]
    frame = pd.DataFrame(rows, columns=None if rows else [name]).iloc[inverse]
    used = {*_FIXED_COLUMNS, *existing} - {name}
    return {
        f"{name}_{key}" if key in used else key: column.to_numpy() for key, column in frame.items()
    }
