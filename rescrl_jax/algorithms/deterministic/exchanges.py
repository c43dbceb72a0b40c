"""A local search that changes the actions of a few states at a time.

One change moves every total by about that state's visits times the action's advantage (Kakade and
Langford 2002). So a knapsack, solved by a beam search, picks a few changes that together just meet
the limits. The result is evaluated exactly, and the next round mends what this one missed.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rescrl_jax.algorithms.deterministic.candidates import Candidates
from rescrl_jax.core.solution import Solution
from rescrl_jax.host.discounted import Discounted
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.interface import is_compiled, meaning_of

_ENDING = 1e-8  # the advantages under no discount are taken as those with this chance of ending
_CHANGES, _BEAM, _DEEPEST, _TRIED = 120, 100, 12, 3
_LEAST = 1e-4  # share of a limit by which a change must move it, unless all move it little
_KICK = 0.2  # the spread of the logarithms of other prices
_PATIENCE = 5  # rounds with no better policy, after which it starts from other prices


class _Point(NamedTuple):
    policy: Any  # as the guide has evaluated it
    totals: np.ndarray


def exchange(
    problem: CMDP, found: Candidates, relaxed: Solution, rounds: int, watch: Callable[[], None]
) -> None:
    """Offer `found` better policies, from the rounded optimum on."""
    merit = _Merit(found, relaxed)
    guide, random = _Guide(problem, found, merit), np.random.default_rng(0)
    now = guide.point(guide.choice_of(found.best.actions))
    deepest, waited, record = _DEEPEST, 0, merit(now.totals)
    for _ in range(rounds):
        watch()
        if found.is_matched(relaxed.objective + relaxed.gap):
            return
        pairs, state, effects = guide.changes(now.policy, random if waited else None)
        sets = _beam(now.totals, state, effects, merit, deepest)
        choices = (_changed(now.policy.choice, state[own], pairs[own]) for own in sets)
        tried = map(guide.point, itertools.islice(filter(guide.is_new, choices), _TRIED))
        after = max(tried, key=lambda own: merit(own.totals), default=now)
        # Where the estimates misled, fewer changes are made at once.
        is_better = merit(after.totals) > merit(now.totals)
        now, deepest = after, min(_DEEPEST, deepest + 2) if is_better else max(2, deepest // 2)
        # Gains that are tiny beside the gap could go on for ever.
        has_gained = merit(now.totals) - record > 0.02 * abs(relaxed.objective - record)
        waited, record = 0 if has_gained else waited + 1, max(record, merit(now.totals))
        if waited == _PATIENCE:
            prices = merit.prices * np.exp(random.normal(0, _KICK, len(merit.prices)))
            now = guide.point(guide.best_response(prices, now.policy.choice))
            deepest, waited, record = _DEEPEST, 0, merit(now.totals)


def _changed(choice: np.ndarray, states: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    choice = choice.copy()
    choice[states] = pairs
    return choice


class _Merit:
    """The objective, with a steep price on missing a hard limit."""

    def __init__(self, found: Candidates, relaxed: Solution) -> None:
        totals, self._bounds = found.best.followed.totals, found.bounds
        self.prices = np.append(1, relaxed.multiplier)
        self.units = np.maximum(abs(found.bounds), totals.sizes[1:])
        self.units[self.units == 0] = 1
        compliance, steepest = found.cost.responses()
        self._bends = np.divide(0.5, compliance, out=0 * compliance, where=compliance > 0)
        steep = 3 * self.prices[1:] + 0.01 * (totals.sizes[0] or 1) / self.units
        self._slopes = np.where(found.hard, steep, np.where(steepest < np.inf, steepest, 0))

    def __call__(self, totals: np.ndarray) -> Any:
        """Along the first axis."""
        merit = totals[0]
        for own, bound, slope, bend in zip(
            totals[1:], self._bounds, self._slopes, self._bends, strict=True
        ):
            missed = np.maximum(bound - own, 0)
            merit = merit - missed * (slope + bend * missed)
        return merit


class _Guide:
    """Quick evaluations. Only a policy that they find promising is judged exactly."""

    def __init__(self, problem: CMDP, found: Candidates, merit: _Merit) -> None:
        self._program: Any = found.model.program if is_compiled(problem) else None
        if self._program is None:
            data = meaning_of(problem)
            moves = problem.transition_matrix(), data.signals, data.initial, data.mask
            self._program = Discounted(*moves, 1 - _ENDING)
        self._scale, self._found, self._merit = _ENDING if problem.long_run else 1, found, merit
        self._pairs = self._program.available()[0]
        self._owner, self._seen = self._program.owner_of(self._pairs), set()  # type: ignore[var-annotated]

    def choice_of(self, actions: np.ndarray) -> np.ndarray:
        places = self._program.steps_of(self._pairs, self._pairs)[0]
        taken = self._found.table(actions).ravel()[places] > 0
        return _changed(np.zeros(self._program.states, int), self._owner[taken], self._pairs[taken])

    def is_new(self, choice: np.ndarray) -> bool:
        return choice.tobytes() not in self._seen

    def point(self, choice: np.ndarray) -> _Point:
        self._seen.add(choice.tobytes())
        found, policy = self._found, self._program.evaluate(choice)
        totals, best = self._scale * policy.totals, found.best
        is_met = (totals[1:] - found.bounds >= -1e-6 * self._merit.units)[found.hard].all()
        if is_met and (
            best.shortfall or self._merit(totals) > self._merit(best.followed.totals.values)
        ):
            places = self._program.steps_of(choice, choice)[0]
            actions = _changed(best.actions.ravel(), *np.divmod(places, found.model.shape[-1]))
            exact = found.judge(actions.reshape(best.actions.shape))
            totals = exact.followed.totals.values if exact.shortfall < np.inf else totals
        return _Point(policy, totals)

    def changes(self, policy: Any, random: Any) -> tuple[np.ndarray, ...]:
        """The pairs that move the limits most cheaply, their states, and their effects."""
        merit, each = self._merit, zip(np.eye(len(policy.totals)), policy.values.T, strict=True)
        effects = np.array([self._program.gains(*own)[self._pairs] for own in each])
        effects = np.nan_to_num(effects * self._scale * policy.visits[self._owner])
        moved = abs(effects[1:].T / merit.units).max(axis=1, initial=0)
        loss = -merit.prices @ effects
        least = min(_LEAST, moved.max() / 100)
        is_useful = (moved > least) & (policy.choice[self._owner] != self._pairs)
        scores = np.where(is_useful, loss / np.sqrt(moved + least), np.inf)
        scores *= 1 if random is None else np.exp(random.normal(size=len(scores)))
        chosen = np.argsort(scores, kind="stable")[: min(_CHANGES, is_useful.sum())]
        return self._pairs[chosen], self._owner[chosen], effects[:, chosen]

    def best_response(self, prices: np.ndarray, choice: np.ndarray) -> np.ndarray:
        for _ in range(10):
            choice, shortfall, _ = self._program.improve(prices, self._program.evaluate(choice))
            if not shortfall:
                break
        return choice.astype(int)


def _beam(
    totals: np.ndarray, state: np.ndarray, effects: np.ndarray, merit: _Merit, deepest: int
) -> Iterator[np.ndarray]:
    """Sets of changes in distinct states, the most promising first."""
    clashes, codes = (
        state[:, None] == state,
        np.random.default_rng(0).integers(2**58, size=len(state)),
    )
    sums, sets, barred = totals[:, None], np.zeros((1, 0), int), np.zeros((1, len(state)), bool)
    found: list[tuple[float, np.ndarray]] = []
    for _ in range(deepest):
        merits = np.where(barred, -np.inf, merit(sums[..., None] + effects[:, None])).ravel()
        if not (count := min(4 * _BEAM, (merits > -np.inf).sum())):
            break
        best = np.argpartition(-merits, count - 1)[:count]
        parent, change = np.divmod(best := best[np.lexsort((best, -merits[best]))], len(state))
        # The same set is reached in many orders.
        kept = np.sort(
            np.unique(codes[sets[parent]].sum(axis=1) + codes[change], return_index=True)[1]
        )[:_BEAM]
        parent, change = parent[kept], change[kept]
        sums, sets = sums[:, parent] + effects[:, change], np.column_stack([sets[parent], change])
        barred = barred[parent] | clashes[change]
        found += zip(merits[best[kept[:2]]], sets, strict=False)
    return (own for _, own in sorted(found, key=lambda own: -own[0]))
