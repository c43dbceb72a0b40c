"""A local search that changes the actions of a few states at a time.

One change shifts every total by about the state's occupancy times the action's advantage (Kakade
and Langford 2002). So a knapsack problem, solved by beam search, picks a few changes that together
just meet the constraints. The result is evaluated exactly, and the next round corrects its error.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rescrl_jax.algorithms.deterministic.candidates import Candidates
from rescrl_jax.core.solution import Solution
from rescrl_jax.host.criteria.discounted import DiscountedModel
from rescrl_jax.host.program import Policy
from rescrl_jax.model.problem import Problem

_ENDING = 1e-8  # termination probability per step, to approximate undiscounted advantages
_CHANGES = 120  # single changes that the beam search may combine
_BEAM = 100  # its width
_DEEPEST = 12  # the most changes that are made at once
_TRIED = 3  # sets of changes that are evaluated in each round
_LEAST = 1e-4  # smallest relative effect of a change on a constraint, unless all effects are small
_KICK = 0.2  # standard deviation of the noise added to log λ at a restart
_PATIENCE = 5  # rounds without improvement before a restart from perturbed multipliers


class _Evaluated(NamedTuple):
    policy: Any  # as the guide has evaluated it
    totals: np.ndarray


def exchange(
    problem: Problem, found: Candidates, relaxed: Solution, rounds: int, watch: Callable[[], None]
) -> None:
    """Offer `found` better policies, starting from the rounded stochastic optimum."""
    merit = _Merit(found, relaxed)
    guide = _Guide(problem, found, merit)
    rng = np.random.default_rng(0)
    current = guide.evaluate(guide.choice_of(found.best.actions))
    depth = _DEEPEST
    stalled_rounds = 0
    best_merit = merit(current.totals)
    for _ in range(rounds):
        watch()
        if found.is_matched(relaxed.objective + relaxed.gap):
            return
        pairs, state, effects = guide.changes(current.policy, rng if stalled_rounds else None)
        sets = _beam(current.totals, state, effects, merit, depth)
        choices = (_changed(current.policy.choice, state[subset], pairs[subset]) for subset in sets)
        tried = map(guide.evaluate, itertools.islice(filter(guide.is_new, choices), _TRIED))
        after = max(tried, key=lambda trial: merit(trial.totals), default=current)
        # Where the estimates misled, fewer changes are made at once.
        is_better = merit(after.totals) > merit(current.totals)
        current = after
        depth = min(_DEEPEST, depth + 2) if is_better else max(2, depth // 2)
        # Gains that are tiny relative to the gap could continue indefinitely.
        has_gained = merit(current.totals) - best_merit > 0.02 * abs(relaxed.objective - best_merit)
        stalled_rounds = 0 if has_gained else stalled_rounds + 1
        best_merit = max(best_merit, merit(current.totals))
        if stalled_rounds == _PATIENCE:
            prices = merit.prices * np.exp(rng.normal(0, _KICK, len(merit.prices)))
            current = guide.evaluate(guide.best_response(prices, current.policy.choice))
            depth = _DEEPEST
            stalled_rounds = 0
            best_merit = merit(current.totals)


def _changed(choice: np.ndarray, states: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    choice = choice.copy()
    choice[states] = pairs
    return choice


class _Merit:
    """The objective, with a steep penalty for violating a hard constraint."""

    def __init__(self, found: Candidates, relaxed: Solution) -> None:
        totals = found.best.followed.totals
        self._bounds = found.bounds
        self.prices = np.append(1, relaxed.multiplier)
        self.units = np.maximum(abs(found.bounds), totals.sizes[1:])
        self.units[self.units == 0] = 1
        inverse_curvature, steepest = found.cost.responses()
        self._half_curvatures = np.divide(
            0.5, inverse_curvature, out=0 * inverse_curvature, where=inverse_curvature > 0
        )
        steep = 3 * self.prices[1:] + 0.01 * (totals.sizes[0] or 1) / self.units
        self._slopes = np.where(found.hard, steep, np.where(steepest < np.inf, steepest, 0))

    def __call__(self, totals: np.ndarray) -> Any:
        """Along the first axis."""
        merit = totals[0]
        for total, bound, slope, half_curvature in zip(
            totals[1:], self._bounds, self._slopes, self._half_curvatures, strict=True
        ):
            missed = np.maximum(bound - total, 0)
            merit = merit - missed * (slope + half_curvature * missed)
        return merit


class _Guide:
    """Fast approximate evaluations. Only promising policies are then evaluated exactly."""

    def __init__(self, problem: Problem, found: Candidates, merit: _Merit) -> None:
        self._program: Any = found.model.program if problem.is_compiled else None
        if self._program is None:
            data: Any = problem.evaluator
            transitions = problem.transition_matrix()
            self._program = DiscountedModel(
                transitions, data.signals, data.initial, data.mask, 1 - _ENDING
            )
        self._scale = _ENDING if problem.long_run else 1
        self._found = found
        self._merit = merit
        self._pairs = self._program.available()[0]
        self._owner = self._program.owner_of(self._pairs)
        self._seen: set[bytes] = set()

    def choice_of(self, actions: np.ndarray) -> np.ndarray:
        flat_indices = self._program.steps_of(self._pairs, self._pairs)[0]
        taken = self._found.table(actions).ravel()[flat_indices] > 0
        return _changed(np.zeros(self._program.states, int), self._owner[taken], self._pairs[taken])

    def is_new(self, choice: np.ndarray) -> bool:
        return choice.tobytes() not in self._seen

    def evaluate(self, choice: np.ndarray) -> _Evaluated:
        self._seen.add(choice.tobytes())
        found = self._found
        policy = self._program.evaluate(choice)
        totals = self._scale * policy.totals
        best = found.best
        is_met = (totals[1:] - found.bounds >= -1e-6 * self._merit.units)[found.hard].all()
        if is_met and (
            best.shortfall or self._merit(totals) > self._merit(best.followed.totals.values)
        ):
            flat_indices = self._program.steps_of(choice, choice)[0]
            states, taken = np.divmod(flat_indices, found.model.shape[-1])
            actions = _changed(best.actions.ravel(), states, taken)
            exact = found.judge(actions.reshape(best.actions.shape))
            totals = exact.followed.totals.values if exact.shortfall < np.inf else totals
        return _Evaluated(policy, totals)

    def changes(self, policy: Policy, rng: "np.random.Generator | None") -> tuple[np.ndarray, ...]:
        """The pairs that shift the constraint values most cheaply, their states and effects."""
        merit = self._merit
        signals = zip(np.eye(len(policy.totals)), policy.values.T, strict=True)
        effects = np.array(
            [self._program.gains(weights, values)[self._pairs] for weights, values in signals]
        )
        effects = np.nan_to_num(effects * self._scale * policy.visits[self._owner])
        moved = abs(effects[1:].T / merit.units).max(axis=1, initial=0)
        loss = -merit.prices @ effects
        least = min(_LEAST, moved.max() / 100)
        is_useful = (moved > least) & (policy.choice[self._owner] != self._pairs)
        scores = np.where(is_useful, loss / np.sqrt(moved + least), np.inf)
        scores *= 1 if rng is None else np.exp(rng.normal(size=len(scores)))
        chosen = np.argsort(scores, kind="stable")[: min(_CHANGES, is_useful.sum())]
        return self._pairs[chosen], self._owner[chosen], effects[:, chosen]

    def best_response(self, prices: np.ndarray, choice: np.ndarray) -> np.ndarray:
        for _ in range(10):
            choice, shortfall, _ = self._program.improve(prices, self._program.evaluate(choice))
            if not shortfall:
                break
        return choice.astype(int)


def _beam(
    totals: np.ndarray, state: np.ndarray, effects: np.ndarray, merit: _Merit, depth: int
) -> Iterator[np.ndarray]:
    """Sets of changes in distinct states, the most promising first."""
    clashes = state[:, None] == state
    # A set is hashed as the sum of its members' random codes.
    codes = np.random.default_rng(0).integers(2**58, size=len(state))
    sums = totals[:, None]
    sets = np.zeros((1, 0), int)
    barred = np.zeros((1, len(state)), bool)
    found: list[tuple[float, np.ndarray]] = []
    for _ in range(depth):
        merits = np.where(barred, -np.inf, merit(sums[..., None] + effects[:, None])).ravel()
        count = min(4 * _BEAM, (merits > -np.inf).sum())
        if not count:
            break
        best = np.argpartition(-merits, count - 1)[:count]
        best = best[np.lexsort((best, -merits[best]))]
        parent, change = np.divmod(best, len(state))
        # The same set is reached in many orders.
        hashes = codes[sets[parent]].sum(axis=1) + codes[change]
        _, first_seen = np.unique(hashes, return_index=True)
        kept = np.sort(first_seen)[:_BEAM]
        parent = parent[kept]
        change = change[kept]
        sums = sums[:, parent] + effects[:, change]
        sets = np.column_stack([sets[parent], change])
        barred = barred[parent] | clashes[change]
        found += zip(merits[best[kept[:2]]], sets, strict=False)
    return (subset for _, subset in sorted(found, key=lambda scored: -scored[0]))
