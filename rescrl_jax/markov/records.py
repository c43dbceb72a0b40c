"""What the NumPy engine and the JAX one both give back. It imports no solver."""

from typing import Any, NamedTuple

import numpy as np

from rescrl_jax.aliases import AnyArray

# The relative precision to which float64 data determines a constraint's value.
RESOLUTION = 256 * float(np.finfo(np.float64).eps)


class Totals(NamedTuple):
    """A policy's values from the initial distribution, by signal."""

    values: Any
    sizes: Any  # the totals of |signal|
    rounding: Any  # how far rounding may have moved `values`
    unsolved: Any  # how much further an inexact solve may have

    @classmethod
    def of(cls, values: AnyArray, sizes: AnyArray, held: AnyArray, residual: AnyArray) -> "Totals":
        """`held` and `residual` are |V| and |Bellman residual| by state, summed over the visits."""
        noise = float(np.finfo(values.dtype).eps) * (sizes + held)
        within = residual.clip(None, 4 * noise)
        return cls(values, sizes, noise + within, residual - within)


class Mixture(NamedTuple):
    """A mixture of k deterministic policies: one is drawn at the start and followed throughout."""

    weights: np.ndarray  # (k,) the probability of each, largest first
    actions: np.ndarray  # (k, state), or (k, step, state) with a horizon


class BestResponse(NamedTuple):
    bound: Any  # no policy has a higher value
    rounding: Any  # the part of the bound that allows for rounding
    actions: Any  # (state,) that attain it


class Endless(ValueError):
    """A signal can be gained for ever at `state`, or no policy from `start` is sure to end."""

    def __init__(self, signal: int, state: int, start: int | None = None) -> None:
        super().__init__(signal, state, start)
        self.signal, self.state, self.start = signal, state, start
