"""What `rescrl solve` prints about its solutions."""

import dataclasses
from typing import Any

import numpy as np

from rescrl_jax.analysis.conflicts import certified_value, holding, in_conflict
from rescrl_jax.analysis.values import most_of
from rescrl_jax.cli.terminal import number, say, show_table
from rescrl_jax.cli.wording import goal_words, limit_words, rates_of, total_words, with_rate
from rescrl_jax.core.solution import OPTIMAL, Solution, Status
from rescrl_jax.host.model import Mixture
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.interface import constraints_of, meaning_of

_FAR = 0.2  # the share by which a long-run mean must differ from a discounted rate to be shown


def limit_text(problem: CMDP, index: int) -> str:
    rule = constraints_of(problem).rules[index]
    return f"{rule.name} {'>=' if rule.sign > 0 else '<='}"


@dataclasses.dataclass(frozen=True)
class Report:
    problem: CMDP
    runs: list[Solution]  # of NumPy arrays
    axis: str | None  # along which the runs differ
    places: list[float]  # of the runs on that axis
    goal: str  # the column that is optimised
    sign: int  # −1 if it is minimised
    horizon: int | None
    pricing: str = ""  # the cost of loosening, in words

    @property
    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the states and of the actions."""
        problem = self.problem
        states, actions = problem.state_names, problem.action_names
        return (
            np.array(states, object) if states else np.arange(problem.num_states),
            np.array(actions, object) if actions else np.arange(problem.num_actions),
        )

    def show(self) -> None:
        if self.axis:
            self._show_tradeoff(self.axis)
            return
        (run,) = self.runs
        status, value = Status(int(run.status)), self.sign * float(run.reward_value)
        if self.problem.constraint_names:
            self._show_constraints(run, status)
            self._show_randomising(run)
            self._compare_with_long_run(run)
        name = goal_words(self.problem, self.goal)
        name = "D" + name[1:] if self.problem.criterion == "discounted" else name
        say(f"{name}: {with_rate(self.problem, value)}")
        if self.horizon:
            names = (self.goal, *self.problem.constraint_names)
            totals = zip(names, self.plain_totals(run, self.sign), strict=True)
            listed = ", ".join(f"{name} {number(total)}" for name, total in totals)
            say(f"Plain totals over {self.horizon:,} steps: {listed}")
        if status != Status.INFEASIBLE:
            say(f"Gap: {float(run.gap):.2g}")
        say(f"Status: {status.name}. {status.advice}")

    def _show_constraints(self, run: Solution, status: Status) -> None:
        problem, constraints, rows = self.problem, constraints_of(self.problem), []
        best, words = most_of(problem), limit_words(problem)
        table = np.stack([constraints.totals, best, run.relaxed_thresholds, run.constraint_values])
        for i, rule in enumerate(constraints.rules):
            price = "" if status == Status.INFEASIBLE else run.multiplier[i]
            name, hard = limit_text(problem, i), "(hard)" * rule.hard
            rates = rates_of(problem, table[:, i]) * (not words[i].startswith("chance"))
            rows.append(
                [name if rates else f"{name} {hard}".strip(), words[i], *table[:, i], price]
            )
            rows += [[hard, "per step", *own, ""] for own in rates]
        show_table(
            ["constraint", "", "asked", "attainable", "relaxed to", "achieved", "price"], rows
        )
        say()
        if status == Status.INFEASIBLE:
            conflict = ", ".join(in_conflict(problem, run))
            say(f"These hard constraints cannot be met: {conflict}. This policy comes closest.")
        elif status not in OPTIMAL:
            self._explain_misses(run)
        else:
            self._explain_loosening(run, best)
            verb = "gain" if self.sign > 0 else "save"
            say(f"A price is what one more unit of loosening would {verb} in {self.goal}.")
        say()

    def _beyond(self, limits: Any, totals: Any) -> np.ndarray:
        """By how much each total is on the wrong side of its limit, where that is not rounding."""
        excess = constraints_of(self.problem).signs * (limits - totals)
        return np.where(excess > 1e-9 * np.maximum(abs(limits), abs(totals)), excess, 0)

    def _explain_misses(self, run: Solution) -> None:
        missed = self._beyond(run.relaxed_thresholds, run.constraint_values)
        for name, amount in zip(self.problem.constraint_names, missed, strict=True):
            if amount:
                say(f"This policy misses its limit on {name} by {number(amount)}.")
        say("The answer is not certified, so its limits and prices may be wrong.")

    def _explain_loosening(self, run: Solution, best: np.ndarray) -> None:
        problem, constraints = self.problem, constraints_of(self.problem)
        amounts, hard = self._beyond(constraints.totals, run.relaxed_thresholds), constraints.hard
        if not amounts.any():
            say("No limit was loosened.")
            return
        together = certified_value(holding(problem, np.ones_like(hard)))
        out_of_reach = self._beyond(constraints.totals, best) > 0
        for i in np.flatnonzero(amounts):
            # A limit that is within reach can clash only with the hard ones.
            alone = -np.inf if out_of_reach[i] else 0.0
            if hard.any() and not out_of_reach[i] and together == -np.inf:
                alone = certified_value(holding(problem, hard | (np.arange(len(hard)) == i)))
            why = ""
            if np.isfinite(together):
                why = " It could have been met, and was loosened by choice."
            elif alone == -np.inf:
                why = " No policy meets it" + " and the hard constraints" * bool(hard.any()) + "."
            elif together == -np.inf and np.isfinite(alone):
                why = " It could have been met, but not together with all the others."
            say(f"{problem.constraint_names[i]} was loosened by {number(amounts[i])}.{why}")
        if np.isfinite(together):
            say(f"Loosening improves {self.goal} by {number(float(run.reward_value) - together)}.")
        say(f"{self.pricing} A larger --alpha loosens less, and --hard forbids it.")

    def _show_randomising(self, run: Solution) -> None:
        policy, (states, actions) = np.asarray(run.policy), self.labels
        if run.status == Status.NEEDS_MIXTURE and run.mixture:
            self._show_mixture(run.mixture)
            return
        mixed = np.argwhere((policy > 0).sum(axis=-1) > 1)
        places = "(step, state) pairs" if self.problem.horizon else "states"
        if not len(mixed):
            say(f"The policy takes one action in each state{' at each step' * (policy.ndim > 2)}.")
        else:
            say(f"The policy randomises in {len(mixed):,} of {policy[..., 0].size:,} {places}:")
        for place in map(tuple, mixed[: len(self.problem.constraint_names)]):
            row, when = policy[place], f"step {place[0]}, " * (policy.ndim > 2)
            chances = (f"{actions[a]} {number(row[a])}" for a in row.nonzero()[0])
            say(f"  {when}{states[place[-1]]}: {', '.join(chances)}")
        say()

    def _show_mixture(self, mixture: Mixture) -> None:
        (states, actions), used = self.labels, mixture.weights > 0
        differing = np.flatnonzero(np.ptp(mixture.actions[used], axis=0))
        say("Draw one of these policies at the start, and keep to it. --out writes them whole.")
        for weight, own in zip(mixture.weights[used], mixture.actions[used], strict=True):
            listed = "; ".join(f"{states[s]}: {actions[own[s]]}" for s in differing[:5])
            say(f"  with chance {number(weight)}, {listed}{'; …' * (len(differing) > 5)}")
        say()

    def _compare_with_long_run(self, run: Solution) -> None:
        """A discounted rate weighs the first steps most, and can hide where the policy ends up."""
        problem, per_step = self.problem, constraints_of(self.problem).per_step
        if (
            problem.criterion != "discounted"
            or not per_step.any()
            or run.status == Status.NONFINITE
        ):
            return
        with np.errstate(all="ignore"):
            model = meaning_of(problem.replace(long_run=True)).on_host()
            totals = model.follow(np.asarray(run.policy)).totals
        means = constraints_of(problem).signs * totals.values[1:] + 0.0
        (rates,) = rates_of(problem, run.constraint_values)
        far = per_step & (abs(means - rates) > _FAR * np.maximum(abs(means), abs(rates)))
        for i in np.flatnonzero(far):
            say(
                f"In the long run this policy's {problem.constraint_names[i]} averages "
                f"{number(means[i])} a step, not the discounted {number(rates[i])}."
            )
        if far.any():
            say("To limit the long-run mean, use --long-run in place of --discount.")
            say()

    def _show_tradeoff(self, axis: str) -> None:
        names = self.goal, *self.problem.constraint_names
        per_step = ["per step"] * len(rates_of(self.problem, 0))
        header = [axis, *(x for name in names for x in (name, *per_step))]
        if self.horizon:
            header += [f"{name} in {self.horizon} steps" for name in names]
        rows = []
        for place, run in zip(self.places, self.runs, strict=True):
            totals = [self.sign * float(run.reward_value), *run.constraint_values]
            values = [x for total in totals for x in (total, *rates_of(self.problem, total))]
            values += self.plain_totals(run, self.sign) if self.horizon else []
            rows.append([place, *values, f"{float(run.gap):.1g}", Status(int(run.status)).name])
        say(f"What each policy achieves ({total_words(self.problem)}):")
        say()
        show_table([*header, "gap", "status"], rows)
        if axis != "alpha" and not constraints_of(self.problem).hard.all():
            say(f"A limit may have been loosened. {self.pricing}")

    def plain_totals(self, run: Solution, sign: int) -> list[float]:
        """Of the goal and each constraint, undiscounted, over `horizon` steps."""
        problem, policy = self.problem, np.asarray(run.policy)
        arriving, visits, here = (
            problem.transition_matrix().T,
            0 * policy,
            np.asarray(problem.initial),
        )
        for _ in range(self.horizon or 0):
            flows = here[:, None] * policy
            visits, here = visits + flows, arriving @ flows.ravel()
        return [
            float((visits * signal).sum()) for signal in (sign * problem.reward, *problem.utilities)
        ]
