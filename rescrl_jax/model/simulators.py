"""A user's `reset` and `step`, checked."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.model import checks
from rescrl_jax.parsing import column_key

Reset = Callable[[Array], tuple[PyTree, PyTree]]
Step = Callable[[Array, Any, Array], tuple[PyTree, PyTree, Mapping[str, Any], Any]]
_STATIC = {"static": True}


@dataclass(frozen=True)
class Actions:
    """A choice among `count`, or with no count a point in a box. It is hashable."""

    count: int = 0
    dimensions: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    first: int = 0  # of the choices

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.reshape(self.low, self.dimensions), np.reshape(self.high, self.dimensions)

    @property
    def shape(self) -> jax.ShapeDtypeStruct:
        dtype = jnp.int32 if self.count else jnp.result_type(float)
        return jax.ShapeDtypeStruct(self.dimensions, dtype)

    def admitted(self, action: Array) -> Array:
        """The action as `step` gets it: of one type, and within the box."""
        if jnp.shape(action) != self.dimensions:
            raise ValueError(
                f"the action has shape {jnp.shape(action)}, but must have shape {self.dimensions}"
            )
        action = jnp.asarray(action, self.shape.dtype)
        return action if self.count else jnp.clip(action, *self.bounds)

    def __str__(self) -> str:
        return str(self.count or f"continuous {self.dimensions}")


def checked_actions(given: object) -> Actions:
    if isinstance(given, numbers.Real):
        return Actions(count=checks.whole(given, "actions", least=1))
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise ValueError(f"actions is {given!r}, but must be how many there are, or (low, high)")
    if isinstance(given, list) and all(isinstance(end, int) for end in given):
        raise ValueError(f"actions is {given}: give 2 for two actions, or a tuple for a range")
    low, high = np.broadcast_arrays(*(checks.as_floats(end, "actions") for end in given))
    checks.require(low < high, low, "the actions' low", "under their high")
    return Actions(0, low.shape, tuple(low.ravel().tolist()), tuple(high.ravel().tolist()))


@pytree
@dataclass(frozen=True)
class Simulator:
    reset: Reset = field(metadata=_STATIC)
    step: Step = field(metadata=_STATIC)
    # The name and the sign of the reward's signal, and then of each constraint's.
    totalled: tuple[tuple[str, int], ...] = field(metadata=_STATIC)
    # By the number of a leaf of `reset`'s result, the wider dtype that `step` needs there.
    wider: tuple[tuple[int, np.dtype], ...] = field(default=(), metadata=_STATIC)

    def widened(self, action: jax.ShapeDtypeStruct) -> "Simulator":
        """A counter that starts as False or as int8 must hold what `step` then makes of it."""

        def before_and_after(key: Array, action: Array) -> PyTree:
            first = self.first(key)
            return first, self._stepped(key, first[1], action)[:2]

        first, second = jax.eval_shape(before_and_after, jax.random.PRNGKey(0), action)
        require_alike(second[0], first[0], "observation")
        pairs = enumerate(zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True))
        wider = {
            number: dtype
            for number, (old, new) in pairs
            if old.dtype != new.dtype and (dtype := _holding(old.dtype, new.dtype)) != old.dtype
        }
        if not wider:
            return self
        changed = dataclasses.replace(self, wider=tuple((dict(self.wider) | wider).items()))
        return changed.widened(action)

    def jitted(self) -> "Simulator":
        """With new functions, which JAX will trace once and cannot have seen before."""
        return dataclasses.replace(
            self,
            reset=jax.jit(lambda key: self.reset(key)),
            step=jax.jit(lambda key, state, action: self.step(key, state, action)),
        )

    def may_terminate(self, action: jax.ShapeDtypeStruct) -> bool:
        """Unless `step` gives a plain False."""
        flags = []

        def first_step(key: Array, action: Array) -> None:
            flags.append(self.step(key, self.first(key)[1], action)[3])

        jax.eval_shape(first_step, jax.random.PRNGKey(0), action)
        return checks.is_traced(flags) or bool(flags[0])

    def first(self, key: Array) -> tuple[PyTree, PyTree]:
        given = _unpacked(self.reset(key), "reset", "observation", "state")
        leaves, structure = jax.tree.flatten(jax.tree.map(_as_array, given))
        for number, dtype in self.wider:
            leaves[number] = leaves[number].astype(jax.dtypes.canonicalize_dtype(dtype))
        return jax.tree.unflatten(structure, leaves)

    def advance(
        self, key: Array, state: PyTree, action: Array
    ) -> tuple[PyTree, PyTree, Array, Array]:
        observation, next_state, signals, terminated = self._stepped(key, state, action)
        next_state = jax.tree.map(
            lambda new, old: new if new.dtype == old.dtype else new.astype(old.dtype),
            next_state,
            jax.tree.map(_as_array, state),
        )
        if not isinstance(signals, Mapping):
            raise ValueError("the signals of `step` must be a dict, such as {'reward': ...}")
        earned = jnp.stack([sign * _signal(signals, name) for name, sign in self.totalled])
        return observation, next_state, earned, _one_number(terminated, "terminated") != 0

    def _stepped(self, key: Array, state: PyTree, action: Array) -> tuple[Any, ...]:
        # A step may write into the dicts of the state that it is given.
        given = self.step(key, jax.tree.map(lambda leaf: leaf, state), action)
        observation, next_state, *others = _unpacked(
            given, "step", "observation", "state", "signals", "terminated"
        )
        observation, next_state = jax.tree.map(_as_array, (observation, next_state))
        require_alike(next_state, state, "state")
        return observation, next_state, *others


def _holding(first: np.dtype, second: np.dtype) -> np.dtype:
    """A dtype for the values of both."""
    with jax.numpy_dtype_promotion("standard"):
        return jax.dtypes.canonicalize_dtype(jnp.promote_types(first, second))


def _as_array(leaf: Any) -> Array:
    """With a dtype of its own, which a Python number lacks."""
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _unpacked(given: object, function: str, *parts: str) -> tuple[Any, ...]:
    if not isinstance(given, tuple | list) or len(given) != len(parts):
        raise ValueError(f"`{function}` must return {len(parts)} values: {', '.join(parts)}")
    return tuple(given)


def signal_key(signals: Mapping[str, object], name: str) -> str:
    """Names match whatever their case and underscores, as a CSV's headers do."""
    if name in signals:
        return name
    alike = [given for given in signals if column_key(str(given)) == column_key(name)]
    if len(alike) != 1:
        raise checks.unknown("signal of `step`:", name, signals)
    return alike[0]


def _signal(signals: Mapping[str, Any], name: str) -> Array:
    return _one_number(signals[signal_key(signals, name)], f"the signal {name!r}")


def _one_number(value: Any, what: str) -> Array:
    if math.prod(jnp.shape(value)) != 1:
        raise ValueError(f"{what} has shape {jnp.shape(value)}, but must be one number")
    return jnp.asarray(value, float).reshape(())


def require_alike(stepped: PyTree, first: PyTree, what: str) -> None:
    """What `step` gives must fit where `reset`'s was, with nothing lost."""
    found: object = jax.tree.structure(stepped)
    if found != (expected := jax.tree.structure(first)):
        raise ValueError(f"the {what} from `step` is {found}, but that from `reset` is {expected}")
    pairs = zip(jax.tree.leaves_with_path(stepped), jax.tree.leaves(first), strict=True)
    for (path, new), old in pairs:
        old = old if hasattr(old, "dtype") else jnp.asarray(old)
        is_rounded = jnp.issubdtype(new.dtype, jnp.inexact) and not jnp.issubdtype(
            old.dtype, jnp.inexact
        )
        if new.shape != old.shape or is_rounded:
            raise ValueError(
                f"the {what}{jax.tree_util.keystr(path)} from `step` is {new.dtype} of shape "
                f"{new.shape}, but that from `reset` is {old.dtype} of shape {old.shape}"
            )
