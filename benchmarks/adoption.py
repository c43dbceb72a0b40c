"""Deterministic policies, and chance constraints."""

import sys
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import rescrl_jax as rc
from common import in_new_process, table
from models import MODELS

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests/support", "examples")]
WARDS = {"ward": (), "ward, 30 beds": (30, 2e-4, 0.02)}


def deterministic(name):
    from ward import ward

    jax.config.update("jax_enable_x64", True)
    problem = ward(*WARDS[name]) if name in WARDS else MODELS[name]()[0].problem(hard=True)
    began = time.perf_counter()
    found, seconds = rc.solve(problem, None, rc.Deterministic()), time.perf_counter() - began
    bound = float(rc.solve(problem).objective)
    below = (bound - float(found.objective)) / abs(bound)
    return name, rc.Status(int(found.status)).name, f"{below:.2%}", f"{seconds:.1f}"


def deterministic_tables():
    from enumerated import audit_deterministic

    names = *WARDS, "inventory", "queue", "tandem 40", "age of information"
    rows = [in_new_process("adoption", "deterministic", name)[0] for name in names]
    table("`Deterministic`", ["model", "status", "below the randomised optimum", "seconds"], rows)
    counts, wrong = audit_deterministic(range(300))
    table("300 small models, against enumeration", [*counts, "others"], [[*counts.values(), wrong]])


def chance_table():
    def outcomes(stock, order):
        for demand in range(8):
            sold = min(stock + order, demand)
            earned = {"reward": 3 * sold - 2 * order - stock, "lost": demand - sold}
            yield 1 / 8, min(stock + order - sold, 6), earned

    base = rc.CMDP.from_function(outcomes, 0, range(8), horizon=52, constraints=["lost<=12"])
    began = time.perf_counter()
    problem = rc.chance_limit(base, "lost", 0.05)
    policy = rc.solve(problem).policy
    chances, seconds = rc.distribution(problem, policy, "lost"), time.perf_counter() - began
    # The episodes are simulated here, directly from the model's definition.
    random, count = np.random.default_rng(0), 10**6
    number = np.zeros((7, 14), int)
    number[*np.transpose(problem.state_names)] = range(problem.num_states)
    (stock, lost), sums = np.zeros((2, count), int), np.cumsum(policy, axis=-1)
    for own in sums:
        order = (own[number[stock, lost.clip(max=13)], :-1] <= random.random((count, 1))).sum(
            axis=1
        )
        left = stock + order - random.integers(8, size=count)
        stock, lost = left.clip(0, 6), lost - left.clip(max=0)
    sampled = pd.Series(lost).value_counts(normalize=True).sort_index().cumsum()
    furthest = abs(sampled - chances.cumsum()).max()
    header = [
        "(step, state) pairs",
        "seconds",
        "chance",
        "in a million episodes",
        "largest difference",
    ]
    row = f"{52 * problem.num_states:,}", f"{seconds:.1f}", f"{chances.attrs['broken']:.4f}"
    table(
        "Lost sales over a year", header, [[*row, f"{(lost > 12).mean():.4f}", f"{furthest:.4f}"]]
    )


def main():
    deterministic_tables()
    chance_table()
