"""A single product with random demand, where unmet demand is lost."""

import numpy as np

from rescrl_jax.io.cmdp import CMDP
from rescrl_jax.model import checks
from rescrl_jax.model.memory import require_problem_fits
from rescrl_jax.problems.building import (
    Hard,
    amount,
    chance,
    limits_of,
    starting_in,
    transitions_of,
)

_TAIL = 1e-6  # of the demand, which is left out at each end


def inventory(
    levels: int = 200,
    orders: int = 25,
    *,
    lot: int = 4,
    demand: float = 20.0,
    order_cost: float = 2500.0,
    unit_cost: float = 120.0,
    holding_cost: float = 6.0,
    shortage_cost: float = 150.0,
    lost_share: float = 0.01,
    cover: float = 1.6,
    discount: float = 0.999,
    hard: Hard = False,
) -> CMDP:
    """Order whole lots at the least cost, with constraints on `lost_sales` and on `stock`.

    The state is the stock on hand, which starts at two periods' demand. An order arrives after
    this period's demand is served, and what does not fit is thrown away. The reward is minus the
    costs.

    Args:
        levels: of stock, from 0 to `levels` − 1.
        orders: the number of actions. Action k orders k lots.
        lot: units in a lot.
        demand: the mean of a period's Poisson demand.
        order_cost: of placing an order of any size.
        unit_cost: of each unit ordered.
        holding_cost: of each unit left at the end of a period.
        shortage_cost: of each unit of demand that is lost.
        lost_share: the threshold on `lost_sales`, as a fraction of demand.
        cover: the threshold on the `stock` left at the end of a period, in periods of demand.
        discount: γ.
        hard: True to make every constraint hard, or the names of the hard ones.
    """
    levels, orders = checks.whole(levels, "levels", 1), checks.whole(orders, "orders", 1)
    lot = checks.whole(lot, "lot", 1)
    demand = amount(checks.positive(demand, "demand"), "demand")
    # Ten standard deviations hold both tails, and a small mean has a longer one.
    require_problem_fits(levels, orders, levels * orders * int(10 * demand**0.5 + 10), 2)
    wanted, chances = _poisson(demand)

    on_hand = np.arange(levels)[:, None]
    ordered = lot * np.arange(orders)
    left = np.maximum(on_hand - wanted, 0)  # (state, demand)
    outcomes = [(np.minimum(left[:, [k]] + ordered, levels - 1), p) for k, p in enumerate(chances)]
    stock = left @ chances
    lost = np.maximum(wanted - on_hand, 0) @ chances
    buying = amount(order_cost, "order_cost") * (ordered > 0)
    buying = buying + amount(unit_cost, "unit_cost") * ordered
    keeping = amount(holding_cost, "holding_cost") * stock
    keeping += amount(shortage_cost, "shortage_cost") * lost
    limits = {
        "lost_sales": (lost, chance(lost_share, "lost_share") * demand),
        "stock": (stock, amount(cover, "cover") * demand),
    }
    return CMDP.from_arrays(
        transitions_of(outcomes, levels, orders),
        -(keeping[:, None] + buying),
        discount,
        limits_of(limits, hard),
        starting_in(min(int(2 * demand), levels - 1), levels),
        action_names=[f"order {units}" for units in ordered],
    )


def _poisson(mean: float) -> tuple[np.ndarray, np.ndarray]:
    """The counts between the two tails, and their probabilities. scipy.stats is slow to import."""
    reach = 10 * mean**0.5 + 20
    counts = np.arange(int(max(mean - reach, 0)), int(mean + reach))
    logs = np.cumsum(np.log(mean / np.maximum(counts, 1)))
    weights = np.exp(logs - logs.max())
    first, last = np.searchsorted(np.cumsum(weights) / weights.sum(), [_TAIL, 1 - _TAIL])
    kept = slice(first, last + 1)
    return counts[kept], weights[kept] / weights[kept].sum()
