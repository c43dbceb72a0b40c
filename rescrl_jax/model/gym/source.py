"""What is known of a Gymnasium environment before it is run: its spaces, signals and time limit."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.cache import digest
from rescrl_jax.batching.machine import cores
from rescrl_jax.batching.python_code import description_of
from rescrl_jax.model import checks
from rescrl_jax.model.gym.copies import Copies, Make, Totalled, leaves_of, unpacked
from rescrl_jax.model.gym.workers import InProcess, InWorkers, pickled
from rescrl_jax.model.simulators import Actions, checked_actions, signal_key

_MOST_WORKERS = 16  # for one run. With more, messages take longer than each worker's few copies
_PROBED_STEPS = 32
# Their running statistics would differ from copy to copy, and between training and evaluation.
_NORMALISERS = gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.NormalizeReward


class Source:
    """Makes copies of one environment."""

    def __init__(
        self, make: str | Make, totalled: Totalled, workers: int | None, version: str | None
    ) -> None:
        self._version = version
        self._make = _maker(make)
        self._workers = None if workers is None else checks.whole(workers, "workers")
        with self._one_copy() as env:
            _require_usable(env)
            self._classes = _classes_of(env)
            self.actions = _actions_of(env.action_space)
            self._observation_space = env.observation_space
            self.categories = _by_leaf(_categories_of, env.observation_space)
            self.time_limit = _time_limit(env)
            env.reset(seed=0)
            observation, signals, _ = unpacked(env.step(self._probing_actions(env, 1)[0]))
            self._require_in_space(observation)
        self.totalled = tuple((signal_key(signals, name), sign) for name, sign in totalled)
        for name, _ in self.totalled:
            value = np.asarray(signals[name])
            if value.size != 1 or value.dtype.kind not in "biuf":
                raise ValueError(f"the signal {name!r} is {signals[name]!r}, not one number")
        if self._workers != 0:
            pickled(self._make, self.totalled, self._classes)

    @property
    def observation_shapes(self) -> PyTree:
        def shape_of(space: spaces.Space) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(
                space.shape, jax.dtypes.canonicalize_dtype(np.dtype(space.dtype))
            )

        return _by_leaf(shape_of, self._observation_space)

    def start(self, runs_at_once: int) -> InProcess | InWorkers:
        if self._workers == 0:
            return InProcess(self._make, self.totalled)
        share = min(max(1, cores() // runs_at_once), _MOST_WORKERS)
        return InWorkers(pickled(self._make, self.totalled, self._classes), self._workers or share)

    def digest(self) -> str:
        """Of its code and settings as they are now, and of a few seeded steps.

        The steps show a change in a file that it reads. They are left out if they do not repeat.
        """
        if self._version is not None:
            return digest(self._version, self.totalled, self.observation_shapes)
        with self._one_copy() as env:
            classes = _classes_of(env)
            arguments = getattr(getattr(env.unwrapped, "spec", None), "kwargs", None)
            actions = self._probing_actions(env, _PROBED_STEPS)
        first, second = (self._probe(np.array(actions)) for _ in range(2))
        code = description_of(self._make, classes, arguments)
        return digest(code, self.totalled, first if first == second else None)

    def _probe(self, actions: np.ndarray) -> str:
        seen, flags = hashlib.sha256(), np.ones(1, bool)
        ends = flags
        with contextlib.closing(Copies(self._make, self.totalled)) as copies:
            for seed, action in enumerate(actions):
                if ends[0]:
                    copies.start(0, flags, np.array([seed]))
                *numbers, ends = copies.advance(0, flags, action[None])
                # A simulator's last digits differ between machines.
                text = (f"{x:.3g}" for part in numbers for x in part.astype(float).round(6).flat)
                seen.update(" ".join(text).encode())
        return seen.hexdigest()

    @contextlib.contextmanager
    def _one_copy(self) -> Iterator[gymnasium.Env]:
        env = self._make()
        if isinstance(env, gymnasium.vector.VectorEnv) or not hasattr(env, "observation_space"):
            raise ValueError(f"the function gives {env!r}, but must give one Gymnasium environment")
        with contextlib.closing(env):
            yield env

    def _probing_actions(self, env: gymnasium.Env, count: int) -> list[Any]:
        random, actions = np.random.default_rng(0), self.actions
        if actions.count:
            return (actions.first + random.integers(actions.count, size=count)).tolist()
        drawn = random.normal(size=(count, *actions.dimensions))
        return list(np.clip(drawn, *actions.bounds).astype(env.action_space.dtype))

    def _require_in_space(self, observation: object) -> None:
        found = [leaf.shape for leaf in leaves_of(self._observation_space, observation)]
        if found != (declared := [leaf.shape for leaf in jax.tree.leaves(self.observation_shapes)]):
            raise ValueError(
                f"an observation has the shapes {found}, but observation_space has {declared}"
            )


def _maker(make: object) -> Make:
    if isinstance(make, str):
        return functools.partial(gymnasium.make, make)
    if not callable(make):
        raise ValueError(
            f"from_gymnasium needs many copies of the environment, so it takes an id or a function "
            f"that makes one, such as lambda: gymnasium.make(...). It was given {make!r}."
        )
    return make


def _layers(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    """The wrappers, outermost first, and then the environment itself."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from _layers(env.env)


def _classes_of(env: gymnasium.Env) -> list[type]:
    return [type(layer) for layer in _layers(env)]


def _require_usable(env: gymnasium.Env) -> None:
    for layer in _layers(env):
        if isinstance(layer, _NORMALISERS):
            raise ValueError(
                f"remove the wrapper {type(layer).__name__}: each copy would have statistics of "
                "its own. Observations and signals are standardised during training anyway."
            )


def _time_limit(env: gymnasium.Env) -> int | None:
    limits = [vars(layer).get("_max_episode_steps") for layer in _layers(env)]
    return min(filter(None, limits), default=None)


def _actions_of(space: spaces.Space) -> Actions:
    if isinstance(space, spaces.Discrete):
        return Actions(count=int(space.n), first=int(space.start))
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return checked_actions((space.low, space.high))
    raise ValueError(f"the action space is {space}, but must be Discrete or a Box of floats")


def _by_leaf(function: Callable[[spaces.Space], object], space: spaces.Space) -> PyTree:
    if isinstance(space, spaces.Dict):
        return {key: _by_leaf(function, space[key]) for key in sorted(space)}
    if isinstance(space, spaces.Tuple):
        return tuple(_by_leaf(function, part) for part in space)
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiBinary):
        return function(space)
    raise ValueError(
        f"the observation space has {space}, but must be made of Box, Discrete, MultiBinary, Dict "
        "and Tuple. gymnasium.wrappers.FlattenObservation converts others."
    )


def _categories_of(space: spaces.Space) -> np.ndarray:
    is_discrete = isinstance(space, spaces.Discrete)
    return np.arange(space.start, space.start + space.n) if is_discrete else np.zeros(0)  # type: ignore[attr-defined]
