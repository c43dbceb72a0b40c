"""What the loop, `solve` and the sweep ask of a method, which iterates or solves directly.

A direct solver subclasses `DirectSolver`. An `Algorithm` and its `Hooks` are translated here, by
`method_of`, and nowhere else.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from rescrl_jax.aliases import PyTree, Scalar
from rescrl_jax.core.protocol import DEFAULT_WINDOW, Algorithm, Hooks, name_of
from rescrl_jax.core.solution import Solution, Start
from rescrl_jax.model import checks
from rescrl_jax.model.constrained import Constrained
from rescrl_jax.model.criteria.choice import ASKED_BY

if TYPE_CHECKING:
    from rescrl_jax.model.scaled_cost import ScaledCost

# `solver(problem, cost, algorithm, dtype, watch)` gives one run's solution from NumPy's float64.
# It calls `watch(gap)` as it goes, which may raise an exception to stop it.
SolveOnHost = Callable[..., Solution]


class Method(abc.ABC):
    """`Hooks` says what those members mean that are not described here."""

    name: str
    steps: int  # that the loop takes
    window: int = DEFAULT_WINDOW
    iterates: bool  # or else a start, a history and `stop_early` mean nothing to it
    uses_key: bool
    criteria: tuple[str, ...]
    tolerances: tuple[float, float]
    is_neural: bool = False
    is_differentiable: bool = False  # through its steps
    may_learn: bool = False  # whether `parameters` may give any
    metrics: Mapping[str, Callable[[PyTree], Scalar]] = {}
    needs: tuple[tuple[str, str], ...] = ()
    records_last_step: bool = False
    reconciles_multiplier: Callable[[Any], bool | Array] | None = None  # of the algorithm
    # Whether a sweep's runs that differ only in the cost, thresholds or scales are one batch, in
    # which they exchange values (see `batching/sharing.py`).
    shares: bool = False
    # `(solution, (problem, cost), their tangents)` gives its tangent, with no derivative of steps.
    tangent_of: Callable[..., Solution] | None = None

    @property
    @abc.abstractmethod
    def algorithm(self) -> Any:
        """The user's object, whose fields are the settings."""

    @abc.abstractmethod
    def checked(self) -> Any:
        """The algorithm with its settings checked."""

    @abc.abstractmethod
    def host_solver(self, problem: Any, runs: int | None) -> SolveOnHost | None:
        """For so many runs, or None for traced input. If there is none, the run is compiled.

        Runs that follow one another may be given the same solver.
        """

    @abc.abstractmethod
    def first_state(
        self, problem: Any, cost: "ScaledCost", key: Array | None, point: Start | None
    ) -> PyTree:
        """In JAX, from `point` if there is one."""

    def require_cost(self, cost: object) -> None:  # noqa: B027
        """Refuse one that it cannot take, before any work."""

    def require_start(self, has_start: bool) -> None:
        if self.shares and not has_start and getattr(self.algorithm, "environment_steps", 1) == 0:
            raise ValueError("with a budget of 0, share_network needs a trained network as start=")

    def values_guess(self, state: PyTree) -> Array | None:
        return None

    def averaged(self, state: PyTree) -> PyTree:
        return state

    def work(self, state: PyTree) -> Array | None:
        return None

    def parameters(self, state: PyTree) -> PyTree:
        return None

    def numbers_held(self, problem: Constrained) -> int:
        return 0

    @property
    def status_tolerance(self) -> Scalar:
        given = getattr(self.algorithm, "tolerance", None)
        if given is not None:
            return given
        single, double = self.tolerances
        return double if jnp.result_type(float) == jnp.float64 else single


class DirectSolver(Method):
    """Finds its answer with no steps. A subclass is a frozen `@pytree` dataclass with a `name`.

    It gives a `host_solver`. If that may be None, it also gives its answer in JAX as `first_state`.
    """

    steps = 0
    iterates = False
    uses_key = False
    criteria = tuple(ASKED_BY)
    tolerances = 1e-4, 1e-9

    @property
    def algorithm(self) -> Any:
        return self

    def checked(self) -> Any:
        return self

    def first_state(
        self, problem: Any, cost: "ScaledCost", key: Array | None, point: Start | None
    ) -> PyTree:
        raise ValueError(
            f"{self.name} has no compiled form, so its host solver must take every run"
        )


class _Hooked(Method):
    """An `Algorithm`. With `Hooks(direct=True)` its `init` is a direct solver."""

    def __init__(self, algorithm: Any, hooks: Hooks) -> None:
        self._algorithm = algorithm
        self._hooks = hooks
        self.name = name_of(algorithm)
        self.iterates = not hooks.direct
        self.steps = int(algorithm.steps) if self.iterates else 0
        self.window = getattr(algorithm, "window", DEFAULT_WINDOW)
        self.uses_key = hooks.uses_key
        self.criteria = hooks.criteria
        self.tolerances = hooks.tolerances
        self.is_neural = hooks.neural
        self.is_differentiable = hooks.differentiable(algorithm)
        self.may_learn = hooks.parameters is not None or hasattr(algorithm, "act")
        self.metrics = hooks.metrics
        self.needs = hooks.needs
        self.records_last_step = hooks.records_last_step
        self.reconciles_multiplier = hooks.reconciles_multiplier
        self.shares = getattr(algorithm, "share_network", False) is True

    @property
    def algorithm(self) -> Any:
        return self._algorithm

    def checked(self) -> Any:
        for criterion in self.criteria:
            if criterion not in ASKED_BY:
                raise checks.unknown("criterion in Hooks:", criterion, ASKED_BY)
            if criterion not in Hooks.criteria and self._hooks.host is Hooks.host:
                raise ValueError(
                    f"{self.name} lists the criterion {criterion!r}, which compiled steps cannot "
                    "evaluate. Give its Hooks a `host` solver, or leave that criterion out."
                )
        return self._hooks.check(self.algorithm)

    def host_solver(self, problem: Constrained, runs: int | None) -> SolveOnHost | None:
        return self._hooks.host(self.algorithm, problem, runs)

    def first_state(
        self, problem: Constrained, cost: "ScaledCost", key: Array | None, point: Start | None
    ) -> PyTree:
        if point is not None and hasattr(self.algorithm, "start_from"):
            return self.algorithm.start_from(problem, cost, key, point)
        state = self.algorithm.init(problem, cost, key)
        if point is None or not self.iterates:
            return state
        parts = {name: part for name, part in point._asdict().items() if part is not None}
        replace = getattr(state, "_replace", None) or functools.partial(dataclasses.replace, state)
        try:
            return replace(**parts)
        except (TypeError, ValueError):
            raise ValueError(
                f"the state of {self.name} has no plain fields for a start to replace: give it a "
                "method start_from(problem, cost, key, point)"
            ) from None

    def values_guess(self, state: PyTree) -> Array | None:
        return self._hooks.values_guess(state)

    def averaged(self, state: PyTree) -> PyTree:
        return self._hooks.averaged(state)

    def work(self, state: PyTree) -> Array | None:
        return self._hooks.work(state) if self._hooks.work else None

    def parameters(self, state: PyTree) -> PyTree:
        if self._hooks.parameters:
            return self._hooks.parameters(state)
        return getattr(state, "parameters", None) if self.may_learn else None

    def numbers_held(self, problem: Constrained) -> int:
        workspace = self._hooks.workspace(self.algorithm, len(problem.constraints))
        return workspace + self._hooks.tables(self.algorithm, problem)


def method_of(algorithm: "Algorithm | DirectSolver") -> Method:
    if not isinstance(algorithm, DirectSolver):
        return _Hooked(algorithm, _hooks_of(algorithm))
    # A user's subclass of `Exact` is an algorithm, if it has steps or an `init` of its own.
    owners = (kind for kind in type(algorithm).__mro__ if {"init", "host_solver"} & {*vars(kind)})
    if algorithm.steps or "host_solver" not in vars(next(owners)):
        plain = Hooks(direct=not algorithm.steps, tolerances=algorithm.tolerances)
        return _Hooked(algorithm, getattr(algorithm, "hooks", plain))
    return algorithm


def _hooks_of(algorithm: object) -> Hooks:
    hooks = getattr(algorithm, "hooks", None)
    return hooks if isinstance(hooks, Hooks) else Hooks()


def checked_algorithm(algorithm: Any) -> Any:
    """The algorithm or direct solver, with its settings checked."""
    needed = ("init",) if _hooks_of(algorithm).direct else ("init", "step", "steps")
    is_complete = isinstance(algorithm, DirectSolver) or all(hasattr(algorithm, n) for n in needed)
    if isinstance(algorithm, type) or not is_complete:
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
    checks.whole(getattr(algorithm, "window", DEFAULT_WINDOW), "window", least=1)
    if getattr(algorithm, "tolerance", None) is not None:
        checks.single(checks.non_negative(algorithm.tolerance, "tolerance"), "tolerance")
    return method_of(algorithm).checked()


def require_array(method: Method, state: PyTree, name: str, shape: tuple[int, ...]) -> None:
    if getattr(getattr(state, name, None), "shape", None) != shape:
        raise ValueError(f"the state of {method.name} must have an array `{name}` of shape {shape}")


def unserved(name: str, problem: Constrained) -> ValueError:
    return ValueError(
        f"{name} cannot solve a problem with {ASKED_BY[problem.criterion]}. Use Exact(), which "
        "solves every criterion, or state the problem with another."
    )
