"""Tracing a step, and printing its graph as the body of a CUDA kernel.

The loop of steps is cut into *phases*. In each, a thread computes the uniform values and then goes
through its states. Between two phases the run's threads act together.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from rescrl_jax.batching.switch import kernels_as
from rescrl_jax.codegen.graph import Graph, Input, Node, Untranslatable
from rescrl_jax.codegen.neighbours import WARP, Layout
from rescrl_jax.codegen.translate import evaluate

_TOGETHER = ("reduce", "share", "solve")
_SHARED_BYTES = 48 * 1024  # that any card gives a block
_LOCAL_BYTES = 24 * 1024  # for a thread. The driver sets this aside for all that the card can hold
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
    """One number that goes from step to step."""

    input: int
    entry: int
    old: int  # the node that reads its variable
    new: int


def translated(
    step: Callable[[Any, Any], Any], layout: Layout, order: Any, constants: Any, carry: Any
) -> Translation:
    """`carry = step(constants, carry)` for one run. Only the arrays' shapes and types are read."""
    if layout.reach > WARP:
        raise Untranslatable(f"a band that is wider than {WARP}")
    leaves, tree = jax.tree.flatten((order, constants, carry))
    try:
        with kernels_as("traced"):
            flat = jax.jit(lambda *own: step(*jax.tree.unflatten(tree, own)[1:]))
            closed = flat.trace(*leaves).lojax.jaxpr
    except Exception as error:  # if the step itself is at fault, XLA's path raises that again
        cause = str(error).strip().partition("\n")[0]
        raise Untranslatable(f"an error in tracing it ({cause})") from error
    graph, kinds = Graph(layout.states), closed.in_avals
    carried = range(len(kinds) - len(jax.tree.leaves(carry)), len(kinds))
    if [(x.shape, x.dtype) for x in closed.out_avals] != [
        (kinds[i].shape, kinds[i].dtype) for i in carried
    ]:
        raise Untranslatable("a state whose shapes or types change")
    given = [graph.argument(x.shape, x.dtype, i in carried) for i, x in enumerate(kinds)]
    results = []
    for i, new in zip(carried, evaluate(graph, closed, given), strict=True):
        nodes_of = graph.aligned if graph.inputs[i].by_state else graph.uniform
        pairs = zip(*(nodes_of(x).ravel().tolist() for x in (given[i], new)), strict=True)
        results += [_Carried(i, entry, *pair) for entry, pair in enumerate(pairs)]
    printer = _Printer(graph, layout, results, order is not None)
    used = {graph.input_of[n] for n in printer.phase if n in graph.input_of}
    used |= {*carried} | ({0} if order is not None else set())
    return Translation(layout, {i: graph.inputs[i] for i in sorted(used)}, carried, printer.body())


def _schedule(nodes: list[Node], results: list[_Carried]) -> tuple[dict[int, int], dict[int, int]]:
    """For each node that matters, the phase that makes it and the last phase that uses it."""
    live = {own.new for own in results}
    for n in reversed(range(len(nodes))):
        live.update(nodes[n].arguments if n in live else ())
    phase: dict[int, int] = {}
    for n in sorted(live):
        ready = max((phase[argument] for argument in nodes[n].arguments), default=0)
        phase[n] = ready + (nodes[n].kind in _TOGETHER)
    # A variable that the step reads changes only at its end.
    uses, last = defaultdict(set), max(phase.values(), default=0)
    for own in results:
        uses[own.new].add(last if own.old in live else phase[own.new])
    # A state's own arithmetic is put off until it is needed, so that little is kept between phases.
    for n in sorted(live, reverse=True):
        if nodes[n].kind == "compute" and nodes[n].by_state:
            phase[n] = min(uses[n])
        for argument in nodes[n].arguments:
            uses[argument].add(phase[n] - (nodes[n].kind in _TOGETHER))
    return phase, {n: max(own) for n, own in uses.items()}


class _Phase:
    def __init__(self) -> None:
        self.before: list[str] = []
        self.by_state: list[str] = []
        self.after: list[str] = []


class _Printer:
    def __init__(
        self, graph: Graph, layout: Layout, results: list[_Carried], ordered: bool
    ) -> None:
        self.graph, self.layout, self.results = graph, layout, results
        self.state = "in0[g.position(row)]" if ordered else "g.position(row)"
        self.phase, self.last_use = _schedule(graph.nodes, results)
        self.start, self.end = _Phase(), _Phase()
        self.phases = [_Phase() for _ in range(1 + max(self.phase.values(), default=0))]
        self.shared_bytes = self.local_bytes = 0

    def body(self) -> str:
        for n in self.phase:
            if (node := self.graph.nodes[n]).kind != "read":
                now = self.phase[n] - (node.kind in _TOGETHER)
                names = [self._name(argument, now) for argument in node.arguments]
                getattr(self, f"_{node.kind}")(n, node, names, self.phases[now])
        self._carry()
        if self.shared_bytes > _SHARED_BYTES or self.local_bytes > _LOCAL_BYTES:
            raise Untranslatable("a run that is too large for its threads' memory")
        loop = [_LOOP, *map(self._lines, self.phases), "}", "if (!is_wanted) return;"]
        return "\n".join([self._lines(self.start), *loop, self._lines(self.end)])

    def _lines(self, phase: _Phase) -> str:
        rows = ["EACH_ROW {", f"const int state = {self.state};", *phase.by_state, "}"]
        return "\n".join([*phase.before, *rows * bool(phase.by_state), *phase.after])

    def _name(self, n: int, now: int) -> str:
        node = self.graph.nodes[n]
        if node.kind == "read":
            return node.text
        return f"kept{n}[row]" if node.by_state and self.phase[n] < now else f"v{n}"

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
        type, combined = node.type, node.text.format
        phase.before.append(f"{type} v{n} = {names[1]};")
        phase.by_state.append(f"if (g.owns(row)) v{n} = {combined(f'v{n}', names[0])};")
        function = f"[]({type} a, {type} b) {{ return {combined('a', 'b')}; }}"
        phase.after.append(f"v{n} = g.reduce(v{n}, {function});")

    def _share(self, n: int, node: Node, names: list[str], phase: _Phase) -> None:
        type, layout = self.graph.nodes[node.arguments[0]].type, self.layout
        self.shared_bytes += _size(type) * (WARP // layout.threads) * layout.states
        self.start.before.append(f"__shared__ {type} shared{n}[GROUPS][STATES];")
        self.start.before.append(f"auto& v{n} = shared{n}[g.number];")
        phase.by_state.append(f"if (g.owns(row)) v{n}[state] = {names[0]};")
        for lines in (phase.before, phase.after):  # first for the last step's readers
            lines.extend({"__syncwarp();"} - {*lines})

    def _solve(self, n: int, node: Node, names: list[str], phase: _Phase) -> None:
        _, count, sides = map(int, node.text.split(","))
        arrays = {"chain": (node.type, count), "columns": ("int", count), "x": (node.type, sides)}
        places = []
        for name, (type, size) in arrays.items():
            phase.before.append(self._for_each_row(type, f"{name}{n}", size))
            places += [f"{name}{n}[{i}][row]" for i in range(size)]
        phase.by_state += [f"{place} = {name};" for place, name in zip(places, names, strict=True)]
        phase.after.append(f"solve<{node.text}>(g, chain{n}, columns{n}, x{n});")
        # What `solve` itself declares.
        layout, size = self.layout, _size(node.type)
        self.shared_bytes += size * WARP * layout.threads
        self.local_bytes += size * layout.rows * min(layout.reach, layout.threads)

    def _carry(self) -> None:
        """Load each variable, renew it in every step, and store it."""
        renewals = []
        for i, entry, old, new in self.results:
            given, (_, held, type, _, by_state) = self.graph.inputs[i], self.graph.nodes[old]
            name, place = held.removesuffix("[row]"), given.place(entry)
            now = len(self.phases) - 1 if old in self.phase else self.phase[new]
            first, during, last = (
                own.by_state if by_state else own.after
                for own in (self.start, self.phases[now], self.end)
            )
            declared = self._for_each_row(type, name) if by_state else f"{type} {name};"
            self.start.before.append(declared)
            first.append(f"{held} = in{i}{place};")
            # In two goes, since a variable's new value may be another's old one.
            during.append(f"const {type} new_{name} = {self._name(new, now)};")
            renewals.append((during, f"{held} = new_{name};"))
            last.append(f"if ({'g.owns(row)' if by_state else '!g.lane'}) out{i}{place} = {held};")
        for lines, line in renewals:
            lines.append(line)


def _size(type: str) -> int:
    return 4 if type in ("bool", "int", "unsigned", "float") else 8
