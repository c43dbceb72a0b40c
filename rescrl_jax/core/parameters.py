"""What a run learnt, as one vector and a text that says how it is laid out.

That is how compiled programs, Datasets and files hold it, so none of them needs a user's class.
"""

import collections
import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.aliases import AnyArray, PyTree


def flattened(parameters: PyTree) -> Array | None:
    leaves = jax.tree.leaves(parameters)
    return jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in leaves]) if leaves else None


def unflattened(vector: AnyArray, shapes: PyTree) -> PyTree:
    """The inverse of `flattened`. The vector may be padded at its end."""
    leaves, structure = jax.tree.flatten(shapes)
    ends = np.cumsum([leaf.size for leaf in leaves])
    arrays = (
        vector[end - leaf.size : end].reshape(leaf.shape).astype(_available(leaf.dtype))
        for leaf, end in zip(leaves, ends, strict=True)
    )
    return jax.tree.unflatten(structure, arrays)


def _available(dtype: np.dtype) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(dtype)


def layout_of(parameters: PyTree) -> str:
    """JSON of the containers, in the order of the vector, and of each array's shape and dtype."""
    return json.dumps(_described(parameters), separators=(",", ":"))


def shapes_of(layout: str) -> PyTree:
    """The inverse of `layout_of`. A container of a user's class comes back as a named tuple."""
    return _rebuilt(json.loads(layout))


def unshared_size(shapes: PyTree) -> int:
    """How many numbers at the end of the vector are a run's own, if it shares its network."""
    is_shared = isinstance(shapes, Mapping) and {"actor", "scales", "weights"} <= shapes.keys()
    return shapes["weights"].size if is_shared else 0


def have_same_arrays(first: PyTree, second: PyTree) -> bool:
    """Whether one's vector can fill the other: the same names and shapes, in any precision."""

    def arrays(tree: PyTree) -> list[tuple[str, tuple[int, ...]]]:
        leaves = jax.tree.leaves_with_path(shapes_of(layout_of(tree)))
        return [(jax.tree_util.keystr(path), leaf.shape) for path, leaf in leaves]

    return arrays(first) == arrays(second)


def _described(node: Any) -> Any:
    if node is None:
        return None
    if jax.tree_util.all_leaves([node]):
        if not jnp.issubdtype(node.dtype, jnp.floating):
            raise ValueError(f"the parameters hold an array of {node.dtype}, but must be floats")
        return {"array": [node.dtype.name, *node.shape]}
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    if type(node) in (list, tuple):
        return {type(node).__name__: [_described(child) for _, child in children]}
    if isinstance(node, Mapping):
        return {"dict": [[key.key, _described(child)] for (key,), child in children]}
    names = (jax.tree_util.keystr(path, simple=True) for path, _ in children)
    return {
        "fields": [[n, _described(child)] for n, (_, child) in zip(names, children, strict=True)]
    }


def _rebuilt(description: Any) -> PyTree:
    if description is None:
        return None
    ((kind, content),) = description.items()
    if kind == "array":
        dtype, *shape = content
        return jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype))
    if kind in ("list", "tuple"):
        children = list(map(_rebuilt, content))
        return children if kind == "list" else tuple(children)
    named = {name: _rebuilt(child) for name, child in content}
    if kind == "fields":
        return collections.namedtuple("Parameters", named, rename=True)(*named.values())  # type: ignore[misc]
    # JAX takes a plain dict's entries in sorted order.
    return named if list(named) == sorted(named) else collections.OrderedDict(named)


def parameters_in(run: Any) -> PyTree:
    """Those of a `Solution` or of one run of a Dataset, or None."""
    parameters = getattr(run, "parameters", None)
    if parameters is None or not hasattr(run, "parameter_layout"):
        return parameters
    layout = run.parameter_layout.item()
    return unflattened(parameters.values, shapes_of(layout)) if layout else None
