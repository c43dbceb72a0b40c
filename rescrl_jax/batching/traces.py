"""What a function computes, read from its jaxpr, constants included.

Neither a jaxpr's printed form nor its StableHLO will do: both can leave out the arrays that the
function closes over.
"""

import functools
import hashlib
import sys
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Primitive, Var

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.cache import digest

# The packages whose code a stored program's key covers, by their version or their source.
_COVERED = ("jax", "rescrl_jax")
_COVERED_FOLDERS = (f"{Path(jax.__file__).parent}/", f"{Path(__file__).parents[1]}/")


class Buffer(NamedTuple):
    """From JAX 0.12.1 a compiled program may read such an array in place, and see it change."""

    array: weakref.ref[np.ndarray]
    contents: bytes

    def has_changed(self) -> bool:
        return (array := self.array()) is not None and _hashed(array) != self.contents


class Trace:
    """Equal for functions that compute the same thing. Only the inputs' shapes are read.

    Attributes:
        reads_tracers: the function has closed over a value that JAX is tracing.
        has_custom_derivatives: it has a user's rule for differentiation, which is not traced.
        buffers: the NumPy arrays that hold its constants.
    """

    def __init__(self, function: Callable[..., Any], *inputs: PyTree) -> None:
        describer = _Describer()
        self._description = describer.program(
            jax.make_jaxpr(lambda *given: function(*given))(*inputs)
        )
        self.reads_tracers = describer.reads_tracers
        self.has_custom_derivatives = describer.has_custom_derivatives
        self.buffers = describer.buffers
        self._has_hidden_code = describer.has_hidden_code

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and self._description == other._description

    def __hash__(self) -> int:
        return hash(self._description)

    @functools.cached_property
    def digest(self) -> str | None:
        """Equal in every process. None if the results depend on something that no trace shows."""
        if self.reads_tracers or self._has_hidden_code:
            return None
        text = repr(self._description)
        return None if " at 0x" in text else digest(text)

    def __repr__(self) -> str:
        """Its digest, or else its address, which keeps a program from being stored."""
        return self.digest or super().__repr__()


@dataclass(frozen=True)
class _Function:
    """An operation's parameter that is compared within a process, and left out of the digest."""

    function: Hashable = field(repr=False)


class _Describer:
    """Describes a jaxpr as nested tuples, with numbers for its variables."""

    def __init__(self) -> None:
        self.reads_tracers = False
        self.has_custom_derivatives = False
        self.has_hidden_code = False
        self.buffers: dict[int, Buffer] = {}  # by the array's id

    def program(self, program: Any) -> Hashable:
        jaxpr = getattr(program, "jaxpr", program)
        numbers: dict[Var, int] = {}

        def named(atom: Var | Literal) -> Hashable:
            if isinstance(atom, Literal):
                return self._contents(atom.val), atom.aval
            return numbers.setdefault(atom, len(numbers)), atom.aval

        return (
            tuple(map(self._contents, getattr(program, "consts", ()))),
            tuple(map(named, (*jaxpr.constvars, *jaxpr.invars))),
            tuple(
                (self._operation(equation), *map(named, (*equation.invars, *equation.outvars)))
                for equation in jaxpr.eqns
            ),
            tuple(map(named, jaxpr.outvars)),
        )

    def _operation(self, equation: JaxprEqn) -> Hashable:
        primitive = equation.primitive
        name = primitive.name
        callback = getattr(equation.params.get("callback"), "callback_func", None)
        if getattr(callback, "is_described", False):
            return primitive
        # A callback with no results, such as a print, cannot change an answer.
        calls_out = bool(equation.outvars) and name.endswith(("callback", "ffi_call"))
        self.has_hidden_code |= calls_out or not _is_covered(primitive)
        if name == "custom_vmap_call" and _package_of(equation.params["rule"]) != "rescrl_jax":
            self.has_hidden_code = True
            return object()  # it equals nothing, as the rule is traced only once there is a batch
        params = dict(equation.params)
        if name == "jit":
            del params["name"]
        leaves, structure = jax.tree.flatten(params)
        if not name.startswith("custom_"):
            return primitive, structure, *map(self._parameter, leaves)
        # Besides jaxprs, these hold rules for differentiation or batching, new at every trace.
        jaxprs = [leaf for leaf in leaves if hasattr(leaf, "eqns")]
        self.has_custom_derivatives |= not all(map(_is_from_covered_source, jaxprs))
        return primitive, *map(self.program, jaxprs)

    def _parameter(self, value: Any) -> Hashable:
        if hasattr(value, "eqns"):
            return self.program(value)
        if isinstance(value, np.ndarray):
            return self._contents(value), value.shape, value.dtype
        return _Function(value) if callable(value) and not isinstance(value, type) else value

    def _contents(self, constant: object) -> Hashable:
        if isinstance(constant, jax.core.Tracer | jax.Ref):
            self.reads_tracers = True
            return object()  # its value is unknown, so it equals nothing
        if isinstance(constant, jax.Array) and jnp.issubdtype(constant.dtype, jax.dtypes.prng_key):
            with jax.core.eval_context():
                constant = jax.random.key_data(constant)
        if isinstance(constant, np.ndarray) and constant.ndim:
            owner = constant
            while isinstance(owner.base, np.ndarray):
                owner = owner.base
            if id(owner) not in self.buffers:
                self.buffers[id(owner)] = Buffer(weakref.ref(owner), _hashed(owner))
        return _hashed(constant)


def _hashed(array: object) -> bytes:
    return hashlib.sha256(np.asarray(array).tobytes()).digest()


def _package_of(function: object) -> str:
    return str(getattr(function, "__module__", "")).partition(".")[0]


def _is_from_covered_source(program: Any) -> bool:
    source = getattr(program, "jaxpr", program).debug_info.func_src_info
    return any(folder in source for folder in _COVERED_FOLDERS)


_COVERED_PRIMITIVES: set[Primitive] = set()


def _is_covered(primitive: Primitive) -> bool:
    """Whether JAX or this package defines it. Anyone else's has rules that may change unseen."""
    if primitive not in _COVERED_PRIMITIVES:  # its module may have been imported since
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in _COVERED:
                members = vars(module).values()
                _COVERED_PRIMITIVES.update(m for m in members if issubclass(type(m), Primitive))
    return primitive in _COVERED_PRIMITIVES
