"""Reading a user's transitions, and storing them for the kernel that suits them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rescrl_jax.linalg.dense import Dense
from rescrl_jax.linalg.layered import Layered
from rescrl_jax.linalg.structure import pack
from rescrl_jax.model import arrays, checks
from rescrl_jax.model.memory import require_horizon_fits, require_problem_fits
from rescrl_jax.model.steps import ByStep, at_step, during, each_step, read_masks


class Moves(NamedTuple):
    matrices: list[Any]  # the distinct (S·A, S) probabilities
    which: np.ndarray | None  # (step,) the matrix of each, if there are several
    space: arrays.Space

    def at(self, step: int) -> Any:
        return self.matrices[0 if self.which is None else self.which[step]]


def read_moves(
    given: Any, steps: int | None, mask: Any, names: tuple[Any, Any], first: bool, limits: int
) -> Moves:
    """`first` is whether the action is the first axis, and `limits` counts the constraints."""
    changes = isinstance(given, ByStep)
    listed = each_step(given, "transitions", steps) if changes else [given]
    firsts: dict[int, int] = {}
    which = np.array([firsts.setdefault(id(own), step) for step, own in enumerate(listed)])
    matrices = {}
    for step in firsts.values():
        with at_step(step if changes else None):
            matrices[step] = arrays.read_rows(listed[step], "transitions", first)
            if matrices[step].shape != matrices[0].shape:
                raise ValueError("transitions must have the states and actions of step 0")
    pairs, states = shape = matrices[0].shape
    count = sum(_count(rows) for rows in matrices.values())
    require_problem_fits(states, pairs // states, count, limits)
    require_horizon_fits(steps, pairs)
    mask = read_masks(mask, steps, lambda own: arrays.read_space(shape, own, *names))
    space = dataclasses.replace(arrays.read_space(shape, None, *names), mask=mask)
    for step, rows in matrices.items():
        if not checks.is_traced(rows):
            with at_step(step if changes else None):
                own = during(space, which == step if changes else slice(None))
                matrices[step] = arrays.read_probabilities(rows, own)
    numbers = np.searchsorted(list(matrices), which).astype(np.int32)
    return Moves(list(matrices.values()), numbers if len(matrices) > 1 else None, space)


def _count(rows: Any) -> int:
    return int(rows.size if checks.is_traced(rows) or arrays.is_sparse(rows) else (rows != 0).sum())


def kernels_for(matrices: Sequence[Any], steps: int | None) -> list[Any]:
    """In one common structure. A finite horizon solves no equations, so it needs no band."""
    if not checks.is_traced(list(matrices)):
        return pack(matrices, banded=steps is None)
    dense = (rows.toarray() if arrays.is_sparse(rows) else rows for rows in matrices)
    return [Dense(rows.reshape(rows.shape[1], -1, rows.shape[1])) for rows in dense]


def stored(kernels: Sequence[Any], which: Any, steps: int | None) -> Any:
    """One problem's kernels, as its transitions."""
    if steps is None:
        return kernels[0]
    if which is None:
        return Layered(kernels[0], None, steps)
    stacked = jax.tree.map(lambda *each: checks.array_module(each).stack(each), *kernels)
    return Layered(stacked, which, steps)
