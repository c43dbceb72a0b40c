"""Age-of-information scheduling, for sources that share one lossy channel."""

from collections.abc import Sequence

import numpy as np

from rescrl_jax.io.cmdp import CMDP
from rescrl_jax.model import checks
from rescrl_jax.model.memory import require_problem_fits
from rescrl_jax.problems.building import Hard, limits_of, listed, starting_in, transitions_of


def age_of_information(
    ages: int = 50,
    *,
    success: Sequence[float] = (0.8, 0.6),
    rates: Sequence[float] = (0.12, 0.1),
    discount: float = 0.9999,
    hard: Hard = False,
) -> CMDP:
    """Minimise the total age, with constraints `rate1`, `rate2`, … on how often each source sends.

    The state is the age of each source's last delivered update, with the last source's changing
    fastest. Ages start at 1, and the reward is minus their sum. Each action waits or schedules one
    source.

    Args:
        ages: the maximum age. There are `ages` ** sources states.
        success: for each source, the probability that a transmission succeeds.
        rates: for each source, the threshold on the fraction of steps in which it sends.
        discount: γ.
        hard: True to make every constraint hard, or the names of the hard ones.
    """
    ages = checks.whole(ages, "ages", 1)
    arrives = listed(success, "success", most=1)
    allowed = listed(rates, "rates", most=1)
    sources = checks.whole(len(arrives), "the number of sources", 1, 30)
    if len(allowed) != sources:
        raise ValueError(f"rates has {len(allowed)} entries, but success has {sources}")
    states, actions = ages**sources, 1 + sources
    require_problem_fits(states, actions, 2 * states * actions, sources)

    strides = ages ** np.arange(sources)[::-1]
    waited = np.arange(states)[:, None] // strides % ages  # (state, source) the age, less 1
    older = np.minimum(waited + 1, ages - 1) * strides
    unheard = older.sum(axis=1, keepdims=True)
    sends = np.eye(actions, sources, -1, dtype=int)  # (action, source)
    outcomes = [(unheard, 1 - sends @ arrives), (unheard - older @ sends.T, sends @ arrives)]
    limits = {
        f"rate{i + 1}": (np.tile(sends[:, i], (states, 1)), rate) for i, rate in enumerate(allowed)
    }
    return CMDP.from_arrays(
        transitions_of(outcomes, states, actions),
        -(waited + 1).sum(axis=1),
        discount,
        limits_of(limits, hard),
        starting_in(0, states),
        action_names=["wait", *(f"send {i + 1}" for i in range(sources))],
    )
