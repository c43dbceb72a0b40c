"""A step as scalar operations, written once for all the states.

While a step is translated, each of its arrays is a NumPy array of *codes*. A code is a node of the
graph and the state whose thread holds the value, its *owner*. A *uniform* value has no owner: every
thread of the run holds it. NumPy does each reshape and slice there and then, and equal nodes are
made only once. So arithmetic that treats all states alike leaves the nodes of one state.

States meet in a `reduce`, in a `solve`, or by reading what another has put in shared memory.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rescrl_jax.linalg.neighbours import Untranslatable

Codes = Any  # a NumPy array of int64
Kind = Literal["read", "constant", "compute", "reduce", "share", "solve"]
_MOST_NODES = 20_000  # past this, a kernel takes too long to compile

KEY = "u64"  # a random key's two words, the first one high
_C_TYPES = {
    "bool": "bool",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "i64",
    "uint64": "u64",
    "float32": "float",
    "float64": "double",
    "key<fry>": KEY,
}


class TooLong(Untranslatable):
    def __init__(self, operation: str | None = None) -> None:
        cause = f"the operation `{operation}`, which takes it to " if operation else ""
        super().__init__(f"{cause}over {_MOST_NODES:,} scalar operations")


def c_type(dtype: DTypeLike) -> str:
    if str(dtype) not in _C_TYPES:
        raise Untranslatable(f"numbers of type {dtype}")
    return _C_TYPES[str(dtype)]


class Node(NamedTuple):
    kind: Kind  # a "read" is repeated at each use, and a "constant" is read before the first step
    text: str  # C++, with {0}, {1}… for the arguments and {T} for the type
    type: str
    arguments: tuple[int, ...] = ()
    by_state: bool = False


class ResultType(NamedTuple):
    """What a translation rule is told of its operation's first result."""

    shape: tuple[int, ...]
    dtype: Any
    type: str  # in C++

    @property
    def is_real(self) -> bool:
        return self.type in ("float", "double")


class Input(NamedTuple):
    """An array in the kernel's memory. If it is by state, the state is its last axis there."""

    shape: tuple[int, ...]
    dtype: Any
    by_state: bool
    table: np.ndarray | None = None  # its values, if they are part of the step's code

    @property
    def entries(self) -> int:
        """For each state, if it is by state."""
        return math.prod(self.shape[self.by_state :])

    def subscript(self, entry: int) -> str:
        return f"[{entry} * STATES + state]" if self.by_state else f"[{entry}]"


class Graph:
    def __init__(self, states: int) -> None:
        """`states` is 0 if one thread owns a whole run, so that everything is uniform."""
        self.states = states
        self.nodes: list[Node] = []
        self.inputs: list[Input] = []
        self.input_of: dict[int, int] = {}  # by the node that reads it
        self._base = states + 1  # a code is node·base + owner, and state s is the owner s + 1
        self._numbers: dict[Node, int] = {}
        self._literals: dict[int, np.generic] = {}
        self._tables: dict[tuple[str, bytes], int] = {}

    def node(
        self,
        kind: Kind,
        text: str,
        type: str,
        arguments: tuple[int, ...] = (),
        *,
        by_state: bool = False,
    ) -> int:
        """The node's number. Equal nodes get the same one (value numbering)."""
        node = Node(kind, text, type, arguments, by_state)
        if node not in self._numbers:
            if len(self.nodes) == _MOST_NODES:
                raise TooLong
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def literal(self, values: ArrayLike) -> Codes:
        values = np.asarray(values)
        type = c_type(values.dtype)
        bits, where = np.unique(values.ravel().view(f"u{values.itemsize}"), return_inverse=True)
        nodes = []
        for pattern, value in zip(bits, bits.view(values.dtype), strict=True):
            text = f"{type}({value + 0 if type == 'bool' else value.item()})"
            if values.itemsize == 8 and type != "double" or not np.isfinite(value):
                text = f"bit_cast<{type}>({pattern}{'ull' if values.itemsize == 8 else 'u'})"
            nodes.append(self.node("read", text, type))
            self._literals[nodes[-1]] = value
        return np.array(nodes, np.int64)[where].reshape(values.shape) * self._base

    def known(self, x: Codes) -> np.ndarray | None:
        """The values, if all are literals."""
        if not np.size(x) or np.ravel(x)[0] // self._base not in self._literals:
            return None
        nodes, where = np.unique(np.ravel(x) // self._base, return_inverse=True)
        values = [self._literals.get(node) for node in nodes.tolist()]
        return None if None in values else np.array(values)[where].reshape(np.shape(x))

    def type_of(self, x: Codes) -> str:
        return self.nodes[np.ravel(x)[0] // self._base].type if np.size(x) else ""

    def argument(self, shape: tuple[int, ...], dtype: DTypeLike, is_carried: bool = False) -> Codes:
        """The next input. One that is carried from step to step is read from variables."""
        by_state = self.states > 0 and shape[:1] == (self.states,)
        nodes = self._read(Input(shape, dtype, by_state), is_carried).reshape(shape[by_state:])
        return self.spread(nodes) if by_state else nodes * self._base

    def _read(self, given: Input, is_carried: bool = False) -> np.ndarray:
        number = len(self.inputs)
        self.inputs.append(given)
        nodes = []
        kind: Kind = "read" if given.by_state or is_carried else "constant"
        for entry in range(given.entries):
            type = c_type(given.dtype)
            variable = f"c{number}_{entry}" + "[row]" * given.by_state
            text = variable if is_carried else f"{type}(in{number}{given.subscript(entry)})"
            nodes.append(self.node(kind, text, type, by_state=given.by_state))
            self.input_of[nodes[-1]] = number
        return np.array(nodes, np.int64)

    def spread(self, nodes: np.ndarray) -> Codes:
        """From one state's nodes to every state's codes, along a new first axis."""
        owned = [self.nodes[node].by_state for node in np.ravel(nodes).tolist()]
        owners = np.multiply.outer(np.arange(1, self._base), np.reshape(owned, np.shape(nodes)))
        return nodes * self._base + owners.astype(np.int64)

    def aligned(self, x: Codes) -> np.ndarray:
        """The inverse of `spread`: nodes that give each state its own part of the first axis."""
        columns = x.reshape(self.states, -1)
        nodes = columns // self._base
        foreign = self._is_foreign(columns).any(axis=0)
        if foreign.any():
            nodes[:, foreign] = self.uniform(columns[:, foreign])
        merged = nodes[0].copy()
        for column in np.flatnonzero((nodes != nodes[:1]).any(axis=0)):
            merged[column] = self._merged(nodes[:, column])
        return merged.reshape(x.shape[1:])

    def _is_foreign(self, x: Codes) -> np.ndarray:
        owners = x % self._base
        return (owners != 0) & (owners != np.arange(1, self._base).reshape(-1, *[1] * (x.ndim - 1)))

    def _merged(self, nodes: np.ndarray) -> int:
        """One node that equals, in each state, that state's node."""
        if (values := self.known(nodes * self._base)) is not None:
            return self._table(values)
        distinct, choices = np.unique(nodes, return_inverse=True)
        choice = self._table(choices.astype(np.int32))
        merged, *others = distinct.tolist()
        for number, other in enumerate(others, 1):
            text = f"{{0}} == {number} ? {{1}} : {{2}}"
            type = self.nodes[other].type
            merged = self.node("compute", text, type, (choice, other, merged), by_state=True)
        return merged

    def _table(self, values: np.ndarray) -> int:
        if (key := (values.dtype.name, values.tobytes())) not in self._tables:
            table = Input(values.shape, values.dtype, by_state=True, table=values)
            self._tables[key] = self._read(table).item()
        return self._tables[key]

    def uniform(self, x: Codes) -> np.ndarray:
        """Nodes with these values in every thread of the run."""
        codes, where = np.unique(np.ravel(x), return_inverse=True)
        nodes = []
        for node, owner in (divmod(code, self._base) for code in codes.tolist()):
            if owner:
                text = f"{{0}}[{owner - 1}]"
                nodes.append(
                    self.node("compute", text, self.nodes[node].type, (self._share(node),))
                )
            else:
                nodes.append(node)
        return np.array(nodes, np.int64)[where].reshape(np.shape(x))

    def _share(self, node: int) -> int:
        return self.node("share", "", f"Shared<{self.nodes[node].type}>", (node,))

    def shared(self, x: Codes) -> Codes:
        """The first axis, which is the state, as arrays that any thread of the run can index."""
        return np.vectorize(self._share, [np.int64])(self.aligned(x)) * self._base

    def state_axis(self, x: Codes) -> int | None:
        """The axis along which each value is held by the thread of that state, if any."""
        axes = [axis for axis, size in enumerate(np.shape(x)) if size == self.states > 0]
        if not axes or not (x % self._base).any():
            return None
        return next((a for a in axes if not self._is_foreign(np.moveaxis(x, a, 0)).any()), None)

    def compute(self, text: str, type: str, *arrays: Codes) -> Codes:
        """`text` of each element, as NumPy broadcasts them."""
        arrays = np.broadcast_arrays(*arrays)
        if (axis := self._working_axis(arrays)) is not None:
            operands = [self.aligned(np.moveaxis(x, axis, 0)) for x in arrays]
            return np.moveaxis(self.spread(self._computed(text, type, operands)), 0, axis)
        nodes, owners = np.divmod(np.stack(arrays), self._base)
        owner = owners.max(axis=0)
        if ((owners != 0) & (owners != owner)).any():
            nodes, owner = self.uniform(np.stack(arrays)), 0
        return np.asarray(self._computed(text, type, nodes) * self._base + owner)

    def _working_axis(self, arrays: Sequence[Codes]) -> int | None:
        """The state axis of the operand that would cost most to share. The others follow it."""
        axes = [(x, axis) for x in arrays if (axis := self.state_axis(x)) is not None]
        if axes:
            distinct_nodes = [len(np.unique(x.take(0, axis) // self._base)) for x, axis in axes]
            _, costliest_axis = axes[np.argmax(distinct_nodes)]
            return costliest_axis
        if not self.states or arrays[0].shape[:1] != (self.states,):
            return None
        return 0 if any((x != x[:1]).any() and self.known(x) is not None for x in arrays) else None

    def _computed(
        self, text: str, type: str, operands: Sequence[np.ndarray] | np.ndarray
    ) -> np.ndarray:
        results = []
        for arguments in zip(*(np.ravel(nodes).tolist() for nodes in operands), strict=True):
            by_state = any(self.nodes[n].by_state for n in arguments)
            results.append(self.node("compute", text, type, arguments, by_state=by_state))
        return np.array(results, np.int64).reshape(np.shape(operands[0]))

    def reduce(self, text: str, identity: np.ndarray, x: Codes, axes: Sequence[int]) -> Codes:
        """Combine along the axes. Each thread does its own part first."""
        type = c_type(identity.dtype)
        start = self.literal(identity)
        state_axis = self.state_axis(x)
        x = np.moveaxis(x, sorted(axes, key=lambda axis: axis == state_axis), range(len(axes)))
        for _ in axes:
            if self.state_axis(x) == 0:
                across_states = np.vectorize(
                    lambda n: self.node("reduce", text, type, (int(n), int(start) // self._base)),
                    [np.int64],
                )
                x = np.asarray(across_states(self.aligned(x)) * self._base)
            elif len(x):
                x = np.asarray(functools.reduce(functools.partial(self.compute, text, type), x))
            else:
                x = np.broadcast_to(start, x.shape[1:])
        return x

    def solve(self, chain: Codes, columns: Codes, rhs: Codes, transpose: bool) -> Codes:
        """See `solve` in `group.h`. Its node's text holds that function's template arguments."""
        arguments = tuple(node for x in (chain, columns, rhs) for node in self.aligned(x).tolist())
        type = self.type_of(rhs)
        sides = rhs.shape[1]
        text = f"{int(transpose)}, {chain.shape[1]}, {sides}"
        solve = self.node("solve", text, type, arguments)
        reads = [
            self.node("read", f"x{solve}[{k}][row]", type, (solve,), by_state=True)
            for k in range(sides)
        ]
        return self.spread(np.array(reads, np.int64))
