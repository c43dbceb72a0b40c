"""Error messages for episodes that do not terminate."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from rescrl_jax.markov.records import Endless
from rescrl_jax.model.arrays import Space
from rescrl_jax.model.checks import is_traced
from rescrl_jax.model.on_host import host_model
from rescrl_jax.model.precision import in_float64
from rescrl_jax.model.problem import Problem


class EndlessError(ValueError):
    """With a discount of 1, a total is infinite."""


def _state(problem: Problem, number: int) -> str:
    return Space(problem.num_states, problem.num_actions, None, problem.state_names).state(number)


@contextlib.contextmanager
def explaining_endless(problem: Problem) -> Iterator[None]:
    """Convert the host solver's `Endless` into an error that uses the problem's labels."""
    try:
        yield
    except Endless as found:
        name = repr(problem._rules[found.signal - 1].name) if found.signal else "the reward"
        loop = f"a loop through {_state(problem, found.state)}"
        cause = f"the total of {name} is unbounded: {loop} improves it for ever"
        if found.start is not None:
            cause = f"no policy terminates with probability 1 from {_state(problem, found.start)}: "
            cause += f"each may enter a loop whose total diverges, as {loop} does for {name}"
        if found.start is not None and problem.goals is not None:
            cause = f"from {_state(problem, found.start)}, no policy reaches a goal state"
            raise EndlessError(f"{cause} with probability 1: it may be caught in {loop}") from None
        raise EndlessError(
            f"with a discount of 1, {cause}. An episode ends in states where all signals are 0. If "
            "it never ends, use long_run=True (--long-run), a horizon (--finite-horizon) or a "
            "discount below 1."
        ) from None


def require_an_end(problem: Problem) -> None:
    """Reject early a model that is unsolvable for any cost and thresholds, unless it is traced."""
    zeros: Any = np.zeros(len(problem._rules))
    bare = dataclasses.replace(problem, thresholds=zeros, _scales=zeros)
    if problem.criterion == "episodic" and not is_traced(bare):
        with explaining_endless(problem):
            host_model(in_float64(bare))
