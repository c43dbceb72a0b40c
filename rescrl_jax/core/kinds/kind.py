"""The interface that the loop, `solve` and sweeps require of a kind of problem.

The defaults suit a problem whose policy is a function, `algorithm.act`, of learnt parameters.
"""

import abc
import json
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple

import jax
from jax import Array

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.widths import Footprint
from rescrl_jax.core.estimate import uncertified
from rescrl_jax.core.methods import Method, SolveOnHost
from rescrl_jax.core.parameters import flattened
from rescrl_jax.core.solution import Solution
from rescrl_jax.model.constrained import C, Constrained
from rescrl_jax.model.scaled_cost import ScaledCost

_JUDGING_STREAM = 0x5EED_5EED  # far from any number that an algorithm would fold into its key


class Training(NamedTuple):
    """What a run's parameters were trained on. They are indexed by position, so order matters."""

    constraints: list[str]
    numbering: str | None = None  # a digest of a tabular problem's states and actions, in order
    simulator: str | None = None  # a digest of an environment, unless its code cannot be known

    @property
    def text(self) -> str:
        return json.dumps(self._asdict(), separators=(",", ":"))


class Subject(NamedTuple):
    """The part of an algorithm's state that is evaluated. It holds no user-defined class."""

    relaxation: Array
    multiplier: Array
    steps: Array
    # For a certificate:
    policy: Array | None = None  # in the user's shape
    tolerance: Array | None = None
    guess: Array | None = None  # at the state values, if the linear solver iterates
    # With none:
    parameters: PyTree = None  # one vector between programs, and their own pytree for `judge`
    worst_totals: Array | None = None


class Judging(NamedTuple):
    """The inputs that a `Subject` is evaluated with."""

    cost: ScaledCost
    algorithm: Any  # which a certificate must not read, as one program serves every method
    key: Array | None  # from `Kind.judging_key`, and new for each record
    is_answer: bool  # or else it is for a record of the history
    differentiable: bool


class Kind(abc.ABC, Generic[C]):
    """A view of one problem. `registry.py` lists the subclasses."""

    serves: ClassVar[type[Constrained]]
    # Whether `judge` certifies a policy's probabilities. `average`, `stop_early`, `record_loss`
    # and derivatives need that.
    has_certificate: ClassVar[bool] = False

    def __init__(self, problem: C) -> None:
        self.problem = problem

    @abc.abstractmethod
    def judge(self, subject: Subject, judging: Judging) -> Solution:
        """Its values and status, in JAX. The problem is then `by_rows`."""

    def subject(self, method: Method, state: PyTree, steps: Array) -> Subject:
        return Subject(
            state.relaxation,
            state.multiplier,
            steps,
            parameters=flattened(method.parameters(state)),
            worst_totals=getattr(state, "worst_totals", None),
        )

    def solution(
        self, cost: ScaledCost, reward: Array, totals: Array, multiplier: Array
    ) -> Solution:
        """For `judge`, from a policy's exact totals in the user's signs. It has no certificate."""
        return uncertified(self.problem, cost, reward, totals).replace(multiplier=multiplier)

    @abc.abstractmethod
    def identity(self) -> Iterable[object]:
        """Strings, arrays and `Trace`s that identify the problem uniquely, for a checkpoint."""

    def later_identity(self) -> list[object]:
        """More such arrays, which the oldest checkpoints do not cover."""
        return []

    def training(self) -> Training:
        return Training(list(self.problem.constraint_names), self.numbering())

    def numbering(self) -> str | None:
        """A digest of the order of its states and actions, if parameters can depend on that."""
        return None

    @property
    def variables(self) -> tuple[str, ...]:
        """The optional fields of `Solution` that `judge` fills in."""
        return ()

    def __str__(self) -> str:
        return f"a {type(self.problem).__name__}"

    def require_served(self, method: Method) -> None:
        if not hasattr(method.algorithm, "act"):
            raise ValueError(
                f"{method.name} needs a tabular MDP, and {self} is not one. Use an algorithm that "
                "has `act`, such as rc.ResPPO() for an Environment."
            )

    def require_solvable(self) -> None:  # noqa: B027
        """Raise now if the problem is unsolvable for every cost and threshold."""

    def host_solver(self, method: Method, runs: int | None) -> SolveOnHost | None:
        """The host solver that replaces the compiled loop, if there is one."""
        return method.host_solver(self.problem, runs)

    def first_key(self, key: Array | None) -> Array | None:
        """The PRNG key for an algorithm's `init`."""
        return jax.random.PRNGKey(0) if key is None else key

    def judging_key(self, key: Array | None) -> Array | None:
        first = self.first_key(key)
        return None if first is None else jax.random.fold_in(first, _JUDGING_STREAM)

    def check_state(self, method: Method, state: PyTree) -> None:
        """Beside ξ and λ, it must hold what `judge` reads."""
        if not jax.tree.leaves(method.parameters(state)):
            raise ValueError(f"the state of {method.name} must have `parameters`")

    def probe(self, method: Method, state: PyTree) -> PyTree:
        """Run any of the algorithm's own code that `judge` does, so that a trace covers it."""
        return None

    def is_neural(self, method: Method) -> bool:
        """Whether a step is so large that a CPU takes one run on each core, in JAX's precision."""
        return True

    def footprint(self, method: Method) -> Footprint:
        """The kind of kernel, the tile size and the workspace that a step needs."""
        return Footprint("neural", tile=1, workspace=0, iterates=False)

    def numbers_held(self, method: Method) -> int:
        """The count of numbers that one run stores, besides its footprint and its history."""
        return method.numbers_held(self.problem)

    @classmethod
    def unified(cls, problems: Sequence[C], samples: bool) -> list[C]:
        """Problems of one `structure`, unlabelled, with one pytree structure and equal shapes."""
        return [problem.unlabelled(samples) for problem in problems]
