"""A primal-dual method for differentiable policies, trained with optax."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rescrl_jax.algorithms.learned.duals import DualState, ResilientDuals, first_optimizer_state
from rescrl_jax.algorithms.learned.gradients import exact_gradient, sampled_gradient
from rescrl_jax.algorithms.settings import (
    first_policy,
    fitted,
    learnt_at,
    optax_promotion,
    with_checked_numbers,
)
from rescrl_jax.aliases import PyTree, Scalar
from rescrl_jax.batching.derivatives import with_derivatives_of
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.core.protocol import DEFAULT_WINDOW, STATIC, Algorithm, Hooks
from rescrl_jax.core.solution import Start
from rescrl_jax.model import checks
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost

_REVIVED = 1e-6  # replaces a probability of 0 in a warm start, as a softmax cannot leave 0


@pytree
@dataclass(frozen=True)
class FeaturePolicy:
    """A custom parametrised policy for `ParametricPD`, in the style of a Flax module.

    Args:
        init: `(key, features) -> parameters`.
        apply: `(parameters, features) -> logits`, of shape (state, action). With a finite horizon
            they may be (step, state, action).
        features: an array with a row for each state.
    """

    init: Callable[[Array, Array], Any] = field(metadata=STATIC)
    apply: Callable[[Any, Array], Array] = field(metadata=STATIC)
    features: PyTree


class _State(NamedTuple):
    policy: Array
    parameters: PyTree
    optimizer_state: PyTree
    duals: DualState
    key: Array

    @property
    def relaxation(self) -> Array:
        return self.duals.relaxation

    @property
    def multiplier(self) -> Array:
        return self.duals.multiplier


@pytree
@dataclass(frozen=True)
class ParametricPD(Algorithm):
    """Policy gradient on the Lagrangian, with `ResilientDuals` for λ and the relaxation ξ.

        θ ← θ + the optimiser's ascent step for ∇θ (Vr + λ·Vg)
        λ ← (λ + the multiplier optimiser's descent step for Vg − ξ)₊
        ξ ← prox_ηh(ξ − η·λ)

    θ are the policy's parameters, Vr and Vg its reward value and constraint slack before the step,
    and h is the relaxation cost. The last iterate tends to oscillate around the optimum, so pass
    `average=True`. The certificate is computed from the model, even with sampled gradients.

    Args:
        learning_rate: of the policy's optimiser.
        steps: the number of updates.
        optimizer: maps a learning rate to an optax optimiser that needs only gradients.
        policy: a `FeaturePolicy`. The default is a tabular softmax policy.
        trajectories: the number sampled per step for REINFORCE, or None for exact gradients. A run
            with no seed samples with seed 0.
        horizon: the trajectory length. Truncation biases each value by at most
            γ^horizon·max|signal|/(1−γ). A finite-horizon problem is sampled to its end instead.
        multiplier_learning_rate: of λ's optimiser.
        multiplier_optimizer: maps that learning rate to an optimiser, like `optimizer`.
        relaxation_step: η, the step size for ξ.
        tolerance: of the convergence test. The default is 1e-6 in float64 and 1e-4 in float32.
        window: the minimum and maximum of ξ are recorded over this many final steps.
    """

    learning_rate: Scalar
    steps: int = field(metadata=STATIC)
    _: KW_ONLY
    optimizer: Callable[[Any], Any] = field(default=optax.adam, metadata=STATIC)
    policy: FeaturePolicy | None = None
    trajectories: int | None = field(default=None, metadata=STATIC)
    horizon: int = field(default=100, metadata=STATIC)
    multiplier_learning_rate: Scalar = 0.1
    multiplier_optimizer: Callable[[Any], Any] = field(default=optax.sgd, metadata=STATIC)
    relaxation_step: Scalar = 10.0
    tolerance: Scalar | None = None
    window: int = field(default=DEFAULT_WINDOW, metadata=STATIC)

    name = "ParametricPD"
    hooks = Hooks(
        check=lambda method: method._checked(),
        workspace=lambda method, m: (method.trajectories or 0) * method.horizon * (10 + 2 * m),
        needs=(("horizon", "trajectories"),),
        parameters=lambda state: state.parameters,
        differentiable=lambda method: method.trajectories is None,
    )

    def _checked(self) -> Self:
        checks.whole(self.horizon, "horizon", least=1)
        checks.positive(self.relaxation_step, "relaxation_step")
        if self.trajectories is not None:
            checks.whole(self.trajectories, "trajectories", least=1)
        if not (callable(self.optimizer) and callable(self.multiplier_optimizer)):
            raise ValueError(
                "an optimizer must be a factory that takes a learning rate: pass optax.adam, "
                "not optax.adam(0.1)"
            )
        if not isinstance(self.policy, FeaturePolicy | None):
            raise ValueError("policy must be an rc.FeaturePolicy(init, apply, features)")
        rates = ("learning_rate", "multiplier_learning_rate", "relaxation_step")
        return with_checked_numbers(self, *rates, "tolerance")

    def init(self, problem: Problem, cost: Cost | ScaledCost, key: Array | None) -> _State:
        problem, cost = fitted(problem, cost)
        init_key, rollout_key = jax.random.split(jax.random.PRNGKey(0) if key is None else key)
        if self.policy is None:
            table = first_policy(problem, key)
            parameters = jnp.log(jnp.where(table > 0, table, 1))
        else:
            parameters = self.policy.init(init_key, self.policy.features)
        return _State(
            jax.nn.softmax(self._logits(problem, parameters)),
            parameters,
            first_optimizer_state(self.optimizer(self.learning_rate), parameters),
            self._duals(cost).init(len(problem.constraints)),
            rollout_key,
        )

    def start_from(
        self, problem: Problem, cost: Cost | ScaledCost, key: Array | None, point: Start
    ) -> _State:
        state = self.init(problem, cost, key)
        duals = state.duals._replace(relaxation=point.relaxation, multiplier=point.multiplier)
        if self.policy is None:
            parameters = jnp.log(
                jnp.where(point.policy > 0, jnp.maximum(point.policy, 1e-12), _REVIVED)
            )
        else:
            parameters = learnt_at(point, "a FeaturePolicy")
        return state._replace(policy=point.policy, parameters=parameters, duals=duals)

    def step(self, problem: Problem, cost: Cost | ScaledCost, state: _State) -> _State:
        problem, cost = fitted(problem, cost)
        key = state.key
        if self.trajectories is None:
            weights, slack = exact_gradient(problem, state.policy, state.multiplier)
        else:
            key, step_key = jax.random.split(key)
            weights, slack = sampled_gradient(
                problem,
                state.policy,
                state.multiplier,
                step_key,
                trajectories=int(self.trajectories),
                horizon=int(self.horizon),
            )
        # The gradient of Σ W·log π in the logits, negated because optax descends.
        logit_gradient = state.policy * jnp.sum(weights, axis=1, keepdims=True) - weights
        _, pull_back = jax.vjp(
            lambda parameters: self._logits(problem, parameters), state.parameters
        )
        (gradient,) = pull_back(logit_gradient)
        gradient = _clear_of_zero(gradient)
        with optax_promotion():
            updates, optimizer_state = self.optimizer(self.learning_rate).update(
                gradient, state.optimizer_state, state.parameters
            )
        parameters = optax.apply_updates(state.parameters, updates)
        policy = jax.nn.softmax(self._logits(problem, parameters))
        duals = self._duals(cost).step(state.duals, slack)
        return _State(policy, parameters, optimizer_state, duals, key)

    def _duals(self, cost: ScaledCost) -> ResilientDuals:
        optimizer = self.multiplier_optimizer(self.multiplier_learning_rate)
        return ResilientDuals(cost, optimizer, self.relaxation_step)

    def _logits(self, problem: Problem, parameters: PyTree) -> Array:
        if self.policy is None:
            logits = parameters
        else:
            logits = self.policy.apply(parameters, self.policy.features).astype(float)
        steps = problem.horizon or 1
        shape = problem.reward.shape
        each_step = (steps, shape[0] // steps, shape[1])
        if problem.horizon and logits.shape in (each_step, each_step[1:]):
            logits = jnp.broadcast_to(logits, each_step).reshape(shape)
        if logits.shape != shape:
            raise ValueError(
                f"the policy's `apply` gives shape {logits.shape}, but must give logits of shape "
                f"{each_step if problem.horizon else shape}"
            )
        mask = problem.action_mask
        return logits if mask is None else jnp.where(mask, logits, -jnp.inf)


def _nudged(gradient: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.where(abs(leaf) < 1e-15, 1e-15, leaf), gradient)


@with_derivatives_of(_nudged)
def _clear_of_zero(gradient: PyTree) -> PyTree:
    """The identity, except under differentiation, where Adam's square root of 0 would give NaN."""
    return gradient
