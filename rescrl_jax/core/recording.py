"""What a run keeps along the way."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rescrl_jax.aliases import Scalar
from rescrl_jax.core.kinds.registry import kind_of
from rescrl_jax.core.methods import Method
from rescrl_jax.core.records import Callback
from rescrl_jax.core.solution import History, Solution
from rescrl_jax.model import checks
from rescrl_jax.model.constrained import Constrained

CHECK_EVERY = 100  # steps between checks for `stop_early`, unless a history sets the pace
LOSSES = "loss", "regret"  # the metrics of `record_loss`
SPENT = "constraint_spent"  # the one metric that has a number for each constraint
CUMULATIVE = {"regret", "environment_steps", SPENT}  # the metrics that a warm start counts on
Metrics = Mapping[str, Callable[[Solution], Scalar]]


class RunOptions(NamedTuple):
    """The arguments that `solve` and `sweep` share."""

    record_every: int | None = None
    average: bool = False
    stop_early: bool = False
    record_average: bool = False
    metrics: Metrics | None = None
    record_loss: bool = False
    callback: Callback | None = None
    # Only a sweep's `keep` changes these two.
    record_policies: bool = False
    judges_records: bool = True  # whether any field that is kept of a record needs the judge

    def checked(self) -> "RunOptions":
        metrics = {} if self.metrics is None else self.metrics
        if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
            raise ValueError("metrics must map names to functions of a Solution")
        taken = {declared.name for declared in dataclasses.fields(History)}
        for name in metrics:
            is_word = isinstance(name, str) and name.isidentifier()
            if not is_word or name in taken or name.startswith("average_"):
                raise ValueError(
                    f"{name!r} cannot name a metric: use a word that the history does not have"
                )
        record_every = self.record_every
        if record_every is not None:
            record_every = checks.whole(record_every, "record_every", least=1)
        if self.callback is not None and not callable(self.callback):
            raise ValueError(f"callback is {self.callback!r}, but must be a function of a dict")
        for name in ("metrics", "record_average", "record_loss", "callback"):
            if getattr(self, name) and record_every is None:
                raise ValueError(f"{name} needs record_every")
        average = bool(self.average or self.record_average)
        return self._replace(
            record_every=record_every, average=average, stop_early=bool(self.stop_early)
        )

    def require_served(self, problem: Constrained) -> None:
        for name in ("average", "stop_early", "record_loss"):
            if getattr(self, name) and not (kind := kind_of(problem)).has_certificate:
                raise ValueError(f"{name} needs a tabular MDP, and {kind} is not one")

    def recording(self, method: Method, check_every: int = CHECK_EVERY) -> "Recording":
        block = self.record_every or (check_every if self.stop_early else 0)
        ranges = 1
        if self.stop_early:
            # Enough blocks to cover the window, and one more if the last block is cut short.
            ranges = -(-int(method.window) // block) + (method.steps % block > 0)
        has_extra = bool(self.record_every and method.records_last_step and method.steps % block)
        return Recording(
            block=block,
            records=method.steps // block + has_extra if self.record_every else None,
            last_step=method.steps if has_extra else None,
            policies=self.record_policies,
            average=self.average,
            stop_early=self.stop_early,
            ranges=ranges,
            averages=bool(self.record_average),
            judges_records=self.stop_early or bool(self.record_every and self.judges_records),
            metrics=tuple((self.metrics or {}).items()),
        )


@dataclass(frozen=True)
class Recording:
    """Those options for one method. It fixes the shapes, so it is static."""

    block: int = 0  # steps between certificates, or 0 for none
    records: int | None = None  # the history's length, or None for no history
    last_step: int | None = None  # of a last record that does not end a whole block
    policies: bool = False  # in the history
    average: bool = False
    stop_early: bool = False
    # A run that stops early cannot know when its window begins. So it keeps ξ's range in each of
    # this many recent blocks. Any other run keeps one range.
    ranges: int = 1
    averages: bool = False  # in the history
    judges_records: bool = False
    slots: int = 1  # how many iterates one call of a sweep's `advance` can give back
    # These are told apart by their traces, with the cost and the algorithm.
    metrics: tuple[tuple[str, Callable[[Solution], Scalar]], ...] = field(
        default=(), compare=False, repr=False
    )

    @property
    def recorded_steps(self) -> np.ndarray:
        steps = self.block * np.arange(1, (self.records or 0) + 1, dtype=np.int32)
        return steps.clip(max=self.last_step) if self.last_step else steps

    def with_steps(self, history: History) -> History:
        return dataclasses.replace(history, step=self.recorded_steps[: len(history.gap)])  # type: ignore[arg-type]

    def numbers(self, problem: Constrained) -> int:
        """About how many numbers one run holds for this, with the copies that a loop makes."""
        count = len(problem.constraint_names)
        record = (5 + 5 * count) * (1 + self.averages) + len(self.metrics)
        record += math.prod(problem.policy_shape or [0]) * self.policies
        return 3 * (self.records or 0) * record + 6 * self.ranges * count
