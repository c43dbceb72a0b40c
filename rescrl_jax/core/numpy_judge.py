"""The certificate in NumPy, for work on which it takes less time to run than to compile."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from rescrl_jax.aliases import PyTree
from rescrl_jax.core.certificate import measure_point
from rescrl_jax.core.judging import Judged, mean_policy, with_mean
from rescrl_jax.core.kinds.kind import Subject
from rescrl_jax.core.loop import Sums
from rescrl_jax.core.recording import Recording
from rescrl_jax.core.solution import Solution
from rescrl_jax.core.verdict import judge, solution_of
from rescrl_jax.host.threads import one_blas_thread
from rescrl_jax.model.costs import Cost, LinearCost, NoRelaxation, QuadraticCost, recognised
from rescrl_jax.model.criteria.discounted import largest_discount
from rescrl_jax.model.criteria.lanes import DiscountedLanes, OrderedTransitions, bandwidth_of
from rescrl_jax.model.precision import in_float64
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost

# Compiling the certificate takes about 2 s of a core, and loading it 0.05 s.
MOST_NUMPY_SECONDS = 0.6
_MOST_STATES = 256
_BLOCK_NUMBERS = 2**20  # in the matrices of the iterates that are judged together


def numpy_seconds(
    problem: Problem, cost: Cost, recording: Recording, *, runs: int, records: int, calls: int
) -> float:
    """Estimated seconds to certify these runs in `calls` calls, or infinity if unsupported."""
    is_served = type(cost) in (QuadraticCost, LinearCost, NoRelaxation)
    if not is_served or problem.criterion != "discounted" or problem.num_states > _MOST_STATES:
        return np.inf
    # An average takes a best response for its policy, and then a certificate of its own.
    iterates = records * (3 if recording.averages else 1) + (3 if recording.average else 1)
    states = problem.num_states
    by_state = bandwidth_of(problem.kernel) ** 2 / 3 + states
    by_state += problem.num_actions * (11 + len(problem.constraints))
    return calls * (1e-3 + 3e-5 * states) + runs * iterates * 4e-9 * states * by_state


class RunSettings(NamedTuple):
    """What the certificate reads that may differ between the runs on one model."""

    discount: Any
    bounds: Any
    scale: Any
    relaxation_bound: Any
    alpha: Any

    @classmethod
    def of(cls, problem: Problem, cost: Cost) -> "RunSettings":
        """Of one run, with a first axis of length 1."""
        with jax.enable_x64(True):
            problem = problem.with_discount(np.minimum(problem.discount, largest_discount()))
        scaled, bounds = ScaledCost.of(problem, cost), problem.constraints.bounds
        alpha = np.broadcast_to(getattr(cost, "alpha", 0.0), bounds.shape)
        fields = problem.discount, bounds, scaled.scale, scaled.bound, alpha
        return cls(*(np.asarray(field)[None] for field in fields))


class NumpyJudge:
    """Inputs and outputs are indexed by (run, slot), and the first `count` slots are in use."""

    def __init__(self, problem: Problem, cost: Cost) -> None:
        self.problem, self.cost = problem, cost = in_float64((problem, cost))
        self._scaled = ScaledCost.of(problem, cost)
        signals, initial, mask = jax.tree.map(
            lambda array: array[..., None],
            (problem.evaluator.signals, problem.initial, problem.action_mask),
        )
        transitions = OrderedTransitions(problem.kernel)
        self._model = DiscountedLanes(transitions, signals, initial, mask, problem.discount)

    def judged(self, settings: RunSettings, subjects: Subject, count: int) -> Judged:
        return Judged(self._in_blocks(self._certified, settings, subjects, count), metrics={})

    def mean_subjects(
        self, settings: RunSettings, operands: tuple[Subject, Sums], count: int
    ) -> Subject:
        return self._in_blocks(self._mean_subject, settings, operands, count)

    def _mean_subject(self, settings: RunSettings, operands: tuple[Subject, Sums]) -> Subject:
        subject, mean = operands
        model = dataclasses.replace(self._model, discount=settings.discount)
        return with_mean(subject, mean_policy(model, mean.visits, mean.multiplier), mean)

    def _certified(self, settings: RunSettings, subject: Subject) -> Solution:
        cost = self.cost
        if not isinstance(cost, NoRelaxation):
            cost = dataclasses.replace(cost, alpha=settings.alpha)
        scaled = dataclasses.replace(
            self._scaled,
            recognised=recognised(cost, len(settings.bounds)),
            scale=settings.scale,
            bound=settings.relaxation_bound,
        )
        model = dataclasses.replace(self._model, discount=settings.discount)
        point: Any = subject.policy, subject.relaxation, subject.multiplier
        tolerance: Any = subject.tolerance
        per_step = self.problem.constraints.per_step
        evidence = measure_point(model, scaled, settings.bounds, per_step, point, tolerance)
        verdict = judge(evidence, scaled, subject.relaxation, tolerance)
        totals = evidence.totals.values
        solution = solution_of(self.problem, point, totals, verdict, settings.bounds)
        return solution.replace(policy=None)

    def _in_blocks(
        self,
        function: Callable[[RunSettings, PyTree], PyTree],
        settings: RunSettings,
        operands: PyTree,
        count: int,
    ) -> PyTree:
        """Apply a function over lanes, with a lane for each (run, slot)."""
        operands = jax.tree.map(np.asarray, operands)
        runs = len(settings.discount)
        run, slot = np.divmod(np.arange(runs * count), count)
        size = max(8, _BLOCK_NUMBERS // (self.problem.num_states**2 + self._model.signals.size))
        results = []
        with _numpy_settings():
            for first in range(0, len(run), size):
                block = run[first : first + size], slot[first : first + size]
                results.append(function(_lanes(settings, block[0]), _lanes(operands, block)))

        def by_run_and_slot(*blocks: np.ndarray) -> np.ndarray:
            joined = np.moveaxis(np.concatenate(blocks, axis=-1), -1, 0)
            return joined.reshape(runs, count, *joined.shape[1:])

        return jax.tree.map(by_run_and_slot, *results)


def _lanes(tree: PyTree, index: object) -> PyTree:
    return jax.tree.map(lambda leaf: np.moveaxis(leaf[index], 0, -1).copy(), tree)


@contextlib.contextmanager
def _numpy_settings() -> Iterator[None]:
    """A run that has diverged gets a status that says so, and no warning."""
    with np.errstate(all="ignore"), jax.enable_x64(True), one_blas_thread():
        yield
