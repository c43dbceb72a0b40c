"""Bringing several problems to one structure, so that they share compiled code."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy.sparse

from rescrl_jax.linalg.structure import pack
from rescrl_jax.model.cmdp import CMDP


def stack(problems: Sequence[CMDP]) -> CMDP:
    """One problem with a leading batch axis, for `jax.vmap`.

    The problems need the same constraints, but may differ in size. Added states are never
    reached and added actions are unavailable, so no value changes.
    """
    return jax.tree.map(lambda *leaves: np.stack(leaves), *unify(problems))


def require_same_constraints(problems: Sequence[CMDP]) -> None:
    if not problems:
        raise ValueError("the list of problems is empty")
    for number, problem in enumerate(problems):
        if not isinstance(problem, CMDP):
            raise ValueError(f"problem {number} is a {type(problem).__name__}, not a CMDP")
        if problem.constraint_names != problems[0].constraint_names:
            raise ValueError(
                f"problem {number} has the constraints {problem.constraint_names}, but problem 0 "
                f"has {problems[0].constraint_names}. They must be the same, in the same order."
            )


def unify(problems: Sequence[CMDP]) -> list[CMDP]:
    """The problems without labels, with one pytree structure and the same shapes."""
    problems = list(problems)
    require_same_constraints(problems)
    for number, problem in enumerate(problems):
        if problem._rules != problems[0]._rules:
            raise ValueError(
                f"problem {number} differs from problem 0 in a constraint's direction, `hard`, "
                "`per_step` or kind of `scale`"
            )
    problems = [problem._unlabelled() for problem in problems]
    layouts = {(jax.tree.structure(p), *map(np.shape, jax.tree.leaves(p))) for p in problems}
    if len(layouts) == 1:
        return problems
    states = max(problem.num_states for problem in problems)
    actions = max(problem.num_actions for problem in problems)
    masked = any(p.action_mask is not None or p.num_actions < actions for p in problems)
    packed = pack([_padded_matrix(problem, states, actions) for problem in problems])

    def pad(problem: CMDP) -> dict[str, Any]:
        rows, columns = (0, states - problem.num_states), (0, actions - problem.num_actions)
        mask = problem.action_mask
        allowed = np.ones(problem.reward.shape, bool) if mask is None else mask
        allowed = np.pad(np.pad(allowed, ((0, 0), columns)), (rows, (0, 0)), constant_values=True)
        return {
            "_signals": np.pad(problem._signals, (rows, columns, (0, 0))),
            "initial": np.pad(problem.initial, rows),
            "action_mask": allowed if masked else None,
        }

    return [
        dataclasses.replace(problem, _transitions=transitions, **pad(problem))
        for problem, transitions in zip(problems, packed, strict=True)
    ]


def _padded_matrix(problem: CMDP, states: int, actions: int) -> scipy.sparse.csr_array:
    entries = problem.transition_matrix().tocoo()
    state, action = np.divmod(entries.row, problem.num_actions)
    loops = np.arange(problem.num_states * actions, states * actions)
    where = np.append(state * actions + action, loops), np.append(entries.col, loops // actions)
    weights = np.append(entries.data, np.ones(len(loops)))
    return scipy.sparse.csr_array((weights, where), shape=(states * actions, states))
