"""`Exact`, and the choice between its two engines."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.algorithms.exact.columns import generate_columns, mixed_policy
from rescrl_jax.algorithms.exact.derivatives import tangent_of
from rescrl_jax.algorithms.exact.on_host import HostSolver
from rescrl_jax.algorithms.settings import fitted, with_checked_numbers
from rescrl_jax.aliases import PyTree, Scalar
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.core.certificate import certify
from rescrl_jax.core.methods import DirectSolver, unserved
from rescrl_jax.core.protocol import STATIC, Algorithm
from rescrl_jax.core.solution import Start
from rescrl_jax.model import checks
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost

_ENGINES = ("auto", "host", "jax")


class _State(NamedTuple):
    policy: Array
    relaxation: Array
    multiplier: Array
    warm_start: Array  # the values of the last policy that was evaluated
    evaluations: Array


@jax.custom_jvp
def _optimum(problem: Problem, cost: ScaledCost, tolerance: Scalar) -> _State:
    search = generate_columns(problem, cost, tolerance)
    relaxation = search.master.relaxation
    if not cost.is_general:
        # Tightening gains nothing, though at α = 0 it also costs nothing.
        relaxation = jnp.minimum(relaxation, 0)
    return _State(
        policy=mixed_policy(problem, search),
        relaxation=cost.project(relaxation),
        multiplier=jnp.maximum(search.master.duals[1:], 0),
        warm_start=search.values,
        evaluations=search.rounds,
    )


@_optimum.defjvp
def _with_tangent(inputs: PyTree, changes: PyTree) -> tuple[_State, _State]:
    """For a differentiated method that starts from the optimum, as CRPO's λ does."""
    state = _optimum(*inputs)
    problem, cost, tolerance = inputs
    verdict = certify(*lax.stop_gradient((problem, cost, state[:3], tolerance)))
    solution = verdict.replace(
        policy=state.policy, relaxation=state.relaxation, multiplier=state.multiplier
    )
    moved = tangent_of(solution, (problem, cost.unscaled), (changes[0], changes[1].unscaled))
    still = jnp.zeros_like(state.warm_start)
    return state, _State(
        jnp.asarray(moved.policy), moved.relaxation, moved.multiplier, still, moved.steps_taken
    )


# From this many runs of a small problem, the batched engine repays its compilation time.
_MANY_RUNS = 2000
_MOST_BATCHED_LIMITS = 8


@pytree
@dataclass(frozen=True)
class Exact(DirectSolver, Algorithm):
    """Solve a tabular problem to optimality, with no hyperparameters to tune.

        maximise  Vr(π) − h(ξ)   subject to   Vg(π) ≥ ξ,   with ξ = 0 for hard constraints

    Vr is the reward value, Vg the constraint slack, ξ the relaxation and h its cost. This is a
    convex program in the occupancy measure. Both engines solve it by column generation, and the
    host engine also uses simplex and interior-point steps. The solution is differentiable, in
    forward and reverse mode, with respect to the cost and the problem.

    If the hard constraints cannot be met, the status is INFEASIBLE, the policy minimises the sum of
    their violations (each relative to its threshold), and the Lagrange multipliers are a
    certificate of infeasibility.

    Args:
        tolerance: of the certificate. The default is 1e-9, or 1e-4 if JAX computes in float32.
        engine: "host" uses NumPy in float64, and compiles only the passes over a long horizon.
            "jax" is compiled, and solves a batch of runs at once. "auto" picks "host", except for
            traced input and for 2,000 or more runs of a small problem. Undiscounted episodic and
            average-reward problems are always solved on the host.
    """

    tolerance: Scalar | None = None
    engine: Literal["auto", "host", "jax"] = field(default="auto", metadata=STATIC)

    name = "Exact"

    def checked(self) -> Self:
        if self.engine not in _ENGINES:
            raise checks.unknown("engine", self.engine, _ENGINES)
        return self if self.tolerance is None else with_checked_numbers(self, "tolerance")

    def host_solver(self, problem: Problem, runs: int | None) -> HostSolver | None:
        if not problem.is_compiled:
            if self.engine == "jax":
                raise unserved('Exact(engine="jax")', problem)
            return HostSolver()
        footprint = problem.footprint
        batches_well = footprint.is_small and not footprint.iterates
        batches_well &= len(problem.constraints) <= _MOST_BATCHED_LIMITS
        host_is_faster = runs is not None and (runs < _MANY_RUNS or not batches_well)
        if self.engine == "host" or (self.engine == "auto" and host_is_faster):
            return HostSolver()
        return None

    def first_state(
        self, problem: Problem, cost: ScaledCost, key: Array | None, point: Start | None
    ) -> _State:
        return self.init(problem, cost, key)

    def values_guess(self, state: _State) -> Array:
        return state.warm_start

    def work(self, state: _State) -> Array:
        return state.evaluations

    tangent_of = staticmethod(tangent_of)

    # These two let a loop that is written by hand treat it as any other algorithm.
    def init(self, problem: Problem, cost: Cost | ScaledCost, key: Array | None) -> _State:
        return _optimum(*fitted(problem, cost), self.status_tolerance)

    def step(self, problem: Problem, cost: Cost | ScaledCost, state: _State) -> _State:
        return state
