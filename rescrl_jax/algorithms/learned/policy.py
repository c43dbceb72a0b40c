"""The actor and the critic of PPO, as functions of their parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rescrl_jax.algorithms.learned import networks
from rescrl_jax.algorithms.learned.networks import Network
from rescrl_jax.algorithms.learned.rollouts import World
from rescrl_jax.aliases import PyTree
from rescrl_jax.core.parameters import unflattened

# "actor", "head" and "critic" are trained. "inputs" has the observations' running moments, "box"
# the range of the actions, and "sizes" the unit of each of the critic's heads. A network that is
# conditioned on λ also has the signals' "scales", and the "weights" that its run gives to them. One
# for a Gymnasium environment has the "categories" of its observations.
Parameters = dict[str, PyTree]
TRAINED = "actor", "head", "critic"
_SHAPED = "shaped"  # marks the parameters of a module that takes the observation in its own shape
_WEIGHT_GAIN = 4  # gives the weights a spread like that of the other inputs


class Features(NamedTuple):
    """The input of the networks at one step."""

    observation: Array  # standardised, as one vector
    context: Array  # the signals' weights if the network is conditioned, and then the time


@dataclass(frozen=True)
class ActorCritic:
    """Two modules of one architecture. The critic has a head for the reward and each constraint.

    A module takes one vector: the observation, and then the context. If it cannot, as with a CNN,
    it takes the observation alone in its own shape. It then gives one set of outputs for each
    entry of (1, context), and their weighted sum is used.
    """

    module: Callable[[int], Network]  # from a number of outputs
    observation: PyTree  # the shapes of one, with its discrete parts one-hot

    def first_parameters(self, key: Array, world: World, is_conditioned: bool) -> Parameters:
        vector = networks.as_vector(jax.tree.map(jnp.zeros_like, self.observation))
        signals = 1 + len(world.constraint_names)
        parameters: Parameters = {
            "head": networks.first_head(world.action_space),
            "inputs": networks.first_inputs(vector, world.horizon),
            "box": networks.box_of(world.action_space),
            "sizes": jnp.zeros(signals),
        }
        if world.categories is not None:
            parameters["categories"] = jax.tree.map(lambda x: jnp.array(x, float), world.categories)
        if is_conditioned:
            parameters["scales"] = jnp.ones(signals)
            parameters["weights"] = jnp.zeros(signals).at[0].set(1)
        features = self.features(parameters, vector, jnp.int32(0))
        actor_key, critic_key = jax.random.split(key)
        outputs = networks.outputs_for(parameters["head"])
        parameters["actor"] = self._initialised(actor_key, outputs, features)
        parameters["critic"] = self._initialised(critic_key, signals, features)
        return parameters

    def features(
        self, parameters: Parameters, observation: Array, step: Array, weights: Array | None = None
    ) -> Features:
        """`weights` replace those of the parameters. An unconditioned network ignores them."""
        context = networks.clock(parameters["inputs"], step)[None]
        if "weights" in parameters:
            weights = parameters["weights"] if weights is None else weights
            context = jnp.append(_WEIGHT_GAIN * (weights - 1 / len(weights)), context)
        return Features(networks.standardised(parameters["inputs"], observation), context)

    def outputs(self, parameters: Parameters, features: Features) -> Array:
        """The logits, or the mean of the Gaussian."""
        return self._apply(networks.outputs_for(parameters["head"]), parameters["actor"], features)

    def values(self, parameters: Parameters, features: Features) -> Array:
        """(signal,) in the units of `parameters["sizes"]`."""
        return self._apply(len(parameters["sizes"]), parameters["critic"], features)

    def choose(
        self,
        parameters: Parameters,
        key: Array,
        observation: Array,
        step: Array,
        weights: Array | None = None,
    ) -> tuple[Array, Array]:
        """A sample of the policy's distribution, and the action that it stands for."""
        outputs = self.outputs(parameters, self.features(parameters, observation, step, weights))
        drawn = networks.draw(parameters["head"], outputs, key)
        return drawn, networks.action_of(parameters["box"], drawn)

    def _initialised(self, key: Array, count: int, features: Features) -> PyTree:
        module, vector = self.module(count), jnp.concatenate(features)
        try:
            shape = jax.eval_shape(lambda: module.apply(module.init(key, vector), vector)).shape
        except Exception as error:  # each library refuses an input's shape in its own way
            refusal: Exception = error
        else:
            if shape == (count,):
                return module.init(key, vector)
            refusal = _wrong_shape(count, shape)
        try:
            module = self.module(count * (1 + len(features.context)))
            weights = {_SHAPED: module.init(key, self._shaped(features))}
            jax.eval_shape(lambda: self._apply(count, weights, features))
        except Exception as error:
            raise ValueError(
                f"the network takes neither a vector of {len(vector)} features ({refusal}), nor "
                f"an observation in its own shape ({error})"
            ) from error
        return weights

    def _shaped(self, features: Features) -> PyTree:
        floats = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, features.observation.dtype),
            self.observation,
        )
        return unflattened(features.observation, floats)

    def _apply(self, count: int, weights: PyTree, features: Features) -> Array:
        if not (isinstance(weights, dict) and _SHAPED in weights):
            return self._checked_outputs(count, weights, jnp.concatenate(features))
        mix = jnp.append(1, features.context)
        sets = self._checked_outputs(count * len(mix), weights[_SHAPED], self._shaped(features))
        return mix @ sets.reshape(len(mix), count)

    def _checked_outputs(self, count: int, weights: PyTree, inputs: PyTree) -> Array:
        outputs = self.module(count).apply(weights, inputs)
        if outputs.shape != (count,):
            raise _wrong_shape(count, outputs.shape)
        return outputs.astype(float)


def _wrong_shape(count: int, shape: tuple[int, ...]) -> ValueError:
    return ValueError(f"network({count}) gives shape {shape}, not ({count},)")
