"""From the arguments of `create_array` to a checked spec."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from chunkwright.arrays.arguments import checked_dtype, lengths
from chunkwright.errors import DataError, OptionError, WrongTypeError
from chunkwright.model.capabilities import CAPABILITIES
from chunkwright.model.compression import Compression, parse_compression
from chunkwright.model.limits import MAX_CHUNK_NBYTES
from chunkwright.model.spec import ArraySpec, Format
from chunkwright.model.types import Shape
from chunkwright.model.units import format_size
from chunkwright.planning import grammar
from chunkwright.planning.default import default_chunks
from chunkwright.planning.shards import choose_shards, parse_shards
from chunkwright.planning.storage import storage_named
from chunkwright.planning.variable import Variable

Dims = tuple[str | None, ...]


def new_spec(
    path: str,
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
    """The spec of the array to create at `path`, which errors call `label`."""
    if shape is None and data is None:
        raise OptionError(f"cannot create {label}: give its data, or a shape")
    shape = lengths(data.shape if shape is None else shape, "shape", label)
    dtype = checked_dtype("f8" if dtype is None else dtype, label)
    names = _dims(dims, data, len(shape), label)
    limits = shape if maxshape is None else _limits(maxshape, shape, label)
    can = CAPABILITIES[format]
    if isinstance(compression, str) and compression == "default":
        compression = Compression("zstd") if can.chunk_files else None
    compression = parse_compression(compression)
    fill = None if fill_value is None else _fill(fill_value, dtype, label)
    array = Variable(path, ArraySpec(shape, dtype, None, names, limits))

    if chunks is False and can.contiguous:
        if compression is not None or limits != shape:
            raise OptionError(
                f"{label} needs chunks to be compressed or to grow: drop chunks=False"
            )
        cut = None
    else:
        cut = _chunks(chunks, array, format, label)
    if maxshape is None and cut is not None and not can.shared_dimensions:
        limits = (None,) * len(shape)
    if shards is not None:
        shards = _shards(shards, array, cut or array.spec.whole, format, label)
    cut = None if not shape and can.contiguous else cut
    return ArraySpec(shape, dtype, cut, names, limits, fill, compression, shards)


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


def _chunks(value: Any, array: Variable, format: Format, label: str) -> Shape:
    """The chunks that `value` asks for, or else the default ones."""
    spec = array.spec
    if value is None or value is False or grammar.is_auto(value):
        growing = spec.unlimited | {axis for axis, length in enumerate(spec.shape) if not length}
        itemsize = max(spec.dtype.itemsize, 1)
        return default_chunks(spec.shape, itemsize, unlimited=growing, format=format)
    chunks = _per_axis(value, "chunks", array, label)
    if (nbytes := math.prod(chunks) * spec.dtype.itemsize) > MAX_CHUNK_NBYTES:
        raise OptionError(
            f"chunks of {chunks} would take {format_size(nbytes)} each in {label}. "
            "Choose chunks under 4 GiB."
        )
    return chunks


def _shards(value: Any, array: Variable, chunks: Shape, format: Format, label: str) -> Shape | None:
    """The shards that `value` asks for. A bare number is a length here, as it is for chunks."""
    choice = parse_shards(value) if isinstance(value, str | bool) else None
    if choice is None or isinstance(choice, grammar.Lengths):
        return _per_axis(value, "shards", array, label)
    if not CAPABILITIES[format].shards and isinstance(choice, int):
        raise OptionError(f"only Zarr format 3 has shards. Leave them out for {label}.")
    if not CAPABILITIES[format].shards:
        return None
    return choose_shards(array, chunks, choice, storage_named("local"), planned=False)


def _per_axis(value: Any, option: str, array: Variable, label: str) -> Shape:
    """A length for each axis. One number serves them all, and axes that are not named are whole."""
    spec = array.spec
    if isinstance(planned := getattr(value, "chunks", None), Mapping):
        value = {dim: length for dim, length in planned.items() if dim in spec.dims} or planned
    try:
        given = grammar.parse_shape(value, option, rank=len(spec.shape))
        if given.rank not in (None, len(spec.shape)):
            raise OptionError("give a length, or -1 for all of it, for each axis.")
        given.check([array])
        asked = given.on(array)
    except (OptionError, WrongTypeError) as error:
        raise OptionError(
            f"{option}={value!r:.80} does not fit {label}, of shape {spec.shape}: {error}"
        ) from None
    return tuple(
        n if asked.get(axis, -1) == -1 else asked[axis] for axis, n in enumerate(spec.whole)
    )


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
