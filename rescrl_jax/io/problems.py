"""Loading and saving problems."""

import dataclasses
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rescrl_jax.io.csv_model import read_csv_model
from rescrl_jax.io.limits import parse_limits
from rescrl_jax.io.model_file import ModelFile
from rescrl_jax.io.npz_model import read_npz_model, write_npz_problem
from rescrl_jax.io.sheet import clean_label, column_key
from rescrl_jax.io.text import naming
from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.constraints import Constraint
from rescrl_jax.model.outcomes import Listed
from rescrl_jax.model.steps import ByStep

_LARGEST_FILE = {"csv": 1e9, "npz": 16e9}  # bytes


class Asked(NamedTuple):
    """A user's words for the criterion."""

    discount: float | None
    horizon: int | None
    long_run: bool
    final_reward: Any = None
    must_reach: Any = None

    def over(self, stored: dict[str, Any]) -> dict[str, Any]:
        """A file's arguments with these. What it holds is kept, unless it clashes with them."""
        clashing = ["long_run"] * (self.discount is not None or self.horizon is not None)
        clashing += ["discount", "horizon"] * self.long_run
        clashing += ["must_reach"] * (self.discount not in (None, 1) or any(self[1:3]))
        arguments = {name: value for name, value in stored.items() if name not in clashing}
        given = self._asdict() | {"long_run": self.long_run or None, "must_reach": None}
        arguments |= {name: value for name, value in given.items() if value is not None}
        if not arguments.keys() & {"discount", "horizon", "long_run"}:
            raise ValueError(
                "it holds no discount: give one, with --discount or discount=. For plain totals, "
                "use --discount 1 or --finite-horizon (horizon=), and for means --long-run."
            )
        return arguments


def load_problem(
    path: str | os.PathLike[str],
    *,
    discount: float | None = None,
    constraints: Mapping[str, Constraint] | Sequence[str] | None = None,
    start: Any = None,
    terminal: Any = None,
    minimize: str | None = None,
    maximize: str | None = None,
    decimal: str | None = None,
    action_first: bool = False,
    horizon: int | None = None,
    final_reward: Any = None,
    long_run: bool = False,
    must_reach: Any = None,
) -> CMDP:
    """Read a CSV with a row for each transition, or an .npz of arrays.

    Args:
        path: the file.
        discount: γ, or 1 for whole episodes. It, `horizon` or `long_run` is needed, unless an
            .npz holds one.
        constraints: texts such as "damage<=3", or named constraints whose signal is a column's
            name, as in `{"damage": at_most("damage", 3)}`. They join those of a saved problem,
            and replace any of the same name.
        start: a state's label, or several to start in uniformly. The default is every state
            that is not terminal, or what an .npz holds.
        terminal: the labels of a CSV's states that have no rows, because nothing follows them.
        minimize: a column whose negative takes the place of `reward`.
        maximize: a column that takes the place of `reward`.
        decimal: a CSV's decimal mark, if its numbers do not show it.
        action_first: an .npz's tables by transition are (A, S, S).
        horizon: total this many steps. A CSV's `step` column then says when each row applies.
        final_reward: earned after the last step: one number for each state, or a dict by label.
        long_run: values are means per step in the long run.
        must_reach: the labels of the states in one of which an episode must end.
    """
    with naming(path):
        model = read_model(Path(path), terminal, decimal, horizon)
        asked = Asked(discount, horizon, long_run, final_reward, must_reach)
        return build_problem(model, asked, constraints, start, minimize, maximize, action_first)


def save_problem(problem: CMDP, path: str | os.PathLike[str]) -> None:
    """Write the whole problem to an .npz, which `load_problem` reads back."""
    if Path(path).suffix != ".npz":
        raise ValueError(f"{path} must end in .npz")
    write_npz_problem(problem, Path(path))


def read_model(path: Path, terminal: Any, decimal: str | None, horizon: int | None) -> ModelFile:
    if horizon is not None:
        horizon = checks.whole(horizon, "the horizon", least=1)
    kind, size = "npz" if path.suffix.lower() == ".npz" else "csv", path.stat().st_size
    if size > _LARGEST_FILE[kind]:
        limit = _LARGEST_FILE[kind] / 1e9
        raise ValueError(f"it is {size / 1e9:.2f} GB, and the limit for a .{kind} is {limit:g} GB")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise ValueError("save the sheet as a UTF-8 CSV first")
    if kind == "csv":
        return read_csv_model(path, _labels(terminal), decimal, horizon)
    if _labels(terminal):
        raise ValueError("terminal states are for CSV files: in an .npz, give them a self-loop")
    if decimal:
        warnings.warn("a decimal mark has no effect: an .npz holds no text numbers", stacklevel=3)
    return read_npz_model(path)


def build_problem(
    model: ModelFile,
    asked: Asked,
    constraints: Mapping[str, Constraint] | Sequence[str] | None,
    start: Any,
    minimize: str | None,
    maximize: str | None,
    action_first: bool,
) -> CMDP:
    arguments = asked.over(model.arguments)
    if action_first and not model.has_free_order:
        raise ValueError(
            "--action-first (action_first=) is for an .npz of your own (A, S, S) arrays. The order "
            "of this file is known, so leave it out."
        )
    by_label = arguments.pop("final_reward") if isinstance(asked.final_reward, Mapping) else None
    if minimize and maximize:
        raise ValueError("give a column to minimize or one to maximize, not both")
    reward = _reward(model, minimize or maximize)
    if not isinstance(constraints, Mapping):
        limits = parse_limits(_labels(constraints))
        if limits.thresholds:
            name = next(iter(limits.thresholds))
            raise ValueError(f"{name!r} has several thresholds: sweep over 'threshold.{name}'")
        constraints = limits.constraints
    resolved = {
        name: dataclasses.replace(given, signal=model.signal(given.signal))
        if isinstance(getattr(given, "signal", None), str)
        else given
        for name, given in constraints.items()
    }
    problem = CMDP.from_arrays(
        reward=_negated(reward, minimize) if minimize else reward,
        constraints={**model.constraints, **resolved},
        action_first=action_first,
        **arguments,
    )
    if by_label is not None:
        final = np.zeros(problem.num_states)
        values = checks.finite(list(by_label.values()), "final_reward")
        final[_numbers_of(problem, list(by_label), "state in final_reward:")] = values
        problem = problem.replace(final_reward=final)
    if _labels(asked.must_reach):
        problem = problem.replace(must_reach=_numbers_of(problem, asked.must_reach, "goal state"))
    if not _labels(start):
        return problem
    if absent := set(_labels(start)) & set(model.absent):
        raise ValueError(f"the start state {min(absent)!r} has no rows for step 0")
    chosen = np.isin(np.arange(problem.num_states), _numbers_of(problem, start, "start state"))
    return problem.replace(initial=chosen / chosen.sum())


def _numbers_of(problem: CMDP, labels: Any, what: str) -> list[int]:
    states = {
        str(name): i for i, name in enumerate(problem.state_names or range(problem.num_states))
    }
    for label in _labels(labels):
        if label not in states:
            raise checks.unknown(what, label, states)
    return [states[label] for label in _labels(labels)]


def _negated(signal: Any, what: str) -> Any:
    if isinstance(signal, ByStep):
        return ByStep([_negated(own, what) for own in signal.values])
    if isinstance(signal, Listed):
        return Listed(
            _negated(signal.expected, what), signal.outcomes and signal.outcomes.times(-1)
        )
    return 0.0 - checks.as_floats(signal, what)


def _reward(model: ModelFile, goal: str | None) -> Any:
    try:
        return model.signal(goal or "reward")
    except ValueError as error:
        if goal or "reward" in map(column_key, model.signal_names):
            raise
        raise ValueError(
            f"{error}. Name the one to optimise, with --minimize or --maximize (or minimize=)."
        ) from None


def _labels(given: Any) -> list[str]:
    given = [] if given is None else [given] if np.ndim(given) == 0 else given
    return [clean_label(label) for label in given]
