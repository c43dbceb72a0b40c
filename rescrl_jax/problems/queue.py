"""Admission and service-rate control of a single-server queue."""

from collections.abc import Sequence

import numpy as np

from rescrl_jax.io.cmdp import CMDP
from rescrl_jax.model import checks
from rescrl_jax.model.memory import require_problem_fits
from rescrl_jax.problems.building import (
    Hard,
    amount,
    chance,
    limits_of,
    listed,
    starting_in,
    transitions_of,
)


def queue(
    states: int = 500,
    *,
    arrival: float = 0.4,
    service: Sequence[float] = (0.0, 0.15, 0.3, 0.45, 0.6),
    fee: float = 100.0,
    length: float = 6.0,
    power: float = 0.42,
    discount: float = 0.9999,
    hard: Hard = False,
) -> CMDP:
    """Maximise the revenue of an M/M/1 queue, with constraints on its `length` and on `power`.

    The state is the number of jobs, which starts at 0. Time is uniformised, so a step has one
    arrival, one departure or neither. The actions reject at each speed, then admit at each.

    Args:
        states: the queue holds up to `states` − 1 jobs.
        arrival: the probability that a job arrives in a step.
        service: for each speed, the probability that a job is finished in a step.
        fee: the reward for each job admitted.
        length: the threshold on the mean number of jobs.
        power: the threshold on mean power, which is (speed / top speed)².
        discount: γ.
        hard: True to make every constraint hard, or the names of the hard ones.
    """
    states = checks.whole(states, "states", 1)
    arrival = chance(arrival, "arrival")
    speeds = listed(service, "service", most=1)
    top = checks.positive(speeds.max(), "the fastest service")
    busiest = arrival + top
    checks.require(busiest <= 1 + 1e-12, busiest, "arrival plus the fastest service", "at most 1")
    if len(set(speeds)) < len(speeds):
        raise ValueError(f"service is {speeds.tolist()}, but its speeds must differ")
    actions = 2 * len(speeds)
    require_problem_fits(states, actions, 3 * states * actions, 2)

    jobs = np.arange(states)[:, None]
    admits = np.repeat([False, True], len(speeds))
    speed = np.tile(speeds, 2)
    joins = arrival * (admits & (jobs < states - 1))
    leaves = speed * (jobs > 0)
    outcomes = [
        (np.minimum(jobs + 1, states - 1), joins),
        (np.maximum(jobs - 1, 0), leaves),
        (jobs, np.maximum(1 - joins - leaves, 0)),
    ]
    limits = {
        "length": (jobs.ravel(), amount(length, "length")),
        "power": (np.tile((speed / top) ** 2, (states, 1)), amount(power, "power")),
    }
    return CMDP.from_arrays(
        transitions_of(outcomes, states, actions),
        amount(fee, "fee") * joins,
        discount,
        limits_of(limits, hard),
        starting_in(0, states),
        action_names=[f"{door}, serve {s}" for door in ("reject", "admit") for s in speeds],
    )
