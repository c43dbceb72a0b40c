"""One PPO update of the actor and the critic, for given Lagrange multipliers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from rescrl_jax.algorithms.learned import networks
from rescrl_jax.algorithms.learned.policy import TRAINED, ActorCritic, Features, Parameters
from rescrl_jax.algorithms.learned.rollouts import Episodes, Rollout, World
from rescrl_jax.algorithms.learned.statistics import or_one, running_mean
from rescrl_jax.algorithms.settings import optax_promotion
from rescrl_jax.aliases import PyTree, Scalar

_OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam())
_VALUE_UNIT = 2  # mean absolute returns, in which a head of the critic is measured
_LEAST_VALUE_UNIT = 0.02  # of the signal's size, for a signal that has hardly been seen
_NOISE_DECAY = 4  # by the end of training, the Gaussian's log standard deviation may fall so far
_OVERSHOOT_WEIGHT = 0.05


class Settings(NamedTuple):
    """As `ResPPO` describes them."""

    epochs: int
    minibatches: int
    learning_rate: Scalar
    target_kl: Scalar
    clip: Scalar
    gae_lambda: Scalar
    gae_discount: Scalar
    entropy: Scalar


class Optimisation(NamedTuple):
    """What one update passes to the next, besides the parameters."""

    adam: optax.OptState
    throttle: Array  # the factor on the actor's learning rate that holds the KL to its target
    advantage_variance: Array  # (run,) a running mean, for each run that shares the network
    spreads: Array  # (signal,) the running standard deviation of each signal's advantages
    entropy: Array  # of the policy, in the last epoch
    kl: Array  # from the policy that played the rollout, in the last epoch

    @classmethod
    def first(cls, parameters: Parameters, runs: int) -> "Optimisation":
        adam = _OPTIMIZER.init({name: parameters[name] for name in TRAINED})
        spreads = jnp.zeros_like(parameters["sizes"])
        return cls(
            adam, jnp.ones(()), jnp.zeros(runs), spreads, entropy=jnp.zeros(()), kl=jnp.zeros(())
        )


class Weighting(NamedTuple):
    """Each episode maximises the sum of its signals, each times its weight over its size."""

    weights: Callable[[Array], Array]  # (signal,) from an episode's number
    sizes: Array  # (signal,)


class _Samples(NamedTuple):
    features: Features
    value_scales: Array  # the factor on the critic's outputs
    draws: Array
    log_probabilities: Array  # before the update
    advantages: Array
    targets: Array  # of the critic's heads, in their units


@dataclass(frozen=True)
class Update:
    settings: Settings
    model: ActorCritic
    world: World
    progress: Array  # the fraction of the budget that has been used
    is_warm: Array
    updates: Array  # taken so far
    timed_out: Array  # the mean length of an episode, as a fraction of the horizon

    def apply(
        self,
        parameters: Parameters,
        optimisation: Optimisation,
        rollout: Rollout,
        after: Episodes,
        objective: Weighting,
    ) -> tuple[Parameters, Optimisation]:
        observations = rollout.observations.reshape(rollout.steps.size, -1)
        parameters = parameters | {
            "inputs": networks.updated_inputs(parameters["inputs"], observations)
        }
        samples, parameters["sizes"], spreads = self._samples(parameters, rollout, after, objective)
        runs = rollout.numbers % len(optimisation.advantage_variance)
        advantages, variance = self._standardised(
            samples.advantages, runs, optimisation.advantage_variance
        )
        optimisation = optimisation._replace(
            advantage_variance=variance,
            spreads=running_mean(optimisation.spreads, spreads, self.updates),
        )
        return self._train(parameters, optimisation, samples._replace(advantages=advantages))

    def _value_scales(self, steps: Array) -> Array:
        """The discounted time left, so that the critic need only learn a rate as time runs out.

        It is phased out where episodes end early, as the time left then says little.
        """
        if not (horizon := self.world.horizon):
            return jnp.ones(steps.shape)
        decay = jnp.maximum(-jnp.log(self.settings.gae_discount), 1e-3 / horizon)
        left = (horizon - steps).astype(float)
        scale = jnp.expm1(-decay * left) / jnp.expm1(-decay * horizon)
        return 1 - self.timed_out**4 * (1 - scale)

    def _samples(
        self, parameters: Parameters, rollout: Rollout, after: Episodes, objective: Weighting
    ) -> tuple[_Samples, Array, Array]:
        """By (step, episode), with the critic's new units and each signal's advantage spread."""
        observations = jnp.concatenate([rollout.observations, after.vectors(self.world)[None]])
        steps = jnp.concatenate([rollout.steps, after.steps[None]])
        numbers = jnp.concatenate([rollout.numbers, after.numbers[None]])
        weights = jax.vmap(jax.vmap(objective.weights))(numbers)
        features = _each(self.model.features, parameters, observations, steps, weights)
        scales = self._value_scales(steps)[..., None]
        values = scales * _each(self.model.values, parameters, features)
        values *= parameters["sizes"][None, None]
        by_signal = self._advantages(rollout, values)

        returns = by_signal + values[:-1]
        size = _VALUE_UNIT * abs(returns).mean(axis=(0, 1)) / scales.mean()
        sizes = running_mean(parameters["sizes"], size, self.updates)
        sizes = jnp.maximum(sizes, _LEAST_VALUE_UNIT * objective.sizes)
        features = jax.tree.map(lambda leaf: leaf[:-1], features)
        outputs = _each(self.model.outputs, parameters, features)
        samples = _Samples(
            features,
            scales[:-1],
            rollout.draws,
            _each(networks.log_probability, parameters["head"], outputs, rollout.draws),
            advantages=jnp.sum(weights[:-1] * by_signal / objective.sizes[None, None], axis=-1),
            targets=returns / sizes[None, None],
        )
        return samples, sizes, sizes * (by_signal / sizes[None, None]).std(axis=(0, 1))

    def _advantages(self, rollout: Rollout, values: Array) -> Array:
        """Generalised advantage estimation (GAE), for each signal."""
        discounts = jnp.where(rollout.ends, 0, self.settings.gae_discount)[..., None]
        errors = rollout.signals + discounts * values[1:] - values[:-1]

        def accumulate(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            error, discount = now
            advantage = error + discount * self.settings.gae_lambda * later
            return advantage, advantage

        return lax.scan(accumulate, 0 * errors[0], (errors, discounts), reverse=True)[1]

    def _standardised(self, advantages: Array, runs: Array, variance: Array) -> tuple[Array, Array]:
        """For each run, by their recent spread. One rollout's would magnify a rare cost's noise."""

        def total(values: Array) -> Array:
            if len(variance) == 1:
                return values.sum()[None]
            return jax.ops.segment_sum(values.ravel(), runs.ravel(), len(variance))

        centred = advantages - advantages.mean()
        counts = total(jnp.ones_like(advantages))
        newest = total(centred**2) / or_one(counts)
        smoothed = jnp.where(variance > 0, running_mean(variance, newest, self.updates), newest)
        variance = jnp.where(counts > 0, smoothed, variance)
        return centred / or_one(jnp.sqrt(variance))[runs], variance

    def _train(
        self, parameters: Parameters, optimisation: Optimisation, samples: _Samples
    ) -> tuple[Parameters, Optimisation]:
        settings = self.settings
        # The environments are independent already, so nothing is shuffled.
        blocks = jax.tree.map(
            lambda leaf: leaf.swapaxes(0, 1).reshape(settings.minibatches, -1, *leaf.shape[2:]),
            samples,
        )
        rate = settings.learning_rate * (1 - self.progress)
        rates = {"actor": rate * optimisation.throttle, "head": rate, "critic": rate}

        def mean_loss(trained: Parameters, block: _Samples) -> PyTree:
            losses = jax.vmap(self._loss, (None, 0))(parameters | trained, block)
            return jax.tree.map(jnp.mean, losses)

        def descend(carry: tuple[Parameters, optax.OptState], number: Array) -> PyTree:
            trained, adam = carry
            block = jax.tree.map(lambda leaf: leaf[number], blocks)
            gradient, diagnostics = jax.grad(mean_loss, has_aux=True)(trained, block)
            with optax_promotion():
                direction, adam = _OPTIMIZER.update(gradient, adam)
                change = {
                    name: jax.tree.map(functools.partial(jnp.multiply, -rate), direction[name])
                    for name, rate in rates.items()
                }
            trained = optax.apply_updates(trained, change)
            return (trained | {"head": self._exploring(trained["head"])}, adam), diagnostics

        first = {name: parameters[name] for name in TRAINED}, optimisation.adam
        order = jnp.tile(jnp.arange(settings.minibatches), settings.epochs)
        (trained, adam), diagnostics = lax.scan(descend, first, order)
        entropy, kl = (values[-settings.minibatches :].mean() for values in diagnostics)
        target = settings.target_kl * (1 - self.progress)
        change = jnp.clip(jnp.sqrt(target / jnp.maximum(kl, 1e-12)), 0.5, 1.2)
        throttle = jnp.clip(optimisation.throttle * change, 1e-3, 1)
        optimisation = optimisation._replace(adam=adam, throttle=throttle, entropy=entropy, kl=kl)
        return parameters | trained, optimisation

    def _exploring(self, head: networks.Arrays) -> networks.Arrays:
        """A Gaussian's noise may only shrink, and slowly, or it would die while λ is moving."""
        if "log_std" not in head:
            return head
        first = networks.first_log_std(len(head["log_std"]))
        least = jnp.where(self.is_warm, -jnp.inf, first - _NOISE_DECAY * self.progress**2)
        return {"log_std": jnp.clip(head["log_std"], least, first)}

    def _loss(self, parameters: Parameters, sample: _Samples) -> tuple[Array, tuple[Array, Array]]:
        """With the policy's entropy and an estimate of the KL divergence."""
        settings, head = self.settings, parameters["head"]
        outputs = self.model.outputs(parameters, sample.features)
        log_probability = networks.log_probability(head, outputs, sample.draws)
        log_ratio = log_probability - sample.log_probabilities
        ratio = jnp.exp(log_ratio)
        clipped = jnp.clip(ratio, 1 - settings.clip, 1 + settings.clip)
        gain = jnp.minimum(ratio * sample.advantages, clipped * sample.advantages)
        values = sample.value_scales * self.model.values(parameters, sample.features)
        entropy = networks.entropy(head, outputs)
        bonus = settings.entropy * (1 - self.progress) * entropy
        loss = jnp.mean((values - sample.targets) ** 2) - gain - bonus
        loss += _OVERSHOOT_WEIGHT * networks.overshoot(parameters["box"], outputs)
        return loss, (entropy, ratio - 1 - log_ratio)


def _each(function: Callable[..., PyTree], shared: PyTree, *arrays: PyTree) -> PyTree:
    """`function(shared, ...)` at every (step, episode)."""
    return jax.vmap(jax.vmap(functools.partial(function, shared)))(*arrays)
