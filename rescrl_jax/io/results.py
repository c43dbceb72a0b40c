"""A sweep's results, as netCDF and as a table."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import numpy as np
import pandas as pd

from rescrl_jax.files import atomically, require_known_format
from rescrl_jax.io.shared_networks import with_every_network, with_networks_once
from rescrl_jax.io.stored_labels import decode_labels, encode_labels
from rescrl_jax.io.text import naming
from rescrl_jax.model.labels import as_texts, labels_at
from rescrl_jax.sweeps.results import FORMAT_VERSION
from rescrl_jax.sweeps.variables import with_is_optimal

if TYPE_CHECKING:
    import xarray

_INNER = {"state", "action", "step"}


def save_results(results: "xarray.Dataset", path: str | os.PathLike[str]) -> None:
    """Write a Dataset from `sweep` as netCDF, whole or not at all."""
    from rescrl_jax.io.netcdf import write_netcdf

    if not hasattr(results, "data_vars"):
        raise ValueError(
            f"save_results takes a Dataset, not a {type(results).__name__}. To save one run, call "
            "`sweep` in place of `solve`, with no `over`."
        )
    # netCDF names cannot hold a slash, which a constraint's name can bring into an axis.
    names = {n: str(n).replace("%", "%25").replace("/", "%2F") for n in results.coords}
    stored = with_networks_once(results).rename(
        {old: new for old, new in names.items() if old != new}
    )
    for name in {"state", "action"} & stored.coords.keys():
        labels = stored[name].values.ravel().tolist()
        if stored[name].dtype == object:  # whole numbers stay so, and other values become text
            plain = labels if all(type(label) is int for label in labels) else as_texts(labels)
            axes, shape = stored[name].dims, stored[name].shape
            coordinates = {name: (axes, np.reshape(plain, shape))}
            if any(type(label) not in (int, str) for label in labels) or plain != labels:
                texts = [json.dumps(label) for label in encode_labels(labels)]
                coordinates[f"{name}_as_json"] = axes, np.reshape(texts, shape)
            stored = stored.assign_coords(coordinates)
    with atomically(Path(path)) as scratch:
        write_netcdf(stored.assign_attrs(format_version=FORMAT_VERSION), scratch)


def load_results(path: str | os.PathLike[str]) -> "xarray.Dataset":
    """Read what `save_results` or `rescrl run` wrote. A damaged file raises ValueError."""
    from rescrl_jax.io.netcdf import read_netcdf

    os.stat(path)
    with naming(path):
        stored = read_netcdf(Path(path))
        if "format_version" not in stored.attrs:
            raise ValueError("it has no format_version, so rescrl-jax did not write it")
        require_known_format(stored.attrs["format_version"], FORMAT_VERSION)
        stored = with_is_optimal(_with_labels(with_every_network(stored)))
    return stored.rename({n: unquote(str(n)) for n in stored.coords if "%" in str(n)})


def _with_labels(stored: "xarray.Dataset") -> "xarray.Dataset":
    """Labels that are neither text nor whole numbers are stored as JSON, beside their texts."""
    for name in ("state", "action"):
        if (encoded := stored.coords.get(f"{name}_as_json")) is not None:
            labels = decode_labels(list(map(json.loads, encoded.values.flat)))
            values = labels_at(labels, range(len(labels))).reshape(encoded.shape)
            stored = stored.drop_vars(encoded.name).assign_coords({name: (encoded.dims, values)})
        # Before format 4, problems whose labels differed were given numbers that label nothing.
        is_doubtful = stored.attrs["format_version"] < 4 and "instance" in stored.coords
        if (
            is_doubtful
            and name in stored.indexes
            and list(stored.indexes[name]) == list(range(stored.sizes[name]))
        ):
            stored = stored.drop_vars(name)
    return stored


def run_axes(results: "xarray.Dataset") -> list[str]:
    """The dimensions that tell runs apart."""
    first = next(iter(results.data_vars.values()))
    return [str(name) for name in first.dims if name not in {*_inner(results), "constraint"}]


def run_columns(results: "xarray.Dataset") -> list[str]:
    """The `run_axes`, each followed by the settings of its table if it is one."""

    def settings(axis: str) -> list[str]:
        along = (str(name) for name, coord in results.coords.items() if coord.dims == (axis,))
        return [name for name in along if name not in (axis, "method", "hard", "per_step")]

    return [name for axis in run_axes(results) for name in (axis, *settings(axis))]


def _inner(results: "xarray.Dataset") -> set[str]:
    """The dimensions within a run. In a discounted sweep, `time` and `draw` may be a user's."""
    learnt = {"parameter"} if "parameters" in results else set()
    return _INNER | learnt | ({"time", "draw"} if "criterion" in results.attrs else set())


def summary(results: "xarray.Dataset") -> pd.DataFrame:
    """A row for each run. A variable by constraint gives columns such as `multiplier.NAME`."""
    axes = run_axes(results)
    columns = {}
    for name, variable in results.data_vars.items():
        if _inner(results) & set(variable.dims) or name in ("parameter_layout", "trained_on"):
            continue
        if "constraint" not in variable.dims:
            columns[str(name)] = variable.values.ravel()
            continue
        for label in variable["constraint"].values:
            columns[f"{name}.{label}"] = variable.sel(constraint=label).values.ravel()
    if not axes:
        return pd.DataFrame(columns)
    index = pd.MultiIndex.from_product([results[axis].values for axis in axes], names=axes)
    rows = pd.DataFrame(columns, index).reset_index()
    for position, name in enumerate(run_columns(results)):
        if name not in axes:
            along = index.get_level_values(results[name].dims[0])
            rows.insert(position, name, results[name].to_series()[along].to_numpy())
    return rows
