"""Reading a user's transitions, and storing them for the kernel that suits them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.aliases import AnyArray
from rescrl_jax.linalg.dense import Dense
from rescrl_jax.linalg.layered import Layered
from rescrl_jax.linalg.structure import pack
from rescrl_jax.model import arrays, checks
from rescrl_jax.model.arrays import Rows, TableLike
from rescrl_jax.model.labels import Names
from rescrl_jax.model.memory import require_horizon_fits, require_problem_fits
from rescrl_jax.model.steps import ByStep, at_step, during, each_step, first_occurrences, read_masks


class Moves(NamedTuple):
    matrices: list[Any]  # the distinct (S·A, S) probabilities
    which: np.ndarray | None  # (step,) the matrix of each, if there are several
    space: arrays.Space

    def at(self, step: int) -> Any:
        return self.matrices[0 if self.which is None else self.which[step]]


def read_moves(
    given: TableLike | ByStep,
    steps: int | None,
    mask: TableLike | ByStep | None,
    names: tuple[Names, Names],
    *,
    action_first: bool,
    num_constraints: int,
) -> Moves:
    """Check the transitions. `names` are those of the states and of the actions."""
    changes = isinstance(given, ByStep)
    tables = each_step(given, "transitions", steps) if isinstance(given, ByStep) else [given]
    distinct, which = first_occurrences(tables)
    matrices = {}
    for step in distinct:
        with at_step(step if changes else None):
            matrices[step] = arrays.read_rows(tables[step], "transitions", action_first)
            if matrices[step].shape != matrices[0].shape:
                raise ValueError("transitions must have the states and actions of step 0")
    pairs, states = shape = matrices[0].shape
    entries = sum(_count_entries(rows) for rows in matrices.values())
    require_problem_fits(states, pairs // states, entries, num_constraints)
    require_horizon_fits(steps, pairs)
    mask = read_masks(mask, steps, lambda step_mask: arrays.read_space(shape, step_mask, *names))
    space = dataclasses.replace(arrays.read_space(shape, None, *names), mask=mask)
    for step, rows in matrices.items():
        if not checks.is_traced(rows):
            with at_step(step if changes else None):
                available = during(space, which == step if changes else slice(None))
                matrices[step] = arrays.read_probabilities(rows, available)
    numbers = np.searchsorted(list(matrices), which).astype(np.int32)
    return Moves(list(matrices.values()), numbers if len(matrices) > 1 else None, space)


def replaced_moves(old: Any, given: Any, space: arrays.Space, steps: int | None) -> Any:
    """The stored transitions with new probabilities. Traced ones keep the kernel's structure."""
    is_vector = not (isinstance(given, ByStep) or arrays.is_sparse(given)) and np.ndim(given) == 1
    kernel = old if steps is None else old.kernels
    is_constant = not isinstance(given, ByStep) and (steps is None or old.which is None)
    if is_vector and not is_constant:
        raise ValueError("the transitions change by step, so give them by_step, not as a vector")
    if is_vector and not checks.is_traced(kernel):
        matrix = kernel.to_scipy()
        if len(given) != matrix.nnz:
            raise ValueError(
                f"transitions has {len(given):,} numbers, but must have {matrix.nnz:,}"
            )
        if not checks.is_traced(given):
            matrix.data = checks.as_floats(given, "transitions")
            given = matrix
    if is_constant and checks.is_traced((given, kernel) if is_vector else given):
        refilled = _refilled(kernel, checks.as_floats(given, "transitions"))
        return transitions_from([refilled], None, steps)
    names = space.state_names, space.action_names
    mask = _as_given(space.mask)
    moves = read_moves(given, steps, mask, names, action_first=False, num_constraints=0)
    if (moves.space.states, moves.space.actions) != (space.states, space.actions):
        raise ValueError(
            f"transitions must be for {space.states} states and {space.actions} actions"
        )
    return transitions_from(kernels_for(moves.matrices, steps), moves.which, steps)


def _as_given(mask: AnyArray | None) -> Any:
    return ByStep(mask) if mask is not None and np.ndim(mask) == 3 else mask


def _refilled(kernel: Any, given: Array) -> Any:
    """The kernel with other probabilities for its present non-zeros."""
    pair, successor, chance = kernel.entries()
    states, actions = kernel.shape
    if given.ndim == 1:
        # A vector is in CSR order, and leaves out the kernel's padding.
        rank = jnp.argsort(jnp.lexsort((successor, pair, chance == 0)))
        return kernel.with_chances(jnp.where(chance != 0, jnp.asarray(given)[rank], 0))
    if given.shape != (states, actions, states):
        raise ValueError(
            f"transitions has shape {given.shape}, but must be {(states, actions, states)}"
        )
    if isinstance(kernel, Dense):
        return Dense(given)
    chances = jnp.where(chance != 0, given.reshape(-1, states)[pair, successor], 0)
    # Traced code cannot raise. A probability outside the sparsity pattern gives status NONFINITE.
    fits = jnp.count_nonzero(chances) == jnp.count_nonzero(given)
    return kernel.with_chances(jnp.where(fits, chances, jnp.nan))


def _count_entries(rows: Rows) -> int:
    if checks.is_traced(rows) or arrays.is_sparse(rows):
        return int(rows.size)
    return int((rows != 0).sum())


def kernels_for(matrices: Sequence[Any], steps: int | None) -> list[Any]:
    """Kernels with one structure. A finite horizon has no linear solves, so it needs no band."""
    if not checks.is_traced(list(matrices)):
        return pack(matrices, banded=steps is None)
    dense = (rows.toarray() if arrays.is_sparse(rows) else rows for rows in matrices)
    return [Dense(rows.reshape(rows.shape[1], -1, rows.shape[1])) for rows in dense]


def transitions_from(kernels: Sequence[Any], which: Any, steps: int | None) -> Any:
    """One problem's kernels, as its transitions."""
    if steps is None:
        return kernels[0]
    if which is None:
        return Layered(kernels[0], None, steps)
    stacked = jax.tree.map(lambda *leaves: checks.array_module(leaves).stack(leaves), *kernels)
    return Layered(stacked, which, steps)
