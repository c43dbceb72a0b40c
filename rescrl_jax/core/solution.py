"""What a run returns."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from rescrl_jax.aliases import AnyArray, PyTree
from rescrl_jax.batching.pytrees import Transient, pytree
from rescrl_jax.markov.records import Mixture
from rescrl_jax.model.checks import array_module, is_traced, refuse_missing_table
from rescrl_jax.model.constrained import Constrained
from rescrl_jax.model.labels import Labels


class Status(enum.IntEnum):
    """How a run ended. It prints as its name, and equals both its name and its code.

    A Dataset and JSON hold the name. A traced or batched `Solution` holds the code.
    """

    # So that NumPy and pandas leave a comparison with their arrays to this class.
    __array_priority__ = 100
    __pandas_priority__ = 5000

    CONVERGED = 0
    NOT_CONVERGED = 1
    INFEASIBLE = 2
    NONFINITE = 3
    NEEDS_MIXTURE = 4
    FEASIBLE = 5
    INCONCLUSIVE = 6

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, Status):
            return np.bool_(self is other)
        if getattr(getattr(other, "dtype", None), "kind", None) in ("O", "U", "T"):
            return (other == self.name) | (other == self.value)
        if isinstance(other, str | int):
            return np.bool_(other in (self.name, self.value))
        return other == self.value

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return not equal if isinstance(equal, bool) else ~equal

    def __hash__(self) -> int:
        return hash(self.value)

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.value if spec.endswith("d") else self.name, spec)

    def item(self) -> int:
        """The code, as an array of one status gives it."""
        return self.value

    @property
    def advice(self) -> str:
        """What the status means, and what to try."""
        return _ADVICE[self]


_ADVICE = {
    Status.CONVERGED: "The policy satisfies its constraints, after any relaxation, and is optimal "
    "to within the tolerance.",
    Status.NOT_CONVERGED: "The policy may violate a constraint, or be suboptimal by up to the gap. "
    "With an iterative method, try more steps, AdaptivePD, which needs no step size, or Exact. If "
    "it was computed in float32, as under jax.jit, use float64. On an environment, a hard "
    "constraint is violated: train for longer, or let it relax.",
    Status.INFEASIBLE: "No policy satisfies the hard constraints. rc.conflicts (rescrl inspect) "
    "names a minimal set that conflicts: change a threshold in it, or let one of them relax.",
    Status.NONFINITE: "A number overflowed or became NaN. Try smaller steps or smaller units.",
    Status.NEEDS_MIXTURE: "The optimum was found as a mixture of policies, with no equivalent "
    "single policy. Sample one policy of the mixture at the start, and follow it throughout.",
    Status.FEASIBLE: "The policy satisfies its constraints, after any relaxation, but is not known "
    "to be optimal. More work may find a better one: a larger effort, or more steps.",
    Status.INCONCLUSIVE: "The episodes show neither that the hard constraints hold nor that they "
    "fail. Train with a slightly tighter threshold, or raise evaluation_episodes.",
}
# The fields whose names begin so have a last axis of constraints.
CONSTRAINT_FIELDS = ("relaxation", "multiplier", "constraint_", "relaxed_thresholds")
# Those that only an environment's solutions have.
OF_ESTIMATES = ("reward_error", "constraint_errors", "constraint_bounds", "episodes")
OPTIMAL = (Status.CONVERGED, Status.NEEDS_MIXTURE)
STATUS_NAMES = np.array([status.name for status in Status], object)  # by code
_NESTED = ("history", "average", "mixture", "parameters")


@pytree
@dataclass(frozen=True)
class History:
    """The run after every `record_every`-th step. Records after an early stop are NaN."""

    step: Array  # (record,)
    reward_value: Array  # (record,)
    objective: Array  # (record,)
    constraint_values: Array  # (record, constraint)
    relaxation: Array  # (record, constraint)
    multiplier: Array  # (record, constraint)
    gap: Array  # (record,)
    violation: Array  # (record,)
    relaxation_min: Array  # (record, constraint) over the steps since the record before
    relaxation_max: Array  # (record, constraint)
    policy: Array | None  # (record, state, action), only if a sweep keeps "history_policy"
    average: "Average | None" = None  # of the steps so far, with `record_average`; it has no policy
    metrics: dict[str, Array] | None = None  # (record,) each of the user's and the algorithm's

    @property
    def loss(self) -> Array | None:
        """(record,) with `record_loss`: how far the policy truly is from the optimum."""
        return (self.metrics or {}).get("loss")

    @property
    def regret(self) -> Array | None:
        """(record,) the sum of the losses after every step so far, recorded or not."""
        return (self.metrics or {}).get("regret")


@pytree
@dataclass(frozen=True)
class Average:
    """Theorem 3's averages over the iterates 0 … T−1, with a certificate of their own."""

    policy: Array  # (state, action) whose occupancy measure is the mean of the iterates'
    relaxation: Array  # (constraint,)
    multiplier: Array  # (constraint,)
    reward_value: Array  # ()
    objective: Array  # ()
    constraint_values: Array  # (constraint,)
    gap: Array  # ()
    violation: Array  # ()
    cost: Array  # () the mean of h(ξ), which is at least h of the mean


class Point(NamedTuple):
    """z = (π, ξ, λ), or a gradient with respect to it."""

    policy: Array
    relaxation: Array
    multiplier: Array


class LearnedPoint(NamedTuple):
    """A start for a learned policy. On an environment `policy` is None."""

    policy: Array
    relaxation: Array
    multiplier: Array
    parameters: PyTree


Start = Point | LearnedPoint


class Deferred(Transient):
    """A mixture that is found when it is first read. Its length differs from run to run."""

    def __init__(self, find: Callable[[], Mixture]) -> None:
        self._find = find

    @functools.cached_property
    def mixture(self) -> Mixture:
        return self._find()


class _ReadAs:
    """A field that is held in the form that JAX needs, and is converted for its reader."""

    def __init__(self, name: str, convert: Callable[[Any], object]) -> None:
        self._name = name
        self._convert = convert

    def __get__(self, solution: object, owner: type) -> Any:
        return self if solution is None else self._convert(vars(solution)[self._name])

    def __set__(self, solution: object, value: object) -> None:
        vars(solution)[self._name] = np.int32(value) if isinstance(value, Status) else value


def _as_status(code: Any) -> object:
    is_array = isinstance(code, np.ndarray | np.generic | Array) and not is_traced(code)
    is_code = is_array and code.shape == () and code.dtype.kind == "i"
    return Status(int(code)) if is_code and 0 <= int(code) < len(Status) else code


@pytree
@dataclass(frozen=True, repr=False)
class Solution:
    """A policy and a relaxation, with a certificate of how far they are from the best.

    Values are totals under the problem's criterion, for `per_step` constraints too. They are those
    of `policy`. Under NEEDS_MIXTURE they are those of `mixture`, and `policy` is NaN.

    On an environment they are means over fresh episodes. `policy` is then None, and `gap` is NaN.
    """

    policy: Array | None  # (state, action) π, or (step, state, action) with a horizon
    relaxation: Array  # (constraint,) ξ; negative means relaxed, for `at_most` too
    multiplier: Array  # (constraint,) λ ≥ 0
    reward_value: Array  # () Vr(ρ)
    objective: Array  # () Vr(ρ) − h(ξ), or −∞ if INFEASIBLE
    constraint_values: Array  # (constraint,) in the user's units and sign
    relaxed_thresholds: Array  # (constraint,) as the thresholds were given, so rates if `per_step`
    gap: Array  # () the duality gap, which bounds the policy's suboptimality
    violation: Array  # () the largest violation of a relaxed or hard constraint
    status: Any  # a `Status`, or codes if it is traced or batched
    relaxation_min: Array  # (constraint,) over the last `window` steps
    relaxation_max: Array  # (constraint,)
    steps_taken: Array  # () for `Exact`, its policy evaluations
    history: History | None = None
    average: Average | None = None
    parameters: PyTree = None  # what a learned policy has learnt, for `rc.actor`
    reward_error: Array | None = None  # () on an environment, the standard error of the value
    constraint_errors: Array | None = None  # (constraint,) likewise
    constraint_bounds: Array | None = None  # (constraint,) pessimistic confidence bounds on them
    episodes: Array | None = None  # () how many were played for those
    # Of its states, actions and constraints, by which it is matched to another problem.
    labels: Labels | None = dataclasses.field(default=None, metadata={"static": True})
    # The same values as one draw among deterministic policies, from a direct solver on the host.
    # For an episode or the long run it has 1 + m of them, and is data like the other fields.
    # Otherwise it is `Deferred`, and JAX's transformations drop it.
    mixture: Mixture | None = None

    def replace(self, **changes: Any) -> "Solution":
        """A copy with other fields. Unlike `dataclasses.replace`, it reads none of the rest."""
        return Solution(**vars(self) | changes)

    @property
    def held_mixture(self) -> Mixture | None:
        """The mixture if it is data."""
        return None if isinstance(held := vars(self)["mixture"], Deferred) else held

    def mapped(self, function: Callable[[Any], Any]) -> "Solution":
        """With `function` applied to it as a pytree. A deferred mixture is kept."""
        mapped = function(self)
        return mapped if self.held_mixture else mapped.replace(mixture=vars(self)["mixture"])

    @property
    def is_optimal(self) -> Array:
        """Whether it is certified as the optimum: CONVERGED or NEEDS_MIXTURE."""
        return (self.status == Status.CONVERGED.value) | (self.status == Status.NEEDS_MIXTURE.value)

    def __repr__(self) -> str:
        fields = vars(self) | {"mixture": self.held_mixture, "labels": None, "status": None}
        status = self.status
        if np.ndim(status) and isinstance(status, np.ndarray | Array) and not is_traced(status):
            status = STATUS_NAMES[np.asarray(status)]
        lines = [f"status={status}"]
        with np.printoptions(threshold=50, edgeitems=2):
            for name, value in fields.items():
                if value is not None:
                    text = f"{type(value).__name__}(...)" if name in _NESTED else str(value)
                    lines.append(f"{name}={text}".replace("\n", "\n" + " " * (5 + len(name))))
        return "Solution(\n" + "".join(f"    {line},\n" for line in lines) + ")"


Solution.status = _ReadAs("status", _as_status)  # type: ignore[misc]
Solution.mixture = _ReadAs(  # type: ignore[assignment, misc]
    "mixture", lambda held: held.mixture if isinstance(held, Deferred) else held
)


def padded_mixture(mixture: Mixture, constraints: int) -> Mixture:
    """With 1 + m policies. Any that are not needed have the weight 0."""
    slots = np.arange(1 + constraints)
    is_used = slots < len(mixture.weights)
    chosen = np.where(is_used, slots, 0)
    return Mixture(mixture.weights[chosen] * is_used, mixture.actions[chosen])


def as_rates(totals: AnyArray, steps: AnyArray, signs: np.ndarray) -> Any:
    """Relaxed thresholds, which the loop has as totals, as they were given.

    `steps` is 1 for those that were given as totals.
    """
    xp = array_module(totals, steps)
    if totals.dtype == np.float32:
        # They may be asked for again, so the division must not round them to tighter ones.
        margin = 2 * np.finfo(np.float32).eps * xp.abs(totals)
        totals = totals - xp.asarray(signs, totals.dtype) * xp.where(steps != 1, margin, 0)
    return totals / xp.asarray(steps, totals.dtype)


def in_threshold_units(problem: Constrained, solution: Solution) -> Solution:
    constraints = problem.constraints
    if not constraints.per_step.any():
        return solution
    rates = as_rates(solution.relaxed_thresholds, constraints.steps_in_threshold, constraints.signs)
    return solution.replace(relaxed_thresholds=rates)


def in_totals(problem: Constrained, solution: Solution) -> Solution:
    """The inverse of `in_threshold_units`."""
    totals = solution.relaxed_thresholds * problem.constraints.steps_in_threshold
    return solution.replace(relaxed_thresholds=totals)


def with_float32_thresholds(problem: Constrained, solution: Solution) -> Solution:
    """Its relaxed thresholds, from NumPy's float64, rounded to the side that its policy meets."""
    exact, signs = np.asarray(solution.relaxed_thresholds), problem.constraints.signs
    with np.errstate(over="ignore"):
        nearest = exact.astype(np.float32)
    looser = np.nextafter(nearest, (-np.inf * signs).astype(np.float32))
    thresholds: Any = np.where(signs * nearest > signs * exact, looser, nearest)
    return solution.replace(relaxed_thresholds=thresholds)


def tables_of(run: Solution) -> list[tuple[float, np.ndarray]]:
    """Its policy, or those of its mixture if it needs one, each with its weight."""
    if run.status == Status.NONFINITE:
        raise ValueError(f"there is no policy. {Status.NONFINITE.advice}")
    if run.status != Status.NEEDS_MIXTURE or not run.mixture:
        refuse_missing_table(run.policy)
        table = np.asarray(run.policy, float)
        return [(1.0, table / table.sum(axis=-1, keepdims=True))]
    tables = np.eye(np.asarray(run.policy).shape[-1])[np.asarray(run.mixture.actions)]
    weighted = zip(run.mixture.weights, tables, strict=True)
    return [(float(weight), table) for weight, table in weighted if weight > 0]
