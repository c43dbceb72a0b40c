"""Testing whether a log is stationary: a pair's outcomes must not depend on the step."""

import numpy as np

_FALSE_ALARMS = 1e-4  # the false-alarm probability for each signal of a stationary log


def step_that_differs(pair: np.ndarray, step: np.ndarray, values: np.ndarray) -> int | None:
    """A step before which the values clearly differ from those of the same pairs later on.

    Their deviations from their pairs' means sum to about 0 over any set of steps. Bennett's
    inequality (1962) says how near, for rare events too.
    """
    if len(step) == 0 or step.max() == 0:
        return None
    group = np.unique(pair, return_inverse=True)[1]
    counts = np.bincount(group)
    residual = values - (np.bincount(group, values) / counts)[group]
    largest = abs(residual).max()
    if not largest > 1e-9 * abs(values).max():
        return None
    residual = residual / largest
    variance = (np.bincount(group, residual**2) / np.maximum(counts - 1, 1))[group]

    last = int(step.max())
    cuts = np.unique([*range(1, min(last, 4) + 1), *np.geomspace(1, last, 12).astype(int)])
    sums = abs(np.bincount(step, residual).cumsum())[cuts - 1]
    before = np.bincount(step, variance).cumsum()[cuts - 1]
    # The steps after a cut have the same sum, and may give the tighter bound.
    variances = np.minimum(before, variance.sum() - before).clip(1e-12)
    # Bennett's bound is 2·exp(−exponent) at each cut, and a union bound covers all the cuts.
    exponent = (variances + sums) * np.log1p(sums / variances) - sums
    is_clear = exponent.max() > np.log(2 * len(cuts) / _FALSE_ALARMS)
    return int(cuts[exponent.argmax()]) if is_clear else None
