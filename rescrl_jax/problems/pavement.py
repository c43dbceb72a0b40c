"""Pavement maintenance, with a budget and a condition standard for each district."""

from typing import NamedTuple

import numpy as np

from rescrl_jax.io.cmdp import CMDP
from rescrl_jax.model import checks
from rescrl_jax.model.memory import require_problem_fits
from rescrl_jax.problems.building import Hard, amount, chance, limits_of, transitions_of


class _Treatment(NamedTuple):
    price: float  # thousands of dollars a lane-mile
    grades: int  # by which the condition improves
    wear: float  # the share of the usual wear that follows
    renews: bool  # the surface's age starts again


_TREATMENTS = {
    "nothing": _Treatment(0, 0, 1.0, False),
    "seal": _Treatment(8, 0, 0.6, False),
    "patch": _Treatment(45, 1, 0.8, False),
    "overlay": _Treatment(190, 4, 1.0, True),
    "rebuild": _Treatment(520, 9, 1.0, True),
}
_CONDITIONS = 10  # condition 0 is the best
_AGES = 3
_POOR = 6  # and any worse condition
_AGEING = 0.15  # the probability of passing to the next age in a year


def pavement(
    districts: int = 10,
    *,
    budget: float = 22.0,
    poor_share: float = 0.12,
    seed: int = 0,
    discount: float = 0.99,
    hard: Hard = False,
) -> CMDP:
    """Treat roads at the least cost, with constraints `budget1`, … and `poor1`, … by district.

    The state of a lane-mile is 30·district + 3·condition + age, and starts uniformly. The reward
    is minus the cost of the treatment and the cost to drivers, in thousands of dollars.

    Args:
        districts: each has 30 states and two constraints, and its own wear, prices and traffic.
        budget: the threshold on a district's yearly spending per lane-mile.
        poor_share: the threshold on the share of a district's roads in the four worst conditions.
        seed: draws the districts.
        discount: γ.
        hard: True to make every constraint hard, or the names of the hard ones.
    """
    districts = checks.whole(districts, "districts", 1)
    budget = amount(budget, "budget")
    poor_share = chance(poor_share, "poor_share")
    states, actions = districts * _CONDITIONS * _AGES, len(_TREATMENTS)
    require_problem_fits(states, actions, 6 * states * actions, 2 * districts)
    random = np.random.default_rng(checks.whole(seed, "seed", most=2**32 - 1))
    district, condition, age = np.indices((districts, _CONDITIONS, _AGES)).reshape(3, states, 1)
    climate, prices, traffic = (
        random.uniform(low, high, districts)[district]
        for low, high in ((0.25, 0.5), (0.8, 1.25), (0.5, 2))
    )

    price, grades, wear, renews = map(np.array, zip(*_TREATMENTS.values(), strict=True))
    outcomes = _a_year_later(
        district,
        np.maximum(condition - grades, 0),
        np.where(renews, 0, age),
        climate * wear,
    )
    spending = price * prices * (1 + 0.03 * condition)
    # A district holds 1/districts of the roads, and its thresholds are per mile of its own.
    weights = [districts * (district == i) for i in range(districts)]
    limits = {f"budget{i}": (spending * weight, budget) for i, weight in enumerate(weights, 1)}
    for i, weight in enumerate(weights, 1):
        limits[f"poor{i}"] = (((condition >= _POOR) * weight).ravel(), poor_share)
    return CMDP.from_arrays(
        transitions_of(outcomes, states, actions),
        -(spending + 2.5 * traffic * condition**2),
        discount,
        limits_of(limits, hard),
        action_names=list(_TREATMENTS),
    )


def _a_year_later(
    district: np.ndarray, condition: np.ndarray, age: np.ndarray, wear: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """A treated road may lose one grade or two, more often when it is old, and may age."""
    worsens = wear * (1 + 0.3 * age)
    outcomes = []
    for grades, grade_chance in enumerate((1 - worsens, 0.8 * worsens, 0.2 * worsens)):
        place = district * _CONDITIONS + np.minimum(condition + grades, _CONDITIONS - 1)
        for older, age_chance in enumerate((1 - _AGEING, _AGEING)):
            successor = place * _AGES + np.minimum(age + older, _AGES - 1)
            outcomes.append((successor, grade_chance * age_chance))
    return outcomes
