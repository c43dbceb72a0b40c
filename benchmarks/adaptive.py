"""`AdaptivePD` with its defaults on problems in real units, beside ResOPG-PD with a tuned step.

A run has settled once its loss stays under 1e-4 of the objective's size, and no hard constraint is
violated by that fraction of its threshold. The optimum is `Exact`'s.
"""

import dataclasses
import functools
import sys
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np
import xarray

import rescrl_jax as rc
from common import best_of, table
from real_units import HELD_OUT, TUNING, costs_for

LOSS = 1e-4
STEP_SIZES = np.geomspace(1e-6, 10, 15)
TUNED_STEPS, TUNED_RECORDS = 4000, 10
KEEP = ["status", "history_reward_value", "history_constraint_values"]


class Outcome(NamedTuple):
    steps: float  # to settle, or infinity
    is_converged: bool  # within 5,000 steps
    seconds: float = np.nan
    tuned_steps: float = np.nan
    tuned_seconds: float = np.nan
    search_seconds: float = np.nan


def steps_to_settle(problem, cost, runs):
    best, constraints = rc.solve(problem, cost), problem.constraints
    size = abs(float(best.reward_value)) + float(best.reward_value - best.objective)
    by_constraint = functools.partial(xarray.DataArray, dims="constraint")
    bounds, hard = by_constraint(constraints.bounds), by_constraint(constraints.hard)
    misses = (bounds - by_constraint(constraints.signs) * runs.history_constraint_values).clip(0)
    weights = by_constraint(cost.alpha / constraints.units**2) * ~hard
    earned = runs.history_reward_value - (weights * misses**2).sum("constraint")
    is_near = abs(float(best.objective) - earned) < LOSS * size
    is_near &= (hard * misses <= LOSS * abs(bounds)).all("constraint")
    last_far = runs.step.where(~is_near, 0).max("step")
    return (last_far + runs.step[0].item()).where(last_far < runs.step[-1].item(), np.inf)


def warm_seconds(function):
    return best_of({"it": function}, 3)["it"]


def measure(problem, cost, compares):
    runs = rc.sweep(problem, cost, rc.AdaptivePD(), record_every=1, keep=KEEP)
    steps, status = steps_to_settle(problem, cost, runs).item(), runs.status
    if status != "CONVERGED":
        status = rc.sweep(problem, cost, rc.AdaptivePD(5000)).status
    outcome = Outcome(steps, bool(status == "CONVERGED"))
    if not compares:
        return outcome

    def seconds(method, steps):
        method = dataclasses.replace(method, steps=int(steps) if steps < np.inf else 0)
        return warm_seconds(lambda: rc.solve(problem, cost, method)) if method.steps else np.inf

    tuned = rc.ResOPGPD(0.1, TUNED_STEPS)
    search = functools.partial(rc.sweep, problem, cost, tuned, over={"step_size": STEP_SIZES})
    settled = steps_to_settle(problem, cost, search(record_every=TUNED_RECORDS, keep=KEEP))
    tuned = dataclasses.replace(tuned, step_size=STEP_SIZES[settled.argmin("step_size")])
    search(over={"step_size": STEP_SIZES, "steps": [1]})  # to compile it
    return outcome._replace(
        seconds=seconds(rc.AdaptivePD(), steps),
        tuned_steps=settled.min().item(),
        tuned_seconds=seconds(tuned, settled.min().item()),
        search_seconds=best_of({"it": search}, 1)["it"],
    )


def listed(numbers, form=",.0f"):
    return ", ".join(f"{number:{form}}" if number < np.inf else "–" for number in numbers)


def main():
    outcomes, compared = {}, []
    for name, make in (TUNING | HELD_OUT).items():
        problem = make()
        # On the others, the search for a step size takes minutes.
        is_small = problem.num_states <= 100 and not problem.footprint.iterates
        compares = is_small and name in HELD_OUT
        outcomes[name] = [measure(problem, cost, compares) for cost in costs_for(problem)]
        compared += [name] * compares
        print(name, listed(outcome.steps for outcome in outcomes[name]), file=sys.stderr)
    halves = {
        half: [outcome for name in names for outcome in outcomes[name]]
        for half, names in (("tuning", TUNING), ("held out", HELD_OUT))
    }
    table(
        "`AdaptivePD` on 20 + 20 problems, at three α each",
        ["", "runs", "settled in 1,000 steps", "median steps", "CONVERGED in 5,000"],
        [
            [half, len(steps), np.isfinite(steps).sum(), median(steps), sum(converged)]
            for half, runs in halves.items()
            for steps, converged, *_ in [zip(*runs, strict=True)]
        ],
    )
    table(
        "Small held-out problems with direct solves: steps and warm milliseconds to settle",
        ["problem", "steps", "tuned ResOPG-PD", "ms", "tuned", "its search"],
        [
            [name, listed(by.steps), listed(by.tuned_steps)]
            + [
                listed(1e3 * np.array(times), ",.1f")
                for times in (by.seconds, by.tuned_seconds, by.search_seconds)
            ]
            for name in compared
            for by in [Outcome(*zip(*outcomes[name], strict=True))]
        ],
    )
    both = [run for run in halves["held out"] if np.isfinite(run.steps + run.tuned_steps)]
    ratios = {
        "steps": [run.tuned_steps / run.steps for run in both],
        "seconds": [run.tuned_seconds / run.seconds for run in both],
        "with the search": [run.search_seconds / run.seconds for run in both],
    }
    table(
        f"Tuned ResOPG-PD over `AdaptivePD`, on the {len(both)} runs that both settle",
        ratios,
        [[f"{geometric_mean(column):.1f}×" for column in ratios.values()]],
    )
