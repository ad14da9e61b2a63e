"""The name, the type, the fill and the storage that one array takes in another format."""

from dataclasses import replace
from typing import Any

import numpy as np

from chunkwright.cf.fills import declared_mask, xarray_opens
from chunkwright.errors import UnsupportedError
from chunkwright.formats.convert.cf_tree import CfTree, is_zarr_format, original_dtype
from chunkwright.formats.convert.records import (
    MAX_COLUMNS,
    DType,
    column_types,
    count_columns,
    leaves,
    recast,
    with_text,
)
from chunkwright.formats.convert.text import TextSurvey
from chunkwright.formats.netcdf.data_model import legal_name, type_fault
from chunkwright.formats.zarr.dtypes import dtype_fault, storable
from chunkwright.formats.zarr.names import name_fault
from chunkwright.model.amending import original_of
from chunkwright.model.backing import cell_dtype
from chunkwright.model.compression import Compression
from chunkwright.model.dtypes import TEXT, dtype_metadata, is_text
from chunkwright.model.spec import ArraySpec, Format, Relayout
from chunkwright.model.tree import Tree
from chunkwright.model.types import Shape
from chunkwright.planning.default import default_chunks

_BARE_ARRAY_PATH = "/data"
_TIME_UNITS = {
    "D": "days",
    "h": "hours",
    "m": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}


def is_verbatim(source: Tree, target_format: Format) -> bool:
    """Whether a copy stays within one Zarr format, so that there is nothing to translate."""
    same_zarr = source.format == target_format and is_zarr_format(target_format)
    return same_zarr and not isinstance(original_of(source), CfTree)


def is_valueless(spec: ArraySpec) -> bool:
    """Whether an array holds nothing that would mean anything in another file."""
    return spec.null or "ref" in dtype_metadata(spec.dtype)


def target_path(source: Tree, path: str, target_format: Format) -> str:
    """Where an object goes: to its own path, unless the format does not allow that."""
    to_zarr = is_zarr_format(target_format)
    if path == "/":
        return _BARE_ARRAY_PATH if source.kind("/") == "array" and not to_zarr else path
    if target_format == "hdf5":
        return path
    return "/" + "/".join(map(_zarr_name if to_zarr else legal_name, path[1:].split("/")))


def target_dtype(dtype: np.dtype[Any], target_format: Format) -> np.dtype[Any]:
    """A type of that format that holds every value of `dtype`, or else `dtype` itself."""
    if is_zarr_format(target_format):
        return dtype if dtype_fault(dtype) else storable(dtype, int(target_format[-1]))
    if dtype.kind in "UT":
        return TEXT
    if dtype.kind in "Mm":
        return np.dtype("i8") if _time_unit(dtype) else dtype
    if target_format != "netcdf4":
        return dtype
    if is_text(dtype) and dtype != "S1":
        return TEXT
    return np.dtype({"b1": "i1", "f2": "f4"}.get(dtype.str[1:], dtype))


def type_attrs(dtype: np.dtype[Any], target_format: Format) -> dict[str, Any]:
    """Attributes from which xarray restores a type that `target_dtype` made an integer."""
    if target_dtype(dtype, target_format).kind != "i" or dtype.kind == "i":
        return {}
    if dtype.kind == "b":
        return {"dtype": "bool"}
    not_a_time = {"_FillValue": np.int64(np.iinfo("i8").min)}
    if dtype.kind == "m":
        return not_a_time | {"units": _time_unit(dtype), "dtype": dtype.name}
    units = f"{_time_unit(dtype)} since 1970-01-01"
    return not_a_time | {"units": units, "calendar": "proleptic_gregorian"}


def target_spec(view: Tree, path: str, target_format: Format, relayout: Relayout) -> ArraySpec:
    """The spec of an array's copy, from a `cf_view`. It raises if the values would be lost."""
    verbatim = is_verbatim(view, target_format)
    spec, description = view.spec(path), view.describe(path)
    if description.route == "unreadable" and not verbatim:
        raise UnsupportedError(
            f"cannot convert {path!r} in {view.location!r}, as it cannot be decoded: "
            f"{description.reason}. A copy to its own format carries it as it is."
        )
    compression = relayout.compression
    if compression == "keep":
        compression = kept_compression(spec.compression, view.format, target_format)
    stored = replace(spec, chunks=relayout.chunks, compression=compression, shards=relayout.shards)
    if verbatim:
        return stored

    dtype = spec.dtype if is_zarr_format(target_format) else original_dtype(view, path)
    if dtype.shape and target_format == "netcdf4":
        dtype = spec.dtype
    if dtype.shape and is_zarr_format(target_format):
        dtype = cell_dtype(dtype)  # Zarr has no array types, so it becomes a record.
    if dtype.names:
        dtype = _record_dtype(dtype, target_format, TextSurvey(view, path))
    dtype = target_dtype(dtype, target_format)
    if fault := _fault(dtype, target_format):
        raise UnsupportedError(
            f"cannot convert {path!r} in {view.location!r}: {fault}, so its values would be "
            "lost. Copy it to its own format instead."
        )
    attrs = {**view.attrs(path), **type_attrs(spec.dtype, target_format)}
    fill = _storage_fill(spec, dtype, declared_mask(attrs, dtype), target_format)
    stored = replace(stored, dtype=dtype, fill_value=fill)
    if is_zarr_format(target_format):
        return replace(stored, chunks=_chunks(stored, target_format))
    return _for_hdf5(stored, target_format)


def _zarr_name(name: str) -> str:
    if not name_fault(name):
        return name
    name = legal_name(name.replace("\\", "_"))
    return f"{name}_" if name_fault(name) else name


def _record_dtype(dtype: DType, target_format: Format, survey: TextSurvey) -> DType:
    """A record with the same columns, in a form that the format's own library reads."""

    def for_hdf5(text: DType, column: str) -> DType:
        return TEXT if text.kind == "U" else text

    def for_netcdf(text: DType, column: str) -> DType:
        nbytes = survey.extent(column).nbytes if text.hasobject else text.itemsize
        return text if text == "S1" else np.dtype(("S1", (nbytes,)))

    def for_zarr(text: DType, column: str) -> DType:
        if not text.hasobject:
            return text
        extent = survey.extent(column)
        is_str = extent.utf8 and dtype_metadata(text).get("vlen") is not bytes
        return np.dtype(f"{'U' if is_str else 'S'}{extent.nbytes}")

    if count_columns(dtype) > MAX_COLUMNS:
        return dtype
    if any(leaf.hasobject and not is_text(leaf) for leaf in leaves(dtype)):
        return dtype
    if not is_zarr_format(target_format):
        return with_text(dtype, for_netcdf if target_format == "netcdf4" else for_hdf5)
    # zarr-python reads no arrays in a record, and records in a record only in format 3.
    fields = [(name, for_zarr(column, name)) for name, column in column_types(dtype)]
    if target_format == "zarr3" and not dtype_fault(nested := with_text(dtype, for_zarr)):
        return nested
    return np.dtype(fields) if len(dict(fields)) == len(fields) else dtype


def _fault(dtype: np.dtype[Any], target_format: Format) -> str | None:
    if is_zarr_format(target_format):
        return dtype_fault(dtype)
    if target_format == "netcdf4":
        return type_fault(dtype)
    kinds = {leaf.kind for leaf in leaves(dtype)}
    return f"HDF5 has no type like {dtype}" if kinds & set("MmU") else None


def _time_unit(dtype: np.dtype[Any]) -> str | None:
    unit, multiple = np.datetime_data(dtype)
    return _TIME_UNITS.get(unit) if multiple == 1 else None


def kept_compression(
    compression: Compression | None, source_format: Format, target_format: Format
) -> Compression | None:
    """The compression that an array has in another format, if no other is asked for or chosen."""
    checksum = compression is not None and compression.checksum
    if is_zarr_format(target_format):
        kept = is_zarr_format(source_format)
        return compression if kept else Compression("zstd", checksum=checksum)
    if compression is None or compression.name in ("gzip", "none"):
        return compression
    if source_format == target_format and not compression.foreign:
        return compression
    # It is the one compressor that h5py and netCDF4 read without a plugin.
    return Compression("gzip", checksum=checksum)


def _storage_fill(spec: ArraySpec, dtype: np.dtype[Any], mask: Any, target_format: Format) -> Any:
    """Choose the copy's fill. In Zarr 2 and netCDF-4 it is the mask, where there is one."""
    if dtype.hasobject and not is_zarr_format(target_format):
        # libhdf5 cannot read, from a read-only file, an unwritten string that has a fill.
        return None
    if mask is not None and target_format in ("zarr2", "netcdf4"):
        return mask
    if spec.fill_value is None:
        return None
    if is_text(dtype) and dtype.kind != "S":
        fill = spec.fill_value
        is_bytes = dtype_metadata(dtype).get("vlen") is bytes
        fill = fill.decode(errors="replace") if isinstance(fill, bytes) and not is_bytes else fill
    elif dtype.names and dtype != spec.dtype:
        cell = np.zeros((), cell_dtype(spec.dtype))
        (cell["cell"] if spec.dtype.shape else cell)[...] = spec.fill_value
        fill = recast(cell, dtype)[()]
    elif dtype.shape and spec.dtype.names:
        fill = recast(np.array(spec.fill_value, spec.dtype), cell_dtype(dtype))["cell"]
    else:
        fill = np.array(spec.fill_value, spec.dtype.base).astype(dtype.base)[()]
    masks_nothing = dtype.kind == "f" and np.isnan(fill)
    return None if target_format == "zarr2" and xarray_opens(spec) and not masks_nothing else fill


def _chunks(spec: ArraySpec, target_format: Format) -> Shape:
    if spec.chunks is not None:
        return spec.chunks
    # An axis that has records already is cut like any other: a copy is read more than it grows.
    empty = [axis for axis, length in enumerate(spec.shape) if not length]
    return default_chunks(spec.shape, spec.dtype.itemsize, unlimited=empty, format=target_format)


def _for_hdf5(spec: ArraySpec, target_format: Format) -> ArraySpec:
    spec = replace(spec, shards=None, encoding=None)
    if not spec.shape:
        return replace(spec, chunks=None, compression=None)
    if spec.dtype.hasobject:
        # Filters would see only pointers to the values, and netCDF refuses them there.
        spec = replace(spec, compression=None)
    maxshape = tuple(most or None for most in spec.maxshape)
    if spec.chunks is None and spec.compression is None and maxshape == spec.shape:
        return spec
    limits = zip(_chunks(spec, target_format), maxshape, strict=True)
    chunks = tuple(min(length, most or length) for length, most in limits)
    return replace(spec, chunks=chunks, maxshape=maxshape)
