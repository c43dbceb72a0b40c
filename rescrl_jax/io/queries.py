"""A model checker's query as a constrained MDP (Forejt, Kwiatkowska, Norman, Parker and Qu 2011).

A formula is *decided* once its target is hit or can no longer count, and then earns nothing more.
Where such a state can be left again, each state gets one bit of memory for that formula.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from rescrl_jax.io.building import ModelFile
from rescrl_jax.io.rows import Rows
from rescrl_jax.markov import graphs
from rescrl_jax.markov.pairs import Pairs
from rescrl_jax.model import checks
from rescrl_jax.model.constraints import Constraint
from rescrl_jax.model.criteria.choice import ASKED_BY
from rescrl_jax.model.labels import LazyValues
from rescrl_jax.model.memory import require_horizon_fits
from rescrl_jax.model.steps import ByStep


class CheckerModel(NamedTuple):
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
    is_always: bool = False  # it is the probability of never hitting the target
    text: str = ""
    sign: int = 1  # +1 for max or at least
    threshold: float | None = None


@dataclass(frozen=True)
class _MemoryProduct:
    """The product of the model's states with the memory bits."""

    moves: scipy.sparse.csr_array
    owner: np.ndarray
    start: int
    state: np.ndarray  # (state,) in the model
    choice: np.ndarray  # (choice,) in the model
    bits: dict[str, np.ndarray]  # each by state

    def graph(self) -> scipy.sparse.csr_array:
        return Pairs(self.moves, self.owner).graph()

    def remembering(self, name: str, entered: np.ndarray, at_start: bool) -> "_MemoryProduct":
        """With a bit that is set permanently on entering one of these states."""
        count = len(self.state)
        before, after = (
            graphs.with_columns(self.moves, np.arange(count) + count * is_set, 2 * count)
            for is_set in (entered, 1)
        )
        bits = {key: np.tile(bit, 2) for key, bit in self.bits.items()}
        return _MemoryProduct(
            moves=scipy.sparse.vstack([before, after], "csr"),
            owner=np.append(self.owner, self.owner + count),
            start=self.start + count * at_start,
            state=np.tile(self.state, 2),
            choice=np.tile(self.choice, 2),
            bits=bits | {name: np.repeat([False, True], count)},
        ).within_reach()

    def within_reach(self) -> "_MemoryProduct":
        live = graphs.reached(self.graph(), np.arange(len(self.state)) == self.start)
        kept = np.flatnonzero(live[self.owner])
        pairs = Pairs(self.moves, self.owner).within(live, kept)
        bits = {name: bit[live] for name, bit in self.bits.items()}
        start = int(live[: self.start].sum())
        return _MemoryProduct(
            pairs.moves, pairs.owner, start, self.state[live], self.choice[kept], bits
        )


def model_for(model: CheckerModel, objectives: list[Objective], soft: bool) -> ModelFile:
    """The first objective is optimised, and the others are bounded."""
    goal = objectives[0]
    criterion = goal.criterion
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

    def table(by_choice: np.ndarray) -> np.ndarray:
        return np.bincount(pair, by_choice, np.prod(rows.shape)).reshape(rows.shape)

    signals: dict[str, Any] = {}
    earned: Any
    for objective, is_decided in zip(objectives, decided, strict=True):
        earned = table(_earned(product, objective) * ~is_decided[product.owner])
        initial_value = _initial_value(model, objective)
        if criterion == "horizon" and (initial_value or objective.steps != steps):
            earning_steps = objective.steps or 0
            by_step = [earned] * earning_steps + [0 * earned] * (steps - earning_steps)
            earned = ByStep([by_step[0] + initial_value, *by_step[1:]])
        elif initial_value:
            earned[product.start] += initial_value
        signals[objective.text if objective.name in signals else objective.name] = earned

    def signal(name: str) -> Any:
        if name not in signals:
            raise checks.unknown("signal of the query:", name, signals)
        return signals[name]

    limits = {
        name: Constraint(
            signals[name],
            objective.threshold,
            objective.sign,
            hard=not soft,
            scale=1.0,
            per_step=False,
        )
        for name, objective in list(zip(signals, objectives, strict=True))[1:]
    }
    return ModelFile(arguments, list(signals), signal, limits, goal=(goal.name, goal.sign))


def _initial_value(model: CheckerModel, objective: Objective) -> float:
    """The formula's probability before any transition."""
    if objective.target is None:
        return 0.0
    return float(objective.target[model.start] != objective.is_always)


def _earned(product: _MemoryProduct, objective: Objective) -> np.ndarray:
    """By choice, while the formula is not decided."""
    if objective.target is None:
        return objective.earned[product.choice]
    return product.moves @ objective.target[product.state] * (-1 if objective.is_always else 1)


def _product(
    model: CheckerModel, objectives: list[Objective]
) -> tuple[_MemoryProduct, list[np.ndarray]]:
    """The model with the memory that it needs, and by formula the states where it is decided."""
    count = model.moves.shape[1]
    decided_sets = [
        np.zeros(count, bool) if objective.decided is None else objective.decided
        for objective in objectives
    ]
    # Nothing more matters once all are decided.
    is_over = np.all(decided_sets, axis=0)[model.owner]
    self_loops = graphs.one_in_each_row(model.owner, count, is_over)
    moves = graphs.scaled(model.moves, ~is_over) + self_loops
    moves.eliminate_zeros()
    product = _MemoryProduct(
        moves,
        model.owner,
        model.start,
        state=np.arange(count),
        choice=np.arange(len(model.owner)),
        bits={},
    ).within_reach()
    for number, states in enumerate(decided_sets):
        inside = states[product.state]
        can_be_left = (product.moves @ ~inside)[inside[product.owner]].any()
        if can_be_left:
            product = product.remembering(
                f"decided_{number}", inside, at_start=inside[product.start]
            )
    # An episode earns a constant in its first step, so the initial state must not recur.
    if objectives[0].criterion == "episodic" and any(
        _initial_value(model, objective) for objective in objectives
    ):
        product = product.remembering("begun", np.ones(len(product.state), bool), at_start=False)
    return product, [
        product.bits.get(f"decided_{k}", states[product.state])
        for k, states in enumerate(decided_sets)
    ]


def _ends(
    product: _MemoryProduct, objectives: list[Objective], decided: list[np.ndarray]
) -> np.ndarray:
    """Where a policy may stay for ever. A reward until an unreached target is infinite."""
    ends = np.ones(len(product.state), bool)
    for objective, is_decided in zip(objectives, decided, strict=True):
        if objective.earned is None or objective.decided is None:
            continue
        ends &= is_decided
        if objective.sign < 0:
            continue
        pairs = Pairs.of(product.moves.copy(), product.owner)
        if pairs.end_components(~is_decided[product.owner])[1].any():
            raise ValueError(
                f"{objective.text} is infinite, since a policy may never reach the target"
            )
    return ends


def _labels(model: CheckerModel, product: _MemoryProduct) -> LazyValues:
    variables, state, bits = model.variables, product.state, product.bits

    def make() -> Iterator[tuple]:
        parts = {
            name.lstrip("_"): np.array(column)[state] for name, column in variables().items()
        } | bits
        kind: Any = collections.namedtuple("State", parts, rename=True)  # type: ignore[misc]
        return map(kind._make, zip(*(part.tolist() for part in parts.values()), strict=True))

    return LazyValues(len(state), make)
