"""Running statistics of episodes' totals, and the confidence bounds that they give."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Tally(NamedTuple):
    """Each array but the count of episodes is by signal."""

    episodes: Array
    mean: Array
    lowest: Array
    highest: Array
    # The sums of the squared and cubed deviations. They are in units of `_scale`, as powers of
    # large totals would overflow.
    squares: Array
    cubes: Array

    @classmethod
    def of(cls, totals: Array, counted: Array) -> "Tally":
        """`totals` is by (episode, signal), and `counted` by episode."""
        is_counted = counted[:, None]
        count = jnp.sum(counted, dtype=float)
        lowest = jnp.min(totals, axis=0, where=is_counted, initial=jnp.inf)
        highest = jnp.max(totals, axis=0, where=is_counted, initial=-jnp.inf)
        mean = jnp.sum(totals / jnp.maximum(count, 1), axis=0, where=is_counted)
        mean = jnp.where(count > 0, jnp.clip(mean, lowest, highest), 0)
        deviations = jnp.where(is_counted, totals - mean[None], 0) / _scale(lowest, highest)[None]
        powers = (jnp.sum(deviations**power, axis=0) for power in (2, 3))
        return cls(count, mean, lowest, highest, *powers)

    @classmethod
    def empty(cls, signals: int) -> "Tally":
        return cls.of(jnp.zeros((1, signals)), jnp.zeros(1, bool))

    def merged(self, other: "Tally") -> "Tally":
        """Each part's deviations are moved to the joint mean."""
        count = self.episodes + other.episodes
        mean = self.mean + other.episodes / jnp.maximum(count, 1) * (other.mean - self.mean)
        lowest = jnp.minimum(self.lowest, other.lowest)
        highest = jnp.maximum(self.highest, other.highest)
        scale = _scale(lowest, highest)
        squares = cubes = jnp.zeros_like(mean)
        for part in (self, other):
            ratio = jnp.minimum(_scale(part.lowest, part.highest) / scale, 1)
            shift = jnp.where(part.episodes > 0, part.mean - mean, 0) / scale
            own_squares = ratio**2 * part.squares
            squares += own_squares + part.episodes * shift**2
            cubes += ratio**3 * part.cubes + 3 * shift * own_squares + part.episodes * shift**3
        return Tally(count, mean, lowest, highest, squares, cubes)

    @property
    def standard_error(self) -> Array:
        spread = jnp.sqrt(self.squares / (self.episodes * (self.episodes - 1)))
        return _scale(self.lowest, self.highest) * spread

    def lower_bound(self, quantile: float, worst: Array | float = jnp.inf) -> Array:
        """A one-sided confidence bound on the mean, at this quantile of the standard normal.

        One pseudo-episode is added, with the lowest total seen or `worst` if that is lower. The
        bound is a quantile of the Bayesian bootstrap's mean, by the Cornish–Fisher expansion, with
        skewness used only to lower it. For a binary event, it is close to Clopper–Pearson.
        """
        worst = jnp.minimum(self.lowest, worst)
        tally = self.merged(Tally.of(worst[None], jnp.ones(1, bool)))
        skewness = 2 * tally.cubes / jnp.where(tally.squares > 0, tally.squares, 1) ** 1.5
        errors = quantile + (quantile**2 - 1) * jnp.maximum(-skewness, 0) / 6
        return jnp.maximum(tally.mean - errors * tally.standard_error, worst)

    def upper_bound(self, quantile: float) -> Array:
        negated = Tally(
            self.episodes, -self.mean, -self.highest, -self.lowest, self.squares, -self.cubes
        )
        return -negated.lower_bound(quantile)


def _scale(lowest: Array, highest: Array) -> Array:
    return jnp.where(highest > lowest, highest - lowest, 1)
