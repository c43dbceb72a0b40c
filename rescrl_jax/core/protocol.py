"""The public protocol for an iterative algorithm. `methods.py` translates it for the loop."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from jax import Array

from rescrl_jax.aliases import PyTree

if TYPE_CHECKING:
    from rescrl_jax.model.scaled_cost import ScaledCost

Problem_contra = TypeVar("Problem_contra", contravariant=True)
State = TypeVar("State")
STATIC = {"static": True}  # a field's metadata: it is compiled in, not passed as a number
DEFAULT_WINDOW = 100


class Algorithm(Protocol[Problem_contra, State]):
    """A method for one run. `solve` and `sweep` add batching, history and certificates.

    Write a frozen dataclass, register it with `jax.tree_util.register_dataclass`, and make `steps`
    a static field. Its numeric fields can be swept. It may also have:

    - `name`: its label in results and plots. The default is the class's name.
    - `tolerance`: for the status.
    - `window`, static: the range of ξ is kept over this many last steps.
    - `start_from(problem, cost, key, point)`: the first state for `solve(..., start=)`. By default
      the point's policy, ξ and λ replace those of `init`'s state.
    - `check_start(problem, parameters)`: raise ValueError if a start's parameters do not suit.
    - `act(parameters, key, observation, step)`: an action, which lets it run on an environment.
      Its state then has `parameters`, a pytree of floats, and needs no `policy`. It may have
      `worst_totals`: the lowest total of each of `step`'s signals in any training episode.
    - `mode(parameters, observation, step)`: the action of `rc.actor(..., deterministic=True)`.
    - `hooks`: an `rc.Hooks`, for all else that the loop can do for it.

    The state is any pytree of arrays with the attributes `policy` (state, action), `relaxation`
    and `multiplier` (constraint,). `cost` is an `rc.ScaledCost`: its `value(ξ)`,
    `gradient(ξ)`, `project(ξ)` and `prox(point, step_size)` know the constraints' scales, and
    hold the hard ones at 0. With a finite horizon, `problem` has a state for each (step, state).
    """

    if TYPE_CHECKING:  # or else a dataclass that inherits this would take it for a default

        @property
        def steps(self) -> int:
            """How many times `step` is applied."""

    def init(self, problem: Problem_contra, cost: "ScaledCost", key: Array | None) -> State:
        """The first state. On a tabular problem, `key` is None unless the run has a seed."""

    def step(self, problem: Problem_contra, cost: "ScaledCost", state: State) -> State:
        """The next state."""


def _played(state: PyTree) -> PyTree:
    played = getattr(state, "played", None)
    return played if hasattr(played, "policy") else state


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """What an algorithm may tell the loop, as its class attribute `hooks`. All are optional.

    The table in docs/algorithms.md says what each takes and means.
    """

    # Before a run
    check: Callable[[Any], Any] = lambda algorithm: algorithm
    direct: bool = False  # `init` finds the answer
    uses_key: bool = True
    tolerances: tuple[float, float] = (1e-4, 1e-6)  # in float32 and in float64
    # Of a state
    averaged: Callable[[Any], Any] = _played
    values_guess: Callable[[Any], Array | None] = lambda state: None
    work: Callable[[Any], Array] | None = None
    # Counts of numbers, for the memory limit
    workspace: Callable[[Any, int], int] = lambda algorithm, constraints: 0
    tables: Callable[[Any, Any], int] = lambda algorithm, problem: 0
    # For a sweep's warnings
    needs: tuple[tuple[str, str], ...] = ()
    # What it solves, and whether it can without compiling
    host: Callable[[Any, Any, int | None], Any] = lambda algorithm, problem, runs: None
    criteria: tuple[str, ...] = ("discounted", "horizon")
    # What it gives back, from a state
    metrics: Mapping[str, Callable[[Any], Any]] = dataclasses.field(
        default_factory=dict, hash=False
    )
    parameters: Callable[[Any], PyTree] | None = None
    records_last_step: bool = False  # even if `record_every` does not divide the steps
    # With the answer's episodes, on an environment. It may give a traced flag.
    reconciles_multiplier: Callable[[Any], bool | Array] | None = None
    # What a step is like
    neural: bool = False
    differentiable: Callable[[Any], bool] = lambda algorithm: True


def name_of(algorithm: object) -> str:
    return str(getattr(algorithm, "name", type(algorithm).__name__))
