"""What a report says about one solution, line by line."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rescrl_jax.aliases import AnyArray, Label
from rescrl_jax.analysis.conflicts import best_holding, in_conflict
from rescrl_jax.analysis.values import most_of
from rescrl_jax.core.solution import OPTIMAL, Solution, Status, tables_of
from rescrl_jax.markov.records import Mixture
from rescrl_jax.model.labels import action_labels
from rescrl_jax.model.on_host import host_model
from rescrl_jax.model.problem import Problem
from rescrl_jax.reports.tables import number
from rescrl_jax.reports.wording import (
    goal_words,
    limit_text,
    limit_words,
    rates_of,
    start_words,
    with_rate,
)

# A long-run average is shown if it differs from the discounted rate by more than this fraction.
_NOTABLE_DIFFERENCE = 0.2


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Any]]


Lines = Iterator[str | Table]


@dataclass(frozen=True)
class Narrator:
    problem: Problem
    rounding: float  # the relative size below which a difference is rounding error
    pricing: str  # a sentence on how to get less relaxation
    remarks: tuple[str, ...]  # lines printed before the gap

    def _state(self, state: int | np.integer) -> Label:
        return self.problem.state_names[int(state)] if self.problem.state_names else state

    def _action(self, state: int | np.integer, action: int | np.integer) -> Label:
        return action_labels(self.problem.action_names, state, action)[0]

    def lines(self, run: Solution) -> Lines:
        status = Status(int(run.status))
        if self.problem.constraint_names:
            yield from self._constraints(run, status)
            yield from self._randomising(run)
            yield from self._compare_with_long_run(run)
        yield from start_words(self.problem)
        yield from self._waiting(run)
        yield self._goal(run)
        yield from self.remarks
        if status != Status.INFEASIBLE:
            yield f"Gap: {float(run.gap):.2g}"
        yield f"Status: {status.name}. {status.advice}"

    def _goal(self, run: Solution) -> str:
        notes = self.problem.notes
        value = notes.sign * float(run.reward_value)
        if notes.goal.startswith("P["):  # a query's name for a probability
            return f"{notes.goal}: {number(value)}"
        name = goal_words(self.problem)
        if self.problem.criterion == "discounted":
            name = "D" + name[1:]
        return f"{name}: {with_rate(self.problem, value)}"

    def _constraints(self, run: Solution, status: Status) -> Lines:
        problem = self.problem
        constraints = problem.constraints
        best = most_of(problem)
        words = limit_words(problem)
        table = np.stack([constraints.totals, best, run.relaxed_thresholds, run.constraint_values])
        rows = []
        for i, rule in enumerate(constraints.rules):
            price = "" if status == Status.INFEASIBLE else float(run.multiplier[i])
            name = limit_text(problem, i)
            hard = "(hard)" * rule.hard
            rates = rates_of(problem, table[:, i]) * (not words[i].startswith("probability"))
            rows.append(
                [name if rates else f"{name} {hard}".strip(), words[i], *table[:, i], price]
            )
            rows += [[hard, "per step", *cells, ""] for cells in rates]
        yield Table(
            ["constraint", "", "asked", "attainable", "relaxed to", "achieved", "multiplier"], rows
        )
        yield ""
        if status == Status.INFEASIBLE:
            yield self._explain_conflict(run)
        elif status not in (*OPTIMAL, Status.FEASIBLE):
            yield from self._explain_misses(run)
        else:
            yield from self._explain_loosening(run, best)
            goal = problem.notes.goal
            verb = "gain" if problem.notes.sign > 0 else "save"
            yield f"A multiplier bounds what one more unit of relaxation would {verb} in {goal}."
        yield ""

    def _explain_conflict(self, run: Solution) -> str:
        problem = self.problem
        hard = problem.constraints.hard
        conflict = ", ".join(in_conflict(problem, run))
        if not best_holding(problem, hard) > -np.inf:
            return f"These hard constraints cannot be met: {conflict}. This policy comes closest."
        # A run with no relaxation cost treats every constraint as hard.
        if not np.any(run.relaxation) and not best_holding(problem, np.ones_like(hard)) > -np.inf:
            return (
                f"These constraints conflict, so no policy meets them: {conflict}. This one comes "
                "closest. To relax them, give a relaxation cost, such as QuadraticCost (--alpha)."
            )
        return "Only a stochastic policy can meet the hard constraints. This one comes close."

    def _waiting(self, run: Solution) -> Lines:
        """Warn if the policy ends an episode by staying in zero-cost states that it could leave."""
        problem = self.problem
        is_free = problem.criterion == "episodic" and problem.goals is None
        if not is_free or run.status == Status.NONFINITE:
            return
        model: Any = host_model(problem)
        weighted = [weight * model.follow(table).staying for weight, table in tables_of(run)]
        staying = np.sum(weighted, axis=0)
        states = model.could_leave(staying > 1e-9)
        if len(states):
            yield (
                f"With probability {number(staying[states].sum())} the policy stays for ever in "
                f"zero-cost states, such as state {self._state(states[0])}. If it must reach a "
                "goal, name that with must_reach= (--must-reach)."
            )

    def _violations(self, limits: AnyArray, totals: AnyArray) -> np.ndarray:
        """Each constraint's violation, or 0 where that is within rounding error."""
        excess = self.problem.constraints.signs * (limits - totals)
        size = np.maximum(np.abs(limits), np.abs(totals))
        return np.where(excess > self.rounding * size, excess, 0)

    def _explain_misses(self, run: Solution) -> Lines:
        missed = self._violations(run.relaxed_thresholds, run.constraint_values)
        for name, amount in zip(self.problem.constraint_names, missed, strict=True):
            if amount:
                yield f"This policy violates the constraint on {name} by {number(amount)}."
        yield "The solution is not certified, so its relaxations and multipliers may be wrong."

    def _explain_loosening(self, run: Solution, best: np.ndarray) -> Lines:
        problem = self.problem
        constraints = problem.constraints
        hard = constraints.hard
        amounts = self._violations(constraints.totals, run.relaxed_thresholds)
        if not amounts.any():
            yield "No constraint was relaxed."
            return
        together = best_holding(problem, np.ones_like(hard))
        out_of_reach = self._violations(constraints.totals, best) > 0
        for i in np.flatnonzero(amounts):
            # A constraint that is attainable alone may still conflict with the hard ones.
            alone = -np.inf if out_of_reach[i] else 0.0
            if hard.any() and not out_of_reach[i] and together == -np.inf:
                alone = best_holding(problem, hard | (np.arange(len(hard)) == i))
            why = ""
            if np.isfinite(together):
                why = " It could have been met, but relaxing it is worth the cost."
            elif alone == -np.inf:
                why = " No policy meets it" + " and the hard constraints" * bool(hard.any()) + "."
            elif together == -np.inf and alone > -np.inf:
                why = " It could have been met, but not together with all the others."
            yield f"{problem.constraint_names[i]} was relaxed by {number(amounts[i])}.{why}"
        if np.isfinite(together):
            gain = number(float(run.reward_value) - together)
            yield f"Relaxation improves {problem.notes.goal} by {gain}."
        yield self.pricing

    def _randomising(self, run: Solution) -> Lines:
        if run.status == Status.NEEDS_MIXTURE and run.mixture:
            yield from self._mixture(run.mixture)
            return
        policy = np.asarray(run.policy)
        mixed = np.argwhere((policy > 0).sum(axis=-1) > 1)
        counted = "(step, state) pairs" if self.problem.horizon else "states"
        if not len(mixed):
            yield (f"The policy is deterministic{' at each step' * (policy.ndim > 2)}.")
        else:
            yield f"The policy randomises in {len(mixed):,} of {policy[..., 0].size:,} {counted}:"
        for index in map(tuple, mixed[: len(self.problem.constraint_names)]):
            row = policy[index]
            when = f"step {index[0]}, " * (policy.ndim > 2)
            chances = (f"{self._action(index[-1], a)} {number(row[a])}" for a in row.nonzero()[0])
            yield f"  {when}{self._state(index[-1])}: {', '.join(chances)}"
        yield ""

    def _mixture(self, mixture: Mixture) -> Lines:
        used = mixture.weights > 0
        differing = np.flatnonzero(np.ptp(mixture.actions[used], axis=0))
        yield "Sample one of these deterministic policies at the start, and follow it throughout."
        for weight, actions in zip(mixture.weights[used], mixture.actions[used], strict=True):
            choices = (f"{self._state(s)}: {self._action(s, actions[s])}" for s in differing[:5])
            listed = "; ".join(choices)
            yield f"  with probability {number(weight)}, {listed}{'; …' * (len(differing) > 5)}"
        yield "The full policies are in solution.mixture (--out)."
        yield ""

    def _compare_with_long_run(self, run: Solution) -> Lines:
        """A discounted rate weights early steps most, and can hide the long-run behaviour."""
        problem = self.problem
        per_step = problem.constraints.per_step
        if (
            problem.criterion != "discounted"
            or not per_step.any()
            or run.status == Status.NONFINITE
        ):
            return
        with np.errstate(all="ignore"):
            model = host_model(problem.replace(long_run=True, thresholds=problem.thresholds))
            totals = model.follow(np.asarray(run.policy)).totals
        means = problem.constraints.signs * totals.values[1:] + 0.0
        (rates,) = rates_of(problem, run.constraint_values)
        differs = per_step & (
            abs(means - rates) > _NOTABLE_DIFFERENCE * np.maximum(abs(means), abs(rates))
        )
        for i in np.flatnonzero(differs):
            yield (
                f"In the long run this policy's {problem.constraint_names[i]} averages "
                f"{number(means[i])} per step, not the discounted {number(rates[i])}."
            )
        if differs.any():
            yield "To constrain the long-run mean, use --long-run (long_run=True), not a discount."
            yield ""
