"""Loading and saving problems."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from numpy.typing import ArrayLike

from rescrl_jax.io.building import Asked, Reading, build_problem
from rescrl_jax.io.cmdp import CMDP
from rescrl_jax.io.npz_model import write_npz_problem
from rescrl_jax.io.sources import read_model
from rescrl_jax.io.text import naming
from rescrl_jax.model.constraints import Constraint
from rescrl_jax.model.problem import require_table


def load_problem(
    path: str | os.PathLike[str] | pd.DataFrame,
    *,
    discount: float | None = None,
    constraints: Mapping[str, Constraint] | Sequence[str] | None = None,
    start: object = None,
    terminal: object = None,
    minimize: str | None = None,
    maximize: str | None = None,
    decimal: str | None = None,
    action_first: bool = False,
    horizon: int | None = None,
    final_reward: ArrayLike | Mapping[Any, float] | Callable[[Any], float] | None = None,
    long_run: bool = False,
    must_reach: object = None,
    query: str | None = None,
    constants: Mapping[str, Any] | str | None = None,
    soft: bool = False,
) -> CMDP:
    """Load a CSV with a row for each transition, an .npz of arrays, or a model checker's file.

    Args:
        path: a CSV or a DataFrame, an .npz, or a PRISM, JANI or DRN file.
        discount: γ, or 1 for episode totals. It, `horizon` or `long_run` is needed, unless an
            .npz holds one.
        constraints: texts such as "damage<=3", or named constraints whose signal is a column's
            name, as in `{"damage": at_most("damage", 3)}`. They join those of a saved problem,
            and replace any of the same name.
        start: a state's label, or several to start in uniformly. The default is uniform over the
            non-terminal states, or the distribution stored in an .npz.
        terminal: the terminal states of a CSV or DataFrame, which have no rows: their labels, a
            predicate on labels, or True for all states with no rows.
        minimize: a column whose negative takes the place of `reward`.
        maximize: a column that takes the place of `reward`.
        decimal: a CSV's decimal mark, if its numbers do not show it.
        action_first: an .npz's per-transition arrays are (A, S, S).
        horizon: a finite horizon. A CSV's `step` column then says when each row applies.
        final_reward: earned after the last step: one number for each state, or a dict by label.
        long_run: use the long-run average per step.
        must_reach: the labels of the goal states, in one of which an episode must end.
        query: for a model checker's file, in PRISM's syntax, or a JANI file's own property.
        constants: the values of the constants that the file leaves undefined.
        soft: make the query's bounds soft constraints, which may be relaxed at a cost.
    """
    with naming(path):
        model = read_model(path, Reading(terminal, decimal, horizon, query, constants, soft))
        asked = Asked(discount, horizon, long_run, final_reward, must_reach)
        return build_problem(
            CMDP, model, asked, constraints, start, minimize, maximize, action_first
        )


def save_problem(problem: CMDP, path: str | os.PathLike[str]) -> None:
    """Write the whole problem to an .npz, which `load_problem` reads back."""
    require_table(problem, "save_problem")
    if Path(path).suffix != ".npz":
        raise ValueError(f"{path} must end in .npz")
    write_npz_problem(problem, Path(path))
