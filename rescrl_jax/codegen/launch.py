"""Launching a translated step on a batch, as one operation of a JAX program.

Every kernel has the same four arguments, which are arrays of 32-bit words: the count of steps, what
all runs share, what each run has of its own, and what each gives back.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from importlib import import_module, resources
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.typing import DTypeLike

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.lanes import count_lanes, lanewise, widen
from rescrl_jax.codegen.emit import Translation, translated
from rescrl_jax.codegen.graph import Input, c_type
from rescrl_jax.linalg.neighbours import WARP, Layout

_ENTRY = """
FN void advance(int thread, int runs, int count,
                const unsigned* shared, const unsigned* own, unsigned* out) {
const Group g(thread % 32);
// A group past the last run repeats that run, since a warp's threads must all take part.
const int wanted = thread / 32 * GROUPS + g.number;
const bool is_wanted = wanted < runs && !g.is_idle;
const i64 run = smaller(wanted, runs - 1);
own += run * OWN_WORDS, out += run * OUT_WORDS;
"""
_NOTED: ContextVar[list["Kernel"]] = ContextVar("noted")
_launch = Primitive("generated_kernel")
_launch.multiple_results = True


class Kernel(NamedTuple):
    source: str  # all of it, in CUDA C++
    is_whole_step: bool  # or else it serves one evaluation


def repeat(
    step: Callable[[PyTree, PyTree], PyTree],
    layout: Layout,
    order: Array | None,
    constants: PyTree,
    carry: PyTree,
    count: Array,
) -> PyTree:
    """Apply `carry = step(constants, carry)` `count` times, or raise `Untranslatable`.

    It is written for one run. Under `vmap` it is one launch, whose runs must share `count`.
    """
    translation = translated(step, layout, order, constants, carry)
    launched = lanewise(functools.partial(launch, translation, is_whole_step=True))
    leaves = inputs_of(translation, (order, constants, carry))
    return jax.tree.unflatten(jax.tree.structure(carry), launched(count, *leaves))


def inputs_of(translation: Translation, arguments: PyTree) -> list[Array]:
    leaves = jax.tree.leaves(arguments)
    return [leaves[i] for i, given in translation.inputs.items() if given.table is None]


def launch(
    translation: Translation, count: Array, *arrays: Array, is_whole_step: bool
) -> list[Array]:
    """On arrays that have lanes."""
    return _launch.bind(count, *arrays, translation=translation, is_whole_step=is_whole_step)


def launcher(platform: str) -> ModuleType:
    """The module with `load` and `launch`. What a GPU needs is optional, and slow to import."""
    return import_module(f"{__package__}.{'emulator' if platform == 'cpu' else 'card'}")


@contextlib.contextmanager
def noting_kernels() -> Iterator[list[Kernel]]:
    """Yield a list that gains the kernels of any program that is lowered meanwhile."""
    token = _NOTED.set([])
    try:
        yield _NOTED.get()
    finally:
        _NOTED.reset(token)


def _buffers(translation: Translation, arrays: Sequence[Any]) -> dict[str, list[int]]:
    """The numbers of the inputs in each argument of the kernel, by its name in the C++."""
    lanes = dict(zip(translation.inputs, (array.shape[-1] for array in arrays), strict=False))
    per_run = [i for i in lanes if lanes[i] > 1 or i in translation.carried]
    shared = [i for i in translation.inputs if i not in per_run]
    return {"shared": shared, "own": per_run, "out": list(translation.carried)}


def _words_in(given: Input) -> int:
    """Always even, so that eight-byte numbers are aligned."""
    count = math.prod(given.shape) * max(1, given.dtype.itemsize // 4)
    return count + count % 2


def source_of(translation: Translation, arrays: Sequence[Any]) -> str:
    """The kernel for arrays of these shapes. It depends only on which of them the runs share."""
    layout = translation.layout
    sizes = {name: getattr(layout, name) for name in ("threads", "rows", "reach", "unroll")}
    sizes["states"] = max(1, layout.states)
    pointers = []
    for buffer, numbers in _buffers(translation, arrays).items():
        start = 0
        qualifier, name = ("", "out") if buffer == "out" else ("const ", "in")
        for i in numbers:
            type = qualifier + c_type(translation.inputs[i].dtype).replace("bool", "unsigned")
            pointers.append(f"{type}* {name}{i} = ({type}*)({buffer} + {start});")
            start += _words_in(translation.inputs[i])
        sizes[f"{buffer}_words"] = start
    constants = ", ".join(f"{name.upper()} = {size}" for name, size in sizes.items())
    headers = (
        resources.files(__package__).joinpath(file).read_text()
        for file in ("arithmetic.h", "group.h")
    )
    parts = [f"constexpr int {constants};", *headers, _ENTRY, *pointers, translation.body, "}"]
    return "\n".join(["namespace rescrl {", *parts, "}\n"])


def _is_key(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def _packed(given: Input, array: Array) -> Array:
    """The array as 32-bit words, of shape (lane, word)."""
    array = jnp.moveaxis(array, -1, 0)
    array = jnp.moveaxis(array, 1, -1) if given.by_state else array
    if _is_key(given.dtype):
        words = jnp.flip(jax.random.key_data(array), -1)
    elif given.dtype == bool:
        words = array.astype(jnp.uint32)
    else:
        words = lax.bitcast_convert_type(array, jnp.uint32)
    words = words.reshape(len(array), math.prod(words.shape[1:]))
    return jnp.pad(words, ((0, 0), (0, words.shape[1] % 2)))


def _unpacked(given: Input, words: Array) -> Array:
    shape = (*given.shape[1:], given.shape[0]) if given.by_state else given.shape
    shape += (2,) * (given.dtype.itemsize == 8)
    words = words[:, : math.prod(shape)].reshape(len(words), *shape)
    if _is_key(given.dtype):
        array = jax.random.wrap_key_data(jnp.flip(words, -1), impl="threefry2x32")
    else:
        array = words != 0 if given.dtype == bool else lax.bitcast_convert_type(words, given.dtype)
    return jnp.moveaxis(jnp.moveaxis(array, -1, 1) if given.by_state else array, 0, -1)


def _table_words(table: np.ndarray) -> np.ndarray:
    words = (table.astype(np.uint32) if table.dtype == bool else table).view(np.uint32)
    return np.pad(words, (0, len(words) % 2))[None]


def _run(
    platform: str, translation: Translation, source: str, count: Array, *arrays: Array
) -> list[Array]:
    inputs = translation.inputs
    buffers = _buffers(translation, arrays)
    lanes = count_lanes(arrays)
    values = dict(zip(inputs, arrays, strict=False))
    shared = [
        _packed(inputs[i], values[i]) if (table := inputs[i].table) is None else _table_words(table)
        for i in buffers["shared"]
    ]
    per_run = [_packed(inputs[i], widen(values[i], lanes)) for i in buffers["own"]]
    ends = np.cumsum([_words_in(inputs[i]) for i in translation.carried])
    blocks = math.ceil(lanes / (WARP // translation.layout.threads))
    callback = functools.partial(launcher(platform).launch, source, blocks)
    out = buffer_callback(callback, jax.ShapeDtypeStruct((lanes, int(ends[-1])), np.uint32))(
        count[:1].astype(jnp.int32),
        jnp.concatenate(shared or [np.zeros((1, 2), np.uint32)], axis=1)[0],
        jnp.concatenate(per_run, axis=1),
    )
    parts = zip(translation.carried, jnp.split(out, ends[:-1], axis=1), strict=True)
    return [_unpacked(inputs[i], words) for i, words in parts]


def _results(
    count: ShapedArray, *arrays: ShapedArray, translation: Translation, **_: object
) -> list[ShapedArray]:
    carried = (translation.inputs[i] for i in translation.carried)
    return [ShapedArray((*given.shape, count_lanes(arrays)), given.dtype) for given in carried]


def _lower(
    platform: str,
    context: mlir.LoweringRuleContext,
    *arrays: "mlir.ir.Value",
    translation: Translation,
    is_whole_step: bool,
) -> Any:
    """Only now is it known which arrays the runs share, and where they will run."""
    source = source_of(translation, context.avals_in[1:])
    _NOTED.get([]).append(Kernel(source, is_whole_step))
    return mlir.lower_fun(functools.partial(_run, platform, translation, source))(context, *arrays)


_launch.def_abstract_eval(_results)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_launch, functools.partial(_lower, _platform), platform=_platform)
