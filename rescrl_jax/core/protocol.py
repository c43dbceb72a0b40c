"""Everything that the loop asks of an algorithm. Built-in ones get nothing that is not here."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from rescrl_jax.aliases import PyTree, Scalar
from rescrl_jax.model import checks
from rescrl_jax.model.criteria.choice import ASKED_BY
from rescrl_jax.model.problem import Problem

if TYPE_CHECKING:
    from rescrl_jax.core.solution import Point
    from rescrl_jax.model.scaled_cost import ScaledCost

T = TypeVar("T")
STATIC = {"static": True}  # a field's metadata: it is compiled in, not passed as a number
DEFAULT_WINDOW = 100


class Algorithm(Protocol):
    """A method for one run. `solve` and `sweep` add batching, history and certificates.

    Write a frozen dataclass, register it with `jax.tree_util.register_dataclass`, and make `steps`
    a static field. Its numeric fields can be swept. It may also have:

    - `name`: its label in results and plots. The default is the class's name.
    - `tolerance`: for the status.
    - `window`, static: the range of ξ is kept over this many last steps.
    - `start_from(problem, cost, key, point)`: the first state for `solve(..., start=)`. By default
      the point's policy, ξ and λ replace those of `init`'s state.
    - `hooks`: an `rc.Hooks`, for all else that the loop can do for it.

    The state is any pytree of arrays with the attributes `policy` (state, action), `relaxation`
    and `multiplier` (constraint,). `cost` comes fitted to the problem: its `value(ξ)`,
    `gradient(ξ)`, `project(ξ)` and `prox(point, step_size)` know the constraints' scales, and
    hold the hard ones at 0. With a finite horizon, `problem` has a state for each (step, state).
    """

    @property
    def steps(self) -> int:
        """How many times `step` is applied."""

    def init(self, problem: Problem, cost: "ScaledCost", key: Array | None) -> PyTree:
        """The first state. `key` is None unless the run has a seed."""

    def step(self, problem: Problem, cost: "ScaledCost", state: PyTree) -> PyTree:
        """The next state."""


def _played(state: PyTree) -> PyTree:
    played = getattr(state, "played", None)
    return played if hasattr(played, "policy") else state


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """What an algorithm may tell the loop, as its class attribute `hooks`. All are optional.

    Args:
        check: `algorithm -> algorithm`. It raises ValueError for bad settings before any work.
        direct: `init` finds the answer, so there are no steps to take or record.
        uses_key: whether the key matters. If not, a sweep over seeds makes one run.
        tolerances: the default `tolerance` in float32 and in float64.
        averaged: `state -> point`, with the `policy`, `relaxation` and `multiplier` that
            `average=True` takes the mean of. The default is the state's `played` point if it has
            one, or else the state.
        values_guess: `state -> array or None`: values by (state, 1 + constraint) near those of
            its policy, from which the certificate starts.
        work: `state -> count`, to report as `steps_taken`.
        workspace: `(algorithm, constraints) -> count` of the numbers that a step holds besides
            a policy's evaluation, for the memory limit.
        tables: `(algorithm, problem) -> count` of any further numbers, which grow with the
            problem. It raises ValueError for a problem that is too large.
        stable_up_to: the η·α past which its gradient step on ξ is unstable, for `sweep`'s
            warning. It needs `step_size`, and `proximal` switches it off.
        needs: pairs of fields, of which the first matters only if the second is set. A sweep
            warns of an axis that changes nothing.
        host: `(algorithm, problem, runs) -> solver or None`, to answer without compiling. `runs`
            is how many are wanted, or None if they are traced or bound to a device. A solver is
            called as `solver(problem, cost, algorithm, dtype, watch)` for one run after another,
            with NumPy's float64, and gives each one's `Solution`. It calls `watch(gap)` as it goes.
        criteria: those that it serves. "episodic" and "long_run" need a host solver.
        metrics: a dict of `state -> number`, which the history keeps by those names.
    """

    check: Callable[[Any], Any] = lambda algorithm: algorithm
    direct: bool = False
    uses_key: bool = True
    tolerances: tuple[float, float] = (1e-4, 1e-6)
    averaged: Callable[[Any], Any] = _played
    values_guess: Callable[[Any], Array | None] = lambda state: None
    work: Callable[[Any], Array] | None = None
    workspace: Callable[[Any, int], int] = lambda algorithm, constraints: 0
    tables: Callable[[Any, Problem], int] = lambda algorithm, problem: 0
    stable_up_to: float | None = None
    needs: tuple[tuple[str, str], ...] = ()
    host: Callable[[Any, Problem, int | None], Any] = lambda algorithm, problem, runs: None
    criteria: tuple[str, ...] = ("discounted", "horizon")
    metrics: Mapping[str, Callable[[Any], Any]] = dataclasses.field(
        default_factory=dict, hash=False
    )


def hooks_of(algorithm: object) -> Hooks:
    hooks = getattr(algorithm, "hooks", None)
    if not isinstance(hooks, Hooks):
        return Hooks()
    # A subclass that inherits its hooks may still have an `init` and steps of its own.
    kind = algorithm if isinstance(algorithm, type) else type(algorithm)
    if "hooks" in vars(kind) or (hooks.uses_key and not hooks.direct):
        return hooks
    direct = not getattr(algorithm, "steps", 0)
    return dataclasses.replace(
        hooks, uses_key=True, direct=direct, host=Hooks.host, criteria=Hooks.criteria
    )


def numbers_held(algorithm: Algorithm, problem: Problem) -> int:
    """How many numbers one run holds in memory, besides a policy's evaluation."""
    hooks = hooks_of(algorithm)
    count = len(problem.constraint_names)
    return hooks.workspace(algorithm, count) + hooks.tables(algorithm, problem)


def name_of(algorithm: object) -> str:
    return str(getattr(algorithm, "name", type(algorithm).__name__))


def steps_of(algorithm: Algorithm) -> int:
    return 0 if hooks_of(algorithm).direct else int(algorithm.steps)


def window_of(algorithm: Algorithm) -> int:
    return getattr(algorithm, "window", DEFAULT_WINDOW)


def tolerance_of(algorithm: Algorithm) -> Scalar:
    given = getattr(algorithm, "tolerance", None)
    if given is not None:
        return given
    single, double = hooks_of(algorithm).tolerances
    return double if jnp.result_type(float) == jnp.float64 else single


def first_state(
    algorithm: Algorithm,
    problem: Problem,
    cost: "ScaledCost",
    key: Array | None,
    point: "Point | None",
) -> PyTree:
    """From the algorithm's own start, or from `point` if there is one."""
    if point is not None and hasattr(algorithm, "start_from"):
        return algorithm.start_from(problem, cost, key, point)
    state = algorithm.init(problem, cost, key)
    if point is None or hooks_of(algorithm).direct:
        return state
    try:
        replace = getattr(state, "_replace", None) or functools.partial(dataclasses.replace, state)
        return replace(**point._asdict())
    except (TypeError, ValueError):
        raise ValueError(
            f"the state of {name_of(algorithm)} has no plain fields for a start to replace: give "
            "it a method start_from(problem, cost, key, point)"
        ) from None


def require_served(algorithm: Algorithm, problem: Problem) -> None:
    if problem.criterion not in hooks_of(algorithm).criteria:
        raise unserved(name_of(algorithm), problem)


def unserved(name: str, problem: Problem) -> ValueError:
    return ValueError(
        f"{name} cannot solve a problem with {ASKED_BY[problem.criterion]}. Use Exact(), which "
        "solves every criterion, or state the problem with another."
    )


def checked_algorithm(algorithm: Any) -> Any:
    """The algorithm with its settings checked."""
    needed = ("init",) if hooks_of(algorithm).direct else ("init", "step", "steps")
    if isinstance(algorithm, type) or not all(hasattr(algorithm, name) for name in needed):
        raise ValueError(
            f"the algorithm is {algorithm!r}, but must be an object with `init`, `step` and "
            "`steps`, such as rc.Exact() or rc.ResOPGPD(step_size=0.1, steps=1000)"
        )
    if jax.tree_util.all_leaves([algorithm]):
        raise ValueError(
            f"{type(algorithm).__name__} must be a pytree: make it a frozen dataclass, and "
            "decorate it with @jax.tree_util.register_dataclass"
        )
    checks.whole(getattr(algorithm, "steps", 0), "steps")
    checks.whole(window_of(algorithm), "window", least=1)
    if getattr(algorithm, "tolerance", None) is not None:
        checks.single(checks.non_negative(algorithm.tolerance, "tolerance"), "tolerance")
    return hooks_of(algorithm).check(algorithm)
