"""Three true models, logs drawn from them, and how promises from those logs turn out."""

import warnings
from pathlib import Path

import jax
import numpy as np

import rescrl_jax as rc


def machine():
    path = Path(__file__).parents[1] / "examples/maintenance.csv"
    words = {"discount": 0.95, "constraints": ["downtime<=1.2", "spend<=2400"]}
    return rc.load_problem(path, **words), words, 50


def queue():
    def outcomes(jobs, action):
        joins, leaves = (
            0.4 * (action != "shut" and jobs < 8),
            (0.55 if action == "fast" else 0.3) * (jobs > 0),
        )
        for chance, change in (joins, 1), (leaves, -1), (1 - joins - leaves, 0):
            earned = {"reward": 5.0 * (change > 0) - 0.5 * (action == "fast"), "waiting": jobs}
            yield chance, jobs + change, earned

    words = {"long_run": True, "constraints": ["waiting<=1.5"]}
    return rc.CMDP.from_function(outcomes, 0, ["shut", "slow", "fast"], **words), words, 100


def mission():
    """Its failures are rare: from one step in 2,000 to one in 40."""

    def outcomes(place, pace):
        risk = {1: 0.0005, 2: 0.008, 3: 0.025}[pace]
        yield risk, "lost", {"reward": -1, "failure": 1}
        yield 0.8 * (1 - risk), "home" if place + pace > 8 else place + pace, {"reward": -1}
        yield 0.2 * (1 - risk), place, {"reward": -1}

    words = {"discount": 1, "terminal": ["home", "lost"], "constraints": ["failure<=0.04"]}
    return rc.CMDP.from_function(outcomes, 0, [1, 2, 3], **words), words, 25


WORLDS = {"machine": machine, "queue": queue, "rare failures": mission}


def draw_log(world, seed, episodes):
    truth, words, length = world
    played = rc.sample_trajectories(
        truth, rc.first_policy(truth), jax.random.key(seed), episodes, length
    )
    frame = played.to_frame()
    return frame[~frame["state"].isin(words.get("terminal", []))]


def true_totals(truth, problem, solution):
    """The reward and each limit's total. In a state that the log lacks, it acts at random."""
    table = np.array(rc.first_policy(truth))
    states = [truth.state_names.index(own) for own in problem.state_names]
    actions = [truth.action_names.index(own) for own in problem.action_names]
    moving = (
        np.asarray(truth.action_mask if truth.action_mask is not None else table > 0)[states].sum(
            axis=1
        )
        > 1
    )
    table[np.array(states)[moving]] = 0
    table[np.ix_(np.array(states)[moving], actions)] = np.asarray(solution.policy)[moving]
    found = rc.evaluate_policy(truth, table)
    return float(found.reward_value), np.asarray(found.constraint_values)


def outcome(world, seed, episodes):
    """What becomes of one log, by a promise and by counting and solving."""
    (truth, words, _), log = world, draw_log(world, seed, episodes)
    words = words | {
        "terminal": [own for own in words.get("terminal", []) if (log["next_state"] == own).any()]
    }
    with warnings.catch_warnings(action="ignore"):
        made, counted = rc.promise(log, 0.9, **words), rc.CMDP.from_log(log, **words)
        plain_reward, plain = true_totals(truth, counted, rc.solve(counted))
    reward, totals = true_totals(truth, made.problem, made.solution)
    return {
        "covered": (totals <= made.limits["bound"] + 1e-9).all(),
        "made": made.holds,
        "broken": made.holds and (totals > truth.thresholds + 1e-9).any(),
        "reward": reward if made.holds else np.nan,
        "plain broken": (plain > truth.thresholds + 1e-9).any(),
        "plain reward": plain_reward,
    }
