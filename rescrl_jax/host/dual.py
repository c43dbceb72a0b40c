"""A start near the optimum for a horizon with many limits, by L-BFGS-B (Byrd et al. 1995).

The dual function is what the best policy for a mix earns, and its slope is that policy's slack.
Over many steps and states its kinks are fine, so it can be minimised as if it were smooth.
"""

from typing import Any

import numpy as np

from rescrl_jax.host.columns import Pool, Watcher
from rescrl_jax.host.interior import HARD_PRICE
from rescrl_jax.host.master import Goal
from rescrl_jax.host.vertex import Vertex

_SIGN_STEPS = 16


def near_prices(pool: Pool, goal: Goal, watch: Watcher) -> tuple[Vertex, np.ndarray]:
    """For a program whose `improve` gives the very best policy."""
    from scipy.optimize import minimize  # which is slow to import

    (compliance, caps), count = goal.cost.responses(), len(goal.bounds)
    unit = (max(column.sizes[0] for column in pool.columns) or 1) / count
    units = unit / goal.shortfall_units

    def dual(point: np.ndarray) -> tuple[float, np.ndarray]:
        watch(np.inf)
        prices = np.append(1, multiplier := point * units)
        totals = pool.evaluate(pool.program.improve(prices, pool.last).choice).totals
        slack, loosening = totals[1:] - goal.bounds, compliance * multiplier
        earned = totals[0] + multiplier @ (slack + loosening / 2)
        return earned / unit, (slack + loosening) * units / unit

    most = np.minimum(caps / units, HARD_PRICE)
    box = [(0, own) for own in most]
    options = {"maxfun": 20 + 4 * count, "ftol": 1e-7, "maxcor": 30}
    found = minimize(
        dual, np.zeros(count), jac=True, bounds=box, method="L-BFGS-B", options=options
    )
    prices, none = np.append(1, _by_signs(dual, found.x, most) * units), np.zeros(0, int)
    return Vertex(pool.program, pool.program.improve(prices, pool.last).choice, none, none), prices


def _by_signs(dual: Any, point: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Close in on each price's own kink, by Rprop (Riedmiller and Braun 1993).

    It goes on while that gains, as it does where limits cover different steps.
    """
    steps, before, best, idle = 2e-3 * point, 0 * point, (np.inf, point), 0
    for _ in range(_SIGN_STEPS):
        value, slope = dual(point)
        best, idle = ((value, point), 0) if value < best[0] else (best, idle + 1)
        if idle > 3:
            break
        steps, before = steps * np.where(slope * before < 0, 0.4, 1.2), slope
        point = (point - np.sign(slope) * steps).clip(0, most)
    return best[1]
