"""Bringing several problems to one structure, so that they share compiled code."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy.sparse

from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.interface import matrices_of
from rescrl_jax.model.moves import kernels_for, transitions_from
from rescrl_jax.model.outcomes import Outcomes
from rescrl_jax.model.steps import Timed


def stack(problems: Sequence[CMDP]) -> CMDP:
    """One problem with a leading batch axis, for `jax.vmap`.

    The problems need the same constraints, but may differ in size. Added states are never
    reached and added actions are unavailable, so no value changes.
    """
    return jax.tree.map(lambda *leaves: np.stack(leaves), *unify(problems, samples=True))


def require_problems(problems: Sequence[CMDP]) -> None:
    if not problems:
        raise ValueError("the list of problems is empty")
    for number, problem in enumerate(problems):
        if not isinstance(problem, CMDP):
            raise ValueError(f"problem {number} is a {type(problem).__name__}, not a CMDP")


def _require_same_constraints(problems: Sequence[CMDP]) -> None:
    for number, problem in enumerate(problems):
        if problem.constraint_names != problems[0].constraint_names:
            raise ValueError(
                f"problem {number} has the constraints {problem.constraint_names}, but problem 0 "
                f"has {problems[0].constraint_names}. They must be the same, in the same order."
            )


def unify(problems: Sequence[CMDP], samples: bool = False) -> list[CMDP]:
    """The problems without labels, with one pytree structure and the same shapes."""
    alike = _of_one_size(list(problems))
    if not samples or not any(problem._outcomes for problem in problems):
        return alike
    by_signal = [_common_outcomes(problems, k) for k in range(1 + len(alike[0]._rules))]
    each = zip(alike, zip(*by_signal, strict=True), strict=True)
    return [dataclasses.replace(problem, _outcomes=own) for problem, own in each]


def _common_outcomes(problems: Sequence[CMDP], signal: int) -> list[Any]:
    given = [problem._outcomes[signal] if problem._outcomes else None for problem in problems]
    if not any(given):
        return given
    each = [o or Outcomes.of_pairs(p._column(signal)) for o, p in zip(given, problems, strict=True)]
    shape = np.max([own.elsewhere.shape for own in each], axis=0)
    steps = problems[0].horizon if any(own.which is not None for own in each) else None
    return [own.padded(shape, max(len(own.values) for own in each), steps) for own in each]


def _of_one_size(problems: list[CMDP]) -> list[CMDP]:
    require_problems(problems)
    _require_same_constraints(problems)
    for number, problem in enumerate(problems):
        if problem._rules != problems[0]._rules:
            raise ValueError(
                f"problem {number} differs from problem 0 in a constraint's direction, `hard`, "
                "`per_step` or kind of `scale`"
            )
        if (problem.criterion, problem.horizon) != (problems[0].criterion, problems[0].horizon):
            raise ValueError(f"problem {number} differs from problem 0 in its criterion or horizon")
    problems = [problem._unlabelled() for problem in problems]
    layouts = {(jax.tree.structure(p), *map(np.shape, jax.tree.leaves(p))) for p in problems}
    if len(layouts) == 1:
        return problems
    states = max(problem.num_states for problem in problems)
    actions = max(problem.num_actions for problem in problems)
    masked = any(p.action_mask is not None or p.num_actions < actions for p in problems)
    steps, timed = problems[0].horizon, [p._timed for p in problems if p._timed]
    mask_steps = (steps,) if any(np.ndim(p.action_mask) == 3 for p in problems) else ()
    changing = [
        any(x is not None for x in each) for each in zip(*(t.signals for t in timed), strict=True)
    ]

    def pad(problem: CMDP) -> dict[str, Any]:
        rows, columns = (0, states - problem.num_states), (0, actions - problem.num_actions)
        own, lead = (problem.num_states, problem.num_actions), [(0, 0)] * len(mask_steps)
        mask = True if problem.action_mask is None else problem.action_mask
        allowed = np.pad(np.broadcast_to(mask, (*mask_steps, *own)), (*lead, (0, 0), columns))
        allowed = np.pad(allowed, (*lead, rows, (0, 0)), constant_values=True)
        padded = {
            "_signals": np.pad(problem._signals, (rows, columns, (0, 0))),
            "initial": np.pad(problem.initial, rows),
            "action_mask": allowed if masked else None,
        }
        if any(other._goals is not None for other in problems):
            goals = np.ones(own[0], bool) if problem._goals is None else problem._goals
            padded["_goals"] = np.pad(goals, rows)
        if not (steps and problem._timed):
            return padded
        signals = (
            np.pad(np.zeros((steps, *own)) if x is None else x, ((0, 0), rows, columns))
            if needed
            else None
            for x, needed in zip(problem._timed.signals, changing, strict=True)
        )
        final = np.pad(problem._timed.final, (rows, (0, 0)))
        return padded | {"_timed": Timed(tuple(signals), final)}

    return [
        dataclasses.replace(problem, _transitions=transitions, **pad(problem))
        for problem, transitions in zip(problems, _common(problems, states, actions), strict=True)
    ]


def _common(problems: Sequence[CMDP], states: int, actions: int) -> list[Any]:
    """Each problem's transitions, in one structure and with as many matrices as any has."""
    steps, each = problems[0].horizon, [matrices_of(problem) for problem in problems]
    count = max(len(matrices) for matrices, _ in each)
    filled = (own[min(i, len(own) - 1)] for own, _ in each for i in range(count))
    kernels = kernels_for([_padded(matrix, states, actions) for matrix in filled], steps)
    return [
        transitions_from(kernels[i * count : (i + 1) * count], which if count > 1 else None, steps)
        for i, (_, which) in enumerate(each)
    ]


def _padded(matrix: Any, states: int, actions: int) -> scipy.sparse.csr_array:
    entries, (pairs, own_states) = matrix.tocoo(), matrix.shape
    state, action = np.divmod(entries.row, pairs // own_states)
    loops = np.arange(own_states * actions, states * actions)
    where = np.append(state * actions + action, loops), np.append(entries.col, loops // actions)
    weights = np.append(entries.data, np.ones(len(loops)))
    return scipy.sparse.csr_array((weights, where), shape=(states * actions, states))
