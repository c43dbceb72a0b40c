"""The built-in algorithms. An entry here makes one usable in configs, plots and checkpoints.

Each is imported only when it is used, because optax is slow to import.
"""

import importlib
from typing import Any, Literal, NamedTuple

from rescrl_jax.core.methods import DirectSolver
from rescrl_jax.core.protocol import Algorithm
from rescrl_jax.core.settings import layers

Mark = Literal["curve", "bar", "cross", "dot"]


class Entry(NamedTuple):
    label: str  # in configs, results and plots; the class's `name`
    module: str  # under rescrl_jax
    class_name: str  # also its name under `rc`, or under `rc.baselines`
    mark: Mark = "dot"  # how `plot_sweep` draws it

    @property
    def is_direct(self) -> bool:
        return issubclass(self.load(), DirectSolver)

    def load(self) -> Any:
        return getattr(importlib.import_module(f"rescrl_jax.{self.module}"), self.class_name)


ALGORITHMS = (
    Entry("Exact", "algorithms.exact.method", "Exact", "curve"),
    Entry("Deterministic", "algorithms.deterministic.method", "Deterministic"),
    Entry("ResPG-PD", "algorithms.respg", "ResPGPD", "bar"),
    Entry("ResOPG-PD", "algorithms.resopg", "ResOPGPD", "cross"),
    Entry("AdaptivePD", "algorithms.adaptive", "AdaptivePD"),
    Entry("ParametricPD", "algorithms.learned.parametric", "ParametricPD"),
    Entry("ResPPO", "algorithms.learned.resilient", "ResPPO"),
    Entry("Sampled", "algorithms.sampled", "Sampled"),
    Entry("Online", "algorithms.online", "Online"),
    Entry("NPG-PD", "baselines", "NPGPD"),
    Entry("RPG-PD", "baselines", "RPGPD"),
    Entry("PID-Lagrangian", "baselines", "PIDLagrangian"),
    Entry("Augmented Lagrangian", "baselines", "AugmentedLagrangian"),
    Entry("ReLOAD", "baselines", "ReLOAD"),
    Entry("CRPO", "baselines", "CRPO"),
    Entry("PPO-Lagrangian", "baselines.ppo", "PPOLagrangian"),
    Entry("PPO-PID", "baselines.ppo", "PPOPID"),
)


def find(name: object) -> Entry | None:
    """By label or by class name."""
    return next((entry for entry in ALGORITHMS if name in (entry.label, entry.class_name)), None)


def default_algorithm() -> DirectSolver:
    return ALGORITHMS[0].load()()


def is_built_in(algorithm: Algorithm) -> bool:
    """A subclass is not, because it can replace any method."""
    kinds = map(type, layers(algorithm))
    return all((entry := find(kind.__name__)) and kind is entry.load() for kind in kinds)


def mark_of(label: str) -> Mark:
    entry = find(label)
    return entry.mark if entry else "dot"
