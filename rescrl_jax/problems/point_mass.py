"""A problem with continuous states and actions, whose resilient optimum is known.

Every signal is quadratic in a linear system with Gaussian noise. So the best response to any λ
is a linear-quadratic regulator, and the dual is a smooth function of a few variables.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from rescrl_jax.model import checks
from rescrl_jax.model.constraints import at_most
from rescrl_jax.model.environment import Environment

if TYPE_CHECKING:
    import xarray

_DRAG, _PUSH, _TIME_STEP = 0.7, 0.3, 0.4  # v ← drag·v + push·action, and then x ← x + time·v
_START_SPREAD, _NOISE = 0.3, 0.05  # standard deviations, of each position and velocity
_EFFORT = 0.05  # the weight of the squared action


def tracking(
    target: Sequence[float] = (0.3, 1.0),
    beacons: Sequence[Sequence[float]] = ((-1.0, 0.0), (1.0, 0.0)),
    limits: Sequence[float] = (15.0, 24.0),
    horizon: int = 30,
    unit: float = 1.0,
) -> Environment:
    """A noisy point mass is rewarded for being near a target, and must stay near far-apart beacons.

    The reward is minus the squared distance from the target, less a little for effort. `limits`
    bound the totals of the squared distances from the beacons, and by default cannot both be met.
    Every signal and threshold is multiplied by `unit`.
    """
    mass = _PointMass.of(target, beacons, limits, horizon, unit)
    constraints = {
        name: at_most(name, limit)  # type: ignore[arg-type]
        for name, limit in zip(mass.names, unit * mass.limits, strict=True)
    }
    unbounded = np.full(len(target), np.inf)
    return Environment(
        mass.reset,
        mass.step,
        actions=(-unbounded, unbounded),
        horizon=horizon,
        constraints=constraints,
    )


def optimum(
    alpha: ArrayLike,
    target: Sequence[float] = (0.3, 1.0),
    beacons: Sequence[Sequence[float]] = ((-1.0, 0.0), (1.0, 0.0)),
    limits: Sequence[float] = (15.0, 24.0),
    horizon: int = 30,
    unit: float = 1.0,
) -> "xarray.Dataset":
    """The exact answers to `tracking` under `QuadraticCost`, labelled as a sweep over α is."""
    import xarray

    mass = _PointMass.of(target, beacons, limits, horizon, unit)
    alphas = np.atleast_1d(checks.positive(alpha, "alpha"))
    prices = np.array([mass.best_prices(weight * unit) for weight in alphas])
    relaxation = -prices / (2 * alphas[:, None])
    reward = -unit * np.array([mass.best_totals(price)[0] for price in prices])
    variables = {
        "reward_value": ("alpha", reward),
        "objective": ("alpha", reward - alphas * (relaxation**2).sum(axis=1)),
        "relaxation": (("alpha", "constraint"), relaxation),
        "multiplier": (("alpha", "constraint"), prices),
    }
    return xarray.Dataset(variables, {"alpha": alphas, "constraint": mass.names, "method": "Exact"})


@dataclass(frozen=True, eq=False)
class _PointMass:
    places: np.ndarray  # (1 + beacon, dimension): the target, and then the beacons
    limits: np.ndarray
    horizon: int
    unit: float

    @classmethod
    def of(cls, target: Any, beacons: Any, limits: Any, horizon: int, unit: float) -> "_PointMass":
        places = checks.finite([target, *beacons], "the target and the beacons")
        limits = checks.finite(limits, "limits")
        if places.ndim != 2 or limits.shape != (len(beacons),):
            raise ValueError("give the target and each beacon as a point, and a threshold for each")
        horizon = checks.whole(horizon, "horizon", least=1)
        return cls(places, limits, horizon, float(checks.positive(unit, "unit")))

    @property
    def names(self) -> list[str]:
        return [f"beacon{number}" for number in range(1, len(self.places))]

    def reset(self, key: Array) -> tuple[Array, Array]:
        """The state's rows are the position and the velocity."""
        state = _START_SPREAD * jax.random.normal(key, (2, self.places.shape[1]))
        return state, state

    def step(self, key: Array, state: Array, action: Array) -> Any:
        velocity = _DRAG * state[1] + _PUSH * action
        state = jnp.stack([state[0] + _TIME_STEP * velocity, velocity])
        state += _NOISE * jax.random.normal(key, state.shape)
        to_target, *to_beacons = self.unit * jnp.sum((state[:1] - self.places) ** 2, axis=1)
        reward = -to_target - self.unit * _EFFORT * jnp.sum(action**2)
        signals = {"reward": reward, **dict(zip(self.names, to_beacons, strict=True))}
        return state, state, signals, False

    def best_totals(self, prices: np.ndarray) -> np.ndarray:
        """Minus the reward, and each beacon's total, under the best response and in a unit of 1.

        The weighted distances add up to one distance, from the weighted mean of the places. About
        that point every dimension is the same regulator, on (position, velocity).
        """
        weights = np.append(1, prices)
        centre = weights @ self.places / weights.sum()
        drift = np.array([[1, _TIME_STEP * _DRAG], [0, _DRAG]])
        push = np.array([_TIME_STEP * _PUSH, _PUSH])
        to_go, gains = np.zeros((2, 2)), []
        for _ in range(self.horizon):  # Riccati's recursion, from the last step
            after = to_go + np.diag([weights.sum(), 0])
            gains.append(push @ after @ drift / (_EFFORT + push @ after @ push))
            to_go = drift.T @ after @ (drift - np.outer(push, gains[-1]))
        mean = np.stack([-centre, 0 * centre])
        covariance = _START_SPREAD**2 * np.eye(2)
        totals = np.zeros(len(self.places))
        for gain in reversed(gains):
            effort = np.sum((gain @ mean) ** 2) + len(centre) * gain @ covariance @ gain
            closed_loop = drift - np.outer(push, gain)
            mean = closed_loop @ mean
            covariance = closed_loop @ covariance @ closed_loop.T + _NOISE**2 * np.eye(2)
            totals += np.sum((centre + mean[0] - self.places) ** 2, axis=1)
            totals += len(centre) * covariance[0, 0]
            totals[0] += _EFFORT * effort
        return totals

    def best_prices(self, alpha: float) -> np.ndarray:
        """The λ ≥ 0 that minimises the dual, in a unit of 1."""
        from scipy.optimize import minimize  # slow to import

        def dual(prices: np.ndarray) -> tuple[float, np.ndarray]:
            totals = self.best_totals(prices)
            slack = self.limits - totals[1:]
            value = prices @ slack - totals[0] + prices @ prices / (4 * alpha)
            return value, slack + prices / (2 * alpha)

        first = np.ones(len(self.limits))
        return minimize(dual, first, jac=True, bounds=[(0, None)] * len(first), tol=1e-14).x
