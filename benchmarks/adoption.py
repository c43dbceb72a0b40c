"""Deterministic policies, limits on chances, and promises from logs."""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import rescrl_jax as rc
from common import cores, in_new_process, table
from models import MODELS

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests", "examples")]
LOGS, EPISODES = 200, {"machine": (40, 800), "queue": (20, 400), "rare failures": (400, 8000)}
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
    # The episodes are played here, from the model's own words.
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


def promises(task):
    from worlds import WORLDS, draw_log, outcome

    jax.config.update("jax_enable_x64", True)
    (name, episodes), world = task, WORLDS[task[0]]()
    mean = pd.DataFrame([outcome(world, seed, episodes) for seed in range(LOGS)]).mean()
    best = float(rc.solve(world[0]).objective)
    shares = [f"{mean[key]:.1%}" for key in ("covered", "made", "broken")]
    losses = [f"{(best - mean[key]) / abs(best):.1%}" for key in ("reward", "plain reward")]
    steps = f"{len(draw_log(world, 0, episodes)):,}"
    return name, steps, *shares, losses[0], f"{mean['plain broken']:.1%}", losses[1]


def promise_table():
    header = ["model", "steps", "bounds cover", "promise made", "made and broken", "reward lost"]
    tasks = [(name, own) for name, sizes in EPISODES.items() for own in sizes]
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn")) as pool:
        rows = list(pool.map(promises, tasks))
    table(
        f"Promises at 0.9, over {LOGS} logs",
        [*header, "counting breaks a limit", "its reward lost"],
        rows,
    )


def main():
    deterministic_tables()
    chance_table()
    promise_table()
