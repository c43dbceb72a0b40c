"""A batch of Gymnasium episodes as JAX functions, through callbacks.

The copies of the environment belong to a *session*, which lasts for one run. Compiled code knows it
by a number. An episode's state in JAX is only that number, and whether it is for evaluation.
"""

import contextlib
import dataclasses
import functools
import importlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.callback import call_host
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.model.playing import Purpose, like, replaced_where
from rescrl_jax.model.simulators import Actions

_PURPOSES = get_args(Purpose)


class Maker(Protocol):
    """`source.Source`, which is not imported here. See `read_gymnasium`."""

    actions: Actions
    categories: PyTree
    time_limit: int | None
    totalled: tuple[tuple[str, int], ...]

    @property
    def observation_shapes(self) -> PyTree: ...

    def start(self, runs_at_once: int) -> Any: ...

    def digest(self) -> str: ...


def read_gymnasium(*arguments: object) -> Maker:
    """The import is by name, so that a user's mypy does not follow it. It can hang on Gymnasium."""
    try:
        source = importlib.import_module("rescrl_jax.model.gym.source")
    except ModuleNotFoundError as error:
        error.add_note("Install the extra: pip install 'rescrl-jax[gymnasium]'")
        raise
    return source.Source(*arguments)


class OpenCopies:
    """A `Session`. An exception cannot pass through compiled code, so `check` raises it."""

    def __init__(self, source: Maker, runs_at_once: int) -> None:
        # It is random, so that a state from a checkpoint is not taken for one of this session's.
        self.number = np.int32(1 + secrets.randbelow(2**29))
        self._copies = source.start(runs_at_once)
        self._failure: BaseException | None = None

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def fill(self, rows: list[np.ndarray], method: str, *arguments: object) -> None:
        """Write what this method of `Copies` gives. After a failure nothing is written."""
        if self._failure:
            return
        try:
            for numbers, *columns in filter(None, self._copies.call(method, *arguments)):
                for table, column in zip(rows, columns, strict=True):
                    table[numbers] = column
        except BaseException as error:
            self._failure = error

    def close(self) -> None:
        self._copies.close()


_OPEN: dict[int, OpenCopies] = {}


@contextlib.contextmanager
def session_of(source: Maker, runs_at_once: int) -> Iterator[OpenCopies]:
    with contextlib.closing(OpenCopies(source, runs_at_once)) as session:
        _OPEN[int(session.number)] = session
        try:
            yield session
        finally:
            del _OPEN[int(session.number)]
        session.check()


@pytree
@dataclass(frozen=True)
class Bridge:
    """A `playing.EpisodeBatch`."""

    source: Maker = field(metadata={"static": True})
    session: Any = np.int32(0)

    def within(self, session: Array | np.int32) -> "Bridge":
        return dataclasses.replace(self, session=session)

    def reset(self, key: Array, count: int, purpose: Purpose) -> tuple[PyTree, Array]:
        states = jnp.full(count, len(_PURPOSES) * self.session + _PURPOSES.index(purpose))
        return self._started(key, jnp.ones(count, bool), states.astype(jnp.int32))

    def reset_where(
        self, key: Array, flags: Array, observations: PyTree, states: Array
    ) -> tuple[PyTree, Array]:
        fresh, states = self._started(key, flags, states)
        return replaced_where(flags, like(fresh, observations), observations), states

    def step(
        self, keys: Array, states: Array, actions: Array, is_live: Array
    ) -> tuple[PyTree, Array, Array, Array]:
        signals = jax.ShapeDtypeStruct((len(self.source.totalled),), jnp.result_type(float))
        shapes = self.source.observation_shapes, signals, jax.ShapeDtypeStruct((), np.uint8)
        actions = jax.vmap(self.source.actions.admitted)(actions)
        (observations, signals, ends), states = _call("advance", shapes, states, is_live, actions)
        return observations, states, signals, ends != 0

    def has_lost(self, states: Array) -> Array:
        return states[0] // len(_PURPOSES) != self.session

    def _started(self, key: Array, flags: Array, states: Array) -> tuple[PyTree, Array]:
        seeds = jax.random.bits(key, flags.shape, jnp.uint32)
        return _call("start", self.source.observation_shapes, states, flags, seeds)


def _call(
    method: str, shapes: PyTree, states: Array, flags: Array, values: Array
) -> tuple[PyTree, Array]:
    """The states pass through the callback, which keeps the calls in order."""
    leaves, structure = jax.tree.flatten(shapes)
    batched = tuple(jax.ShapeDtypeStruct((len(flags), *x.shape), x.dtype) for x in leaves)
    rows, states = call_host(
        functools.partial(_on_host, method, batched),
        (list(batched), jax.ShapeDtypeStruct(states.shape, states.dtype)),
        jnp.where(flags, states, -states),
        values,
        is_described=True,
    )
    return jax.tree.unflatten(structure, rows), states


def _on_host(
    method: str, shapes: tuple[jax.ShapeDtypeStruct, ...], signed: np.ndarray, values: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """A state is negated if its copy is to be left alone. Each argument costs a transfer."""
    states = abs(signed)
    number, batch = divmod(int(states[0]), len(_PURPOSES))
    rows = [np.zeros(shape.shape, shape.dtype) for shape in shapes]
    if session := _OPEN.get(number):  # or else it was closed by an interruption
        session.fill(rows, method, batch, signed > 0, values)
    return rows, states
