"""A learned policy's inputs, its default network, and the actions that it draws."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.aliases import PyTree
from rescrl_jax.model.simulators import Actions

_LARGEST_INPUT = 10  # standard deviations
Arrays = Mapping[str, Array]


class Network(Protocol):
    """A function of one step's features, in the style of a Flax module."""

    def init(self, key: Array, features: Array) -> PyTree: ...

    def apply(self, parameters: PyTree, features: Array) -> Array: ...


@dataclass(frozen=True)
class MLP:
    """Two hidden layers of tanh. Its first outputs are near 0."""

    outputs: int
    width: int = 32

    def init(self, key: Array, features: Array) -> PyTree:
        sizes = len(features), self.width, self.width, self.outputs
        layers = []
        for depth, layer_key in enumerate(jax.random.split(key, 3)):
            inputs, outputs = sizes[depth : depth + 2]
            scale = (0.01 if depth == 2 else 1) / math.sqrt(inputs)
            weights = scale * jax.random.normal(layer_key, (inputs, outputs))
            layers.append((weights, jnp.zeros(outputs)))
        return {"mlp": layers}

    def apply(self, parameters: PyTree, features: Array) -> Array:
        *hidden, (last_weights, last_bias) = parameters["mlp"]
        for weights, bias in hidden:
            features = jnp.tanh(features @ weights + bias)
        return features @ last_weights + last_bias


def encoded(observation: PyTree, categories: PyTree) -> PyTree:
    """With each discrete part one-hot. `categories` lists a part's values, or none if it is not."""
    if categories is None:
        return observation
    if isinstance(categories, Mapping):
        return {key: encoded(observation[key], part) for key, part in categories.items()}
    if isinstance(categories, tuple):
        return tuple(encoded(*pair) for pair in zip(observation, categories, strict=True))
    values = jnp.asarray(observation, float)
    return (values[..., None] == jnp.asarray(categories, float)) if len(categories) else values


def as_vector(observation: PyTree) -> Array:
    leaves = [jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(observation)]
    return jnp.concatenate([jnp.zeros(0), *leaves])


def first_inputs(observation: Array, horizon: int | None) -> Arrays:
    """The observations' running moments, and the speed of the clock."""
    zeros = jnp.zeros_like(observation)
    pace = jnp.asarray(1 / horizon if horizon else 0, float)
    return {"mean": zeros, "variance": zeros, "count": jnp.zeros(()), "pace": pace}


def updated_inputs(inputs: Arrays, observations: Array) -> Arrays:
    """With the moments of these (sample, feature) too."""
    count = inputs["count"] + len(observations)
    share = len(observations) / count
    shift = observations.mean(axis=0) - inputs["mean"]
    variance = (1 - share) * (inputs["variance"] + share * shift**2)
    variance += share * observations.var(axis=0)
    return {**inputs, "mean": inputs["mean"] + share * shift, "variance": variance, "count": count}


def standardised(inputs: Arrays, observation: Array) -> Array:
    # The spread of what never changes is only rounding.
    spread = jnp.sqrt(inputs["variance"]) + 1e-5 * abs(inputs["mean"])
    standard = (observation - inputs["mean"]) / jnp.where(spread > 0, spread, 1)
    return jnp.clip(standard, -_LARGEST_INPUT, _LARGEST_INPUT)


def clock(inputs: Arrays, step: Array) -> Array:
    """The time, from −1 to 1 over the horizon."""
    return 2 * jnp.asarray(step, float) * inputs["pace"] - 1


def first_log_std(dimensions: int) -> float:
    """The noise has a norm of 1: in half-widths of the actions' box, or else in their own units."""
    return -math.log(dimensions) / 2


def first_head(actions: Actions) -> Arrays:
    """The trained part of the distribution of actions that is no part of the network."""
    if actions.count:
        return {"logit": jnp.zeros(actions.count)}
    return {"log_std": jnp.full(len(actions.low), first_log_std(len(actions.low)), float)}


def box_of(actions: Actions) -> Arrays:
    """The bounds of continuous actions, and the affine map from the network's outputs to them."""
    if actions.count:
        return {"first": jnp.asarray(actions.first, float)} if actions.first else {}
    low, high = actions.bounds
    # With one bound, the first actions lie a unit inside it.
    lower = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high - 2, -1))
    upper = np.where(np.isfinite(high), high, lower + 2)
    box = {"low": low, "high": high, "centre": (lower + upper) / 2, "radius": (upper - lower) / 2}
    return {name: jnp.asarray(part, float) for name, part in box.items()}


def outputs_for(head: Arrays) -> int:
    (array,) = head.values()
    return len(array)


def draw(head: Arrays, outputs: Array, key: Array) -> Array:
    """From a softmax or a Gaussian, in the network's own units."""
    if "logit" in head:
        return jax.random.categorical(key, outputs + head["logit"]).astype(jnp.int32)
    return outputs + jnp.exp(head["log_std"]) * jax.random.normal(key, outputs.shape)


def mode(head: Arrays, outputs: Array) -> Array:
    if "logit" in head:
        return jnp.argmax(outputs + head["logit"]).astype(jnp.int32)
    return outputs


def overshoot(box: Arrays, outputs: Array) -> Array:
    """The squared distance of the Gaussian's mean from the box. Clipping hides it from PPO."""
    if "low" not in box:
        return jnp.zeros(())
    mean = box["centre"] + box["radius"] * outputs.reshape(box["centre"].shape)
    return jnp.sum(((mean - jnp.clip(mean, box["low"], box["high"])) / box["radius"]) ** 2)


def action_of(box: Arrays, drawn: Array) -> Array:
    if "low" not in box:
        return drawn + jnp.asarray(box.get("first", 0), drawn.dtype)
    action = box["centre"] + box["radius"] * drawn.reshape(box["centre"].shape)
    return jnp.clip(action, box["low"], box["high"])


def log_probability(head: Arrays, outputs: Array, drawn: Array) -> Array:
    """Of one draw, up to a constant."""
    if "logit" in head:
        is_drawn = jnp.arange(len(outputs), dtype=drawn.dtype) == drawn
        return jnp.sum(jnp.where(is_drawn, jax.nn.log_softmax(outputs + head["logit"]), 0))
    deviations = (drawn - outputs) * jnp.exp(-head["log_std"])
    return -jnp.sum(deviations**2 / 2 + head["log_std"])


def entropy(head: Arrays, outputs: Array) -> Array:
    """In nats. That of a Gaussian is in the network's own units, and before clipping."""
    if "logit" in head:
        log_probabilities = jax.nn.log_softmax(outputs + head["logit"])
        return -jnp.sum(jnp.exp(log_probabilities) * log_probabilities)
    return jnp.sum(head["log_std"] + math.log(2 * math.pi * math.e) / 2)
