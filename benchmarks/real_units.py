"""Problems in their own units, for methods that must work with no tuning.

`TUNING` chose `AdaptivePD`'s constants. `HELD_OUT` was first run after they were fixed.
"""

import numpy as np

import rescrl_jax as rc
from models import per_step, ring, slippery_grid, tandem

P = rc.problems
WEIGHTS = (0.3, 10, 300)


def scaled(problem, reward=1.0, constraints=1.0):
    """The same problem in other units."""
    factors = np.broadcast_to(constraints, len(problem.constraints))
    return problem.replace(
        reward=reward * problem.reward,
        utilities=factors[:, None, None] * problem.utilities,
        thresholds=factors * problem.thresholds,
    )


def costs_for(problem):
    """Relaxing a constraint by its threshold costs `WEIGHTS` times the best reward's magnitude."""
    size = abs(float(rc.solve(problem, rc.QuadraticCost(1e-12)).reward_value))
    constraints = problem.constraints
    relative = (np.asarray(constraints.units) / np.asarray(constraints.bounds)) ** 2
    return [rc.QuadraticCost(weight * size * relative) for weight in WEIGHTS]


TUNING = {
    "three locations": P.three_locations,
    "three locations, other units": lambda: scaled(P.three_locations(), 1e3, [1e-2, 50]),
    "random": P.random_cmdp,
    "random, γ = 0.99": lambda: P.random_cmdp(1, discount=0.99, threshold=75),
    "grid": P.monitoring_grid,
    "grid 6, γ = 0.99": lambda: P.monitoring_grid(6, discount=0.99),
    "queue 60": lambda: P.queue(60, discount=0.99),
    "queue 40, γ = 0.999": lambda: P.queue(40, length=3, power=0.3, discount=0.999),
    "queue 30, one hard": lambda: P.queue(30, length=2, power=0.3, discount=0.99, hard=["power"]),
    "inventory 60": lambda: P.inventory(60, 10, discount=0.99),
    "inventory 40, γ = 0.95": lambda: P.inventory(40, 8, demand=12, discount=0.95),
    "pavement 3": lambda: P.pavement(3),
    "pavement 5": lambda: P.pavement(5, seed=1, discount=0.95),
    "age 8": lambda: P.age_of_information(8, discount=0.99),
    "age 8, one hard": lambda: P.age_of_information(8, discount=0.99, hard=["rate1"]),
    "garnet 50, 5 constraints": lambda: P.garnet(50, constraints=5),
    "garnet 80, 20 constraints": lambda: P.garnet(80, constraints=20, seed=1, rate=0.55),
    "tandem 7": lambda: tandem(7, discount=0.99)._replace(limits=np.array([200, 60.0])).problem(),
    "slippery grid 9": lambda: slippery_grid(9, discount=0.99).problem(),
    "ring 60, 10 constraints": lambda: ring(60, 10).problem(),
}
HELD_OUT = {
    "three locations, γ = 0.99": lambda: P.three_locations(discount=0.99),
    "three locations, 20 steps": lambda: P.three_locations().replace(horizon=20),
    "random 50 × 3": lambda: P.random_cmdp(7, states=50, actions=3, threshold=7),
    "random, other units": lambda: scaled(P.random_cmdp(3, states=30, actions=8), 1e-3, 1e4),
    "grid 8, γ = 0.95": lambda: P.monitoring_grid(8, discount=0.95),
    "queue 100": lambda: P.queue(100, arrival=0.35, length=2.5, power=0.3, discount=0.995),
    "queue 20, one hard": lambda: P.queue(20, length=3, power=0.35, discount=0.98, hard=["power"]),
    "queue 12, 15 steps": lambda: P.queue(12, length=1, power=0.2).replace(horizon=15, discount=1),
    "inventory 80": lambda: P.inventory(80, 12, demand=25, cover=1.2, discount=0.98),
    "inventory 30, γ = 0.999": lambda: P.inventory(30, 6, demand=8),
    "pavement 2": lambda: P.pavement(2, seed=5, budget=18, discount=0.98),
    "pavement 6": lambda: P.pavement(6, seed=2, poor_share=0.08, discount=0.97),
    "age 10": lambda: P.age_of_information(10, success=(0.9, 0.5), discount=0.995),
    "age 6, one hard": lambda: P.age_of_information(
        6, rates=(0.2, 0.15), discount=0.95, hard=["rate1"]
    ),
    "garnet 100, γ = 0.99": lambda: P.garnet(100, 6, 3, 3, seed=4, discount=0.99),
    "garnet 60, 12 constraints": lambda: P.garnet(60, 5, 4, 12, seed=9, rate=0.6),
    "tandem 9": lambda: tandem(9, admission=False, discount=0.98).problem(),
    "tandem 4, 12 steps": lambda: per_step(tandem(4), [0.8, 0.3], horizon=12).problem(),
    "slippery grid 11": lambda: slippery_grid(11, slip=0.1, discount=0.97).problem(),
    "ring 100, 25 constraints": lambda: ring(100, 25, seed=3, discount=0.95).problem(),
}
