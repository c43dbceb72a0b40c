"""A limit on the chance that a total breaks its threshold, by adding the total to the state."""

import collections
import math
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from rescrl_jax.analysis.values import precisely
from rescrl_jax.host.graphs import reached
from rescrl_jax.io.rows import Rows
from rescrl_jax.model import checks
from rescrl_jax.model.arrays import Space
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.constraints import Constraint
from rescrl_jax.model.interface import constraints_of, final_values, goals_of, notes_of, with_notes
from rescrl_jax.model.labels import Slots, Values, labels_at
from rescrl_jax.model.memory import memory_limit
from rescrl_jax.model.outcomes import Listed
from rescrl_jax.model.steps import ByStep, SignalReader
from rescrl_jax.risk.moves import Moves, in_units, moves_of, unit_of
from rescrl_jax.solving import solve

Used = collections.namedtuple("Used", "state used")
Begun = collections.namedtuple("Begun", "state used begun")
# In an episode, a total of both signs has no bound. It is followed for so many of its largest
# steps, using the first width past which no policy goes with more than a negligible chance.
_WIDTHS = (32, 128, 512, 2048, 8192)
_NEGLIGIBLE = 1e-10


class _Levels(NamedTuple):
    """The total so far, in whole units of which more are worse. It is held within its ends."""

    lowest: int
    highest: int
    allowed: int  # the most that keeps the limit
    sticks: bool  # whether the highest is never left

    def after(self, level: np.ndarray, steps: np.ndarray) -> np.ndarray:
        moved = (level + steps).clip(self.lowest, self.highest)
        return np.where(self.sticks & (level == self.highest), level, moved)


def chance_limit(
    problem: CMDP,
    name: str,
    chance: float = 0.05,
    unit: float | None = None,
    *,
    hard: bool | None = None,
) -> CMDP:
    """A new problem, which limits the chance that a constraint's total breaks its threshold.

    That takes the place of the limit on its mean, under the same name. Each state is a named tuple
    of the old `state` and the amount `used` so far, which stops growing once the outcome is sure.
    That count is for this horizon, start and signal, so `replace` refuses to change those.

    Args:
        problem: with a horizon, or of whole episodes.
        name: of one of its constraints.
        chance: the most that is allowed.
        unit: the total is counted in whole ones. The default is the largest that is exact. With
            one of your own, any other amount is rounded against you.
        hard: never relax it. The default is what the constraint was.
    """
    unit, limits = unit_of(problem, name, unit), constraints_of(problem)
    if name not in problem.constraint_names:
        raise checks.unknown("constraint", name, problem.constraint_names)
    if name in notes_of(problem).chances:
        raise ValueError(f"{name!r} limits a chance already: change it with replace(thresholds=)")
    chance = float(checks.single(checks.finite(chance, "chance"), "chance"))
    checks.require(0 <= chance <= 1, chance, "chance", "in [0, 1]")
    index, layers = problem.constraint_names.index(name), moves_of(problem)
    worse, total = -limits.rules[index].sign, float(limits.totals[index])
    final = final_values(problem)[:, 1 + index] if problem.horizon else np.zeros(problem.num_states)
    amounts = [worse * own for own in (*(own.earned[1 + index] for own in layers), final)]
    for width in _WIDTHS:
        _require_room(problem, layers, amounts, worse * total, unit, width)
        *steps, last = in_units(amounts, unit, name)
        levels = _levels(problem, steps, last, worse * total / unit, width)
        extension = _Extension(problem, layers, steps, levels, worse * unit)
        straying = extension.chance_of_straying() if levels.sticks else 0
        if straying <= _NEGLIGIBLE:
            break
        # A total that is sure to pass more steps than there are states can be driven by a loop.
        if width == _WIDTHS[-1] or (straying >= 1 - _NEGLIGIBLE and width > problem.num_states):
            raise ValueError(
                f"{name!r} has both signs, and within an episode a policy can take its total past "
                f"{levels.highest * unit:g} or {levels.lowest * unit:g} with a chance of "
                f"{straying:.2g}, so it cannot be counted. Use a horizon, or bound it in the model."
            )
    hard = limits.rules[index].hard if hard is None else bool(hard)
    return extension.problem(name, chance, hard, last)


def _levels(
    problem: CMDP, steps: list[np.ndarray], last: np.ndarray, limit: float, width: int
) -> _Levels:
    """Past either end, no later step can change whether the limit is kept."""
    allowed, length = math.floor(limit + 1e-9 * (1 + abs(limit))), problem.horizon
    up, down = (max(0, *(int(np.max(sign * own)) for own in steps)) for sign in (1, -1))
    if length:
        rise, fall = length * up + max(0, last.max()), length * down + max(0, -last.min())
        ends = max(allowed - rise, -length * down), min(allowed + 1 + fall, length * up)
    else:
        room = (abs(allowed) + width * max(up, down)) * bool(up and down)
        ends = (allowed - room) * bool(down), (allowed + 1 + room) * bool(up)
    return _Levels(min(ends[0], 0), max(ends[1], 0), allowed, not length and bool(up and down))


def _require_room(
    problem: CMDP,
    layers: list[Moves],
    amounts: list[np.ndarray],
    limit: float,
    unit: float,
    width: int,
) -> None:
    pairs, signals = problem.num_states * problem.num_actions, len(layers[0].earned)
    each = sum(len(own.pair) for own in layers) * (150 + 30 * signals)
    each += pairs * (100 + 50 * signals + 64 * (problem.horizon or 0))

    def needed(unit: float) -> float:
        *steps, last = (np.ceil(own / unit) for own in amounts)
        levels = _levels(problem, steps, last, limit / unit, width)
        return each * (levels.highest - levels.lowest + 1.0)

    if needed(unit) > (room := memory_limit()):
        power = math.floor(math.log10(unit))
        larger = (own * 10.0**n for n in range(power, power + 30) for own in (1, 2, 5))
        fitting = next((own for own in larger if needed(own) <= room), None)
        remedy = f"It would fit with unit={fitting:g}" if fitting else "Use a smaller model"
        raise ValueError(
            f"counting in units of {unit:g} would need about {needed(unit) / 1e9:,.2f} GB "
            f"of memory, and the limit is {room / 1e9:,.2f} GB. {remedy}."
        )


class _Extension:
    """Its states are the (level, state) that can be reached."""

    def __init__(
        self, base: CMDP, layers: list[Moves], steps: list[Any], levels: _Levels, unit: float
    ) -> None:
        self._base, self._levels, states = base, levels, base.num_states
        # An episode earns the chance as it changes. If the limit starts broken, that is earned on
        # leaving one more level, which is as 0 but is never entered again.
        has_prelude = not base.horizon and levels.allowed < 0
        level = np.append(np.arange(levels.lowest, levels.highest + 1), [0] * has_prelude).astype(
            int
        )
        first, count = len(level) - 1 if has_prelude else -levels.lowest, len(level) * states
        offsets = np.arange(len(level))[:, None] * states
        sources = [(offsets + own.pair // base.num_actions).ravel() for own in layers]
        targets = [
            ((levels.after(level[:, None], step) - levels.lowest) * states + own.successor).ravel()
            for own, step in zip(layers, steps, strict=True)
        ]
        edges = np.concatenate(sources), np.concatenate(targets)
        graph = scipy.sparse.csr_array((np.ones(len(edges[0]), bool), edges), (count, count))
        initial = np.zeros(count)
        initial[first * states : (first + 1) * states] = base.initial
        live = reached(graph, initial > 0)
        number, (place, self._state) = np.cumsum(live) - 1, np.divmod(np.flatnonzero(live), states)
        self._level, self._initial = level[place], initial[live]
        self._has_begun = (place != first) | (not has_prelude)
        parts = [
            labels_at(base.state_names, self._state).tolist(),
            [float(f"{amount:.14g}") for amount in self._level * unit + 0.0],  # 0.3 for 3 × 0.1
        ]
        parts[1] = list(map(int, parts[1])) if unit.is_integer() else parts[1]
        labels = Values(
            map(Begun, *parts, self._has_begun.tolist()) if has_prelude else map(Used, *parts)
        )
        actions = base.action_names or Values(range(base.num_actions))
        if isinstance(actions, Slots):
            actions = Slots(actions.names, actions.table[self._state])
        self._layers: list[tuple[Rows, np.ndarray]] = []
        for own, source, target in zip(layers, sources, targets, strict=True):
            move = (kept := np.flatnonzero(live[source])) % len(own.pair)
            pair = number[source[kept]] * base.num_actions + own.pair[move] % base.num_actions
            rows = Rows(pair, number[target[kept]], own.chance[move], labels, actions)
            self._layers.append((rows, own.earned[:, move]))

    def chance_of_straying(self) -> float:
        """The greatest chance, over all policies, that an episode's total gets to either end."""
        rows = self._layers[0][0]
        is_at_end = np.isin(self._level, (self._levels.lowest, self._levels.highest))
        kept = ~is_at_end[rows.pair // rows.shape[1]]
        rows = Rows(
            rows.pair[kept], rows.successor[kept], rows.chance[kept], rows.states, rows.actions
        )
        reward = rows.signal(1.0 * is_at_end[rows.successor])
        words = rows.arguments(self._initial)
        best = precisely(solve, CMDP.from_arrays(reward=reward, discount=1, **words))
        return float(best.reward_value + best.gap)

    def _counted(self, index: int) -> Constraint:
        """The limit on the total of this constraint's signal, in the one form that files store."""
        base, limits = self._base, constraints_of(self._base)
        (signal, final), space = self._signal(1 + index), Space(*self._layers[0][0].shape)
        read = SignalReader(space, base.horizon, lambda step: None, rows_change=False)
        constant, changing, outcomes = read(signal, "the counted signal")
        listed = Listed(constant if changing is None else ByStep(changing), outcomes)
        total, sign = limits.totals[index], limits.rules[index].sign
        return Constraint(listed, total, sign, hard=False, scale=1.0, per_step=False, final=final)

    def _by_step(self, each: list[Any]) -> Any:
        return ByStep(each) if len(each) > 1 else each[0]

    def _signal(self, index: int) -> tuple[Any, Any]:
        """The reward (0) or a constraint's signal, and its final values."""
        final = final_values(self._base)[self._state, index] if self._base.horizon else None
        return self._by_step([rows.signal(earned[index]) for rows, earned in self._layers]), final

    def _breaking(self, last: np.ndarray) -> tuple[Any, Any]:
        """A signal and final values that total 1 if the limit ends broken, and else 0."""
        is_broken = 1.0 * (self._level + last[self._state] > self._levels.allowed) * self._has_begun
        rows = self._layers[0][0]
        if self._base.horizon:
            return np.zeros(rows.shape), is_broken
        return rows.signal(is_broken[rows.successor] - is_broken[rows.pair // rows.shape[1]]), None

    def problem(self, name: str, chance: float, hard: bool, last: np.ndarray) -> CMDP:
        base, limits, notes = self._base, constraints_of(self._base), notes_of(self._base)
        constraints = {}
        for k, rule in enumerate(limits.rules):
            (signal, final), scale = (
                self._signal(1 + k),
                "threshold" if rule.relative else limits.units[k],
            )
            options = rule.sign, rule.hard, scale, rule.per_step, final
            constraints[rule.name] = Constraint(signal, base.thresholds[k], *options)
        at_risk = {name: self._counted(base.constraint_names.index(name))}
        signal, final = self._breaking(last)
        constraints[name] = Constraint(signal, chance, -1, hard, 1.0, False, final)
        each, (reward, final) = (
            [rows.arguments(self._initial) for rows, _ in self._layers],
            self._signal(0),
        )
        changing = {
            n: self._by_step([own[n] for own in each]) for n in ("transitions", "action_mask")
        }
        goals = None if goals_of(base) is None else goals_of(base)[self._state]
        words = {"horizon": base.horizon, "final_reward": final, "must_reach": goals}
        new = CMDP.from_arrays(
            reward=reward, discount=1, constraints=constraints, **each[0] | changing | words
        )
        logged = None if notes.logged is None else notes.logged[self._state]
        changes = {"chances": notes.chances | {name}, "at_risk": at_risk, "logged": logged}
        kept = {"goal": notes.goal, "sign": notes.sign, "accruing": notes.accruing}
        return with_notes(new, **kept, **changes)
