"""From the arguments of `create_array` to a checked spec."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from chunkwright.errors import DataError, OptionError
from chunkwright.model.compression import Compression, parse_compression
from chunkwright.model.limits import MAX_CHUNK_NBYTES, MAX_RANK
from chunkwright.model.messages import suggestion
from chunkwright.model.spec import ArraySpec, Format
from chunkwright.model.types import Shape
from chunkwright.model.units import format_size
from chunkwright.planning.default import default_chunks

Dims = tuple[str | None, ...]


def lengths(value: Any, option: str, label: str, *, least: int = 0) -> Shape:
    """One whole number or several, as a tuple."""
    try:
        given = value if hasattr(value, "__len__") else (value,)
        found = tuple(operator.index(length) for length in given)
    except TypeError:
        found = (least - 1,)
    if len(found) > MAX_RANK or any(not least <= length < 2**63 for length in found):
        raise OptionError(
            f"{option}={value!r:.80} makes no sense for {label}. Give a whole number from {least} "
            f"for each of at most {MAX_RANK} axes."
        )
    return found


def axis_of(dim: Any, dims: Sequence[str | None], label: str) -> int:
    if isinstance(dim, str) and dim in dims:
        return dims.index(dim)
    if hasattr(dim, "__index__") and -len(dims) <= dim < len(dims):
        return operator.index(dim) % len(dims)
    hint = suggestion(dim, filter(None, dims), "named dimensions")
    raise OptionError(f"{label}, with {len(dims)} axes, has no dimension {dim!r}. {hint}")


def new_spec(
    label: str,
    format: Format,
    data: Any,
    *,
    shape: Any,
    dtype: Any,
    chunks: Any,
    compression: Any,
    fill_value: Any,
    dims: Any,
    maxshape: Any,
    shards: Any,
) -> ArraySpec:
    if shape is None and data is None:
        raise OptionError(f"cannot create {label}: give its data, or a shape")
    shape = lengths(data.shape if shape is None else shape, "shape", label)
    dtype = checked_dtype("f8" if dtype is None else dtype, label)
    names = _dims(dims, data, len(shape), label)
    limits = shape if maxshape is None else _limits(maxshape, shape, label)
    zarr = format.startswith("zarr")
    if isinstance(compression, str) and compression == "default":
        compression = Compression("zstd") if zarr else None
    compression = parse_compression(compression)

    if chunks is False and not zarr:
        if compression is not None or limits != shape:
            raise OptionError(
                f"{label} needs chunks to be compressed or to grow: drop chunks=False"
            )
        cut = None
    elif chunks is None or isinstance(chunks, bool) or (type(chunks) is str and chunks == "auto"):
        growing = [axis for axis, limit in enumerate(limits) if limit is None or not shape[axis]]
        cut = default_chunks(shape, max(dtype.itemsize, 1), unlimited=growing, format=format)
    else:
        cut = _per_axis(chunks, "chunks", shape, names, label)
        if (nbytes := math.prod(cut) * dtype.itemsize) > MAX_CHUNK_NBYTES:
            raise OptionError(
                f"chunks of {cut} would take {format_size(nbytes)} each in {label}. "
                "Choose chunks under 4 GiB."
            )
    if maxshape is None and cut is not None and format != "netcdf4":
        limits = (None,) * len(shape)
    if shards is not None:
        shards = _per_axis(shards, "shards", shape, names, label)
    fill = None if fill_value is None else _fill(fill_value, dtype, label)
    return ArraySpec(
        shape, dtype, cut if shape or zarr else None, names, limits, fill, compression, shards
    )


def checked_dtype(dtype: Any, label: str) -> np.dtype[Any]:
    try:
        found: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError):
        raise OptionError(f"dtype={dtype!r:.60} is no NumPy type, for {label}. Try 'f4'.") from None
    return np.dtypes.StringDType() if found == np.dtype("U0") else found


def _dims(dims: Any, data: Any, rank: int, label: str) -> Dims:
    if dims is None:
        inherited = getattr(data, "dims", None)
        if not isinstance(inherited, tuple) or len(inherited) != rank:
            return (None,) * rank
        return tuple(dim if isinstance(dim, str) else None for dim in inherited)
    names = tuple(dims) if isinstance(dims, Sequence) and not isinstance(dims, str) else (dims,)
    if len(names) != rank or not all(
        name is None or (isinstance(name, str) and name) for name in names
    ):
        raise OptionError(
            f"dims={dims!r:.80} does not fit {label}. Give a name for each of its {rank} axes."
        )
    return names


def _limits(maxshape: Any, shape: Shape, label: str) -> tuple[int | None, ...]:
    given = tuple(maxshape) if isinstance(maxshape, Sequence) else (maxshape,)
    numbers = lengths([2**62 if limit is None else limit for limit in given], "maxshape", label)
    if len(given) != len(shape) or any(a < b for a, b in zip(numbers, shape, strict=True)):
        raise OptionError(
            f"maxshape={maxshape!r} does not fit {label}, of shape {shape}. Give None, or no "
            "less than the length, for each axis."
        )
    return tuple(None if limit is None else n for limit, n in zip(given, numbers, strict=True))


def _per_axis(value: Any, option: str, shape: Shape, dims: Dims, label: str) -> Shape:
    """Axes that a mapping leaves out stay whole."""
    if isinstance(planned := getattr(value, "chunks", None), Mapping):
        value = {dim: length for dim, length in planned.items() if dim in dims} or planned
    if isinstance(value, Mapping):
        by_axis = {axis_of(dim, dims, label): length for dim, length in value.items()}
        value = [by_axis.get(axis, -1) for axis in range(len(shape))]
    if isinstance(value, tuple | list):
        value = tuple(-1 if length is None else length for length in value)
    given = lengths(value, option, label, least=-1)
    if not hasattr(value, "__len__"):
        given *= len(shape)
    if len(given) != len(shape) or 0 in given:
        raise OptionError(
            f"{option}={value!r:.80} does not fit {label}, of shape {shape}. Give a length of at "
            "least 1, or -1 for all of it, for each axis."
        )
    return tuple(max(n, 1) if c == -1 else c for c, n in zip(given, shape, strict=True))


def _fill(value: Any, dtype: np.dtype[Any], label: str) -> Any:
    if dtype.hasobject or dtype.kind == "U":
        return value
    try:
        with np.errstate(all="raise"):
            fill = np.array(value, dtype.base)
        fill = np.broadcast_to(fill, dtype.shape) if dtype.shape else fill.reshape(())
        if dtype.base.kind in "biu" and np.any(fill != value):
            raise ValueError
    except (TypeError, ValueError, ArithmeticError):
        raise DataError(
            f"fill_value={value!r:.60} does not fit {label}, of type {dtype}. Change one of them."
        ) from None
    return fill[()]
