"""The wording that reports use for values under each optimality criterion."""

from typing import TYPE_CHECKING, Any

import numpy as np

from rescrl_jax.aliases import AnyArray
from rescrl_jax.markov.graphs import reaching
from rescrl_jax.markov.pairs import Pairs
from rescrl_jax.model.labels import labels_at
from rescrl_jax.model.problem import Problem
from rescrl_jax.reports.tables import number

if TYPE_CHECKING:
    import pandas as pd

_FEW = 10  # a state–action pair with fewer logged transitions is poorly covered
_LISTED = 5  # the number of initial states to list by name
ONLY_COUNTED = (
    "These values hold only in the model estimated from the log, and the true system often "
    "violates the constraints. For high-confidence bounds, use promise (rescrl promise)."
)


def total_words(problem: Problem) -> str:
    if problem.horizon:
        steps = f"{problem.horizon:,} step" + "s" * (problem.horizon > 1)
        return "discounted " * bool(problem.discount < 1) + f"total over {steps}"
    if problem.long_run and problem.notes.accruing is not None:
        return "per unit of time in the long run"
    words = {"episodic": "total over an episode", "long_run": "per step in the long run"}
    return words.get(problem.criterion, "discounted total")


def start_words(problem: Problem) -> list[str]:
    """Describe the initial distribution, unless it is a single state that the user named."""
    initial = np.asarray(problem.initial)
    states = np.flatnonzero(initial)
    if len(states) == 1 and problem.notes.may_start is None:
        return []
    shown = labels_at(problem.state_names, states[:_LISTED])
    listed = ", ".join(map(str, shown)) + ", …" * (len(states) > _LISTED)
    if len(states) == 1:
        return [f"Initial state: {listed}."]
    how = "uniform" if np.ptp(initial[states]) == 0 else "as given,"
    if len(states) == problem.num_states:
        return [f"Initial distribution: {how} over all states."]
    return [f"Initial distribution: {how} over {len(states):,} states: {listed}."]


def limit_text(problem: Problem, index: int) -> str:
    rule = problem.constraints.rules[index]
    return f"{rule.name} {'>=' if rule.sign > 0 else '<='}"


def goal_words(problem: Problem) -> str:
    goal = problem.notes.goal
    if problem.criterion == "discounted":
        return f"discounted {goal}"
    return f"{goal} ({total_words(problem)})"


def rates_of(problem: Problem, totals: float | AnyArray) -> list[Any]:
    """A list of one item, the totals per step. It is empty if the criterion has no rate."""
    return [problem.evaluator.rate(totals)] if problem.is_compiled else []


def with_rate(problem: Problem, total: float) -> str:
    rates = rates_of(problem, total)
    return number(total) + "".join(f" ({number(rate)} per step)" for rate in rates)


def limit_words(problem: Problem) -> list[str]:
    """Each constraint's kind of value: a probability if it counts an event that cannot recur."""
    words = [total_words(problem)] * len(problem.constraint_names)
    if problem.long_run or problem.discount < 1:
        return words
    for i, signal in enumerate(problem.utilities):
        is_chance_limit = problem.constraint_names[i] in problem.notes.chances
        if is_chance_limit or _happens_once(problem, signal):
            over_steps = total_words(problem).removeprefix("total") * bool(problem.horizon)
            words[i] = "probability" + over_steps
    return words


def _happens_once(problem: Problem, signal: AnyArray) -> bool:
    """Whether the signal is at most the probability of entering states where it stays zero."""
    signal = np.asarray(signal)
    matrices, _ = problem.matrices()
    if signal.min() < 0 or not signal.any():
        return False
    by_pair = signal.reshape(-1, problem.num_states * problem.num_actions).max(axis=0)
    state_of_pair = np.arange(len(by_pair)) // problem.num_actions
    pairs = Pairs(sum(matrices), state_of_pair)
    never_again = ~reaching(pairs.graph(), pairs.having(by_pair > 0))
    leaving = np.max([matrix @ never_again for matrix in matrices], axis=0)
    return bool((by_pair <= leaving + 1e-12).all())


def support_words(policy: "pd.DataFrame") -> str:
    """Describe how well the log covers the state–action pairs in `Report.policy`."""
    ranked = policy.sort_values("logged")
    usual = ranked["logged"][ranked["share"].cumsum() >= 0.5 * ranked["share"].sum()]
    thin = ranked["share"][ranked["logged"] < _FEW].sum()
    return (
        "The median step of this policy uses a state-action pair logged "
        f"{usual.min():,} times, and {thin:.1%} of its steps use one logged fewer than {_FEW} "
        "times."
    )
