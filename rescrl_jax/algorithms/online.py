"""Any tabular algorithm, run on the empirical model estimated from its own rollouts."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from rescrl_jax.algorithms.settings import fitted, with_checked_numbers
from rescrl_jax.algorithms.wrapper import State, Wrapper, checked, key_for_rollouts
from rescrl_jax.aliases import Scalar
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.core.methods import method_of
from rescrl_jax.core.protocol import STATIC, Hooks, name_of
from rescrl_jax.core.solution import Start
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.counts import Counts, table_size
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost


@pytree
@dataclass(frozen=True)
class Online(Wrapper):
    """Model-based online learning, using only rollouts from the initial distribution.

    Each step rolls out the current policy, updates the transition counts n, and takes one step of
    `algorithm` on the optimistic empirical model. For the reward and each utility x, that model has

        P(s'|s, a) = n(s, a, s') / n(s, a)
        x(s, a)    = the observed mean + bonus·max|x| / √(1 + n(s, a))

    An unvisited pair has uniform transitions, and max x in place of the mean. Besides the discount
    and the thresholds, the learner knows only the numbers of states and actions, the available
    actions and those maxima. It needs no resets to chosen states. The certificate still uses the
    true model.

    Args:
        algorithm: any iterative algorithm, including your own. Its settings can be swept too.
        trajectories: the number of rollouts per step. A run with no seed samples with seed 0.
        horizon: the rollout length. A finite-horizon problem is rolled out to its end instead.
        bonus: the scale of the exploration bonus.
    """

    trajectories: int = field(default=1, metadata=STATIC)
    horizon: int = field(default=20, metadata=STATIC)
    bonus: Scalar = 0.1

    @property
    def name(self) -> str:
        return f"Online {name_of(self.algorithm)}"

    @property
    def hooks(self) -> Hooks:
        return self._hooks(
            environment_steps=lambda state: jnp.sum(state.samples.visits.astype(float)),
            check=lambda online: with_checked_numbers(checked(online), "bonus"),
            tables=lambda online, problem: 6 * table_size(problem),
        )

    def start_from(
        self, problem: Problem, cost: Cost | ScaledCost, key: Array | None, point: Start | None
    ) -> State:
        problem, cost = fitted(problem, cost)
        counts = Counts.empty(problem)
        empirical = counts.model_of(problem, self.bonus)
        inner = method_of(self.algorithm).first_state(empirical, cost, key, point)
        return State(inner, key_for_rollouts(key), jnp.int32(0), counts)

    def step(self, problem: Problem, cost: Cost | ScaledCost, state: State) -> State:
        problem, cost = fitted(problem, cost)
        key = jax.random.fold_in(state.key, state.steps)
        counts = state.samples.after(problem, state.policy, key, self.trajectories, self.horizon)
        empirical = counts.model_of(problem, self.bonus)
        inner = self.algorithm.step(empirical, cost, state.inner)
        return State(inner, state.key, state.steps + 1, counts)
