"""Any tabular algorithm, run on estimates from rollouts."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rescrl_jax.algorithms.settings import fitted
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.core import protocol
from rescrl_jax.core.protocol import STATIC, Hooks, hooks_of
from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.interface import with_sampler
from rescrl_jax.model.sampling import Sampler, Tally, moves_in


class _State(NamedTuple):
    inner: Any
    key: Array
    steps: Array
    samples: Array  # (2,) the environment's steps at the start, and in each step

    @property
    def policy(self) -> Array:
        return self.inner.policy

    @property
    def relaxation(self) -> Array:
        return self.inner.relaxation

    @property
    def multiplier(self) -> Array:
        return self.inner.multiplier


def _checked(sampled: "Sampled") -> "Sampled":
    inner = protocol.checked_algorithm(sampled.algorithm)
    if hooks_of(inner).direct or isinstance(inner, Sampled):
        raise ValueError(
            f"{protocol.name_of(inner)} cannot be run on samples: give an iterative method"
        )
    counts = {n: checks.whole(getattr(sampled, n), n, least=1) for n in ("trajectories", "horizon")}
    return dataclasses.replace(sampled, algorithm=inner, **counts)


def _environment_steps(state: _State) -> Array:
    return state.samples[0] + state.steps.astype(float) * state.samples[1]


@pytree
@dataclass(frozen=True)
class Sampled:
    """Run an algorithm with each `evaluate_policy` and `occupancy_measure` estimated from rollouts.

    An evaluation plays `trajectories` rollouts from the start, for the totals. For the action
    values it plays as many again for each action, from states that it chooses, so it needs a
    simulator that can be reset to any state. The certificate still uses the model.

    Args:
        algorithm: any iterative one, your own included. Its settings can be swept too.
        trajectories: see above. A run with no seed samples as seed 0 does.
        horizon: of a rollout. It cuts up to γ^horizon·max|signal|/(1−γ) from each value. A
            problem with a finite horizon is sampled to its end instead.
    """

    algorithm: Any = field(metadata={"wraps": True})
    trajectories: int = field(default=16, metadata=STATIC)
    horizon: int = field(default=100, metadata=STATIC)

    @property
    def name(self) -> str:
        return f"Sampled {protocol.name_of(self.algorithm)}"

    @property
    def steps(self) -> int:
        return self.algorithm.steps

    @property
    def window(self) -> int:
        return protocol.window_of(self.algorithm)

    @property
    def tolerance(self) -> Any:
        return getattr(self.algorithm, "tolerance", None)

    @property
    def hooks(self) -> Hooks:
        inner = hooks_of(self.algorithm)
        metrics = {n: lambda state, of=of: of(state.inner) for n, of in inner.metrics.items()}
        return Hooks(
            check=_checked,
            tolerances=inner.tolerances,
            averaged=lambda state: inner.averaged(state.inner),
            workspace=lambda own, m: own.trajectories * own.horizon * 8 * (10 + 2 * m),
            needs=inner.needs,
            metrics=metrics | {"environment_steps": _environment_steps},
        )

    def _on_samples(self, function: Any, problem: CMDP, key: Array) -> tuple[Any, float]:
        """`function(problem)` on a problem that gives estimates, and the moves that it samples."""

        def run() -> Any:
            sampler = Sampler(key, self.trajectories, self.horizon, Tally())
            return function(with_sampler(problem, sampler))

        return run(), moves_in(jax.make_jaxpr(run)())

    def init(self, problem: CMDP, cost: Any, key: Array | None) -> _State:
        return self.start_from(problem, cost, key, None)

    def start_from(self, problem: CMDP, cost: Any, key: Array | None, point: Any) -> _State:
        problem, cost = fitted(problem, cost)
        own = jax.random.fold_in(jax.random.PRNGKey(0) if key is None else key, 1)
        inner, moves = self._on_samples(
            lambda problem: protocol.first_state(self.algorithm, problem, cost, key, point),
            problem,
            jax.random.fold_in(own, 0),
        )
        return _State(inner, own, jnp.int32(0), jnp.array([moves, 0], float))

    def step(self, problem: CMDP, cost: Any, state: _State) -> _State:
        (problem, cost), steps = fitted(problem, cost), state.steps + 1
        inner, moves = self._on_samples(
            lambda problem: self.algorithm.step(problem, cost, state.inner),
            problem,
            jax.random.fold_in(state.key, steps),
        )
        if not moves:
            raise ValueError(
                f"the step of {protocol.name_of(self.algorithm)} calls neither evaluate_policy nor "
                "occupancy_measure on its problem, so Sampled has nothing to estimate"
            )
        return _State(inner, state.key, steps, state.samples.at[1].set(moves))
