"""The format-neutral description of an array."""

import math
from collections.abc import Sequence
from dataclasses import field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from chunkwright.model.compression import Compression
from chunkwright.model.frozen import frozen
from chunkwright.model.types import Shape

Format: TypeAlias = Literal["hdf5", "netcdf4", "netcdf3", "zarr2", "zarr3"]

PHONY = "phony_dim_"
"""The prefix of the dimensions that netCDF makes up for axes that have none."""


def tell_axes_apart(dims: Sequence[str | None]) -> bool:
    """Whether names say which axis is which in any file. Those made up depend on the lengths."""
    return len({name for name in dims if name and not name.startswith(PHONY)}) == len(dims)


@frozen
class ArraySpec:
    """The one description of an array: as it is, as it is planned, or as it is to be created."""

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

    @classmethod
    def of(
        cls, shape: Shape, dtype: np.dtype[Any], chunks: Shape | None = None, **others: Any
    ) -> "ArraySpec":
        """A spec whose axes have no names and cannot grow, unless `others` says so."""
        others = {"dims": (None,) * len(shape), "maxshape": shape, **others}
        return cls(shape, dtype, chunks, **others)

    @property
    def nbytes(self) -> int:
        """The size of all its values, as NumPy counts it."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def whole(self) -> Shape:
        """The one chunk that holds it all."""
        return tuple(max(length, 1) for length in self.shape)

    @property
    def unlimited(self) -> frozenset[int]:
        """The axes that may grow without limit."""
        return frozenset(axis for axis, limit in enumerate(self.maxshape) if limit is None)

    @property
    def codec(self) -> str:
        """The name of its compressor, or "none"."""
        return self.compression.name if self.compression else "none"

    def fit(self, chunks: Shape) -> Shape:
        """`chunks`, with -1 spelled out, and no longer than the array can ever become."""
        return tuple(
            max(length if chunk == -1 else chunk if limit is None else min(chunk, limit), 1)
            for chunk, length, limit in zip(chunks, self.shape, self.maxshape, strict=True)
        )


class Dimension(NamedTuple):
    """A named axis that the arrays of a netCDF group share."""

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
    sized: bool = True
    """False on a server that cannot list, where `stored_nbytes` is unknown and given as 0."""


@frozen
class Relayout:
    """How one array is to be stored in a copy."""

    chunks: Shape | None
    """None keeps an array without chunks so, where the target's format allows."""
    compression: Compression | Literal["keep"] | None = "keep"
    shards: Shape | None = None
    unlimited: tuple[int, ...] = ()
    """Axes that a clone makes unlimited, besides those that are."""
