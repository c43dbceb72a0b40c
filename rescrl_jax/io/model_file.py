"""What a model file holds, before a criterion and constraints make it a problem."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rescrl_jax.model.constraints import Constraint


@dataclass(frozen=True)
class ModelFile:
    arguments: dict[str, Any]  # of CMDP.from_arrays, but for the reward and the constraints
    signal_names: list[str]
    signal: Callable[[str], Any]  # by name; it raises ValueError for a missing or bad one
    constraints: Mapping[str, Constraint] = field(default_factory=dict)
    absent: Sequence[str] = ()  # the states that have no rows for the first step
    has_free_order: bool = False  # whether its tables by transition may be (A, S, S)
