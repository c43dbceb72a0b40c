"""What a run keeps along the way."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rescrl_jax.core.protocol import Algorithm, steps_of, window_of
from rescrl_jax.core.solution import History, Solution
from rescrl_jax.model import checks
from rescrl_jax.model.constrained import Constrained
from rescrl_jax.model.interface import policy_shape

CHECK_EVERY = 100  # steps between checks for `stop_early`, unless a history sets the pace
LOSSES = "loss", "regret"  # the metrics of `record_loss`
Metrics = Mapping[str, Callable[[Solution], Any]]


def checked_history(
    record_every: int | None, averages: bool, metrics: Metrics | None, loss: bool
) -> int | None:
    """Check what a user asks of the history, and give `record_every`."""
    if not isinstance(metrics, Mapping | None) or not all(map(callable, (metrics or {}).values())):
        raise ValueError("metrics must map names to functions of a Solution")
    taken = {declared.name for declared in dataclasses.fields(History)}
    for name in metrics or ():
        if (
            not (isinstance(name, str) and name.isidentifier())
            or name in taken
            or name.startswith("average_")
        ):
            raise ValueError(
                f"{name!r} cannot name a metric: use a word that the history does not have"
            )
    options = {"metrics": metrics, "record_average": averages, "record_loss": loss}
    for name, given in options.items():
        if given and record_every is None:
            raise ValueError(f"{name} needs record_every")
    return None if record_every is None else checks.whole(record_every, "record_every", least=1)


@dataclass(frozen=True)
class Recording:
    """What is kept along the way. It fixes the shapes, so it is static."""

    block: int  # steps between certificates, or 0 for none
    records: int | None  # the history's length, or None for no history
    policies: bool  # in the history
    average: bool
    stop_early: bool
    # A run that stops early cannot know when its window begins. So it keeps ξ's range in each of
    # this many recent blocks. Any other run keeps one range.
    ranges: int
    averages: bool = False  # in the history
    # These are told apart by their traces, with the cost and the algorithm.
    metrics: tuple[tuple[str, Callable[[Solution], Any]], ...] = field(
        default=(), compare=False, repr=False
    )

    @classmethod
    def plan(
        cls,
        algorithm: Algorithm,
        record_every: int | None,
        average: bool,
        stop_early: bool,
        policies: bool = False,
        averages: bool = False,
        metrics: Metrics | None = None,
        *,
        check_every: int = CHECK_EVERY,
    ) -> "Recording":
        steps = steps_of(algorithm)
        block = record_every or (check_every if stop_early else 0)
        ranges = 1
        if stop_early:
            # Enough blocks to cover the window, and one more if the last block is cut short.
            ranges = -(-int(window_of(algorithm)) // block) + (steps % block > 0)
        return cls(
            block=block,
            records=steps // record_every if record_every else None,
            policies=policies,
            average=bool(average or averages),
            stop_early=bool(stop_early),
            ranges=ranges,
            averages=bool(averages),
            metrics=tuple((metrics or {}).items()),
        )

    def numbers(self, problem: Constrained) -> int:
        """About how many numbers one run holds for this, with the copies that a loop makes."""
        count = len(problem.constraint_names)
        record = (5 + 5 * count) * (1 + self.averages) + len(self.metrics)
        record += math.prod(policy_shape(problem)) * self.policies
        return 3 * (self.records or 0) * record + 6 * self.ranges * count
