"""Running an algorithm's host solver (`Hooks.host`), and giving what a compiled run would."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rescrl_jax.core.loop import Recording
from rescrl_jax.core.solution import Average, History, Solution, with_mixture
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.scaled_cost import ScaledCost


def in_float64(tree: Any) -> Any:
    """The pytree as NumPy arrays. Those that already are NumPy's float64 are not copied."""

    def convert(leaf: Any) -> np.ndarray:
        leaf = np.asarray(leaf)
        return leaf.astype(np.float64, copy=False) if leaf.dtype.kind == "f" else leaf

    return jax.tree.map(convert, tree)


def run_on_host(
    solver: Any,
    inputs: tuple[CMDP, Cost, Any],
    recording: Recording,
    dtype: np.dtype,
    watch: Callable[[float], None],
) -> Solution:
    """One run, as NumPy arrays of `dtype`. `inputs` are its problem, cost and algorithm."""
    problem, cost, algorithm = inputs
    # A cost of the user's own is a JAX function. It must be run, not traced, and in float64.
    with jax.enable_x64(True), jax.core.eval_context():
        found = solver(problem, cost, algorithm, dtype, watch)
        solution = dataclasses.replace(
            found,
            history=None if recording.records is None else _no_records(found, recording),
            average=_average(found, ScaledCost.of(problem, cost)) if recording.average else None,
        )

    def convert(leaf: Any) -> np.ndarray:
        leaf = np.asarray(leaf)
        return leaf.astype(dtype if leaf.dtype.kind == "f" else np.int32, copy=False)

    with np.errstate(over="ignore"):
        return with_mixture(jax.tree.map(convert, solution), found)


def _no_records(solution: Solution, recording: Recording) -> History:
    names = [field.name for field in dataclasses.fields(History) if field.name != "step"]
    fields: Any = {name: np.zeros((0, *np.shape(getattr(solution, name)))) for name in names}
    fields["policy"] = fields["policy"] if recording.policies else None
    return History(**fields | {"step": np.zeros(0, np.int32)})


def _average(solution: Solution, cost: ScaledCost) -> Average:
    """A direct method has one iterate, which is its own average."""
    fields: Any = {f.name: getattr(solution, f.name, None) for f in dataclasses.fields(Average)}
    return Average(**fields | {"cost": cost.value(solution.relaxation)})
