"""Choosing the criterion from the user's arguments."""

from typing import Any, Literal, NamedTuple

import numpy as np

from rescrl_jax.aliases import Scalar
from rescrl_jax.model import checks

Name = Literal["discounted", "horizon", "episodic", "long_run"]
# How to ask for each, in messages.
ASKED_BY = {
    "discounted": "a discount below 1",
    "horizon": "a finite horizon",
    "episodic": "discount=1",
    "long_run": "long_run=True",
}


class Chosen(NamedTuple):
    name: Name
    discount: Any
    steps: int | None


def choose(discount: Scalar | None, horizon: int | None, long_run: bool) -> Chosen:
    """A traced discount is taken to be below 1, unless there is a horizon."""
    if not isinstance(long_run, bool | np.bool_):
        raise ValueError(f"long_run is {long_run!r}, but must be True or False")
    if discount is None and horizon is None and not long_run:
        raise ValueError(
            "specify a criterion: give a discount below 1, discount=1 for episode totals, "
            "horizon= for a finite horizon, or long_run=True for the long-run average"
        )
    checked = checks.discount(1 if discount is None else discount)
    is_one = not checks.is_traced(checked) and checked == 1
    if long_run and (horizon is not None or not is_one):
        other = "discount" if horizon is None else "horizon"
        raise ValueError(f"the long-run average has no {other}: give one or the other")
    if horizon is not None:
        return Chosen("horizon", checked, checks.whole(horizon, "horizon", least=1))
    if long_run:
        return Chosen("long_run", checked, None)
    return Chosen("episodic" if is_one else "discounted", checked, None)
