"""PPO (Schulman et al., 2017) on a Lagrangian. A subclass supplies the update of λ."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.algorithms.learned import networks
from rescrl_jax.algorithms.learned.multipliers import signal_sizes, signal_weights
from rescrl_jax.algorithms.learned.networks import MLP, Network
from rescrl_jax.algorithms.learned.policy import ActorCritic, Parameters
from rescrl_jax.algorithms.learned.rollouts import (
    Episodes,
    Rollout,
    SimulatedMDP,
    World,
    first_episodes,
    roll_out,
    world_of,
)
from rescrl_jax.algorithms.learned.statistics import Statistics
from rescrl_jax.algorithms.learned.training import Optimisation, Settings, Update, Weighting
from rescrl_jax.algorithms.settings import fitted, learnt_at, with_checked_numbers
from rescrl_jax.aliases import PyTree, Scalar
from rescrl_jax.core.protocol import STATIC, Algorithm, Hooks
from rescrl_jax.core.recording import SPENT
from rescrl_jax.core.solution import Start
from rescrl_jax.model import checks
from rescrl_jax.model.costs import Cost
from rescrl_jax.model.environment import Environment
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.scaled_cost import ScaledCost

_SHORT_RUN = 150  # updates. The step sizes of a longer run fall as the root of its length


class Learner(NamedTuple):
    """The networks and their training. Runs that share a network have equal copies of it."""

    parameters: Parameters
    optimisation: Optimisation
    episodes: Episodes
    statistics: Statistics
    updates: Array
    environment_steps: Array
    spent: Array  # (constraint,) the sum of its signal over all training steps, in the user's sign
    is_warm: Array  # whether it began from a trained network
    key: Array


class Duals(NamedTuple):
    multiplier: Array
    relaxation: Array
    applied: Array  # the λ for which the policy is updated
    memory: PyTree = None  # whatever else the rule keeps


class State(NamedTuple):
    learner: Learner
    duals: Duals
    policy: Array | None  # on a tabular MDP, the network's probabilities
    weights: Array | None = None  # the input of a network that is conditioned on λ
    stages: PyTree = None  # of training, if the best is kept

    @property
    def parameters(self) -> Parameters:
        of_run = {} if self.weights is None else {"weights": self.weights}
        return self.learner.parameters | of_run

    @property
    def multiplier(self) -> Array:
        return self.duals.multiplier

    @property
    def relaxation(self) -> Array:
        return self.duals.relaxation

    @property
    def worst_totals(self) -> Array:
        return self.learner.statistics.worst


@dataclass(frozen=True)
class PPO(Algorithm, abc.ABC):
    """The settings and the code that `ResPPO` and the PPO baselines have in common."""

    environment_steps: int = field(default=300_000, metadata=STATIC)
    _: KW_ONLY
    environments: int = field(default=64, metadata=STATIC)
    rollout: int = field(default=32, metadata=STATIC)
    epochs: int = field(default=4, metadata=STATIC)
    minibatches: int = field(default=4, metadata=STATIC)
    learning_rate: Scalar | None = None
    target_kl: Scalar = 0.02
    clip: Scalar = 0.2
    gae_lambda: Scalar = field(default=0.95, metadata={"hashed_as": "trace_decay"})
    gae_discount: Scalar = 0.99
    entropy: Scalar | None = None
    width: int = field(default=32, metadata=STATIC)
    network: Callable[[int], Network] | None = field(default=None, metadata=STATIC)

    hooks = Hooks(
        check=lambda method: method._checked(),
        workspace=lambda method, m: method._samples * (8 * method.width + 8 * m + 32),
        tables=lambda method, problem: method._numbers_held(problem),
        metrics={
            "environment_steps": lambda state: state.learner.environment_steps,
            "entropy": lambda state: state.learner.optimisation.entropy,
            "kl": lambda state: state.learner.optimisation.kl,
            SPENT: lambda state: state.learner.spent,
        },
        records_last_step=True,
        neural=True,
        differentiable=lambda method: False,
    )

    @property
    def steps(self) -> int:
        return self._updates

    @property
    def _updates(self) -> int:
        return -(-int(self.environment_steps) // self._samples)

    @property
    def _slowing(self) -> float:
        return math.sqrt(_SHORT_RUN / max(self._updates, _SHORT_RUN))

    @property
    def _samples(self) -> int:
        return int(self.environments * self.rollout)

    def init(
        self, problem: Problem | Environment, cost: Cost | ScaledCost, key: Array | None
    ) -> State:
        problem, cost = fitted(problem, cost)
        zeros = jnp.zeros(len(problem.constraints))
        return self._first_state(problem, key, None, self._first_duals(zeros, zeros))

    def start_from(
        self, problem: Problem | Environment, cost: ScaledCost, key: Array | None, point: Start
    ) -> State:
        """The networks, their scales and λ carry over. Adam and the episodes start anew."""
        parameters = dict(learnt_at(point, self.name))  # type: ignore[attr-defined]
        duals = self._first_duals(point.multiplier, point.relaxation)
        return self._first_state(problem, key, parameters, duals)

    def check_start(self, problem: Problem | Environment, parameters: Parameters) -> None:
        """The networks see time as a fraction of the horizon, and act in fractions of the box."""
        pace = float(parameters["inputs"]["pace"])
        if not math.isclose(pace, 1 / problem.horizon if problem.horizon else 0, rel_tol=1e-6):
            raise ValueError(
                f"the start was trained with a horizon of {round(1 / pace) if pace else None}, not "
                f"{problem.horizon}. Its policy depends on the time left, so it cannot carry over."
            )
        if "low" in (box := parameters["box"]):
            bounds = [box["low"], box["high"]]
            if not np.allclose(bounds, problem.actions, rtol=1e-6, atol=0):  # type: ignore[union-attr]
                raise ValueError(
                    f"the start was trained with actions from {bounds[0]} to {bounds[1]}. Its "
                    "outputs would mean other actions in another range, so it cannot carry over."
                )

    def act(self, parameters: Parameters, key: Array, observation: PyTree, step: Array) -> Array:
        model, vector = self._model_for(parameters, observation)
        return model.choose(parameters, key, vector, step)[1]

    def mode(self, parameters: Parameters, observation: PyTree, step: Array) -> Array:
        """The most probable action, or the mean of the Gaussian."""
        model, vector = self._model_for(parameters, observation)
        outputs = model.outputs(parameters, model.features(parameters, vector, step))
        return networks.action_of(parameters["box"], networks.mode(parameters["head"], outputs))

    def step(self, problem: Problem | Environment, cost: Cost | ScaledCost, state: State) -> State:
        problem, cost = fitted(problem, cost)
        state = self._updated(problem, cost, state)
        return state._replace(policy=self._probabilities(world_of(problem), state.parameters))

    def _updated(self, problem: Problem | Environment, cost: ScaledCost, state: State) -> State:
        world = world_of(problem)
        learner, rollout = self._collect(world, state.learner)
        duals = self._next_duals(problem, cost, state.duals, learner)
        sizes = signal_sizes(learner.statistics, problem.constraints.bounds)
        weights = signal_weights(duals.applied, sizes)
        learner = self._improve(world, learner, rollout, Weighting(lambda _: weights, sizes))
        return state._replace(learner=learner, duals=duals)

    def _first_duals(self, multiplier: Array, relaxation: Array) -> Duals:
        return Duals(multiplier, relaxation, applied=multiplier)

    @abc.abstractmethod
    def _next_duals(
        self, problem: Problem | Environment, cost: ScaledCost, duals: Duals, learner: Learner
    ) -> Duals:
        """The learner's statistics include the latest rollout."""

    def _first_state(
        self,
        problem: Problem | Environment,
        key: Array | None,
        parameters: Parameters | None,
        duals: Duals,
    ) -> State:
        world = world_of(problem)
        learner = self._first_learner(world, key, parameters)
        return State(learner, duals, self._probabilities(world, learner.parameters))

    def _first_learner(
        self, world: World, key: Array | None, start: Parameters | None, sharing: int = 0
    ) -> Learner:
        """`sharing` is the number of runs that share a network conditioned on λ, if any do."""
        key = jax.random.PRNGKey(0) if key is None else key
        key, episode_key, network_key = jax.random.split(key, 3)
        signals = 1 + len(world.constraint_names)
        parameters = start or self._model(world).first_parameters(
            network_key, world, is_conditioned=sharing > 0
        )
        return Learner(
            parameters,
            Optimisation.first(parameters, runs=sharing or 1),
            first_episodes(world, episode_key, self.environments),
            Statistics.first(signals),
            updates=jnp.zeros(()),
            environment_steps=jnp.zeros(()),
            spent=jnp.zeros(signals - 1),
            is_warm=jnp.bool_(start is not None),
            key=key,
        )

    def _collect(
        self,
        world: World,
        learner: Learner,
        weights: Callable[[Array], Array | None] = lambda number: None,
    ) -> tuple[Learner, Rollout]:
        """Play one rollout. `weights` gives a conditioned network's input in each episode."""
        model = self._model(world)

        def choose(key: Array, observation: Array, step: Array, number: Array) -> PyTree:
            return model.choose(learner.parameters, key, observation, step, weights(number))

        key, rollout_key = jax.random.split(learner.key)
        episodes, rollout = roll_out(world, learner.episodes, choose, rollout_key, self.rollout)
        statistics = learner.statistics.after(rollout, world, learner.updates)
        spent = learner.spent + world.constraints.signs * rollout.signals.sum(axis=(0, 1))[1:]
        changes = {"episodes": episodes, "statistics": statistics, "spent": spent, "key": key}
        return learner._replace(**changes), rollout

    def _improve(
        self, world: World, learner: Learner, rollout: Rollout, objective: Weighting
    ) -> Learner:
        update = Update(
            self._settings(world),
            self._model(world),
            world,
            progress=self._progress(learner),
            is_warm=learner.is_warm,
            updates=learner.updates,
            timed_out=learner.statistics.length(world) / (world.horizon or 1),
        )
        parameters, optimisation = update.apply(
            learner.parameters, learner.optimisation, rollout, learner.episodes, objective
        )
        return learner._replace(
            parameters=parameters,
            optimisation=optimisation,
            updates=learner.updates + 1,
            environment_steps=(learner.updates + 1) * self._samples,
        )

    def _settings(self, world: World) -> Settings:
        """With the defaults filled in. A tabular MDP's discount already ends its episodes."""
        rate = 0.01 * self._slowing if self.learning_rate is None else self.learning_rate
        entropy = 0.04 if world.action_space.count else 0.003
        return Settings(
            epochs=self.epochs,
            minibatches=self.minibatches,
            learning_rate=rate,
            target_kl=self.target_kl,
            clip=self.clip,
            gae_lambda=self.gae_lambda,
            gae_discount=1.0 if isinstance(world, SimulatedMDP) else self.gae_discount,
            entropy=entropy if self.entropy is None else self.entropy,
        )

    def _progress(self, learner: Learner) -> Array:
        return jnp.minimum(learner.updates / max(self._updates, 1), 1)

    def _model(self, world: World) -> ActorCritic:
        encoded = functools.partial(networks.encoded, categories=world.categories)
        return ActorCritic(self._module, jax.eval_shape(encoded, world.observation_shapes))

    def _module(self, outputs: int) -> Network:
        return MLP(outputs, self.width) if self.network is None else self.network(outputs)

    def _model_for(self, parameters: Parameters, observation: PyTree) -> tuple[ActorCritic, Array]:
        observation = networks.encoded(observation, parameters.get("categories"))
        vector = networks.as_vector(observation)
        if len(vector) != (size := len(parameters["inputs"]["mean"])):
            raise ValueError(
                f"the observation has {len(vector)} numbers, but the policy takes {size}. For a "
                "batch, use jax.vmap"
            )
        return ActorCritic(self._module, jax.tree.map(jnp.asarray, observation)), vector

    def _probabilities(self, world: World, parameters: Parameters) -> Array | None:
        if not isinstance(world, SimulatedMDP):
            return None
        model = self._model(world)

        def of_row(row: Array) -> Array:
            features = model.features(parameters, world.observe(row), row // world.states)
            return jax.nn.softmax(model.outputs(parameters, features) + parameters["head"]["logit"])

        return world.policy_of(jax.vmap(of_row)(jnp.arange(world.problem.num_states)))

    def _numbers_held(self, problem: Problem | Environment) -> int:
        """Of the observations and the simulator's states, or of the one-hot states."""
        if not isinstance(problem, Problem | Environment):
            raise ValueError(
                f"{type(self).__name__} needs a CMDP or an Environment, not a "
                f"{type(problem).__name__}"
            )
        if isinstance(problem, Environment):
            observation, state = problem.sizes
            return 6 * self._samples * observation + 4 * self.environments * state
        rows = problem.num_states * (problem.horizon or 1)
        return 4 * problem.num_states * (rows + self._samples)

    def _checked(self) -> Self:
        checks.whole(self.environment_steps, "environment_steps", most=2**53)
        for name in ("environments", "rollout", "epochs", "minibatches", "width"):
            checks.whole(getattr(self, name), name, least=1)
        if self.environments % self.minibatches:
            raise ValueError(f"minibatches is {self.minibatches}, but must divide the environments")
        if self.network is not None and not (
            callable(self.network) and hasattr(self.network(1), "apply")
        ):
            raise ValueError("network must be a function from a number of outputs to a module")
        checks.positive(self.target_kl, "target_kl")
        checks.positive(self.gae_discount, "gae_discount")
        numbers = [it.name for it in dataclasses.fields(self) if not it.metadata.get("static")]
        for name in set(numbers) - {"learning_rate", "entropy"}:
            checks.non_negative(getattr(self, name), name)
        checked = with_checked_numbers(self, "clip", *numbers)
        for name in ("gae_lambda", "gae_discount"):
            value = getattr(checked, name)
            checks.require(value <= 1, value, name, "at most 1")
        return checked
