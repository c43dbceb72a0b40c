"""A policy as a table in the user's labels."""

import contextlib
from typing import Any

import numpy as np
import pandas as pd

from rescrl_jax.core.solution import Solution, Status, tables_of
from rescrl_jax.host.graphs import reached
from rescrl_jax.host.pairs import Pairs
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.interface import meaning_of, notes_of
from rescrl_jax.model.labels import action_labels, labels_at, parts_of

OWN_COLUMNS = "draw", "weight", "step", "state", "action", "chance", "share", "logged"


def visited_table(problem: CMDP, run: Solution) -> pd.DataFrame:
    model, frames, logged = meaning_of(problem).on_host(), [], notes_of(problem).logged
    ends = _ends(problem)
    for draw, (weight, table) in enumerate(tables_of(run), 1):
        visits = model.visits_of(table)
        shown = (visits > 0 if problem.horizon else _reached(problem, table)) & ~ends
        taken = np.nonzero(table * shown[..., None])
        order = np.lexsort((_ranks(problem.state_names, taken[-2]), *taken[:-2]))
        *step, state, action = taken = tuple(own[order] for own in taken)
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


def _ranks(names: Any, states: np.ndarray) -> np.ndarray:
    """Values are sorted if they can be. Text keeps the model's order."""
    distinct, places = np.unique(states, return_inverse=True)
    labels = labels_at(names, distinct)
    with contextlib.suppress(TypeError):
        if not any(isinstance(own, str) for own in labels):
            return np.argsort(np.argsort(labels, kind="stable"))[places]
    return states


def _reached(problem: CMDP, table: np.ndarray) -> np.ndarray:
    pairs = Pairs(problem.transition_matrix(), np.arange(table.size) // problem.num_actions)
    return reached(pairs.graph(table.ravel()), np.asarray(problem.initial) > 0)


def _ends(problem: CMDP) -> np.ndarray:
    """The states in which there is nothing to choose, and nothing more happens."""
    mask, count = problem.action_mask, problem.num_actions
    mask = np.ones((problem.num_states, count), bool) if mask is None else mask
    if mask.ndim > 2 or np.ndim(problem.utilities) > 3 or problem.reward.ndim > 2:
        return np.zeros(problem.num_states, bool)
    pairs = Pairs.of(problem.transition_matrix().copy(), np.arange(mask.size) // count)
    is_busy = (
        (pairs.leaving > 0).reshape(mask.shape) | (problem.reward != 0) | problem.utilities.any(0)
    )
    return (mask.sum(axis=1) == 1) & ~(is_busy & mask).any(axis=1)


def _with_parts(name: str, labels: np.ndarray, taken: dict[str, Any]) -> dict[str, Any]:
    """A column of labels, and one for each of their parts."""
    if labels.dtype != object:
        return {name: labels}
    numbers: dict[Any, int] = {}
    places = [numbers.setdefault(label, len(numbers)) for label in labels]
    rows = [{name: label} | parts_of(label, name) for label in numbers]
    frame = pd.DataFrame(rows, columns=None if rows else [name]).iloc[places]
    used = {*OWN_COLUMNS, *taken} - {name}
    return {f"{name}_{key}" if key in used else key: own.to_numpy() for key, own in frame.items()}
