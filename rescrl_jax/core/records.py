"""A run's records as flat dicts, for `callback=`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rescrl_jax.core.solution import History

Record = dict[str, object]
Callback = Callable[[Record], object]
_NOT_NUMBERS = "step", "policy", "average", "metrics"


def flat_records(history: History, constraints: Sequence[str]) -> Iterator[Record]:
    """A field by constraint gives keys such as "multiplier.NAME". The caller adds the step."""
    names = (field.name for field in dataclasses.fields(History))
    fields = {name: getattr(history, name) for name in names if name not in _NOT_NUMBERS}
    columns = {}
    for name, values in (fields | (history.metrics or {})).items():
        values = np.asarray(values)
        if values.ndim == 1:
            columns[name] = values.tolist()
        elif values.ndim:
            columns |= {f"{name}.{c}": values[:, i].tolist() for i, c in enumerate(constraints)}
    for row in zip(*columns.values(), strict=True):
        yield dict(zip(columns, row, strict=True))
