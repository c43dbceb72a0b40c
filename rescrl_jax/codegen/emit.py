"""Tracing a step, and printing its graph as the body of a CUDA kernel.

The loop of steps is cut into *phases*. In each, a thread computes the uniform values and then goes
through its states. Between two phases the run's threads do collectives: reductions,
writes to shared memory and solves.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import Array

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.switch import kernels_as
from rescrl_jax.codegen.graph import Graph, Input, Node
from rescrl_jax.codegen.translate import evaluate
from rescrl_jax.linalg.neighbours import WARP, Layout, Untranslatable

_COLLECTIVES = ("reduce", "share", "solve")
_SHARED_BYTES = 48 * 1024  # that any GPU gives a block
_LOCAL_BYTES = 24 * 1024  # for a thread. The driver sets this aside for all that the GPU can hold
# Without the barrier, the states' constants are loaded before the loop, only to be spilled.
_LOOP = """#pragma unroll 1
for (int left = count; left > 0; --left) {
asm volatile("" ::: "memory");"""


@dataclass(frozen=True, eq=False)
class Translation:
    layout: Layout
    inputs: dict[int, Input]  # those that it reads, by their number among the leaves, then tables
    carried: range  # the numbers of those that it also gives back
    body: str  # which reads the pointers in0, in1… and writes those named out


class _Carried(NamedTuple):
    """One loop-carried scalar."""

    input: int
    entry: int
    old: int  # the node that reads its variable
    new: int


def translated(
    step: Callable[[PyTree, PyTree], PyTree],
    layout: Layout,
    order: Array | None,
    constants: PyTree,
    carry: PyTree,
) -> Translation:
    """`carry = step(constants, carry)` for one run. Only the arrays' shapes and types are read."""
    if layout.reach > WARP:
        raise Untranslatable(f"a band that is wider than {WARP}")
    leaves, tree = jax.tree.flatten((order, constants, carry))
    try:
        with kernels_as("traced"):
            flat = jax.jit(lambda *arrays: step(*jax.tree.unflatten(tree, arrays)[1:]))
            closed = flat.trace(*leaves).lojax.jaxpr
    except Exception as error:  # if the step itself is at fault, XLA's path raises that again
        cause = str(error).strip().partition("\n")[0]
        raise Untranslatable(f"an error in tracing it ({cause})") from error
    graph = Graph(layout.states)
    avals = closed.in_avals
    carried = range(len(avals) - len(jax.tree.leaves(carry)), len(avals))
    types_before = [(avals[i].shape, avals[i].dtype) for i in carried]
    types_after = [(aval.shape, aval.dtype) for aval in closed.out_avals]
    if types_after != types_before:
        raise Untranslatable("a state whose shapes or types change")
    arguments = [
        graph.argument(aval.shape, aval.dtype, is_carried=i in carried)
        for i, aval in enumerate(avals)
    ]
    results = []
    for i, output in zip(carried, evaluate(graph, closed, arguments), strict=True):
        nodes_of = graph.aligned if graph.inputs[i].by_state else graph.uniform
        old_nodes = nodes_of(arguments[i]).ravel().tolist()
        new_nodes = nodes_of(output).ravel().tolist()
        for entry, (old, new) in enumerate(zip(old_nodes, new_nodes, strict=True)):
            results.append(_Carried(i, entry, old, new))
    printer = _Printer(graph, layout, results, ordered=order is not None)
    used = {graph.input_of[n] for n in printer.phase if n in graph.input_of}
    used.update(carried)
    if order is not None:
        used.add(0)  # the order is the first leaf, and the printer reads it with no node
    return Translation(layout, {i: graph.inputs[i] for i in sorted(used)}, carried, printer.body())


def _schedule(nodes: list[Node], results: list[_Carried]) -> tuple[dict[int, int], dict[int, int]]:
    """For each live node, the phase that makes it and the last phase that uses it."""
    live = {variable.new for variable in results}
    for n in reversed(range(len(nodes))):
        if n in live:
            live.update(nodes[n].arguments)
    phase: dict[int, int] = {}
    for n in sorted(live):
        ready = max((phase[argument] for argument in nodes[n].arguments), default=0)
        phase[n] = ready + (nodes[n].kind in _COLLECTIVES)
    # A variable that the step reads changes only at its end.
    uses = defaultdict(set)
    last = max(phase.values(), default=0)
    for variable in results:
        uses[variable.new].add(last if variable.old in live else phase[variable.new])
    # Per-state arithmetic is sunk to its first use, so that little is live between phases.
    for n in sorted(live, reverse=True):
        if nodes[n].kind == "compute" and nodes[n].by_state:
            phase[n] = min(uses[n])
        for argument in nodes[n].arguments:
            uses[argument].add(phase[n] - (nodes[n].kind in _COLLECTIVES))
    return phase, {n: max(phases) for n, phases in uses.items()}


class _Phase:
    def __init__(self) -> None:
        self.before: list[str] = []
        self.by_state: list[str] = []
        self.after: list[str] = []


class _Printer:
    def __init__(
        self, graph: Graph, layout: Layout, results: list[_Carried], ordered: bool
    ) -> None:
        self.graph = graph
        self.layout = layout
        self.results = results
        self.state = "in0[g.position(row)]" if ordered else "g.position(row)"
        self.phase, self.last_use = _schedule(graph.nodes, results)
        self.start, self.end = _Phase(), _Phase()
        self.phases = [_Phase() for _ in range(1 + max(self.phase.values(), default=0))]
        self.shared_bytes = self.local_bytes = 0

    def body(self) -> str:
        for n in self.phase:
            if (node := self.graph.nodes[n]).kind != "read":
                phase_number = self.phase[n] - (node.kind in _COLLECTIVES)
                names = [self._name(argument, phase_number) for argument in node.arguments]
                getattr(self, f"_{node.kind}")(n, node, names, self.phases[phase_number])
        self._carry()
        if self.shared_bytes > _SHARED_BYTES or self.local_bytes > _LOCAL_BYTES:
            raise Untranslatable("a run that is too large for its threads' memory")
        loop = [_LOOP, *map(self._lines, self.phases), "}", "if (!is_wanted) return;"]
        return "\n".join([self._lines(self.start), *loop, self._lines(self.end)])

    def _lines(self, phase: _Phase) -> str:
        row_loop = ["EACH_ROW {", f"const int state = {self.state};", *phase.by_state, "}"]
        return "\n".join([*phase.before, *(row_loop if phase.by_state else []), *phase.after])

    def _name(self, n: int, phase_number: int) -> str:
        node = self.graph.nodes[n]
        if node.kind == "read":
            return node.text
        return f"kept{n}[row]" if node.by_state and self.phase[n] < phase_number else f"v{n}"

    def _for_each_row(self, type: str, name: str, count: int | None = None) -> str:
        self.local_bytes += _size(type) * self.layout.rows * (count or 1)
        return f"{type} {name}{f'[{count}]' if count else ''}[ROWS];"

    def _constant(self, n: int, node: Node, names: list[str], phase: _Phase) -> None:
        self.start.before.append(f"const {node.type} v{n} = {node.text};")

    def _compute(self, n: int, node: Node, names: list[str], phase: _Phase) -> None:
        line = f"const {node.type} v{n} = {node.text.format(*names, T=node.type)};"
        (phase.by_state if node.by_state else phase.before).append(line)
        if node.by_state and self.last_use[n] > self.phase[n]:
            phase.before.append(self._for_each_row(node.type, f"kept{n}"))
            phase.by_state.append(f"kept{n}[row] = v{n};")

    def _reduce(self, n: int, node: Node, names: list[str], phase: _Phase) -> None:
        type = node.type
        combined = node.text.format
        phase.before.append(f"{type} v{n} = {names[1]};")
        phase.by_state.append(f"if (g.owns(row)) v{n} = {combined(f'v{n}', names[0])};")
        function = f"[]({type} a, {type} b) {{ return {combined('a', 'b')}; }}"
        phase.after.append(f"v{n} = g.reduce(v{n}, {function});")

    def _share(self, n: int, node: Node, names: list[str], phase: _Phase) -> None:
        type = self.graph.nodes[node.arguments[0]].type
        layout = self.layout
        self.shared_bytes += _size(type) * (WARP // layout.threads) * layout.states
        self.start.before.append(f"__shared__ {type} shared{n}[GROUPS][STATES];")
        self.start.before.append(f"auto& v{n} = shared{n}[g.number];")
        phase.by_state.append(f"if (g.owns(row)) v{n}[state] = {names[0]};")
        for lines in (phase.before, phase.after):  # first for the last step's readers
            if "__syncwarp();" not in lines:
                lines.append("__syncwarp();")

    def _solve(self, n: int, node: Node, names: list[str], phase: _Phase) -> None:
        _, count, sides = map(int, node.text.split(","))
        arrays = {"chain": (node.type, count), "columns": ("int", count), "x": (node.type, sides)}
        elements = []
        for name, (type, size) in arrays.items():
            phase.before.append(self._for_each_row(type, f"{name}{n}", size))
            elements += [f"{name}{n}[{i}][row]" for i in range(size)]
        phase.by_state += [
            f"{element} = {name};" for element, name in zip(elements, names, strict=True)
        ]
        phase.after.append(f"solve<{node.text}>(g, chain{n}, columns{n}, x{n});")
        # What `solve` itself declares.
        layout = self.layout
        size = _size(node.type)
        self.shared_bytes += size * WARP * layout.threads
        self.local_bytes += size * layout.rows * min(layout.reach, layout.threads)

    def _carry(self) -> None:
        """Load each loop-carried variable, update it in every step, and store it."""
        updates = []
        for i, entry, old, new in self.results:
            _, variable, type, _, by_state = self.graph.nodes[old]
            name = variable.removesuffix("[row]")
            subscript = self.graph.inputs[i].subscript(entry)
            phase_number = len(self.phases) - 1 if old in self.phase else self.phase[new]
            prologue, body, epilogue = (
                phase.by_state if by_state else phase.after
                for phase in (self.start, self.phases[phase_number], self.end)
            )
            declaration = self._for_each_row(type, name) if by_state else f"{type} {name};"
            self.start.before.append(declaration)
            prologue.append(f"{variable} = in{i}{subscript};")
            # Through a temporary, since a variable's new value may be another's old one.
            body.append(f"const {type} new_{name} = {self._name(new, phase_number)};")
            updates.append((body, f"{variable} = new_{name};"))
            is_writer = "g.owns(row)" if by_state else "!g.lane"
            epilogue.append(f"if ({is_writer}) out{i}{subscript} = {variable};")
        for body, assignment in updates:
            body.append(assignment)


def _size(type: str) -> int:
    return 4 if type in ("bool", "int", "unsigned", "float") else 8
