"""`rc.promise`: choose a policy on half of a log, and bound it on the other half.

Bounds from the half that chose the policy would be optimistic, because the optimiser favours
state–action pairs whose estimates are good by luck.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from rescrl_jax.analysis.values import most_of, precisely
from rescrl_jax.core.methods import DirectSolver
from rescrl_jax.core.protocol import Algorithm
from rescrl_jax.core.solution import Solution, tables_of
from rescrl_jax.io.building import Asked, Reading, build_problem
from rescrl_jax.io.cmdp import CMDP
from rescrl_jax.io.log_model import Log
from rescrl_jax.io.sources import checked_source
from rescrl_jax.io.text import naming, printable
from rescrl_jax.model import checks
from rescrl_jax.model.constraints import Constraint
from rescrl_jax.model.criteria.choice import choose
from rescrl_jax.model.endless import EndlessError, require_an_end
from rescrl_jax.model.limit_text import read_constraints
from rescrl_jax.model.problem import Problem
from rescrl_jax.promises.choosing import MARGINS, as_given, chosen_policy
from rescrl_jax.promises.flows import Tables
from rescrl_jax.promises.posterior import Judge
from rescrl_jax.reports.report import Report
from rescrl_jax.reports.tables import number, table_text
from rescrl_jax.reports.wording import goal_words, start_words, support_words
from rescrl_jax.solving import solve

# Posterior quantiles are only asymptotically exact, so only this share of 1 − confidence is used.
_RISK_SPENT = 2 / 3
_BEYOND_A_BOUND = 40  # posterior samples in the tail, past the quantile that gives a bound
_MOST_DRAWS = 120_000


@dataclass(frozen=True, repr=False, eq=False)
class Promise:
    problem: Problem  # the model estimated from the first half, with tightened thresholds
    solution: Solution  # of that problem
    limits: pd.DataFrame
    holds: bool  # whether every bound meets its threshold
    confidence: float
    reward_value: float  # estimated from the second half
    logged_reward_value: float  # of the behaviour policy

    def __repr__(self) -> str:
        limits = self.limits
        level = f"at a confidence of {self.confidence:g}"
        columns = ["asked", "logged", "aimed_at", "estimate", "bound"]
        steps = limits["per_step"].map({True: " per step", False: ""})
        names = limits.index + " " + limits["limit"] + steps
        rows = zip(names, *limits[columns].T.to_numpy(), strict=True)
        policy = Report(self.problem, self.solution).policy
        lines = [f"The constraints cannot be guaranteed {level}."]
        if self.holds:
            lines = [f"Every constraint holds, {level}, {_rarity_words(policy, self.confidence)}."]
        for name, more in limits["more_data"][~limits["holds"]].items():
            remedy = f"About {more:.2g} times as much data may be enough.".replace("e+0", "e")
            if more == np.inf:
                remedy = "As far as the log shows, no policy meets it, so more data may not help."
            lines.append(f"The bound on {name} violates its threshold. {remedy}")
        sign = self.problem.notes.sign
        lines.append(
            f"The estimate of {goal_words(self.problem)} is {number(sign * self.reward_value)}, "
            f"and the behaviour policy's is {number(sign * self.logged_reward_value)}."
        )
        lines += start_words(self.problem)
        lines.append(support_words(policy))
        table = table_text(["constraint", *(name.replace("_", " ") for name in columns)], rows)
        return "\n".join([table, "", *map(printable, lines)])


def _rarity_words(policy: pd.DataFrame, confidence: float) -> str:
    """How frequent an event can be under the policy, and yet be missing from the log.

    An event of probability p is absent from n samples of a pair with probability at most exp(−np).
    The worst case is the pair with the highest ratio of the policy's occupancy to its logged count.
    """
    pair = policy.columns.difference(["draw", "weight", "step", "chance", "share"]).tolist()
    shares = policy.groupby(pair, sort=False, dropna=False)["share"].transform("sum")
    frequency = -math.log(1 - confidence) * (shares / policy["logged"]).max()
    steps = max(1, int(float(f"{1 / frequency:.2g}")))
    return (
        "barring events that the log never shows. "
        f"One could be as frequent as 1 in {steps:,} of this policy's steps"
    )


def promise(
    log: str | os.PathLike[str] | pd.DataFrame,
    confidence: float = 0.9,
    *,
    constraints: Mapping[str, Constraint] | Sequence[str] | None = None,
    discount: float | None = None,
    horizon: int | None = None,
    long_run: bool = False,
    start: object = None,
    terminal: object = None,
    minimize: str | None = None,
    maximize: str | None = None,
    decimal: str | None = None,
    must_reach: object = None,
    algorithm: Algorithm | DirectSolver | None = None,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    drop_unlogged: bool = False,
) -> Promise:
    """Find a policy from logged data, with high-confidence bounds on its constraint values.

    It assumes that the logged state is Markov. Every constraint is hard. The arguments that are not
    described here are those of `CMDP.from_log`.

    Args:
        log: a DataFrame or a CSV, with a row for each transition.
        confidence: the confidence level for all the bounds jointly.
        algorithm: `Exact()`, the default, or `Deterministic()`.
        seed: for the data split and posterior sampling. Trying several until the bounds hold
            invalidates the confidence level.
    """
    limits = _hard_limits(constraints)
    risk = _risk_of_each(confidence, len(limits))
    asked = Asked(discount, horizon, long_run, must_reach=must_reach)
    choose(discount, horizon, long_run)  # which checks them before the log is read
    reading = Reading(
        terminal, decimal, horizon, long_run=long_run, columns=columns, drop_unlogged=drop_unlogged
    )
    generator = np.random.default_rng(checks.whole(seed, "seed"))
    with naming(log):
        steps = Log.read(checked_source(log)[0], reading)
        first, second = _halves(steps, generator)
        whole, problem = (
            build_problem(CMDP, steps.model(chosen), asked, limits, start, minimize, maximize)
            for chosen in (True, first)
        )
        _require_ends(whole, problem)
        judge = Judge(steps, whole, limits, start_varies=start is None, risk=risk, random=generator)

    tightened, solution = chosen_policy(problem, judge, first, steps.counts(first))
    if algorithm is not None:
        solution = precisely(functools.partial(solve, algorithm=algorithm), tightened)
    tables = tables_of(solution)
    logged = judge.estimates(_logged_policy(steps, whole))
    estimates = judge.estimates(tables, second)
    bounds = judge.bounds(tables, second, _BEYOND_A_BOUND)
    frame = _limits_table(whole, tightened, logged[1:], estimates[1:], bounds)
    holds = bool(frame["holds"].all())
    return Promise(tightened, solution, frame, holds, float(confidence), estimates[0], logged[0])


def _hard_limits(
    constraints: Mapping[str, Constraint] | Iterable[str] | None,
) -> dict[str, Constraint]:
    given = read_constraints(constraints)
    if not given or not all(
        isinstance(getattr(limit, "signal", 0), str) for limit in given.values()
    ):
        raise ValueError("promise needs constraints on columns of the log, such as 'damage<=3'")
    return {name: dataclasses.replace(limit, hard=True, scale=1.0) for name, limit in given.items()}


def _risk_of_each(confidence: float, limits: int) -> float:
    """By Bonferroni's inequality, all the bounds then hold at once."""
    level = checks.single(checks.finite(confidence, "confidence"), "confidence")
    checks.require(0.5 <= level < 1, level, "confidence", "at least 0.5, and under 1")
    most = 1 - limits * _BEYOND_A_BOUND / (_RISK_SPENT * _MOST_DRAWS)
    if level > most + 1e-12:
        raise ValueError(
            f"confidence is {level:g}, but with these constraints the maximum is {most:g}"
        )
    return _RISK_SPENT * (1 - float(level)) / limits


def _halves(log: Log, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Two masks over the log. Each pair's transitions alternate, starting with the second half.

    So the second half covers every pair of the first. If no pair of a state has two usable
    transitions, one is shared with the first half, whose model needs an action in every state.
    """
    pair, is_known = log.steps.pair, log.is_known
    order = np.lexsort((random.random(len(pair)), pair))
    turn = np.empty_like(order)
    turn[order] = np.arange(len(pair)) - np.searchsorted(pair[order], pair[order])
    first = turn % 2 == 1
    first &= log.counts(~first).ravel()[pair] > 0
    second = ~first
    is_lacking = log.counts(first).sum(axis=1)[log.state] == 0
    spare = order[(is_lacking & is_known)[order]]
    first[spare[np.unique(log.state[spare], return_index=True)[1]]] = True
    return first, second


def _require_ends(whole: Problem, half: Problem) -> None:
    require_an_end(whole)
    try:
        require_an_end(half)
    except EndlessError:
        raise ValueError("the log is too short: in half of it, some episodes cannot end") from None


def _logged_policy(log: Log, problem: Problem) -> Tables:
    """The empirical behaviour policy. With a horizon, it is estimated for each logged time step."""
    counts = log.counts().astype(float)
    counts[~counts.any(axis=1), 0] = 1  # at a terminal state
    counts = np.broadcast_to(counts, problem.policy_shape)
    if problem.horizon and log.time is not None:
        by_step = np.zeros(counts.shape)
        kept = (log.counts().ravel() > 0)[log.steps.pair] & (log.time < problem.horizon)
        np.add.at(by_step.reshape(len(by_step), -1), (log.time[kept], log.steps.pair[kept]), 1)
        counts = np.where(by_step.any(axis=-1, keepdims=True), by_step, counts)
    return [(1.0, counts / counts.sum(axis=-1, keepdims=True))]


def _limits_table(
    whole: Problem,
    tightened: Problem,
    logged: np.ndarray,
    estimates: np.ndarray,
    bounds: np.ndarray,
) -> pd.DataFrame:
    limits = whole.constraints
    holds = bounds >= limits.bounds - 1e-9 * abs(limits.bounds)
    more = np.ones(len(holds)) if holds.all() else _more_data(whole, estimates, bounds)
    columns = {
        "limit": np.where(limits.signs > 0, ">=", "<="),
        "asked": whole.thresholds,
        "logged": as_given(whole, logged),
        "aimed_at": tightened.thresholds,
        "estimate": as_given(whole, estimates),
        "bound": as_given(whole, bounds),
        "holds": holds,
        "more_data": np.where(holds, 1, more),
        "per_step": limits.per_step,
    }
    return pd.DataFrame(columns, pd.Index(whole.constraint_names, name="constraint"))


def _more_data(whole: Problem, estimates: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """How many times more data is needed for margins, which fall as 1/√n, to fit in the slack."""
    limits = whole.constraints
    room = np.maximum(limits.signs * most_of(whole), estimates) - limits.bounds
    # The target is two margins inside the threshold, and one more is allowed for estimation error.
    needed = (limits.bounds - bounds).clip(0) + (1 + MARGINS) * (estimates - bounds)
    ratio = np.divide(needed, room, out=np.full(len(room), np.inf), where=room > 0)
    return np.maximum(2, ratio**2)
