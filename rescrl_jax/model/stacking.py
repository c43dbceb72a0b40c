"""Padding several problems to one structure, so that they share compiled code."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy.sparse

from rescrl_jax.linalg.layered import Layered
from rescrl_jax.linalg.transitions import Transitions
from rescrl_jax.model.constrained import Constrained, require_problem
from rescrl_jax.model.moves import kernels_for, transitions_from
from rescrl_jax.model.outcomes import Outcomes
from rescrl_jax.model.problem import Problem, require_table
from rescrl_jax.model.steps import Timed


def stack(problems: Sequence[Problem]) -> Problem:
    """One problem with a leading batch axis, for `jax.vmap`.

    The problems need the same constraints, but may differ in size. Added states are never
    reached and added actions are unavailable, so no value changes.
    """
    for problem in problems:
        require_table(problem, "stack")
    return jax.tree.map(lambda *leaves: np.stack(leaves), *unify(problems, samples=True))


def require_problems(problems: Sequence[Constrained]) -> None:
    if not problems:
        raise ValueError("the list of problems is empty")
    for number, problem in enumerate(problems):
        require_problem(problem, f"problem {number}")


def _require_same_constraints(problems: Sequence[Problem]) -> None:
    for number, problem in enumerate(problems):
        if problem.constraint_names != problems[0].constraint_names:
            raise ValueError(
                f"problem {number} has the constraints {problem.constraint_names}, but problem 0 "
                f"has {problems[0].constraint_names}. They must be the same, in the same order."
            )


def unify(problems: Sequence[Problem], samples: bool = False) -> list[Problem]:
    """The problems without labels, with one pytree structure and the same shapes."""
    alike = _of_one_size(list(problems))
    if not samples or not any(problem._outcomes for problem in problems):
        return alike
    by_signal = [_common_outcomes(problems, k) for k in range(1 + len(alike[0]._rules))]
    by_problem = zip(*by_signal, strict=True)
    return [
        dataclasses.replace(problem, _outcomes=outcomes)
        for problem, outcomes in zip(alike, by_problem, strict=True)
    ]


def _common_outcomes(problems: Sequence[Problem], signal: int) -> Sequence[Outcomes | None]:
    """One signal's outcomes in each problem, padded to one shape."""
    given = [problem._outcomes[signal] if problem._outcomes else None for problem in problems]
    if not any(given):
        return given
    filled = [
        outcomes or Outcomes.of_pairs(problem._column(signal))
        for outcomes, problem in zip(given, problems, strict=True)
    ]
    shape = np.max([outcomes.elsewhere.shape for outcomes in filled], axis=0)
    entries = max(len(outcomes.values) for outcomes in filled)
    steps = problems[0].horizon if any(outcomes.which is not None for outcomes in filled) else None
    return [outcomes.padded(shape, entries, steps) for outcomes in filled]


def _require_same_rules(problems: Sequence[Problem]) -> None:
    for number, problem in enumerate(problems):
        if problem._rules != problems[0]._rules:
            raise ValueError(
                f"problem {number} differs from problem 0 in a constraint's direction, `hard`, "
                "`per_step` or kind of `scale`"
            )
        if (problem.criterion, problem.horizon) != (problems[0].criterion, problems[0].horizon):
            raise ValueError(f"problem {number} differs from problem 0 in its criterion or horizon")


def _of_one_size(problems: list[Problem]) -> list[Problem]:
    require_problems(problems)
    _require_same_constraints(problems)
    _require_same_rules(problems)
    problems = [problem.unlabelled() for problem in problems]
    layouts = {(jax.tree.structure(p), *map(np.shape, jax.tree.leaves(p))) for p in problems}
    if len(layouts) == 1:
        return problems
    states = max(problem.num_states for problem in problems)
    actions = max(problem.num_actions for problem in problems)
    masked = any(p.action_mask is not None or p.num_actions < actions for p in problems)
    steps = problems[0].horizon
    mask_steps = (steps,) if any(np.ndim(p.action_mask) == 3 for p in problems) else ()
    has_goals = any(p.goals is not None for p in problems)
    by_signal = zip(*(p._timed.signals for p in problems if p._timed), strict=True)
    changes = [any(table is not None for table in tables) for tables in by_signal]

    def pad(problem: Problem) -> dict[str, Any]:
        shape = (problem.num_states, problem.num_actions)
        rows = (0, states - problem.num_states)
        columns = (0, actions - problem.num_actions)
        leading = [(0, 0)] * len(mask_steps)
        mask = True if problem.action_mask is None else problem.action_mask
        # An added action is unavailable, except in an added state, which must have some.
        allowed = np.pad(np.broadcast_to(mask, (*mask_steps, *shape)), (*leading, (0, 0), columns))
        allowed = np.pad(allowed, (*leading, rows, (0, 0)), constant_values=True)
        padded = {
            "_signals": np.pad(problem._signals, (rows, columns, (0, 0))),
            "initial": np.pad(problem.initial, rows),
            "action_mask": allowed if masked else None,
        }
        if has_goals:
            goals = np.ones(problem.num_states, bool) if problem.goals is None else problem.goals
            padded["goals"] = np.pad(goals, rows)
        if not (steps and problem._timed):
            return padded
        shape_by_step = (steps, *shape)

        def padded_by_step(table: np.ndarray | None) -> np.ndarray:
            table = np.zeros(shape_by_step) if table is None else table
            return np.pad(table, ((0, 0), rows, columns))

        signals = tuple(
            padded_by_step(table) if is_needed else None
            for table, is_needed in zip(problem._timed.signals, changes, strict=True)
        )
        final = np.pad(problem._timed.final, (rows, (0, 0)))
        return padded | {"_timed": Timed(signals, final)}

    common = _common_transitions(problems, states, actions)
    return [
        dataclasses.replace(problem, kernel=transitions, **pad(problem))
        for problem, transitions in zip(problems, common, strict=True)
    ]


def _common_transitions(
    problems: Sequence[Problem], states: int, actions: int
) -> list[Transitions | Layered]:
    """Each problem's transitions, in one structure and with as many matrices as any has."""
    steps = problems[0].horizon
    by_problem = [problem.matrices() for problem in problems]
    count = max(len(matrices) for matrices, _ in by_problem)
    # A problem with fewer repeats its last.
    filled = (
        matrices[min(i, len(matrices) - 1)] for matrices, _ in by_problem for i in range(count)
    )
    kernels = kernels_for([_padded(matrix, states, actions) for matrix in filled], steps)
    return [
        transitions_from(kernels[i * count : (i + 1) * count], which if count > 1 else None, steps)
        for i, (_, which) in enumerate(by_problem)
    ]


def _padded(matrix: scipy.sparse.csr_array, states: int, actions: int) -> scipy.sparse.csr_array:
    """Padded to this many states and actions. Each added state is absorbing."""
    entries = matrix.tocoo()
    old_pairs, old_states = matrix.shape
    state, action = np.divmod(entries.row, old_pairs // old_states)
    loops = np.arange(old_states * actions, states * actions)
    rows = np.append(state * actions + action, loops)
    columns = np.append(entries.col, loops // actions)
    weights = np.append(entries.data, np.ones(len(loops)))
    return scipy.sparse.csr_array((weights, (rows, columns)), shape=(states * actions, states))
