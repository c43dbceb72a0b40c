"""Models drawn from a log's posterior, and what a policy earns in them.

Each distinct logged step has a Gamma weight, as in the Bayesian bootstrap (Rubin 1981). That makes
each pair's successors Dirichlet, and carries the noise of its signals too. The prior adds half a
step to every successor that is seen from the state under any action. Where a signal is noisy, it
adds half a step more with the worst value that is seen from the state.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from rescrl_jax.io.log_model import Log
from rescrl_jax.io.rows import Rows
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.interface import meaning_of

_PRIOR = 0.5
_AT_ONCE = 2**20  # numbers in the models that are evaluated together


class Posterior:
    """`earned` is (row, signal), where more is better: the reward, and then each limit's."""

    def __init__(self, log: Log, earned: np.ndarray, has_starts: bool) -> None:
        self._log, self._has_starts, rows = log, has_starts, log.rows
        steps = pd.DataFrame(earned).assign(pair=rows.pair, successor=rows.successor)
        self._kind = steps.groupby(list(steps), sort=False).ngroup().to_numpy()
        distinct = steps.drop_duplicates()
        steps = pd.concat([distinct, prior := _prior(steps, rows.shape[1])], ignore_index=True)
        self._prior = np.repeat([0, _PRIOR], [len(distinct), len(prior)])
        self._pair, self._successor = (steps.pop(name).to_numpy() for name in ("pair", "successor"))
        self.earned = steps.to_numpy()

    def _weights(self, chosen: np.ndarray) -> np.ndarray:
        return self._prior + np.bincount(self._kind[chosen], minlength=len(self._prior))

    def _start_weights(self, chosen: np.ndarray) -> np.ndarray:
        return self._log.starts(chosen) + _PRIOR * (self._log.starts() > 0)

    def mean(self, chosen: np.ndarray) -> tuple[Rows, np.ndarray, np.ndarray]:
        """The mean model after these rows, what its rows earn, and its start.

        A pair that they lack is unavailable, but a state that they lack has its commonest action.
        """
        counts, whole = self._log.counts(chosen), self._log.counts()
        is_usual = np.arange(whole.shape[1]) == whole.argmax(axis=1, keepdims=True)
        kept = np.where(counts.any(axis=1, keepdims=True), counts > 0, is_usual).ravel()[self._pair]
        pair, weights = self._pair[kept], self._weights(chosen)[kept]
        chance = weights / np.bincount(pair, weights)[pair]
        rows = replace(self._log.rows, pair=pair, successor=self._successor[kept], chance=chance)
        return rows, self.earned[kept], self._start_weights(chosen)

    def totals(
        self, chosen: np.ndarray, problem: CMDP, tables: list[Any], count: int, random: Any
    ) -> np.ndarray:
        """(draw, signal) under the criterion of `problem`, for a mixture of (weight, table)."""
        is_used = np.any(
            [own.reshape(-1, own[(0,) * (own.ndim - 2)].size).any(0) for _, own in tables], 0
        )
        weights = self._weights(chosen) * is_used[self._pair]
        used = np.flatnonzero(weights)
        size = max(1, _AT_ONCE // (len(used) + tables[0][1].size))
        parts = [min(size, count - first) for first in range(0, count, size)]
        found = (
            self._draw(
                chosen,
                problem,
                tables,
                used,
                random.gamma(weights[used], size=(n, len(used))),
                random,
            )
            for n in parts
        )
        return np.concatenate(list(found))

    def _draw(
        self, chosen: Any, problem: CMDP, tables: list[Any], used: Any, weights: Any, random: Any
    ) -> np.ndarray:
        """The models are set side by side as one, so that a single evaluation serves them all."""
        count, (states, actions) = len(weights), self._log.rows.shape
        copy = np.arange(count)[:, None] * states
        pair, successor = (
            (copy * actions + self._pair[used]).ravel(),
            (copy + self._successor[used]).ravel(),
        )
        weights = weights.ravel().clip(1e-100)
        chance = weights / np.bincount(pair, weights)[pair]
        starts = np.tile(problem.initial, (count, 1))
        if self._has_starts:
            starts = random.gamma(self._start_weights(chosen), size=(count, states)).clip(
                1e-100 * (starts > 0)
            )
        rows = Rows(pair, successor, chance, range(count * states), range(actions))
        arguments = rows.arguments((starts / starts.sum(axis=1, keepdims=True)).ravel())
        words: dict[str, Any] = {
            "discount": problem.discount,
            "horizon": problem.horizon,
            "long_run": problem.long_run,
        }
        words |= {"state_names": None, "action_names": None}
        model = meaning_of(
            CMDP.from_arrays(reward=np.zeros(rows.shape), **arguments | words)
        ).on_host()
        flows = np.zeros(rows.shape)
        for weight, table in tables:
            table = np.tile(table, (count, 1))
            flows += weight * (model.visits_of(table)[..., None] * table).reshape(
                -1, *rows.shape
            ).sum(axis=0)
        return count * (flows.ravel()[pair] * chance).reshape(count, -1) @ self.earned[used]


def _prior(steps: pd.DataFrame, actions: int) -> pd.DataFrame:
    """Its steps, in the same columns."""
    signals, move = list(steps.columns[:-2]), ["pair", "successor"]
    steps = steps.assign(state=steps["pair"] // actions)
    by_move, by_pair = steps.groupby(move)[signals], steps.groupby("pair")[signals].mean()
    by_link = steps.groupby(["state", "successor"])[signals].mean()
    pairs = steps[["state", "pair"]].drop_duplicates()
    prior = pairs.merge(by_link.index.to_frame(index=False), on="state")

    def at(table: pd.DataFrame, *keys: str) -> np.ndarray:
        return prior[list(keys)].join(table, on=list(keys))[signals].to_numpy()

    # A move that the action has never made earns the worse of what the action and the move do.
    seen, guess = (
        at(by_move.mean(), *move),
        np.minimum(at(by_pair, "pair"), at(by_link, "state", "successor")),
    )
    prior[signals] = np.where(np.isnan(seen), guess, seen)
    if (is_noisy := (by_move.max() > by_move.min()).any().to_numpy()).any():
        worst = steps.drop_duplicates("pair").copy()
        least = steps.groupby("state")[signals].min().loc[worst["state"]].to_numpy()
        worst[signals] = np.where(is_noisy, least, worst[signals])
        prior = pd.concat([prior, worst])
    return prior[[*signals, *move]]
