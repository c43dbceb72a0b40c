"""Validation of users' numbers and names. Traced values cannot be checked, and pass."""

import difflib
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import scipy.sparse
from jax.core import Tracer
from numpy.typing import ArrayLike

from rescrl_jax.aliases import AnyArray

# Tolerance on a distribution's sum. It accepts rounded values, such as 0.3333 three times.
ROUNDING = 1.0001e-4
# Negative probabilities down to this are treated as 0: `1 - sum` in float32 can produce them.
BELOW_ZERO = 1e-6


def is_traced(value: object) -> bool:
    # JAX would sort a dict's keys, and labels such as 1 and "best" have no order.
    return any(
        is_traced(list(leaf.values())) if isinstance(leaf, dict) else isinstance(leaf, Tracer)
        for leaf in jax.tree.leaves(value, is_leaf=lambda node: isinstance(node, dict))
    )


def is_unchanged(given: object, present: ArrayLike) -> bool:
    """Whether these are known to be the same numbers, in the same shape."""
    if is_traced((given, present)) or scipy.sparse.issparse(given):
        return given is present
    try:
        return bool(np.array_equal(np.asarray(given, np.float64), present))
    except (TypeError, ValueError):
        return False


def array_module(*values: object) -> Any:
    """NumPy where possible, because JAX would round float64 data to its current precision."""
    has_jax_array = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values))
    return jax.numpy if has_jax_array else np


def as_floats(value: Any, what: str) -> Any:
    if is_traced(value):
        return jax.numpy.asarray(value, float)
    if scipy.sparse.issparse(value):
        raise ValueError(f"{what} cannot be a sparse matrix of shape {value.shape}")
    try:
        if value is None or np.iscomplexobj(value):
            raise TypeError(f"got {value!r:.40}")
        return np.asarray(value, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} must be real numbers in a regular array: {error}") from None


def dense_if(value: Any, *shapes: tuple[int, ...]) -> Any:
    """A sparse array as a dense one, if it has one of these shapes. A vector may be 2-D."""
    if scipy.sparse.issparse(value):
        for shape in shapes:
            if value.shape in (shape, (1, *shape), (*shape, 1)):
                return value.toarray().reshape(shape)
    return value


def without_negative_dust(probabilities: AnyArray) -> Any:
    """The probabilities, with negative rounding errors set to 0."""
    if is_traced(probabilities):
        return probabilities
    return np.where((probabilities < 0) & (probabilities >= -BELOW_ZERO), 0.0, probabilities)


def require(holds: ArrayLike, array: ArrayLike, what: str, rule: str) -> None:
    """Raise ValueError at the first entry of `array` for which `holds` is false."""
    if is_traced(holds) or np.all(holds):
        return
    if is_traced(array):  # by jax.grad alone, which knows the values
        array = jax.lax.stop_gradient(array)
    index = np.unravel_index(np.argmin(holds), np.shape(holds))
    place = f"[{', '.join(map(str, index))}]" if index else ""
    raise ValueError(f"{what}{place} is {np.asarray(array)[index]:g}, but must be {rule}")


def finite(value: object, what: str) -> Any:
    array = as_floats(value, what)
    require(array_module(array).isfinite(array), array, what, "finite")
    return array


def non_negative(value: object, what: str) -> Any:
    array = finite(value, what)
    require(array >= 0, array, what, "0 or more")
    return array


def positive(value: object, what: str) -> Any:
    array = finite(value, what)
    require(array > 0, array, what, "more than 0")
    return array


def single(array: AnyArray, what: str) -> Any:
    if array.ndim:
        raise ValueError(f"{what} must be one number, but has shape {array.shape}")
    return array


def discount(value: object) -> Any:
    array = single(as_floats(value, "discount"), "discount")
    require((array >= 0) & (array <= 1), array, "discount", "in [0, 1]")
    return array


def whole(value: Any, what: str, least: int = 0, most: int = 2**31 - 1) -> int:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and least <= value <= most and value == int(value)):
        raise ValueError(f"{what} is {value!r}, but must be a whole number from {least} to {most}")
    return int(value)


def distribution(value: object, what: str, shape: tuple[int, ...]) -> Any:
    """Probabilities along the last axis, renormalised if they were rounded."""
    array = as_floats(dense_if(value, shape), what)
    array = non_negative(without_negative_dust(array), what)
    if array.shape != shape:
        raise ValueError(f"{what} has shape {array.shape}, but must have shape {shape}")
    if is_traced(array):
        return array
    sums = array.sum(-1)
    require(abs(sums - 1) <= ROUNDING, sums, f"the sum of {what}", "1")
    return array / renormaliser(sums)[..., None]


def renormaliser(sums: np.ndarray) -> np.ndarray:
    """The divisor for renormalising. It is 1 for sums very near 1, so saved data loads exactly."""
    return np.where((abs(sums - 1) < 1e-14) | (sums == 0), 1.0, sums)


def unknown(kind: str, name: object, known: Iterable[object]) -> ValueError:
    """The error for a mistyped name."""
    choices = [str(choice) for choice in known]
    close = difflib.get_close_matches(str(name), choices[:10_000], n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    listed = ", ".join(map(repr, choices[:20])) + (", …" if len(choices) > 20 else "")
    return ValueError(f"unknown {kind} {name!r}.{hint} Choose from: {listed or 'there are none'}")


def require_key(key: object) -> None:
    if isinstance(key, numbers.Number):
        raise ValueError(f"key must be a JAX key: pass jax.random.key({key})")


def for_each(value: object, names: Sequence[str], what: str, kind: str = "value") -> Any:
    """One number for all the constraints or one for each, in order or by name. All are ≥ 0."""
    if isinstance(value := with_names(value), Mapping):
        given = by_constraint(value, names, what)
        if missing := [name for name in names if name not in value]:
            raise ValueError(f"{what} has no {kind} for {missing[0]!r}")
        value = [given[i] for i in range(len(names))]
    array = non_negative(value, what)
    if array.shape not in ((), (len(names),)):
        raise ValueError(
            f"{what} has shape {array.shape}, but must be one number, or one for each of the "
            f"{len(names)} constraints. To try several, use sweep(..., over={{{what!r}: ...}})."
        )
    return array


def is_default_index(index: Any) -> bool:
    """Whether this is pandas' default RangeIndex."""
    return type(index).__name__ == "RangeIndex" and (index.start, index.step) == (0, 1)


def with_names(values: Any) -> Any:
    """A DataArray by constraint, or a Series by name, as a dict. Anything else is unchanged."""
    if getattr(values, "dims", None) == ("constraint",) and "constraint" in values.coords:
        values = values.to_series()
    if hasattr(values, "iloc") and values.ndim == 1 and values.index.inferred_type == "string":
        return values.to_dict()
    return values


def by_constraint(values: Any, names: Sequence[str], what: str) -> dict[int, Any]:
    """Values given by constraint name, or one for each constraint, keyed by position."""
    if isinstance(values := with_names(values), Mapping):
        for name in values:
            if name not in names:
                raise unknown(f"constraint in {what}:", name, names)
        return {names.index(name): value for name, value in values.items()}
    if not isinstance(values, list | tuple) and np.ndim(values) == 0:
        values = [values]
    if len(values) != len(names):
        raise ValueError(
            f"{what} has {len(values)} entries, but the problem has {len(names)} constraints"
        )
    return dict(enumerate(values))


def refuse_missing_table(policy: object) -> None:
    if not is_traced(policy) and np.isnan(as_floats(policy, "policy")).all():
        raise ValueError(
            "the policy is all NaN. With the status NEEDS_MIXTURE, the optimum needs a mixture of "
            "policies: sample one policy from solution.mixture and follow it throughout"
        )
