"""The built-in algorithms. An entry here makes one public, and usable in configs and checkpoints.

Each is imported only when it is used, because optax is slow to import.
"""

import importlib
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:  # for users' type checkers
    from rescrl_jax.algorithms.exact.method import Exact as Exact
    from rescrl_jax.algorithms.learned.parametric import ParametricPD as ParametricPD
    from rescrl_jax.algorithms.resopg import ResOPGPD as ResOPGPD
    from rescrl_jax.algorithms.respg import ResPGPD as ResPGPD

Mark = Literal["curve", "bar", "cross", "dot"]


class Entry(NamedTuple):
    label: str  # in configs, results and plots; the class's `name`
    module: str  # under rescrl_jax.algorithms
    class_name: str  # also its name under `rc`
    mark: Mark = "dot"  # how `plot_sweep` draws it

    def load(self) -> Any:
        return getattr(importlib.import_module(f"{__package__}.{self.module}"), self.class_name)


ALGORITHMS = (
    Entry("Exact", "exact.method", "Exact", "curve"),
    Entry("ResPG-PD", "respg", "ResPGPD", "bar"),
    Entry("ResOPG-PD", "resopg", "ResOPGPD", "cross"),
    Entry("ParametricPD", "learned.parametric", "ParametricPD"),
)


def find(name: object) -> Entry | None:
    """By label or by class name."""
    return next((entry for entry in ALGORITHMS if name in (entry.label, entry.class_name)), None)


def is_built_in(algorithm: Any) -> bool:
    """A subclass is not, because it can replace any method."""
    entry = find(type(algorithm).__name__)
    return entry is not None and type(algorithm) is entry.load()


def mark_of(label: str) -> Mark:
    entry = find(label)
    return entry.mark if entry else "dot"
