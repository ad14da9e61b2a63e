"""The format-neutral description of an array."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from chunkwright.model.compression import Compression
from chunkwright.model.types import Shape

Format: TypeAlias = Literal["hdf5", "netcdf4", "netcdf3", "zarr2", "zarr3"]


@dataclass(frozen=True, slots=True)
class ArraySpec:
    """An array as it is, or as it is to be created."""

    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape | None
    """None if the values are not stored in chunks."""
    dims: tuple[str | None, ...]
    """A name for each axis, or None where it has none."""
    maxshape: tuple[int | None, ...]
    """How far each axis may grow; None is without limit."""
    fill_value: Any = field(default=None, compare=False)
    """What unwritten cells read as, not CF's `_FillValue`. To create: None is the default."""
    compression: Compression | None = None
    shards: Shape | None = None
    null: bool = False
    """An HDF5 array that has a type but no shape at all. Its `shape` is given as (0,)."""
    elsewhere: bool = False
    """Its values lie in other arrays or files: it is virtual, or has external storage."""
    encoding: Any = field(default=None, compare=False)
    """The exact codecs, in terms that only the format knows. Other formats ignore it."""


class Dimension(NamedTuple):
    length: int
    unlimited: bool


class Description(NamedTuple):
    """What `inspect` tells about how an array is stored."""

    storage: str
    """One of chunked, sharded, contiguous, compact, virtual, external and records."""
    filters: tuple[str, ...]
    """In the order of writing, such as ("shuffle", "gzip:4")."""
    stored_nbytes: int
    route: Literal["fast", "library", "unreadable"]
    reason: str = ""
    """Why the route is not the fast one."""


@dataclass(frozen=True, slots=True)
class Relayout:
    """How one array is to be stored in a copy."""

    chunks: Shape | None
    """None keeps an array without chunks so, where the target's format allows."""
    compression: Compression | Literal["keep"] | None = "keep"
    shards: Shape | None = None
