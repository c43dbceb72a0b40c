"""A near-optimal start for a finite horizon with many constraints, by L-BFGS-B (Byrd et al. 1995).

The dual function is the Lagrangian value of the best response, and its gradient is that policy's
slack. Over many steps and states its kinks are small, so it can be minimised as if it were smooth.
"""

from collections.abc import Callable

import numpy as np

from rescrl_jax.host.columns import Pool, Watcher
from rescrl_jax.host.interior import HARD_PRICE
from rescrl_jax.host.master import Goal
from rescrl_jax.host.vertex import Vertex

_SIGN_STEPS = 16


def near_prices(pool: Pool, goal: Goal, watch: Watcher) -> tuple[Vertex, np.ndarray]:
    """For a program whose `improve` gives the very best policy."""
    from scipy.optimize import minimize  # which is slow to import

    inverse_curvature, caps = goal.cost.responses()
    count = len(goal.bounds)
    unit = (max(column.sizes[0] for column in pool.columns) or 1) / count
    units = unit / goal.shortfall_units

    def dual(point: np.ndarray) -> tuple[float, np.ndarray]:
        watch(np.inf)
        multiplier = point * units
        prices = np.append(1, multiplier)
        totals = pool.evaluate(pool.program.improve(prices, pool.last).choice).totals
        slack = totals[1:] - goal.bounds
        loosening = inverse_curvature * multiplier
        earned = totals[0] + multiplier @ (slack + loosening / 2)
        return earned / unit, (slack + loosening) * units / unit

    most = np.minimum(caps / units, HARD_PRICE)
    box = [(0, upper) for upper in most]
    options = {"maxfun": 20 + 4 * count, "ftol": 1e-7, "maxcor": 30}
    found = minimize(
        dual, np.zeros(count), jac=True, bounds=box, method="L-BFGS-B", options=options
    )
    prices = np.append(1, _by_signs(dual, found.x, most) * units)
    choice = pool.program.improve(prices, pool.last).choice
    return Vertex(pool.program, choice, pairs=np.zeros(0, int), flows=np.zeros(0, int)), prices


def _by_signs(
    dual: Callable[[np.ndarray], tuple[float, np.ndarray]], point: np.ndarray, most: np.ndarray
) -> np.ndarray:
    """Close in on each multiplier's own kink, by Rprop (Riedmiller and Braun 1993).

    It continues while that gains, as it does where constraints cover different steps.
    """
    steps = 2e-3 * point
    last_slope = 0 * point
    best_value, best_point = np.inf, point
    idle = 0
    for _ in range(_SIGN_STEPS):
        value, slope = dual(point)
        if value < best_value:
            best_value, best_point = value, point
            idle = 0
        else:
            idle += 1
        if idle > 3:
            break
        steps = steps * np.where(slope * last_slope < 0, 0.4, 1.2)
        last_slope = slope
        point = (point - np.sign(slope) * steps).clip(0, most)
    return best_point
