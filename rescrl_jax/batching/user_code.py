"""Recognising users' code by what it traces to, constants included.

JAX finds a compiled program by the identity of functions and classes. So it would run an old
program after a variable that a function reads has changed, and compile again for an equal function
that is a new object. Code is therefore traced at every call, and known by the result alone.
"""

import contextlib
import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.cache import digest
from rescrl_jax.batching.stored import stored_jit
from rescrl_jax.batching.switch import is_tuned, kernels_as

if TYPE_CHECKING:
    from jax.extend.core import ClosedJaxpr


class Trace:
    """What a function computes, as a key. Only the inputs' shapes are read."""

    def __init__(self, function: Callable[..., Any], *inputs: PyTree) -> None:
        program = jax.make_jaxpr(lambda *inputs: function(*inputs))(*inputs)
        self._description = _described(program)
        is_known = not any(isinstance(const, jax.core.Tracer | jax.Ref) for const in program.consts)
        self._program = program if is_known else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and self._description == other._description

    def __hash__(self) -> int:
        return hash(self._description)

    def __repr__(self) -> str:
        """A digest of its StableHLO, which is equal in every process, or else its address."""
        if self._program is not None:
            platforms = sorted({"cpu", jax.export.default_export_platform()})
            inputs = [
                jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self._program.in_avals
            ]
            # A callback cannot be lowered for two platforms, and is never stored anyway.
            with kernels_as("xla"), contextlib.suppress(NotImplementedError, ValueError):
                traced = jax.jit(jaxpr_as_fun(self._program), keep_unused=True).trace(*inputs)
                return digest(traced.lower(lowering_platforms=tuple(platforms)).as_text())
        return super().__repr__()


def lowered_text(function: Callable[..., Any], *inputs: PyTree, keep_unused: bool = False) -> str:
    """The function's StableHLO. It is slower to make than a `Trace`, but equal in every process."""
    # Never with an emulated kernel.
    with kernels_as("tuned" if is_tuned() else "reference"):
        traced = jax.jit(lambda *inputs: function(*inputs), keep_unused=keep_unused).trace(*inputs)
        return traced.lower(lowering_platforms=("cpu",)).as_text()


def _described(program: "ClosedJaxpr | Jaxpr") -> Hashable:
    """A jaxpr with numbers for its variables. Its printed form would leave constants out."""
    jaxpr: Any = getattr(program, "jaxpr", program)
    numbers: dict[Var, int] = {}

    def named(atom: Var | Literal) -> Hashable:
        if isinstance(atom, Literal):
            return _contents(atom.val), atom.aval
        return numbers.setdefault(atom, len(numbers)), atom.aval

    def operation(equation: JaxprEqn) -> Hashable:
        params, structure = jax.tree.flatten(equation.params)
        # Besides jaxprs, these hold rules for differentiation or batching, new at every trace.
        if equation.primitive.name.startswith("custom_"):
            params, structure = [param for param in params if hasattr(param, "eqns")], None
        params = [_described(param) if hasattr(param, "eqns") else param for param in params]
        atoms = map(named, (*equation.invars, *equation.outvars))
        return equation.primitive, structure, tuple(params), tuple(atoms)

    return (
        tuple(map(_contents, getattr(program, "consts", ()))),
        tuple(map(named, (*jaxpr.constvars, *jaxpr.invars))),
        tuple(map(operation, jaxpr.eqns)),
        tuple(map(named, jaxpr.outvars)),
    )


def _contents(constant: object) -> Hashable:
    if isinstance(constant, jax.core.Tracer | jax.Ref):
        return object()  # its value is unknown, so it equals nothing
    if isinstance(constant, jax.Array) and jnp.issubdtype(constant.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            constant = jax.random.key_data(constant)
    return hashlib.sha256(np.asarray(constant).tobytes()).digest()


class Code:
    """The one object for a key. It holds the latest functions that were seen to trace to it."""

    structure: Any
    key: Hashable

    @functools.cached_property
    def _text(self) -> str:
        return repr(self.key)

    def __repr__(self) -> str:
        """What a stored program knows it by."""
        return self._text


def reads_tracers(key: object) -> bool:
    """Whether any function in this key has closed over a value that JAX is tracing."""
    if isinstance(key, Code):
        return reads_tracers(key.key)
    if isinstance(key, tuple):
        return any(map(reads_tracers, key))
    return isinstance(key, Trace) and key._program is None


_KNOWN: weakref.WeakValueDictionary[Hashable, Code] = weakref.WeakValueDictionary()


@jax.tree_util.register_pytree_node_class
class Recognised:
    """A pytree that JAX knows by a key, in place of its classes and static fields."""

    def __init__(self, code: Code, leaves: Iterable[object]) -> None:
        self.code = code
        self._leaves = tuple(leaves)

    @property
    def tree(self) -> PyTree:
        return jax.tree.unflatten(self.code.structure, self._leaves)

    @classmethod
    def of(cls, tree: PyTree, key: object) -> "Recognised":
        leaves, structure = jax.tree.flatten_with_path(tree)
        full_key = key, *(path for path, _ in leaves)
        code = _KNOWN.setdefault(full_key, Code())
        code.structure = structure
        code.key = full_key
        return cls(code, (leaf for _, leaf in leaves))

    def tree_flatten(self) -> tuple[tuple[Any, ...], Code]:
        return self._leaves, self.code

    @classmethod
    def tree_unflatten(cls, code: Code, leaves: Iterable[object]) -> "Recognised":
        return cls(code, leaves)


@functools.lru_cache(maxsize=256)
def compiled_for(code: Code, function: Callable[..., Any], *fixed: Hashable) -> Callable[..., Any]:
    """`function` under `stored_jit`, with its first arguments fixed.

    Each piece of code has its own, so that the programs of old edits are freed.
    """
    return stored_jit(function, *fixed)
