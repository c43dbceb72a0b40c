"""A model checker's query as a constrained MDP (Forejt, Kwiatkowska, Norman, Parker and Qu 2011).

A formula is *decided* once its target is hit or can no longer count, and then earns nothing more.
Where such a state can be left again, each state gets one bit of memory for that formula.
"""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from rescrl_jax.host import graphs
from rescrl_jax.host.pairs import Pairs
from rescrl_jax.io.building import ModelFile
from rescrl_jax.io.rows import Rows
from rescrl_jax.model import checks
from rescrl_jax.model.constraints import Constraint
from rescrl_jax.model.criteria.choice import ASKED_BY
from rescrl_jax.model.labels import LazyValues
from rescrl_jax.model.memory import require_horizon_fits
from rescrl_jax.model.steps import ByStep


class Choices(NamedTuple):
    """A model as a model checker holds it."""

    moves: scipy.sparse.csr_array  # (choice, state)
    owner: np.ndarray  # (choice,)
    start: int
    variables: Callable[[], dict[str, Sequence[object]]]  # each by state
    action: np.ndarray  # (choice,)
    actions: list[str]


@dataclass(frozen=True)
class Objective:
    name: str
    criterion: str
    steps: int | None = None
    earned: Any = None  # (choice,) for a reward
    target: Any = None  # (state,) for a probability
    decided: Any = None  # (state,)
    is_always: bool = False  # it is the chance of never hitting the target
    text: str = ""
    sign: int = 1  # +1 for max or at least
    threshold: float | None = None


@dataclass(frozen=True)
class _Product:
    """The model's states, each with what it remembers."""

    moves: scipy.sparse.csr_array
    owner: np.ndarray
    start: int
    state: np.ndarray  # (state,) in the model
    choice: np.ndarray  # (choice,) in the model
    bits: dict[str, np.ndarray]  # each by state

    def graph(self) -> scipy.sparse.csr_array:
        return Pairs(self.moves, self.owner).graph()

    def remembering(self, name: str, entered: np.ndarray, at_start: bool) -> "_Product":
        """With a bit that is set for good by moving to one of these states."""
        count, moves = len(self.state), self.moves
        before, after = (
            graphs.with_columns(moves, np.arange(count) + count * is_set, 2 * count)
            for is_set in (entered, 1)
        )
        bits = {key: np.tile(bit, 2) for key, bit in self.bits.items()}
        return _Product(
            scipy.sparse.vstack([before, after], "csr"),
            np.append(self.owner, self.owner + count),
            self.start + count * at_start,
            np.tile(self.state, 2),
            np.tile(self.choice, 2),
            bits | {name: np.repeat([False, True], count)},
        ).within_reach()

    def within_reach(self) -> "_Product":
        live = graphs.reached(self.graph(), np.arange(len(self.state)) == self.start)
        kept = np.flatnonzero(live[self.owner])
        pairs = Pairs(self.moves, self.owner).within(live, kept)
        bits = {name: bit[live] for name, bit in self.bits.items()}
        start = int(live[: self.start].sum())
        return _Product(pairs.moves, pairs.owner, start, self.state[live], self.choice[kept], bits)


def model_for(model: Choices, objectives: list[Objective], soft: bool) -> ModelFile:
    """The first objective is optimised, and the others are bounded."""
    goal, criterion = objectives[0], objectives[0].criterion
    for other in objectives:
        if other.criterion != criterion:
            raise ValueError(
                f"{goal.text} and {other.text} mix two criteria, {ASKED_BY[criterion]} and "
                f"{ASKED_BY[other.criterion]}, which is not supported"
            )
    product, decided = _product(model, objectives)
    pair = product.owner * len(model.actions) + model.action[product.choice]
    outcomes = pair[graphs.rows_of(product.moves)], product.moves.indices, product.moves.data
    rows = Rows(*outcomes, _labels(model, product), model.actions).compacted()
    pair = rows.pair[product.moves.indptr[:-1]]
    arguments = rows.arguments(1.0 * (np.arange(len(product.state)) == product.start))
    steps = max(1, *(objective.steps or 0 for objective in objectives))
    if criterion == "episodic":
        arguments |= {"discount": 1, "must_reach": _ends(product, objectives, decided)}
    else:
        arguments |= {"long_run": True} if criterion == "long_run" else {"horizon": steps}
        require_horizon_fits(steps, len(rows.states) * len(rows.actions))

    def table(by_choice: Any) -> np.ndarray:
        return np.bincount(pair, by_choice, np.prod(rows.shape)).reshape(rows.shape)

    signals: dict[str, Any] = {}
    earned: Any
    for objective, is_decided in zip(objectives, decided, strict=True):
        earned = table(_earned(product, objective) * ~is_decided[product.owner])
        at_once = _at_once(model, objective)
        if criterion == "horizon" and (at_once or objective.steps != steps):
            later = [earned] * (objective.steps or 0) + [0 * earned] * (
                steps - (objective.steps or 0)
            )
            earned = ByStep([later[0] + at_once, *later[1:]])
        elif at_once:
            earned[product.start] += at_once
        signals[objective.text if objective.name in signals else objective.name] = earned

    def signal(name: str) -> Any:
        if name not in signals:
            raise checks.unknown("signal of the query:", name, signals)
        return signals[name]

    limits = {
        name: Constraint(signals[name], objective.threshold, objective.sign, not soft, 1.0, False)
        for name, objective in list(zip(signals, objectives, strict=True))[1:]
    }
    return ModelFile(arguments, list(signals), signal, limits, goal=(goal.name, goal.sign))


def _at_once(model: Choices, objective: Objective) -> float:
    """What a probability is before any move."""
    return (
        0.0
        if objective.target is None
        else float(objective.target[model.start] != objective.is_always)
    )


def _earned(product: _Product, objective: Objective) -> np.ndarray:
    """By choice, while the formula is not decided."""
    if objective.target is None:
        return objective.earned[product.choice]
    return product.moves @ objective.target[product.state] * (-1 if objective.is_always else 1)


def _product(model: Choices, objectives: list[Objective]) -> tuple[_Product, list[np.ndarray]]:
    """And for each formula, the states in which it has been decided."""
    count = model.moves.shape[1]
    sets = [
        np.zeros(count, bool) if objective.decided is None else objective.decided
        for objective in objectives
    ]
    # Nothing more matters once all are decided.
    over = np.all(sets, axis=0)[model.owner]
    moves = graphs.scaled(model.moves, ~over) + graphs.one_in_each_row(model.owner, count, over)
    moves.eliminate_zeros()
    numbers = np.arange(count), np.arange(len(model.owner))
    product = _Product(moves, model.owner, model.start, *numbers, {}).within_reach()
    for number, states in enumerate(sets):
        inside = states[product.state]
        if (product.moves @ ~inside)[inside[product.owner]].any():
            product = product.remembering(f"decided_{number}", inside, inside[product.start])
    # An episode earns a constant in its first step, so that must not come round again.
    if objectives[0].criterion == "episodic" and any(
        _at_once(model, objective) for objective in objectives
    ):
        product = product.remembering("begun", np.ones(len(product.state), bool), False)
    return product, [
        product.bits.get(f"decided_{k}", states[product.state]) for k, states in enumerate(sets)
    ]


def _ends(product: _Product, objectives: list[Objective], decided: list[np.ndarray]) -> np.ndarray:
    """Where a policy may stay for ever. A reward until a target is infinite on a miss."""
    ends = np.ones(len(product.state), bool)
    for objective, is_decided in zip(objectives, decided, strict=True):
        if objective.earned is None or objective.decided is None:
            continue
        ends &= is_decided
        if objective.sign < 0:
            continue
        pairs = Pairs.of(product.moves.copy(), product.owner)
        if pairs.end_components(~is_decided[product.owner])[1].any():
            raise ValueError(f"{objective.text} is infinite, since a policy may miss the target")
    return ends


def _labels(model: Choices, product: _Product) -> LazyValues:
    variables, state, bits = model.variables, product.state, product.bits

    def make() -> Any:
        parts = {
            name.lstrip("_"): np.array(column)[state] for name, column in variables().items()
        } | bits
        kind: Any = collections.namedtuple("State", parts, rename=True)  # type: ignore[misc]
        return map(kind._make, zip(*(part.tolist() for part in parts.values()), strict=True))

    return LazyValues(len(state), make)
