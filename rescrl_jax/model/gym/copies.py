"""Copies of a Gymnasium environment that are stepped together.

Worker processes import this module, so it must not import JAX.
"""

import pkgutil
import signal
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np
from gymnasium import spaces

Make = Callable[[], Any]  # gives a new environment
Observation = Any  # a number, an array, or a dict or tuple of those, as its space says
Totalled = tuple[tuple[str, int], ...]  # the name and sign of the reward, then of each constraint


def leaves_of(space: spaces.Space, value: Observation) -> list[np.ndarray]:
    """The arrays of an observation, in the order in which JAX flattens it."""
    if isinstance(space, spaces.Dict):
        return [leaf for key in sorted(space) for leaf in leaves_of(space[key], value[key])]
    if isinstance(space, spaces.Tuple):
        return [leaf for pair in zip(space, value, strict=True) for leaf in leaves_of(*pair)]
    return [np.array(value)]  # a copy, as an environment may reuse its buffer


def unpacked(result: Sequence[Any]) -> tuple[Any, dict[str, Any], bool]:
    """The observation, all the signals and whether the episode is over, from `step`'s result."""
    if len(result) == 5:
        observation, reward, terminated, truncated, info = result
        signals = {**info, "reward": reward}
    elif len(result) == 6:  # as in Safety-Gymnasium
        observation, reward, cost, terminated, truncated, info = result
        signals = {**info, "reward": reward, "cost": cost}
    else:
        raise ValueError(
            f"the environment's `step` gives {len(result)} values, but must give (observation, "
            "reward, terminated, truncated, info), or those with a cost after the reward"
        )
    return observation, signals, bool(terminated or truncated)


def _number(signals: Mapping[str, Any], name: str) -> float:
    if name not in signals:
        raise ValueError(
            f"a step's `info` has no {name!r}. A signal must be there at every step, as 0 if "
            "nothing happened."
        )
    value = signals[name]
    return value if type(value) is float else float(np.asarray(value).item())


class Copies:
    """The copies with the numbers `index`, `index + stride`, … of each batch."""

    def __init__(self, make: Make, totalled: Totalled, index: int = 0, stride: int = 1) -> None:
        self._make = make
        self._totalled = totalled
        self._index = index
        self._stride = stride
        self._copies: dict[tuple[int, int], Any] = {}  # by batch and number

    def start(self, batch: int, flags: np.ndarray, seeds: np.ndarray) -> list[np.ndarray]:
        """Reset the flagged copies, and give their observations' arrays."""
        rows = []
        for number in self._chosen(flags):
            if (batch, number) not in self._copies:
                self._copies[batch, number] = self._new_copy()
            env = self._copies[batch, number]
            observation, _ = env.reset(seed=int(seeds[number]))
            rows.append([number, *leaves_of(env.observation_space, observation)])
        return _columns(rows)

    def advance(self, batch: int, flags: np.ndarray, actions: np.ndarray) -> list[np.ndarray]:
        """Step the flagged copies, and give their observations' arrays, signals and ends."""
        if not (chosen := self._chosen(flags)):
            return []
        first = self._copies[batch, chosen[0]]
        observation_space, action_space = first.observation_space, first.action_space
        admitted = _admitted(action_space, actions)
        rows = []
        for number in chosen:
            observation, signals, ends = unpacked(
                self._copies[batch, number].step(admitted[number])
            )
            earned = [sign * _number(signals, name) for name, sign in self._totalled]
            rows.append([number, *leaves_of(observation_space, observation), earned, ends])
        return _columns(rows)

    def close(self) -> None:
        while self._copies:
            self._copies.popitem()[1].close()

    def _chosen(self, flags: np.ndarray) -> list[int]:
        numbers = np.flatnonzero(flags)
        return numbers[numbers % self._stride == self._index].tolist()

    def _new_copy(self) -> Any:
        env = self._make()
        if any(env.unwrapped is other.unwrapped for other in self._copies.values()):
            raise ValueError("the function must make a new environment each time that it is called")
        return env


def _admitted(space: spaces.Discrete | spaces.Box, actions: np.ndarray) -> Any:
    if isinstance(space, spaces.Discrete):
        return actions.tolist()
    return np.clip(actions.astype(space.dtype), space.low, space.high)


def _columns(rows: list[list[Any]]) -> list[np.ndarray]:
    """The first has the copies' numbers."""
    return [np.array(column) for column in zip(*rows, strict=True)]


class Raised(NamedTuple):
    """An exception of a worker process."""

    pickled: bytes | None  # its class, arguments and attributes
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        text = "".join(traceback.format_exception(error))
        try:
            return cls(cloudpickle.dumps((type(error), error.args, vars(error))), text)
        except Exception:  # it holds something that cannot leave its process
            return cls(None, text)

    def rebuilt(self) -> BaseException:
        error: BaseException = RuntimeError("the environment raised an exception")
        if self.pickled:
            # Unpickling would call `__init__`, whose parameters need not match `args`.
            kind, arguments, attributes = cloudpickle.loads(self.pickled)
            is_built_in = kind.__module__ == "builtins"
            error = kind(*arguments) if is_built_in else kind.__new__(kind, *arguments)
            error.args = arguments
            vars(error).update(attributes)
        error.add_note(f"In a worker process:\n{self.traceback}")
        return error


class Worker(gymnasium.Env):  # type: ignore[misc]
    """`Copies` as one environment of a `gymnasium.vector.AsyncVectorEnv`, which calls `serve`.

    One process for each copy would spend most of its time on messages.
    """

    observation_space = action_space = spaces.Discrete(1)

    def __init__(self, pickled: bytes, index: int, stride: int) -> None:
        self._arguments = pickled, index, stride
        self._copies: Copies | None = None

    def serve(self, method: str, *arguments: object) -> list[np.ndarray] | Raised:
        try:
            if self._copies is None:
                signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process handles Ctrl-C
                pickled, index, stride = self._arguments
                make, totalled, registered, variables = cloudpickle.loads(pickled)
                gymnasium.registry.update(registered)
                for owner, name, value in variables:
                    setattr(pkgutil.resolve_name(owner), name, value)
                self._copies = Copies(make, totalled, index, stride)
            return getattr(self._copies, method)(*arguments)
        except BaseException as error:
            return Raised.of(error)

    def close(self) -> None:
        if self._copies:
            self._copies.close()
