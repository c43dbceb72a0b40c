"""Choosing the reader for a model's file or DataFrame."""

import os
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from rescrl_jax.io.building import ModelFile, Reading
from rescrl_jax.io.csv_model import read_csv_model
from rescrl_jax.io.log_model import Log
from rescrl_jax.io.npz_model import read_npz_model
from rescrl_jax.io.storm_model import read_storm_model
from rescrl_jax.model import checks

# By suffix, the reader and the largest file in GB. Any other suffix is read as a CSV.
_READERS = {".csv": (read_csv_model, 1), ".npz": (read_npz_model, 16)}
_READERS |= dict.fromkeys([".prism", ".nm", ".pm", ".jani", ".drn"], (read_storm_model, 2))


def read_model(source: str | os.PathLike[str] | pd.DataFrame, reading: Reading) -> ModelFile:
    if reading.horizon is not None:
        reading = reading._replace(horizon=checks.whole(reading.horizon, "the horizon", least=1))
    source, reader = checked_source(source)
    if reader is read_storm_model and (reading.terminal or reading.decimal):
        raise ValueError("terminal states and decimal marks are for CSV files")
    if reader is not read_storm_model and (reading.query or reading.constants or reading.soft):
        raise ValueError("query, constants and soft are for PRISM, JANI and DRN files")
    if not reading.is_log and (reading.columns or reading.drop_unlogged):
        raise ValueError("columns (--column) and drop_unlogged are for a log (--log)")
    if reading.is_log and reader is not read_csv_model:
        raise ValueError("a log must be a CSV or a DataFrame")
    return Log.read(source, reading).model() if reading.is_log else reader(source, reading)


def checked_source(source: object) -> tuple[Path | pd.DataFrame, Callable[..., ModelFile]]:
    """A DataFrame or the Path of a file that is not too large, and its reader."""
    if isinstance(source, pd.DataFrame):
        return source, read_csv_model
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"give a file's path or a DataFrame, not a {type(source).__name__}")
    path = Path(source)
    suffix = path.suffix.lower()
    size = path.stat().st_size / 1e9
    if suffix in (".xlsx", ".xls", ".ods"):
        raise ValueError("save the sheet as a UTF-8 CSV first")
    if suffix not in _READERS:
        suffix = ".csv"
    reader, max_size = _READERS[suffix]
    if size > max_size:
        raise ValueError(f"it is {size:.2f} GB, and the limit for a {suffix} is {max_size:g} GB")
    return path, reader
