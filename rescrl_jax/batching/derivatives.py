"""Derivatives for tuned functions, which have none of their own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from rescrl_jax.aliases import PyTree

F = TypeVar("F", bound=Callable[..., Any])


def with_derivatives_of(plain: Callable[..., Any]) -> Callable[[F], F]:
    """Wherever the function is differentiated, `plain` runs in its place and gives its result."""

    def rule(inputs: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
        leaves, structure = jax.tree.flatten(inputs)
        varying = _varying(tangents)

        def of_the_varying(changed: dict[int, Array]) -> PyTree:
            merged = (changed.get(place, old) for place, old in enumerate(leaves))
            return plain(*jax.tree.unflatten(structure, merged))

        return jax.jvp(of_the_varying, ({i: leaves[i] for i in varying},), (varying,))

    return functools.partial(_with_rule, rule)


def closure_with_derivatives_of(plain: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """Likewise for two that close over traced values, which a rule sees only as arguments."""

    def call(*arguments: PyTree) -> PyTree:
        tuned, for_tuned = jax.closure_convert(lambda *given: function(*given), *arguments)
        twin, for_twin = jax.closure_convert(lambda *given: plain(*given), *arguments)
        decorate = with_derivatives_of(lambda given, _, closed: twin(*given, *closed))
        both = decorate(lambda given, closed, _: tuned(*given, *closed))
        return both(arguments, for_tuned, for_twin)

    return call


def without_derivatives(message: str) -> Callable[[F], F]:
    """The function may be part of a differentiated program, if nothing asks for its derivatives."""

    def decorate(function: F) -> F:
        def rule(inputs: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
            outputs = function(*lax.stop_gradient(inputs))
            change = sum(jnp.sum(tangent).astype(float) for tangent in _varying(tangents).values())

            def refused(leaf: Array) -> Any:
                if not jnp.issubdtype(leaf.dtype, jnp.floating):
                    return np.zeros(leaf.shape, jax.dtypes.float0)
                return _refusal.bind(jnp.full_like(leaf, change), message=message)

            return outputs, jax.tree.map(refused, outputs)

        return _with_rule(rule, function)

    return decorate


def changes_as(value: Array, smooth: Array) -> Array:
    """`value`, with the derivatives of `smooth` to every order."""
    return value + (smooth - lax.stop_gradient(smooth))


def _with_rule(rule: Callable[[PyTree, PyTree], Any], function: F) -> F:
    both = jax.custom_jvp(function)
    both.defjvp(rule, symbolic_zeros=True)
    return cast(F, both)


def _varying(tangents: PyTree) -> dict[int, Array]:
    """Those that are not known to be 0, by their place among the leaves."""
    return {
        place: tangent
        for place, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
    }


def _refuse(*_: object, message: str) -> NoReturn:
    raise NotImplementedError(message)


def _refuse_unless_zero(cotangent: object, _: object, *, message: str) -> Sequence[None]:
    return [None] if isinstance(cotangent, ad.Zero) else _refuse(message=message)


# A tangent that raises an error if it is ever computed, or if a cotangent flows back into it.
_refusal = Primitive("refusal")
_refusal.def_abstract_eval(lambda tangent, message: tangent)
_refusal.def_impl(_refuse)
mlir.register_lowering(_refusal, _refuse)
ad.deflinear2(_refusal, _refuse_unless_zero)
batching.defvectorized(_refusal)
