"""What the episodic and average-reward criteria share: available pairs, and evaluation."""

import numpy as np
import scipy.sparse

from rescrl_jax.host.model import Followed, Model, available_flat_indices
from rescrl_jax.host.program import Policy
from rescrl_jax.markov.chain import FULL_PRECISION, Recurrence
from rescrl_jax.markov.graphs import reached
from rescrl_jax.markov.pairs import Pairs
from rescrl_jax.markov.records import Totals
from rescrl_jax.markov.systems import Systems

_TRACE = 1e-290  # is kept by a state that can be reached, however rare it is


class UndiscountedModel(Model):
    may_need_mixture = True

    def __init__(
        self,
        matrix: scipy.sparse.csr_array,
        signals: np.ndarray,
        initial: np.ndarray,
        mask: np.ndarray | None,
    ) -> None:
        self._given = matrix, signals, mask
        self.shape = signals.shape[:2]
        self.initial = initial / initial.sum()
        self.flat_indices = available_flat_indices(self.shape, mask)
        self.pairs = Pairs.of(matrix[self.flat_indices], self.flat_indices // self.shape[1])
        self.signals = signals.reshape(-1, signals.shape[2]).take(self.flat_indices, axis=0)

    def _earns(self, passing: np.ndarray, staying: np.ndarray) -> np.ndarray:
        """Of these flows, the ones that count."""
        raise NotImplementedError

    def follow(
        self, table: np.ndarray, near: Policy | None = None, patient: bool = True
    ) -> Followed:
        """Its totals are sums over its flows, each of which is known to all its digits."""
        chances = table.ravel()[self.flat_indices]
        steps = Pairs(self.pairs.graph(chances), np.arange(self.pairs.states))
        live = reached(steps.moves, self.initial > 0)
        steps = steps.within(live, np.flatnonzero(live))
        chain = Recurrence(steps, Systems(steps.graph))
        closed = chain.is_closed
        closed_steps = steps.within(closed, np.flatnonzero(closed))
        classes = Recurrence(closed_steps, Systems(closed_steps.graph))
        visits = self.initial[live, None]
        shares = np.zeros(len(closed))  # of all time, in the long run
        if patient or not (classes.cycle.is_slow or (not closed.all() and chain.passing.is_slow)):
            if not closed.all():
                visits = chain.passing.solve(visits, transpose=True, error=FULL_PRECISION)
            shares[closed] = classes.limit(visits[closed], transpose=True)[:, 0].clip(_TRACE)
        passing, staying = np.zeros((2, len(live)))
        passing[live] = visits[:, 0].clip(_TRACE) * ~closed
        staying[live] = shares / shares.sum()
        counted = self._earns(passing, staying)[self.pairs.owner] * chances
        used = np.flatnonzero(counted)
        sizes = counted[used] @ abs(self.signals[used])
        # Whatever is lost on the way to the closed classes shows a solve that has failed.
        unsolved = sizes * np.where(abs(1 - shares.sum()) < 1e-12, 0, np.nan)
        totals = Totals.of(
            counted[used] @ self.signals[used], sizes, held=8 * sizes, residual=unsolved
        )
        return Followed(totals, passing, staying)
