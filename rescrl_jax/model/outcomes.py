"""Per-transition signals. Solvers need only the expectation, but sampling draws an outcome."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from rescrl_jax.aliases import AnyArray
from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.model.checks import array_module

_Span = tuple[AnyArray, AnyArray]  # the first entry of each search, and the one past its last


@pytree
@dataclass(frozen=True)
class Outcomes:
    """Sparse rows, one for each (layer, state, action). Steps that differ have different layers.

    A transition may have several entries, as when two demands both empty a stock.
    """

    starts: Any  # (row + 1,) where each row's entries begin
    successors: Any  # (entry,) ascending within a row
    values: Any  # (entry,)
    shares: Any  # (entry,) cumulative probability given the transition, up to this entry
    elsewhere: Any  # (layer, state, action) what a transition with no entry earns
    which: Any = None  # (step,) the layer of each, if there are several
    final: Any = None  # (state,) what the last step adds, in a problem `by_rows`

    @classmethod
    def of_table(cls, table: Any) -> "Outcomes | None":
        """From (S·A, S) values, as a CSR or a traced array. None if no row's values differ."""
        pairs, states = table.shape
        elsewhere = np.zeros((1, states, pairs // states))
        if isinstance(table, Array):
            starts = np.arange(pairs + 1) * states
            successors = np.tile(np.arange(states), pairs)
            values = table.ravel()
        else:
            table.sum_duplicates()
            if (table.max(axis=1) != table.min(axis=1)).nnz == 0:
                return None
            starts, successors, values = table.indptr, table.indices, table.data
        return cls(_ints(starts), _ints(successors), values, np.ones(len(values)), elsewhere)

    @classmethod
    def of_pairs(cls, table: AnyArray) -> "Outcomes":
        """Outcomes for a (state, action) or (step, state, action) signal, to stack with others."""
        layers = table.reshape(-1, *table.shape[-2:])
        which = _ints(np.arange(len(table))) if table.ndim == 3 else None
        starts = _ints(np.zeros(layers.size + 1))
        return cls(starts, starts[:1], np.zeros(1), np.ones(1), layers, which)

    @classmethod
    def in_layers(cls, layers: Sequence["Outcomes"], which: np.ndarray) -> "Outcomes":
        """One for a horizon, in which step t has the layer `which[t]`."""
        xp = array_module(layers)
        offsets = np.cumsum([0, *(len(layer.values) for layer in layers)])
        starts = [
            layer.starts[:-1] + offset for layer, offset in zip(layers, offsets, strict=False)
        ]
        # A layer may end in entries that no row has. They go to its last row, past any successor.
        successors = [
            np.where(np.arange(len(layer.values)) < layer.starts[-1], layer.successors, 2**31 - 1)
            for layer in layers
        ]
        return cls(
            starts=_ints(np.concatenate([*starts, offsets[-1:]])),
            successors=_ints(np.concatenate(successors)),
            values=xp.concatenate([layer.values for layer in layers]),
            shares=xp.concatenate([layer.shares for layer in layers]),
            elsewhere=xp.concatenate([layer.elsewhere for layer in layers]),
            which=_ints(which),
        )

    def times(self, sign: int) -> "Outcomes":
        return dataclasses.replace(self, values=sign * self.values, elsewhere=sign * self.elsewhere)

    def kept_if(self, is_kept: Array, table: Array, expected: Array) -> "Outcomes":
        """These if `is_kept`, and otherwise those of `table`, which does not vary by transition.

        `expected` is their own expectation. Both arrays are by (state, action), or by step too.
        """
        if table.ndim == 3:  # each step gets a layer with no entries, to use instead
            steps = np.arange(len(table), dtype=np.int32)
            which = 0 * steps if self.which is None else self.which
            return dataclasses.replace(
                self,
                starts=jnp.pad(self.starts, (0, table.size), "edge"),
                elsewhere=jnp.concatenate([self.elsewhere, table]),
                which=jnp.where(is_kept, which, len(self.elsewhere) + steps),
            )
        entries = np.arange(len(self.values), dtype=np.int32)
        pair = (jnp.searchsorted(self.starts, entries, side="right") - 1) % table.size
        change = table - expected  # 0 if they are kept, but it carries the table's derivative
        return dataclasses.replace(
            self,
            values=jnp.where(is_kept, self.values + change.ravel()[pair], table.ravel()[pair]),
            elsewhere=jnp.where(is_kept, self.elsewhere + change[None], table[None]),
        )

    def earned(
        self, step: int | Array, pair: AnyArray, successor: AnyArray, uniform: AnyArray
    ) -> Any:
        """`pair` is state·A + action. `uniform` chooses among the entries of one transition."""
        return self._look_up(self.values, step, pair, successor, uniform)

    def expected(self, step: int, pair: AnyArray, successor: AnyArray, chance: AnyArray) -> Any:
        """By (state, action), under these transitions."""
        xp = array_module(self, chance)

        def sums(groups: AnyArray, terms: AnyArray, size: int) -> Any:
            return xp.bincount(groups, terms, **{"minlength" if xp is np else "length": size})

        # A transition's last entry has the cumulative probability 1, so the next begins another.
        is_first = xp.append(True, self.shares[:-1] == 1)
        weights = self.shares - xp.where(is_first, 0, xp.roll(self.shares, 1))
        transition = xp.cumsum(is_first.astype(np.int32)) - 1
        means = sums(transition, weights * self.values, len(self.values))[transition]
        earned = self._look_up(means, step, pair, successor, 0.0)
        shape = self.elsewhere.shape[1:]
        terms = xp.where(chance != 0, chance * earned, 0)
        return sums(pair, terms, shape[0] * shape[1]).reshape(shape)

    def _look_up(
        self,
        values: AnyArray,
        step: int | Array,
        pair: AnyArray,
        successor: AnyArray,
        uniform: AnyArray | float,
    ) -> Any:
        """By bisection, for the row's first entry that is not before (successor, uniform)."""
        xp = array_module(self, values, pair)
        tables = self.starts, self.successors, self.shares, values, self.elsewhere.ravel()
        starts, successors, shares, values, elsewhere = map(xp.asarray, tables)
        pair = xp.asarray(pair).astype(np.int32)
        successor = xp.asarray(successor).astype(np.int32)
        if self.which is not None:
            pair = pair + xp.asarray(self.which)[step] * self.elsewhere[0].size

        def halve(span: _Span, _: object = None) -> _Span:
            low, high = span
            middle = xp.minimum(low + (high - low) // 2, len(values) - 1)
            probed = successors[middle]
            is_before = (probed < successor) | ((probed == successor) & (shares[middle] <= uniform))
            is_before &= low < high
            return xp.where(is_before, middle + 1, low), xp.where(is_before, high, middle)

        span: _Span = starts[pair], starts[pair + 1]
        if xp is np:
            rounds = int(np.diff(starts).max()).bit_length()
            entry = functools.reduce(halve, range(rounds), span)[0]
        else:
            rounds = len(values).bit_length()
            entry = lax.fori_loop(0, rounds, lambda _, span: halve(span), span)[0]
        within = xp.minimum(entry, len(values) - 1)
        is_listed = (entry < span[1]) & (successors[within] == successor)
        return xp.where(is_listed, values[within], elsewhere[pair])

    def padded(self, shape: tuple[int, int, int], entries: int, steps: int | None) -> "Outcomes":
        """Padded to `shape` (layers, states, actions) and `entries`, with a layer for each step."""
        grow = [(0, new - old) for new, old in zip(shape, self.elsewhere.shape, strict=True)]
        counts = np.pad(np.diff(self.starts).reshape(self.elsewhere.shape), grow)
        which = _ints(np.zeros(steps)) if steps and self.which is None else self.which

        def lengthened(by_entry: np.ndarray) -> np.ndarray:
            return np.pad(by_entry, (0, entries - len(by_entry)), "edge")

        return Outcomes(
            starts=_ints(np.append(0, counts.cumsum())),
            successors=lengthened(self.successors),
            values=lengthened(self.values),
            shares=lengthened(self.shares),
            elsewhere=np.pad(self.elsewhere, grow),
            which=which,
        )


class Listed(NamedTuple):
    """A signal from a list of outcomes, as in a file or an environment's `P`."""

    expected: Any  # by (state, action), or `by_step`
    outcomes: Outcomes | None


def listed(
    pair: np.ndarray,
    successor: np.ndarray,
    chance: np.ndarray,
    values: np.ndarray,
    shape: tuple[int, int],
) -> Any:
    """The signal of these rows: `Listed`, or by (state, action) if it depends on nothing else."""
    size = shape[0] * shape[1]
    expected = np.bincount(pair, chance * values, size).reshape(shape)
    pair, successor, chance, values = (
        column[chance > 0] for column in (pair, successor, chance, values)
    )
    common = np.zeros(size)
    common[pair] = values
    varies = np.bincount(pair[values != common[pair]], minlength=size) > 0
    if not varies.any():
        return expected
    rows = np.flatnonzero(varies[pair])
    rows = rows[np.argsort(pair[rows] * shape[0] + successor[rows], kind="stable")]
    pair, successor, chance = pair[rows], successor[rows], chance[rows]
    is_last = np.append((np.diff(pair) != 0) | (np.diff(successor) != 0), True)
    transition = np.cumsum(is_last) - is_last
    shares = _running_sums(chance / np.bincount(transition, chance)[transition], transition)
    outcomes = Outcomes(
        _ints(np.searchsorted(pair, np.arange(size + 1))),
        _ints(successor),
        values[rows],
        np.where(is_last, 1, np.minimum(shares, np.nextafter(1, 0))),
        np.where(varies, expected.ravel(), common).reshape(1, *shape),
    )
    return Listed(expected, outcomes)


def _running_sums(terms: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Prefix sums by group, so rounding errors stay within a group (Hillis and Steele 1986)."""
    reach = 1
    while (is_same := groups[reach:] == groups[:-reach]).any():
        terms[reach:] += is_same * terms[:-reach]
        reach *= 2
    return terms


def _ints(values: ArrayLike) -> np.ndarray:
    return np.asarray(values).astype(np.int32)
