"""Random search, a user's own algorithm and the baselines, each against the built-in's time."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import rescrl_jax as rc
from common import best_of, table
from speed import ALPHAS, cases

COST = rc.QuadraticCost(1.0)


class State(NamedTuple):
    policy: Any
    relaxation: Any
    multiplier: Any
    gradient: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class UsersResOPGPD:
    """Algorithm 2, with nothing but the public functions."""

    step_size: float
    steps: int = field(metadata={"static": True})

    def gradient(self, problem, cost, policy, relaxation, multiplier):
        values = rc.evaluate_policy(problem, policy)
        q, slope = values.lagrangian_action_values(multiplier), cost.gradient(relaxation)
        return q, -slope - multiplier, values.slack - relaxation

    def move(self, problem, cost, state, by):
        return (
            rc.project_simplex(state.policy + self.step_size * by[0], problem.action_mask),
            cost.project(state.relaxation + self.step_size * by[1]),
            jnp.maximum(state.multiplier - self.step_size * by[2], 0),
        )

    def init(self, problem, cost, key):
        point = rc.first_policy(problem, key), *jnp.zeros((2, len(problem.constraint_names)))
        return State(*point, self.gradient(problem, cost, *point))

    def step(self, problem, cost, state):
        gradient = self.gradient(problem, cost, *self.move(problem, cost, state, state.gradient))
        return State(*self.move(problem, cost, state, gradient), gradient)


def sweeper(problem, algorithm, over=None):
    over = over or {"alpha": ALPHAS}
    return functools.partial(rc.sweep, problem, COST, algorithm, over=over, keep=["relaxation"])


def searches():
    rows, random = [], np.random.default_rng(0)
    for name, (problem, size, steps) in cases().items():
        method, shares = rc.ResOPGPD(size, steps // 2), np.linspace(0.1, 1, 32)
        settings = {
            "alpha": random.uniform(0.1, 1, 1024),
            "step_size": size * random.uniform(0.1, 1, 1024),
        }
        overs = {"alpha": shares, "step_size": size * shares}, {"setting": settings}
        grid, search = best_of(
            dict(enumerate(sweeper(problem, method, o) for o in overs)), 5
        ).values()
        rows.append([name, f"{grid:.2f}", f"{search:.2f}", f"{search / grid:.2f}×"])
    table("1,024 settings: seconds", ["problem", "a 32×32 grid", "random", "ratio"], rows)


def users():
    rows = []
    for name, (problem, size, steps) in cases().items():
        runs = {kind: sweeper(problem, kind(size, steps)) for kind in (rc.ResOPGPD, UsersResOPGPD)}
        ours, theirs = (1e9 * t / steps / len(ALPHAS) for t in best_of(runs, 7).values())
        apart = abs(np.subtract(*(run().relaxation for run in runs.values()))).max().item()
        rows.append(
            [name, f"{ours:,.0f}", f"{theirs:,.0f}", f"{theirs / ours:.2f}×", f"{apart:.0e}"]
        )
    header = ["problem", "built in", "a user's", "ratio", "ξ differs by"]
    table("ResOPG-PD: nanoseconds for one step of one run", header, rows)


def baselines():
    problem, size, steps = cases()["grid"]
    kinds = [
        rc.ResOPGPD,
        *(getattr(rc.baselines, name) for name in rc.baselines.__all__ if "PPO" not in name),
    ]
    best = best_of({kind.name: sweeper(problem, kind(size, steps)) for kind in kinds}, 5)
    times = {name: 1e9 * seconds / steps / len(ALPHAS) for name, seconds in best.items()}
    rows = [[name, f"{t:,.0f}", f"{t / times['ResOPG-PD']:.2f}×"] for name, t in times.items()]
    table("The grid: nanoseconds for one step of one run", ["method", "time", "ratio"], rows)


def main():
    searches()
    users()
    baselines()
