"""Chance constraints on an episode's total, by augmenting the state with the running total."""

import collections
import math
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from rescrl_jax.analysis.values import precisely
from rescrl_jax.io.cmdp import CMDP
from rescrl_jax.io.rows import Rows
from rescrl_jax.markov.graphs import reached
from rescrl_jax.model import checks
from rescrl_jax.model.arrays import Space
from rescrl_jax.model.constraints import Constraint
from rescrl_jax.model.labels import Slots, Values, labels_at
from rescrl_jax.model.memory import memory_limit
from rescrl_jax.model.outcomes import Listed
from rescrl_jax.model.problem import Problem
from rescrl_jax.model.steps import ByStep, SignalReader
from rescrl_jax.risk.moves import StepMoves, amounts_of, in_units, moves_of, unit_of
from rescrl_jax.solving import solve

Used = collections.namedtuple("Used", "state used")
Begun = collections.namedtuple("Begun", "state used begun")
# In an episode, the total of a signal with both signs is unbounded. It is tracked over a range of
# this many of its largest increments: the first that no policy leaves with non-negligible
# probability.
_WIDTHS = (32, 128, 512, 2048, 8192)
_NEGLIGIBLE = 1e-10


class _Levels(NamedTuple):
    """The running total in integer units, signed so that more is worse and clipped to a range."""

    lowest: int
    highest: int
    allowed: int  # the largest total that meets the threshold
    is_absorbing: bool  # whether the highest is never left

    def after(self, level: np.ndarray, steps: np.ndarray) -> np.ndarray:
        moved = (level + steps).clip(self.lowest, self.highest)
        return np.where(self.is_absorbing & (level == self.highest), level, moved)


def chance_limit(
    problem: Problem,
    name: str,
    chance: float = 0.05,
    unit: float | None = None,
    *,
    hard: bool | None = None,
) -> CMDP:
    """A new problem, which bounds the probability that a constraint's total violates its threshold.

    This chance constraint replaces the constraint on the expectation, under the same name. Each
    state is a named tuple of the old `state` and the amount `used` so far, which stops growing once
    the outcome is certain. The augmentation depends on the horizon, the initial distribution and
    the signal, so `replace` refuses to change those.

    Args:
        problem: finite-horizon or episodic.
        name: of one of its constraints.
        chance: the largest allowed probability of violation.
        unit: the total is counted in multiples of this. The default is the largest exact unit.
            With your own, amounts that are not multiples are rounded pessimistically.
        hard: never relax it. The default is that of the original constraint.
    """
    unit = unit_of(problem, name, unit)
    limits = problem.constraints
    if name not in problem.constraint_names:
        raise checks.unknown("constraint", name, problem.constraint_names)
    if name in problem.notes.chances:
        raise ValueError(
            f"{name!r} is a chance constraint already: change it with replace(thresholds=)"
        )
    chance = float(checks.single(checks.finite(chance, "chance"), "chance"))
    checks.require(0 <= chance <= 1, chance, "chance", "in [0, 1]")
    index = problem.constraint_names.index(name)
    layers = moves_of(problem)
    worse = -limits.rules[index].sign  # the sign that makes a larger total a worse one
    total = float(limits.totals[index])
    amounts = [worse * earned for earned in amounts_of(problem, layers, 1 + index)]
    for width in _WIDTHS:
        _require_memory(problem, layers, amounts, worse * total, unit, width)
        *steps, last = in_units(amounts, unit, name)
        levels = _levels(problem, steps, last, worse * total / unit, width)
        augmented = _AugmentedProblem(problem, layers, steps, levels, worse * unit)
        straying = augmented.chance_of_straying() if levels.is_absorbing else 0
        if straying <= _NEGLIGIBLE:
            break
        # If the total surely passes more increments than there are states, a cycle is driving it.
        if width == _WIDTHS[-1] or (straying >= 1 - _NEGLIGIBLE and width > problem.num_states):
            raise ValueError(
                f"{name!r} has both signs, and within an episode a policy can take its total past "
                f"{levels.highest * unit:g} or {levels.lowest * unit:g} with probability "
                f"{straying:.2g}, so it cannot be tracked. Use a horizon, or bound it in the model."
            )
    hard = limits.rules[index].hard if hard is None else bool(hard)
    return augmented.problem(name, chance, hard, last)


def _levels(
    problem: Problem, steps: list[np.ndarray], last: np.ndarray, limit: float, width: int
) -> _Levels:
    """The range of totals to track. Past its ends, no later step can change the outcome."""
    allowed = math.floor(limit + 1e-9 * (1 + abs(limit)))
    horizon = problem.horizon
    up = max(0, *(int(np.max(units)) for units in steps))
    down = max(0, *(int(np.max(-units)) for units in steps))
    has_both_signs = bool(up and down)
    if horizon:
        rise = horizon * up + max(0, last.max())
        fall = horizon * down + max(0, -last.min())
        lowest = max(allowed - rise, -horizon * down)
        highest = min(allowed + 1 + fall, horizon * up)
    else:
        margin = abs(allowed) + width * max(up, down) if has_both_signs else 0
        lowest = allowed - margin if down else 0
        highest = allowed + 1 + margin if up else 0
    return _Levels(
        min(lowest, 0), max(highest, 0), allowed, is_absorbing=not horizon and has_both_signs
    )


def _require_memory(
    problem: Problem,
    layers: list[StepMoves],
    amounts: list[np.ndarray],
    limit: float,
    unit: float,
    width: int,
) -> None:
    pairs = problem.num_states * problem.num_actions
    signals = len(layers[0].earned)
    bytes_per_level = sum(len(layer.pair) for layer in layers) * (150 + 30 * signals)
    bytes_per_level += pairs * (100 + 50 * signals + 64 * (problem.horizon or 0))

    def needed(unit: float) -> float:
        *steps, last = (np.ceil(earned / unit) for earned in amounts)
        levels = _levels(problem, steps, last, limit / unit, width)
        return bytes_per_level * (levels.highest - levels.lowest + 1.0)

    room = memory_limit()
    if needed(unit) > room:
        power = math.floor(math.log10(unit))
        larger = (digit * 10.0**n for n in range(power, power + 30) for digit in (1, 2, 5))
        fitting = next((candidate for candidate in larger if needed(candidate) <= room), None)
        remedy = f"It would fit with unit={fitting:g}" if fitting else "Use a smaller model"
        raise ValueError(
            f"counting in units of {unit:g} would need about {needed(unit) / 1e9:,.2f} GB "
            f"of memory, and the limit is {room / 1e9:,.2f} GB. {remedy}."
        )


class _AugmentedProblem:
    """A problem with the total so far in its state. It has the reachable (level, state) pairs."""

    def __init__(
        self,
        base: Problem,
        layers: list[StepMoves],
        steps: list[np.ndarray],
        levels: _Levels,
        unit: float,
    ) -> None:
        self._base = base
        self._levels = levels
        states = base.num_states
        # In an episode the signal is the change in the violation indicator. If a total of 0 already
        # violates the threshold, the episode starts in an extra copy of level 0, never re-entered,
        # so that leaving it records the violation.
        has_prelude = not base.horizon and levels.allowed < 0
        level = np.arange(levels.lowest, levels.highest + 1)
        level = np.append(level, [0] * has_prelude).astype(int)
        first = len(level) - 1 if has_prelude else -levels.lowest  # where in `level` it starts
        count = len(level) * states

        offsets = np.arange(len(level))[:, None] * states
        sources = [(offsets + layer.pair // base.num_actions).ravel() for layer in layers]
        targets = []
        for layer, units in zip(layers, steps, strict=True):
            next_level = levels.after(level[:, None], units)
            targets.append(((next_level - levels.lowest) * states + layer.successor).ravel())
        edges = np.concatenate(sources), np.concatenate(targets)
        graph = scipy.sparse.csr_array((np.ones(len(edges[0]), bool), edges), (count, count))
        initial = np.zeros(count)
        initial[first * states : (first + 1) * states] = base.initial
        live = reached(graph, initial > 0)

        number = np.cumsum(live) - 1  # of each reachable state, once the others are dropped
        level_index, self._state = np.divmod(np.flatnonzero(live), states)
        self._level = level[level_index]
        self._initial = initial[live]
        self._has_begun = (level_index != first) | (not has_prelude)

        labels = self._state_labels(unit, has_prelude)
        actions = base.action_names or Values(range(base.num_actions))
        if isinstance(actions, Slots):
            actions = Slots(actions.names, actions.table[self._state])
        self._layers: list[tuple[Rows, np.ndarray]] = []
        for layer, source, target in zip(layers, sources, targets, strict=True):
            kept = np.flatnonzero(live[source])
            move = kept % len(layer.pair)
            pair = number[source[kept]] * base.num_actions + layer.pair[move] % base.num_actions
            rows = Rows(pair, number[target[kept]], layer.chance[move], labels, actions)
            self._layers.append((rows, layer.earned[:, move]))

    def _state_labels(self, unit: float, has_prelude: bool) -> Values:
        states = labels_at(self._base.state_names, self._state).tolist()
        used = [float(f"{amount:.14g}") for amount in self._level * unit + 0.0]  # 0.3 for 3 × 0.1
        if unit.is_integer():
            used = list(map(int, used))
        if has_prelude:
            return Values(map(Begun, states, used, self._has_begun.tolist()))
        return Values(map(Used, states, used))

    def chance_of_straying(self) -> float:
        """The maximum over policies of the probability that the total hits an end of its range."""
        rows = self._layers[0][0]
        is_at_end = np.isin(self._level, (self._levels.lowest, self._levels.highest))
        kept = ~is_at_end[rows.pair // rows.shape[1]]
        rows = Rows(
            rows.pair[kept], rows.successor[kept], rows.chance[kept], rows.states, rows.actions
        )
        reward = rows.signal(1.0 * is_at_end[rows.successor])
        arguments = rows.arguments(self._initial)
        best = precisely(solve, CMDP.from_arrays(reward=reward, discount=1, **arguments))
        return float(best.reward_value + best.gap)

    def _counted(self, index: int) -> Constraint:
        """The original constraint on this signal's total, in the form that files store."""
        base = self._base
        limits = base.constraints
        signal, final = self._signal(1 + index)
        space = Space(*self._layers[0][0].shape)
        read = SignalReader(space, base.horizon, lambda step: None, rows_change=False)
        constant, changing, outcomes = read(signal, "the counted signal")
        listed = Listed(constant if changing is None else ByStep(changing), outcomes)
        total = limits.totals[index]
        sign = limits.rules[index].sign
        return Constraint(listed, total, sign, hard=False, scale=1.0, per_step=False, final=final)

    def _by_step(self, tables: list[Any]) -> Any:
        return ByStep(tables) if len(tables) > 1 else tables[0]

    def _signal(self, index: int) -> tuple[Any, np.ndarray | None]:
        """The reward (0) or a constraint's signal, and its final values."""
        final = self._base.final_values[self._state, index] if self._base.horizon else None
        return self._by_step([rows.signal(earned[index]) for rows, earned in self._layers]), final

    def _breaking(self, last: np.ndarray) -> tuple[Any, np.ndarray | None]:
        """A signal and final values that total 1 if the threshold is violated, and else 0."""
        is_broken = 1.0 * (self._level + last[self._state] > self._levels.allowed) * self._has_begun
        rows = self._layers[0][0]
        if self._base.horizon:
            return np.zeros(rows.shape), is_broken
        return rows.signal(is_broken[rows.successor] - is_broken[rows.pair // rows.shape[1]]), None

    def problem(self, name: str, chance: float, hard: bool, last: np.ndarray) -> CMDP:
        """The `CMDP` in which the constraint `name` is replaced by its chance constraint."""
        base = self._base
        limits = base.constraints
        constraints = {}
        for k, rule in enumerate(limits.rules):
            signal, final = self._signal(1 + k)
            constraints[rule.name] = Constraint(
                signal,
                base.thresholds[k],
                rule.sign,
                hard=rule.hard,
                scale="threshold" if rule.relative else limits.units[k],
                per_step=rule.per_step,
                final=final,
            )
        at_risk = {name: self._counted(base.constraint_names.index(name))}
        signal, final = self._breaking(last)
        constraints[name] = Constraint(
            signal, chance, sign=-1, hard=hard, scale=1.0, per_step=False, final=final
        )

        layers = [rows.arguments(self._initial) for rows, _ in self._layers]
        reward, final = self._signal(0)
        goals = base.goals
        arguments: dict[str, Any] = layers[0] | {
            "transitions": self._by_step([layer["transitions"] for layer in layers]),
            "action_mask": self._by_step([layer["action_mask"] for layer in layers]),
            "horizon": base.horizon,
            "final_reward": final,
            "must_reach": None if goals is None else goals[self._state],
        }
        augmented = CMDP.from_arrays(
            reward=reward, discount=1, constraints=constraints, **arguments
        )
        notes = base.notes
        return augmented.with_notes(
            goal=notes.goal,
            sign=notes.sign,
            accruing=notes.accruing,
            chances=notes.chances | {name},
            at_risk=at_risk,
            logged=None if notes.logged is None else notes.logged[self._state],
        )
