"""Storing a network once, however many runs share it.

In a file, `parameters` is replaced by three variables: `networks` (network, parameter) has the
distinct rows, `network_number` says which is each run's, and `own_parameters` has the few numbers
at the end of a run's vector that are not shared.
"""

from typing import TYPE_CHECKING

import numpy as np

from rescrl_jax.batching.pytrees import size_of
from rescrl_jax.core.parameters import shapes_of, unshared_size

if TYPE_CHECKING:
    import xarray

_STORED = "networks", "network_number", "own_parameters"


def _own_columns(results: "xarray.Dataset", runs: "xarray.DataArray") -> list[slice]:
    """For each run, where its own numbers are."""
    layouts = results["parameter_layout"].broadcast_like(runs).transpose(*runs.dims).values.ravel()
    shapes = {layout: shapes_of(layout) if layout else None for layout in set(layouts)}
    columns = {
        layout: slice(size_of(tree) - unshared_size(tree), size_of(tree))
        for layout, tree in shapes.items()
    }
    return [columns[layout] for layout in layouts]


def with_networks_once(results: "xarray.Dataset") -> "xarray.Dataset":
    if (
        "parameter_layout" not in results
        or "parameter" not in results.dims
        or not results.sizes["parameter"]
    ):
        return results
    parameters = results["parameters"].transpose(..., "parameter")
    runs = parameters.isel(parameter=0)
    columns = _own_columns(results, runs)
    if not (width := max((span.stop - span.start for span in columns), default=0)):
        return results
    rows = parameters.values.reshape(len(columns), -1).copy()
    own_rows = np.full((len(rows), width), np.nan, rows.dtype)
    for row, own_row, span in zip(rows, own_rows, columns, strict=True):
        own_row[: span.stop - span.start], row[span] = row[span], 0
    # Rows are compared as bytes, so that NaN equals NaN.
    distinct, numbers = np.unique(rows.view(f"V{rows[0].nbytes}").ravel(), return_inverse=True)
    stored = (
        (("stored_network", "parameter"), distinct.view(rows.dtype).reshape(len(distinct), -1)),
        (runs.dims, numbers.reshape(runs.shape)),
        ((*runs.dims, "own_parameter"), own_rows.reshape(*runs.shape, width)),
    )
    return results.drop_vars("parameters").assign(dict(zip(_STORED, stored, strict=True)))


def with_every_network(stored: "xarray.Dataset") -> "xarray.Dataset":
    if not set(_STORED) <= set(stored):
        return stored
    networks, numbers, own_rows = (stored[name] for name in _STORED)
    rows = networks.values[numbers.values.ravel()]
    own_values = own_rows.values.reshape(len(rows), -1)
    for row, own_row, span in zip(rows, own_values, _own_columns(stored, numbers), strict=True):
        row[span] = own_row[: span.stop - span.start]
    parameters = (*numbers.dims, "parameter"), rows.reshape(*numbers.shape, -1)
    return stored.drop_vars(_STORED).assign(parameters=parameters)
