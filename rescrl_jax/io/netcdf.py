"""A Dataset as netCDF, laid out so that HDF5's checksums cover it.

HDF5 can checksum an array's chunks, and its own headers with the attributes in them. It cannot
checksum a scalar, nor text of variable length. So text is stored at a fixed length, and a scalar
is repeated in an attribute.
"""

import io
from collections.abc import MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING

import h5py
import numpy as np
import xarray

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_COPY = "checked_value"


def write_netcdf(dataset: xarray.Dataset, path: Path) -> None:
    dataset = dataset.drop_encoding().copy()
    for variable in dataset.variables.values():
        _protect(variable)
    with _QuietFile(path, "w+") as file:
        # Only from the format of HDF5 1.10 on does the index of the chunks have checksums too.
        options = {"libver": ("v110", "v110")}
        store = xarray.backends.H5NetCDFStore.open(file, mode="w", driver_kwds=options)
        try:
            dataset.dump_to_store(store)
            for node in (store.ds, *store.ds.variables.values()):
                _fix_lengths(node.attrs)
        finally:
            store.close()


def read_netcdf(path: Path) -> xarray.Dataset:
    try:
        # h5netcdf cannot tidy up after a damaged header, so h5py reads them all first.
        with h5py.File(path) as file:
            for node in (file, *(file[name] for name in file)):
                list(node.attrs)
        dataset = xarray.load_dataset(path, engine="h5netcdf")
        return _restored(dataset)
    # h5py has no error of its own, and damage raises any of these.
    except (LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"it is not a valid netCDF file: {error}") from None


def _protect(variable: xarray.Variable) -> None:
    if not variable.size:
        return
    variable.encoding["fletcher32"] = True
    if _is_text(variable):
        variable.encoding["dtype"] = "S1"
    elif not variable.ndim and variable.dtype.kind in "fiu":
        variable.attrs[_COPY] = variable.values[()]


def _is_text(variable: xarray.Variable) -> bool:
    if variable.dtype != object:
        return variable.dtype.kind == "U"
    return all(isinstance(item, str) for item in variable.values.flat)


def _fix_lengths(attributes: MutableMapping[str, object]) -> None:
    for name, value in list(attributes.items()):
        if isinstance(value, str):
            text = value.encode()
            # Text of length 1 would be read back as bytes.
            attributes[name] = np.array(text, h5py.string_dtype(length=max(2, len(text))))


def _restored(dataset: xarray.Dataset) -> xarray.Dataset:
    texts = {}
    for name, variable in dataset.variables.items():
        if _COPY in variable.attrs:
            if not np.array_equal(variable.attrs.pop(_COPY), variable.values, equal_nan=True):
                raise ValueError(f"{name!r} differs from its stored verification copy")
        elif variable.dtype == object and _is_text(variable):
            texts[name] = variable.to_base_variable().astype(str)
    return dataset.assign(texts).drop_encoding()


class _QuietFile(io.FileIO):
    """Hides a write error from HDF5, which would crash the process, and raises it at the end.

    Building the file in memory would be as safe, but would double the memory that results need.
    """

    _failure: OSError | None = None

    def write(self, data: "ReadableBuffer") -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and not self._failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._failure = error.with_traceback(None)
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error.with_traceback(None)
            return 0

    def __exit__(self, *_: object) -> None:
        self.close()
        if self._failure:
            raise self._failure
