"""The posterior of a policy's true values, given a subset of the logged transitions.

Each distinct transition has a Gamma weight, as in the Bayesian bootstrap (Rubin 1981). That makes
each state–action pair's next-state distribution Dirichlet, and captures the noise of its signals
too. For the bound on a constraint, each pair gets a pessimistic pseudo-count of ½.
"""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.sparse.linalg

from rescrl_jax.io.log_episodes import UNSEEN
from rescrl_jax.io.log_model import UNKNOWN, Log
from rescrl_jax.markov.graphs import largest_by
from rescrl_jax.model.constraints import Constraint
from rescrl_jax.model.problem import Problem
from rescrl_jax.promises.flows import Steps, Tables, totals_in_models

_PRIOR = 0.5  # the pseudo-count
_CONFIRMING = 5  # repeat observations, after which a signal with no variation is taken as known
_BATCH_ENTRIES = 2**20  # array entries in the models that are evaluated together
_LONG_SIGHTED = 1 - 1e-4  # a discount that ranks states like the undiscounted criterion


class Posterior:
    """The posterior of one signal's value. `problem` gives the criterion and any fixed start.

    Args:
        earned: the signal at each logged transition, signed so that more is better.
        worst: a lower bound on the signal at one transition.
        start_varies: whether the initial distribution is estimated from the log too.
    """

    def __init__(
        self, log: Log, problem: Problem, earned: np.ndarray, worst: float, start_varies: bool
    ) -> None:
        self._log = log
        self._problem = problem
        self._worst = worst
        self._starts = log.starts if start_varies else None
        columns = log.steps.pair, log.steps.successor, earned
        # For each logged transition, its index among the distinct transitions.
        self._kind = pd.DataFrame(dict(enumerate(columns))).groupby([0, 1, 2]).ngroup().to_numpy()
        _, first, counts = np.unique(self._kind, return_index=True, return_counts=True)
        pair, successor, earned = (column[first] for column in columns)
        self._steps = Steps(pair, successor, earned, times=counts.astype(float))

    def estimate(self, tables: Tables, chosen: np.ndarray | bool = True) -> float:
        """The plug-in estimate from these transitions, which must cover every pair in use."""
        steps = self._taken(tables, chosen)
        initial = np.asarray(self._problem.initial)[None]
        return float(self._totals(tables, steps, steps.times[None], initial)[0])

    def draws(
        self, tables: Tables, chosen: np.ndarray, count: int, random: np.random.Generator
    ) -> np.ndarray:
        """`count` posterior samples of the value, given these transitions and the prior."""
        values = self._state_values(tables)
        worst_state = int(np.where(self._log.is_end, np.inf, values).argmin())
        logged = self._taken(tables, chosen)
        successor = np.where(logged.successor == UNKNOWN, worst_state, logged.successor)
        against = self._half_steps(np.flatnonzero(_taken_pairs(tables)), values, worst_state)
        steps = Steps(*map(np.append, logged._replace(successor=successor), against))

        totals = []
        batch_size = max(1, _BATCH_ENTRIES // (len(steps.pair) + tables[0][1].size))
        for first in range(0, count, batch_size):
            models = min(batch_size, count - first)
            weights = random.gamma(steps.times, size=(models, len(steps.times))).clip(1e-100)
            initial = self._initial(values, models, random)
            totals.append(self._totals(tables, steps, weights, initial))
        drawn = np.concatenate(totals)
        # A Gamma weight of a tiny shape is almost 0, and must not violate a threshold of exactly 0.
        return np.where(abs(drawn) < 1e-12 * abs(self._worst), 0, drawn)

    def _totals(
        self, tables: Tables, steps: Steps, weights: np.ndarray, initial: np.ndarray
    ) -> np.ndarray:
        return totals_in_models(self._problem, tables, steps, self._log.is_end, weights, initial)

    def _taken(self, tables: Tables, chosen: np.ndarray | bool) -> Steps:
        counts = np.bincount(self._kind, np.broadcast_to(chosen, self._kind.shape))
        steps = self._steps._replace(times=counts)
        return steps.where((counts > 0) & _taken_pairs(tables)[steps.pair])

    def _initial(self, values: np.ndarray, models: int, random: np.random.Generator) -> np.ndarray:
        if self._starts is None:
            return np.tile(self._problem.initial, (models, 1))
        counts = self._starts.astype(float)
        counts[np.where(counts > 0, values, np.inf).argmin()] += _PRIOR
        weights = random.gamma(counts, size=(models, len(counts))).clip(1e-100 * (counts > 0))
        return weights / weights.sum(axis=1, keepdims=True)

    def _state_values(self, tables: Tables) -> np.ndarray:
        """(state,) values estimated from the whole log, used only to rank the states."""
        problem = self._problem
        steps = self._steps.where(self._steps.successor >= 0)
        states, actions = self._log.steps.shape
        shares = [
            weight * table.reshape(-1, states * actions).mean(axis=0) for weight, table in tables
        ]
        chance = np.sum(shares, axis=0)[steps.pair] * steps.times
        chance /= np.bincount(steps.pair, steps.times)[steps.pair]
        discount = min(float(problem.discount), 1 - 1 / (problem.horizon or np.inf), _LONG_SIGHTED)
        state = steps.pair // actions
        chain = scipy.sparse.csc_array((chance, (state, steps.successor)), (states, states))
        system = scipy.sparse.eye_array(states, format="csc") - discount * chain
        return scipy.sparse.linalg.spsolve(
            system, np.bincount(state, chance * steps.earned, states)
        )

    def _half_steps(self, pairs: np.ndarray, values: np.ndarray, worst_state: int) -> Steps:
        """The pseudo-counts. Each leads to the worst successor seen from its state, by any action.

        A fraction leads to the worst of all states instead: the fraction of the state's transitions
        whose successor was seen only once (at least one transition), which estimates the
        probability of an unseen successor (Good 1953). The policy has no action for an unseen
        state, so that fraction gets the worst signal.
        """
        steps = self._steps.where(self._steps.successor != UNSEEN)
        states, actions = self._log.steps.shape
        pairs = pairs[np.isin(pairs, steps.pair)]  # a terminal state has none
        successor = np.where(steps.successor == UNKNOWN, worst_state, steps.successor)
        where = steps.pair // actions, successor
        links = scipy.sparse.csr_array((steps.times, where), (states, states)).tocoo()
        best_first = np.argsort(-values[links.col], kind="stable")
        worst_seen = np.zeros(states, int)
        worst_seen[links.row[best_first]] = links.col[best_first]  # the last write to a state wins
        state = pairs // actions
        singletons = np.bincount(links.row, links.data == 1)[state]
        novelty = np.maximum(singletons, 1) / links.sum(axis=1)[state]
        anywhere = np.where(values[worst_seen] < values[worst_state], worst_seen, worst_state)
        halves = Steps(
            pair=np.tile(pairs, 2),
            successor=np.append(worst_seen[state], anywhere[state]),
            earned=np.append(self._worst_by_pair()[pairs], np.full(len(pairs), self._worst)),
            times=_PRIOR * np.append(1 - novelty, novelty),
        )
        return halves.where(halves.times > 0)

    def _worst_by_pair(self) -> np.ndarray:
        """A signal that never varies within a pair is known, and each pair keeps its own value.

        This needs repeats at more than one value, or a single rare event would look deterministic.
        """
        steps = self._steps
        size = math.prod(self._log.steps.shape)
        highest = largest_by(steps.pair, steps.earned, size)
        repeats = pd.Series(np.bincount(steps.pair, steps.times, size) - 1).clip(lower=0)
        by_value = repeats.groupby(highest).sum()
        is_confirmed = by_value.sum() - by_value.max() >= _CONFIRMING
        is_known = is_confirmed and (steps.earned == highest[steps.pair]).all()
        return highest if is_known else np.full(size, self._worst)


class Judge:
    """Estimates and bounds of a policy's reward and constraint values, where more is better."""

    def __init__(
        self,
        log: Log,
        problem: Problem,
        limits: Mapping[str, Constraint],
        start_varies: bool,
        risk: float,
        random: np.random.Generator,
    ) -> None:
        self._risk = risk
        self._random = random
        self._posteriors = []
        notes = problem.notes
        signals = [(notes.goal, notes.sign)]
        signals += [(limit.signal, limit.sign) for limit in limits.values()]
        for name, sign in signals:
            earned = sign * log.signal(name)
            # An unseen event has size 1, so that n trials bound its probability near 1/n.
            worst = earned.min() if earned.any() else min(sign, 0)
            self._posteriors.append(Posterior(log, problem, earned, worst, start_varies))

    def estimates(self, tables: Tables, chosen: np.ndarray | bool = True) -> np.ndarray:
        return np.array([posterior.estimate(tables, chosen) for posterior in self._posteriors])

    def bounds(self, tables: Tables, chosen: np.ndarray, draws_beyond: int) -> np.ndarray:
        """Each constraint's lower quantile, from enough samples that `draws_beyond` lie below."""
        count = math.ceil(draws_beyond / self._risk)
        draws = [
            posterior.draws(tables, chosen, count, self._random)
            for posterior in self._posteriors[1:]
        ]
        return np.quantile(draws, self._risk, axis=1, method="lower")


def _taken_pairs(tables: Tables) -> np.ndarray:
    """By state·A + action."""
    pairs = np.prod(tables[0][1].shape[-2:])
    return np.any([table.reshape(-1, pairs).any(axis=0) for _, table in tables], axis=0)
