"""Any tabular algorithm, run on estimates from rollouts."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from rescrl_jax.algorithms.settings import fitted
from rescrl_jax.algorithms.wrapper import State, Wrapper, checked, key_for_rollouts
from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.core.methods import method_of
from rescrl_jax.core.protocol import STATIC, Hooks, name_of
from rescrl_jax.core.solution import Start
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.sampling import Counter, Sampler, moves_in
from rescrl_jax.model.scaled_cost import ScaledCost


def _environment_steps(state: State) -> Array:
    """`samples` holds the environment steps used at initialisation, and per iteration."""
    return state.samples[0] + state.steps.astype(float) * state.samples[1]


@pytree
@dataclass(frozen=True)
class Sampled(Wrapper):
    """Run an algorithm with each `evaluate_policy` and `occupancy_measure` estimated from rollouts.

    The algorithm's update equations are unchanged. Each evaluation samples `trajectories` rollouts
    from the initial distribution to estimate the returns. For the action values it samples as many
    again for each action, from states that it chooses, so it needs a generative model: a simulator
    that can be reset to any state. The certificate still uses the true model.

    Args:
        algorithm: any iterative algorithm, including your own. Its settings can be swept too.
        trajectories: the number of rollouts per estimate. A run with no seed samples with seed 0.
        horizon: the rollout length. Truncation biases each value by at most
            γ^horizon·max|signal|/(1−γ). A finite-horizon problem is sampled to its end instead.
    """

    trajectories: int = field(default=16, metadata=STATIC)
    horizon: int = field(default=100, metadata=STATIC)

    @property
    def name(self) -> str:
        return f"Sampled {name_of(self.algorithm)}"

    @property
    def hooks(self) -> Hooks:
        return self._hooks(_environment_steps, check=checked)

    def _on_samples(
        self, function: Callable[[Problem], PyTree], problem: Problem, key: Array
    ) -> tuple[PyTree, float]:
        """`function(problem)` with sampled evaluations, and the number of transitions sampled."""

        def run() -> PyTree:
            sampler = Sampler(key, self.trajectories, self.horizon, Counter())
            return function(problem.with_sampler(sampler))

        return run(), moves_in(jax.make_jaxpr(run)())

    def start_from(
        self, problem: Problem, cost: Cost | ScaledCost, key: Array | None, point: Start | None
    ) -> State:
        problem, cost = fitted(problem, cost)
        rollout_key = key_for_rollouts(key)
        inner, moves = self._on_samples(
            lambda problem: method_of(self.algorithm).first_state(problem, cost, key, point),
            problem,
            jax.random.fold_in(rollout_key, 0),
        )
        return State(inner, rollout_key, jnp.int32(0), jnp.array([moves, 0], float))

    def step(self, problem: Problem, cost: Cost | ScaledCost, state: State) -> State:
        problem, cost = fitted(problem, cost)
        steps = state.steps + 1
        inner, moves = self._on_samples(
            lambda problem: self.algorithm.step(problem, cost, state.inner),
            problem,
            jax.random.fold_in(state.key, steps),
        )
        if not moves:
            raise ValueError(
                f"the step of {name_of(self.algorithm)} calls neither evaluate_policy nor "
                "occupancy_measure on its problem, so Sampled has nothing to estimate"
            )
        return State(inner, state.key, steps, state.samples.at[1].set(moves))
