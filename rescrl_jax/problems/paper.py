"""The problems of Appendix D of Ding, Huan and Ribeiro (2024). All start uniformly."""

import numpy as np
import scipy.sparse

from rescrl_jax.io.cmdp import CMDP
from rescrl_jax.model import checks
from rescrl_jax.model.constraints import at_least
from rescrl_jax.model.memory import require_problem_fits

GRID_MOVES = ((0, 1), (0, -1), (-1, 0), (1, 0))  # (x, y) of each action


def random_cmdp(
    seed: int = 10,
    *,
    states: int = 20,
    actions: int = 5,
    threshold: float = 8.0,
    discount: float = 0.9,
) -> CMDP:
    """Uniformly random dense transitions, rewards in (0, 1) and a `utility` in (−1, 1).

    The defaults give the paper's problem D.1, where the utility can reach only 5.56.
    """
    states, actions = checks.whole(states, "states", 1), checks.whole(actions, "actions", 1)
    require_problem_fits(states, actions, states * actions * states, 1)
    random = np.random.RandomState(checks.whole(seed, "seed", most=2**32 - 1))
    weights = random.uniform(0, 1, (states, actions, states))
    reward = random.uniform(0, 1, (states, actions))
    constraints = {"utility": at_least(random.uniform(-1, 1, (states, actions)), threshold)}
    return CMDP.from_arrays(weights / weights.sum(-1, keepdims=True), reward, discount, constraints)


def three_locations(*, discount: float = 0.9) -> CMDP:
    """Problem D.2: a robot earns its reward in S0, but must also watch `S1` and `S2`."""
    return _monitoring(np.array([[1, 2], [1, 0], [2, 0]]), np.eye(3), discount)


def monitoring_grid(size: int = 10, *, discount: float = 0.9) -> CMDP:
    """Problem D.3: the same three tasks as areas of a grid, which grow with its `size`.

    The state is size·x + y. The actions are y+1, y−1, x−1 and x+1, and walls block movement.
    """
    size = checks.whole(size, "size", least=3)
    require_problem_fits(size**2, 4, 4 * size**2, 2)
    x, y = np.divmod(np.arange(size**2), size)
    successors = [
        size * np.clip(x + dx, 0, size - 1) + np.clip(y + dy, 0, size - 1) for dx, dy in GRID_MOVES
    ]
    # In tenths of the side, measured from the grid's edge rather than the first cell's middle.
    across, up = (x + 0.5) * 10 / size, (y + 0.5) * 10 / size
    areas = [np.hypot(across - a, up - b) <= 1.6 for a, b in ((5, 5), (2, 8), (8, 2))]
    return _monitoring(np.stack(successors, axis=1), np.array(areas, float), discount)


def _monitoring(successors: np.ndarray, areas: np.ndarray, discount: float) -> CMDP:
    pairs = successors.size
    transitions = scipy.sparse.csr_array(
        (np.ones(pairs), successors.ravel(), np.arange(pairs + 1)), shape=(pairs, len(successors))
    )
    constraints = {"S1": at_least(areas[1], 7.0), "S2": at_least(1.2 * areas[2], 9.0)}
    return CMDP.from_arrays(transitions, areas[0], discount, constraints)
