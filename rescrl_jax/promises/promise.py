"""`rc.promise`: choose a policy on half of a log, and bound it on the other half.

Bounds from the half that chose it would be too hopeful, because the optimiser picks the pairs whose
noise flatters them.
"""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from rescrl_jax.analysis.values import most_of, precisely
from rescrl_jax.core.solution import Solution, Status, tables_of
from rescrl_jax.io.building import Asked, ModelFile, Reading, build_problem, read_constraints
from rescrl_jax.io.log_model import Log
from rescrl_jax.io.problems import checked_source
from rescrl_jax.io.text import naming, printable
from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.constraints import Constraint
from rescrl_jax.model.interface import constraints_of, meaning_of, notes_of
from rescrl_jax.promises.posterior import Posterior
from rescrl_jax.reports.report import Report
from rescrl_jax.reports.tables import number, table_text
from rescrl_jax.reports.wording import goal_words, support_words
from rescrl_jax.solving import solve

_TIGHTER = 2  # margins
_BEYOND_A_BOUND, _MOST_DRAWS = 50, 100_000


@dataclass(frozen=True, repr=False, eq=False)
class Promise:
    problem: CMDP  # the model of the first half, with its limits tightened
    solution: Solution  # of that
    limits: pd.DataFrame
    holds: bool  # whether every limit's bound is met
    confidence: float
    reward_value: float  # as the second half estimates it

    def __repr__(self) -> str:
        limits, level = self.limits, f"at a confidence of {self.confidence:g}"
        shown = limits[["asked", "aimed_at", "estimate", "bound"]]
        steps = limits["per_step"].map({True: " a step", False: ""})
        rows = zip(limits.index + " " + limits["limit"] + steps, *shown.T.to_numpy(), strict=True)
        lines = [
            f"Every limit holds, {level}." if self.holds else f"No promise can be made {level}."
        ]
        for name, more in limits["more_data"][~limits["holds"]].items():
            remedy = f"About {more:.2g} times as much data might do.".replace("e+0", "e")
            hopeless = (
                "As far as the log shows, no policy meets it, so more data is unlikely to help."
            )
            lines.append(
                f"The bound on {name} breaks its limit. {remedy if more < np.inf else hopeless}"
            )
        value = number(notes_of(self.problem).sign * self.reward_value)
        lines.append(f"The estimate of {goal_words(self.problem)} is {value}.")
        lines.append(support_words(Report(self.problem, self.solution).policy))
        table = table_text(["constraint", "asked", "aimed at", "estimate", "bound"], rows)
        return "\n".join([table, "", *map(printable, lines)])


def promise(
    log: str | os.PathLike[str] | pd.DataFrame,
    confidence: float = 0.9,
    *,
    constraints: Mapping[str, Constraint] | Sequence[str] | None = None,
    discount: float | None = None,
    horizon: int | None = None,
    long_run: bool = False,
    start: Any = None,
    terminal: Any = None,
    minimize: str | None = None,
    maximize: str | None = None,
    decimal: str | None = None,
    must_reach: Any = None,
    algorithm: Any = None,
    seed: int = 0,
) -> Promise:
    """Find a policy from a log, and say whether its limits hold in the world that made the log.

    It assumes that the logged state holds all that matters. Every limit is hard. The arguments
    that are not described here are those of `CMDP.from_log`.

    Args:
        log: a DataFrame or a CSV, with a row for each step.
        confidence: that all the bounds hold at once.
        algorithm: the default is `Exact()`, and `Deterministic()` serves too.
        seed: of the split and the draws. Trying several until one holds voids the confidence.
    """
    confidence = float(checks.single(checks.finite(confidence, "confidence"), "confidence"))
    checks.require(0.5 <= confidence < 1, confidence, "confidence", "at least 0.5, and under 1")
    given = read_constraints(constraints)
    if not given or not all(isinstance(getattr(own, "signal", 0), str) for own in given.values()):
        raise ValueError("a promise needs limits on columns of the log, such as 'damage<=3'")
    given = {name: dataclasses.replace(own, hard=True, scale=1.0) for name, own in given.items()}
    risk, random = (1 - confidence) / len(given), np.random.default_rng(checks.whole(seed, "seed"))
    if (draws := math.ceil(_BEYOND_A_BOUND / risk)) > _MOST_DRAWS:
        most = 1 - len(given) * _BEYOND_A_BOUND / _MOST_DRAWS
        raise ValueError(
            f"confidence is {confidence:g}, but with these limits the most is {most:g}"
        )
    words = Asked(discount, horizon, long_run, None, must_reach), given, start, minimize, maximize
    with naming(log):
        steps = Log.read(checked_source(log)[0], Reading(terminal, decimal))
        counted = build_problem(steps.model(), *words)
        first, notes, limits = _half(steps, random), notes_of(counted), constraints_of(counted)
        columns, signs = (
            [notes.goal, *(own.signal for own in given.values())],
            np.append(notes.sign, limits.signs),
        )
        earned = np.column_stack(list(map(steps.sheet.numbers, columns))) * signs
        posterior = Posterior(steps, earned, start is None and steps.episode is not None)
        rows, earned, starts = posterior.mean(first)
        signals = dict(zip(columns, map(rows.signal, (earned * signs).T), strict=True))
        model = ModelFile(
            rows.arguments(starts), columns, signals.__getitem__, logged=steps.counts()
        )
        problem = build_problem(model, *words)

    def solved(problem: CMDP) -> Solution:
        return precisely(lambda own: solve(own, None, algorithm), problem)

    def judged(solution: Solution, half: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean totals and the limits' bounds that this half gives."""
        totals = posterior.totals(half, problem, tables_of(solution), draws, random)
        return totals.mean(axis=0), np.quantile(totals[:, 1:], risk, axis=0, method="lower")

    def as_given(bounds: np.ndarray) -> np.ndarray:
        totals = limits.signs * bounds + 0.0
        return np.where(limits.per_step, meaning_of(counted).rate(totals), totals)

    means, bounds = judged(solved(problem), first)
    for tighter in np.linspace(_TIGHTER, 0, 9):  # as far as the limits can be met together
        aim = limits.bounds + tighter * (means[1:] - bounds).clip(0)
        problem = problem.replace(thresholds=as_given(aim))
        if (exact := precisely(solve, problem)).status != Status.INFEASIBLE:
            break
    solution = exact if algorithm is None else solved(problem)
    means, bounds = judged(solution, ~first)
    holds = bounds >= limits.bounds - 1e-9 * abs(limits.bounds)
    table = {"limit": np.where(limits.signs > 0, ">=", "<="), "asked": counted.thresholds}
    table |= {"aimed_at": as_given(aim), "estimate": as_given(means[1:]), "bound": as_given(bounds)}
    more = np.ones(len(holds)) if holds.all() else _more_data(counted, means[1:], bounds)
    more = np.maximum(more, ((1 + _TIGHTER) / tighter) ** 2 if tighter else 0)
    table |= {"holds": holds, "more_data": np.where(holds, 1, more), "per_step": limits.per_step}
    frame = pd.DataFrame(table, pd.Index(problem.constraint_names, name="constraint"))
    return Promise(problem, solution, frame, bool(holds.all()), confidence, float(means[0]))


def _half(log: Log, random: np.random.Generator) -> np.ndarray:
    """By row. Episodes stay whole, unless there is only one."""
    is_episodic = log.episode is not None and log.episode.any()
    group: Any = log.episode if is_episodic else np.arange(len(log.is_first))
    if not group.any():
        raise ValueError("a log of one step cannot be split in two")
    return random.permutation(group.max() + 1)[group] % 2 == 0


def _more_data(counted: CMDP, means: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """A margin falls as the root of the data. It must fit in the room that a policy can leave."""
    limits = constraints_of(counted)
    room = np.maximum(limits.signs * most_of(counted) - limits.bounds, means - limits.bounds)
    # The aim is two margins inside the limit, and a miss of one more should be borne.
    needed = (limits.bounds - bounds).clip(0) + (1 + _TIGHTER) * (means - bounds)
    return np.maximum(
        2, np.divide(needed, room, out=np.full(len(room), np.inf), where=room > 0) ** 2
    )
