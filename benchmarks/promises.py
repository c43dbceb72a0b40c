"""Coverage of `rc.promise`'s bounds on logs of known MDPs, and the time to read a log."""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import pandas as pd

import rescrl_jax as rc
from common import cores, seconds, table

LOGS = 200


def one_row(task):
    from worlds import CUT_WORLDS, WORLDS, outcome

    jax.config.update("jax_enable_x64", True)
    (name, layout), is_uniform, is_long = task
    world = (WORLDS | CUT_WORLDS)[name]()
    steps, best = world.sizes[is_long], float(rc.solve(world.problem).objective)
    outcomes = [outcome(world, seed, steps, is_uniform, layout) for seed in range(LOGS)]
    mean = pd.DataFrame(outcomes).mean()
    shares = [f"{mean[key]:.1%}" for key in ("covered", "made", "broken")]
    lost = f"{(best - mean['reward']) / abs(best):.1%}" if mean["made"] else ""
    logged = "uniform" if is_uniform else "uneven"
    return name, layout, logged, f"{steps:,}", *shares, lost, f"{mean['plain broken']:.0%}"


def coverage():
    from worlds import CUT_LOGS, WORLDS

    logs = [(name, "complete") for name in WORLDS] + CUT_LOGS
    header = ["MDP", "layout", "behaviour policy", "steps", "bounds cover", "accepted"]
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn")) as pool:
        rows = pool.map(one_row, itertools.product(logs, (True, False), (False, True)))
        table(
            f"`rc.promise` at a confidence of 0.9, over {LOGS} logs",
            [*header, "accepted but violated", "reward lost", "plug-in policy violates"],
            list(rows),
        )


def reading():
    """Episodes of ten steps among 1,000 states, each ending in one of many named states."""
    rows = []
    for count in (10**4, 10**5, 10**6):
        random, ends = np.random.default_rng(0), count // 200
        visited = random.integers(1000, size=(count // 10, 11))
        visited[:, -1] = 1000 + random.integers(ends, size=len(visited))
        log = pd.DataFrame({"state": visited[:, :-1].ravel(), "next_state": visited[:, 1:].ravel()})
        log = log.assign(action=random.integers(3, size=count), reward=random.random(count))
        log["episode"] = np.arange(count) // 10
        words = {"discount": 1, "terminal": range(1000, 1000 + ends)}
        took = min(seconds(lambda x=log, w=words: rc.CMDP.from_log(x, **w)) for _ in range(3))
        rows.append([f"{count:,}", f"{ends:,}", f"{took:.2f}", f"{1e6 * took / count:.1f}"])
    table("`from_log`", ["rows", "terminal states", "seconds", "microseconds a row"], rows)


def main():
    reading()
    coverage()
