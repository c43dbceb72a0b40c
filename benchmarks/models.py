"""Models of the kinds that people give to an LP solver, as plain arrays."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse

import rescrl_jax as rc
from rescrl_jax.problems.building import starting_in, transitions_of


class Arrays(NamedTuple):
    """Maximise the total reward, while each cost's total is at most its threshold."""

    transitions: scipy.sparse.csr_array  # (state · action, state)
    reward: np.ndarray  # (state, action)
    costs: np.ndarray  # (constraint, state, action)
    limits: np.ndarray
    initial: np.ndarray
    discount: float
    horizon: int | None = None
    long_run: bool = False

    def problem(self, hard: bool = False) -> rc.CMDP:
        """Relaxations are measured relative to the thresholds."""
        constraints = {
            f"limit{i}": rc.at_most(cost, limit, hard=hard, scale=1.0 if hard else "threshold")
            for i, (cost, limit) in enumerate(zip(self.costs, self.limits, strict=True))
        }
        return rc.CMDP.from_arrays(
            self.transitions,
            self.reward,
            self.discount,
            constraints,
            self.initial,
            horizon=self.horizon,
            long_run=self.long_run,
        )


def arrays_of(problem: rc.CMDP) -> Arrays:
    """A lower bound becomes an upper bound on minus its signal."""
    return Arrays(
        problem.transition_matrix(),
        np.array(problem.reward),
        -problem.constraints.signs[:, None, None] * problem.utilities,
        -problem.constraints.signs * problem.constraints.totals,
        np.array(problem.initial),
        float(problem.discount),
    )


def _from_rates(outcomes, reward, costs, rates, initial, discount) -> Arrays:
    costs = np.array([np.broadcast_to(cost, reward.shape) for cost in costs], float)
    limits = np.array(rates) / (1 - discount)
    return Arrays(transitions_of(outcomes, *reward.shape), reward, costs, limits, initial, discount)


def tandem(size: int = 40, *, admission: bool = True, discount: float = 0.999) -> Arrays:
    """Two queues in tandem, each with three speeds. The constraints are on jobs and on power.

    A job that joins earns 100. With `admission` the controller may also turn arrivals away.
    """
    states, speeds = size**2, [0.1, 0.25, 0.35]
    state = np.arange(states)[:, None]
    first, second = np.divmod(state, size)
    choices = np.meshgrid([0, 1] if admission else [1], speeds, speeds, indexing="ij")
    admits, second_speed, first_speed = (choice.ravel() for choice in choices)
    joins = 0.25 * admits * (first < size - 1)
    passes = first_speed * ((first > 0) & (second < size - 1))
    leaves = second_speed * (second > 0)
    events = [(size, joins), (1 - size, passes), (-1, leaves), (0, 1 - joins - passes - leaves)]
    outcomes = [(state + shift * (chance > 0), chance) for shift, chance in events]
    power = (first_speed**2 + second_speed**2) / max(speeds) ** 2
    costs, start = [first + second, power], starting_in(0, states)
    return _from_rates(outcomes, 100 * joins, costs, [8, 0.8], start, discount)


def slippery_grid(size: int = 100, *, slip: float = 0.2, discount: float = 0.999) -> Arrays:
    """Earn in the middle of a grid, but spend 30% of the time in each of two far areas.

    The constraints are on the time spent away from each. The agent slips to one side or the other
    with probability `slip`, and walls block it. The start is uniform.
    """
    states, moves = size**2, np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
    x, y = np.divmod(np.arange(states)[:, None], size)
    outcomes = []
    for turn, chance in ((0, 1 - slip), (1, slip / 2), (-1, slip / 2)):
        dx, dy = np.roll(moves, turn, axis=0).T
        successor = size * np.clip(x + dx, 0, size - 1) + np.clip(y + dy, 0, size - 1)
        outcomes.append((successor, chance))
    middle, *areas = (
        np.hypot((x + 0.5) / size - across, (y + 0.5) / size - up) <= 0.16
        for across, up in ((0.5, 0.5), (0.2, 0.8), (0.8, 0.2))
    )
    reward, away = np.tile(1.0 * middle, len(moves)), [~area for area in areas]
    return _from_rates(outcomes, reward, away, [0.7, 0.7], np.full(states, 1 / states), discount)


def ring(states: int = 1000, limits: int = 40, *, seed: int = 0, discount: float = 0.99) -> Arrays:
    """Five actions, each a random step of up to two places round a ring. Every signal is dense.

    The reward and the costs are uniform on (0, 1), and each cost should average 0.45 per step.
    """
    random, actions, shifts = np.random.default_rng(seed), 5, range(-2, 3)
    chances = random.dirichlet(np.ones(len(shifts)), (states, actions))
    state = np.arange(states)[:, None]
    outcomes = [((state + shift) % states, chances[..., k]) for k, shift in enumerate(shifts)]
    reward, *costs = random.uniform(size=(1 + limits, states, actions))
    start = np.full(states, 1 / states)
    return _from_rates(outcomes, reward, costs, [0.45] * limits, start, discount)


def crossing(size: int = 100, *, slip: float = 0.1, risk: float = 0.01, seed: int = 1) -> Arrays:
    """Cross a slippery grid with holes in the fewest steps. A fall ends it, and costs 100.

    The constraint is on the probability of a fall. The last cell is the goal, and one more state is
    "fallen".
    """
    cells, moves = size**2, np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
    holes = np.random.default_rng(seed).random(cells) < 0.08
    holes[[0, 1, size, -1]] = False
    state = np.arange(cells + 1)[:, None]
    (x, y), ended, outcomes, falls = np.divmod(state, size), state >= cells - 1, [], 0
    for turn, chance in ((0, 1 - slip), (1, slip / 2), (-1, slip / 2)):
        dx, dy = np.roll(moves, turn, axis=0).T
        cell = size * np.clip(x + dx, 0, size - 1) + np.clip(y + dy, 0, size - 1)
        outcomes.append((np.where(ended, state, np.where(holes[cell], cells, cell)), chance))
        falls = falls + chance * (holes[cell] & ~ended)
    matrix, start = transitions_of(outcomes, cells + 1, 4), starting_in(0, cells + 1)
    return Arrays(matrix, -1.0 * ~ended - 100 * falls, falls[None], np.array([risk]), start, 1)


def clearing(size: int = 100) -> Arrays:
    """Empty two half-full queues in tandem, with the least waiting, within a budget of energy."""
    arrays = tandem(size)
    busy = np.arange(size**2) > 0
    pairs, (jobs, power) = np.repeat(busy, arrays.reward.shape[1]), arrays.costs * busy[:, None]
    rests = scipy.sparse.csr_array(np.outer(~pairs, [1.0]))
    rests.resize(arrays.transitions.shape)
    matrix = (scipy.sparse.diags_array(1.0 * pairs) @ arrays.transitions + rests).tocsr()
    start, budget = starting_in(size // 2 * (size + 1), size**2), np.array([3.5 * size])
    return Arrays(matrix, -jobs, power[None], budget, start, 1)


def per_step(arrays: Arrays, rates=None, **criterion) -> Arrays:
    """A discounted model under another criterion, with the same per-step thresholds, or these."""
    rates = arrays.limits * (1 - arrays.discount) if rates is None else np.array(rates, float)
    return arrays._replace(limits=rates * criterion.get("horizon", 1), discount=1, **criterion)


def as_episode(arrays: Arrays) -> Arrays:
    """One that ends with probability 1 − γ at each step, so that its optimum is the same."""
    (pairs, _), actions = arrays.transitions.shape, arrays.reward.shape[1]
    blocks = [[arrays.discount * arrays.transitions, np.full((pairs, 1), 1 - arrays.discount)]]
    matrix = scipy.sparse.block_array([*blocks, [None, np.ones((actions, 1))]], format="csr")
    reward, *costs = (np.pad(own, ((0, 1), (0, 0))) for own in (arrays.reward, *arrays.costs))
    return Arrays(matrix, reward, np.array(costs), arrays.limits, np.append(arrays.initial, 0), 1)


def battery(hours: int = 8760, periods: int = 12, levels: int = 41) -> rc.CMDP:
    """Buy and sell power by the hour for a year. Each period has a constraint on discharge."""
    hour, noise = np.arange(hours), np.random.default_rng(0).normal(0, 8, hours)
    daily, yearly = np.sin(2 * np.pi * (hour - 9) / 24), np.cos(2 * np.pi * hour / 8760)
    prices = 50 + 25 * daily + 10 * yearly + noise
    level = np.arange(levels)[:, None]
    target = np.clip(level + np.arange(-4, 5), 0, levels - 1)
    matrix = transitions_of([(target, 0.95), (np.maximum(target - 1, 0), 0.05)], *target.shape)
    sold, bought = np.maximum(level - target, 0), np.maximum(target - level, 0)
    limits = {
        f"period {k}": rc.at_most(rc.by_step(during * sold), 0.8 * hours / periods, hard=True)
        for k in range(periods)
        for during in [hour[:, None, None] * periods // hours == k]
    }
    reward = rc.by_step(prices[:, None, None] * (0.9 * sold - bought))
    return rc.CMDP.from_arrays(matrix, reward, None, limits, starting_in(0, levels), horizon=hours)


RESTATED: dict[str, Callable[[Arrays], Arrays]] = {
    "discounted": lambda arrays: arrays,
    "episode": as_episode,
    "long run": lambda arrays: per_step(arrays, long_run=True),
    "24 steps": lambda arrays: per_step(arrays, horizon=24),
}
MANY_LIMITS: dict[str, Callable[[], Arrays]] = {
    "pavement, 60 limits": lambda: arrays_of(rc.problems.pavement(30, budget=45, poor_share=0.2)),
    "pavement, 60 impossible": lambda: arrays_of(rc.problems.pavement(30)),
    "ring, 25 limits": lambda: ring(limits=25),
    "ring, 40 impossible": lambda: (own := ring())._replace(limits=0.9 * own.limits),
}
CRITERIA: dict[str, dict[str, Callable[[], Arrays]]] = {
    "a finite horizon": {
        "grid 100, 20 steps": lambda: per_step(slippery_grid(100), [0.87, 0.87], horizon=20),
        "tandem 100, 20 steps": lambda: per_step(tandem(100), [1.5, 0.3], horizon=20),
    },
    "a horizon of 100": {
        "grid 32, 100 steps": lambda: per_step(slippery_grid(32), horizon=100),
        "queue 1000, 100 steps": lambda: per_step(
            arrays_of(rc.problems.queue(1000)), [3, 0.35], horizon=100
        ),
    },
    "whole episodes": {"crossing 100": crossing, "clearing 100": clearing},
    "the long run": {
        "grid 100": lambda: per_step(slippery_grid(100), long_run=True),
        "tandem 100": lambda: per_step(tandem(100), long_run=True),
    },
}

# Each gives the arrays, and a quadratic cost's α at which the constraints are slightly relaxed.
MODELS: dict[str, Callable[[], tuple[Arrays, float]]] = {
    "inventory": lambda: (arrays_of(rc.problems.inventory()), 1e7),
    "queue": lambda: (arrays_of(rc.problems.queue()), 1e6),
    "tandem 40": lambda: (tandem(40), 1e5),
    "age of information": lambda: (arrays_of(rc.problems.age_of_information()), 1e6),
    "pavement 30": lambda: (arrays_of(rc.problems.pavement(30)), 1e5),
    "grid 100": lambda: (slippery_grid(100), 1e4),
    "tandem 100": lambda: (tandem(100, admission=False), 1e5),
    "ring": lambda: (ring(), 1e3),
    "garnet 4000": lambda: (arrays_of(rc.problems.garnet(4000)), 1e2),
}
